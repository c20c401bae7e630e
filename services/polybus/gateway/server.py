"""The HTTP server: its limits on connections, the requests that it refuses, and the page's files."""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from polybus.gateway import api
from polybus.runtime.config import ConfigError
from polybus.runtime.config.gateway import GatewaySettings
from polybus.runtime.service.http_guards import Rejection, foreign
from polybus.wire.errors import BAD_REQUEST, Failure, RequestError

REFUSALS = ("host", "origin", "body", "browsers", "connections", "message")


@dataclass
class Counts:
    responses: Counter[int] = field(default_factory=Counter)
    refused: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(REFUSALS, 0)))
    sent_bytes: int = 0
    slow_browsers: int = 0


POLICY = "; ".join(
    (
        "default-src 'none'",
        *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
        *(f"{kind} 'none'" for kind in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
        "require-trusted-types-for 'script'",  # the browser itself then refuses `innerHTML`
    )
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Server": "polybus",
    "X-Content-Type-Options": "nosniff",
}


def refusal(path: str, headers: Mapping[str, str], hosts: Collection[str]) -> Rejection | None:
    if found := foreign(path, headers, hosts.__contains__, "gateway.allowed_hosts"):
        return found
    if "Transfer-Encoding" in headers or headers.get("Content-Length", "0") != "0":
        return Rejection("body", 413, "the gateway is read-only, and takes no request body")
    return None


_FULL = (
    b"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\nContent-Type: application/json\r\n\r\n"
    b'{"type":"error","error":"too many connections (gateway.max_connections)","code":"over_limit"}'
)


class Connections:
    """Bounds the TCP connections, in number and in how long one may be idle. aiohttp does neither."""

    def __init__(self, settings: GatewaySettings, counts: Counts) -> None:
        self._settings, self._counts = settings, counts
        self._deadlines: dict[asyncio.Transport, float] = {}

    def __len__(self) -> int:
        self._deadlines = {
            transport: deadline
            for transport, deadline in self._deadlines.items()
            if not transport.is_closing() or transport.get_write_buffer_size()
        }
        return len(self._deadlines)

    async def listen(self, server: web.Server) -> asyncio.Server:
        admit, host, port = self._admit, self._settings.host, self._settings.port

        class Admission(asyncio.Protocol):
            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                admit(cast(asyncio.Transport, transport), server)

        try:
            return await asyncio.get_running_loop().create_server(Admission, host, port)
        except OSError as error:
            raise ConfigError(f"gateway.host, gateway.port: cannot listen on {host}:{port}: {error}") from None

    @contextlib.contextmanager
    def busy(self, transport: asyncio.Transport | None) -> Iterator[None]:
        """The wait is ours, not the client's."""
        self._allow(transport, float("inf"))
        try:
            yield
        finally:
            self._allow(transport, self._settings.slow_client_secs)

    def sweep(self) -> None:
        """End those that have sent no whole request in time, or have not read their answer."""
        now = time.monotonic()
        for transport in [transport for transport, deadline in self._deadlines.items() if deadline < now]:
            del self._deadlines[transport]
            transport.abort()

    def close(self) -> None:
        for transport in self._deadlines:
            transport.abort()

    def _admit(self, transport: asyncio.Transport, server: web.Server) -> None:
        if len(self) >= self._settings.max_connections:
            self._counts.refused["connections"] += 1
            transport.write(_FULL)
            transport.close()
            return
        self._deadlines[transport] = time.monotonic() + self._settings.slow_client_secs
        transport.set_protocol(handler := server())
        handler.connection_made(transport)

    def _allow(self, transport: asyncio.Transport | None, secs: float) -> None:
        if transport in self._deadlines:
            self._deadlines[transport] = time.monotonic() + secs


# The client is told of a malformed request, and a traceback for each would let anyone fill the log.
_http_log = logging.getLogger(f"{__name__}.http")
_http_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


class Server:
    def __init__(self, settings: GatewaySettings, counts: Counts) -> None:
        self.connections = Connections(settings, counts)
        self._settings, self._counts, self._hosts = settings, counts, settings.hosts

    @contextlib.asynccontextmanager
    async def serving(self, routes: Iterable[web.RouteDef]) -> AsyncIterator[int]:
        """Gives the port."""
        app = web.Application(middlewares=[self._guard])
        app.add_routes(routes)
        app.on_response_prepare.append(self._add_headers)
        size = self._settings.max_request_bytes
        runner = web.AppRunner(
            app,
            access_log=None,
            logger=_http_log,
            shutdown_timeout=0.2,
            max_line_size=size,
            max_field_size=size,
            lingering_time=1,
            auto_decompress=False,
        )
        await runner.setup()
        assert runner.server is not None
        listener = await self.connections.listen(runner.server)
        try:
            yield listener.sockets[0].getsockname()[1]
        finally:
            listener.close()
            self.connections.close()
            await runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if refused := refusal(request.path, request.headers, self._hosts):
            self._counts.refused[refused.reason] += 1
            response = api.reply(Failure(refused.message, BAD_REQUEST), refused.status)
            response.force_close()
            return response
        try:
            with self.connections.busy(request.transport):
                return await handler(request)
        except RequestError as error:
            return api.reply(error.failure, api.STATUSES.get(error.code, 502))
        except web.HTTPMethodNotAllowed:
            response = api.reply(Failure("the gateway is read-only: use GET", BAD_REQUEST), 405)
            response.headers["Allow"] = "GET, HEAD"
            return response
        except web.HTTPNotFound:
            routes = f"{api.PREFIX}/markets, /markets/NAME, /books/NAME, /accounts/NAME, /bots, /wallet and /status"
            return api.reply(Failure(f"no such route; the API has {routes}", BAD_REQUEST), 404)

    async def _add_headers(self, _: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(HEADERS)
        self._counts.responses[response.status] += 1


_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}


def page_routes() -> list[web.RouteDef]:
    """The files are read once, so no request names a path on disk."""
    found = []
    for file in (files("polybus.gateway") / "page").iterdir():
        if kind := _TYPES.get(file.name.rpartition(".")[2]):
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            found.append(web.get(path, _file_handler(file.read_bytes(), kind)))
    return found


def _file_handler(body: bytes, kind: str) -> Handler:
    headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()[:20]}"', "Cache-Control": "no-cache"}

    async def serve(request: web.Request) -> web.Response:
        if request.headers.get("If-None-Match") == headers["ETag"]:
            return web.Response(status=304, headers=headers)
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=headers)

    return serve
