"""The markets that an ingestor holds, the shards that carry them, and their moves between both."""

import msgspec
from msgspec import Struct

from polybus.ingestor.arbiter import Position
from polybus.ingestor.intake import Intake
from polybus.ingestor.pool import Pool
from polybus.ingestor.shard import Shard
from polybus.ingestor.stream import Requests, Stream
from polybus.ingestor.trades import Memory, Recent
from polybus.runtime.cluster.handover import Positions
from polybus.runtime.messages import feed
from polybus.runtime.messages.plan import Plan

OVERLAP_SECS = 0.5
"""Both carriers of a moving market overlap at least this long, for trades that the old one has yet to get."""
MAX_OVERLAP_SECS = 1.5
MOVE_TIMEOUT_SECS = 20.0


class Handover(Struct):
    position: Position
    recent: Recent
    resolved: bool
    progress: list[tuple[int, int]] | None


class Holdings:
    """The `Keeper` of an ingestor; its keys are markets."""

    pace = 5000

    def __init__(self, pool: Pool, intake: Intake, memory: Memory, *, dedup: bool) -> None:
        self.plan = Plan()
        self.now = 0.0
        self.streams: dict[str, Stream] = {}
        self.shards: dict[int, Shard] = {}
        self.requests = Requests()
        self._pool, self._intake, self._memory, self._dedup = pool, intake, memory, dedup
        self._outlet = pool.outlet
        self._moving: dict[Stream, tuple[float, float | None]] = {}  # since when, and carried at home since when
        self._leaving: list[Stream] = []

    def prepare(self, key: str) -> None:
        record, home, pool = self.plan.markets[key], self.plan.shard_of[key], self._pool
        stream = Stream(record, home, self._outlet, self.requests, pool.rule, pool.counts, dedup=self._dedup)
        self.streams[key] = stream
        self._shard(stream.home).add(stream)

    def position(self, key: str) -> Positions | None:
        stream = self.streams[key]
        ms = stream.arbiter.ready_ms()
        return {"ms": ms} if ms is not None else {} if stream.bookless or stream.ended else None

    def take_over(self, key: str, state: bytes | None) -> None:
        stream = self.streams[key]
        trades, stream.held_trades = stream.held_trades or (), None
        self._outlet.partitions[stream.partition] += 1
        handover = None if state is None else msgspec.msgpack.decode(state, type=Handover)
        # Without a handover the held trades lie in a gap, and the last holder may have published any of them.
        stream.recent = handover.recent if handover else Recent({trade.id: -1 for trade in trades})
        self._memory.restore(stream.recent, self.now)
        if handover:
            self._outlet.records[stream.partition].append(feed.Resume(key))
            stream.progress = handover.progress
            events = [event for raw in handover.position.events for event in self._pool.codec.split(raw)]
            stream.arbiter.resume(handover.position, events, self.now)
        else:
            stream.arbiter.resume(None, [], self.now)
        for trade in trades:
            self._intake.publish_trade(stream, trade, self.now)
        for notice, ms in stream.held_notices.values():
            self._intake.pass_on(stream, notice, ms, self.now)
        stream.held_notices.clear()
        if handover and handover.resolved:
            stream.resolve()

    def can_release(self, key: str, mark: Positions, waited: float) -> bool:
        arbiter = self.streams[key].arbiter
        level = arbiter.watermark >= mark.get("ms", -1)
        return not arbiter.covered or waited >= (OVERLAP_SECS if level else MAX_OVERLAP_SECS)

    def release(self, key: str, to: str) -> bytes:
        stream = self.streams[key]
        stream.send(feed.Leave(key, to))
        return msgspec.msgpack.encode(
            Handover(stream.arbiter.position(), stream.recent, stream.resolved, stream.progress)
        )

    def discard(self, key: str) -> None:
        stream = self.streams.pop(key)
        if not stream.arbiter.paused:
            self._outlet.partitions[stream.partition] -= 1
        stream.arbiter.stop()
        stream.arbiter.paused = True
        self._moving.pop(stream, None)
        self._leaving.append(stream)

    def contested(self, key: str) -> None:
        self.streams[key].missed("two ingestors held the market")

    def rehome(self, stream: Stream, home: int) -> None:
        """The old shard goes on carrying the market until the new one does."""
        stream.home = home
        if not stream.ended:
            self._shard(home).add(stream)
            self._moving[stream] = self.now, None

    def unsubscribe_leavers(self) -> None:
        """All at once, so that each leg gets one command."""
        leaving = dict.fromkeys([*self._leaving, *self.requests.resolved])
        self._leaving.clear()
        self.requests.resolved.clear()
        for shard in self.shards.values() if leaving else ():
            if streams := [stream for stream in leaving if shard.streams.get(stream.id) is stream]:
                shard.remove(streams)

    def tick(self) -> None:
        if self._moving:
            self._finish_moves()
        for number, shard in list(self.shards.items()):
            shard.tick(self.now)
            if not shard.streams:
                del self.shards[number]
        self._pool.send_subscriptions(self.now)

    def _shard(self, number: int) -> Shard:
        self.unsubscribe_leavers()
        if number not in self.shards:
            self.shards[number] = Shard(number, self._pool, self.now)
        return self.shards[number]

    def _finish_moves(self) -> None:
        arrived = []
        for stream, (since, carried_since) in self._moving.items():
            home = self.shards.get(stream.home)
            if home is None or not any(leg.is_trusted(stream) for leg in home.members):
                carried_since = None
            elif carried_since is None:
                carried_since = self.now
            self._moving[stream] = since, carried_since
            carried = carried_since is not None and self.now - carried_since >= MAX_OVERLAP_SECS
            # Two full shards that swap markets would otherwise wait for each other for ever.
            blocked = (
                self.now - since > MOVE_TIMEOUT_SECS and home is not None and any(leg.answered for leg in home.legs)
            )
            if carried or blocked or not stream.arbiter.covered:
                arrived.append(stream)
        for stream in arrived:
            del self._moving[stream]
        for number, shard in self.shards.items() if arrived else ():
            if streams := [stream for stream in arrived if stream.home != number and stream.id in shard.streams]:
                shard.remove(streams)
