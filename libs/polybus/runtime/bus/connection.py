"""A NATS connection that never gives up and never delivers what was queued on an earlier one."""

import asyncio
import contextlib
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any

import nats.errors
from nats.aio.client import Client

from polybus.runtime.bus.parser import OURS, Message, ParserProtocol, Parts, cut
from polybus.runtime.cancellation import time_limit
from polybus.runtime.log import Log, redact
from polybus.runtime.pacing import TokenBucket
from polybus.runtime.ports import Handler
from polybus.wire.errors import BAD_REQUEST, RequestError

INTERNAL = "polybus."
MAX_QUEUED_BYTES = 128 * 2**20
MAX_UNSENT = 128
"""While a backlog is handled, messages are sent once there are this many: a few milliseconds' worth."""
RETRY_SECS = 0.25
DIAL_SECS = 3.0
WAITING = "waiting for NATS"
_HEADER_ROOM = 256
_PART = r"(?:[^\s.*>]+|\*)"
_SUBJECT = re.compile(rf"(?:{_PART}\.)*(?:{_PART}|>)")

log = Log(__name__)


class Unavailable(ConnectionError):
    """NATS cannot be reached, or nothing answers a request."""


@dataclass(eq=False)
class Subscription:
    subject: str
    on_message: Handler
    on_loss: Callable[[str], None] = lambda reason: None
    """Told, between the last message of one connection and the first of the next, that some may be missing."""


@lru_cache(maxsize=2**16)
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

    def __init__(
        self, options: Mapping[str, Any], *, most_per_sec: float | None = None, max_delay_secs: float | None = None
    ) -> None:
        """`options` are those of `nats.connect`.

        Past `most_per_sec` incoming messages, the connection is dropped with its backlog. With `max_delay_secs`, it
        measures how far behind the server it is.
        """
        self.connection = self.connections = 0
        self.dropped: Counter[str] = Counter()
        self.max_payload = 2**20 - _HEADER_ROOM
        self._options, self._max_delay_secs = options, max_delay_secs
        self._allowance = None if most_per_sec is None else TokenBucket(most_per_sec, most_per_sec)
        self._client: Client | None = None
        self._socket: asyncio.Transport | None = None
        self._keys: dict[Subscription, bytes] = {}
        self._handlers: dict[bytes, Handler] = {}
        self._numbers = count()
        self._last_error: Exception | None = None
        self._confirmed_at = float("-inf")
        self._queue: list[bytes] = []
        self._send_due = False
        self._parts = Parts()
        self._lost, self._up = asyncio.Event(), asyncio.Event()

    @property
    def queued_bytes(self) -> int:
        return sum(map(len, self._queue)) + (self._socket.get_write_buffer_size() if self._socket else 0)

    @property
    def current(self) -> bool:
        """Whether we have lately read all that the server had for us. A reader that is behind holds old prices."""
        limit = self._max_delay_secs
        return bool(self.connection) and (limit is None or time.monotonic() - self._confirmed_at <= limit)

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

    def send_after(self, secs: float) -> None:
        """Let what is published from now on wait that long at most, and not just for the next turn of the loop."""
        if not self._send_due:
            self._send_due = True
            asyncio.get_running_loop().call_later(secs, self._send)

    def subscribe(self, subject: str, handler: Handler, on_loss: Callable[[str], None] | None = None) -> Subscription:
        """It lasts across connections, and is in place before any later request is sent."""
        if not _SUBJECT.fullmatch(subject):  # it would end every connection that we make
            raise ValueError(f"{subject!r} is not a subject")
        subscription = Subscription(subject, handler, on_loss) if on_loss else Subscription(subject, handler)
        key = b"%b%d" % (OURS, next(self._numbers))
        self._command(b"SUB %b %b\r\n" % (_word(subject), key))
        self._keys[subscription], self._handlers[key] = key, handler
        return subscription

    def unsubscribe(self, subscription: Subscription) -> None:
        if key := self._keys.pop(subscription, None):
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
        """Raises `Unavailable`, or `PermissionError` if NATS does not let this user ask."""
        try:
            async with time_limit(timeout):
                await self._up.wait()
                self._send()
                if self._client:
                    return (await self._client.request(subject, payload, timeout)).data
        except nats.errors.MaxPayloadError:
            raise RequestError(BAD_REQUEST, f"the request on {subject} is larger than NATS takes") from None
        except (OSError, nats.errors.Error):
            pass
        if not self.connection:
            raise Unavailable("the connection to NATS is lost")
        if f'publish to "{subject.lower()}"' in str(self._last_error).lower():
            raise PermissionError(f"NATS does not let this user publish to {subject}")
        raise Unavailable(f"nothing answers on {subject}")

    async def flush(self, timeout: float = 1) -> bool:
        """Wait until the server has all that was published, and we have all that it had for us, or for `timeout`."""
        self._send()
        if (client := self._client) and self.connection:
            with contextlib.suppress(OSError, nats.errors.Error):
                async with time_limit(timeout):
                    await client.flush(int(timeout) + 1)
                    return client is self._client
        return False

    async def dial(self) -> Client:
        """Try each server once. Raises `Unavailable`."""

        async def closed() -> None:
            if client is self._client:
                self.reconnect()

        options = {"ping_interval": 5, **self._options, "error_cb": self._on_error, "closed_cb": closed}
        # The number of reconnections also bounds the tries of a first connection.
        options |= {"allow_reconnect": False, "max_reconnect_attempts": 1, "reconnect_time_wait": 0}
        servers = options.pop("servers")
        for server in random.sample(servers, len(servers)):
            client, self._last_error = Client(), None
            try:
                async with time_limit(DIAL_SECS):
                    await client.connect(server, **options)
            except (OSError, nats.errors.Error) as error:
                cause = self._last_error or error
                await _close(client)
            except asyncio.CancelledError:
                await _close(client)
                raise
            else:
                log.reset(WAITING)
                log.debug("connected to NATS", url=server)
                return client
        raise Unavailable(f"cannot connect to NATS at {redact(', '.join(servers))}: {str(cause) or 'no answer'}")

    async def run(self, client: Client | None = None) -> None:
        """Keep a connection for ever, beginning with a `client` from `dial` if there is one."""
        while True:
            try:
                client = client or await self.dial()
            except Unavailable as error:
                log.sparingly(WAITING, cause=str(error))
                await asyncio.sleep(RETRY_SECS)
                continue
            began = time.monotonic()
            await self._serve(client)
            client = None
            log.sparingly("lost the connection to NATS")
            for subscription in list(self._keys):
                subscription.on_loss("disconnected")
            await asyncio.sleep(began + RETRY_SECS - time.monotonic())  # the server may end each connection at once

    async def _serve(self, client: Client) -> None:
        self._client, socket = client, _socket_of(client)
        probe = asyncio.create_task(self._probe(self._max_delay_secs)) if self._max_delay_secs else None
        try:
            if socket and not socket.is_closing():
                ParserProtocol(socket, self._deliver)
                self._socket, self._parts, self.max_payload = socket, Parts(), client.max_payload - _HEADER_ROOM
                self.connection = self.connections = self.connections + 1
                self._confirmed_at = time.monotonic()
                for subscription, key in self._keys.items():
                    self._command(b"SUB %b %b\r\n" % (_word(subscription.subject), key))
                self._lost.clear()
                if reading := client._reading_task:  # it ends unnoticed at a reply that it cannot parse
                    reading.add_done_callback(lambda _: self.reconnect() if client is self._client else None)
                self._up.set()
                await self._lost.wait()
        finally:
            if probe:
                probe.cancel()
            self.reconnect()
            self._client = None
            await _close(client)

    async def _probe(self, max_delay_secs: float) -> None:
        """The server's answer to a ping queues behind all that it had for us when the ping arrived."""
        while self.connection:
            sent = time.monotonic()
            if await self.flush(60):
                self._confirmed_at = sent
            await asyncio.sleep(max_delay_secs / 10 if self.current else 0.01)

    async def _on_error(self, error: Exception) -> None:
        self._last_error = error
        if self.connection:
            log.sparingly("NATS reported an error", cause=str(error))

    def _publish_large(self, subject: str, payload: bytes) -> None:
        if not subject.startswith(INTERNAL):
            self.dropped["too_large"] += 1
            log.sparingly("a message exceeds the max_payload of NATS", subject=subject, bytes=len(payload))
            return
        for headers, part in cut(self._options["name"], payload, self.max_payload):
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
            log.sparingly("too many requests; dropping them")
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
        async with time_limit(0.5):
            await client.close()
    for subscription in client._subs.values():  # the library leaves their tasks if its last write failed
        subscription._stop_processing()
