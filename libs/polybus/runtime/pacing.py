"""How often something may be done, and how long to wait before trying it again."""

from typing import Final, NamedTuple

NEVER: Final = 2**62
"""A time in microseconds that does not come."""


class Backoff(NamedTuple):
    """Waits that grow by `factor`, from `first` seconds up to `most`."""

    first: float
    most: float
    factor: float = 2

    def wait(self, failures: int) -> float:
        """The wait after so many failures in a row."""
        return min(self.first * self.factor ** min(failures - 1, 64), self.most) if failures else 0.0


class TokenBucket:
    """Allows `rate` a second, and up to `burst` at once."""

    def __init__(self, rate: float, burst: float) -> None:
        self._rate, self._burst = rate, burst
        self._tokens = burst
        self._filled_at = float("-inf")

    def allows(self, now: float, amount: float = 1) -> bool:
        self._tokens = min(self._burst, self._tokens + (now - self._filled_at) * self._rate)
        self._filled_at = now
        return self._tokens >= amount

    def take(self, now: float, amount: float = 1) -> bool:
        if not self.allows(now, amount):
            return False
        self._tokens -= amount
        return True
