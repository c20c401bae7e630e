"""An event loop whose time passes only when nothing can run, and then by the recording."""

import asyncio
import selectors
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

NEVER_US = 2**62


class _Selector(selectors.SelectSelector):
    def __init__(self, wait: Callable[[], object]) -> None:
        super().__init__()
        self._wait = wait

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout != 0:
            self._wait()
        return []


class RecordedTimeLoop(asyncio.SelectorEventLoop):
    """`asyncio.sleep` and time-outs run on `at_us`. Work for threads is done at once, and there is no network."""

    _ready: deque[asyncio.Handle]
    _scheduled: list[asyncio.TimerHandle]

    def __init__(self, at_us: int, step: Callable[[int], bool]) -> None:
        """`step` plays what happens next, unless that is after the time given. It moves `at_us` either way."""
        super().__init__(_Selector(lambda: self.play_until(bool)))
        self.at_us = self._origin_us = at_us
        self._step, self._clock_resolution = step, 0.5e-6

    def time(self) -> float:
        return (self.at_us - self._origin_us) / 1e6

    def play_until(self, done: Callable[[], object]) -> bool:
        """Returns whether `done` came true with nothing else waiting to run."""
        ready, timers, step, origin_us = self._ready, self._scheduled, self._step, self._origin_us
        while not ready:
            if done():
                return True
            if not step(origin_us + round(timers[0].when() * 1e6) if timers else NEVER_US):
                break
        return False

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        return super().call_at(round(min(when, 1e12) * 1e6) / 1e6, callback, *args, context=context)

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    async def getaddrinfo(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise OSError("a backtest has no network")

    sock_connect = getaddrinfo
