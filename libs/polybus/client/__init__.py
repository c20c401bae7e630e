"""Exact, current books from a polybus cluster, and accounts to trade on them.

`connect` gives a `Client`. It opens a `Feed`, whose streams yield each market's `MarketBook`, and an `Account`, which
places orders. The same program runs on a cluster, in a replay and in a backtest.

async with connect() as client:
    feed = await client.follow("btc-updown-5m")
    async for book in feed.books():
        if feed.is_current(book):
            print(book.slug, book.seconds_left, book.status, book["Up"].midpoint)
"""

from polybus.client.account import Account
from polybus.client.client import Client, connect
from polybus.client.feed import Feed
from polybus.client.orders import Ask, Bid
from polybus.client.quoter import Quoted
from polybus.client.replica import Replica
from polybus.client.streams import FellBehind
from polybus.client.views import Depth, Gap, Level, MarketBook, MarketChange, OutcomeBook, Price, Timer, Trade
from polybus.runtime.bus.connection import Unavailable
from polybus.wire.accounts import Conversion, Fill, Order, Payout
from polybus.wire.errors import RequestError
from polybus.wire.prices import PriceGap

__all__ = [
    "Account",
    "Ask",
    "Bid",
    "Client",
    "Conversion",
    "Depth",
    "Feed",
    "FellBehind",
    "Fill",
    "Gap",
    "Level",
    "MarketBook",
    "MarketChange",
    "Order",
    "OutcomeBook",
    "Payout",
    "Price",
    "PriceGap",
    "Quoted",
    "Replica",
    "RequestError",
    "Timer",
    "Trade",
    "Unavailable",
    "connect",
]
