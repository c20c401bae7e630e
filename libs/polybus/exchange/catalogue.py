"""The catalogue of an exchange, and how its markets are scored."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from enum import IntEnum
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from polybus.wire.catalogue import CLOSED, RESOLVED, Factors, Kind
from polybus.wire.market import Market


class CatalogueError(Exception):
    """The catalogue gave no usable answer, which says nothing about any market. The text is shown to users."""


class Authority(IntEnum):
    """What a result rests on. One is replaced only by another of at least its authority, as rows can be cached."""

    NONE = 0
    ROW = 1
    """A closed market's row, which does not say that it is resolved."""
    STREAM = 2
    CONFIRMED = 3
    """A row that says that it is resolved."""


class Listing(Struct, frozen=True, gc=False, omit_defaults=True):
    """A market as the catalogue shows it. The record's `state` is `listed` or `closed`; its basket has only an id."""

    record: Market
    volume_24h: float = 0
    liquidity: float = 0
    spread: float | None = None
    obstacle: str | None = None
    """Why an open market cannot be traded."""
    against: str | None = None
    """In a basket: the token that wins if this member loses."""
    authority: Authority = Authority.NONE
    closed_ms: int | None = None
    """When it closed, if the catalogue says."""

    @property
    def ended(self) -> bool:
        return self.record.state in (CLOSED, RESOLVED)

    @property
    def lost(self) -> bool:
        return self.against is not None and self.record.winner == self.against


class EventListing(Struct, frozen=True):
    """An event with all of its markets, closed ones too."""

    slug: str
    listings: list[Listing]
    unreadable: int = 0
    """Markets that are missing from `listings`, and may yet win."""
    exhaustive: bool = False
    """The exchange promises that one of the event's markets wins."""
    id: str | None = None
    """Set if the event can have child events, which `Catalogue.children` then finds."""


class Name(NamedTuple):
    """One meaning of what a user typed."""

    kind: Literal["id", "token", "slug", "event", "series"]
    value: str


class Catalogue(Protocol):
    """Coroutines raise `CatalogueError`, keep to the exchange's rate limits, and return only what was asked for."""

    @property
    def counts(self) -> Mapping[str, int]:
        """Requests that were `ok` or ended in an `error`, and rows `skipped` as unreadable."""

    def scan(self, *, most_traded: bool) -> AsyncGenerator[list[Listing], None]:
        """Every open market, a page at a time; if `most_traded`, in that order."""

    async def refresh(self, markets: Mapping[str, str | None]) -> list[Listing]:
        """The present state, open or closed, of up to 50 markets. Keys are ids; values are slugs, where known."""

    async def find(self, name: Name) -> Listing | None:
        """One market, open or closed, by `id`, `token` or `slug`."""

    async def events(self, slugs: Sequence[str]) -> list[EventListing]:
        """A few events. Those that do not exist are left out."""

    async def children(self, event: EventListing) -> list[EventListing]:
        """The events that belong to this one, such as a game's spreads. Asked only if it has an `id`."""

    def meanings(self, text: str, kind: Kind) -> list[Name]:
        """What `text` could name, the likeliest first. Asked for a `market`, it may name an event or series too."""

    def window_slugs(self, series: str, from_ms: int, to_ms: int) -> list[str]:
        """The slugs of a series' windows from the one open at `from_ms` to the first after `to_ms`, if predictable."""


class Observed(Struct, frozen=True, gc=False):
    """What the cluster itself has seen of a market."""

    events_per_sec: float | None = None
    opportunities: float = 0
    """A count of arbitrage opportunities, in which older ones weigh less."""


class Scorer(Protocol):
    """`outcomes` is 2 for a market that stands alone, else the number of open markets in its basket."""

    def factors(self, listing: Listing, outcomes: int, observed: Observed) -> Factors: ...
    def score(self, factors: Factors, outcomes: int) -> float: ...
