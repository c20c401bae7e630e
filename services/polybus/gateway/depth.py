"""The full depth of one market, as a page shows it."""

from msgspec import Struct

from polybus.client import MarketBook
from polybus.client.follower import BookFollower
from polybus.wire.books import LIVE, Level
from polybus.wire.market import Market

MAX_LEVELS = 200


class Side(Struct):
    levels: list[Level]
    """The best `MAX_LEVELS`."""
    count: int


class Ladder(Struct):
    token: str
    bids: Side
    asks: Side


class Shown(Struct):
    market: str
    record: Market | None
    status: str
    reason: str | None
    epoch: int
    seq: int
    event_ms: int
    verified_ms: int | None
    books: list[Ladder]


def _side(levels: list[Level]) -> Side:
    return Side(levels[:MAX_LEVELS], len(levels))


def shown(market: str, record: Market | None, books: BookFollower, connected: bool) -> Shown:
    replica = books.replicas[market]
    status = MarketBook(market, replica, lambda: connected, record).status
    reason = None if status == LIVE else replica.reason or books.refusals.get(market)
    ladders = [Ladder(t, _side(b.bid_levels()), _side(b.ask_levels())) for t, b in replica.books.items()]
    return Shown(
        market, record, status, reason, replica.epoch, replica.seq, replica.event_ms, replica.verified_ms, ladders
    )
