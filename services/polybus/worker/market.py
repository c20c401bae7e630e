"""Decides a market's status from what the ingestor and the hash say, and announces its gaps."""

from msgspec.structs import replace

from polybus.book import BadNumber, exact_price
from polybus.exchange.stream import BadEvent, Notice
from polybus.runtime import feed, reports
from polybus.runtime.log import Log
from polybus.wire import subjects
from polybus.wire.books import CLOSED, LIVE, STALE, SUSPECT
from polybus.wire.market import Lifecycle, Market
from polybus.worker.books import TokenBook, apply
from polybus.worker.desk import Desk
from polybus.worker.outage import Outage
from polybus.worker.voice import Voice, encode

REWIND_AFTER = 3
TICK_NEWS_SECS = 10.0
"""An opening book can be older than a change of tick size that came this recently."""
HASH_MISMATCH = "the venue's hash disagrees"

log = Log(__name__)


class MarketState(Voice):
    __slots__ = (
        *(
            "_hash",
            "_last_outage",
            "_refused",
            "_ticked_at",
            "changed_at",
            "expected_by",
            "failing_since",
            "failures",
            "outage",
        ),
        *("removed", "resync_at", "resyncs", "source", "unverifiable"),
    )

    def __init__(self, record: Market, desk: Desk, after_epoch: int = 0) -> None:
        super().__init__(record, desk, desk.new_epoch(after_epoch))
        self.source: str | None = None
        """The ingestor whose stream the books follow."""
        self.expected_by: float | None = None
        """While the stream passes to `source`: when we give up waiting for it."""
        self.outage: Outage | None = None
        self.unverifiable = self.removed = False
        self.changed_at: float | None = None
        """The first change since the last hash check."""
        self.failing_since: float | None = None
        self.failures = self.resyncs = self._refused = 0
        self.resync_at = desk.now
        self._ticked_at: float | None = None
        self._last_outage: tuple[Outage, float] | None = None
        self._hash = desk.exchange.book_hash(record)
        desk.counts.books[STALE] += 1

    def change(self, raw: bytes, recv_us: int) -> None:
        """Apply a book event. The state before it is published first, if that was the last of its millisecond."""
        desk = self._desk
        try:
            event = desk.read(raw)
            if event.ms > self.event_ms:
                self.say_changes()
                self.event_ms = event.ms
            self.recv_us = recv_us
            apply(self.books, event)
        except (BadEvent, BadNumber) as error:
            self._refuse(error)
            return
        if self.changed_at is None:
            self.mark_unchecked()

    def mark_unchecked(self) -> None:
        if self.changed_at is None:
            self.changed_at = self._desk.now
            self._desk.unchecked.append(self)

    def load(self, fresh: feed.Books, source: str) -> None:
        """Go on from opening books, unless that would be going back in time."""
        self.say_changes()
        try:
            books, proven_ms, tick_size = self._open(fresh)
        except (BadEvent, BadNumber) as error:
            self._refuse(error)
            return
        ms = max(book.ms for book in books.values())
        if ms < self.event_ms:
            self._refused += 1
            if self._refused < REWIND_AFTER and not fresh.rewound:
                self.go_stale("the opening books are older than ours")
                return
            self.epoch, self.seq, self.verified_ms = self._desk.new_epoch(self.epoch), 0, None
        same = self.seq > 0 and all(book.same_as(self.books[token]) for token, book in books.items())
        if self.books and (fresh.gap or source != self.source or self.expected_by is not None):
            self._begin_outage(self.event_ms, "the connection was lost")
        elif self.books and not same:
            self._begin_outage(self.verified_ms or self.event_ms, "the venue's books differed from ours")
        elif not self.books and fresh.whole_us is not None and self.outage is None:
            self.outage = Outage(None, "the first books were missed")
        self.source, self.expected_by, self.failing_since, self._refused = source, None, None, 0
        self.event_ms, self.recv_us = ms, fresh.recv_us
        self.verified_ms = None if proven_ms is None else max(proven_ms, self.verified_ms or 0)
        self.set_unverifiable(proven_ms is None)
        quietly = same and self.status == LIVE
        for token, book in books.items() if quietly else ():
            kept = self.books[token]
            kept.ms, kept.hash, kept.proven = book.ms, book.hash, book.proven
        if not quietly:
            self.books = books
        if tick_size and (self._ticked_at is None or self._desk.now - self._ticked_at > TICK_NEWS_SECS):
            self.set_tick_size(tick_size, announced=False)
        if not quietly:
            self._set_status(LIVE, None)
            self.say_snapshot()
        self._end_outage(fresh)
        if fresh.events:
            self.mark_unchecked()

    def set_record(self, record: Market) -> None:
        before, self.record = self.record, record
        if (record.min_order_size, record.neg_risk) != (before.min_order_size, before.neg_risk):
            self._hash = self._desk.exchange.book_hash(replace(record, tick_size=self.tick_size))
        if not self.books:  # from the first book on, the stream knows the tick size better than the catalogue does
            self.tick_size = record.tick_size

    def set_tick_size(self, tick_size: str, *, announced: bool) -> None:
        if announced:
            self._ticked_at = self._desk.now
            self._hash.learn(tick_size, None)
            self.say_changes()
        if tick_size != self.tick_size:
            self.tick_size = tick_size
            self._desk.publish(reports.NOTICES, encode(Notice("tick_size", self.id, tick_size=tick_size)))
            if announced:
                self.say_top()

    def set_unverifiable(self, unverifiable: bool) -> None:
        if unverifiable and not self.unverifiable:
            log.sparingly("a fresh book fails its own hash: the venue's recipe may have changed", market=self.id)
        self._desk.counts.unverifiable += unverifiable - self.unverifiable
        self.unverifiable = unverifiable

    def go_stale(self, reason: str) -> None:
        if self.status != CLOSED:
            self.say_changes()
            self._lose_stream(reason)

    def doubt(self, reason: str) -> None:
        if self.status == LIVE or (self.status == SUSPECT and self.reason == HASH_MISMATCH != reason):
            self.say_changes()
            self._begin_outage(self.verified_ms or self.event_ms, reason)
            self._announce(SUSPECT, reason)

    def confirm(self) -> None:
        """Every book matches the venue's hash. That disproves nothing that the ingestor saw after the last event."""
        self.verified_ms, self.failing_since = self.event_ms, None
        self.set_unverifiable(False)
        if self.status == SUSPECT and self.reason == HASH_MISMATCH:
            self._announce(LIVE, None)
            self._end_outage()

    def close(self) -> None:
        self.say_changes()
        self.source = None
        self._announce(CLOSED, None)
        self._end_outage()

    def drop(self) -> None:
        self._end_outage()
        if self.status != CLOSED:
            self.say_changes()
            self._announce(STALE, "dropped")

    def remove(self) -> None:
        self.removed = True
        self.set_unverifiable(False)
        self._desk.counts.books[self.status] -= 1
        self._desk.troubled.pop(self, None)
        self._desk.observer.removed(self)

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

    def matches(self, effort: int) -> bool | None:
        """Whether every book matches its hash; None if the venue gave one of them none."""
        known = bool(self.books)
        for book in self.books.values():
            if not book.hash:
                known = False
            elif book.proven is not book.hash:
                if not self._matches(book, effort):
                    return False
                book.proven = book.hash
        return True if known else None

    def verifies(self) -> bool:
        return bool(self.matches(1))

    def _matches(self, book: TokenBook, effort: int) -> bool:
        matched = self._hash.matches(book.token, book, book.ms, book.hash or "", effort)
        self._desk.counts.checks["match" if matched else "mismatch"] += 1
        return matched

    def _open(self, fresh: feed.Books) -> tuple[dict[str, TokenBook], int | None, str | None]:
        """The books, the venue time at which they matched their own hashes, and the tick size."""
        opened, proven, tick_size = {}, True, None
        for event in map(self._desk.read, fresh.openings):
            opened[event.token] = book = TokenBook.from_event(event)
            tick_size = exact_price(event.tick_size) if event.tick_size else tick_size
            self._hash.learn(tick_size, event.last_trade_price)
            proven = proven and self._matches(book, 1)
            book.proven = book.hash if proven else None
        if opened.keys() != set(self.record.tokens):
            raise BadEvent("opening books of other tokens than the market's")
        books = {token: opened[token] for token in self.record.tokens}
        proven_ms = max(book.ms for book in books.values()) if proven else None
        for event in map(self._desk.read, fresh.events):
            apply(books, event)
        return books, proven_ms, tick_size

    def _refuse(self, error: Exception) -> None:
        self._desk.counts.bad_events += 1
        log.sparingly("refused a book event", market=self.id, cause=str(error))
        self._lose_stream("an event was refused")

    def _lose_stream(self, reason: str) -> None:
        if self.books:
            self._begin_outage(self.event_ms, reason)
        self.source = self.expected_by = self.failing_since = None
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
        if status in (STALE, SUSPECT):
            desk.troubled[self] = None
        else:
            desk.troubled.pop(self, None)

    def _begin_outage(self, from_ms: int, reason: str) -> None:
        if self.outage is None:
            self.outage = Outage(from_ms, reason, self.recv_us if from_ms == self.event_ms else 0)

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
