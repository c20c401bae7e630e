"""Polymarket behind the exchange protocols.

Parts are imported when asked for: every command loads this module for its default settings.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from polybus.exchange.protocol import Limits
from polybus.polymarket.urls import REAL_URLS

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from contextlib import AbstractAsyncContextManager

    from aiohttp import ClientSession

    from polybus.exchange.archive import ArchiveFormats
    from polybus.exchange.catalogue import Catalogue, Scorer
    from polybus.exchange.prices import PriceSource
    from polybus.exchange.stream import Codec
    from polybus.exchange.trading import Finding, TradingSession
    from polybus.runtime.config import Settings


class Polymarket:
    limits = Limits(
        tokens_per_socket=500,  # larger sets have failed silently
        tokens_per_audit=500,  # the most that POST /books takes
        max_frame_bytes=32 * 2**20,  # 500 deep opening books come as one frame
        ping_secs=10,
        pong_timeout_secs=30,  # PONG queues behind data, so it is often many seconds late
    )
    defaults: Mapping[str, Any] = {"exchange_config": {"connections": REAL_URLS}}

    def codec(self) -> Codec:
        from polybus.polymarket.codec import PolymarketCodec

        return PolymarketCodec()

    def catalogue(self, settings: Settings, http: ClientSession) -> Catalogue:
        from polybus.polymarket.gamma import Gamma

        return Gamma(settings, http)

    def scorer(self, settings: Settings) -> Scorer:
        from polybus.polymarket.scorer import PolymarketScorer

        return PolymarketScorer(settings)

    async def books(self, settings: Settings, http: ClientSession, tokens: Sequence[str]) -> dict[str, bytes]:
        from polybus.polymarket.rest import fetch_books

        return await fetch_books(http, settings.exchange_config.connections.api_url, tokens)

    def price_source(self, settings: Settings, *, simulated: bool) -> PriceSource:
        from polybus.polymarket.polybolt import PolyBolt

        return PolyBolt(settings, simulated=simulated)

    def archive_formats(self) -> ArchiveFormats:
        from polybus.polymarket.archives.formats import PolymarketFormats

        return PolymarketFormats()

    def trading_session(self, settings: Settings) -> AbstractAsyncContextManager[TradingSession]:
        from polybus.polymarket.trading.session import open_session

        return open_session(settings)

    async def check_trading(self, settings: Settings) -> list[Finding]:
        from polybus.polymarket.trading.session import check

        return await check(settings)
