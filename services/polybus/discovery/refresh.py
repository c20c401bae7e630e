"""When to ask the catalogue about particular markets, between scans."""

import math
from collections.abc import Collection, Iterable
from itertools import islice, takewhile

from sortedcontainers import SortedList

from polybus.runtime.pacing import Backoff
from polybus.wire.market import Market

BATCH = 50
AFTER_END_SECS = 2
OVERDUE_SECS = (10, 300)
"""The shortest and longest waits past an end date. Most markets close within minutes of it; some trade for months."""
ROUTINE_PER_SEC = 50
NEW_MARKET_BACKOFF = Backoff(1, 200)
NEW_MARKET_RETRIES = 10
MAX_NEW_MARKETS = 10_000
REFUSED_RETRY_SECS = 10
_SLOT_SECS = 2


def _overdue_wait(overdue_secs: float) -> float:
    return min(max(overdue_secs / 10, OVERDUE_SECS[0]), OVERDUE_SECS[1])


class RefreshSchedule:
    """A schedule with one time for each market.

    A batch can be refused for its size, or for one market in it. So each failure halves the batches and each answer
    doubles them, and a market that has failed alone is asked about alone until it gets an answer.
    """

    def __init__(self, refresh_secs: float) -> None:
        self._refresh_secs = refresh_secs
        self._batch = BATCH
        self._refused: set[str] = set()
        self._due: dict[str, float] = {}
        self._order: SortedList[tuple[float, str]] = SortedList()
        self.awaiting_row: dict[str, tuple[str | None, int]] = {}
        """Markets that the catalogue does not show yet, with their slugs and how often we have asked."""

    def __len__(self) -> int:
        return len(self._due)

    def __contains__(self, market: str) -> bool:
        return market in self._due

    def soon(self, market: str, now: float) -> None:
        self._set(market, min(now, self._due.get(market, now)))

    def cancel(self, market: str) -> None:
        self._refused.discard(market)
        self._unschedule(market)

    def forget(self, market: str) -> None:
        self.awaiting_row.pop(market, None)
        self.cancel(market)

    def plan(self, record: Market, now: float, subscribed: int = 0) -> None:
        """The market has just been seen. If it is subscribed, say how many are: a closure can come at any time."""
        # Later than the next refresh of the most traded, which makes the check needless for those.
        due = now + max(1.5 * self._refresh_secs, subscribed / ROUTINE_PER_SEC) if subscribed else math.inf
        if record.end_ms is not None:
            overdue = now - record.end_ms / 1000
            wait = AFTER_END_SECS - overdue if overdue < 0 else _overdue_wait(overdue)
            due = min(due, now + wait)
        if due < math.inf:
            self._set(record.market, math.ceil(due / _SLOT_SECS) * _SLOT_SECS)  # so that checks share requests
        else:
            self.cancel(record.market)

    def await_result(self, market: str, ended_at: float, now: float) -> None:
        self._set(market, math.ceil((now + _overdue_wait(now - ended_at)) / _SLOT_SECS) * _SLOT_SECS)

    def expect(self, market: str, slug: str | None, now: float) -> None:
        if market not in self.awaiting_row and len(self.awaiting_row) < MAX_NEW_MARKETS:
            self.awaiting_row[market] = slug, 0
            self.soon(market, now)

    def still_missing(self, market: str, now: float) -> None:
        slug, tries = self.awaiting_row.pop(market)
        if tries < NEW_MARKET_RETRIES:
            self.awaiting_row[market] = slug, tries + 1
            self._set(market, now + NEW_MARKET_BACKOFF.wait(tries + 1))
        else:
            self.cancel(market)

    def due(self, now: float) -> list[str]:
        """They stay due until they are planned again or cancelled, so a failed request loses none."""
        due = (market for _, market in takewhile(lambda entry: entry[0] <= now, self._order))
        if (first := next(due, None)) is None:
            return []
        others = () if first in self._refused else (market for market in due if market not in self._refused)
        return [first, *islice(others, self._batch - 1)]

    def answered(self, markets: Iterable[str]) -> None:
        self._batch = min(BATCH, 2 * self._batch)
        self._refused.difference_update(markets)

    def failed(self, markets: Collection[str], now: float) -> None:
        """They go behind the others that are due."""
        alone = len(markets) == 1
        if not alone:
            self._batch = len(markets) // 2
        for market in filter(self._due.__contains__, markets):
            self._set(market, now + REFUSED_RETRY_SECS * alone)
            if alone:
                self._refused.add(market)

    def _set(self, market: str, due: float) -> None:
        if self._due.get(market) != due:
            self._unschedule(market)
            self._due[market] = due
            self._order.add((due, market))

    def _unschedule(self, market: str) -> None:
        if (due := self._due.pop(market, None)) is not None:
            self._order.remove((due, market))
