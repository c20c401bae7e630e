"""Counts for how long the bot's books were in each status. There is no I/O here, and no clock."""

from collections import Counter
from collections.abc import Container

from polybus.wire.books import CLOSED, LIVE


class BookAvailability:
    def __init__(self, now_us: int) -> None:
        self.statuses: dict[str, str] = {}
        """As the bot last heard them, by market."""
        self._markets_in: Counter[str] = Counter()
        self._times_us: Counter[str] = Counter()
        self._counted_us = now_us

    @property
    def market_ms(self) -> int:
        return (self._times_us.total() - self._times_us[CLOSED]) // 1000

    @property
    def gap_ms(self) -> int:
        return (self._times_us.total() - self._times_us[CLOSED] - self._times_us[LIVE]) // 1000

    def note(self, market: str, status: str, now_us: int) -> None:
        self._count(now_us)
        if before := self.statuses.get(market):
            self._markets_in[before] -= 1
        self.statuses[market] = status
        self._markets_in[status] += 1

    def keep_only(self, markets: Container[str], now_us: int) -> None:
        self._count(now_us)
        self.statuses = {market: status for market, status in self.statuses.items() if market in markets}
        self._markets_in = Counter(self.statuses.values())

    def _count(self, now_us: int) -> None:
        if now_us > self._counted_us:
            for status, markets in self._markets_in.items():
                self._times_us[status] += markets * (now_us - self._counted_us)
            self._counted_us = now_us
