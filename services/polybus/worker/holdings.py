"""The partitions that a worker holds, kept in line with the plan and handed between workers."""

from collections.abc import Callable

import msgspec

from polybus.runtime.cluster.assignment import partition_of
from polybus.runtime.cluster.handover import Positions
from polybus.runtime.cluster.membership import BEAT_SECS, TIMEOUT_SECS
from polybus.runtime.messages import feed
from polybus.runtime.messages.plan import Plan
from polybus.runtime.ports import Handler, Port
from polybus.wire.books import CLOSED, STALE
from polybus.wire.market import Market
from polybus.worker import handover
from polybus.worker.chores import Heartbeats
from polybus.worker.desk import Desk
from polybus.worker.market import MarketState
from polybus.worker.outage import Outage
from polybus.worker.partition import FIRST_BOOKS_SECS, RESUME_SECS, Partition

MAX_WAIT_SECS = 1.0
"""For our own copy of the feed to reach a claimant's."""
UNHEARD_SECS = TIMEOUT_SECS + 2 * BEAT_SECS
"""What a worker published this long before it was found to be gone may never have arrived."""
FAILOVER_SECS = 15.0
"""Failures this close together count as one, since the heir of the first may not have announced its gaps."""
LINGER_SECS = 10.0
"""A closed market goes on saying so for this long, and one that the plan never names is let go after it."""


class Holdings:
    """The `Keeper` of a worker; its keys are partition numbers."""

    pace = 16

    def __init__(self, desk: Desk, port: Port, heartbeats: Heartbeats, reader: Callable[[Partition], Handler]) -> None:
        self.plan = Plan()
        self.partitions: dict[str, Partition] = {}
        self.markets: dict[str, MarketState] = {}
        self._desk, self._port, self._heartbeats, self._reader = desk, port, heartbeats, reader
        self._planned: dict[int, dict[str, Market]] = {}
        self._failed_us = 0
        """When the cluster was last known to be whole; 0 if we were not there to see."""
        self._troubled_at = self._present_at = desk.now
        self._saw_failure = self._has_plan = False
        self._homes: dict[str, int] = {}
        self._unplanned_at: dict[MarketState, float] = {}
        self._given_up: dict[str, tuple[int, Outage]] = {}

    def set_plan(self, plan: Plan) -> None:
        before, self.plan = self.plan, plan
        for key, record in before.markets.items():
            now_planned = plan.markets.get(key)
            if now_planned is not record and (now_planned is None or not _same_market(record, now_planned)):
                del self._planned[partition_of(record)][key]
                self._given_up.pop(key, None)
                if market := self.markets.get(key):
                    self._retire(market)
        for key, record in plan.markets.items():
            if before.markets.get(key) is not record:
                number = partition_of(record)
                self._planned.setdefault(number, {})[key] = record
                if (partition := self.partitions.get(str(number))) and partition.buffer is None:
                    self._take_planned(record, partition)
        self._has_plan = True

    def prepare(self, key: str) -> None:
        partition = Partition(int(key), self._desk, lambda record: self._admit(record, partition))
        self.partitions[key] = partition
        self._port.subscribe(f"{feed.SUBJECT}.{key}", self._reader(partition))

    def position(self, key: str) -> Positions | None:
        return self.partitions[key].position()

    def take_over(self, key: str, state: bytes | None) -> None:
        partition, desk = self.partitions[key], self._desk
        handed = None if state is None else msgspec.msgpack.decode(state, type=handover.Handover)
        for each in handed.markets if handed else ():
            self._given_up.pop(each.record.market, None)
            self._add(handover.unpack(each, desk, desk.now + RESUME_SECS), partition)
        for record in self._planned.get(partition.number, {}).values():
            market = self._take_planned(record, partition)
            if handed is None:
                self._note_orphan(market)
        desk.observer.changed(partition.markets.values(), desk.wall_us())
        partition.begin(handed.positions if handed else None)

    def can_release(self, key: str, mark: Positions, waited: float) -> bool:
        return self.partitions[key].has_reached(mark) or waited >= MAX_WAIT_SECS

    def release(self, key: str, to: str) -> bytes:
        partition = self.partitions[key]
        markets = list(partition.markets.values())
        state = msgspec.msgpack.encode(handover.Handover(list(map(handover.pack, markets)), partition.positions))
        for market in markets:
            self._remove(market)
        return state

    def discard(self, key: str) -> None:
        self._port.unsubscribe(f"{feed.SUBJECT}.{key}")
        for market in list(self.partitions.pop(key).markets.values()):
            if market.books and market.id in self.plan.markets:
                outage = market.unheard_outage(UNHEARD_SECS) or Outage(
                    market.event_ms, "the worker was cut off", market.recv_us
                )
                outage.widen(UNHEARD_SECS)
                outage.reach_back(market.verified_ms)
                self._given_up[market.id] = market.event_ms, outage
            self._remove(market)

    def contested(self, key: str) -> None:
        """Subscribers may be following the other holder's epoch."""
        for market in self.partitions[key].markets.values():
            market.outage = Outage(None, "two workers held the market")
            market.epoch, market.seq = self._desk.new_epoch(market.epoch), 0
            market.restore_status(market.status, market.reason)

    def note_failure(self) -> None:
        """A peer has vanished."""
        self._saw_failure = True
        self.note_absence()

    def note_absence(self) -> None:
        """We are not in the cluster, and cannot see what becomes of it."""
        if self._present_at - self._troubled_at > FAILOVER_SECS:
            unseen_secs = self._desk.now - self._present_at  # we may have been paused
            self._failed_us = self._desk.wall_us() - int((unseen_secs + UNHEARD_SECS) * 1e6)
        self._troubled_at = self._desk.now

    def tick(self) -> None:
        self._present_at = now = self._desk.now
        for partition in self.partitions.values():
            partition.tick()
        for market, since in list(self._unplanned_at.items()):
            if now - since >= LINGER_SECS and market.status in (STALE, CLOSED) and self._has_plan:
                self._retire(market, linger=False)

    def _take_planned(self, record: Market, partition: Partition) -> MarketState:
        market = self.markets.get(record.market)
        if market and (
            not _same_market(market.record, record) or (market.status == CLOSED and market in self._unplanned_at)
        ):
            self._remove(market)
            market = None
        if market is None:
            market = self._admit(record, partition)
            market.restore_status(market.status, market.reason)
        elif market.record != record:
            market.set_record(record)
        self._unplanned_at.pop(market, None)
        self._desk.observer.changed((market,), self._desk.wall_us())
        return market

    def _note_orphan(self, market: MarketState) -> None:
        """Nobody handed the market over, so something may have been missed since somebody last had it."""
        market.resync_at = self._desk.now
        if market.id in self._given_up:
            market.event_ms, market.outage = self._given_up.pop(market.id)
        elif self._saw_failure or self._failed_us:
            market.outage = Outage(None, "its worker failed", self._failed_us)
        else:
            market.outage = Outage(None, "no worker was running")

    def _admit(self, record: Market, partition: Partition) -> MarketState:
        if known := self.markets.get(record.market):  # it has changed partition
            self._remove(known)
        market = MarketState(record, self._desk)
        market.resync_at += FIRST_BOOKS_SECS
        if not self._has_plan:  # we cannot know that the market is new
            market.outage = Outage(None, "no worker was running")
        self._add(market, partition)
        return market

    def _add(self, market: MarketState, partition: Partition) -> None:
        self.markets[market.id] = partition.markets[market.id] = market
        self._homes[market.id] = partition.number
        self._heartbeats.watch(market)
        if market.id not in self.plan.markets:
            self._unplanned_at[market] = self._desk.now

    def _retire(self, market: MarketState, *, linger: bool = True) -> None:
        if market.id in self.plan.closed:
            market.close()
        if market.status == CLOSED and linger:
            self._unplanned_at[market] = self._desk.now
            self._desk.observer.changed((market,), self._desk.wall_us())
        else:
            market.drop()
            self._remove(market)

    def _remove(self, market: MarketState) -> None:
        del self.markets[market.id]
        if partition := self.partitions.get(str(self._homes.pop(market.id))):
            del partition.markets[market.id]
        self._unplanned_at.pop(market, None)
        market.remove()


def _same_market(one: Market, other: Market) -> bool:
    """A record may change in anything but what decides where its books are kept and published."""
    basket, other_basket = one.basket and one.basket.id, other.basket and other.basket.id
    return (one.group, one.tokens, basket) == (other.group, other.tokens, other_basket)
