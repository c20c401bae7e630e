"""A worker's timed duties for its markets: heartbeats, and asking for fresh books."""

from collections import defaultdict, deque
from collections.abc import Set

from polybus.runtime.cluster.membership import TICK_SECS
from polybus.wire.books import SUSPECT
from polybus.worker.desk import Desk
from polybus.worker.market import MarketState

RESYNC_WAITS = (1.0, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0)
MAX_RESYNCS = 100
"""In one tick: the books that come back must not put us so far behind that we lose them again."""
CALM_SECS = 10.0
"""A market that asked for no resync for this long starts again from the shortest wait."""


class Heartbeats:
    """Markets are filed under the tick in which they fall due, which costs the same however many there are."""

    def __init__(self, heartbeat_secs: float) -> None:
        self._quiet_secs = heartbeat_secs / 2 - TICK_SECS
        self._by_tick: defaultdict[int, list[MarketState]] = defaultdict(list)
        self._due: deque[MarketState] = deque()

    def watch(self, market: MarketState) -> None:
        due = min(market.book_said_at, market.top_said_at) + self._quiet_secs
        self._by_tick[int(due / TICK_SECS)].append(market)

    def send(self, now: float) -> None:
        """Markets that arrived together would fall due together for ever, so a tick takes only a share of them."""
        due, by_tick = self._due, self._by_tick
        for tick in sorted(tick for tick in by_tick if tick * TICK_SECS <= now):
            due += by_tick.pop(tick)
        watched = len(due) + sum(map(len, by_tick.values()))
        share = 100 + int(3 * watched * TICK_SECS / self._quiet_secs)
        said_before = now - self._quiet_secs + TICK_SECS
        for _ in range(min(len(due), share)):
            if not (market := due.popleft()).removed:
                market.repeat(said_before)
                self.watch(market)


def resyncs_due(desk: Desk, followed: Set[str]) -> list[str]:
    """The markets to ask fresh books for now, followed ones first, backing off for each."""
    now, due = desk.now, []
    for market in sorted(desk.troubled, key=lambda market: market.id not in followed):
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
