"""The HTTP server: its routes, and what stands between them and a request."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from polybus.gateway import api, guards
from polybus.gateway.connections import Connections
from polybus.gateway.telemetry import Counts
from polybus.runtime.config import ConfigError
from polybus.runtime.config.gateway import GatewaySettings
from polybus.wire.errors import BAD_REQUEST, Failure, RequestError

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
        app.on_response_prepare.append(self._finish)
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
        listener = await self._listen(runner)
        try:
            yield listener.sockets[0].getsockname()[1]
        finally:
            listener.close()
            self.connections.close()
            await runner.cleanup()

    async def _listen(self, runner: web.AppRunner) -> asyncio.Server:
        assert runner.server is not None
        try:
            return await self.connections.listen(runner.server)
        except OSError as error:
            address = f"{self._settings.host}:{self._settings.port}"
            raise ConfigError(f"gateway.host, gateway.port: cannot listen on {address}: {error}") from None

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if refusal := guards.refusal(request.path, request.headers, self._hosts):
            self._counts.refused[refusal.reason] += 1
            response = api.reply(Failure(refusal.message, BAD_REQUEST), refusal.status)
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
            routes = f"{api.PREFIX}/markets, /markets/NAME, /books/NAME and /status"
            return api.reply(Failure(f"no such route; the API has {routes}", BAD_REQUEST), 404)

    async def _finish(self, _: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(guards.HEADERS)
        self._counts.responses[response.status] += 1
