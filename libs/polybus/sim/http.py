"""What the CLOB and Gamma share: HTTP replies, and the limits on requests."""

from collections import Counter, deque
from typing import Any, NamedTuple

import msgspec

from polybus.sim.timeline import Timeline

RESET = 0
"""The status of a request that gets no answer, because its connection is reset."""


class Reply(NamedTuple):
    """What REST or Gamma answers."""

    status: int
    body: bytes
    content_type: str = "application/json"

    def json(self) -> Any:
        return msgspec.json.decode(self.body)


def ok(value: object) -> Reply:
    return Reply(200, msgspec.json.encode(value))


def error(status: int, message: str) -> Reply:
    return Reply(status, msgspec.json.encode({"error": message}))


def failure(status: int) -> Reply:
    """A failure as the venue's proxy gives it: a 403 is an HTML page."""
    if status == 403:
        return Reply(403, b"<!DOCTYPE html><html><title>Access denied</title><h1>Blocked</h1></html>", "text/html")
    return error(status, "simulated failure")


WINDOW_MS = 10_000
LIMITS = {"markets": 300, "events": 500, "book": 1500, "books": 500}


class RequestCounter:
    """Counts requests by route, and those over its limit as provocations. Like the venue, it refuses none."""

    def __init__(self, timeline: Timeline, provocations: Counter[str]) -> None:
        self.by_route: Counter[str] = Counter()
        self._timeline = timeline
        self._provocations = provocations
        self._recent = {route: deque[float](maxlen=limit) for route, limit in LIMITS.items()}

    def count(self, route: str) -> None:
        recent, now = self._recent[route], self._timeline.now
        if len(recent) == recent.maxlen and now - recent[0] < WINDOW_MS:
            self._provocations[f"{route}_rate"] += 1
        recent.append(now)
        self.by_route[route] += 1
