"""The partitions assigned to a worker: their markets, kept in line with the plan and handed between workers."""

import msgspec
from msgspec import Struct

from polybus.runtime.cluster.assignment import partition_of
from polybus.runtime.cluster.handover import Positions
from polybus.runtime.cluster.membership import BEAT_SECS, TIMEOUT_SECS
from polybus.runtime.messages import feed
from polybus.runtime.messages.plan import Plan, same_market
from polybus.wire.books import CLOSED, STALE
from polybus.wire.market import Market
from polybus.worker.books import TokenBook
from polybus.worker.context import WorkerContext
from polybus.worker.feed_reader import FIRST_BOOKS_SECS, FeedReader
from polybus.worker.market import MarketState
from polybus.worker.status import BookStatus, Cause, Outage
from polybus.worker.timers import Heartbeats

LISTEN_SECS = feed.IDLE_SECS + 0.1
"""By then every ingestor has sent a batch, so we know where our copy of each sequence begins."""
MAX_WAIT_SECS = 1.0
"""For our own copy of the feed to reach a claimant's."""
UNHEARD_SECS = TIMEOUT_SECS + 2 * BEAT_SECS
"""What a worker published this long before it was found to be gone may never have arrived."""
FAILOVER_SECS = 15.0
"""Failures this close together count as one, since the first one's successor may not have announced its gaps."""
LINGER_SECS = 10.0
"""A closed market goes on saying so for this long, and one that the plan never names is let go after it."""
NO_WORKER = "no worker was running"


class _HandedMarket(Struct, array_like=True):
    record: Market
    books: list[tuple[str, dict[str, str], dict[str, str], int, int, int]]
    epoch: int
    event_ms: int
    recv_us: int
    verified_ms: int | None
    tick_size: str
    machine: BookStatus


class _HandedPartition(Struct):
    markets: list[_HandedMarket]
    positions: Positions


class AssignedPartitions:
    """The handover's `Owner` in a worker. Its keys are partition numbers."""

    pace = 16

    def __init__(self, context: WorkerContext, heartbeats: Heartbeats, max_lag_secs: float) -> None:
        self.plan = Plan()
        self.markets: dict[str, MarketState] = {}
        self.reader = FeedReader(context, self.markets, self._admit_unplanned, max_lag_secs)
        self._context, self._heartbeats = context, heartbeats
        self._held: dict[int, dict[str, MarketState]] = {}
        self._prepared_at: dict[int, float] = {}
        self._planned: dict[int, dict[str, Market]] = {}
        self._failed_us = 0  # when the cluster was last known to be whole; 0 if we were not there to see
        self._troubled_at = self._present_at = context.now
        self._saw_failure = self._has_plan = False
        self._unplanned_at: dict[MarketState, float] = {}
        self._given_up: dict[str, tuple[int, Outage]] = {}

    def set_plan(self, plan: Plan) -> None:
        before, self.plan = self.plan, plan
        for key, record in before.markets.items():
            if (now_planned := plan.markets.get(key)) is not record and not same_market(record, now_planned):
                del self._planned[partition_of(record)][key]
                self._given_up.pop(key, None)
                if market := self.markets.get(key):
                    self._retire(market)
        for key, record in plan.markets.items():
            if before.markets.get(key) is not record:
                partition = partition_of(record)
                self._planned.setdefault(partition, {})[key] = record
                if partition in self._held:
                    self._take_planned(record, partition)
        self._has_plan = True

    def prepare(self, key: str) -> None:
        self._prepared_at[int(key)] = self._context.now
        self.reader.prepare(int(key))

    def position(self, key: str) -> Positions | None:
        listened = self._context.now - self._prepared_at[int(key)] >= LISTEN_SECS
        return self.reader.buffered_from(int(key)) if listened else None

    def take_over(self, key: str, state: bytes | None) -> None:
        partition = int(key)
        held = self._held[partition] = {}
        handed = None if state is None else msgspec.msgpack.decode(state, type=_HandedPartition)
        for each in handed.markets if handed else ():
            self._unpack(each, partition)
        for record in self._planned.get(partition, {}).values():
            market = self._take_planned(record, partition)
            if handed is None:
                self._note_no_handover(market)
        self._context.observer.changed(held.values(), self._context.wall_us())
        self.reader.begin(partition, held.values(), handed.positions if handed else None)

    def can_release(self, key: str, position: Positions, waited: float) -> bool:
        ours = self.reader.positions(int(key))
        return all(ours.get(name, turn) >= turn - 1 for name, turn in position.items()) or waited >= MAX_WAIT_SECS

    def release(self, key: str, to: str) -> bytes:
        markets = list(self._held[int(key)].values())
        state = msgspec.msgpack.encode(_HandedPartition(list(map(_pack, markets)), self.reader.positions(int(key))))
        for market in markets:
            self._remove(market)
        return state

    def discard(self, key: str) -> None:
        self.reader.discard(int(key))
        for market in list(self._held.get(int(key), {}).values()):
            if market.books and market.market in self.plan.markets:
                outage = market.unheard_outage(UNHEARD_SECS)
                outage = outage or Outage(market.event_ms, "the worker was cut off", market.recv_us)
                outage.widen(UNHEARD_SECS)
                outage.reach_back(market.verified_ms)
                self._given_up[market.market] = market.event_ms, outage
            self._remove(market)
        self._held.pop(int(key), None)

    def contested(self, key: str) -> None:
        """Subscribers may be following the other owner's epoch."""
        for market in self._held[int(key)].values():
            market.machine.outage = Outage(None, "two workers held the market")
            market.begin_epoch()
            market.publish_first()

    def note_failure(self) -> None:
        """A peer has vanished."""
        self._saw_failure = True
        self.note_absence()

    def note_absence(self) -> None:
        """We are not in the cluster, and cannot see what becomes of it."""
        if self._present_at - self._troubled_at > FAILOVER_SECS:
            unseen_secs = self._context.now - self._present_at  # we may have been paused
            self._failed_us = self._context.wall_us() - int((unseen_secs + UNHEARD_SECS) * 1e6)
        self._troubled_at = self._context.now

    def tick(self) -> None:
        self._present_at = now = self._context.now
        self.reader.tick()
        for market, since in list(self._unplanned_at.items()):
            if now - since >= LINGER_SECS and market.status in (STALE, CLOSED) and self._has_plan:
                self._retire(market, linger=False)

    def _take_planned(self, record: Market, partition: int) -> MarketState:
        market = self.markets.get(record.market)
        reopened = market is not None and market.status == CLOSED and market in self._unplanned_at
        if market is None or reopened or not same_market(market.record, record):
            market = self._admit(record, partition)
            market.publish_first()
        elif market.record != record:
            market.set_record(record)
        self._unplanned_at.pop(market, None)
        self._context.observer.changed((market,), self._context.wall_us())
        return market

    def _note_no_handover(self, market: MarketState) -> None:
        """Something may have been missed since a worker last had the market."""
        self._context.resyncs.schedule(market.market, self._context.now)
        if market.market in self._given_up:
            market.event_ms, market.machine.outage = self._given_up.pop(market.market)
        elif self._saw_failure or self._failed_us:
            market.machine.outage = Outage(None, "its worker failed", self._failed_us)
        else:
            market.machine.outage = Outage(None, NO_WORKER)

    def _admit_unplanned(self, books: feed.Books) -> MarketState | None:
        return self._admit(books.record, books.partition) if books.partition in self._held else None

    def _admit(self, record: Market, partition: int, after_epoch: int = 0) -> MarketState:
        if known := self.markets.get(record.market):
            self._remove(known)
        market = MarketState(record, partition, self._context, after_epoch)
        self.markets[record.market] = self._held[partition][record.market] = market
        self._heartbeats.watch(market)
        self._context.resyncs.schedule(record.market, self._context.now + FIRST_BOOKS_SECS)
        if not self._has_plan:  # we cannot know that the market is new
            market.machine.outage = Outage(None, NO_WORKER)
        if record.market not in self.plan.markets:
            self._unplanned_at[market] = self._context.now
        return market

    def _unpack(self, handed: _HandedMarket, partition: int) -> None:
        """Take the market over in a new epoch, and say so at once."""
        self._given_up.pop(handed.record.market, None)
        market = self._admit(handed.record, partition, handed.epoch)
        for token, bids, asks, ms, compared_ms, replaced_ms in handed.books:
            market.books[token] = book = TokenBook(token, bids, asks, ms)
            book.compared_ms, book.replaced_ms = compared_ms, replaced_ms
        market.event_ms, market.recv_us, market.verified_ms = handed.event_ms, handed.recv_us, handed.verified_ms
        market.tick_size, market.machine = handed.tick_size, handed.machine
        if market.books and (handed.verified_ms or 0) < handed.event_ms:
            market.note_unsequenced(handed.event_ms, is_delta=False)
        self._context.resyncs.schedule(market.market, self._context.now)
        market.publish_first()

    def _retire(self, market: MarketState, *, linger: bool = True) -> None:
        market.end(Cause.ENDED if market.market in self.plan.closed else Cause.DROPPED)
        if market.status == CLOSED and linger:
            self._unplanned_at[market] = self._context.now
            self._context.observer.changed((market,), self._context.wall_us())
        else:
            self._remove(market)

    def _remove(self, market: MarketState) -> None:
        del self.markets[market.market], self._held[market.partition][market.market]
        self._unplanned_at.pop(market, None)
        market.remove()


def _pack(market: MarketState) -> _HandedMarket:
    books = [(b.token, b.bids, b.asks, b.ms, b.compared_ms, b.replaced_ms) for b in market.books.values()]
    times = market.event_ms, market.recv_us, market.verified_ms
    return _HandedMarket(market.record, books, market.epoch, *times, market.tick_size, market.machine)
