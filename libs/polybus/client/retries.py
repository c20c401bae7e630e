"""Repeats a request for each of many markets, a few at a time, with a back-off for those that fail."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from polybus.runtime.pacing import Backoff

BACKOFF = Backoff(0.1, 1.6)


class RetryQueue:
    """One kind of request that many markets need at once. `attempt` makes it, and returns whether that was enough."""

    def __init__(
        self,
        attempt: Callable[[str], Awaitable[bool]],
        at_once: int = 16,
        pause_secs: float = 0,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._attempt, self._at_once, self._pause_secs, self._now = attempt, at_once, pause_secs, now
        self._queue: asyncio.Queue[str] = asyncio.Queue()  # a market is in it at most once
        self._busy: set[str] = set()
        self._failures: dict[str, int] = {}
        self._retry_at: dict[str, float] = {}

    @property
    def on_first_try(self) -> bool:
        """Whether a request is queued or under way that has not failed before."""
        return not self._busy <= self._failures.keys()

    def want(self, market: str, now: float) -> None:
        """Call it for as long as the need lasts."""
        if market not in self._busy and now >= self._retry_at.get(market, now):
            self._busy.add(market)
            self._queue.put_nowait(market)

    def reset(self, market: str) -> None:
        """Forget the market's failures, so that its next request does not wait."""
        self._failures.pop(market, None)
        self._retry_at.pop(market, None)

    async def run(self) -> None:
        await asyncio.gather(*(self._work() for _ in range(self._at_once)))

    async def _work(self) -> None:
        while True:
            market = await self._queue.get()
            if await self._attempt(market):
                self.reset(market)
            else:
                self._failures[market] = self._failures.get(market, 0) + 1
                self._retry_at[market] = self._now() + BACKOFF.wait(self._failures[market])
            self._busy.discard(market)
            await asyncio.sleep(self._pause_secs)
