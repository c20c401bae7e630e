"""An ingestor, given a bus, a clock and sockets. The service supplies real ones; simulations, their own."""

from collections.abc import Set
from random import Random

import msgspec

from polybus.exchange.protocol import Exchange
from polybus.exchange.sequence import SequenceRule
from polybus.ingestor.dialling import ConnectionPool
from polybus.ingestor.dispatcher import Dispatcher
from polybus.ingestor.leg import Sockets
from polybus.ingestor.market_handover import AssignedMarkets
from polybus.ingestor.publisher import BatchPublisher
from polybus.ingestor.recent import RecentCache
from polybus.ingestor.shard import Shard
from polybus.ingestor.stream import IngestorCounts, PendingWork, Stream
from polybus.ingestor.subscriptions import SubscriptionQueue
from polybus.runtime.cluster.assignment import assign
from polybus.runtime.cluster.handover import Member
from polybus.runtime.config import Settings
from polybus.runtime.messages import feed
from polybus.runtime.messages.plan import Plan, same_market
from polybus.runtime.ports import Clock, Port
from polybus.wire.market import Market

MAX_STEP_SECS = 0.12
"""Deadlines run on a clock that gains at most this in a tick, so that a stall of ours is not blamed on a leg."""


class Ingestor:
    """Call `tick` every `TICK_SECS`, and `flush` after each turn of the loop that delivered frames."""

    def __init__(
        self, me: str, settings: Settings, exchange: Exchange, port: Port, clock: Clock, sockets: Sockets, rng: Random
    ) -> None:
        self.clock, self._settings, self._codec, self._limits, self._rng = (
            clock,
            settings,
            exchange.codec(),
            exchange.limits,
            rng,
        )
        self.counts, self.rule, self._pending = IngestorCounts(), SequenceRule(), PendingWork()
        self.recent = RecentCache(settings.exchange_config.dedup)
        self.pool = ConnectionPool(settings.connection_pool.dials_per_sec, self._codec, sockets)
        self.queue = SubscriptionQueue(self.pool.legs)
        self._publisher = BatchPublisher(me, port, clock, self.rule)
        self._dispatcher = Dispatcher(self._codec, self._publisher, self.recent, self.queue, self.counts, clock)
        self.markets = AssignedMarkets(self._new_stream, self._new_shard, self._dispatcher, self._pending)
        self.member = Member("ingestor", me, port, clock, self.markets, self._share, self.flush)
        self._ticked_at = clock.now()
        self._first_recv_us = 0
        port.subscribe(feed.RESYNC, self._resync_asked)

    def set_plan(self, plan: Plan) -> None:
        self.markets.plan, self.queue.followed = plan, plan.followed
        for market, stream in list(self.markets.streams.items()):
            if (record := plan.markets.get(market)) is stream.record:
                continue
            if record and same_market(stream.record, record):
                stream.record = record
            else:
                stream.send(feed.Closed) if market in plan.closed else stream.stale("dropped")
                self.member.handover.forget(market)
        self.member.reshare()

    def opened(self, number: int) -> None:
        if leg := self.pool.legs.get(number):
            self.markets.unsubscribe_leavers()
            self.markets.shards[leg.shard].opened(leg, self.markets.now)
            self.queue.send(self.markets.now, self.clock.now())

    def frames(self, number: int, frames: list[bytes]) -> None:
        if leg := self.pool.legs.get(number):
            if not self._first_recv_us:
                self._publisher.recv_us = self._first_recv_us = self.clock.wall_us()
            self._dispatcher.frames(leg, frames, self.markets.now)

    def closed(self, number: int, code: int, reason: str) -> None:
        if leg := self.pool.legs.get(number):
            all_ended = self._codec.is_final_close(code, reason)
            self.markets.shards[leg.shard].closed(leg, code, reason, self.markets.now, all_ended=all_ended)

    def flush(self) -> None:
        publisher = self._publisher
        if publisher.records or publisher.messages:
            if self.member.has_lease(now := self.clock.now()):
                publisher.flush(now)
                if self._first_recv_us:
                    self.counts.latency.add(self.clock.wall_us() - self._first_recv_us)
            else:
                publisher.discard()
        self._first_recv_us = 0

    def tick(self) -> None:
        markets, exact_now = self.markets, self.clock.now()
        markets.now = now = markets.now + min(exact_now - self._ticked_at, MAX_STEP_SECS)
        self._ticked_at, self._publisher.recv_us = exact_now, self.clock.wall_us()
        has_lease = self.member.tick()
        markets.unsubscribe_leavers()
        self._do_pending(now)
        markets.tick(exact_now)
        self.queue.send(now, exact_now)
        self.recent.expire(now)
        self.flush()
        if has_lease:
            self._publisher.forget_silent(exact_now)
            self._publisher.flush(self.clock.now())

    def recycle(self, shards: Set[int]) -> None:
        for number in shards & self.markets.shards.keys():
            self.markets.shards[number].replacer.request()

    def stop(self) -> None:
        """Flag whatever nobody took over."""
        for stream in self.markets.streams.values():
            stream.stale("the ingestor stopped")
        self.flush()
        self.member.membership.sign_off()

    def _new_stream(self, record: Market, shard: int) -> Stream:
        dedup = self._settings.exchange_config.dedup.enabled
        return Stream(record, shard, self._publisher, self._pending, self.rule, self.counts, dedup=dedup)

    def _new_shard(self, number: int) -> Shard:
        return Shard(number, self.pool, self.queue, self._settings, self._limits, self._rng, self.markets.now)

    def _share(self, members: frozenset[str]) -> Set[str]:
        markets, settings = self.markets, self._settings
        shard_of = markets.plan.shard_of
        shards = set(shard_of.values())
        ours = {shard for shard, owner in assign(shards, members).items() if owner == self.member.me}
        planned = len(shards) * settings.connection_pool.connections_per_shard
        self.pool.spare = max(
            (settings.exchange_config.connections.max_connections - planned) // (len(members) or 1), 1
        )
        for market, stream in list(markets.streams.items()):
            if shard_of[market] in ours and shard_of[market] != stream.shard:
                markets.move(stream, shard_of[market])
        return {market for market, shard in shard_of.items() if shard in ours}

    def _do_pending(self, now: float) -> None:
        pending, legs = self._pending, self.pool.legs
        for stream in list(pending.waiting):
            if not stream.arbiter.expire_holds(now):
                del pending.waiting[stream]
        for (stream, number), at_once in pending.resubscriptions.items():
            leg = legs.get(number)
            if leg and leg.streams.get(stream.id) is stream:
                leg.retry_later(stream, now, at_once=at_once)
        for stream in pending.overtaken:  # whatever kept these changes from us may be keeping others
            shard = self.markets.shards.get(stream.shard)
            for leg in shard.legs.members if shard else ():
                if stream.arbiter.trusted.get(leg.number, 2**63) < stream.arbiter.watermark:
                    leg.note_fault("missed changes")
        for stream in pending.resyncs:
            self.counts.resyncs["evidence"] += 1
            self._resync(stream)
        pending.resubscriptions.clear()
        pending.overtaken.clear()
        pending.resyncs.clear()

    def _resync_asked(self, subject: str, payload: bytes, reply: str) -> None:
        for market in msgspec.json.decode(payload, type=list[str]):
            if stream := self.markets.streams.get(market):
                if stream.resolved:
                    stream.send(feed.Closed)
                elif stream.arbiter.covered:
                    self.counts.resyncs["worker"] += not stream.arbiter.wants_books
                    stream.arbiter.request_books()
                    self._resync(stream)

    def _resync(self, stream: Stream) -> None:
        if shard := self.markets.shards.get(stream.shard):
            shard.resyncs.add(stream, self.markets.now)
