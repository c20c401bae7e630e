"""A consumer's connection to NATS, which comes back by itself and knows whether it is keeping up."""

import asyncio
import contextlib
import logging
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from polybus.wire.errors import BAD_REQUEST, RequestError

RETRY_SECS = 0.25
DIAL_SECS = 3.0

_PART = r"(?:[^\s.*>]+|\*)"
_SUBJECT = re.compile(rf"(?:{_PART}\.)*(?:{_PART}|>)")

log = logging.getLogger("polybus.client")


class Unavailable(ConnectionError):
    """NATS cannot be reached, or nothing answers a request."""


@dataclass(eq=False)
class Listener:
    subject: str
    on_message: Callable[[Msg], None]
    on_loss: Callable[[str], None]
    """Told why messages may have been missed."""

    def __post_init__(self) -> None:
        if not _SUBJECT.fullmatch(self.subject):  # it would end every connection that we make
            raise ValueError(f"{self.subject!r} is not a subject")

    async def deliver(self, message: Msg) -> None:
        self.on_message(message)


class Link:
    """Each connection is a new client, because the library gives up for good after some errors from the server."""

    def __init__(self, servers: Sequence[str], options: Mapping[str, Any], max_delay_secs: float) -> None:
        self._servers, self._options, self._max_delay_secs = list(servers), options, max_delay_secs
        self._client: Client | None = None
        self._listeners: set[Listener] = set()
        self._subscriptions: dict[Listener, Subscription] = {}
        self._error: Exception | None = None
        self._confirmed = float("-inf")
        self._changed = asyncio.Event()
        self._ready = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def current(self) -> bool:
        """Whether we have lately read all that the server had for us. A reader that is behind holds old prices."""
        return time.monotonic() - self._confirmed <= self._max_delay_secs

    @property
    def unread(self) -> int:
        """Messages received and not yet handled."""
        return sum(subscription.pending_msgs for subscription in self._subscriptions.values())

    @property
    def idle(self) -> bool:
        return self._ready.is_set() and not self.unread

    async def open(self) -> None:
        self._task = self._task or asyncio.create_task(self._run(await self._dial()))
        await self._ready.wait()

    async def close(self) -> None:
        while self._task and not self._task.done():  # a dial can swallow a cancellation, as a request can
            self._task.cancel()
            await asyncio.wait([self._task], timeout=2)

    def add(self, listener: Listener) -> None:
        """It is subscribed before any later request is sent."""
        self._listeners.add(listener)
        self._ready.clear()
        self._changed.set()

    def remove(self, listener: Listener) -> None:
        self._listeners.discard(listener)
        self._changed.set()

    async def publish(self, subject: str, payload: bytes) -> None:
        """Only for what is repeated if it is lost."""
        with contextlib.suppress(OSError, nats.errors.Error):
            if self._client:
                await self._client.publish(subject, payload)

    async def request(self, subject: str, payload: bytes, timeout: float) -> bytes:
        try:
            async with asyncio.timeout(timeout):
                await self._ready.wait()
                if self._client:
                    with _keeping_cancellation():
                        return (await self._client.request(subject, payload, timeout)).data
        except nats.errors.MaxPayloadError:
            raise RequestError(BAD_REQUEST, f"the request on {subject} is larger than NATS takes") from None
        except (OSError, nats.errors.Error):
            pass
        if not self._client:
            raise Unavailable("the connection to NATS is lost")
        if f'publish to "{subject.lower()}"' in str(self._error).lower():
            raise PermissionError(f"NATS does not let this user publish to {subject}")
        raise Unavailable(f"nothing answers on {subject}")

    async def _dial(self) -> Client:
        async def closed() -> None:
            self._changed.set()

        for server in random.sample(self._servers, len(self._servers)):
            client, self._error = Client(), None
            # The number of reconnections also bounds the tries of a first connection.
            ours = {"allow_reconnect": False, "max_reconnect_attempts": 1, "reconnect_time_wait": 0}
            options = {"ping_interval": 5, **self._options, **ours, "error_cb": self._on_error, "closed_cb": closed}
            try:
                async with asyncio.timeout(DIAL_SECS):
                    await client.connect(server, **options)
            except (OSError, nats.errors.Error) as error:
                cause = self._error or error
                await _close(client)
            else:
                return client
        where = ", ".join(re.sub(r"[^/]*@", "", server) for server in self._servers)
        raise Unavailable(f"cannot connect to NATS at {where}: {str(cause) or 'no answer'}")

    async def _run(self, client: Client) -> None:
        while True:
            began = time.monotonic()
            await self._serve(client)
            log.warning("lost the connection to NATS; reconnecting")
            for listener in list(self._listeners):
                listener.on_loss("disconnected")
            await asyncio.sleep(began + RETRY_SECS - time.monotonic())  # the server may end each connection at once
            client = await self._redial()

    async def _redial(self) -> Client:
        while True:
            with contextlib.suppress(Unavailable):
                return await self._dial()
            await asyncio.sleep(RETRY_SECS)

    async def _serve(self, client: Client) -> None:
        self._client, self._confirmed = client, time.monotonic()
        probe = asyncio.create_task(self._probe(client))
        # The library stops reading, and tells nobody, at a message that it cannot parse: a subject that is not UTF-8.
        reading = client._reading_task
        assert reading
        reading.add_done_callback(lambda _: self._changed.set())
        try:
            with contextlib.suppress(OSError, nats.errors.Error):
                while client.is_connected and not reading.done():
                    self._changed.clear()
                    await self._subscribe(client)
                    if not self._changed.is_set():
                        self._ready.set()
                    await self._changed.wait()
        finally:
            probe.cancel()
            self._ready.clear()
            self._client, self._confirmed, self._subscriptions = None, float("-inf"), {}
            await _close(client)

    async def _subscribe(self, client: Client) -> None:
        for listener in self._subscriptions.keys() - self._listeners:
            await self._subscriptions.pop(listener).unsubscribe()
        for listener in self._listeners - self._subscriptions.keys():
            self._subscriptions[listener] = await client.subscribe(listener.subject, cb=listener.deliver)

    async def _probe(self, client: Client) -> None:
        """The server's answer to a ping queues behind all that it had for us when the ping arrived."""
        while client.is_connected:
            sent = time.monotonic()
            with contextlib.suppress(OSError, nats.errors.Error):
                await client.flush(60)
                if client is self._client:
                    self._confirmed = sent
            await asyncio.sleep(self._max_delay_secs / 10 if self.current else 0.01)
        self._changed.set()  # the library does not call back if it fails while closing

    async def _on_error(self, error: Exception) -> None:
        self._error = error
        if isinstance(error, nats.errors.SlowConsumerError):
            for listener, subscription in list(self._subscriptions.items()):
                if subscription is error.sub:
                    listener.on_loss("overflow")
        elif self._client:
            log.warning("NATS: %s", error)


@contextlib.contextmanager
def _keeping_cancellation() -> Iterator[None]:
    """Before Python 3.12, the library's `wait_for` loses a cancellation that comes together with the reply."""
    task = asyncio.current_task()
    before = task.cancelling() if task else 0
    try:
        yield
    finally:
        if task and task.cancelling() > before:
            raise asyncio.CancelledError


async def _close(client: Client) -> None:
    with contextlib.suppress(Exception):
        await asyncio.wait_for(client.close(), 1)
