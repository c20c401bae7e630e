"""Requests that many markets need at once, made a few at a time and repeated with back-off."""

import asyncio
import time
from collections.abc import Awaitable, Callable

AT_ONCE = 16
FIRST_WAIT_SECS = 0.1
LONGEST_WAIT_SECS = 1.6


class Errands:
    """One kind of request. `attempt` makes it for a market, and returns whether that was enough."""

    def __init__(self, attempt: Callable[[str], Awaitable[bool]]) -> None:
        self._attempt = attempt
        self._queue: asyncio.Queue[str] = asyncio.Queue()  # a market is in it at most once
        self._busy: set[str] = set()
        self._failed: dict[str, tuple[float, float]] = {}  # the last wait, and when it ends

    @property
    def on_first_try(self) -> bool:
        return not self._busy <= self._failed.keys()

    def want(self, market: str, now: float) -> None:
        """Call it for as long as the need lasts."""
        if market not in self._busy and now >= self._failed.get(market, (0, now))[1]:
            self._busy.add(market)
            self._queue.put_nowait(market)

    def reset(self, market: str) -> None:
        self._failed.pop(market, None)

    async def run(self) -> None:
        await asyncio.gather(*(self._work() for _ in range(AT_ONCE)))

    async def _work(self) -> None:
        while True:
            market = await self._queue.get()
            if await self._attempt(market):
                self.reset(market)
            else:
                wait = min(max(2 * self._failed.get(market, (0, 0))[0], FIRST_WAIT_SECS), LONGEST_WAIT_SECS)
                self._failed[market] = wait, time.monotonic() + wait
            self._busy.discard(market)
