"""When the next line is due, and whom a replay waits for. There is no I/O here."""

from dataclasses import dataclass

from polybus.wire.replay import Ack

MAX_IDLE_US = 5_000_000
"""A running recorder writes more often than this, so a longer pause is an outage. It is cut short."""


@dataclass(frozen=True)
class Pacing:
    speed: float | None = 1
    """Null is as fast as possible."""
    lossless: bool = False
    consumers: int = 0
    """The replay starts when this many are ready."""


class Metronome:
    """Lines are due by the schedule, not by each other, so that small delays do not add up."""

    def __init__(self, speed: float | None, at_us: int, now: float) -> None:
        self._speed, self._at_us, self._due = speed, at_us, now

    def due(self, at_us: int) -> float:
        if self._speed is None:
            return float("-inf")
        self._due += min(at_us - self._at_us, MAX_IDLE_US) / 1e6 / self._speed
        self._at_us = at_us
        return self._due

    def resume(self, now: float) -> None:
        """Time spent waiting for a consumer is not made up for."""
        self._due = max(self._due, now)


class Audience:
    """The first consumers to answer are the ones that count."""

    def __init__(self, run: str, size: int) -> None:
        self._run, self._size = run, size
        self._steps: dict[str, int] = {}

    def hear(self, ack: Ack) -> None:
        if ack.replay == self._run and (ack.consumer in self._steps or len(self._steps) < self._size):
            self._steps[ack.consumer] = max(ack.step, self._steps.get(ack.consumer, 0))

    def missing(self, step: int) -> int:
        return self._size - sum(reached >= step for reached in self._steps.values())
