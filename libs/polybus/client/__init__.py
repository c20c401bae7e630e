"""Exact, current books from a polybus cluster.

async with connect() as client:
    feed = await client.follow("btc-updown-5m")
    async for book in feed.books():
        if feed.is_current(book):
            print(book.slug, book.seconds_left, book.status, book["Up"].midpoint)
"""

from polybus.client.client import Client, connect
from polybus.client.feed import Feed
from polybus.client.replica import Replica
from polybus.client.streams import FellBehind
from polybus.client.views import Depth, Gap, Level, MarketBook, OutcomeBook, Trade
from polybus.runtime.bus.connection import Unavailable
from polybus.wire.errors import RequestError

__all__ = [
    "Client",
    "Depth",
    "Feed",
    "FellBehind",
    "Gap",
    "Level",
    "MarketBook",
    "OutcomeBook",
    "Replica",
    "RequestError",
    "Trade",
    "Unavailable",
    "connect",
]
