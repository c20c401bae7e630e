"""Market-channel frames, written by hand for `make_market(1)`."""

import json

from tests.support.markets import make_market

MARKET = make_market(1)
YES, NO = MARKET.tokens


def _frame(kind, ms, **fields):
    return json.dumps({"market": MARKET.market, **fields, "timestamp": str(ms), "event_type": kind}).encode()


def entry(side, price, size, token=YES, **fields):
    return {"asset_id": token, "price": price, "size": size, "side": side, **fields}


def delta(ms, *entries):
    return _frame("price_change", ms, price_changes=entries)


def book(ms, token=YES, bids=(), asks=(), **fields):
    sides = [[{"price": price, "size": size} for price, size in side] for side in (bids, asks)]
    return _frame("book", ms, asset_id=token, bids=sides[0], asks=sides[1], **fields)


def opening(ms, token=YES, bids=(), asks=(), **fields):
    return book(ms, token, bids, asks, **{"tick_size": "0.01", "last_trade_price": "0.500"} | fields)


def event(kind, ms, **fields):
    return _frame(kind, ms, **fields)
