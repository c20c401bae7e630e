"""The client's connection and its clock. In a replay, it hands messages to the program one at a time."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from heapq import heappop, heappush
from itertools import count
from typing import Any, Protocol

import msgspec

from polybus.client.requests import typed_handler
from polybus.runtime.bus.connection import Bus, Subscription
from polybus.runtime.bus.local import LocalSubscriptions
from polybus.runtime.ports import Handler
from polybus.wire import replay, subjects
from polybus.wire.books import BookMessage
from polybus.wire.replay import Ack, ReplayClock, ReplayEnd, ReplayTime

POLL_SECS = 0.002
QUICK_POLLS = 20
PATIENCE_SECS = 1.0
"""How long a reader may take over one item of a replay that is not lossless, before the next is handed out anyway."""
MAX_BEHIND = 200_000
_ORDERED = tuple(f"{subjects.PREFIX}.{name}." for name in ("book", "top", "trade", "market", "price", "arb", "order"))
_AS_OF = (f"{subjects.PREFIX}.get.", subjects.FOLLOW)

_decode = msgspec.json.Decoder(ReplayTime | ReplayClock | ReplayEnd).decode
log = logging.getLogger("polybus.client")


class Paced(Protocol):
    """A stream, as the timeline sees it."""

    ended: bool
    reader: asyncio.Task[Any] | None
    has_items: Callable[[], int]

    def end(self) -> None: ...


class BookReceiver(Protocol):
    """A tracker of full-depth books, as the timeline sees it."""

    def receive(self, body: BookMessage) -> None: ...
    def on_loss(self, reason: str, /) -> None: ...


class ClientClock:
    """The time as books are judged by it."""

    tick_secs = 0.1
    """Between looks for silent books."""
    lossless = False

    def now(self) -> float:
        return time.monotonic()

    def now_us(self) -> int:
        return time.time_ns() // 1000

    async def next_tick(self, secs: Callable[[], float], has_work: Callable[[], bool]) -> None:
        """Wait for the next of a series of ticks. A backtest passes over those at which there is no work."""
        await asyncio.sleep(secs())


class ClientTimeline(Bus, ClientClock):
    """On a live cluster it is a `Bus` with the wall clock.

    A replay runs ahead of its consumers. Once one is heard, the whole feed is received into a queue, and each message
    leaves it only when the program has dealt with the last. Requests then name the time that the program has reached.
    """

    def __init__(self, options: Mapping[str, Any], heartbeat_secs: float) -> None:
        super().__init__(options, max_delay_secs=heartbeat_secs)
        self.streams: Callable[[], Iterable[Paced]] = tuple
        self.joined: Callable[[], bool] = lambda: True
        self.replay_end: ReplayEnd | None = None
        self._at_us: int | None = None
        self._name = f"client-{secrets.token_hex(6)}"
        self._local = LocalSubscriptions()
        # When each message arrived, its subject and its body. An empty subject stands for a loss, with its reason.
        self._behind: deque[tuple[float, str, bytes]] = deque()
        self._arrived = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._parked: set[asyncio.Task[Any] | None] = set()
        self._timers: list[tuple[int, int, asyncio.Future[None]]] = []
        self._timer_numbers = count()
        self._requests = self._line = 0
        for subject in (replay.TIME, replay.CLOCK, replay.END):
            super().subscribe(subject, self._receive)

    def now(self) -> float:
        """For measuring silence. A message that waits in the queue has been heard."""
        return self._behind[0][0] if self._behind else time.monotonic()

    def now_us(self) -> int:
        return super().now_us() if self._at_us is None else self._at_us

    async def sleep(self, secs: float) -> None:
        if self._at_us is None or self.replay_end:
            await asyncio.sleep(secs)
            return
        woken = asyncio.get_running_loop().create_future()
        heappush(self._timers, (self._at_us + round(secs * 1e6), next(self._timer_numbers), woken))
        with self.parked():
            await woken

    async def await_markets(self) -> None:
        """Until the cluster has its first markets, which only a backtest has to wait for."""

    def pull(self, stream: Paced) -> bool:
        """Whether the stream has an item that its reader may take without giving the event loop a turn."""
        return False

    @contextlib.contextmanager
    def parked(self) -> Iterator[None]:
        """The running task waits for time to pass."""
        self._parked.add(task := asyncio.current_task())
        try:
            yield
        finally:
            self._parked.discard(task)

    def unpark(self, task: asyncio.Task[Any] | None) -> None:
        """It has been given something to do, and has not run yet."""
        self._parked.discard(task)

    def subscribe(self, subject: str, handler: Handler, on_loss: Callable[[str], None] | None = None) -> Subscription:
        subscription = super().subscribe(subject, handler, on_loss)
        if self._task:
            self._make_local(subscription)
        return subscription

    def subscribe_books(self, subject: str, receiver: BookReceiver) -> Subscription:
        """Typed, so that a backtest can deliver them with no JSON in between."""
        return self.subscribe(subject, typed_handler(BookMessage, receiver.receive), receiver.on_loss)

    def unsubscribe(self, subscription: Subscription) -> None:
        super().unsubscribe(subscription)
        self._local.remove(subscription)

    async def request(self, subject: str, payload: bytes = b"", timeout: float = 2) -> bytes:
        if self._at_us is not None and not self.replay_end and subject.startswith(_AS_OF):
            subject = replay.as_of(subject, self._at_us, self._line)
        self._requests += 1
        try:
            return await super().request(subject, payload, timeout)
        finally:
            self._requests -= 1

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    def _receive(self, subject: str, payload: bytes, reply: str) -> None:
        if self._task is None:
            self._begin(payload)
        if len(self._behind) >= MAX_BEHIND:
            self._behind = deque([self._behind[0]])  # that one is being handed out
            self._enqueue_loss("overflow")
        if self._task:
            self._behind.append((time.monotonic(), subject, payload))
            self._arrived.set()

    def _begin(self, payload: bytes) -> None:
        """A replay has been heard. From now on, the feed passes through the queue."""
        if (first := _read(payload)) is None:
            return
        for subject in (*(f"{prefix}>" for prefix in _ORDERED), subjects.HEALTH):
            super().subscribe(subject, self._receive, self._enqueue_loss if subject == subjects.HEALTH else None)
        for subscription in list(self._keys):
            if subscription.on_message != self._receive:
                self._make_local(subscription)
        is_its_start = isinstance(first, ReplayClock) and first.step == 0
        if self._local.all and not is_its_start:
            self._enqueue_loss("replay")
        self._at_us, self._line = first.at_us, getattr(first, "line", 0)
        self._task = asyncio.create_task(self._hand_out())

    def _make_local(self, subscription: Subscription) -> None:
        if subscription.subject.startswith(_ORDERED) or subscription.subject == subjects.HEALTH:
            super().unsubscribe(self._local.add(subscription))

    def _enqueue_loss(self, reason: str) -> None:
        self._behind.append((time.monotonic(), "", reason.encode()))
        self._arrived.set()

    async def _hand_out(self) -> None:
        for handled in count():
            while not self._behind:
                self._arrived.clear()
                await self._arrived.wait()
            _, subject, payload = self._behind[0]
            if not subject or self._local[subject]:
                await self._until_idle()
            elif subject in (replay.TIME, replay.CLOCK, replay.END) and (body := _read(payload)):
                await self._keep_time(body)
            self._deliver_next()
            if not handled % 500:
                await asyncio.sleep(0)

    def _deliver_next(self) -> None:
        _, subject, payload = self._behind[0]
        for subscription in self._local[subject] if subject else list(self._local.all):
            try:
                if subject:
                    subscription.on_message(subject, payload, "")
                else:
                    subscription.on_loss(payload.decode())
            except Exception:
                log.exception("cannot handle a message on %s", subject)
        self._behind.popleft()

    async def _keep_time(self, body: ReplayTime | ReplayClock | ReplayEnd) -> None:
        """Move the clock to the replay's time, and wake each sleeper on the way at the time that it asked for."""
        if isinstance(body, ReplayClock):
            self.lossless, self.replay_end = body.lossless, None
        waits = isinstance(body, ReplayClock) and body.wants_ack
        if body.at_us != self._at_us or waits or not isinstance(body, ReplayClock):
            await self._until_idle(for_reader=waits)
        while self._timers and (self._timers[0][0] <= body.at_us or isinstance(body, ReplayEnd)):
            at_us, _, woken = heappop(self._timers)
            if not woken.done():
                self._at_us = min(at_us, body.at_us)
                woken.set_result(None)
                if isinstance(body, ReplayEnd) and at_us > body.at_us:
                    self.replay_end = body
                await asyncio.sleep(0)
                await self._until_idle()
        self._at_us, self._line = body.at_us, getattr(body, "line", self._line)
        if isinstance(body, ReplayEnd):
            self.replay_end, self.lossless = body, False
            for stream in self.streams():
                stream.end()
        elif isinstance(body, ReplayClock) and waits:
            self.publish(replay.ACK, msgspec.json.encode(Ack(replay=body.replay, step=body.step, consumer=self._name)))

    async def _until_idle(self, *, for_reader: bool = False) -> None:
        """Wait until the program has dealt with all that it was given, and with `for_reader` until it wants more."""
        began = time.monotonic()
        for polls in count():
            busy = [stream for stream in self.streams() if not stream.ended and self._is_busy(stream)]
            has_reader = self._parked or self.replay_end or not (self.lossless or for_reader)
            if has_reader and not busy and not self._requests and self.joined():
                return
            if not self.lossless and not for_reader and time.monotonic() > began + PATIENCE_SECS:
                for stream in busy:
                    stream.reader = None
                return
            await asyncio.sleep(0 if polls < QUICK_POLLS else POLL_SECS)

    def _is_busy(self, stream: Paced) -> bool:
        if stream.reader is None or stream.reader.done():
            return self.lossless and stream.has_items() > 0
        return stream.reader not in self._parked


def _read(payload: bytes) -> ReplayTime | ReplayClock | ReplayEnd | None:
    try:
        body: ReplayTime | ReplayClock | ReplayEnd = _decode(payload)
    except (ValueError, RecursionError):
        return None
    return body
