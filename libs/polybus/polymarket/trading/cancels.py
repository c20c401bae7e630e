"""The cancels that wait to be sent, within the venue's rate limit and with a back-off after failures."""

from collections.abc import Iterator
from itertools import islice
from typing import Final

from polybus.polymarket.trading.availability import MAX_PAUSE_SECS
from polybus.polymarket.trading.messages import Cancel, Failed
from polybus.runtime.pacing import Backoff, TokenBucket

PER_REQUEST: Final = 50
AFTER_ERROR: Final = Backoff(0.5, 1)
AFTER_RESTRICTION: Final = Backoff(1, 5)


class CancelQueue:
    def __init__(self, now: float) -> None:
        self._waiting: dict[str, None] = {}
        self._under_way: set[str] = set()
        self._limit = TokenBucket(72, 100)  # a little under the venue's lowest tier
        self._not_before, self._failures = now, 0

    def is_held_up(self, now: float) -> bool:
        return bool(self._waiting) and now < self._not_before

    def add(self, venue_id: str) -> None:
        self._waiting[venue_id] = None

    def add_unless_under_way(self, venue_id: str) -> None:
        if venue_id not in self._under_way:
            self.add(venue_id)

    def discard(self, venue_id: str) -> None:
        self._waiting.pop(venue_id, None)

    def due(self, now: float) -> Iterator[Cancel]:
        while self._waiting and now >= self._not_before:
            ids = list(islice(self._waiting, PER_REQUEST))
            if not self._limit.take(now, len(ids)):
                self._not_before = now + 0.1
                return
            for venue_id in ids:
                del self._waiting[venue_id]
            self._under_way.update(ids)
            yield Cancel(ids)

    def answered(self, request: Cancel, failure: Failed | None, now: float) -> None:
        self._under_way.difference_update(request.ids)
        if failure is None:
            self._failures = 0
            return
        self._failures += now >= self._not_before  # requests that were sent together fail together
        backoff = AFTER_RESTRICTION if failure.restriction else AFTER_ERROR
        wait = min(failure.retry_after or backoff.wait(self._failures), MAX_PAUSE_SECS)
        self._not_before = max(self._not_before, now + wait)
