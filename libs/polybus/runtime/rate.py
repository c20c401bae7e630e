"""A token bucket."""


class TokenBucket:
    """Allows `rate` a second, and up to `burst` at once."""

    def __init__(self, rate: float, burst: float) -> None:
        self._rate, self._burst = rate, burst
        self._tokens = burst
        self._filled_at = float("-inf")

    def take(self, now: float, amount: float = 1) -> bool:
        self._tokens = min(self._burst, self._tokens + (now - self._filled_at) * self._rate)
        self._filled_at = now
        if self._tokens < amount:
            return False
        self._tokens -= amount
        return True
