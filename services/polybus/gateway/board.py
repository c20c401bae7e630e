"""The market table, with each market's recent prices and trades. There is no I/O here, and no clock."""

import sys
from collections import deque
from collections.abc import Mapping

from msgspec import Struct

from polybus.client import MarketBook
from polybus.wire.books import LIVE, Level, Trade
from polybus.wire.market import Market

MAX_POINTS = 300
MAX_TRADES = 40
SAMPLE_MS = 1000

Prices = tuple[str | None, ...]
"""The best bid and ask of each outcome in turn. Empty while the book is not live."""


class Listing(Struct, gc=False):
    """The part of a row that seldom changes. Frames name a row by its `id`, which is far shorter than `market`."""

    id: int
    market: str
    slug: str
    question: str = ""
    group: str = ""
    event: str | None = None
    series: str | None = None
    outcome: str = ""
    tick_size: str = "0.01"
    start_ms: int | None = None
    end_ms: int | None = None
    volume_24h: float | None = None


class Quote(Struct, array_like=True, gc=False):
    """The rest of a row. Its prices are those of the first outcome."""

    id: int
    status: str
    bid: Level | None = None
    ask: Level | None = None
    last: str | None = None


class Print(Struct, tag="trade", gc=False):
    at_ms: int
    """When it reached us, on the clock of the price history."""
    event_ms: int
    outcome: str
    side: str
    price: str
    size: str | None


class Hole(Struct, tag="gap", gc=False):
    """Trades may be missing here."""

    reason: str


class Row:
    """`listed` and `quoted` are the board's versions at which the listing and the quote last changed."""

    def __init__(self, number: int, market: str, now_ms: int) -> None:
        self.listing, self.quote = Listing(number, market, market), Quote(number, "")
        self.listed = self.quoted = 0
        self.since_ms = now_ms
        self.record: Market | None = None
        self.points: deque[tuple[int, Prices]] = deque(maxlen=MAX_POINTS)
        self.trades: deque[Print | Hole] = deque(maxlen=MAX_TRADES)
        self._mark: object = None
        self._prices: Prices = ()
        self._last: str | None = None

    def update(self, book: MarketBook, volume: float | None, version: int, now_ms: int) -> None:
        if book.record is not self.record or volume != self.listing.volume_24h or not self.listed:
            self._describe(book.record, volume)
            self.listed, self._mark = version, None
        status = book.status
        if (mark := (book.replica.epoch, book.replica.seq, status, self._last)) != self._mark:
            self._mark, self.quoted = mark, version
            self._read(book, status)
        self._sample(now_ms)

    def add_trade(self, trade: Trade, now_ms: int) -> None:
        self.trades.append(Print(now_ms, trade.event_ms, trade.outcome, trade.side, trade.price, trade.size))
        if self.record and self.record.tokens[:1] == (trade.token,):
            self._last = trade.price

    def add_gap(self, reason: str) -> None:
        if not self.trades or self.trades[-1] != Hole(reason):
            self.trades.append(Hole(reason))

    def _describe(self, record: Market | None, volume: float | None) -> None:
        self.record, listing = record, self.listing
        listing.volume_24h = volume
        if record:
            listing.slug, listing.question, listing.group = record.slug, record.question, record.group
            listing.event, listing.series = record.event, record.series
            listing.start_ms, listing.end_ms = record.start_ms, record.end_ms
            listing.outcome, listing.tick_size = record.outcomes[0].name if record.outcomes else "", record.tick_size

    def _read(self, book: MarketBook, status: str) -> None:
        books = book.replica.books
        outcomes = [books[token] for token in (self.record.tokens if self.record else books) if token in books]
        best = [level for outcome in outcomes for level in (outcome.bid, outcome.ask)]
        bid, ask = best[:2] or (None, None)
        self.quote = Quote(self.quote.id, status, bid, ask, self._last)
        # There are few distinct prices, and the history of a large table holds millions of them.
        self._prices = tuple(sys.intern(level[0]) if level else None for level in best) if status == LIVE else ()

    def _sample(self, now_ms: int) -> None:
        points = self.points
        if points and points[-1][1] == self._prices:
            return
        # However short a spell of not being live, the line must break there.
        if not points or not self._prices or abs(now_ms - points[-1][0]) >= SAMPLE_MS:
            points.append((now_ms, self._prices))


class Board:
    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}
        self.sources: set[str] = set()
        self.version = 0
        self._rows_made = 0

    def update(self, books: Mapping[str, MarketBook], volumes: Mapping[str, float], now_ms: int) -> None:
        """Every book is looked at, because one can go stale without any message."""
        self.version += 1
        rows = self.rows
        for market in rows.keys() - books.keys():
            del rows[market]
        for market, book in books.items():
            if market not in rows:
                self._rows_made += 1
                rows[market] = Row(self._rows_made, market, now_ms)
            rows[market].update(book, volumes.get(market), self.version, now_ms)
        self.sources = {book.replica.source for book in books.values()}
