import asyncio
import subprocess
import sys

from tests.deploy.files import DEPLOY
from tests.support.cluster import running
from tests.support.servers import free_port
from tests.support.settings import make_settings
from tests.support.waiting import until


async def test_the_images_health_check_says_why_it_fails():
    port = free_port()

    async def check():
        argv = [sys.executable, "-I", "-S", DEPLOY / "healthcheck.py"]
        options = {"env": {"POLYBUS_HTTP__PORT": str(port)}, "capture_output": True, "text": True}
        done = await asyncio.to_thread(subprocess.run, argv, **options)
        return done.returncode, done.stderr.strip()

    code, why = await check()
    assert (code, "refused" in why) == (1, True)
    settings = make_settings({"http.port": port})
    async with running("worker", settings, lambda service: service.stopping.wait(), bus=False) as service:
        await until(lambda: service.http_url)
        assert await check() == (0, "")
        service.not_ready = lambda: "joining the cluster"
        assert await check() == (1, "/readyz: joining the cluster")
