"""The market channel's events, as they are on the wire."""

from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from msgspec import Raw, Struct, field

from polybus.book.numbers import USUAL_PRICES

if TYPE_CHECKING:
    Price = str
    Best = str
else:
    # The decoder looks a literal up instead of making a new string, which saves time and checks it too.
    Price, Best = Literal[USUAL_PRICES], Literal[(*USUAL_PRICES, "")]


class Entry(Struct, gc=False, eq=False):
    """One of `price_changes`, as nearly all are."""

    token: str = field(name="asset_id")
    side: Literal["BUY", "SELL"]
    price: Price
    size: str
    best_bid: Best | None = None
    best_ask: Best | None = None
    epoch: str | None = None
    seq: int | None = None


class UnusualEntry(Struct, gc=False):
    """One with a finer price, another spelling of a number, or sequence numbers that cannot be read."""

    token: str = field(name="asset_id")
    side: Literal["BUY", "SELL"]
    price: str
    size: str
    best_bid: str | None = None
    best_ask: str | None = None
    epoch: Raw = Raw(b"null")
    seq: Raw = Raw(b"null")


AnyEntry = TypeVar("AnyEntry", Entry, UnusualEntry)


class Head(Struct, Generic[AnyEntry], gc=False):
    """Any event, in one flat shape: that decodes faster than a tagged union."""

    event_type: str = ""
    market: str = ""
    timestamp: int | None = None
    price_changes: tuple[AnyEntry, ...] | None = None
    token: str = field(name="asset_id", default="")
    tick_size: str | None = None
    bids: Raw = Raw(b"[]")
    asks: Raw = Raw(b"[]")
    epoch: Raw = Raw(b"null")
    seq: Raw = Raw(b"null")


class Numbers(Struct, gc=False, eq=False):
    token: str
    epoch: str | None = None
    seq: int | None = None


Text = TypeVar("Text", bound=str)


class BookLevel(Struct, Generic[Text], gc=False):
    price: Text
    size: str


class WholeBook(Struct, Generic[Text], gc=False):
    """A `book` event, or a book from REST."""

    asset_id: str
    timestamp: int
    bids: tuple[BookLevel[Text], ...] = ()
    asks: tuple[BookLevel[Text], ...] = ()
    tick_size: str | None = None


class LastTradePrice(Struct):
    market: str
    asset_id: str
    timestamp: int
    price: str
    side: str
    size: str | None = None
    fee_rate_bps: str | None = None
    transaction_hash: str | None = None


class TickSizeChange(Struct, tag_field="event_type", tag="tick_size_change"):
    market: str
    new_tick_size: str


class NewMarket(Struct, tag_field="event_type", tag="new_market"):
    market: str | None = None
    condition_id: str | None = None
    slug: str | None = None


class MarketResolved(Struct, tag_field="event_type", tag="market_resolved"):
    market: str
    winning_asset_id: str | None = None
