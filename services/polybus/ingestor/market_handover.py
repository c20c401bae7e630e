"""The markets assigned to an ingestor, the shards that carry them, and their moves between both."""

from collections.abc import Callable

import msgspec
from msgspec import Struct

from polybus.ingestor.dispatcher import Dispatcher
from polybus.ingestor.merge import StreamPosition
from polybus.ingestor.recent import Recent
from polybus.ingestor.shard import Shard
from polybus.ingestor.stream import PendingWork, Stream
from polybus.runtime.cluster.handover import Positions
from polybus.runtime.messages import feed
from polybus.runtime.messages.plan import Plan
from polybus.wire.market import Market

OVERLAP_SECS = 0.5
"""Both carriers of a moving market overlap at least this long, for trades that the old one has yet to get."""
MAX_OVERLAP_SECS = 1.5
MOVE_TIMEOUT_SECS = 20.0


class _HandedStream(Struct):
    position: StreamPosition
    recent: Recent
    resolved: bool
    progress: list[tuple[int, int]] | None


class AssignedMarkets:
    """The handover's `Owner` in an ingestor. Its keys are markets."""

    pace = 5000

    def __init__(
        self,
        new_stream: Callable[[Market, int], Stream],
        new_shard: Callable[[int], Shard],
        dispatcher: Dispatcher,
        pending: PendingWork,
    ) -> None:
        self.plan = Plan()
        self.now = 0.0
        self.streams: dict[str, Stream] = {}
        self.shards: dict[int, Shard] = {}
        self._new_stream, self._new_shard, self._dispatcher, self._pending = new_stream, new_shard, dispatcher, pending
        self._moving: dict[Stream, tuple[float, float | None]] = {}  # since when, and on its new shard since when
        self._leaving: list[Stream] = []

    def prepare(self, key: str) -> None:
        self.streams[key] = stream = self._new_stream(self.plan.markets[key], self.plan.shard_of[key])
        self._shard(stream.shard).add(stream)

    def position(self, key: str) -> Positions | None:
        stream = self.streams[key]
        ms = stream.arbiter.ready_ms()
        return {"ms": ms} if ms is not None else {} if stream.bookless or stream.ended else None

    def take_over(self, key: str, state: bytes | None) -> None:
        stream = self.streams[key]
        if state is None:
            self._dispatcher.resume(stream, None, None, self.now)
            return
        handed = msgspec.msgpack.decode(state, type=_HandedStream)
        stream.progress = handed.progress
        self._dispatcher.resume(stream, handed.position, handed.recent, self.now)
        if handed.resolved:
            stream.resolve()

    def can_release(self, key: str, position: Positions, waited: float) -> bool:
        arbiter = self.streams[key].arbiter
        level = arbiter.watermark >= position.get("ms", -1)
        return not arbiter.covered or waited >= (OVERLAP_SECS if level else MAX_OVERLAP_SECS)

    def release(self, key: str, to: str) -> bytes:
        stream = self.streams[key]
        stream.send(feed.Leave, to)
        return msgspec.msgpack.encode(
            _HandedStream(stream.arbiter.position(), stream.recent, stream.resolved, stream.progress)
        )

    def discard(self, key: str) -> None:
        stream = self.streams.pop(key)
        stream.arbiter.stop()
        stream.arbiter.paused = True
        self._moving.pop(stream, None)
        self._leaving.append(stream)

    def contested(self, key: str) -> None:
        self.streams[key].missed("two ingestors held the market")

    def move(self, stream: Stream, shard: int) -> None:
        """The old shard goes on carrying the market until the new one does."""
        stream.shard = shard
        if not stream.ended:
            self._shard(shard).add(stream)
            self._moving[stream] = self.now, None

    def unsubscribe_leavers(self) -> None:
        """All at once, so that each leg gets one command."""
        leaving = dict.fromkeys([*self._leaving, *self._pending.resolved])
        self._leaving.clear()
        self._pending.resolved.clear()
        for shard in self.shards.values() if leaving else ():
            if streams := [stream for stream in leaving if shard.streams.get(stream.id) is stream]:
                shard.remove(streams)

    def tick(self, exact_now: float) -> None:
        if self._moving:
            self._finish_moves()
        for number, shard in list(self.shards.items()):
            shard.tick(self.now, exact_now)
            if not shard.streams:
                del self.shards[number]

    def _shard(self, number: int) -> Shard:
        self.unsubscribe_leavers()
        if number not in self.shards:
            self.shards[number] = self._new_shard(number)
        return self.shards[number]

    def _finish_moves(self) -> None:
        arrived = []
        for stream, (since, carried_since) in self._moving.items():
            target = self.shards.get(stream.shard)
            if target is None or not any(leg.is_trusted(stream) for leg in target.legs.members):
                carried_since = None
            elif carried_since is None:
                carried_since = self.now
            self._moving[stream] = since, carried_since
            carried = carried_since is not None and self.now - carried_since >= MAX_OVERLAP_SECS
            # Two full shards that swap markets would otherwise wait for each other for ever.
            blocked = (
                self.now - since > MOVE_TIMEOUT_SECS
                and target is not None
                and any(leg.answered for leg in target.legs.all)
            )
            # While a market is being handed to us, its holder relies on the events that the old shard's legs hold.
            whole = stream.arbiter.covered or (stream.arbiter.paused and stream.arbiter.ready_ms() is not None)
            if carried or blocked or not whole:
                arrived.append(stream)
        for stream in arrived:
            del self._moving[stream]
        for number, shard in self.shards.items() if arrived else ():
            if streams := [stream for stream in arrived if stream.shard != number and stream.id in shard.streams]:
                shard.remove(streams)
