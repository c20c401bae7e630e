"""Gamma's rows for markets and events."""

import json
import time
from typing import Any

from polybus.sim.book import CENT, MIN_ORDER_SIZE, ONE, PRICE_TEXT, Book
from polybus.sim.listing import Event, Market, token_id

Row = dict[str, Any]

DESCRIPTION = "A simulated market. Its question, prices and trades are made up."
LIFETIME_VOLUME_DAYS = 30


def market_row(market: Market, book: Book | None, seed: int) -> Row:
    """A market without its `events`. As at the venue, what would be zero or empty is often absent."""
    rate = market.tag.fee_rate
    row: Row = {
        "id": str(market.number),
        "question": market.question,
        "conditionId": market.gamma_id,
        "slug": market.slug,
        "description": DESCRIPTION,
        "simulated": True,
        "startDate": _iso(market.listed_ms),
        "endDate": _iso(market.end_ms),
        "outcomes": json.dumps(market.outcomes),
        "active": not market.placeholder,
        "closed": market.closed,
        "archived": False,
        "acceptingOrders": not market.closed or market.number % 2 == 0,
        "enableOrderBook": True,
        "orderPriceMinTickSize": (book.tick if book else CENT) / ONE,
        "orderMinSize": MIN_ORDER_SIZE,
        "liquidity": str(market.liquidity),
        "liquidityNum": market.liquidity,
        "negRisk": market.neg_risk,
        "negRiskOther": False,
        "feesEnabled": rate is not None,
        **_token_fields(market, seed),
        **_price_fields(market, book),
    }
    if market.volume_24h:
        volume = market.volume_24h * LIFETIME_VOLUME_DAYS
        row |= {"volume24hr": market.volume_24h, "volume": str(volume), "volumeNum": volume}
    if rate is not None:
        row |= {
            "takerBaseFee": 1000,
            "feeSchedule": {"exponent": 1, "rate": rate, "takerOnly": True, "rebateRate": 0.2},
        }
    if market.neg_risk:
        row |= {"negRiskMarketID": market.event.neg_risk_id, "groupItemTitle": market.title}
    if market.event.start_ms is not None:
        row["eventStartTime"] = _iso(market.event.start_ms)
    return row


def event_row(event: Event) -> Row:
    """An event without its `markets`."""
    row: Row = {
        "id": str(event.number),
        "ticker": event.slug,
        "slug": event.slug,
        "title": event.title,
        "description": DESCRIPTION,
        "simulated": True,
        "endDate": _iso(event.end_ms),
        "active": True,
        "closed": event.closed,
        "archived": False,
        "liquidity": event.liquidity,
        "negRisk": event.neg_risk_id is not None,
        "enableNegRisk": event.neg_risk_id is not None,
        "negRiskAugmented": event.augmented,
        "tags": [{"id": str(event.tag.id), "label": event.tag.label, "slug": event.tag.label.lower()}],
    }
    if event.volume_24h:
        row |= {"volume24hr": event.volume_24h, "volume": event.volume_24h * LIFETIME_VOLUME_DAYS}
    if event.neg_risk_id:
        row["negRiskMarketID"] = event.neg_risk_id
    if event.series and event.start_ms is not None:
        slug = event.series.replace("updown", "up-or-down")
        row |= {"seriesSlug": slug, "series": [{"ticker": slug, "slug": slug}], "startTime": _iso(event.start_ms)}
    return row


def odd_rows(row: Row, seed: int) -> list[Row]:
    """Rows that are no tradable market, made from one that is."""
    oddities: list[Row] = [
        *({"clobTokenIds": json.dumps([token_id(seed, 0, index) for index in range(size)])} for size in (0, 3, 5)),
        {"clobTokenIds": "[not json"},
        {"clobTokenIds": None, "outcomes": 7, "endDate": "soon", "volume24hr": "plenty"},
    ]
    return [
        row | {"id": str(index), "conditionId": f"0x{index:064x}", "slug": f"odd-row-{index}", "version": "v1"} | oddity
        for index, oddity in enumerate(oddities, 1)
    ]


def _token_fields(market: Market, seed: int) -> Row:
    """The real tokens in the field that the version names. Some rows have bookless ones in the other."""
    if market.version == "v1" and market.number % 3:
        return {"clobTokenIds": json.dumps(market.tokens)} | ({"version": "v1"} if market.number % 3 == 1 else {})
    bookless = [token_id(seed, market.number, index) for index in (2, 3)]
    clob, positions = (market.tokens, bookless) if market.version == "v1" else (bookless, market.tokens)
    return {"version": market.version, "clobTokenIds": json.dumps(clob), "positionIds": positions}


def _price_fields(market: Market, book: Book | None) -> Row:
    if market.closed and market.winner is not None:
        prices = ["0", "1"] if market.winner else ["1", "0"]
        status = "resolutionStatus" if market.version == "v2" else "umaResolutionStatus"
        return {"outcomePrices": json.dumps(prices), status: "resolved", "spread": 1}
    if book is None:
        return {"spread": 1}
    bid, ask = book.top()
    middle = (bid + ask) // 2
    prices = [PRICE_TEXT[middle], PRICE_TEXT[ONE - middle]]
    return {
        "outcomePrices": json.dumps(prices),
        "bestBid": bid / ONE,
        "bestAsk": ask / ONE,
        "spread": (ask - bid) / ONE,
    }


def _iso(ms: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(ms // 1000))
