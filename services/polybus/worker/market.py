"""Decides a market's status from what the ingestor and the checks say, and announces its gaps."""

from contextlib import suppress

from msgspec.structs import replace

from polybus.book import BadNumber, exact_price
from polybus.exchange.stream import BadEvent, BookEvent, Notice
from polybus.runtime.log import Log
from polybus.runtime.messages import feed, reports
from polybus.wire import subjects
from polybus.wire.books import CLOSED, LIVE, STALE, SUSPECT
from polybus.wire.market import Lifecycle, Market
from polybus.worker.books import MAX_LEVELS, TokenBook, apply
from polybus.worker.desk import Desk
from polybus.worker.outage import Outage
from polybus.worker.voice import Journal, Voice, encode

REWIND_AFTER = 3
TICK_NEWS_SECS = 10.0
"""An opening book can be older than a change of tick size that came this recently."""
WRONG = {
    "best_prices": "the venue stated a best price that we lack",
    "book": "the venue sent a book that differs from ours",
    "fresh_books": "the venue's books differed from ours",
}

log = Log(__name__)


class MarketState(Voice):
    __slots__ = (
        *("_last_outage", "_refused", "_rest_differs", "_stream_has_tick", "_ticked_at", "_wrong_ms", "audited_at"),
        *("dispute_at", "disputed", "disputes", "expected_by", "outage", "removed", "resync_at", "resyncs", "source"),
        "unsequenced_ms",
    )

    def __init__(self, record: Market, desk: Desk, after_epoch: int = 0) -> None:
        super().__init__(record, desk, desk.new_epoch(after_epoch))
        self.source: str | None = None
        """The ingestor whose stream the books follow."""
        self.expected_by: float | None = None
        """While the stream passes to `source`: when we give up waiting for it."""
        self.outage: Outage | None = None
        self.unsequenced_ms: int | None = None
        """The last event that no trusted number covered, unless the books have been compared in full since."""
        self.removed = self.disputed = self._rest_differs = self._stream_has_tick = False
        self.resyncs = self.disputes = self._refused = self._wrong_ms = 0
        self.resync_at = self.audited_at = desk.now
        self.dispute_at = float("-inf")
        self._ticked_at: float | None = None
        self._last_outage: tuple[Outage, float] | None = None
        desk.counts.books[STALE] += 1

    @property
    def compared_ms(self) -> int:
        return min(book.compared_ms for book in self.books.values())

    def verifies(self) -> bool:
        verified = self.status == LIVE and (self.verified_ms or 0) >= self.event_ms
        if not verified and self.unsequenced_ms is not None:
            self._desk.urgent[self] = None
        return verified

    def change(self, raw: bytes, recv_us: int, sequenced: bool) -> None:
        """Apply a book event. The state before it is published first, if that was the last of its millisecond."""
        desk = self._desk
        try:
            event = desk.read(raw)
            if (ms := event.ms) > self.event_ms:
                if self in desk.in_burst:
                    self.end_burst()
                self.flush()
                if self.source is None:
                    return
                self.event_ms = ms
            self.recv_us = recv_us
            if not sequenced:
                self._note_unsequenced(ms, is_delta=event.changes is not None)
            if event.changes is None:
                self._compare(event)
            elif apply(self.books, event):
                desk.in_burst.setdefault(self, desk.now)
                self._unverify(ms)
        except (BadEvent, BadNumber) as error:
            self._refuse(error)

    def flush(self) -> None:
        """Publish the changes so far."""
        in_burst = self._desk.in_burst
        if self in in_burst and not self._lacks_best():
            del in_burst[self]
        for book in self.books.values():
            if len(book.bids) + len(book.asks) > MAX_LEVELS and self.source is not None:
                self._lose_stream(f"a book has more than {MAX_LEVELS} levels")
        if self.unsequenced_ms is None and self.status == LIVE and self not in in_burst:
            self.verified_ms = self.event_ms
        self.say_changes()

    def end_burst(self) -> None:
        """No more events of the last burst will come, so its stated best prices must be ours."""
        del self._desk.in_burst[self]
        if self._lacks_best() and self.status != STALE:
            self._refute("best_prices")

    def load(self, fresh: feed.Books, source: str) -> None:
        """Go on from opening books, unless that would be going back in time."""
        self.flush()
        try:
            books, opened_ms, tick_size = self._open(fresh)
        except (BadEvent, BadNumber) as error:
            self._refuse(error)
            return
        ms = max(book.ms for book in books.values())
        if ms < self.event_ms:
            self._refused += 1
            if self._refused < REWIND_AFTER and not fresh.rewound:
                self.go_stale("the opening books are older than ours")
                return
            self.epoch, self.seq = self._desk.new_epoch(self.epoch), 0
        same = self.seq > 0 and all(book.same_as(self.books[token]) for token, book in books.items())
        unbroken = not fresh.gap and source == self.source and self.expected_by is None
        if same and unbroken and self.status == SUSPECT and opened_ms < self._wrong_ms:
            return  # they were on their way before the fault, and have it too
        self._judge(fresh, ms, same=same, unbroken=unbroken)
        quietly = same and self.status == LIVE
        for token, book in books.items() if quietly else ():
            kept = self.books[token]
            kept.ms, kept.compared_ms, kept.replaced_ms, kept.stated = book.ms, book.compared_ms, ms, book.stated
        if not quietly:
            self.books, self.journal = books, None
        self._go_on_from(fresh, source, opened_ms, ms)
        self._stream_has_tick = tick_size is not None
        self._take_tick_size(tick_size)
        was_verified, self.verified_ms = self.verified_ms, ms if self.unsequenced_ms is None else min(opened_ms, ms - 1)
        if self._lacks_best():
            self._desk.in_burst[self] = self._desk.now
            self._unverify(ms)
        self._set_status(LIVE, None)
        if not quietly:
            self.say_snapshot()
        elif was_verified != self.verified_ms == ms:
            self.say_status()
        self._end_outage(fresh)

    def begin_journal(self) -> Journal:
        self.journal = []
        return self.journal

    def end_journal(self, journal: Journal) -> None:
        if self.journal is journal:
            self.journal = None

    def confirm(self, ms: int, tick_size: str | None) -> None:
        """REST had the books that we had at `ms`."""
        for book in self.books.values():
            book.compared_ms = max(book.compared_ms, ms)
        before = self.verified_ms
        self._note_compared()
        self.flush()
        if before != self.verified_ms == self.event_ms:
            self.say_status()
        if not self._stream_has_tick and tick_size:
            with suppress(BadNumber):
                self._take_tick_size(exact_price(tick_size))

    def dispute(self, *, by_rest: bool) -> None:
        """Ask for fresh books to compare with. Until they differ, ours stay live."""
        self.disputed, self._rest_differs = True, by_rest
        self._desk.troubled[self] = None

    def set_record(self, record: Market) -> None:
        self.record = record
        if not self.books:  # from the first book on, the stream knows the tick size better than the catalogue does
            self.tick_size = record.tick_size

    def set_tick_size(self, tick_size: str, *, announced: bool) -> None:
        if announced:
            self._ticked_at = self._desk.now
            self.flush()
        if tick_size != self.tick_size:
            self.tick_size = tick_size
            self._desk.publish(reports.NOTICES, encode(Notice("tick_size", self.id, tick_size=tick_size)))
            if announced:
                self.say_top()

    def go_stale(self, reason: str) -> None:
        if self.status != CLOSED:
            self.flush()
            self._lose_stream(reason)

    def fail(self) -> None:
        """Something raised while the books were being changed or published, so subscribers' copies may differ too."""
        if self.books:
            self._begin_outage("the worker failed to apply a change", self.verified_ms)
        self.books, self.journal = {}, None
        self.epoch, self.seq, self.reason = self._desk.new_epoch(self.epoch), 0, None
        self.resync_at = min(self.resync_at, self._desk.now + 1)
        self._lose_stream("the worker failed to apply a change")

    def doubt(self, reason: str, ms: int | None) -> None:
        """The ingestor has seen that a change was missed, at `ms` if it knows."""
        if self.status in (LIVE, SUSPECT):
            self.flush()
            self._suspect(reason, self.compared_ms if ms is None else min(ms - 1, self.verified_ms or 0))

    def close(self) -> None:
        self.flush()
        self.source = None
        self._announce(CLOSED, None)
        self._end_outage()

    def drop(self) -> None:
        self._end_outage()
        if self.status != CLOSED:
            self.flush()
            self._announce(STALE, "dropped")

    def remove(self) -> None:
        self.removed = True
        desk = self._desk
        desk.counts.books[self.status] -= 1
        for table in (desk.troubled, desk.unchecked, desk.urgent, desk.in_burst):
            table.pop(self, None)
        desk.observer.removed(self)

    def restore_status(self, status: str, reason: str | None) -> None:
        """Speak for the first time, in the status that the last holder left."""
        self._set_status(status, reason)
        if self.books:
            self.say_snapshot()
        else:
            self.say_status()
        if status == LIVE:
            self._end_outage()

    def unheard_outage(self, secs: float) -> Outage | None:
        """The earliest that subscribers may not know of, if they heard nothing from us for `secs`."""
        if self._last_outage and self._desk.now - self._last_outage[1] < secs:
            return self._last_outage[0]
        return self.outage

    def _lacks_best(self) -> bool:
        return any(book.lacks_best() for book in self.books.values())

    def _note_unsequenced(self, ms: int, *, is_delta: bool) -> None:
        if self.unsequenced_ms is None:
            self._desk.unchecked[self] = self._desk.now
        self.unsequenced_ms = ms
        self._unverify(ms)
        for book in self.books.values() if is_delta else ():
            if book.compared_ms >= ms:
                book.compared_ms = ms - 1

    def _unverify(self, ms: int) -> None:
        """What was verified earlier in this millisecond is not the state that will be published."""
        if (self.verified_ms or 0) >= ms:
            self.verified_ms = ms - 1

    def _note_compared(self) -> None:
        compared_ms, unchecked = self.compared_ms, self._desk.unchecked
        if compared_ms > (self.verified_ms or 0) and self.status == LIVE:
            self.verified_ms = compared_ms
            if self in unchecked:
                unchecked[self] = self._desk.now
        if self.unsequenced_ms is not None and compared_ms >= self.unsequenced_ms:
            self.unsequenced_ms = None
            unchecked.pop(self, None)

    def _compare(self, event: BookEvent) -> None:
        """Take a whole book from the stream. It must be the one that we have."""
        if (book := self.books.get(event.token)) is None:
            raise BadEvent("an event of a token that is not the market's")
        if event.ms < book.ms:
            return
        # A millisecond's events can be sent again to put their order right, and then its books look different.
        first, compared_ms = event.ms > book.replaced_ms, self.compared_ms
        differs = book.replace(event)
        if first:
            self._desk.counts.checks["mismatch" if differs else "match"] += 1
        if first and differs and self.status == LIVE:
            self._refute("book", compared_ms)
        elif first and differs and self.outage:
            self.outage.reach_back(compared_ms)
        if self.reason == WRONG["book"] and all(each.replaced_ms >= self._wrong_ms for each in self.books.values()):
            self.say_changes()
            self._set_status(LIVE, None)
            self._note_compared()
            self.say_status()
            self._end_outage()
            self._desk.urgent[self] = None  # in case those books were older than our deltas
        else:
            self._note_compared()

    def _refute(self, check: str, compared_ms: int | None = None) -> None:
        self._desk.counts.mismatches[check] += self.status == LIVE
        self._wrong_ms = self.event_ms
        self._suspect(WRONG[check], self.compared_ms if compared_ms is None else compared_ms)

    def _suspect(self, reason: str, sure_ms: int) -> None:
        self._begin_outage(reason, sure_ms)
        self.verified_ms = min(self.verified_ms or 0, sure_ms)
        if self.status == LIVE or self.reason == WRONG["book"] != reason:
            self._set_status(SUSPECT, reason)
            self.say_changes()
            self.say_status()

    def _judge(self, fresh: feed.Books, ms: int, *, same: bool, unbroken: bool) -> None:
        """Note what fresh books show of ours."""
        counts = self._desk.counts
        if self._rest_differs:
            counts.audits["rest_wrong" if same else "behind"] += 1
        if self.disputed and not same:
            self.disputes, self.dispute_at = 0, float("-inf")
        if not self.books:
            if fresh.progress is not None and self.outage is None:
                self.outage = Outage(None, "the first books were missed")
        elif unbroken:
            counts.checks["match" if same else "mismatch"] += len(self.books)
            if not same:
                counts.mismatches["fresh_books"] += self.status == LIVE
                self._begin_outage(WRONG["fresh_books"], self.compared_ms)
        elif not same and (self._rest_differs or ms == self.event_ms):
            self._begin_outage(WRONG["fresh_books"], self.compared_ms)
        else:
            self._begin_outage("the connection was lost", self.verified_ms)

    def _go_on_from(self, fresh: feed.Books, source: str, opened_ms: int, ms: int) -> None:
        desk = self._desk
        self.source, self.expected_by, self._refused, self._wrong_ms = source, None, 0, 0
        self.event_ms, self.recv_us, self.audited_at = ms, fresh.recv_us, desk.now
        self.disputed = self._rest_differs = False
        self.unsequenced_ms = None
        desk.unchecked.pop(self, None)
        desk.in_burst.pop(self, None)
        if ms > opened_ms and not fresh.sequenced:
            self._note_unsequenced(ms, is_delta=False)

    def _take_tick_size(self, tick_size: str | None) -> None:
        if tick_size and (self._ticked_at is None or self._desk.now - self._ticked_at > TICK_NEWS_SECS):
            self.set_tick_size(tick_size, announced=False)

    def _open(self, fresh: feed.Books) -> tuple[dict[str, TokenBook], int, str | None]:
        """The books, the venue time of the opening ones, and the tick size."""
        opened, tick_size = {}, None
        for event in map(self._desk.read, fresh.openings):
            opened[event.token] = TokenBook.from_event(event)
            tick_size = exact_price(event.tick_size) if event.tick_size else tick_size
        if opened.keys() != set(self.record.tokens):
            raise BadEvent("opening books of other tokens than the market's")
        books = {token: opened[token] for token in self.record.tokens}
        opened_ms = max(book.ms for book in books.values())
        for event in map(self._desk.read, fresh.events):
            apply(books, event)
        for book in books.values():
            book.compared_ms = opened_ms
        return books, opened_ms, tick_size

    def _refuse(self, error: Exception) -> None:
        self._desk.counts.bad_events += 1
        log.sparingly("refused a book event", market=self.id, cause=str(error))
        self._lose_stream("an event was refused")

    def _lose_stream(self, reason: str) -> None:
        if self.books:
            self._begin_outage(reason, self.compared_ms if self._rest_differs else self.verified_ms)
        self.source = self.expected_by = None
        self._desk.unchecked.pop(self, None)
        if (self.status, self.reason) != (STALE, reason):
            self._set_status(STALE, reason)
            self.say_changes()  # a part of a refused event: subscribers' copies must go on equalling ours
            self.say_status()

    def _announce(self, status: str, reason: str | None) -> None:
        if (status, reason) != (self.status, self.reason):
            self._set_status(status, reason)
            self.say_status()

    def _set_status(self, status: str, reason: str | None) -> None:
        desk = self._desk
        desk.counts.books[self.status] -= 1
        desk.counts.books[status] += 1
        self.status, self.reason = status, reason
        if status in (STALE, SUSPECT) or (status == LIVE and self.disputed):
            desk.troubled[self] = None
        else:
            desk.troubled.pop(self, None)

    def _begin_outage(self, reason: str, sure_ms: int | None) -> None:
        if self.outage is None:
            self.outage = Outage(self.event_ms, reason, self.recv_us)
        self.outage.reach_back(sure_ms)

    def _end_outage(self, fresh: feed.Books | None = None) -> None:
        outage, self.outage = self.outage, None
        if outage is None:
            return
        self._last_outage, now_us = (outage, self._desk.now), self._desk.wall_us()
        from_ms, to_ms = outage.span(self.event_ms, now_us, fresh)
        record = replace(self.record, tick_size=self.tick_size)
        gap = Lifecycle(
            type="gap",
            source=record.source,
            market=self.id,
            sent_us=now_us,
            record=record,
            from_ms=from_ms,
            to_ms=to_ms,
            reason=outage.reason,
        )
        self._desk.counts.gaps += 1
        self._desk.publish(subjects.lifecycle(record.group, self.id), encode(gap))
