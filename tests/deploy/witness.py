"""A client that keeps all that it is shown, to be compared with the simulator's truth. Needs `sim.history`."""

import contextlib
from bisect import bisect_left, bisect_right
from collections import Counter
from operator import itemgetter

from polybus.client import Gap, connect
from tests.support.truth import ask, live_levels, shown_levels, true_levels, until_truth
from tests.support.waiting import until

_ms = itemgetter("ms")


@contextlib.asynccontextmanager
async def witnessing(sim_url, servers, **options):
    """Begins once every book is right. On leaving, checks every state that was shown as live, and every trade."""
    async with connect(servers, **options) as client:
        witness = Witness(client, await client.subscribe(), sim_url)
        await witness.agrees()
        witness.warnings.clear()
        yield witness
        await witness.agrees()
        await witness.check_history()


class Witness:
    def __init__(self, client, feed, sim_url):
        self.client, self._feed, self._sim_url = client, feed, sim_url
        self.states, self.trades = [], []
        self.warnings = []
        """The gaps, and the books that were not live, since all were first right."""
        feed.spawn(self._keep_states(feed.books(every=True)))
        feed.spawn(self._keep_trades(feed.trades()))

    async def agrees(self):
        """Wait until changes flow, then hold the venue still until every book is live and equal to the truth."""
        seen = len(self.states)
        await until(lambda: len(self.states) >= seen + 50, what="changes")
        await until_truth(self._sim_url, lambda truth: truth == live_levels(self._feed))

    async def check_history(self):
        states = list(self.states)  # those that come later may be newer than the history
        history = await ask(self._sim_url, "history")
        for state in states:
            true = history[state.market]
            start, end = bisect_left(true, state.event_ms, key=_ms), bisect_right(true, state.event_ms, key=_ms)
            shown, possible = shown_levels(state), [*map(true_levels, true[start:end] or true[start - 1 : start])]
            assert shown in possible, (
                f"live and wrong at {state.event_ms}: {shown} is not among {true[start - 1 : end + 1]}"
            )
        assert self.trades
        assert max(Counter(trade.id for trade in self.trades).values()) == 1

    async def _keep_states(self, books):
        async for book in books:
            (self.states if book.live else self.warnings).append(book)

    async def _keep_trades(self, trades):
        async for item in trades:
            (self.warnings if isinstance(item, Gap) else self.trades).append(item)
