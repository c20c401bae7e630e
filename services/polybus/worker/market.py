"""One market in a worker: applies its stream, checks it against what the stream itself states, and keeps its status."""

from msgspec import Struct

from polybus.book import BadNumber
from polybus.exchange.stream import BadEvent, Notice, VenueBook
from polybus.runtime.log import Log
from polybus.runtime.messages import feed, reports
from polybus.wire.books import CLOSED, LIVE, STALE, SUSPECT
from polybus.wire.market import Market
from polybus.worker.books import TooDeep, apply, open_books
from polybus.worker.context import WorkerContext
from polybus.worker.publisher import BookPublisher, encode
from polybus.worker.status import BookStatus, Cause, Outage

TICK_NEWS_SECS = 10.0
"""An opening book can be older than a change of tick size that came this recently."""
BOOKS_DIFFERED = "the venue's books differed from ours"

log = Log(__name__)


class AuditRecord(Struct, gc=False):
    """What the auditor remembers of a market."""

    at: float
    rest_differs: bool = False
    """The fresh books that are awaited will decide between REST and us."""
    disputes: int = 0
    dispute_at: float = float("-inf")


class MarketState(BookPublisher):
    __slots__ = (
        *("_last_outage", "_old_books", "_stream_has_tick", "_ticked_at", "_wrong_ms", "audit", "machine"),
        *("partition", "unpublished", "unsequenced_ms"),
    )

    def __init__(self, record: Market, partition: int, context: WorkerContext, after_epoch: int = 0) -> None:
        super().__init__(record, context, context.new_epoch(after_epoch))
        self.partition, self.machine, self.audit = partition, BookStatus(), AuditRecord(context.now)
        self.unpublished = False
        self.unsequenced_ms: int | None = None
        """The last event that no trusted number covered, unless the books have been compared in full since."""
        self._wrong_ms = 0  # when the stream last contradicted the books
        self._old_books, self._stream_has_tick, self._ticked_at = feed.OldBooks(), False, float("-inf")
        self._last_outage: tuple[Outage, float] | None = None
        context.counts.books[self.status] += 1
        self._show_status()

    @property
    def compared_ms(self) -> int:
        return min(book.compared_ms for book in self.books.values())

    # The stream

    def change(self, change: feed.Change[str]) -> None:
        """Apply a book event. The state before it is published first, if that was the last of its millisecond."""
        context, ms = self._context, change.ms
        if ms > self.event_ms:
            if context.in_burst and self.market in context.in_burst:
                self.end_burst()
            if self.unpublished:
                self.flush()
            self.event_ms = ms
        self.recv_us, self.unpublished = change.recv_us, True
        if not change.sequenced:
            self.note_unsequenced(ms, is_delta=change.levels is not None)
        try:
            if change.levels is None:
                self._compare(self._read(change.raw, ms))
            elif apply(self.books, ms, change.levels):
                context.in_burst.setdefault(self.market, context.now)
                self._unverify(ms)
        except (BadEvent, BadNumber) as error:
            self._refuse(error)

    def flush(self) -> None:
        """Publish the changes so far."""
        self.unpublished, in_burst = False, self._context.in_burst
        if in_burst and self.market in in_burst:
            if self._lacks_best():
                self.publish_changes()
                return
            del in_burst[self.market]
        if self.unsequenced_ms is None and self.status == LIVE:
            self.verified_ms = self.event_ms
        self.publish_changes()

    def load(self, fresh: feed.Books, ingestor: str) -> None:
        """Go on from opening books, unless that would be going back in time."""
        context, machine = self._context, self.machine
        self.flush()
        try:
            books, opened_ms, tick_size = open_books(self.record.tokens, fresh, context.codec.book)
        except (BadEvent, BadNumber) as error:
            self._refuse(error)
            return
        ms = max(book.ms for book in books.values())
        if ms < self.event_ms:
            if not (fresh.rewound or self._old_books.believe()):
                self.go_stale(Cause.BOOKS_OLDER)
                return
            self.begin_epoch()
        same = self.seq > 0 and all(book.same_as(self.books[token]) for token, book in books.items())
        unbroken = not fresh.gap and ingestor == machine.ingestor
        if same and unbroken and self.status == SUSPECT and opened_ms < self._wrong_ms:
            return  # they were on their way before the fault, and have it too
        self._judge(fresh, ms, same=same, unbroken=unbroken)
        self.books, self.journal, self.event_ms, self.recv_us = books, None, ms, fresh.recv_us
        machine.ingestor, machine.next_ingestor, self._old_books.refused, self._wrong_ms = ingestor, None, 0, 0
        verified_before = self.verified_ms
        self._verify_from(opened_ms, sequenced=all(event.sequenced for event in fresh.events))
        self._stream_has_tick = tick_size is not None
        self._take_tick_size(tick_size)
        if self._enter(Cause.FRESH_BOOKS) or not same:
            self.publish_snapshot()
        elif verified_before != self.verified_ms == ms:
            self.publish_status()
        self._end_outage(fresh.progress)

    def set_record(self, record: Market) -> None:
        self.record, self.source = record, record.source
        if not self.books:  # from the first book on, the stream knows the tick size better than the catalogue does
            self.tick_size = record.tick_size

    def announce_tick_size(self, tick_size: str) -> None:
        self.flush()
        before, self._ticked_at = self.tick_size, float("-inf")
        self._take_tick_size(tick_size)
        self._ticked_at = self._context.now
        if tick_size != before:
            self.publish_top()

    def _take_tick_size(self, tick_size: str | None) -> None:
        if tick_size and tick_size != self.tick_size and self._context.now - self._ticked_at > TICK_NEWS_SECS:
            self.tick_size = tick_size
            self._context.publish(reports.NOTICES, encode(Notice("tick_size", self.market, tick_size=tick_size)))

    def _refuse(self, error: Exception) -> None:
        self._context.counts.bad_events += 1
        log.sparingly("refused a book event", market=self.market, cause=str(error))
        self._lose_stream(Cause.TOO_DEEP if isinstance(error, TooDeep) else Cause.EVENT_REFUSED)

    # Checks

    def end_burst(self) -> None:
        """No more events of the last burst will come, so its stated best prices must be ours."""
        del self._context.in_burst[self.market]
        if self._lacks_best() and self.status in (LIVE, SUSPECT):
            self._refute(Cause.BEST_PRICE_MISSING, "best_prices", self.compared_ms)

    def confirm(self, ms: int, tick_size: str | None) -> None:
        """REST had the books that we had at `ms`."""
        for book in self.books.values():
            book.compared_ms = max(book.compared_ms, ms)
        before = self.verified_ms
        self._note_compared()
        self.flush()
        if before != self.verified_ms == self.event_ms:
            self.publish_status()
        if not self._stream_has_tick:
            self._take_tick_size(tick_size)

    def note_unsequenced(self, ms: int, *, is_delta: bool) -> None:
        if self.unsequenced_ms is None:
            self._context.unchecked[self.market] = self._context.now
        self.unsequenced_ms = ms
        self._unverify(ms)
        for book in self.books.values() if is_delta else ():
            if book.compared_ms >= ms:
                book.compared_ms = ms - 1

    def _lacks_best(self) -> bool:
        return any(book.lacks_best() for book in self.books.values())

    def _unverify(self, ms: int) -> None:
        """What was verified earlier in this millisecond is not the state that will be published."""
        if (self.verified_ms or 0) >= ms:
            self.verified_ms = ms - 1

    def _verify_from(self, opened_ms: int, *, sequenced: bool) -> None:
        context, ms = self._context, self.event_ms
        self.unsequenced_ms, self.verified_ms, self.audit.at, self.audit.rest_differs = None, ms, context.now, False
        context.unchecked.pop(self.market, None)
        context.in_burst.pop(self.market, None)
        if ms > opened_ms and not sequenced:
            self.verified_ms = opened_ms
            self.note_unsequenced(ms, is_delta=False)
        if self._lacks_best():
            context.in_burst[self.market] = context.now
            self._unverify(ms)

    def _note_compared(self) -> None:
        compared_ms, unchecked = self.compared_ms, self._context.unchecked
        if compared_ms > (self.verified_ms or 0) and self.status == LIVE:
            self.verified_ms = compared_ms
            if self.market in unchecked:
                unchecked[self.market] = self._context.now
        if self.unsequenced_ms is not None and compared_ms >= self.unsequenced_ms:
            self.unsequenced_ms = None
            unchecked.pop(self.market, None)

    def _read(self, raw: bytes, ms: int) -> VenueBook:
        if (token := self._context.codec.repeats(raw, self.books)) is None:
            return self._context.codec.book(raw)
        return VenueBook(token, ms, self.books[token].bids, self.books[token].asks)

    def _compare(self, event: VenueBook) -> None:
        """Take a whole book from the stream. It must be the one that we have."""
        if (book := self.books.get(event.token)) is None:
            raise BadEvent("an event of a token that is not the market's")
        if event.ms < book.ms:
            return
        # A millisecond's events can be sent again to put their order right, and then its books look different.
        first, compared_ms = event.ms > book.replaced_ms, self.compared_ms
        differs = book.replace(event)
        if first:
            self._context.counts.checks["mismatch" if differs else "match"] += 1
        if first and differs:
            self._refute(Cause.BOOK_DIFFERS, "book", compared_ms)
        repaired = self.status == SUSPECT and all(each.replaced_ms >= self._wrong_ms for each in self.books.values())
        if repaired:
            self.publish_changes()
            repaired = self._enter(Cause.BOOKS_REPLACED)
        self._note_compared()
        if repaired:
            self.publish_status()
            self._end_outage()
            self._context.urgent[self.market] = None  # in case those books were older than our deltas

    def _refute(self, cause: Cause, check: str, sure_ms: int) -> None:
        self._context.counts.mismatches[check] += self.status == LIVE
        self._wrong_ms = self.event_ms
        self._suspect(cause, None, sure_ms)

    def _judge(self, fresh: feed.Books, ms: int, *, same: bool, unbroken: bool) -> None:
        """Note what fresh books show of ours."""
        counts, audit = self._context.counts, self.audit
        if audit.rest_differs:
            counts.audits["rest_wrong" if same else "behind"] += 1
        if not same:
            audit.disputes, audit.dispute_at = 0, float("-inf")
        if not self.books:
            if fresh.progress is not None and self.machine.outage is None:
                self.machine.outage = Outage(None, "the first books were missed")
            return
        if unbroken:
            counts.checks["match" if same else "mismatch"] += len(self.books)
            counts.mismatches["fresh_books"] += self.status == LIVE and not same
        if not same and (unbroken or audit.rest_differs or ms == self.event_ms):
            self._begin_outage(BOOKS_DIFFERED, self.compared_ms)
        elif not unbroken:
            self._begin_outage("the connection was lost", self.verified_ms)

    # Status

    def go_stale(self, cause: Cause, detail: str | None = None) -> None:
        self.flush()
        self._lose_stream(cause, detail)

    def doubt(self, reason: str, ms: int | None) -> None:
        """The ingestor has seen that a change was missed, at `ms` if it knows."""
        self.flush()
        sure_ms = self.compared_ms if ms is None else min(ms - 1, self.verified_ms or 0)
        self._suspect(Cause.CHANGE_MISSED, reason, sure_ms)

    def fail(self) -> None:
        """Something raised while the books were being changed or published, so subscribers' copies may differ too."""
        if self.books:
            self._begin_outage(Cause.BATCH_FAILED.value, self.verified_ms)
        self.books, self.journal = {}, None
        self.begin_epoch()
        self._enter(Cause.BATCH_FAILED)
        self.publish_status()

    def end(self, cause: Cause) -> None:
        """The market has `ENDED`, or was `DROPPED` from the plan."""
        self.flush()
        self._end_outage()
        if self._enter(cause):
            self.publish_status()

    def remove(self) -> None:
        self.removed, context = True, self._context
        context.counts.books[self.status] -= 1
        context.resyncs.forget(self.market)
        for table in (context.unchecked, context.urgent, context.in_burst):
            table.pop(self.market, None)
        context.observer.removed(self)

    def begin_epoch(self) -> None:
        self.epoch, self.seq = self._context.new_epoch(self.epoch), 0

    def publish_first(self) -> None:
        """Publish the first message of an epoch, keeping the status that the market came with."""
        self._show_status()
        if self.books:
            self.publish_snapshot()
        else:
            self.publish_status()
        if self.status == LIVE:
            self._end_outage()

    def unheard_outage(self, secs: float) -> Outage | None:
        """The earliest that subscribers may not know of, if they heard nothing from us for `secs`."""
        if self._last_outage and self._context.now - self._last_outage[1] < secs:
            return self._last_outage[0]
        return self.machine.outage

    def _suspect(self, cause: Cause, detail: str | None, sure_ms: int) -> None:
        self._begin_outage(detail or cause.value, sure_ms)
        self.verified_ms = min(self.verified_ms or 0, sure_ms)
        if self._enter(cause, detail):
            self.publish_changes()
            self.publish_status()

    def _lose_stream(self, cause: Cause, detail: str | None = None) -> None:
        if self.books and self.status != CLOSED:
            self._begin_outage(detail or cause.value, self.compared_ms if self.audit.rest_differs else self.verified_ms)
        self._context.unchecked.pop(self.market, None)
        if self._enter(cause, detail):
            self.publish_changes()  # a part of a refused event: subscribers' copies must go on equalling ours
            self.publish_status()

    def _enter(self, cause: Cause, detail: str | None = None) -> bool:
        changed = self.machine.enter(cause, detail)
        self._show_status()
        return changed

    def _show_status(self) -> None:
        context = self._context
        context.counts.books[self.status] -= 1
        self.status, self.reason = self.machine.status, self.machine.reason
        context.counts.books[self.status] += 1
        needs_books = self.status in (STALE, SUSPECT) or (self.status == LIVE and self.audit.rest_differs)
        (context.resyncs.need if needs_books else context.resyncs.satisfied)(self.market)

    def _begin_outage(self, reason: str, sure_ms: int | None) -> None:
        self.machine.outage = self.machine.outage or Outage(self.event_ms, reason, self.recv_us)
        self.machine.outage.reach_back(sure_ms)

    def _end_outage(self, progress: list[tuple[int, int]] | None = None) -> None:
        if outage := self.machine.outage:
            self.machine.outage, self._last_outage = None, (outage, self._context.now)
            self.publish_gap(*outage.span(self.event_ms, self._context.wall_us(), progress), outage.reason)
