"""What `doctor` finds by rebuilding books from the stream, and comparing them with all else that the venue says."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from polybus.book import NO_ASK, BadNumber, Book, exact_side
from polybus.cli.checks.capture import LISTEN_LONGER, Capture, TokenSubscription
from polybus.cli.checks.results import CheckResult, expect
from polybus.exchange.stream import BROKEN, DELTA, OPENING, TRADE, BadEvent, Change, Codec, Event, VenueBook

LEAST_REST_BOOKS = 2

_REPORT = "If this recurs, please report it with the file from `polybus doctor --save FILE`."
_DISAGREED = f"A change was lost, or the venue has changed. polybus repairs a book at each disagreement. {_REPORT}"
_REST_TIMES = {
    "change": "the time of the last change",
    "reply": "the time of the reply",
    "earlier": "earlier than the last change",
}


class ContentChecks:
    """`rest` holds REST's books by token, fetched while the sockets were open."""

    def __init__(self, codec: Codec, captures: Sequence[Capture], rest: Mapping[str, bytes]) -> None:
        self._codec, self._captures = codec, captures
        self._tops: Counter[bool] = Counter()
        self._later_books: Counter[bool] = Counter()
        self._unreadable = sum(len(capture.of(BROKEN)) for capture in captures)
        self._rest: dict[str, tuple[int, Book]] = {}
        self._rest_held_at: dict[str, set[int]] = defaultdict(set)
        """For each rebuilt token, the times of the changes that left it equal to REST's book."""
        for token, raw in rest.items():
            try:
                event = codec.book(raw)
                self._rest[token] = event.ms, _book(event)
            except (BadEvent, BadNumber):
                self._unreadable += 1
        for held in (held for capture in captures for held in capture.subscriptions()):
            for token in held.openings:
                try:
                    self._rebuild(token, held)
                except (BadEvent, BadNumber):
                    self._unreadable += 1

    def results(self) -> list[CheckResult]:
        results = [
            self.tick_size(),
            self.trade_hashes(),
            _agreed("best prices", self._tops, "bursts stated the rebuilt book's best prices", "no burst ended"),
            _agreed("later books", self._later_books, "equalled the rebuilt book", "none came"),
            self.rest_content(),
            self.rest_timestamp(),
        ]
        if self._unreadable:
            detail = f"{self._unreadable} books or changes could not be read"
            results.append(CheckResult("unreadable", "warn", detail, f"Each costs a fresh book. {_REPORT}"))
        return results

    def tick_size(self) -> CheckResult:
        marked = [event.kind == OPENING for capture in self._captures for event in capture.openings().values()]
        if not marked:
            return CheckResult("tick size", "skip", "no opening book came")
        return CheckResult("tick size", "ok", f"{sum(marked)} of {len(marked)} opening books have tick_size")

    def trade_hashes(self) -> CheckResult:
        hashed = []
        for event in max((capture.of(TRADE) for capture in self._captures), key=len):
            with contextlib.suppress(BadEvent):
                hashed.append(self._codec.trade(event.raw).tx is not None)
        if not hashed:
            return CheckResult("trade hashes", "skip", f"no readable trade came; {LISTEN_LONGER}")
        return CheckResult("trade hashes", "ok", f"{sum(hashed)} of {len(hashed)} trades have a transaction hash")

    def rest_content(self) -> CheckResult:
        matched = [bool(times) for times in self._rest_held_at.values()]
        if not matched:
            return CheckResult("REST content", "skip", "no token has a book from both REST and the stream")
        detail = f"{sum(matched)} of {len(matched)} books equalled a state of the rebuilt book"
        fix = f"REST was stale or ahead, or a change was lost. polybus lets a fresh book decide. {_REPORT}"
        return expect("REST content", all(matched), detail, fix, "warn")

    def rest_timestamp(self) -> CheckResult:
        """The majority decides, because a reply can fall in the millisecond of a change."""
        meanings: Counter[str] = Counter()
        for token, times in self._rest_held_at.items():
            if times:
                ms = self._rest[token][0]
                meanings["change" if ms in times else "reply" if ms > min(times) else "earlier"] += 1
        if meanings.total() < LEAST_REST_BOOKS:
            return CheckResult("REST timestamp", "skip", "too few of REST's books matched to tell")
        meaning, count = meanings.most_common(1)[0]
        return CheckResult("REST timestamp", "ok", f"{_REST_TIMES[meaning]}, in {count} of {meanings.total()} books")

    def _rebuild(self, token: str, held: TokenSubscription) -> None:
        opening = held.openings[token]
        book, ms = _book(self._codec.book(opening.raw)), opening.ms
        self._compare_with_rest(token, book, ms)
        stated: Change | None = None
        for event in [each for each in held.early if each.ms > opening.ms] + held.later:
            if event.ms < ms or (event.kind != DELTA and event.token != token):
                continue
            if stated and event.ms > ms:
                self._compare_top(book, stated)
                stated = None
            book, last = self._apply(token, book, event)
            stated, ms = last or stated, event.ms
            self._compare_with_rest(token, book, ms)

    def _apply(self, token: str, book: Book, event: Event) -> tuple[Book, Change | None]:
        """The book after an event, and the event's last entry for this token."""
        if event.changes is None:
            later = _book(self._codec.book(event.raw))
            self._later_books[later.same_as(book)] += 1
            return later, None
        changes = [change for change in event.changes if change[0] == token]
        for _, side, price, size, best_bid, best_ask in changes:
            (book.set_bid if side == "BUY" else book.set_ask)(price, size)
            # A level that a trade consumes may get no delta.
            while best_bid and book.best_bid > best_bid:
                book.set_bid(book.best_bid, "0")
            while best_ask and book.best_ask < best_ask:
                book.set_ask(book.best_ask, "0")
        return book, changes[-1] if changes else None

    def _compare_top(self, book: Book, stated: Change) -> None:
        if all(best := stated[4:]):
            self._tops[best == (book.best_bid or "0", "1" if book.best_ask == NO_ASK else book.best_ask)] += 1

    def _compare_with_rest(self, token: str, book: Book, ms: int) -> None:
        if token in self._rest:
            times = self._rest_held_at[token]
            if book.same_as(self._rest[token][1]):
                times.add(ms)


def _book(book: VenueBook) -> Book:
    return Book(exact_side(book.bids).items(), exact_side(book.asks).items())


def _agreed(check: str, results: Counter[bool], what: str, if_none: str) -> CheckResult:
    if not results:
        return CheckResult(check, "skip", f"{if_none}; {LISTEN_LONGER}")
    return expect(check, not results[False], f"{results[True]} of {results.total()} {what}", _DISAGREED, "warn")
