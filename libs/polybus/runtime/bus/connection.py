"""A NATS connection that never gives up and never delivers what was queued on an earlier one."""

import asyncio
import contextlib
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from itertools import count
from typing import Any

import nats.errors
from nats.aio.client import Client

from polybus.runtime.bus.parser import OURS, Message, ParserProtocol, Parts, cut
from polybus.runtime.log import Log
from polybus.runtime.pacing import TokenBucket
from polybus.runtime.ports import Handler

INTERNAL = "polybus."
MAX_QUEUED_BYTES = 128 * 2**20
MAX_UNSENT = 48
"""While a backlog is handled, messages are sent once there are this many: about a millisecond's worth."""
RETRY_SECS = 0.25
_HEADER_ROOM = 256

log = Log(__name__)


@lru_cache(maxsize=2**17)
def _word(subject: str) -> bytes:
    if " " in subject or not subject.isprintable() or not subject:
        raise ValueError(f"{subject!r} is not a subject")
    return subject.encode()


class Bus:
    """Publishing and subscribing never wait. While there is no connection, messages are dropped and counted.

    The library connects, logs in, pings and makes requests. Its own reconnection would flush old ticks as if they were
    new, so each connection is a new client. Its publishing and subscribing cost several task switches for each message,
    so we do those on its socket ourselves. Messages are handled as they are read, in the server's order: a backlog
    stays in the server, which ends the connection when that grows too large.
    """

    def __init__(self, options: Mapping[str, Any], name: str, *, most_per_sec: float | None = None) -> None:
        """`options` are those of `nats.connect`. Past `most_per_sec` messages, the connection and its backlog go."""
        self._allowance = None if most_per_sec is None else TokenBucket(most_per_sec, most_per_sec)
        self._flooded = False
        self.connection = 0
        self.connections = 0
        self.dropped: Counter[str] = Counter()
        self.max_payload = 2**20 - _HEADER_ROOM
        self.on_lost: Callable[[], None] = lambda: None
        """Called between the last message of one connection and the first of the next."""
        self._socket: asyncio.Transport | None = None
        self._options, self._name = options, name
        self._client: Client | None = None
        self._subscriptions: dict[str, tuple[bytes, bytes]] = {}  # the id, and the command that subscribes
        self._handlers: dict[bytes, Handler] = {}
        self._numbers = count()
        self._last_error: Exception | None = None
        self._queue: list[bytes] = []
        self._send_due = False
        self._parts = Parts()
        self._lost = asyncio.Event()
        self._up = asyncio.Event()

    @property
    def queued_bytes(self) -> int:
        return sum(map(len, self._queue)) + (self._socket.get_write_buffer_size() if self._socket else 0)

    def publish(self, subject: str, payload: bytes) -> None:
        if not self.connection:
            self.dropped["disconnected"] += 1
        elif (size := len(payload)) > self.max_payload:
            self._publish_large(subject, payload)
        else:
            self._queue.append(b"PUB %b %d\r\n%b\r\n" % (_word(subject), size, payload))
            if not self._send_due:
                self._send_soon()

    def at_once(self, work: Callable[[], None]) -> None:
        """Send what `work` publishes as soon as it returns, and not in the next turn of the loop."""
        self._send_due = True
        try:
            work()
        finally:
            self._send()

    def subscribe(self, subject: str, handler: Handler, queue: str = "") -> None:
        """One handler a subject. It lasts across connections."""
        if subject not in self._subscriptions:
            key = b"%b%d" % (OURS, next(self._numbers))
            command = b"SUB %b %b %b\r\n" % (_word(subject), queue.encode(), key)
            self._subscriptions[subject] = key, command
            self._command(command)
        self._handlers[self._subscriptions[subject][0]] = handler

    def unsubscribe(self, subject: str) -> None:
        if subject in self._subscriptions:
            key, _ = self._subscriptions.pop(subject)
            del self._handlers[key]
            self._command(b"UNSUB %b\r\n" % key)

    def reconnect(self) -> None:
        self.connection, self._socket = 0, None
        self._queue.clear()
        self._up.clear()
        self._lost.set()

    async def connected(self) -> None:
        await self._up.wait()

    async def request(self, subject: str, payload: bytes = b"", timeout: float = 2) -> bytes:
        """Raises `TimeoutError` whenever there is no answer, whatever the cause."""
        self._send()
        if self._client is None or not self.connection:
            raise TimeoutError("not connected to NATS")
        try:
            # The shield keeps a cancellation that the library would swallow if it came with the reply.
            return (await asyncio.shield(self._client.request(subject, payload, timeout))).data
        except nats.errors.Error as error:
            raise TimeoutError(f"no answer on {subject}") from error

    async def flush(self, timeout: float = 1) -> None:
        """Wait until the server has all that was published, or for `timeout`."""
        self._send()
        if self._client and self.connection:
            with contextlib.suppress(TimeoutError, nats.errors.Error):
                async with asyncio.timeout(timeout):
                    await self._client.flush()

    async def run(self) -> None:
        while True:
            self._client = client = await self._dial()
            try:
                self._begin(client)
                await self._lost.wait()
                log.sparingly("too many requests; dropping them" if self._flooded else "lost the connection to NATS")
                self.on_lost()
            finally:
                self.reconnect()
                await _close(client)
            if self._flooded:
                self._flooded = False
                await asyncio.sleep(RETRY_SECS)

    def _begin(self, client: Client) -> None:
        socket = _socket_of(client)
        if socket is None or socket.is_closing():
            self.reconnect()
            return
        ParserProtocol(socket, self._deliver)
        self._socket, self._parts, self.max_payload = socket, Parts(), client.max_payload - _HEADER_ROOM
        self.connection = self.connections = self.connections + 1
        for _, command in self._subscriptions.values():
            self._command(command)
        self._up.set()

    async def _dial(self) -> Client:
        options = dict(self._options)
        servers = options.pop("servers")
        while True:
            for server in random.sample(servers, len(servers)):
                client, self._last_error = Client(), None
                try:
                    async with asyncio.timeout(3):
                        await client.connect(
                            server,
                            name=self._name,
                            allow_reconnect=False,
                            max_reconnect_attempts=1,  # it also bounds the first connection's tries
                            reconnect_time_wait=0,
                            ping_interval=5,
                            error_cb=self._on_error,
                            closed_cb=self._on_closed(client),
                            **options,
                        )
                except (OSError, TimeoutError, nats.errors.Error) as error:
                    log.sparingly("waiting for NATS", url=server, cause=repr(self._last_error or error))
                    await _close(client)
                else:
                    log.info("connected to NATS", url=server)
                    log.reset("waiting for NATS")
                    self._lost.clear()
                    return client
            await asyncio.sleep(RETRY_SECS)

    def _on_closed(self, client: Client) -> Callable[[], Awaitable[None]]:
        async def closed() -> None:
            if client is self._client:
                self.reconnect()

        return closed

    async def _on_error(self, error: Exception) -> None:
        self._last_error = error
        if self.connection:
            log.sparingly("NATS reported an error", cause=str(error))

    def _publish_large(self, subject: str, payload: bytes) -> None:
        if not subject.startswith(INTERNAL):
            self.dropped["too_large"] += 1
            log.sparingly("a message exceeds the max_payload of NATS", subject=subject, bytes=len(payload))
            return
        for headers, part in cut(self._name, payload, self.max_payload):
            sizes = len(headers), len(headers) + len(part)
            self._command(b"HPUB %b %d %d\r\n%b%b\r\n" % (_word(subject), *sizes, headers, part))

    def _command(self, command: bytes) -> None:
        if self.connection:
            self._queue.append(command)
            if not self._send_due:
                self._send_soon()

    def _send_soon(self) -> None:
        self._send_due = True
        asyncio.get_running_loop().call_soon(self._send)

    def _send(self) -> None:
        self._send_due = False
        if not self._queue or (socket := self._socket) is None:
            return
        if socket.is_closing():
            self.dropped["disconnected"] += len(self._queue)
            self.reconnect()
        elif socket.get_write_buffer_size() > MAX_QUEUED_BYTES:
            self.dropped["overflow"] += len(self._queue)
            log.warning("NATS is not taking our messages; reconnecting")
            self.reconnect()
        else:
            socket.write(b"".join(self._queue))
            self._queue.clear()

    def _deliver(self, messages: list[Message]) -> None:
        if self._allowance is None or self._allowance.take(time.monotonic(), len(messages)):
            self.at_once(lambda: self._handle(messages))
        elif socket := self._socket:
            self.dropped["flood"] += len(messages)
            self._flooded = True
            self.reconnect()
            socket.abort()

    def _handle(self, messages: list[Message]) -> None:
        for key, raw_subject, reply, headers, part in messages:
            if (handler := self._handlers.get(key)) is None or not self.connection:
                continue
            subject = raw_subject.decode("utf-8", "replace")
            try:
                payload = self._parts.add(key, headers, part) if headers and subject.startswith(INTERNAL) else part
                if payload is not None:
                    handler(subject, payload, reply.decode("utf-8", "surrogateescape") if reply else "")
            except Exception:
                self.dropped["unhandled"] += 1
                log.exception("cannot handle a message", subject=subject)
            if len(self._queue) >= MAX_UNSENT:
                self._send()
                self._send_due = True


def _socket_of(client: Client) -> asyncio.Transport | None:
    writer = getattr(client._transport, "_io_writer", None)
    return writer.transport if writer else None


async def _close(client: Client) -> None:
    # A graceful close would go on sending what the kernel and the library still hold.
    if socket := _socket_of(client):
        socket.abort()
    with contextlib.suppress(Exception):
        await asyncio.wait_for(client.close(), 0.5)
    for subscription in client._subs.values():  # the library leaves their tasks if its last write failed
        subscription._stop_processing()
