"""One partition: its markets, and its position in each ingestor's sequence of batches."""

from collections import deque
from collections.abc import Callable

from polybus.runtime.cluster.handover import Positions
from polybus.runtime.cluster.membership import TIMEOUT_SECS
from polybus.runtime.log import Log
from polybus.runtime.messages import feed
from polybus.runtime.messages.feed import Batch, Change
from polybus.wire.books import CLOSED
from polybus.wire.market import Market
from polybus.worker.desk import Desk
from polybus.worker.market import MarketState

MAX_BUFFERED = 20_000
LISTEN_SECS = feed.IDLE_SECS + 0.1
"""By then every ingestor has sent a batch, so we know where our copy of each sequence begins."""
RESUME_SECS = 2.0
FIRST_BOOKS_SECS = 0.7
"""An ingestor that is new to a market sends its books unasked, and is given this long."""

log = Log(__name__)


class Partition:
    def __init__(self, number: int, desk: Desk, admit: Callable[[Market], MarketState]) -> None:
        """`admit` makes the state of a market whose books come before the plan that names it."""
        self.number = number
        self.markets: dict[str, MarketState] = {}
        self.positions: dict[str, int] = {}
        self.buffer: deque[tuple[Batch, bool]] | None = deque(maxlen=MAX_BUFFERED)
        """Until the partition is ours: batches, and whether each came late."""
        self._desk, self._admit = desk, admit
        self._engaged_at = desk.now
        self._heard_at: dict[str, float] = {}
        self._late: set[str] = set()
        self._expecting: dict[MarketState, None] = {}

    def position(self) -> Positions | None:
        if self._desk.now - self._engaged_at < LISTEN_SECS:
            return None
        return {batch.source: batch.seq for batch, _ in reversed(self.buffer or ())}

    def has_reached(self, mark: Positions) -> bool:
        return all(self.positions.get(source, seq) >= seq - 1 for source, seq in mark.items())

    def begin(self, positions: dict[str, int] | None) -> None:
        """Go on from the last holder's `positions`. Without them, what was buffered continues nothing."""
        buffered, self.buffer = self.buffer or (), None
        self.positions = positions or {}
        self._heard_at = dict.fromkeys(self.positions, self._desk.now)
        self._expecting = {market: None for market in self.markets.values() if market.expected_by is not None}
        for batch, late in buffered if positions is not None else ():
            self.receive(batch, late)

    def receive(self, batch: Batch, late: bool) -> None:
        if self.buffer is not None:
            self.buffer.append((batch, late))
            return
        desk, source = self._desk, batch.source
        expected = self.positions.get(source, -2) + 1
        if batch.seq < expected:
            return
        self.positions[source], self._heard_at[source] = batch.seq, desk.now
        (desk.sequenced.add if batch.sequenced else desk.sequenced.discard)(source)
        if late:
            if source not in self._late:
                self._late.add(source)
                self._lose(source, "lag", "the worker cannot keep up")
            return
        if batch.seq != expected or source in self._late:
            self._recover(source, gap=0 <= expected != batch.seq)
        if batch.records:
            try:
                self._apply(batch)
            except Exception:
                self._fail(batch)

    def tick(self) -> None:
        now = self._desk.now
        for source in [source for source, at in self._heard_at.items() if now - at >= TIMEOUT_SECS]:
            del self.positions[source], self._heard_at[source]
            self._late.discard(source)
            self._desk.sequenced.discard(source)
            self._lose(source, "silence", "its ingestor is silent")
        for market in list(self._expecting):
            if market.expected_by is None or market.removed:
                del self._expecting[market]
            elif now >= market.expected_by:
                market.go_stale("its new ingestor did not take over")
                self._desk.observer.changed((market,), self._desk.wall_us())

    def _apply(self, batch: Batch) -> None:
        markets, source, desk = self.markets, batch.source, self._desk
        touched: dict[MarketState, None] = {}
        recv_us = 0
        for record in batch.records:
            market = markets.get(record.market)
            if type(record) is Change:
                if market is None or market.source != source or market.expected_by is not None:
                    continue
                recv_us = record.recv_us
                market.change(record.raw, recv_us, record.sequenced)
            elif (market := self._signal(market, record, source)) is None:
                continue
            touched[market] = None
        desk.counts.events += len(batch.records)
        for market in touched:
            market.flush()
        desk.observer.changed(touched, recv_us or desk.wall_us())

    def _fail(self, batch: Batch) -> None:
        """It is not known how much of the batch was applied, so all of its markets start again from fresh books."""
        log.exception("cannot apply a batch of the feed", partition=self.number)
        self._desk.counts.feed_faults["error"] += 1
        named = (self.markets.get(key) for key in dict.fromkeys(record.market for record in batch.records))
        failed = [market for market in named if market and market.status != CLOSED]
        for market in failed:
            market.fail()
        self._desk.observer.changed(failed, self._desk.wall_us())

    def _signal(self, market: MarketState | None, record: feed.Record, source: str) -> MarketState | None:
        if market is None and isinstance(record, feed.Books):
            market = self._admit(record.record)
        if market is None or market.status == CLOSED:
            return None
        if isinstance(record, feed.Books):
            market.load(record, source)
        elif isinstance(record, feed.Closed):
            market.close()
        elif isinstance(record, feed.Tick):
            market.set_tick_size(record.tick_size, announced=True)
        elif isinstance(record, feed.Stale) and market.source in (source, None):
            market.go_stale(record.reason)
        elif isinstance(record, feed.Resume):
            if market.source == source:
                market.expected_by = None
            else:  # the last ingestor's farewell has not come, and perhaps not its last events either
                market.go_stale("its ingestor changed")
                market.resync_at = self._desk.now
        elif market.source != source:
            return None
        elif isinstance(record, feed.Suspect):
            market.doubt(record.reason, record.ms)
        elif isinstance(record, feed.Leave):
            market.source, market.expected_by = record.to, self._desk.now + RESUME_SECS
            self._expecting[market] = None
        return market

    def _recover(self, source: str, *, gap: bool) -> None:
        """A sequence begins, or goes on after a break. Books that we asked for may have been in what we missed."""
        self._late.discard(source)
        if gap:
            self._lose(source, "gap", "a part of the feed was lost")
        for market in self.markets.values():
            if market.source is None:
                market.resync_at = min(market.resync_at, self._desk.now + (0.0 if gap else FIRST_BOOKS_SECS))

    def _lose(self, source: str, kind: str, reason: str) -> None:
        lost = [market for market in self.markets.values() if market.source == source]
        for market in lost:
            market.go_stale(reason)
        if lost:
            self._desk.counts.feed_faults[kind] += 1
            self._desk.observer.changed(lost, self._desk.wall_us())
