"""A real gateway and NATS server, in front of a scripted cluster."""

import asyncio
import contextlib
import re
from dataclasses import dataclass

import aiohttp
import msgspec

from polybus.gateway.service import run
from polybus.runtime.service.runner import Service
from polybus.wire import subjects
from polybus.wire.catalogue import Factors, MarketPage, MarketRow
from tests.client.publisher import Publisher, publishing
from tests.support.cluster import running
from tests.support.servers import Server, free_port, nats_server
from tests.support.settings import make_settings
from tests.support.waiting import until

PAGE = 500


@dataclass
class GatewayHarness:
    url: str
    port: int
    nats: Server
    service: Service
    publisher: Publisher
    http: aiohttp.ClientSession
    catalogued: list
    replies: dict
    """By subject, or by the subject and the `market` in the request: these come before the publisher's own."""

    async def publish(self, subject, message):
        await self.publisher.nc.publish(subject, msgspec.json.encode(message))

    async def get(self, path, **options):
        async with self.http.get(self.url + path, **options) as response:
            return response.status, await response.json()

    def metric(self, name):
        text = self.service.metrics.render().decode()
        return float(re.search(rf"^polybus_gateway_{re.escape(name)} (.*)$", text, re.MULTILINE)[1])

    def stream(self, **options):
        return self.http.ws_connect(f"{self.url}/stream", **options)


def catalogue(sources, offset):
    """Volume falls with each market, so the table has them in this order."""
    rows = [
        MarketRow(record=source.record, score=0, factors=Factors(0, 0, 0, 0, 0), volume_24h=1e6 - at)
        for at, source in enumerate(sources[offset : offset + PAGE], offset)
    ]
    return MarketPage(rows, len(sources), offset + PAGE if offset + PAGE < len(sources) else None)


@contextlib.asynccontextmanager
async def gateway(*sources, values=None):
    port, catalogued, replies = free_port(), list(sources), {}
    with nats_server() as nats:
        base = {"nats_url": nats.url, "gateway.port": port, "gateway.refresh_secs": 0.1}
        async with (
            publishing(nats.url, *sources) as publisher,
            running("gateway", make_settings(base | (values or {})), run) as service,
            aiohttp.ClientSession() as http,
        ):

            def reply(subject, body, own=publisher._reply):
                if subject == subjects.GET_MARKETS:
                    return catalogue(catalogued, body.get("offset", 0))
                return replies.get((subject, body.get("market"))) or replies.get(subject) or own(subject, body)

            publisher._reply = reply
            await until(lambda: service.stats() and service.not_ready() is None)
            yield GatewayHarness(f"http://127.0.0.1:{port}", port, nats, service, publisher, http, catalogued, replies)


async def frame_where(socket, condition, **want):
    """Ask for frames, as the page does, until one fits."""
    async with asyncio.timeout(60):
        while True:
            await socket.send_json({"stamp": 1, **want})
            if condition(frame := await socket.receive_json()):
                return frame
