"""Reads the ingestors' batches: checks that none is missing or late, and gives each record to its market."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from polybus.runtime.cluster.handover import Positions
from polybus.runtime.cluster.membership import TIMEOUT_SECS
from polybus.runtime.log import Log
from polybus.runtime.messages import feed
from polybus.runtime.messages.feed import Batch, Change, Record
from polybus.wire.books import CLOSED
from polybus.worker.context import WorkerContext
from polybus.worker.market import MarketState
from polybus.worker.status import Cause

MAX_BUFFERED = 20_000
RESUME_SECS = 2.0
FIRST_BOOKS_SECS = 0.7
"""An ingestor that is new to a market sends its books unasked, and is given this long."""
DRIFT = 1e-4
"""Seconds a second by which two machines' monotonic clocks may part."""
FORGET_SECS = 600.0

log = Log(__name__)


@dataclass(slots=True)
class _Source:
    """One ingestor's sequence of batches."""

    offset: float
    """Between our monotonic clocks, by its quickest batch. Anything slower has waited."""
    offset_at: float
    heard_at: float
    turn: int | None = None
    """None before its first batch, and after one that came too late or after a silence."""
    partitions: int = 0
    since: dict[int, int] = field(default_factory=dict)
    """For each of those partitions, the turn from which we have had all its records."""
    sequenced: bool = False


class FeedReader:
    """A partition is `prepare`d, which buffers its records, and then `begin`s."""

    def __init__(
        self,
        context: WorkerContext,
        markets: Mapping[str, MarketState],
        admit: Callable[[feed.Books], MarketState | None],
        max_lag_secs: float,
    ) -> None:
        """`admit` makes the state of a market whose books come before the plan that names it."""
        self.interest = 0
        """A bit for each partition that we want."""
        self.backlog_secs = 0.0
        """How long the latest batch waited for us."""
        self.late_at = self.busy_at = float("-inf")
        """When a batch last came too late to be shown, and when one last waited a quarter as long."""
        self._context, self._markets, self._admit, self._max_lag_secs = context, markets, admit, max_lag_secs
        self._sources: dict[str, _Source] = {}
        self._buffers: dict[int, deque[tuple[str, int, Record]]] = {}
        self._applied: dict[int, Positions] = {}  # where a partition's last owner was ahead of us
        self._expected_by: dict[MarketState, float] = {}

    @property
    def sequenced(self) -> set[str]:
        """The ingestors that trust the venue's sequence numbers."""
        return {name for name, source in self._sources.items() if source.sequenced}

    def prepare(self, partition: int) -> None:
        self.interest |= 1 << partition
        self._buffers[partition] = deque()

    def discard(self, partition: int) -> None:
        self.interest &= ~(1 << partition)
        self._buffers.pop(partition, None)
        self._applied.pop(partition, None)
        for source in self._sources.values():
            source.since.pop(partition, None)
            source.partitions &= self.interest

    def buffered_from(self, partition: int) -> Positions:
        return {name: source.since[partition] for name, source in self._sources.items() if partition in source.since}

    def positions(self, partition: int) -> Positions:
        """The last turn of each ingestor that the partition's markets contain."""
        applied = self._applied.get(partition, {})
        ours = {name: source.turn for name, source in self._sources.items() if source.turn is not None}
        return applied | {name: max(turn, applied.get(name, 0)) for name, turn in ours.items()}

    def begin(self, partition: int, markets: Iterable[MarketState], positions: Positions | None) -> None:
        """Go on from the last owner's `positions`. Without them, what was buffered continues nothing."""
        buffered, since = self._buffers.pop(partition), self.buffered_from(partition)
        if positions is None:
            return
        broken = {name for name, turn in positions.items() if since.get(name, turn + 2) > turn + 1}
        for market in markets:
            name = market.machine.ingestor
            if market.machine.next_ingestor:
                self._expected_by[market] = self._context.now + RESUME_SECS
            elif name is not None and (name in broken or name not in positions):
                self._make_stale([market], Cause.BATCH_LOST, "gap")
        self._applied[partition] = positions
        for name, turn, record in buffered:
            if turn > positions.get(name, 0) and turn >= since.get(name, turn + 1):
                self._apply(name, [record])

    def receive(self, batch: Batch[str]) -> None:
        now, name = self._context.now, batch.source
        source = self._sources.get(name) or self._sources.setdefault(name, _Source(now - batch.sent, now, now))
        source.heard_at, source.sequenced = now, batch.sequenced
        self.backlog_secs = waited = now - batch.sent - source.offset - DRIFT * (now - source.offset_at)
        if waited <= 0:
            source.offset, source.offset_at, self.backlog_secs = now - batch.sent, now, 0.0
        elif waited > self._max_lag_secs / 4:
            self.busy_at = now
            if waited > self._max_lag_secs:
                self.late_at = now
                self._lose(name, source, Cause.BATCH_LATE, "lag")
                return
        if batch.follows != source.turn:
            self._restart(name, source)
        source.turn = batch.turn
        if (partitions := batch.partitions & self.interest) != source.partitions:
            covered = (number for number in range(partitions.bit_length()) if partitions >> number & 1)
            source.partitions, source.since = partitions, {each: source.since.get(each, batch.turn) for each in covered}
        records = self._sort_out(batch) if self._buffers or self._applied else batch.records
        if records:
            self._apply(name, records)

    def tick(self) -> None:
        now = self._context.now
        for name, source in list(self._sources.items()):
            if now - source.heard_at >= TIMEOUT_SECS:
                self._lose(name, source, Cause.INGESTOR_SILENT, "silence")
            if now - source.heard_at >= FORGET_SECS:
                del self._sources[name]
        for partition, applied in list(self._applied.items()):
            turns = ((self._sources[name].turn, turn) for name, turn in applied.items() if name in self._sources)
            if all(ours is None or ours >= theirs for ours, theirs in turns):
                del self._applied[partition]
        for market, deadline in list(self._expected_by.items()):
            if market.machine.next_ingestor is None or market.removed:
                del self._expected_by[market]
            elif now >= deadline:
                market.go_stale(Cause.NOT_TAKEN_OVER)
                self._context.observer.changed((market,), self._context.wall_us())

    def _sort_out(self, batch: Batch[str]) -> list[Record]:
        """Buffer the records of partitions that are not ours yet, and drop those that their last owner applied."""
        ours = []
        for record in batch.records:
            if (buffer := self._buffers.get(record.partition)) is not None:
                buffer.append((batch.source, batch.turn, record))
                if len(buffer) > MAX_BUFFERED:
                    name, turn, _ = buffer.popleft()
                    if name in self._sources and record.partition in (since := self._sources[name].since):
                        since[record.partition] = max(since[record.partition], turn + 1)
            elif batch.turn > self._applied.get(record.partition, {}).get(batch.source, 0):
                ours.append(record)
        return ours

    def _apply(self, ingestor: str, records: list[Record]) -> None:
        markets, context = self._markets, self._context
        touched: dict[MarketState, None] = {}
        recv_us, updates = 0, context.counts.updates
        try:
            for record in records:
                market = markets.get(record.market)
                if type(record) is Change:
                    if market is None or market.machine.ingestor != ingestor:
                        continue
                    recv_us = record.recv_us
                    market.change(record)
                elif (market := self._signal(market, record, ingestor)) is None:
                    continue
                touched[market] = None
            for market in touched:
                market.flush()
        except Exception:  # it is not known how much was applied, so all of the batch's markets start again
            log.exception("cannot apply a batch of the feed")
            context.counts.feed_faults["error"] += 1
            named = (markets.get(record.market) for record in records)
            touched = {market: None for market in named if market and market.status != CLOSED}
            for market in touched:
                market.fail()
        context.counts.events += len(records)
        now_us = context.wall_us()
        if recv_us:  # a turn's records share it, and their messages leave together
            context.counts.total.add(now_us - recv_us, context.counts.updates - updates)
        context.observer.changed(touched, recv_us or now_us)

    def _signal(self, market: MarketState | None, record: Record, ingestor: str) -> MarketState | None:
        if market is None and isinstance(record, feed.Books):
            market = self._admit(record)
        if market is None or market.status == CLOSED:
            return None
        machine, context = market.machine, self._context
        match record:
            case feed.Books():
                market.load(record, ingestor)
            case feed.Closed():
                market.end(Cause.ENDED)
            case feed.Tick():
                market.announce_tick_size(record.tick_size)
            case feed.Stale() if (machine.ingestor or machine.next_ingestor) in (ingestor, None):
                market.go_stale(Cause.STREAM_LOST, record.reason)
            case feed.Resume() if ingestor in (machine.ingestor, machine.next_ingestor):
                machine.ingestor, machine.next_ingestor = ingestor, None
            case feed.Resume():  # the last ingestor's `Leave` has not come, and perhaps not its last events either
                market.go_stale(Cause.INGESTOR_CHANGED)
                context.resyncs.schedule(market.market, context.now)
            case feed.Suspect() if machine.ingestor == ingestor:
                market.doubt(record.reason, record.ms)
            case feed.Leave() if machine.ingestor == ingestor:
                machine.ingestor, machine.next_ingestor = None, record.to
                self._expected_by[market] = context.now + RESUME_SECS
            case _:
                return None
        return market

    def _restart(self, name: str, source: _Source) -> None:
        """A sequence begins, or goes on after a break. Books that we asked for may have been in what we missed."""
        wait = FIRST_BOOKS_SECS if source.turn is None else 0.0
        self._lose(name, source, Cause.BATCH_LOST, "gap")
        self._context.resyncs.bring_forward(self._context.now + wait)

    def _lose(self, name: str, source: _Source, cause: Cause, kind: str) -> None:
        if source.turn is not None:
            source.turn, source.partitions, source.since = None, 0, {}
            self._make_stale([each for each in self._markets.values() if each.machine.ingestor == name], cause, kind)

    def _make_stale(self, markets: list[MarketState], cause: Cause, kind: str) -> None:
        for market in markets:
            market.go_stale(cause)
        if markets:
            self._context.counts.feed_faults[kind] += 1
            self._context.observer.changed(markets, self._context.wall_us())
