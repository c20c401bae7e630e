"""Decides when a shard may dial again."""

from random import Random

from polybus.runtime.config.feed import PoolSettings

STABLE_SECS = 10.0
"""A socket that lives this long was a success."""
DESPERATE_SECS = 1.9
"""A shard with no working leg dials at least this often, whatever has failed."""


class Breaker:
    """Back-off after quick failures, then an open circuit, then one probing dial."""

    def __init__(self, settings: PoolSettings, rng: Random) -> None:
        self.failures = 0
        self.failed_at = float("-inf")
        self._settings, self._rng = settings, rng
        self._next_at = self._desperate_at = float("-inf")

    def state(self, now: float) -> str:
        if self.failures < self._settings.breaker_failures:
            return "closed"
        return "open" if now < self._next_at else "half_open"

    def allows(self, now: float, *, unproven: int, desperate: bool) -> bool:
        """`unproven` counts the sockets dialled since the last failure that are not yet known to be stable."""
        if desperate and now >= self._desperate_at:
            return True
        return now >= self._next_at and not (unproven and self.state(now) == "half_open")

    def dialled(self, now: float) -> None:
        self._desperate_at = now + DESPERATE_SECS * self._jitter()

    def failed(self, now: float) -> None:
        settings = self._settings
        self.failures, self.failed_at = self.failures + 1, now
        if self.failures >= settings.breaker_failures:
            self._next_at = now + settings.breaker_open_secs
        else:
            wait = min(settings.backoff_initial_secs * 2 ** min(self.failures - 1, 30), settings.backoff_max_secs)
            self._next_at = now + wait * self._jitter()

    def succeeded(self) -> None:
        self.failures, self._next_at = 0, float("-inf")

    def _jitter(self) -> float:
        return self._rng.uniform(0.5, 1)
