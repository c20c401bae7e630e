"""Keeps users' code from harming the feed: its errors and delays are counted, logged, and in the end disable it."""

import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from polybus.runtime.config.trading import HandlerSettings
from polybus.runtime.log import Log
from polybus.runtime.ports import Clock

WINDOW_SECS = 60
# Ten calls that each just escape interruption would outlast the worker's lease, so a long one counts several times.
SECS_PER_FAULT = 0.1
MAX_FAULTS_PER_CALL = 5
SAMPLE_SECS = 0.01
STUCK_SECS = 0.5
"""A call that goes on for this long after its interruption will not return."""

T = TypeVar("T")
log = Log(__name__)


class Interrupted(BaseException):
    """Raised inside a call that does not return. It is no `Exception`, so that the call does not swallow it."""


class _Watchdog:
    """A thread that signals the main one when a call passes its deadline. That also ends a sleep or a socket read."""

    POLL_SECS = 0.05

    def __init__(self) -> None:
        self.deadline: float | None = None
        self.calling = ""
        self.on_stuck: Callable[[str], None] = lambda name: None
        """Called in the watchdog's thread, with the name of the class."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGUSR2, self._interrupt)
            threading.Thread(target=self._watch, args=[threading.get_ident()], name="watchdog", daemon=True).start()

    def _overdue(self) -> bool:
        deadline = self.deadline
        return deadline is not None and time.monotonic() > deadline

    def _watch(self, main: int) -> None:
        polls, deadline = 0, None
        while True:
            time.sleep(self.POLL_SECS)
            # Counted in polls, so that a pause of the whole process is not held against the call.
            polls, deadline = polls + 1 if deadline == self.deadline else 0, self.deadline
            if not self._overdue():
                polls = 0
            elif polls * self.POLL_SECS >= STUCK_SECS:
                self.on_stuck(self.calling)
            else:
                signal.pthread_kill(main, signal.SIGUSR2)

    def _interrupt(self, *_: object) -> None:
        if self._overdue():
            raise Interrupted


watchdog = cache(_Watchdog)


def starved_secs() -> float:
    """How long this thread has waited for a CPU in all. Only Linux tells."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    except OSError:
        return 0.0


class Guard:
    """Stands between the worker and one class of the user's."""

    def __init__(self, name: str, settings: HandlerSettings, clock: Clock) -> None:
        self.name = name
        self.disabled = False
        self.calls, self.secs = 0, 0.0
        self.faults = Counter({"error": 0, "slow": 0})
        self._settings, self._now, self._watchdog = settings, clock.now, watchdog()
        self._recent: deque[float] = deque(maxlen=settings.max_faults)
        self._second_ends = self._second_used = 0.0
        self._starved, self._sampled_at = 0.0, float("-inf")

    def call(self, method: Callable[..., T], *args: Any) -> T | None:
        """None if the call failed or the class is disabled."""
        if self.disabled:
            return None
        result, started = None, self._now()
        if started - self._sampled_at > SAMPLE_SECS:
            self._starved = starved_secs()
            self._sampled_at = started = self._now()
        try:
            try:
                self._watchdog.calling = self.name
                self._watchdog.deadline = time.monotonic() + self._settings.interrupt_ms / 1000
                result = method(*args)
            finally:
                self._watchdog.deadline = None
        except Interrupted:
            self._watchdog.deadline = None  # the signal may have come just before that line
            log.exception("interrupted user code that did not return", name=self.name)
            self._fault("error", started)
        except BaseException:  # even `sys.exit()` must not end the worker
            if self.faults["error"].bit_count() <= 1:  # ever more rarely
                log.exception("user code raised", name=self.name, times=self.faults["error"] + 1)
            self._fault("error", started)
        self._account(started, self._now())
        return result

    def _account(self, started: float, ended: float) -> None:
        secs = ended - started
        if secs > SAMPLE_SECS:  # on a busy host, most of that may be no fault of the code's
            secs = max(0.0, secs - (starved_secs() - self._starved))
        self.calls += 1
        self.secs += secs
        if secs * 1000 > self._settings.slow_ms:
            log.sparingly("user code was slow", name=self.name, ms=round(secs * 1000, 1))
            self._fault("slow", ended, min(1 + int(secs / SECS_PER_FAULT), MAX_FAULTS_PER_CALL))
            return
        if started >= self._second_ends:
            self._second_ends, self._second_used = started + 1, 0.0
        self._second_used += secs
        if self._second_used > self._settings.max_time_share:
            self._second_used = 0.0
            log.sparingly("user code takes too much of the worker's time", name=self.name)
            self._fault("slow", ended)

    def _fault(self, kind: str, now: float, weight: int = 1) -> None:
        self.faults[kind] += 1
        self._recent.extend([now] * weight)
        if len(self._recent) == self._recent.maxlen and now - self._recent[0] < WINDOW_SECS and not self.disabled:
            self.disabled = True
            log.error("disabled user code until the worker restarts", name=self.name, **self.faults)
