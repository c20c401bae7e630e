"""Checks changed books against the venue's hash, between batches and within a CPU budget."""

from polybus.wire.books import LIVE, SUSPECT
from polybus.worker.books import MAX_LEVELS
from polybus.worker.desk import Desk
from polybus.worker.market import HASH_MISMATCH, MarketState

DELAY_SECS = 0.2
"""A book is checked this long after its first unchecked change, so a busy one a few times a second."""
SUSPECT_AFTER_SECS = 0.25
"""About one check in a hundred fails on a right book, and nearly all such runs end within 50 ms."""
SUSPECT_AFTER_FAILURES = 3


class Verifier:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._failing: dict[MarketState, None] = {}

    def run(self, budget_secs: float) -> list[MarketState]:
        """Returns the markets whose status changed. Those that failed last time go first."""
        desk = self._desk
        stop_at, moved = desk.clock.now() + budget_secs, []
        for market in list(self._failing):
            del self._failing[market]
            if self._check(market):
                moved.append(market)
            if desk.clock.now() >= stop_at:
                break
        unchecked = desk.unchecked
        while unchecked and desk.now - (unchecked[0].changed_at or 0) >= DELAY_SECS and desk.clock.now() < stop_at:
            market = unchecked.popleft()
            market.changed_at = None
            if market not in self._failing and self._check(market):
                moved.append(market)
        return moved

    def _check(self, market: MarketState) -> bool:
        status, now = market.status, self._desk.now
        if market.removed or status not in (LIVE, SUSPECT):
            return False
        if any(len(book.bids) + len(book.asks) > MAX_LEVELS for book in market.books.values()):
            market.go_stale(f"a book has more than {MAX_LEVELS} levels")
            return True
        since = market.failing_since
        last_chance = (
            since is not None and now - since >= SUSPECT_AFTER_SECS and market.failures >= SUSPECT_AFTER_FAILURES
        )
        matches = market.matches(0 if market.unverifiable else 2 if last_chance else 1)
        if matches:
            market.confirm()
        elif matches is None or market.unverifiable or status == SUSPECT:
            market.failing_since = None
        elif last_chance:
            market.failing_since = None
            market.doubt(HASH_MISMATCH)
        else:
            market.failing_since, market.failures = (now, 1) if since is None else (since, market.failures + 1)
            self._failing[market] = None
        return market.status != status
