"""A partition's state, as one worker hands it to another."""

from msgspec import Struct

from polybus.wire.market import Market
from polybus.worker.books import TokenBook
from polybus.worker.desk import Desk
from polybus.worker.market import MarketState
from polybus.worker.outage import Outage


class HandedBook(Struct, array_like=True):
    token: str
    bids: dict[str, str]
    asks: dict[str, str]
    ms: int
    compared_ms: int
    replaced_ms: int


class HandedMarket(Struct):
    record: Market
    books: list[HandedBook]
    epoch: int
    status: str
    reason: str | None
    event_ms: int
    recv_us: int
    verified_ms: int | None
    unsequenced_ms: int | None
    tick_size: str
    source: str | None
    expecting: bool
    outage: Outage | None


class Handover(Struct):
    markets: list[HandedMarket]
    positions: dict[str, int]
    """The last batch applied from each ingestor."""


def pack(market: MarketState) -> HandedMarket:
    return HandedMarket(
        record=market.record,
        books=[
            HandedBook(book.token, book.bids, book.asks, book.ms, book.compared_ms, book.replaced_ms)
            for book in market.books.values()
        ],
        epoch=market.epoch,
        status=market.status,
        reason=market.reason,
        event_ms=market.event_ms,
        recv_us=market.recv_us,
        verified_ms=market.verified_ms,
        unsequenced_ms=market.event_ms if (market.verified_ms or 0) < market.event_ms else None,
        tick_size=market.tick_size,
        source=market.source,
        expecting=market.expected_by is not None,
        outage=market.outage,
    )


def unpack(handed: HandedMarket, desk: Desk, expected_by: float) -> MarketState:
    """Take the market over in a new epoch, and say so at once."""
    market = MarketState(handed.record, desk, handed.epoch)
    for book in handed.books:
        market.books[book.token] = kept = TokenBook(book.token, book.bids.items(), book.asks.items(), book.ms)
        kept.compared_ms, kept.replaced_ms = book.compared_ms, book.replaced_ms
    market.event_ms, market.recv_us, market.verified_ms = handed.event_ms, handed.recv_us, handed.verified_ms
    market.tick_size, market.source, market.outage = handed.tick_size, handed.source, handed.outage
    market.expected_by = expected_by if handed.expecting else None
    market.unsequenced_ms = handed.unsequenced_ms
    if handed.unsequenced_ms is not None:
        desk.unchecked[market] = desk.now
    market.restore_status(handed.status, handed.reason)
    return market
