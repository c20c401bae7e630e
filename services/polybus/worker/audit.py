"""Compares books with the venue's REST interface by content, within a budget of requests and of CPU.

REST can be ahead of the stream or behind it, and its timestamp may be that of the reply. So its book is looked for
among all the states that ours passes through, and a disagreement only asks for fresh books from the socket.
"""

from collections import deque
from collections.abc import Callable, Mapping, Set

from polybus.book import BadNumber, exact_side
from polybus.exchange.stream import BadEvent, VenueBook
from polybus.runtime.log import Log
from polybus.runtime.pacing import Backoff, TokenBucket
from polybus.wire.books import LIVE
from polybus.worker.books import TokenBook
from polybus.worker.context import WorkerContext
from polybus.worker.market import MarketState
from polybus.worker.publisher import Journal

UNSEQUENCED_SECS = 2.0
"""Between audits of a book that no trusted numbers cover."""
URGENT_SECS = 0.5
REQUESTS_PER_SEC = 10
"""Of all workers together. The venue allows 50."""
MIN_REQUEST_GAP_SECS = 0.2
REQUEST_BACKOFF = Backoff(0.5, 5)
MARKETS_PER_REQUEST = 125
SEQUENCED_PER_SEC = 50
"""Audits, by all workers together, of markets that trusted numbers cover and that nobody follows."""
CHOOSE_SECS = 0.5
CATCH_UP_SECS = 1.5
"""REST can lead the stream by a second."""
NEAR_SECS = 0.3
"""The wait for a match once the stream has passed REST's timestamp."""
STALE_RETRY_SECS = 1.0
FAILURES_TO_ALERT = 3
DISPUTE_BACKOFF = Backoff(5, 60, factor=3)
"""Before the socket is asked again, each time that it has sided with us against REST."""

log = Log(__name__)


class _Search:
    """Looks for one token's REST book among our states."""

    def __init__(self, first: TokenBook, event: VenueBook) -> None:
        self.token, self.ms = first.token, event.ms
        self.matched_ms = -1
        """The last venue time at which our book equalled it."""
        self._sides = exact_side(event.bids), exact_side(event.asks)
        self._differing = {
            (side, price)
            for side, (theirs, ours) in enumerate(zip(self._sides, (first.bids, first.asks), strict=True))
            if theirs != ours
            for price, _ in theirs.items() ^ ours.items()
        }
        self._position = 0

    def advance(self, journal: Journal, event_ms: int) -> None:
        differing = self._differing
        for ms, books in journal[self._position :]:
            if not differing:
                self.matched_ms = ms - 1
            for levels in books:
                for side, changes in enumerate((levels.bids, levels.asks) if levels.token == self.token else ()):
                    for price, size in changes:
                        same = self._sides[side].get(price, "0") == size
                        (differing.discard if same else differing.add)((side, price))
        self._position = len(journal)
        if not differing:
            self.matched_ms = event_ms


class _Audit:
    """One market's books when REST was first asked, and their changes since."""

    def __init__(self, market: MarketState) -> None:
        self.market, self.first = market, [book.copy() for book in market.books.values()]
        self.journal: Journal = []
        market.journal = self.journal
        self.ms = max(book.ms for book in self.first)
        self.replies: list[bytes | None] = []
        self.searches: list[_Search] = []
        self.tick_size: str | None = None
        self.answered_at = 0.0
        self.retried = False

    @property
    def is_current(self) -> bool:
        """Fresh books, a loss of the stream and a handover all end an audit."""
        return self.market.journal is self.journal and self.market.status == LIVE and not self.market.removed

    def end(self) -> None:
        if self.market.journal is self.journal:
            self.market.journal = None


class Auditor:
    """Fetch the books of `due` tokens, and then call `answered` or `failed`. Call `run` in every tick."""

    def __init__(
        self,
        context: WorkerContext,
        markets: Mapping[str, MarketState],
        clock: Callable[[], float],
        interval_secs: float,
        tokens_per_request: int,
    ) -> None:
        self._context, self._markets, self._clock = context, markets, clock
        self._interval_secs, self._max_tokens = interval_secs, tokens_per_request
        self._chosen: deque[MarketState] = deque()
        self._asked: list[_Audit] = []
        self._answered: deque[_Audit] = deque()
        self._again: deque[_Audit] = deque()
        self._allowance = TokenBucket(SEQUENCED_PER_SEC, 2 * SEQUENCED_PER_SEC)
        self._ask_at = self._choose_at = float("-inf")
        self._failures = 0

    @property
    def is_failing(self) -> bool:
        return self._failures >= FAILURES_TO_ALERT

    def due(self, followed: Set[str], sequenced: Set[str], share: float) -> list[str]:
        """`sequenced` are the ingestors that trust the numbers, and `share` is our part of the cluster's budget."""
        now, urgent = self._context.now, self._context.urgent
        if now < self._ask_at or not share or (self._answered and self._answered[-1].replies):
            return []
        if now >= self._choose_at:
            self._choose_at = now + CHOOSE_SECS
            self._choose(followed, sequenced, share)
        self._chosen.extendleft(each for key in urgent if now - (each := self._markets[key]).audit.at >= URGENT_SECS)
        urgent.clear()
        tokens: list[str] = []
        while len(self._asked) < MARKETS_PER_REQUEST and len(tokens) + 2 <= self._max_tokens:
            if (audit := self._next(now)) is None:
                break
            self._asked.append(audit)
            tokens += audit.market.books
        if tokens:
            self._ask_at = now + max(1 / (REQUESTS_PER_SEC * share), MIN_REQUEST_GAP_SECS)
        return tokens

    def answered(self, books: Mapping[str, bytes]) -> None:
        asked, self._asked, self._failures = self._asked, [], 0
        for audit in asked:
            audit.replies, audit.answered_at = [books.get(book.token) for book in audit.first], self._context.now
            self._answered.append(audit)

    def failed(self) -> None:
        asked, self._asked = self._asked, []
        self._failures += 1
        self._ask_at = max(self._ask_at, self._context.now + REQUEST_BACKOFF.wait(self._failures))
        for audit in asked:
            self._fail(audit, dispute=self.is_failing)

    def run(self, budget_secs: float) -> list[MarketState]:
        """Compare what has been answered. Returns the markets that were found right."""
        right, waiting = [], []
        stop_at = self._clock() + budget_secs
        while self._answered and self._clock() < stop_at:
            audit = self._answered.popleft()
            if not audit.is_current or (audit.replies and not self._read(audit)):
                audit.end()
            elif self._agrees(audit):
                right.append(audit.market)
            elif self._may_yet_agree(audit):
                waiting.append(audit)
            elif not audit.retried and max(search.ms for search in audit.searches) < audit.ms:
                audit.retried = True  # REST is behind; by its next answer we will have the states that it serves
                self._again.append(audit)
            else:
                self._dispute(audit)
        self._answered.extendleft(reversed(waiting))
        return right

    def _choose(self, followed: Set[str], sequenced: Set[str], share: float) -> None:
        """Followed markets first, and then those longest overdue."""
        now = self._context.now
        slow, quick = self._interval_secs, min(self._interval_secs, UNSEQUENCED_SECS)
        due = []
        for market in self._markets.values():
            if now - market.audit.at >= quick and market.status == LIVE and market.journal is None:
                covered = market.unsequenced_ms is None and market.machine.ingestor in sequenced
                if (due_at := market.audit.at + (slow if covered else quick)) <= now:
                    due.append((market.market not in followed, due_at, covered, market))
        due.sort(key=lambda each: each[:2])
        self._chosen = deque(
            market
            for unfollowed, _, covered, market in due[: 8 * MARKETS_PER_REQUEST]
            if not (covered and unfollowed) or self._allowance.take(now, 1 / share)
        )

    def _next(self, now: float) -> _Audit | None:
        while self._again and now - self._again[0].answered_at >= STALE_RETRY_SECS:
            if (audit := self._again.popleft()).is_current:
                return audit
            audit.end()
        while self._chosen:
            market = self._chosen.popleft()
            if (
                market.status == LIVE
                and market.journal is None
                and not market.removed
                and not market.audit.rest_differs
            ):
                market.audit.at = now
                return _Audit(market)
        return None

    def _read(self, audit: _Audit) -> bool:
        replies, audit.replies, audit.searches = audit.replies, [], []
        try:
            for first, raw in zip(audit.first, replies, strict=True):
                if raw is None:  # REST knows no such book, which fits one without orders
                    self._no_book(audit)
                    return False
                event = self._context.codec.book(raw)
                audit.searches.append(_Search(first, event))
                audit.tick_size = event.tick_size
        except (BadEvent, BadNumber) as error:
            log.sparingly("cannot read a book from REST", market=audit.market.market, cause=str(error))
            self._fail(audit, dispute=True)
            return False
        return True

    def _agrees(self, audit: _Audit) -> bool:
        market = audit.market
        for search in audit.searches:
            search.advance(audit.journal, market.event_ms)
        matched_ms = min(search.matched_ms for search in audit.searches)
        # An old book that equals ours does not show that we have missed nothing since.
        ms = min(matched_ms, max(market.compared_ms, *(search.ms for search in audit.searches)))
        if ms < audit.ms:
            return False
        counts = self._context.counts
        counts.audits["level"] += 1
        counts.checks["match"] += len(audit.searches)
        audit.end()
        market.audit.disputes, market.audit.dispute_at = 0, float("-inf")
        market.confirm(ms, audit.tick_size)
        return True

    def _may_yet_agree(self, audit: _Audit) -> bool:
        passed = audit.market.event_ms > max(search.ms for search in audit.searches)
        return self._context.now - audit.answered_at < (NEAR_SECS if passed else CATCH_UP_SECS)

    def _no_book(self, audit: _Audit) -> None:
        if any(book.bids or book.asks for book in audit.first):
            self._dispute(audit)
        else:
            self._context.counts.audits["level"] += 1

    def _fail(self, audit: _Audit, *, dispute: bool) -> None:
        """Without REST, only the socket can verify a book that the numbers do not."""
        market = audit.market
        self._context.counts.audits["failed"] += 1
        if dispute and audit.is_current and market.unsequenced_ms is not None:
            self._ask_socket(market, by_rest=False)
        audit.end()

    def _dispute(self, audit: _Audit) -> None:
        if not self._ask_socket(audit.market, by_rest=True):
            self._context.counts.audits["rest_wrong"] += 1  # as it was the last time
        audit.end()

    def _ask_socket(self, market: MarketState, *, by_rest: bool) -> bool:
        """Ask for fresh books to compare with. Until they differ, ours stay live."""
        now, record = self._context.now, market.audit
        if now < record.dispute_at:
            return False
        record.disputes += 1
        record.dispute_at, record.rest_differs = now + DISPUTE_BACKOFF.wait(record.disputes), by_rest
        self._context.resyncs.need(market.market)
        return True
