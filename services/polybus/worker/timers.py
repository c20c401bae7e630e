"""When each of a worker's markets is due a heartbeat, or a request for fresh books."""

import heapq
from collections import defaultdict, deque
from collections.abc import Set
from typing import Protocol

from polybus.runtime.cluster.membership import TICK_SECS
from polybus.runtime.pacing import Backoff

RESYNC_BACKOFF = Backoff(0.5, 30)
MAX_AWAITED = 200
"""The books that come back must not put us so far behind that we lose them again."""
AWAIT_SECS = 1.0
CALM_SECS = 10.0
"""A market that asked for no resync for this long starts again from the shortest wait."""


class HasHeartbeat(Protocol):
    book_sent_at: float
    top_sent_at: float
    removed: bool

    def publish_heartbeats(self, silent_since: float) -> None: ...


class Heartbeats:
    """Markets are filed under the tick in which they fall due, which costs the same however many there are."""

    def __init__(self, heartbeat_secs: float) -> None:
        self._quiet_secs = heartbeat_secs / 2 - TICK_SECS
        self._by_tick: defaultdict[int, list[HasHeartbeat]] = defaultdict(list)
        self._due: deque[HasHeartbeat] = deque()

    def watch(self, market: HasHeartbeat) -> None:
        due = min(market.book_sent_at, market.top_sent_at) + self._quiet_secs
        self._by_tick[int(due / TICK_SECS)].append(market)

    def send(self, now: float) -> None:
        """Markets that arrived together would fall due together for ever, so a tick takes only a share of them."""
        due, by_tick = self._due, self._by_tick
        for tick in sorted(tick for tick in by_tick if tick * TICK_SECS <= now):
            due += by_tick.pop(tick)
        watched = len(due) + sum(map(len, by_tick.values()))
        share = 20 + int(2.5 * watched * TICK_SECS / self._quiet_secs)
        silent_since = now - self._quiet_secs + TICK_SECS
        for _ in range(min(len(due), share)):
            if not (market := due.popleft()).removed:
                market.publish_heartbeats(silent_since)
                self.watch(market)


class ResyncTimers:
    """Asks for more books as the earlier ones come, followed markets first, and backs off for each market."""

    def __init__(self) -> None:
        self._needed: dict[str, None] = {}
        self._next: dict[str, tuple[float, int]] = {}  # when a market may ask, and how often it has
        self._awaited: dict[str, float] = {}

    def need(self, market: str) -> None:
        self._needed[market] = None

    def satisfied(self, market: str) -> None:
        self._needed.pop(market, None)
        self._awaited.pop(market, None)

    def forget(self, market: str) -> None:
        self.satisfied(market)
        self._next.pop(market, None)

    def schedule(self, market: str, at: float) -> None:
        self._next[market] = at, self._next.get(market, (at, 0))[1]

    def bring_forward(self, at: float) -> None:
        for market in self._needed:
            self.schedule(market, min(at, self._due_at(market)))

    def due(self, now: float, followed: Set[str]) -> list[str]:
        if not self._needed:
            return []
        self._awaited = {market: at for market, at in self._awaited.items() if now - at < AWAIT_SECS}
        ready = ((market not in followed, at, market) for market in self._needed if (at := self._due_at(market)) <= now)
        due = [market for _, _, market in heapq.nsmallest(MAX_AWAITED - len(self._awaited), ready)]
        for market in due:
            at, asked = self._next.get(market, (now, 0))
            asked = 1 if now - at > CALM_SECS else asked + 1
            self._next[market], self._awaited[market] = (now + RESYNC_BACKOFF.wait(asked), asked), now
        return due

    def _due_at(self, market: str) -> float:
        return self._next.get(market, (float("-inf"), 0))[0]
