"""How many shares are ahead of a resting paper order, and how much of a trade reaches it."""

from collections import deque
from decimal import Decimal
from typing import Final

from polybus.book.money import ZERO, total

REPORT_US: Final = 250_000
"""A trade is reported after the book change that it caused: in a real capture, 99% within 124 ms."""
CANCEL_US: Final = 1_000_000
"""A level that shrinks shortens the queue only after this long, when no trade can still be reported for it."""


class QueuePosition:
    """The feed shows levels and not orders, so whatever it leaves open is assumed to go against the order.

    It joins behind all that its level shows. Cancels are taken to be behind it for as long as the level allows that.
    """

    def __init__(self, level: Decimal, better: Decimal, event_ms: int, now_us: int) -> None:
        """`level` is the size at the order's price, `better` that at better prices, `event_ms` the book's time."""
        self.ahead = level
        self._joined_us, self._joined_ms = now_us, event_ms
        self._better = better
        self._levels = deque([(now_us, level)])
        self._removed: deque[tuple[int, Decimal]] = deque()

    def observe(self, level: Decimal, better: Decimal, now_us: int) -> None:
        self._expire(now_us)
        if level != self._levels[-1][1]:
            self._levels.append((now_us, level))
        if better < self._better:
            self._removed.append((now_us, self._better - better))
        self._better = better

    def reach(self, size: Decimal, event_ms: int, now_us: int) -> Decimal:
        """The part of a taker's `size`, at the order's price or worse, that gets as far as the order.

        The venue reports a taker once, with its whole size, so what it may have taken at better prices comes off.
        """
        self._expire(now_us)
        if now_us < self._joined_us + REPORT_US or event_ms <= self._joined_ms:
            return ZERO
        size = max(ZERO, size - self._better - total(size for _, size in self._removed))
        taken_ahead = min(size, self.ahead)
        self.ahead -= taken_ahead
        return size - taken_ahead

    def _expire(self, now_us: int) -> None:
        levels, removed = self._levels, self._removed
        while len(levels) > 1 and levels[1][0] <= now_us - CANCEL_US:
            levels.popleft()
            self.ahead = min(self.ahead, levels[0][1])
        while removed and removed[0][0] < now_us - REPORT_US:
            removed.popleft()
