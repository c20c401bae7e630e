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
from polybus.wire.subjects import PREFIX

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
    An internal message larger than the server's limit travels in parts.
    """

    def __init__(self, settings: Settings, name: str) -> None:
        self.connection = 0
        self.connections = 0
        self.dropped: Counter[str] = Counter()
        self.queued_bytes = 0
        self._settings, self._name = settings, name
        self._client: Client | None = None
        self._handlers: dict[str, tuple[Handler, str]] = {}
        self._subscriptions: dict[str, Subscription] = {}
        self._last_error: Exception | None = None
        self._resubscribe = False
        self._queue: list[tuple[str, bytes]] = []
        self._parts: dict[tuple[str, str], list[bytes]] = {}
        self._wake = asyncio.Event()
        self._lost = asyncio.Event()
        self._up = asyncio.Event()

    @property
    def max_payload(self) -> int:
        return (self._client.max_payload if self._client else 2**20) - _HEADER_ROOM

    @property
    def unread(self) -> int:
        """Messages received and not yet handled."""
        return sum(subscription.pending_msgs for subscription in self._subscriptions.values())

    def publish(self, subject: str, payload: bytes) -> None:
        if not self.connection:
            self.dropped["disconnected"] += 1
        elif self.queued_bytes > MAX_QUEUED_BYTES:
            self.dropped["overflow"] += len(self._queue) + 1
            log.error("NATS is not taking our messages; reconnecting")
            self.reconnect()
        else:
            if not self._queue:
                self._wake.set()
            self._queue.append((subject, payload))
            self.queued_bytes += len(payload)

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
        self.connection = 0
        self._up.clear()
        self._lost.set()

    async def connected(self) -> None:
        await self._up.wait()

    async def request(self, subject: str, payload: bytes = b"", timeout: float = 2) -> bytes:
        """Raises `TimeoutError` whenever there is no answer, whatever the cause."""
        if self._client is None or not self.connection:
            raise TimeoutError("not connected to NATS")
        try:
            return (await self._client.request(subject, payload, timeout)).data
        except nats.errors.Error as error:
            raise TimeoutError(f"no answer on {subject}") from error

    async def flush(self, timeout: float = 1) -> None:
        """Wait until the server has all that was published, or for `timeout`."""
        with contextlib.suppress(TimeoutError, nats.errors.Error):
            async with asyncio.timeout(timeout):
                while self._client and self.connection:
                    waiting = self.queued_bytes or self._queue or self._resubscribe
                    await self._client.flush()
                    if not waiting:
                        return

    async def run(self) -> None:
        while True:
            self._client = client = await self._dial()
            self.connections += 1
            self.connection, self._resubscribe = self.connections, True
            self._wake.set()
            writer = asyncio.create_task(self._write(client))
            try:
                await self._lost.wait()
                log.warning("lost the connection to NATS")
            finally:
                writer.cancel()
                self.reconnect()
                self._queue, self.queued_bytes, self._subscriptions, self._parts = [], 0, {}, {}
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

    async def _write(self, client: Client) -> None:
        try:
            while True:
                await self._wake.wait()
                self._wake.clear()
                if self._resubscribe:
                    await self._sync_subscriptions(client)
                batch, self._queue = self._queue, []
                limit = self.max_payload
                for subject, payload in batch:
                    if len(payload) <= limit:
                        await client.publish(subject, payload)
                    else:
                        await self._publish_large(client, subject, payload)
                    self.queued_bytes -= len(payload)
        except (OSError, nats.errors.Error) as error:
            log.warning("cannot write to NATS", cause=str(error))
        finally:
            if client is self._client:
                self.reconnect()

    async def _publish_large(self, client: Client, subject: str, payload: bytes) -> None:
        if subject.startswith((PREFIX, "_INBOX")):
            self.dropped["too_large"] += 1
            log.sparingly("a message exceeds the max_payload of NATS", subject=subject, bytes=len(payload))
            return
        starts = range(0, len(payload), self.max_payload)
        for index, start in enumerate(starts):
            header = {_PART: f"{self._name} {index} {len(starts)}"}
            await client.publish(subject, payload[start : start + starts.step], headers=header)

    async def _sync_subscriptions(self, client: Client) -> None:
        self._resubscribe = False
        for subject in self._subscriptions.keys() - self._handlers.keys():
            await self._subscriptions.pop(subject).unsubscribe()
        for subject, (_, queue) in list(self._handlers.items()):
            if subject not in self._subscriptions:
                self._subscriptions[subject] = await client.subscribe(subject, queue, self._reader(subject))
        self._up.set()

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
        if header is None or message.subject.startswith(PREFIX):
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


async def _close(client: Client) -> None:
    # A graceful close would go on sending what the kernel and the library still hold.
    writer = getattr(client._transport, "_io_writer", None)
    if writer is not None:
        writer.transport.abort()
    with contextlib.suppress(Exception):
        await asyncio.wait_for(client.close(), 0.5)
    for subscription in client._subs.values():  # the library leaves their tasks if its last write failed
        subscription._stop_processing()
