"""The market channel's events, as they are on the wire."""

from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from msgspec import Raw, Struct, field

from polybus.book.numbers import USUAL_PRICES

Word = TypeVar("Word", bound=str)
if TYPE_CHECKING:
    Usual = str
else:
    # The decoder looks a literal up instead of making a new string, which saves time and memory.
    Usual = Literal[(*USUAL_PRICES, "BUY", "SELL", "")]


class Change(Struct, Generic[Word], gc=False):
    token: str = field(name="asset_id")
    price: Word
    size: str
    side: Word
    best_bid: Word | None = None
    best_ask: Word | None = None


class Entry(Struct, Generic[Word], gc=False, eq=False):
    """A `Change` with its sequence numbers."""

    token: str = field(name="asset_id")
    price: Word
    size: str
    side: Word
    best_bid: Word | None = None
    best_ask: Word | None = None
    epoch: str | None = None
    seq: int | None = None


class Level(Struct, Generic[Word], gc=False):
    price: Word
    size: str


class Head(Struct, Generic[Word], gc=False, eq=False):
    """What tells any event apart, in one flat shape: that decodes faster than a tagged union."""

    event_type: str = ""
    market: str = ""
    timestamp: int | None = None
    token: str = field(name="asset_id", default="")
    tick_size: str | None = None
    price_changes: list[Entry[Word]] | None = None
    bids: Raw = Raw()
    asks: Raw = Raw()
    epoch: str | None = None
    seq: int | None = None


class UnnumberedHead(Struct, gc=False):
    """A `Head` whose numbers cannot be read."""

    event_type: str = ""
    market: str = ""
    timestamp: int | None = None
    token: str = field(name="asset_id", default="")
    tick_size: str | None = None
    price_changes: list[Change[str]] | None = None
    bids: Raw = Raw()
    asks: Raw = Raw()


class BookEvent(Struct, Generic[Word], gc=False):
    """`book`, `price_change`, or a book from REST."""

    ms: int = field(name="timestamp")
    changes: list[Change[Word]] | None = field(name="price_changes", default=None)
    token: str = field(name="asset_id", default="")
    bids: tuple[Level[Word], ...] = ()
    asks: tuple[Level[Word], ...] = ()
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
