"""Tick sizes from the stream, which outrank the catalogue's cached rows."""

from typing import NamedTuple

CACHE_SECS = 600
"""Twice as long as the catalogue is known to serve an old row."""


class _Streamed(NamedTuple):
    tick: str
    replaced: str | None
    at: float


class StreamedTicks:
    """The catalogue is believed again once its caches have expired and it has moved from the old value."""

    def __init__(self) -> None:
        self._ticks: dict[str, _Streamed] = {}

    def __contains__(self, market: str) -> bool:
        return market in self._ticks

    def hear(self, market: str, tick: str, replaced: str | None, now: float) -> None:
        self._ticks[market] = _Streamed(tick, replaced, now)

    def forget(self, market: str) -> None:
        self._ticks.pop(market, None)

    def choose(self, market: str, listed: str, now: float) -> str:
        streamed = self._ticks.get(market)
        if streamed is None:
            return listed
        if now - streamed.at < CACHE_SECS or listed == streamed.replaced:
            return streamed.tick
        del self._ticks[market]
        return listed
