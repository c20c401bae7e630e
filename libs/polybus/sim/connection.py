"""One socket of the market channel, as the venue sees it."""

import itertools
import math
from collections import deque
from collections.abc import Callable

from polybus.sim.faults import Faults
from polybus.sim.timeline import Timeline

ABNORMAL = 1006
SLOW_CONSUMER = (1013, "slow consumer: send buffer full")
MAX_BACKLOG = 100_000


class Connection:
    """Text goes in through `receive` and comes out of `due`, at the venue's current time.

    `close_code` is None while the socket is open. Code 1006 means that no close frame is sent.
    """

    def __init__(
        self,
        number: int,
        timeline: Timeline,
        faults: Faults,
        on_text: Callable[["Connection", str], None],
        on_close: Callable[["Connection"], None],
    ) -> None:
        self.id = number
        self.opened_ms = self.active_ms = timeline.ms
        self.tokens: set[str] = set()
        self.resolved: set[str] = set()
        """The held tokens that have resolved."""
        self.silenced: set[str] = set()
        """Markets that send nothing here until they are subscribed again."""
        self.subscribed = False
        self.custom = False
        self.overfull = False
        self.pings = 0
        self.sent = 0
        self.close_code: int | None = None
        self.close_reason = ""
        self._timeline = timeline
        self._faults = faults
        self._on_text = on_text
        self._on_close = on_close
        self._queue: deque[tuple[float, str]] = deque()
        self._pending_close: tuple[int, str] | None = None

    @property
    def next_due_ms(self) -> float:
        """When `due` next has something to do, or infinity."""
        if self._queue:
            return self._queue[0][0]
        return self._timeline.now if self._pending_close else math.inf

    @property
    def backlog(self) -> int:
        return len(self._queue)

    @property
    def holds_only_resolved(self) -> bool:
        return bool(self.tokens) and self.resolved == self.tokens

    def receive(self, text: str) -> None:
        """Take a text frame from the client."""
        if self.close_code is None and not self._pending_close and not self._faults.trigger("blackhole", self.id):
            self.active_ms = self._timeline.ms
            self._on_text(self, text)

    def due(self) -> list[str]:
        """Take the frames that have reached the client by now. Look at `close_code` afterwards."""
        queue, now = self._queue, self._timeline.now
        texts = []
        while queue and queue[0][0] <= now:
            texts.append(queue.popleft()[1])
        if texts:
            self.sent += len(texts)
            self.active_ms = int(now)
        if self._pending_close and not queue:
            self.close(*self._pending_close)
        return _batched(texts) if len(texts) > 1 and self._faults.trigger("batch", self.id) else texts

    def close(self, code: int = 1000, reason: str = "") -> None:
        """End the socket now, from either side. What was queued is lost."""
        if self.close_code is None:
            self.close_code, self.close_reason = code, reason
            self._pending_close = None
            self._queue.clear()
            self._on_close(self)

    def close_after_queue(self, code: int, reason: str) -> None:
        self._pending_close = code, reason

    def send(self, text: str, *, first: bool = False) -> None:
        """Queue a frame behind the others, or `first`, ahead of them all."""
        if self.close_code is not None or self._pending_close:
            return
        due = self._timeline.now
        if self._faults.active:
            if self._faults.trigger("blackhole", self.id):
                return
            due += self._lag_ms()
        if len(self._queue) >= MAX_BACKLOG:
            self.close(*SLOW_CONSUMER)
        elif first:
            self._queue.appendleft((self._timeline.now, text))
        else:
            self._queue.append((due, text))

    def _lag_ms(self) -> float:
        now = self._timeline.now
        lags = [lag for lag in self._faults.covering("lag", self.id) if self._faults.trigger_one(lag)]
        return sum(lag.fault.ms + lag.fault.growth * (now - lag.since) / 1000 for lag in lags)


def _batched(texts: list[str]) -> list[str]:
    """Join each run of events into one array."""
    frames: list[str] = []
    for is_event, run in itertools.groupby(texts, lambda text: text.startswith("{") and text.endswith("}")):
        group = list(run)
        frames += [f"[{','.join(group)}]"] if is_event else group
    return frames
