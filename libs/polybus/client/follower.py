"""Joins markets' books by snapshot, and joins them again after a gap. Every reader of `pm.v1.book` uses it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Set

from polybus.client.replica import Replica
from polybus.client.requests import FAILURES, ask_once, typed_handler
from polybus.runtime.bus.connection import Bus, Subscription
from polybus.runtime.pacing import Backoff
from polybus.wire import subjects
from polybus.wire.books import BookMessage, Levels, Snapshot, Top

FETCH_SECS = 2.0
TICK_SECS = 0.1
BACKOFF = Backoff(0.1, 1.6)


class RetryQueue:
    """One kind of request that many markets need at once. `attempt` makes it, and returns whether that was enough."""

    def __init__(
        self,
        attempt: Callable[[str], Awaitable[bool]],
        at_once: int = 16,
        pause_secs: float = 0,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._attempt, self._at_once, self._pause_secs, self._now = attempt, at_once, pause_secs, now
        self._queue: asyncio.Queue[str] = asyncio.Queue()  # a market is in it at most once
        self._busy: set[str] = set()
        self._failed: dict[str, tuple[int, float]] = {}  # how often, and when the wait ends

    @property
    def on_first_try(self) -> bool:
        return not self._busy <= self._failed.keys()

    def want(self, market: str, now: float) -> None:
        """Call it for as long as the need lasts."""
        if market not in self._busy and now >= self._failed.get(market, (0, now))[1]:
            self._busy.add(market)
            self._queue.put_nowait(market)

    def reset(self, market: str) -> None:
        self._failed.pop(market, None)

    async def run(self) -> None:
        await asyncio.gather(*(self._work() for _ in range(self._at_once)))

    async def _work(self) -> None:
        while True:
            market = await self._queue.get()
            if await self._attempt(market):
                self.reset(market)
            else:
                failures = self._failed.get(market, (0, 0))[0] + 1
                self._failed[market] = failures, self._now() + BACKOFF.wait(failures)
            self._busy.discard(market)
            await asyncio.sleep(self._pause_secs)


def as_snapshot(top: Top) -> Snapshot:
    """A top stands alone, so it is a snapshot of one level a side."""
    books = [Levels(each.token, [each.bid] if each.bid else [], [each.ask] if each.ask else []) for each in top.books]
    return Snapshot(top.source, top.market, top.epoch, top.seq, top.status, top.event_ms, top.recv_us, 0, books)


async def fetch_snapshot(bus: Bus, market: str, *, tops: bool = False) -> Snapshot:
    """Ask once. Raises one of `FAILURES`."""
    subject, shape = (subjects.GET_TOP, Top) if tops else (subjects.GET_BOOK, Snapshot)
    reply = await ask_once(bus, f"{subject}.{market}", None, shape, FETCH_SECS)
    return as_snapshot(reply) if tops else reply


class BookFollower:
    """Keeps a replica of each of a changing set of markets. `run` must be running."""

    def __init__(self, bus: Bus, heartbeat_secs: float, on_change: Callable[[str, Replica], None]) -> None:
        self.replicas: dict[str, Replica] = {}
        self.refusals: dict[str, str] = {}
        """Why the last request for a market's snapshot failed."""
        self._bus, self._heartbeat_secs, self._on_change = bus, heartbeat_secs, on_change
        self._subscriptions: dict[str, Subscription] = {}
        self._snapshots = RetryQueue(self._join)
        self._handler = typed_handler(BookMessage, self._receive)

    def answered(self, market: str) -> Replica | None:
        """None until the market's worker has given a book, or has failed to."""
        replica = self.replicas.get(market)
        return replica if replica and (replica.books or market in self.refusals) else None

    def follow(self, markets: Set[str]) -> None:
        for market in self.replicas.keys() - markets:
            del self.replicas[market]
            self.refusals.pop(market, None)
            self._snapshots.reset(market)
            self._bus.unsubscribe(self._subscriptions.pop(market))
        for market in filter(subjects.is_part, markets - self.replicas.keys()):
            self.replicas[market] = Replica(self._heartbeat_secs)
            self._subscriptions[market] = self._bus.subscribe(subjects.book(market=market), self._handler, self._lose)
            self._snapshots.want(market, time.monotonic())

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._snapshots.run())
            while True:
                await asyncio.sleep(TICK_SECS)
                for market, replica in list(self.replicas.items()):
                    self._after(market, replica, changed=replica.tick(time.monotonic()))

    def _receive(self, message: BookMessage) -> None:
        if replica := self.replicas.get(message.market):
            self._after(message.market, replica, changed=replica.receive(message, time.monotonic()))

    def _lose(self, reason: str) -> None:
        for market, replica in list(self.replicas.items()):
            self._after(market, replica, changed=replica.lose())

    def _after(self, market: str, replica: Replica, *, changed: bool) -> None:
        if replica.needs_snapshot:
            self._snapshots.want(market, time.monotonic())
        if changed:
            self._on_change(market, replica)

    async def _join(self, market: str) -> bool:
        if (replica := self.replicas.get(market)) is None or not replica.needs_snapshot:
            return True
        try:
            changed = replica.reply(await fetch_snapshot(self._bus, market), time.monotonic())
        except FAILURES as error:
            if self.replicas.get(market) is replica:
                self.refusals[market] = str(error)
            return market not in self.replicas
        self.refusals.pop(market, None)
        if changed and self.replicas.get(market) is replica:
            self._on_change(market, replica)
        return not replica.needs_snapshot
