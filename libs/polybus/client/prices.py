"""Keeps the latest of each reference price, and says when one is stale or has skipped a tick."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal

from polybus.client.streams import Streams
from polybus.client.timeline import ClientTimeline
from polybus.client.views import Price
from polybus.wire import prices as wire
from polybus.wire.books import STALE
from polybus.wire.prices import SILENT_SECS, PriceGap

Key = tuple[str, str, int]
"""The symbol, the kind, and the seconds of a TWAP's window."""


class PriceTracker:
    """`streams` get the prices whose symbol is `wanted`, without their heartbeats."""

    def __init__(self, bus: ClientTimeline, heartbeat_secs: float, wanted: Callable[[str], bool]) -> None:
        self.streams = Streams[Price | PriceGap]()
        self._bus, self._wanted = bus, wanted
        self._silent_secs = max(SILENT_SECS, heartbeat_secs)
        self._prices: dict[Key, Price] = {}
        self._heard_at: dict[Key, float] = {}

    def latest(self, key: Key) -> Price | None:
        """Judged as it is read, so it is right even in a program that has blocked its event loop."""
        price = self._prices.get(key)
        if price and price.live and not self._bus.current:
            return replace(price, status=STALE, reason="disconnected")
        if price and price.live and self._bus.now() - self._heard_at[key] > self._silent_secs:
            return replace(price, status=STALE, reason="nothing has been heard of it")
        return price

    def receive(self, message: wire.PriceMessage) -> None:
        if isinstance(message, PriceGap):
            self._put(message)
        elif wire.is_amount(message.value or "0"):
            self._take(message)

    def on_loss(self, reason: str) -> None:
        for key, price in self._prices.items():
            if price.live:
                self._keep(key, replace(price, status=STALE, reason=reason))

    async def run(self) -> None:
        while self._silent_secs < float("inf"):
            await asyncio.sleep(self._bus.tick_secs)
            for key in self._prices:
                if price := self.latest(key):
                    self._keep(key, price)

    def _take(self, message: wire.PriceUpdate) -> None:
        last = self._prices.get(message.key)
        if last and last.seq:
            next_seq = last.seq + 1 if message.epoch == last.epoch else 1
            if message.seq > next_seq:
                self._put(message.gap_since(last.event_ms, "this client missed a message"))
        self._heard_at[message.key] = self._bus.now()
        symbol, kind, window_secs = message.key
        price = Price(
            source=message.source,
            symbol=symbol,
            kind=kind,
            window_secs=window_secs,
            provider=message.provider,
            value=None if message.value is None else Decimal(message.value),
            status=message.status,
            reason=message.reason,
            epoch=message.epoch,
            seq=message.seq,
            event_ms=message.event_ms,
        )
        self._keep(message.key, price)

    def _keep(self, key: Key, price: Price) -> None:
        if self._prices.get(key) != price:
            self._prices[key] = price
            self._put(price)

    def _put(self, item: Price | PriceGap) -> None:
        if self._wanted(item.symbol):
            self.streams.put(item)
