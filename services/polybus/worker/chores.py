"""A worker's timed duties for its markets: heartbeats, and asking for fresh books."""

import heapq
from itertools import count

from polybus.runtime.membership import TICK_SECS
from polybus.wire.books import SUSPECT
from polybus.worker.desk import Desk
from polybus.worker.market import MarketState

RESYNC_WAITS = (1.0, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0)
MAX_RESYNCS = 100
"""In one tick: the books that come back must not put us so far behind that we lose them again."""
CALM_SECS = 10.0
"""A market that asked for no resync for this long starts again from the shortest wait."""


class Heartbeats:
    def __init__(self, heartbeat_secs: float) -> None:
        self._quiet_secs = heartbeat_secs / 2 - TICK_SECS
        self._due: list[tuple[float, int, MarketState]] = []
        self._order = count()

    def watch(self, market: MarketState) -> None:
        due = min(market.book_said_at, market.top_said_at) + self._quiet_secs
        heapq.heappush(self._due, (due, next(self._order), market))

    def send(self, now: float) -> None:
        """Markets that arrived together would fall due together for ever, so a tick takes only a share of them."""
        due = self._due
        for _ in range(100 + int(3 * len(due) * TICK_SECS / self._quiet_secs)):
            if not due or due[0][0] > now:
                return
            market = heapq.heappop(due)[2]
            if not market.removed:
                market.repeat(now - self._quiet_secs + 1e-6)
                self.watch(market)


def resyncs_due(desk: Desk) -> list[str]:
    """The markets to ask fresh books for now, backing off for each."""
    now, due = desk.now, []
    for market in desk.troubled:
        if now >= market.resync_at:
            if now - market.resync_at > CALM_SECS:
                market.resyncs = 0
            wait = RESYNC_WAITS[min(market.resyncs, len(RESYNC_WAITS) - 1)]
            market.resyncs += 1
            market.resync_at = now + (wait / 2 if market.status == SUSPECT else wait)
            due.append(market.id)
            if len(due) == MAX_RESYNCS:
                break
    desk.counts.resyncs += len(due)
    return due
