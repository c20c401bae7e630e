"""An event loop whose time passes only when nothing can run, and then by the recording."""

import asyncio
import selectors
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from polybus.client.bot import BotError
from polybus.client.timeline import Paced

NEVER_US = 2**62
MAX_TURNS = 50_000
"""Of the loop at one instant. Joining a market takes about ten."""
NO_TIME_PASSES = (
    "the bot has run {turns:,} times without waiting, so the recording's time stands still. A request takes no time in"
    " a backtest: between two, read the feed's events or `await client.sleep(1)`"
)


class _Selector(selectors.SelectSelector):
    def __init__(self, on_turn: Callable[[bool], None]) -> None:
        super().__init__()
        self._on_turn = on_turn

    def select(self, timeout: float | None = None) -> list[Any]:
        self._on_turn(timeout != 0)
        return []


class RecordedTimeLoop(asyncio.SelectorEventLoop):
    """`asyncio.sleep` and time-outs run on `at_us`. Work for threads is done at once, and there is no network."""

    _ready: deque[asyncio.Handle]
    _scheduled: list[asyncio.TimerHandle]

    def __init__(self, at_us: int) -> None:
        super().__init__(_Selector(self._turn))
        self.at_us = self.origin_us = at_us
        self.horizon_us = 0
        """Rows before this time can be played with no timer in between. Set it to 0 to have it worked out again."""
        self.resume: Callable[[], bool]
        """Plays rows up to the horizon, and returns False once it is there."""
        self.step: Callable[[int], bool]
        """Does what comes next, unless that is after the time given. It moves `at_us` or the horizon either way."""
        self.max_turns = MAX_TURNS
        self._turns = self._turned_us = 0
        self._clock_resolution = 0.5e-6

    def time(self) -> float:
        return (self.at_us - self.origin_us) / 1e6

    def pull(self, stream: Paced | None) -> bool:
        """Play until something has to run. Returns whether that is only the stream's reader."""
        while not self._ready:
            if stream is not None and stream.has_items():
                return True
            if not (self.resume() or self.step(self._next_timer_us())):
                break
        return False

    def play_to(self, at_us: int) -> bool:
        """Returns whether that time came before any timer, with nothing else waiting to run."""
        self.horizon_us = min(self.horizon_us, at_us)
        while not self._ready and at_us < self._next_timer_us():
            if not (self.resume() or self.step(at_us)):
                return True
        return False

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        after_us = round(min(when, 1e12) * 1e6)
        self.horizon_us = min(self.horizon_us, self.origin_us + after_us)
        return super().call_at(after_us / 1e6, callback, *args, context=context)

    def _next_timer_us(self) -> int:
        return self.origin_us + round(self._scheduled[0].when() * 1e6) if self._scheduled else NEVER_US

    def _turn(self, is_idle: bool) -> None:
        if is_idle:
            self.pull(None)
        self._turns = self._turns + 1 if self.at_us == self._turned_us else 0
        self._turned_us = self.at_us
        if self._turns > self.max_turns:
            self._turns = 0
            raise BotError(NO_TIME_PASSES.format(turns=self.max_turns))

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
