"""The venue's limits on HTTP requests. Excess is counted and still answered, as the venue mostly does."""

from collections import Counter, deque

from polybus.sim.timeline import Timeline

WINDOW_MS = 10_000
LIMITS = {"markets": 300, "events": 500, "book": 1500, "books": 500}


class Meter:
    """Counts requests by route, and those over a route's limit as provocations."""

    def __init__(self, timeline: Timeline, provocations: Counter[str]) -> None:
        self.requests: Counter[str] = Counter()
        self._timeline = timeline
        self._provocations = provocations
        self._recent = {route: deque[float](maxlen=limit) for route, limit in LIMITS.items()}

    def count(self, route: str) -> None:
        recent, now = self._recent[route], self._timeline.now
        if len(recent) == recent.maxlen and now - recent[0] < WINDOW_MS:
            self._provocations[f"{route}_rate"] += 1
        recent.append(now)
        self.requests[route] += 1
