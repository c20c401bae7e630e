"""The stream of an exchange: commands out, events in."""

from collections.abc import Mapping, Sequence
from typing import Final, Protocol

from msgspec import Struct

from polybus.book import Book

# What a piece of a frame is. Plain integers, because every frame is dispatched on one.
DELTA: Final = 0
BOOK: Final = 1
"""A whole book, asked for or not."""
OPENING: Final = 2
"""A whole book that is marked as the answer to a subscription."""
TRADE: Final = 3
TICK: Final = 4
RESOLVED: Final = 5
LISTED: Final = 6
BROKEN: Final = 7
"""Something about `market` that cannot be read, and may have changed its book."""
PONG: Final = 8
ALREADY_SUBSCRIBED: Final = 9
IGNORED: Final = 10
"""Valid, and of no use to us."""
JUNK: Final = 11


class BadEvent(ValueError):
    """An event that cannot be read."""


Change = tuple[str, str, str, str, str | None, str | None]
"""One level of a delta: the token, BUY or SELL, the price and the size, and then the best bid and ask at the end of its
burst, if the venue states them. Numbers are canonical, as `polybus.book.exact_price` and `exact_size` return them."""


class Numbered(Protocol):
    """The venue's numbers on a book, or on one entry of a delta. Without both, it is unsequenced."""

    @property
    def token(self) -> str: ...
    @property
    def epoch(self) -> str | None: ...
    @property
    def seq(self) -> int | None: ...


class Event(Struct, gc=False):
    """A venue event, read as far as merging needs. Each market keeps its latest, and tuples cost the gc nothing."""

    kind: int
    raw: bytes
    market: str = ""
    ms: int = 0
    identity: int = 0
    """Equal for copies of one event, within one process. Two sockets may number them differently."""
    token: str = ""
    numbers: Sequence[Numbered] = ()
    changes: tuple[Change, ...] | None = None
    """Of a delta. It is read here once, and travels to the worker in this form."""


class VenueBook(Struct, gc=False):
    """One token's whole book: price to size for each side. The numbers are the venue's text, not yet checked."""

    token: str
    ms: int
    bids: dict[str, str]
    asks: dict[str, str]
    tick_size: str | None = None


class VenueTrade(Struct):
    id: str
    """Derived from the trade's whole content, so the same in every process."""
    token: str
    price: str
    size: str | None
    side: str
    tx: str | None
    """Without one, two trades can be alike in every field."""


class Notice(Struct):
    """News about a market, on its way from the stream to the catalogue."""

    kind: str
    """`listed`, `resolved`, `tick_size`, or `recheck` when the stream has no book for it."""
    market: str
    slug: str | None = None
    winner: str | None = None
    tick_size: str | None = None


class Codec(Protocol):
    """Methods that read one event raise `BadEvent`; `split` never raises."""

    ping: str

    def subscribe(self, tokens: Sequence[str], *, first: bool) -> str: ...
    def unsubscribe(self, tokens: Sequence[str]) -> str: ...
    def split(self, frame: bytes) -> list[Event]: ...
    def book(self, raw: bytes) -> VenueBook: ...
    def repeats(self, raw: bytes, books: Mapping[str, Book]) -> str | None:
        """The token, if a `BOOK` event plainly has the levels of its book. None only means that it must be read."""

    def trade(self, raw: bytes) -> VenueTrade: ...
    def notice(self, raw: bytes) -> Notice:
        """Read a `TICK`, `RESOLVED` or `LISTED` event."""

    def is_final_close(self, code: int, reason: str) -> bool:
        """Whether the venue closed a socket because all of its markets have ended."""
