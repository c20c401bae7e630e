"""The text of the market channel's events."""

import json
from datetime import UTC, datetime
from typing import NamedTuple

from polybus.sim.book import PRICE_TEXT, LevelChange, TrueBook, TrueTrade, mirror
from polybus.sim.catalogue import SimMarket

SIDE_TEXT = ("BUY", "SELL")
CUSTOM_KINDS = frozenset({"best_bid_ask", "new_market", "market_resolved"})


class Frame(NamedTuple):
    """One event. With a `token`, only sockets that hold that token get it; else all that hold its market."""

    kind: str
    token: str | None
    text: str
    unnumbered: tuple[str, ...] = ()
    """The token of each `%s` in the text, which is where its `epoch` and `seq` will go."""
    leads_burst: bool = False
    """Whether it is the first `price_change` of several."""


def price_changes(book: TrueBook, burst: list[list[LevelChange]], order: int) -> list[Frame]:
    """One event for each list of changes, all with the burst's last best prices. The bits of `order` swap entries."""
    tokens, endings = book.market.tokens, []
    for outcome in (0, 1):
        bid, ask = book.top(outcome)
        endings.append(
            f'"hash":"{book.hashes[outcome]}", "best_bid":"{PRICE_TEXT[bid]}", "best_ask":"{PRICE_TEXT[ask]}"%s}}'
        )
    frames = []
    for index, changes in enumerate(burst):
        first = order >> index & 1
        entries = [
            f'{{"asset_id":"{tokens[outcome]}", "price":"{PRICE_TEXT[mirror(price, outcome)]}", "size":"{size}", '
            f'"side":"{SIDE_TEXT[side ^ outcome]}", {endings[outcome]}'
            for side, price, size, _ in changes
            for outcome in (first, 1 - first)
        ]
        text = (
            f'{{"market":"{book.market.id}", "price_changes":[{", ".join(entries)}], '
            f'"timestamp":"{book.changed_ms}", "event_type":"price_change"}}'
        )
        named = (tokens[first], tokens[1 - first]) * len(changes)
        frames.append(Frame("price_change", None, text, named, index == 0 and len(burst) > 1))
    return frames


def snapshot(book: TrueBook, outcome: int, *, with_tick: bool = False) -> Frame:
    """A `book` event, stamped with the book's last change."""
    token = book.market.tokens[outcome]
    extra = f'"tick_size":"{PRICE_TEXT[book.tick]}","last_trade_price":"{book.last_trade}",' if with_tick else ""
    text = (
        f'{{"market":"{book.market.id}","asset_id":"{token}","timestamp":"{book.changed_ms}",'
        f'"hash":"{book.hashes[outcome]}",{book.levels_json(outcome)},{extra}"event_type":"book"%s}}'
    )
    return Frame("book", token, text, (token,))


def best_bid_ask(book: TrueBook, outcome: int) -> Frame:
    bid, ask = book.top(outcome)
    prices = {"best_bid": PRICE_TEXT[bid], "best_ask": PRICE_TEXT[ask], "spread": PRICE_TEXT[ask - bid]}
    return _frame("best_bid_ask", book.market.id, book.market.tokens[outcome], book.changed_ms, **prices)


def last_trade_price(trade: TrueTrade, *, with_hash: bool) -> Frame:
    fields = {"price": trade.price, "size": trade.size, "fee_rate_bps": "0", "side": trade.side}
    if with_hash:
        fields["transaction_hash"] = trade.tx
    return _frame("last_trade_price", trade.market, trade.token, trade.ms, **fields)


def tick_size_change(market: SimMarket, token: str, old: int, new: int, ms: int) -> Frame:
    ticks = {"old_tick_size": PRICE_TEXT[old], "new_tick_size": PRICE_TEXT[new]}
    return _frame("tick_size_change", market.id, token, ms, **ticks)


def new_market(market: SimMarket, tick: int, ms: int) -> Frame:
    start_ms, rate = market.event.start_ms, market.tag.fee_rate
    start = "" if start_ms is None else f"{datetime.fromtimestamp(start_ms // 1000, UTC):%Y-%m-%d %H:%M:%S}+00"
    fee = {"exponent": "1", "rate": str(rate), "taker_only": True, "rebate_rate": "0.2"} if rate else None
    return _frame(
        "new_market",
        market.id,
        None,
        ms,
        id=str(market.number),
        condition_id=market.id,
        slug=market.slug,
        question=market.question,
        assets_ids=market.tokens,
        outcomes=market.outcomes,
        event_message=_event_message(market),
        active=market.number % 2 == 0,  # unreliable at the venue too
        fees_enabled=fee is not None,
        fee_schedule=fee,
        game_start_time=start,
        order_price_min_tick_size=PRICE_TEXT[tick],
    )


def market_resolved(market: SimMarket, winner: int, ms: int) -> Frame:
    return _frame(
        "market_resolved",
        market.id,
        None,
        ms,
        id=str(market.number),
        assets_ids=market.tokens,
        winning_asset_id=market.tokens[winner],
        winning_outcome=market.outcomes[winner],
        event_message=_event_message(market) if market.number % 2 else None,
    )


def swapped(text: str) -> str:
    """A `price_change` with its entries in the other order."""
    event = json.loads(text)
    event["price_changes"].reverse()
    return json.dumps(event)


def _event_message(market: SimMarket) -> dict[str, str]:
    event = market.event
    return {"id": str(event.number), "ticker": event.slug, "slug": event.slug, "title": event.title}


def _frame(kind: str, market: str, token: str | None, ms: int, **fields: object) -> Frame:
    asset = {"asset_id": token} if token else {}
    return Frame(
        kind, token, json.dumps({"market": market, **asset, **fields, "timestamp": str(ms), "event_type": kind})
    )
