"""The venue on one port: the market, user and price channels, REST, Gamma and the control routes."""

import asyncio
import contextlib
import importlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import msgspec
from aiohttp import WSMsgType, web

from polybus.runtime.config.sim import SimSettings
from polybus.runtime.service.http_guards import refuse_foreign
from polybus.sim import control, http
from polybus.sim.channel import Refusal
from polybus.sim.connection import ABNORMAL, Connection
from polybus.sim.http import Reply
from polybus.sim.prices import PriceSocket
from polybus.sim.requests import Request, Respond
from polybus.sim.venue import Venue
from polybus.sim.wallets import Json

MAX_SLEEP_MS = 5
MAX_BEHIND_MS = 250
MAX_REQUEST_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Simulator:
    """A venue that is being served. Its methods may be called directly, on the event loop that serves it."""

    venue: Venue
    host: str
    port: int
    pump: asyncio.Task[None]
    """Keeps the venue's time. It ends only if the simulation fails."""

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    @property
    def ws_url(self) -> str:
        return f"ws{self.url.removeprefix('http')}/ws/market"

    @property
    def api_url(self) -> str:
        return f"{self.url}/clob"

    @property
    def gamma_url(self) -> str:
        return f"{self.url}/gamma"

    @property
    def urls(self) -> dict[str, str]:
        """The three settings of `[exchange_config.connections]` that point at this venue."""
        return {"ws_url": self.ws_url, "api_url": self.api_url, "gamma_url": self.gamma_url}


@contextlib.asynccontextmanager
async def serve(settings: SimSettings, port: int = 0) -> AsyncIterator[Simulator]:
    """Serve a new venue on the wall clock. Port 0 takes a free one."""
    server = _Server(Venue(settings, _wall_ms()))
    runner = web.AppRunner(server.application(), access_log=None, shutdown_timeout=1)
    await runner.setup()
    pump = asyncio.create_task(server.pump())
    try:
        await web.TCPSite(runner, settings.host, port).start()
        yield Simulator(server.venue, settings.host, runner.addresses[0][1], pump)
    finally:
        pump.cancel()
        for connection in runner.server.connections if runner.server else ():
            if connection.transport:
                connection.transport.abort()
        await runner.cleanup()
        with contextlib.suppress(asyncio.CancelledError):
            await pump


class _Wanted(msgspec.Struct):
    token_id: str


class _Server:
    def __init__(self, venue: Venue) -> None:
        self.venue = venue
        self._sockets: dict[Connection, tuple[web.Request, asyncio.Event]] = {}
        self._can_verify = False

    def application(self) -> web.Application:
        guard = refuse_foreign((self.venue.settings.host,), "sim.host", "/sim/")
        application = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[guard])
        application.add_routes(
            [
                web.get("/ws/market", self._socket),
                web.get("/clob/book", self._book),
                web.post("/clob/books", self._books),
                web.get("/ws/prices", self._price_socket),
                web.get("/ws/user", self._user_socket),
                web.route("*", "/clob/{path:(?!books?$).+}", self._trading),
                web.route("*", "/{path:relayer/(?!deployed$).+|rpc/?|data-api/v2/activity}", self._relayer),
                web.get("/{path:api/geoblock|relayer/deployed|data-api/.+}", self._trading),
                web.get(r"/gamma/{path:[\s\S]*}", self._gamma),
                web.get("/sim/{name}", self._look),
                web.post("/sim/{name}", self._act),
            ]
        )
        return application

    async def pump(self) -> None:
        while True:
            self._catch_up()
            now_ms = self.venue.now_ms
            for connection, (request, wake) in self._sockets.items():
                if connection.close_code == ABNORMAL:
                    _abort(request)
                elif connection.close_code is not None or connection.next_due_ms <= now_ms:
                    wake.set()
            await asyncio.sleep(min(MAX_SLEEP_MS, max(1, self.venue.next_event_ms - _wall_ms())) / 1000)

    def _catch_up(self) -> None:
        now_ms = _wall_ms()
        self.venue.advance(now_ms, skip_to_ms=now_ms - MAX_BEHIND_MS)

    async def _socket(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(compress=False, max_msg_size=MAX_REQUEST_BYTES, timeout=2)
        if not socket.can_prepare(request):
            return _respond(request, http.error(400, "this is a WebSocket endpoint"))
        connection = self.venue.connect()
        if isinstance(connection, Refusal):
            return _respond(request, http.failure(connection.status))
        wake = asyncio.Event()
        try:
            await socket.prepare(request)
            self._sockets[connection] = request, wake
            async with asyncio.TaskGroup() as tasks:
                writer = tasks.create_task(_write(connection, socket, wake))
                async for message in socket:
                    if message.type is WSMsgType.TEXT:
                        connection.receive(message.data)
                        wake.set()
                if connection.close_code in (None, ABNORMAL):
                    writer.cancel()
                wake.set()
        finally:
            self._sockets.pop(connection, None)
            connection.close(socket.close_code or ABNORMAL)
        return socket

    async def _user_socket(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(compress=False, max_msg_size=MAX_REQUEST_BYTES, timeout=2)
        await socket.prepare(request)
        events = asyncio.Queue[Json | None]()
        listeners = self.venue.orders.listeners
        writer = asyncio.create_task(_write_json(request, socket, events))
        try:
            async for message in socket:
                if message.data == "PING":
                    await socket.send_str("PONG")
                elif events.put_nowait not in listeners:
                    if (key := self.venue.trading.login(message.data)) is None:
                        break
                    listeners[events.put_nowait] = key
        finally:
            writer.cancel()
            listeners.pop(events.put_nowait, None)
        return socket

    async def _price_socket(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(compress=False, max_msg_size=2**16, timeout=2)
        await socket.prepare(request)
        frames, channel = asyncio.Queue[Json | None](), self.venue.prices
        channel.sockets.append(client := PriceSocket(frames.put_nowait))
        writer = asyncio.create_task(_write_json(request, socket, frames))
        try:
            async for message in socket:
                if message.type is WSMsgType.TEXT:
                    channel.receive(client, message.data)
        finally:
            writer.cancel()
            channel.sockets.remove(client)
        return socket

    async def _trading(self, request: web.Request) -> web.Response:
        return await self._handle(request, self.venue.trading.handle, needs_extra="POLY_ADDRESS" in request.headers)

    async def _relayer(self, request: web.Request) -> web.Response:
        return await self._handle(request, self.venue.relayer_api.handle, needs_extra=True)

    async def _handle(
        self, request: web.Request, handle: Callable[[Request, Respond], None], *, needs_extra: bool
    ) -> web.Response:
        body, received_ms = await request.read(), _wall_ms()
        if needs_extra and not self._can_verify:
            try:  # it takes seconds, during which the feed goes on
                await asyncio.to_thread(importlib.import_module, "polybus.sim.signatures")
            except ImportError:
                return _respond(request, http.error(501, "trading on the simulator needs the `live` extra"))
            self._can_verify = True
        replies = asyncio.Queue[Reply]()
        self._catch_up()
        path = "/" + request.match_info["path"]
        asked = Request(request.method, path, request.query, request.headers, body, received_ms)
        handle(asked, replies.put_nowait)
        return _respond(request, await replies.get())

    async def _book(self, request: web.Request) -> web.Response:
        return _respond(request, _blocked(request) or self.venue.clob.book(request.query.get("token_id", "")))

    async def _books(self, request: web.Request) -> web.Response:
        try:
            wanted = msgspec.json.decode(await request.read(), type=list[_Wanted])
        except (ValueError, RecursionError):
            return _respond(request, http.error(400, "Invalid payload"))
        return _respond(request, _blocked(request) or self.venue.clob.books([each.token_id for each in wanted]))

    async def _gamma(self, request: web.Request) -> web.Response:
        path, query = request.match_info["path"], request.rel_url.raw_query_string
        return _respond(request, _blocked(request) or self.venue.gamma.get(path, query))

    async def _look(self, request: web.Request) -> web.Response:
        return _respond(
            request, control.look(self.venue, request.match_info["name"], request.query.getall("market", []))
        )

    async def _act(self, request: web.Request) -> web.Response:
        body = await request.read()
        self._catch_up()
        return _respond(request, control.act(self.venue, request.match_info["name"], body))


async def _write(connection: Connection, socket: web.WebSocketResponse, wake: asyncio.Event) -> None:
    with contextlib.suppress(ConnectionError):
        while connection.close_code is None:
            await wake.wait()
            wake.clear()
            for text in connection.due():
                await socket.send_str(text)
        if connection.close_code != ABNORMAL:
            await socket.close(code=connection.close_code, message=connection.close_reason.encode())


async def _write_json(request: web.Request, socket: web.WebSocketResponse, frames: asyncio.Queue[Json | None]) -> None:
    """None cuts the socket."""
    with contextlib.suppress(ConnectionError):
        while frame := await frames.get():
            await socket.send_json(frame)
    _abort(request)


def _blocked(request: web.Request) -> Reply | None:
    return http.failure(403) if request.headers.get("User-Agent", "").startswith("Python-urllib") else None


def _respond(request: web.Request, answer: Reply) -> web.Response:
    if answer.status == http.RESET:
        _abort(request)
        return web.Response(status=502)
    return web.Response(status=answer.status, body=answer.body, content_type=answer.content_type)


def _abort(request: web.Request) -> None:
    if request.transport:
        request.transport.abort()


def _wall_ms() -> float:
    return time.time() * 1000
