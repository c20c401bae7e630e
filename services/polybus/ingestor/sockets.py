"""Real WebSockets for an ingestor's legs."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Coroutine
from importlib import import_module
from typing import Any, Protocol

from polybus.runtime.config import Settings
from polybus.runtime.log import redact
from polybus.runtime.service.http_client import USER_AGENT, socket_proxy

DIAL_SECS = 6.0
NO_CODE = 1005
ABNORMAL = 1006
MAX_QUEUED_FRAMES = 1024
"""Beyond this the library stops reading, and the backlog shows up as lag."""
TURN_FRAMES = 96
"""The most of one leg in a turn of the loop. Legs with a backlog thus keep step, and a frame is parsed only once."""

_LIBRARIES = {"picows": "picows.websockets", "websockets": "websockets"}
AtOnce = Callable[[Callable[[], None]], None]


class Host(Protocol):
    """The part of a `Service` that sockets need."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]: ...
    def fail(self) -> None: ...


class Listener(Protocol):
    def opened(self, number: int) -> None: ...
    def frames(self, number: int, frames: list[bytes]) -> None: ...
    def closed(self, number: int, code: int, reason: str) -> None: ...
    def flush(self) -> None: ...


class WebSockets:
    listener: Listener

    def __init__(self, settings: Settings, max_frame_bytes: int, host: Host, at_once: AtOnce) -> None:
        """The listener hears of a turn's frames inside `at_once`."""
        self._library = import_module(_LIBRARIES[settings.connection_pool.library])
        self._url = settings.exchange_config.connections.ws_url
        self._max_frame_bytes, self._host, self._at_once = max_frame_bytes, host, at_once
        self._sockets: dict[int, tuple[asyncio.Task[None], asyncio.Queue[str]]] = {}
        self._loop = asyncio.get_running_loop()
        self._arrived: defaultdict[int, list[bytes]] = defaultdict(list)

    def dial(self, leg: int) -> None:
        commands: asyncio.Queue[str] = asyncio.Queue()  # bounded by the PING time-out, which closes a stuck socket
        self._sockets[leg] = self._host.spawn(self._run(leg, commands)), commands

    def send(self, leg: int, text: str) -> None:
        self._sockets[leg][1].put_nowait(text)

    def close(self, leg: int) -> None:
        task, _ = self._sockets.pop(leg)
        if task is not asyncio.current_task():
            task.cancel()

    async def _run(self, leg: int, commands: asyncio.Queue[str]) -> None:
        try:
            async with asyncio.timeout(DIAL_SECS):
                socket = await self._library.connect(
                    self._url,
                    proxy=socket_proxy(self._url),
                    compression=None,
                    ping_interval=None,  # the venue counts only the text PING
                    close_timeout=0.2,
                    max_size=self._max_frame_bytes,
                    max_queue=MAX_QUEUED_FRAMES,
                    user_agent_header=USER_AGENT,
                )
        except Exception as error:  # from the resolver, a proxy, TLS or the handshake: all mean "dial again"
            self.listener.closed(leg, ABNORMAL, redact(f"{type(error).__name__}: {error}")[:200])
            return
        writer = asyncio.create_task(self._write(socket, commands))
        try:
            self.listener.opened(leg)
            await self._read(leg, socket)
        except self._library.ConnectionClosed as closed:
            said = closed.rcvd
            code, reason = (said.code or NO_CODE, said.reason or "") if said else (ABNORMAL, str(closed))
            self._at_once(self._deliver)
            self.listener.closed(leg, int(code), reason)
            self._at_once(self.listener.flush)
        finally:
            writer.cancel()
            with contextlib.suppress(Exception):
                async with asyncio.timeout(0.5):
                    await socket.close()

    async def _read(self, leg: int, socket: Any) -> None:
        receive, arrived = socket.recv, self._arrived
        while leg in self._sockets:
            frame = await receive(False)
            if not arrived:
                self._loop.call_soon(self._at_once, self._deliver)
            frames = arrived[leg]
            frames.append(frame)
            if len(frames) >= TURN_FRAMES:
                await asyncio.sleep(0)

    async def _write(self, socket: Any, commands: asyncio.Queue[str]) -> None:
        with contextlib.suppress(self._library.ConnectionClosed):  # the reader reports it
            while True:
                await socket.send(await commands.get())

    def _deliver(self) -> None:
        try:
            for leg in list(self._arrived):
                self._deliver_leg(leg)
            self.listener.flush()
        except Exception:  # the loop would only log it
            self._host.fail()

    def _deliver_leg(self, leg: int) -> None:
        try:
            self.listener.frames(leg, self._arrived.pop(leg))
        except Exception:  # its copy now has a hole, and must not be trusted while the service hands over
            self._host.fail()
            self.listener.closed(leg, ABNORMAL, "its frames could not be handled")
