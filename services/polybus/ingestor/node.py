"""An ingestor, given a bus, a clock and sockets. The service supplies real ones; simulations, their own."""

from collections.abc import Set
from random import Random

import msgspec

from polybus.exchange.protocol import Exchange
from polybus.exchange.sequence import SequenceRule
from polybus.ingestor.holdings import Holdings
from polybus.ingestor.intake import Intake
from polybus.ingestor.leg import MEMBER, Sockets
from polybus.ingestor.outlet import Outlet
from polybus.ingestor.pool import Pool
from polybus.ingestor.stream import Stream
from polybus.ingestor.trades import Memory
from polybus.runtime.cluster.assignment import assign, partition_of
from polybus.runtime.cluster.handover import Member
from polybus.runtime.config import Settings
from polybus.runtime.messages import feed
from polybus.runtime.messages.plan import Plan
from polybus.runtime.ports import Clock, Port

MAX_STEP_SECS = 0.12
"""Deadlines run on a clock that gains at most this in a tick, so that a stall of ours is not blamed on a leg."""


class Ingestor:
    """Call `tick` every `TICK_SECS`, and `flush` after each turn of the loop that delivered frames."""

    def __init__(
        self, me: str, settings: Settings, exchange: Exchange, port: Port, clock: Clock, sockets: Sockets, rng: Random
    ) -> None:
        dedup = settings.exchange_config.dedup
        rule = SequenceRule()
        self._outlet = Outlet(me, port, rule)
        self.pool = Pool(settings, exchange, sockets, self._outlet, rule, rng)
        self.memory = Memory(dedup)
        self._intake = Intake(self.pool, self.memory, clock)
        self.holdings = Holdings(self.pool, self._intake, self.memory, dedup=dedup.enabled)
        self.member = Member("ingestor", me, port, clock, self.holdings, self._share, self.flush)
        self._clock = clock
        self._ticked_at = clock.now()
        self._first_recv_us = 0
        port.subscribe(feed.RESYNC, self._resync_asked)

    def set_plan(self, plan: Plan) -> None:
        holdings = self.holdings
        holdings.plan, self.pool.queue.followed = plan, plan.followed
        for market, stream in list(holdings.streams.items()):
            record = plan.markets.get(market)
            if record is stream.record:
                continue
            if record and record.tokens == stream.tokens and partition_of(record) == stream.partition:
                stream.record = record
            else:
                stream.send(feed.Closed(market) if market in plan.closed else feed.Stale(market, "dropped"))
                self.member.handover.forget(market)
        self.member.reshare()

    def opened(self, number: int) -> None:
        if leg := self.pool.legs.get(number):
            self.holdings.unsubscribe_leavers()
            self.holdings.shards[leg.shard].opened(leg, self.holdings.now)

    def frames(self, number: int, frames: list[bytes]) -> None:
        if leg := self.pool.legs.get(number):
            if not self._first_recv_us:
                self._outlet.recv_us = self._first_recv_us = self._clock.wall_us()
            self._intake.frames(leg, frames, self.holdings.now)

    def closed(self, number: int, code: int, reason: str) -> None:
        if leg := self.pool.legs.get(number):
            self.holdings.shards[leg.shard].closed(leg, code, reason, self.holdings.now)

    def flush(self) -> None:
        outlet = self._outlet
        if outlet.records or outlet.messages:
            now = self._clock.now()
            if self.member.has_lease(now):
                outlet.flush(now)
                if self._first_recv_us:
                    self.pool.counts.latency.add(self._clock.wall_us() - self._first_recv_us)
            else:
                outlet.discard()
        self._first_recv_us = 0

    def tick(self) -> None:
        holdings, exact_now = self.holdings, self._clock.now()
        holdings.now = now = holdings.now + min(exact_now - self._ticked_at, MAX_STEP_SECS)
        self._ticked_at = self.pool.exact_now = exact_now
        self._outlet.recv_us = self._clock.wall_us()
        if self.member.tick():
            self._outlet.keep_alive(exact_now)
        holdings.unsubscribe_leavers()
        self._serve_requests(now)
        holdings.tick()
        self.memory.expire(now)
        self.flush()

    def recycle(self, shards: Set[int]) -> None:
        for number in shards & self.holdings.shards.keys():
            self.holdings.shards[number].recycler.request()

    def stop(self) -> None:
        """Flag whatever nobody took over."""
        for stream in self.holdings.streams.values():
            stream.stale("the ingestor stopped")
        self.flush()
        self.member.membership.sign_off()

    def _share(self, members: frozenset[str]) -> Set[str]:
        holdings, pool = self.holdings, self.pool
        shard_of = holdings.plan.shard_of
        shards = set(shard_of.values())
        ours = {shard for shard, owner in assign(shards, members).items() if owner == self.member.me}
        spare = pool.connections.max_connections - len(shards) * pool.settings.connections_per_shard
        pool.spare = max(spare // max(len(members), 1), 1)
        for market, stream in list(holdings.streams.items()):
            if shard_of[market] in ours and shard_of[market] != stream.home:
                holdings.rehome(stream, shard_of[market])
        return {market for market, shard in shard_of.items() if shard in ours}

    def _serve_requests(self, now: float) -> None:
        requests, legs = self.holdings.requests, self.pool.legs
        for stream in list(requests.waiting):
            if not stream.arbiter.settle(now):
                del requests.waiting[stream]
        for (stream, number), at_once in requests.resubscriptions.items():
            leg = legs.get(number)
            if leg and leg.streams.get(stream.id) is stream:
                leg.retry_later(stream, now, at_once=at_once)
        for stream in requests.overtaken:  # whatever kept these changes from us may be keeping others
            shard = self.holdings.shards.get(stream.home)
            for leg in shard.legs if shard else ():
                if leg.role == MEMBER and stream.arbiter.trusted.get(leg.number, 2**63) < stream.arbiter.watermark:
                    leg.ailment = leg.ailment or "missed changes"
        for stream in requests.resyncs:
            self.pool.counts.resyncs["evidence"] += 1
            self._resync(stream)
        requests.resubscriptions.clear()
        requests.overtaken.clear()
        requests.resyncs.clear()

    def _resync_asked(self, subject: str, payload: bytes, reply: str) -> None:
        for market in msgspec.json.decode(payload, type=list[str]):
            if stream := self.holdings.streams.get(market):
                if stream.resolved:
                    stream.send(feed.Closed(market))
                elif stream.arbiter.covered:
                    self.pool.counts.resyncs["worker"] += not stream.arbiter.wants_books
                    stream.arbiter.request_books()
                    self._resync(stream)

    def _resync(self, stream: Stream) -> None:
        if shard := self.holdings.shards.get(stream.home):
            shard.repair.resync(stream, self.holdings.now)
