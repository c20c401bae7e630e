"""The venue's time: tasks in order, run when the caller says that their moment has come."""

import heapq
import itertools
import math
from collections.abc import Callable


class Timeline:
    """Scheduled tasks. Times are fractional milliseconds, so a task can fall between two others of one timestamp."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.clock_behind_ms = 0
        self._tasks: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    @property
    def ms(self) -> int:
        return int(self.now)

    @property
    def timestamp(self) -> int:
        """The time that the venue puts on an event now. Unlike `ms`, it can be set back."""
        return int(self.now) - self.clock_behind_ms

    @property
    def next_due(self) -> float:
        return self._tasks[0][0] if self._tasks else math.inf

    def at(self, when: float, task: Callable[[], object]) -> None:
        heapq.heappush(self._tasks, (max(when, self.now), next(self._order), task))

    def after(self, delay_ms: float, task: Callable[[], object]) -> None:
        self.at(self.now + delay_ms, task)

    def every(self, period_ms: float, task: Callable[[], object]) -> None:
        def repeat() -> None:
            self.after(period_ms, repeat)
            task()

        self.after(period_ms, repeat)

    def advance(self, now: float) -> None:
        """Run all that is due by `now`, each at its own time. Time never goes back."""
        tasks = self._tasks
        while tasks and tasks[0][0] <= now:
            self.now, _, task = heapq.heappop(tasks)
            task()
        self.now = max(self.now, now)
