"""What a page is sent: the market table, one market's depth and the opportunities. There is no I/O here.

The page ships with the gateway, so this is no public format.
"""

import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from operator import itemgetter
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct
from msgspec.json import encode
from msgspec.structs import replace

from polybus.book import spell
from polybus.client import MarketBook
from polybus.client.tracker import Tracker
from polybus.wire.arb import Opportunity
from polybus.wire.books import LIVE, Level, TradeMessage
from polybus.wire.market import Market, Outcome
from polybus.wire.subjects import MAX_PART

MAX_POINTS = 360
MAX_TRADES = 100
CHANGES_MS = 60_000, 300_000
LEADING = ("yes", "up", "over")
SAMPLE_MS = 1000

Prices = tuple[str | None, ...]
"""The best bid and ask of each outcome in turn. Empty while the book is not live."""


def outcomes_of(record: Market) -> list[Outcome]:
    """Yes, Up or Over first, however the venue lists them, so that all rows are for the same side."""
    return sorted(record.outcomes, key=lambda outcome: outcome.name.lower() not in LEADING)


@lru_cache(8192)
def _change(before: Prices, after: Prices) -> str | None:
    """Of the midpoint, from one bid and ask to another."""
    prices = [Decimal(price) for price in (*before, *after) if price]
    return spell((prices[2] + prices[3] - prices[0] - prices[1]) / 2) if len(prices) == 4 else None


class RowListing(Struct, gc=False):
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


class RowQuote(Struct, array_like=True, gc=False):
    """The rest of a row. Its prices are those of the leading outcome."""

    id: int
    status: str
    bid: Level | None = None
    ask: Level | None = None
    last: str | None = None
    changes: tuple[str | None, ...] = ()
    """Of the midpoint, over each of `CHANGES_MS`. Null unless the book was live at both ends."""


class TradeEntry(Struct, tag="trade", gc=False):
    at_ms: int
    """When it reached us, on the clock of the price history."""
    event_ms: int
    token: str
    outcome: str
    side: str
    price: str
    size: str | None


class GapEntry(Struct, tag="gap", gc=False):
    """Trades may be missing here."""

    reason: str


class Row:
    """`listed` and `quoted` are the table's versions at which the listing and the quote last changed."""

    def __init__(self, number: int, market: str, now_ms: int) -> None:
        self.listing, self.quote = RowListing(number, market, market), RowQuote(number, "")
        self.listed = self.quoted = 0
        self.since_ms = now_ms
        self.record: Market | None = None
        self.points: deque[tuple[int, Prices]] = deque(maxlen=MAX_POINTS)
        self.trades: deque[TradeEntry | GapEntry] = deque(maxlen=MAX_TRADES)
        self._mark: object = None
        self._prices: Prices = ()
        self._last: str | None = None
        self._tokens: list[str] = []
        self._compared_ms = 0

    def update(self, book: MarketBook, volume: float | None, version: int, now_ms: int) -> None:
        if book.record is not self.record or volume != self.listing.volume_24h or not self.listed:
            self._describe(book.record, volume)
            self.listed, self._mark = version, None
        status = book.status
        if (mark := (book.replica.epoch, book.replica.seq, status, self._last)) != self._mark:
            self._mark, self.quoted = mark, version
            self._read(book, status)
        self._sample(now_ms)
        if self.quoted == version or abs(now_ms - self._compared_ms) >= SAMPLE_MS:
            self._compared_ms = now_ms
            changes = tuple(_change(self._at(now_ms - back_ms)[:2], self._prices[:2]) for back_ms in CHANGES_MS)
            if changes != self.quote.changes:
                self.quote.changes, self.quoted = changes, version

    def add_trade(self, trade: TradeMessage, now_ms: int) -> None:
        made = trade.token, trade.outcome, trade.side, trade.price, trade.size
        self.trades.append(TradeEntry(now_ms, trade.event_ms, *made))
        if trade.token in self._tokens:
            self._last = trade.price if trade.token == self._tokens[0] else spell(1 - Decimal(trade.price))

    def add_gap(self, reason: str) -> None:
        if not self.trades or self.trades[-1] != GapEntry(reason):
            self.trades.append(GapEntry(reason))

    def _describe(self, record: Market | None, volume: float | None) -> None:
        self.record, listing = record, self.listing
        listing.volume_24h = volume
        if record:
            listing.slug, listing.question, listing.group = record.slug, record.question, record.group
            listing.event, listing.series = record.event, record.series
            listing.start_ms, listing.end_ms = record.start_ms, record.end_ms
            outcomes = outcomes_of(record)
            listing.outcome, listing.tick_size = outcomes[0].name if outcomes else "", record.tick_size
            if (tokens := [outcome.token for outcome in outcomes]) != self._tokens:
                self._tokens = tokens
                self.points.clear()  # they may be in another order

    def _at(self, at_ms: int) -> Prices:
        after = bisect_right(self.points, at_ms, key=itemgetter(0))
        return self.points[after - 1][1] if after else ()

    def _read(self, book: MarketBook, status: str) -> None:
        books = book.replica.books
        outcomes = [books[token] for token in self._tokens or books if token in books]
        best = [level for outcome in outcomes for level in (outcome.bid, outcome.ask)]
        bid, ask = best[:2] or (None, None)
        self.quote = RowQuote(self.quote.id, status, bid, ask, self._last)
        # There are few distinct prices, and the history of a large table holds millions of them.
        self._prices = tuple(sys.intern(level[0]) if level else None for level in best) if status == LIVE else ()

    def _sample(self, now_ms: int) -> None:
        points = self.points
        if points and points[-1][1] == self._prices:
            return
        # However short a spell of not being live, the line must break there.
        if not points or not self._prices or abs(now_ms - points[-1][0]) >= SAMPLE_MS:
            points.append((now_ms, self._prices))


class MarketTable:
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


MAX_LEVELS = 200


class Side(Struct):
    levels: list[Level]
    """The best `MAX_LEVELS`."""
    count: int


class OutcomeDepth(Struct):
    token: str
    bids: Side
    asks: Side


class DepthView(Struct):
    market: str
    record: Market | None
    status: str
    reason: str | None
    epoch: int
    seq: int
    event_ms: int
    verified_ms: int | None
    books: list[OutcomeDepth]
    outcomes: list[Outcome] | None
    """In the order of the table's prices."""


def _side(levels: list[Level]) -> Side:
    return Side(levels[:MAX_LEVELS], len(levels))


def depth_view(market: str, record: Market | None, tracker: Tracker) -> DepthView:
    book = tracker.book(market)
    assert book, "a market is joined when a page asks for it"
    replica, status = book.replica, book.status
    reason = None if status == LIVE else replica.reason or tracker.refusal(market)
    ladders = [OutcomeDepth(t, _side(b.bid_levels()), _side(b.ask_levels())) for t, b in replica.books.items()]
    state = replica.epoch, replica.seq, replica.event_ms, replica.verified_ms
    return DepthView(market, record, status, reason, *state, ladders, outcomes_of(record) if record else None)


MAX_OPEN = 2000
MAX_SHOWN = 50
MAX_CLOSED = 12
EXPIRED = "expired"


class OpportunitiesView(Struct):
    count: int
    """Of open ones; `open` has the oldest `MAX_SHOWN`."""
    open: list[Opportunity]
    closed: list[Opportunity]
    """Newest first, each as it last stood while open."""


class Opportunities:
    def __init__(self) -> None:
        self._open: dict[str, tuple[Opportunity, float]] = {}
        self._closed: deque[Opportunity] = deque(maxlen=MAX_CLOSED)

    def receive(self, message: Opportunity, now: float) -> None:
        if message.type == "closed":
            self._close(message.id, message.reason, message.sent_us)
        elif message.id in self._open or len(self._open) < MAX_OPEN:
            # Its times are on another machine's clock, or a recording's, so only their difference is used.
            self._open[message.id] = message, now + (message.expires_us - message.sent_us) / 1e6
            if message.id in (closed.id for closed in self._closed):
                self._closed = deque((each for each in self._closed if each.id != message.id), MAX_CLOSED)

    def expire(self, now: float) -> None:
        for message, deadline in list(self._open.values()):
            if deadline <= now:
                self._close(message.id, EXPIRED, message.sent_us)

    def shown(self) -> OpportunitiesView:
        oldest = [message for message, _ in list(self._open.values())[:MAX_SHOWN]]
        return OpportunitiesView(len(self._open), oldest, list(self._closed))

    def _close(self, name: str, reason: str | None, sent_us: int) -> None:
        if held := self._open.pop(name, None):
            self._closed.appendleft(replace(held[0], type="closed", reason=reason, sent_us=sent_us))


Panel = Literal["status", "ledger", "accounts"]


class FrameRequest(Struct, forbid_unknown_fields=True):
    """Asks for one frame. A page that is slow to ask gets fewer frames, and never a backlog."""

    stamp: int
    """The page's clock. The frame repeats it, and so proves that it is no older."""
    market: Annotated[str, Meta(pattern=rf"\A[A-Za-z0-9_-]{{1,{MAX_PART}}}\Z")] | None = None
    panel: Panel | None = None


class FrameEncoder:
    """Remembers what one page has, and so sends it only what has changed since, however long ago that was."""

    def __init__(self) -> None:
        self._version = 0
        self._rows: set[int] = set()
        self._sections: dict[str, bytes] = {}

    def frame(self, stamp: int, table: MarketTable, sections: Mapping[str, bytes]) -> bytes:
        """`sections` are encoded already, since pages share them."""
        since, rows = self._version, table.rows.values()
        present = {row.quote.id for row in rows}
        frame = {
            "stamp": stamp,
            "listings": [row.listing for row in rows if row.listed > since],
            "quotes": [row.quote for row in rows if row.quoted > since],
            "gone": self._rows - present,
            "sections": {name: Raw(body) for name, body in sections.items() if body != self._sections.get(name)},
        }
        self._version, self._rows, self._sections = table.version, present, dict(sections)
        return encode(frame)
