"""Runs the gateway."""

import contextlib
import ipaddress
from urllib.parse import urlsplit

from aiohttp import web

from polybus.client.client import DEFAULT_URL
from polybus.gateway.accounts import AccountsApi
from polybus.gateway.api import Api
from polybus.gateway.server import Counts, Server, page_routes
from polybus.gateway.stream import PageSockets
from polybus.gateway.subscriber import Subscriber
from polybus.runtime.bus.connection import Bus
from polybus.runtime.log import Log
from polybus.runtime.service.runner import Service

log = Log(__name__)


async def run(service: Service) -> None:
    settings, counts = service.settings, Counts()
    bus = Bus(settings.nats_options(f"{service.member}-reader"), max_delay_secs=settings.heartbeat_secs)
    snippet_url = shareable_url(settings.nats_url[0])
    stream = PageSockets(settings.gateway, lambda: Subscriber(bus, settings.heartbeat_secs, snippet_url), counts)
    server = Server(settings.gateway, counts)
    _export(service, server, stream, counts)
    service.not_ready = lambda: "starting"
    api = Api(bus)
    routes = [*page_routes(), *api.routes(), *AccountsApi(api.ask).routes(), web.get("/stream", stream.handle)]
    async with server.serving(routes) as port:
        log.info("serving", url=f"http://{settings.gateway.host}:{port}")
        service.not_ready = lambda: None if bus.current else "waiting for NATS"
        service.every(1, server.connections.sweep)
        service.spawn(bus.run())
        service.spawn(stream.run())
        await service.stopping.wait()


def shareable_url(url: str) -> str | None:
    """The NATS address for the page's snippets, without its credentials. None if it is the default, or if it may not
    be what the visitor would use, like a name on a container's network."""
    parts = urlsplit(url)
    with contextlib.suppress(ValueError):
        if parts.hostname == "localhost" or ipaddress.ip_address(parts.hostname or "").is_loopback:
            bare = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
            return None if bare == DEFAULT_URL else bare
    return None


def _export(service: Service, server: Server, stream: PageSockets, counts: Counts) -> None:
    def viewed() -> int:
        return len(stream.subscriber.depths.markets) if stream.subscriber else 0

    metrics = service.metrics
    metrics.gauge("gateway_browsers", "Open pages", lambda: len(stream.browsers))
    metrics.gauge("gateway_connections", "TCP connections", lambda: len(server.connections))
    metrics.gauge("gateway_viewed_markets", "Markets followed at full depth", viewed)
    metrics.counter("gateway_responses", "HTTP responses", lambda: counts.responses, "status")
    metrics.counter("gateway_refused", "Requests, messages and connections refused", lambda: counts.refused, "reason")
    metrics.counter("gateway_sent_bytes", "Bytes streamed to pages", lambda: counts.sent_bytes)
    metrics.counter("gateway_slow_browsers", "Pages cut off for falling behind", lambda: counts.slow_browsers)
    service.stats = lambda: {
        "browsers": len(stream.browsers),
        "watching": stream.subscriber is not None,
        "viewed_markets": viewed(),
        "rows": len(stream.subscriber.table.rows) if stream.subscriber else 0,
        "counts": counts,
    }
