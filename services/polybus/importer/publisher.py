"""One market as the recording tells of it: its books, its gaps and its lifecycle. There is no I/O here."""

import msgspec
from msgspec.structs import replace

from polybus.importer.clock import VirtualClock
from polybus.importer.history import StaleFrom
from polybus.importer.records import ImportedMarket
from polybus.importer.report import ImportReport
from polybus.recorder.writer import Writer
from polybus.wire import subjects
from polybus.wire.books import CLOSED, LIVE, STALE, Snapshot, Status, TradeMessage, Update
from polybus.wire.catalogue import PENDING, SUBSCRIBED
from polybus.wire.market import Lifecycle, Market
from polybus.worker.status import Cause, Outage

TICKS = ("0.01", "0.001", "0.0001")
"""Where the input states no tick size, it is the first of these that has fitted every price so far."""
LEFT = "the input has nothing more of this market"

_encode = msgspec.json.Encoder().encode


class MarketPublisher:
    """Numbers the messages afresh, because those of a stale time are left out."""

    def __init__(self, market: ImportedMarket, writer: Writer, clock: VirtualClock, report: ImportReport) -> None:
        self.record, self.status = market.record, STALE
        self.has_left = False
        self._writer, self._clock, self._report = writer, clock, report
        self._has_stated_tick = market.has_stated_tick
        self._epoch = self._counted_us = clock.at_us
        self._seq = self._event_ms = self._recv_us = 0
        self._stale: StaleFrom | None = None
        self.announce(SUBSCRIBED, self.record)
        self._track = writer.tracks[self.record.market]

    def announce(self, kind: str, record: Market) -> None:
        self.record = record
        self._send_lifecycle(kind)

    def await_books(self) -> None:
        if not self._seq and not self.has_left:
            self._send_status(STALE, Cause.NO_BOOKS_YET.value)

    def state_tick_size(self, tick_size: str) -> None:
        self._has_stated_tick = True
        if tick_size != self.record.tick_size and tick_size != "0" and not self.has_left:
            self.announce("tick_size", replace(self.record, tick_size=tick_size))

    def book(self, message: Snapshot | Update) -> None:
        is_snapshot = type(message) is Snapshot
        if self.has_left or (self.status != LIVE and not is_snapshot):
            return
        if not self._has_stated_tick:
            self._infer_tick_size(message)
        self._seq += 1
        # Without `verified_ms` a live book counts as verified, and all that the input could refute has been removed.
        message.epoch, message.seq, message.sent_us = self._epoch, self._seq, self._clock.at_us
        message.verified_ms = None
        self._track.receive(message, 0)
        self._report.book_events += 1
        if is_snapshot:
            self._count_time()
            self.status = LIVE
            self._end_gap(message.event_ms)
        self._event_ms, self._recv_us = message.event_ms, message.recv_us

    def trade(self, trade: TradeMessage) -> None:
        if not self.has_left:
            self._writer.on_trade(subjects.trade(self.record.group, trade.market), _encode(trade))
            self._report.trades += 1

    def go_stale(self, stale: StaleFrom) -> None:
        if self.status == LIVE:
            self._send_status(STALE, stale.reason)
            self._stale = stale

    def close(self, ended: Market) -> None:
        """Its result can come after it has left."""
        if not self.has_left:
            self.finish()
            self._send_status(CLOSED, None)
        record = replace(self.record.with_result(ended.payouts, final=ended.final), state=ended.state)
        self.announce(ended.state, record)
        self._report.with_result += record.final
        self._forget()

    def leave(self) -> None:
        if not self.has_left:
            self.finish()
            if self.status == LIVE:
                self._send_status(STALE, LEFT)
            self.announce("dropped", replace(self.record, state=PENDING, reason=LEFT))
            self._forget()

    def finish(self) -> None:
        """The time after its last socket has ended is no gap, and counts for nothing."""
        if self.has_left:
            return
        if self._stale and not self._stale.is_fault:
            self._stale, self._counted_us = None, self._clock.at_us
        self._count_time()
        self._end_gap(self._event_ms)

    def _forget(self) -> None:
        if not self.has_left:
            self.has_left = True
            self._writer.tracks.pop(self.record.market).end_for_silence()
            del self._track  # with its books

    def _end_gap(self, event_ms: int) -> None:
        if stale := self._stale:
            self._stale = None
            outage = Outage(self._event_ms, stale.reason, stale.position.at_us)
            self._send_lifecycle("gap", *outage.span(event_ms, self._clock.at_us, None), stale.reason)
            self._report.gaps[stale.reason] += 1

    def _count_time(self) -> None:
        passed_us, self._counted_us = self._clock.at_us - self._counted_us, self._clock.at_us
        self._report.covered_us += passed_us
        self._report.live_us += passed_us if self.status == LIVE else 0

    def _infer_tick_size(self, message: Snapshot | Update) -> None:
        levels = message.books[0]  # the other outcome's prices have as many digits
        length = max([0, *[len(price) for price, _ in levels.bids + levels.asks]])
        if length > len(self.record.tick_size) and self.record.tick_size != TICKS[-1]:
            tick_size = next((tick for tick in TICKS if len(tick) >= length), TICKS[-1])
            self.announce("tick_size", replace(self.record, tick_size=tick_size))

    def _send_status(self, status: str, reason: str | None) -> None:
        self._count_time()
        self.status, record = status, self.record
        head = record.source, record.market, self._epoch, self._seq, status
        self._track.receive(Status(*head, self._event_ms, self._recv_us, self._clock.at_us, None, reason), 0)

    def _send_lifecycle(
        self, kind: str, from_ms: int | None = None, to_ms: int | None = None, reason: str | None = None
    ) -> None:
        record = self.record
        message = Lifecycle(
            type=kind,
            source=record.source,
            market=record.market,
            sent_us=self._clock.at_us,
            record=record,
            from_ms=from_ms,
            to_ms=to_ms,
            reason=reason,
        )
        self._writer.on_lifecycle(subjects.lifecycle(record.group, record.market), _encode(message))
