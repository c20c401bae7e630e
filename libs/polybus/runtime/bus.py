"""A NATS connection that never gives up and never delivers what was queued on an earlier one."""

import asyncio
import contextlib
import random
import ssl
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from polybus.runtime.config import Settings
from polybus.runtime.log import Log
from polybus.runtime.ports import Handler

INTERNAL = "polybus."
MAX_QUEUED_BYTES = 128 * 2**20
RETRY_SECS = 0.25
_PART = "Polybus-Part"
_HEADER_ROOM = 256

log = Log(__name__)


def connect_options(settings: Settings) -> dict[str, Any]:
    """The arguments of `nats.connect` that say where to connect, and as whom."""
    auth = settings.nats
    options: dict[str, Any] = {"servers": list(settings.nats_url), "user": auth.user}
    options["password"] = auth.password and auth.password.get_secret_value()
    options["token"] = auth.token and auth.token.get_secret_value()
    options["user_credentials"] = auth.credentials_file and str(auth.credentials_file)
    if auth.tls_ca_file or auth.tls_cert_file or any(url.startswith("tls:") for url in settings.nats_url):
        options["tls"] = context = ssl.create_default_context(cafile=auth.tls_ca_file)
        if auth.tls_cert_file:
            context.load_cert_chain(auth.tls_cert_file, auth.tls_key_file)
    return options


class Bus:
    """Publishing and subscribing never wait. While there is no connection, messages are dropped and counted.

    The library's own reconnection would flush old ticks as if they were new, so each connection is a new client.
    Its `publish` costs a coroutine for each message and a task switch for each batch, so we write `PUB` to its socket
    ourselves. An internal message larger than the server's limit travels in parts.
    """

    def __init__(self, settings: Settings, name: str) -> None:
        self.connection = 0
        self.connections = 0
        self.dropped: Counter[str] = Counter()
        self.max_payload = 2**20 - _HEADER_ROOM
        self._socket: asyncio.WriteTransport | None = None
        self._settings, self._name = settings, name
        self._client: Client | None = None
        self._handlers: dict[str, tuple[Handler, str]] = {}
        self._subscriptions: dict[str, Subscription] = {}
        self._last_error: Exception | None = None
        self._resubscribe = False
        self._queue: list[bytes] = []
        self._parts: dict[tuple[str, str], list[bytes]] = {}
        self._wake = asyncio.Event()
        self._lost = asyncio.Event()
        self._up = asyncio.Event()

    @property
    def unread(self) -> int:
        """Messages received and not yet handled."""
        return sum(subscription.pending_msgs for subscription in self._subscriptions.values())

    @property
    def queued_bytes(self) -> int:
        return sum(map(len, self._queue)) + (self._socket.get_write_buffer_size() if self._socket else 0)

    def publish(self, subject: str, payload: bytes) -> None:
        if not self.connection:
            self.dropped["disconnected"] += 1
            return
        if " " in subject or not subject.isprintable() or not subject:
            raise ValueError(f"{subject!r} is not a subject")
        if not self._queue:
            asyncio.get_running_loop().call_soon(self.send_now)
        if len(payload) <= self.max_payload:
            self._queue.append(b"PUB %b %d\r\n%b\r\n" % (subject.encode(), len(payload), payload))
        else:
            self._publish_large(subject, payload)

    def send_now(self) -> None:
        """Write what was published, in one call. This happens anyway in the next turn of the loop."""
        if not self._queue or self._socket is None or self._client is None:
            return
        if self._resubscribe or self._client.pending_data_size:  # subscriptions must get there first
            asyncio.get_running_loop().call_later(0.001, self.send_now)
        elif self._socket.is_closing() or self._socket.get_write_buffer_size() > MAX_QUEUED_BYTES:
            self.dropped["overflow"] += len(self._queue)
            log.warning("NATS is not taking our messages; reconnecting")
            self.reconnect()
        else:
            self._socket.write(b"".join(self._queue))
            self._queue.clear()

    def subscribe(self, subject: str, handler: Handler, queue: str = "") -> None:
        """One handler a subject. It lasts across connections."""
        self._handlers[subject] = handler, queue
        self._resubscribe = True
        self._wake.set()

    def unsubscribe(self, subject: str) -> None:
        self._handlers.pop(subject, None)
        self._resubscribe = True
        self._wake.set()

    def reconnect(self) -> None:
        self.connection, self._socket = 0, None
        self._queue.clear()
        self._up.clear()
        self._lost.set()

    async def connected(self) -> None:
        await self._up.wait()

    async def request(self, subject: str, payload: bytes = b"", timeout: float = 2) -> bytes:
        """Raises `TimeoutError` whenever there is no answer, whatever the cause."""
        if self._client is None or not self.connection:
            raise TimeoutError("not connected to NATS")
        try:
            # The shield keeps a cancellation that the library would swallow if it came with the reply.
            return (await asyncio.shield(self._client.request(subject, payload, timeout))).data
        except nats.errors.Error as error:
            raise TimeoutError(f"no answer on {subject}") from error

    async def flush(self, timeout: float = 1) -> None:
        """Wait until the server has all that was published, or for `timeout`."""
        with contextlib.suppress(TimeoutError, nats.errors.Error):
            async with asyncio.timeout(timeout):
                while self._client and self.connection:
                    waiting = self._queue or self._resubscribe
                    await self._client.flush()
                    if not waiting:
                        return

    async def run(self) -> None:
        while True:
            self._client = client = await self._dial()
            self._socket, self.max_payload = _socket_of(client), client.max_payload - _HEADER_ROOM
            self.connections += 1
            self.connection, self._resubscribe = self.connections, True
            self._wake.set()
            subscriber = asyncio.create_task(self._keep_subscribed(client))
            try:
                await self._lost.wait()
                log.warning("lost the connection to NATS")
            finally:
                subscriber.cancel()
                self.reconnect()
                self._subscriptions, self._parts = {}, {}
                await _close(client)

    async def _dial(self) -> Client:
        options = connect_options(self._settings)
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
        if isinstance(error, nats.errors.SlowConsumerError):
            self.dropped["slow_consumer"] += 1
        if self.connection:
            log.sparingly("NATS reported an error", cause=str(error))

    def _publish_large(self, subject: str, payload: bytes) -> None:
        if not subject.startswith(INTERNAL):
            self.dropped["too_large"] += 1
            log.sparingly("a message exceeds the max_payload of NATS", subject=subject, bytes=len(payload))
            return
        starts = range(0, len(payload), self.max_payload)
        for index, start in enumerate(starts):
            head = f"NATS/1.0\r\n{_PART}: {self._name} {index} {len(starts)}\r\n\r\n".encode()
            part = head + payload[start : start + starts.step]
            self._queue.append(b"HPUB %b %d %d\r\n%b\r\n" % (subject.encode(), len(head), len(part), part))

    async def _keep_subscribed(self, client: Client) -> None:
        try:
            while True:
                await self._wake.wait()
                self._wake.clear()
                for subject in self._subscriptions.keys() - self._handlers.keys():
                    await self._subscriptions.pop(subject).unsubscribe()
                for subject, (_, queue) in list(self._handlers.items()):
                    if subject not in self._subscriptions:
                        self._subscriptions[subject] = await client.subscribe(subject, queue, self._reader(subject))
                self._resubscribe = self._wake.is_set()
                self._up.set()
        except (OSError, nats.errors.Error) as error:
            log.warning("cannot subscribe on NATS", cause=str(error))
            self.reconnect()

    def _reader(self, subject: str) -> Callable[[Msg], Awaitable[None]]:
        connection = self.connection

        async def read(message: Msg) -> None:
            entry = self._handlers.get(subject)
            if entry is None or connection != self.connection:
                return
            try:
                payload = self._reassemble(message) if message.headers else message.data
                if payload is not None:
                    entry[0](message.subject, payload, message.reply)
            except Exception:
                self.dropped["unhandled"] += 1
                log.exception("cannot handle a message", subject=message.subject)

        return read

    def _reassemble(self, message: Msg) -> bytes | None:
        header = (message.headers or {}).get(_PART)
        if header is None or not message.subject.startswith(INTERNAL):
            return message.data
        sender, index, count = header.split()
        key = message.subject, sender
        parts = [] if index == "0" else self._parts.pop(key, [])
        if len(parts) != int(index):  # an earlier part was lost, and with it the message
            return None
        parts.append(message.data)
        if len(parts) == int(count):
            return b"".join(parts)
        self._parts[key] = parts
        return None


def _socket_of(client: Client) -> asyncio.WriteTransport | None:
    writer: asyncio.StreamWriter | None = getattr(client._transport, "_io_writer", None)
    return writer.transport if writer else None


async def _close(client: Client) -> None:
    # A graceful close would go on sending what the kernel and the library still hold.
    if socket := _socket_of(client):
        socket.abort()
    with contextlib.suppress(Exception):
        await asyncio.wait_for(client.close(), 0.5)
    for subscription in client._subs.values():  # the library leaves their tasks if its last write failed
        subscription._stop_processing()
