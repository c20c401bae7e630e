"""The WebSocket listener that docs/reference/messages.md recommends."""

import re

import aiohttp
import nats
import pytest

from tests.support.cluster import ROOT
from tests.support.servers import Server, free_port, program


async def test_it_lets_one_origin_read_and_nobody_write(tmp_path):
    plain, web = free_port(), free_port()
    config = re.search(r"```text\n(listen.*?)```", (ROOT / "docs/reference/messages.md").read_text(), re.DOTALL)[1]
    (path := tmp_path / "nats.conf").write_text(config.replace(":4222", f":{plain}").replace(":4280", f":{web}"))
    with Server("nats", plain, [program("nats-server"), "-c", str(path)]) as server:
        async with await nats.connect(server.url) as cluster, aiohttp.ClientSession() as http:
            url = f"ws://127.0.0.1:{web}"
            with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
                await http.ws_connect(url, origin="http://other.test")
            async with http.ws_connect(url, origin="http://localhost:8000") as page:

                async def hears(text):
                    while text not in await page.receive_bytes(timeout=30):
                        pass

                await page.send_bytes(b'CONNECT {"verbose":false}\r\nSUB pm.v1.top.> 1\r\nPUB pm.v1.ctl.halt 0\r\n\r\n')
                await hears(b'Permissions Violation for Publish to "pm.v1.ctl.halt"')
                await cluster.publish("pm.v1.top.g.m", b"{}")
                await hears(b"MSG pm.v1.top.g.m")
