"""Messages on `pm.v1.book`, `pm.v1.top` and `pm.v1.trade`."""

from typing import Final

from msgspec import Struct

LIVE: Final = "live"
SUSPECT: Final = "suspect"
STALE: Final = "stale"
CLOSED: Final = "closed"
STATUSES: Final = (LIVE, SUSPECT, STALE, CLOSED)

Level = tuple[str, str]
"""A price and a size."""


class Levels(Struct, gc=False):
    token: str
    bids: list[Level]
    asks: list[Level]


class _OfBook(Struct, gc=False):
    source: str
    market: str
    epoch: int
    seq: int
    status: str
    event_ms: int
    recv_us: int
    sent_us: int


class Snapshot(_OfBook, tag="snapshot"):
    """Replaces the market: every token, best level first."""

    books: list[Levels]
    verified_ms: int | None = None


class Update(_OfBook, tag="update"):
    """Sets levels; size "0" deletes one."""

    books: list[Levels]
    verified_ms: int | None = None


class Status(_OfBook, tag="status"):
    """Announces or repeats the status at the current `epoch` and `seq`."""

    verified_ms: int | None = None
    reason: str | None = None


BookMessage = Snapshot | Update | Status


class Quote(Struct, gc=False):
    token: str
    outcome: str
    bid: Level | None
    ask: Level | None


class Top(Struct, tag="top", gc=False):
    """The best bid and ask of each outcome. It stands alone."""

    source: str
    market: str
    slug: str
    start_ms: int | None
    end_ms: int | None
    epoch: int
    seq: int
    status: str
    event_ms: int
    recv_us: int
    tick_size: str
    books: list[Quote]


class TradeMessage(Struct, tag="trade", gc=False):
    """One trade; `side` is the taker's."""

    source: str
    id: str
    market: str
    token: str
    outcome: str
    price: str
    size: str | None
    side: str
    event_ms: int
    recv_us: int
    tx: str | None = None
