"""Reference prices as a window's page shows them. There is no I/O here."""

from collections import deque

from msgspec import Struct

from polybus.wire.books import STALE
from polybus.wire.market import Market
from polybus.wire.prices import SILENT_SECS, SPOT, TWAP, PriceUpdate, is_amount

MAX_POINTS = 960
"""A quarter of an hour's window, and the minute before it."""
MAX_PRICES = 128
LEAD_MS = 60_000


class PriceView(Struct):
    provider: str
    status: str
    reason: str | None
    value: str | None
    points: list[tuple[int, str]]


class UnderlyingView(Struct):
    market: str
    spot: PriceView | None
    twap: PriceView | None


class ReferencePrices:
    def __init__(self) -> None:
        self._latest: dict[tuple[str, str, int], tuple[PriceUpdate, float]] = {}
        self._points: dict[tuple[str, str, int], deque[tuple[int, str]]] = {}

    def receive(self, price: PriceUpdate, now: float) -> None:
        last, _ = self._latest.get(price.key, (None, 0))
        if (last is None and len(self._latest) >= MAX_PRICES) or not is_amount(price.value or "0"):
            return
        self._latest[price.key] = price, now
        if last is None or last.source != price.source or (price.provider and last.provider != price.provider):
            self._points[price.key] = deque(maxlen=MAX_POINTS)
        points = self._points[price.key]
        if price.value and (not points or price.event_ms // 1000 > points[-1][0] // 1000):
            points.append((price.event_ms, price.value))

    def view(self, record: Market, now: float, now_ms: int, *, connected: bool) -> UnderlyingView:
        from_ms, to_ms = min(record.start_ms or 0, now_ms) - LEAD_MS, record.end_ms or now_ms

        def of(kind: str, window_secs: int | None) -> PriceView | None:
            if (key := (record.underlying or "", kind, window_secs or 0)) not in self._latest:
                return None
            price, heard_at = self._latest[key]
            if price.value and not record.takes_prices_from(price.provider):
                return PriceView(price.provider, STALE, f"this window does not resolve by {price.provider}", None, [])
            is_heard = connected and now - heard_at <= SILENT_SECS
            status, reason = (price.status, price.reason) if is_heard else (STALE, "the prices service is silent")
            points = [point for point in self._points[key] if from_ms <= point[0] <= to_ms]
            return PriceView(price.provider, status, reason, price.value, points)

        return UnderlyingView(record.market, of(SPOT, 0), of(TWAP, record.twap_secs))
