"""The pages' WebSocket: who is connected, and when each gets a frame."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web

from polybus.gateway.server import Counts
from polybus.gateway.subscriber import Subscriber
from polybus.gateway.views import FrameEncoder, FrameRequest
from polybus.runtime.config.gateway import GatewaySettings
from polybus.runtime.log import Log
from polybus.runtime.pacing import TokenBucket

LINGER_SECS = 20.0
"""So that reloading the only page keeps the price history."""
IDLE_SECS = 1.0
"""Between samples of the history while no page is open."""
MESSAGES_PER_SEC = 100

_decode = msgspec.json.Decoder(FrameRequest).decode

log = Log(__name__)


class Browser:
    def __init__(self, socket: web.WebSocketResponse) -> None:
        self.socket, self.encoder = socket, FrameEncoder()
        self.want: FrameRequest | None = None
        self.waiting = False
        """It has asked, and has not been answered."""
        self.frame: asyncio.Queue[bytes] = asyncio.Queue(1)


class PageSockets:
    """Without `keep_history`, the feed is subscribed to only while a page is open."""

    def __init__(self, settings: GatewaySettings, new_subscriber: Callable[[], Subscriber], counts: Counts) -> None:
        self.browsers: set[Browser] = set()
        self.subscriber: Subscriber | None = None
        self._settings, self._new_subscriber, self._counts = settings, new_subscriber, counts
        self._wanted = asyncio.Event()
        if settings.keep_history:
            self._wanted.set()

    async def run(self) -> None:
        while await self._wanted.wait():
            self.subscriber = subscriber = self._new_subscriber()
            async with asyncio.TaskGroup() as tasks:
                watching = tasks.create_task(subscriber.run())
                await self._serve_frames(subscriber)
                self.subscriber = None
                self._wanted.clear()
                watching.cancel()

    async def handle(self, request: web.Request) -> web.WebSocketResponse:
        settings = self._settings
        socket = web.WebSocketResponse(timeout=1, compress=False, max_msg_size=settings.max_request_bytes)
        await socket.prepare(request)
        if len(self.browsers) >= settings.max_browsers:
            # A page cannot read the status of a refused handshake, but it can read why its socket was closed.
            self._counts.refused["browsers"] += 1
            reason = f"{settings.max_browsers} pages are open already (gateway.max_browsers)"
            await socket.close(code=WSCloseCode.TRY_AGAIN_LATER, message=reason.encode())
            return socket
        self.browsers.add(browser := Browser(socket))
        self._wanted.set()
        sending = asyncio.create_task(self._send(browser, request))
        try:
            await self._receive(browser)
        except TimeoutError:
            self._cut_off(request)
        finally:
            sending.cancel()
            self.browsers.discard(browser)
        return socket

    async def _serve_frames(self, subscriber: Subscriber) -> None:
        """Returns when no page has been open for a while. It never waits for one."""
        last_seen = time.monotonic()
        while self._settings.keep_history or self.browsers or time.monotonic() - last_seen < LINGER_SECS:
            wants = {browser: browser.want for browser in self.browsers if browser.want}
            for want in wants.values():
                subscriber.prepare(want)
            subscriber.refresh(wants.values())
            for browser, want in wants.items():
                if browser.waiting and browser.frame.empty():
                    browser.waiting = False
                    browser.frame.put_nowait(
                        browser.encoder.frame(want.stamp, subscriber.table, subscriber.sections(want))
                    )
            if self.browsers:
                last_seen = time.monotonic()
            for _ in range(round(IDLE_SECS / self._settings.refresh_secs)):
                await asyncio.sleep(self._settings.refresh_secs)
                if self.browsers:
                    break

    async def _receive(self, browser: Browser) -> None:
        socket, allowance = browser.socket, TokenBucket(MESSAGES_PER_SEC, MESSAGES_PER_SEC)
        while True:
            # Not the socket's own time-out, which each ping would start again.
            async with asyncio.timeout(self._settings.slow_client_secs + self._settings.refresh_secs):
                message = await socket.receive()
            if message.type == WSMsgType.ERROR:  # too large, or malformed; the socket is closed already
                self._counts.refused["message"] += 1
            if message.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
                return
            try:
                if not allowance.take(time.monotonic()):
                    raise ValueError(f"more than {MESSAGES_PER_SEC} messages a second")
                browser.want, browser.waiting = _decode(message.data), True
            except (ValueError, RecursionError) as error:
                self._counts.refused["message"] += 1
                await socket.close(code=WSCloseCode.POLICY_VIOLATION, message=ascii(str(error))[:120].encode())
                return
            if self.subscriber:
                self.subscriber.prepare(browser.want)

    async def _send(self, browser: Browser, request: web.Request) -> None:
        with contextlib.suppress(ConnectionError):
            while frame := await browser.frame.get():
                try:
                    async with asyncio.timeout(self._settings.slow_client_secs):
                        await browser.socket.send_frame(frame, WSMsgType.TEXT)
                except TimeoutError:
                    self._cut_off(request)
                    return
                self._counts.sent_bytes += len(frame)

    def _cut_off(self, request: web.Request) -> None:
        """A closing handshake would queue behind whatever it has not read."""
        if request.transport and not request.transport.is_closing():
            self._counts.slow_browsers += 1
            log.sparingly("cut off a slow browser", address=request.remote)
            request.transport.abort()
