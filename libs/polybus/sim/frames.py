"""The text of the market channel's events."""

import json
from datetime import UTC, datetime
from typing import NamedTuple

from polybus.sim.book import PRICE_TEXT, Book, Change, mirror
from polybus.sim.listing import Market
from polybus.sim.truth import Trade

SIDE_TEXT = ("BUY", "SELL")
CUSTOM_KINDS = frozenset({"best_bid_ask", "new_market", "market_resolved"})


class Frame(NamedTuple):
    """One event. With a `token`, only sockets that hold that token get it; else all that hold its market."""

    kind: str
    token: str | None
    text: str


def price_changes(book: Book, changes: list[Change], salt: str, order: int) -> list[Frame]:
    """A burst. All of it carries the hash and best prices of its end; the bits of `order` swap the entries."""
    endings = []
    for outcome in (0, 1):
        bid, ask = book.top(outcome)
        digest = book.hash(outcome, book.levels_json(outcome), salt)
        endings.append(f'"hash":"{digest}", "best_bid":"{PRICE_TEXT[bid]}", "best_ask":"{PRICE_TEXT[ask]}"}}')
    frames = []
    for index, change in enumerate(changes):
        entries = [
            f'{{"asset_id":"{token}", "price":"{PRICE_TEXT[mirror(change.price, outcome)]}", "size":"{change.size}", '
            f'"side":"{SIDE_TEXT[change.side ^ outcome]}", {endings[outcome]}'
            for outcome, token in enumerate(book.market.tokens)
        ]
        first = order >> index & 1
        text = (
            f'{{"market":"{book.market.id}", "price_changes":[{entries[first]}, {entries[1 - first]}], '
            f'"timestamp":"{book.changed_ms}", "event_type":"price_change"}}'
        )
        frames.append(Frame("price_change", None, text))
    return frames


def old_price_change(book: Book, outcome: int, changes: list[Change], salt: str) -> Frame:
    """A burst in the shape of 2025: one event for each token, and no best prices."""
    entries = [
        {"price": PRICE_TEXT[mirror(price, outcome)], "side": SIDE_TEXT[side ^ outcome], "size": size}
        for side, price, size, _ in changes
    ]
    digest = book.hash(outcome, book.levels_json(outcome), salt)
    token = book.market.tokens[outcome]
    return _frame("price_change", book.market.id, token, book.changed_ms, changes=entries, hash=digest)


def snapshot(book: Book, outcome: int, salt: str, *, opening: bool = False) -> Frame:
    """A `book` event, stamped with the book's last change."""
    token, levels = book.market.tokens[outcome], book.levels_json(outcome)
    extra = f'"tick_size":"{PRICE_TEXT[book.tick]}","last_trade_price":"{book.last_trade}",' if opening else ""
    text = (
        f'{{"market":"{book.market.id}","asset_id":"{token}","timestamp":"{book.changed_ms}",'
        f'"hash":"{book.hash(outcome, levels, salt)}",{levels},{extra}"event_type":"book"}}'
    )
    return Frame("book", token, text)


def best_bid_ask(book: Book, outcome: int) -> Frame:
    bid, ask = book.top(outcome)
    prices = {"best_bid": PRICE_TEXT[bid], "best_ask": PRICE_TEXT[ask], "spread": PRICE_TEXT[ask - bid]}
    return _frame("best_bid_ask", book.market.id, book.market.tokens[outcome], book.changed_ms, **prices)


def last_trade_price(trade: Trade) -> Frame:
    fields = {"price": trade.price, "size": trade.size, "fee_rate_bps": "0", "side": trade.side}
    return _frame("last_trade_price", trade.market, trade.token, trade.ms, **fields, transaction_hash=trade.tx)


def tick_size_change(market: Market, token: str, old: int, new: int, ms: int) -> Frame:
    ticks = {"old_tick_size": PRICE_TEXT[old], "new_tick_size": PRICE_TEXT[new]}
    return _frame("tick_size_change", market.id, token, ms, **ticks)


def new_market(market: Market, tick: int, ms: int) -> Frame:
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


def market_resolved(market: Market, winner: int, ms: int) -> Frame:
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


def _event_message(market: Market) -> dict[str, str]:
    event = market.event
    return {"id": str(event.number), "ticker": event.slug, "slug": event.slug, "title": event.title}


def _frame(kind: str, market: str, token: str | None, ms: int, **fields: object) -> Frame:
    asset = {"asset_id": token} if token else {}
    return Frame(
        kind, token, json.dumps({"market": market, **asset, **fields, "timestamp": str(ms), "event_type": kind})
    )
