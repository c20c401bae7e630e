"""When to ask the catalogue about particular markets, between scans."""

import math
from itertools import takewhile

from sortedcontainers import SortedList

from polybus.wire.market import Market

BATCH = 50
AFTER_END_SECS = 2
OVERDUE_SECS = (10, 300)
"""The shortest and longest waits past an end date. Most markets close within minutes of it; some trade for months."""
ROUTINE_PER_SEC = 50
NEWCOMER_RETRY_SECS = (1, 2, 5, 15, 60, 180, 400)
MAX_NEWCOMERS = 10_000
_SLOT_SECS = 2


class Checks:
    """A schedule with one time for each market."""

    def __init__(self, refresh_secs: float) -> None:
        self._refresh_secs = refresh_secs
        self._due: dict[str, float] = {}
        self._order: SortedList[tuple[float, str]] = SortedList()
        self.newcomers: dict[str, tuple[str | None, int]] = {}
        """Markets that the catalogue does not show yet, with their slugs and how often we have asked."""

    def __len__(self) -> int:
        return len(self._due)

    def __contains__(self, market: str) -> bool:
        return market in self._due

    def soon(self, market: str, now: float) -> None:
        self._set(market, min(now, self._due.get(market, now)))

    def cancel(self, market: str) -> None:
        if (due := self._due.pop(market, None)) is not None:
            self._order.remove((due, market))

    def forget(self, market: str) -> None:
        self.newcomers.pop(market, None)
        self.cancel(market)

    def plan(self, record: Market, now: float, subscribed: int = 0) -> None:
        """The market has just been seen. If it is subscribed, say how many are: a closure can come at any time."""
        # Later than the next refresh of the most traded, which makes the check needless for those.
        due = now + max(1.5 * self._refresh_secs, subscribed / ROUTINE_PER_SEC) if subscribed else math.inf
        if record.end_ms is not None:
            overdue = now - record.end_ms / 1000
            wait = AFTER_END_SECS - overdue if overdue < 0 else min(max(overdue / 10, OVERDUE_SECS[0]), OVERDUE_SECS[1])
            due = min(due, now + wait)
        if due < math.inf:
            self._set(record.market, math.ceil(due / _SLOT_SECS) * _SLOT_SECS)  # so that checks share requests
        else:
            self.cancel(record.market)

    def expect(self, market: str, slug: str | None, now: float) -> None:
        if market not in self.newcomers and len(self.newcomers) < MAX_NEWCOMERS:
            self.newcomers[market] = slug, 0
            self.soon(market, now)

    def still_missing(self, market: str, now: float) -> None:
        slug, tries = self.newcomers.pop(market)
        if tries < len(NEWCOMER_RETRY_SECS):
            self.newcomers[market] = slug, tries + 1
            self._set(market, now + NEWCOMER_RETRY_SECS[tries])
        else:
            self.cancel(market)

    def due(self, now: float) -> list[str]:
        """They stay due until they are planned again or cancelled, so a failed request loses none."""
        return [market for _, market in takewhile(lambda entry: entry[0] <= now, self._order[:BATCH])]

    def _set(self, market: str, due: float) -> None:
        if self._due.get(market) != due:
            self.cancel(market)
            self._due[market] = due
            self._order.add((due, market))
