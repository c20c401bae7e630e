"""What the registry stores, as JSON. A change that older readers cannot take needs a new `FORMAT`."""

from typing import Final

from msgspec import Struct
from msgspec.structs import replace

from polybus.exchange.catalogue import Listing, Observed
from polybus.wire.catalogue import Kind
from polybus.wire.ids import canonical_id
from polybus.wire.market import Basket, Market

FORMAT: Final = 1

MAX_MARKETS: Final = "max_markets"
MAX_SUBSCRIPTIONS: Final = "max_subscriptions"
MAX_CONNECTIONS: Final = "max_connections"
LOAD: Final = "load"
LIMITS: Final = (MAX_MARKETS, MAX_SUBSCRIPTIONS, MAX_CONNECTIONS, LOAD)


class Candidate(Struct, frozen=True, gc=False, omit_defaults=True):
    """A market that is, was lately or could soon be subscribed."""

    listing: Listing
    score: float | None = None
    """That of its whole basket, if it has one. None if it is filtered out; then the record's `reason` says why."""
    followed: bool = False
    observed: Observed = Observed()
    ended_ms: int | None = None
    streamed_tick: bool = False
    """The tick size came from the stream, and the catalogue may not have caught up."""


class CatalogueSummary(Struct, frozen=True):
    """The header of the candidates: counts over the whole catalogue."""

    venue: str = ""
    """Differs between catalogues, so that a simulator's markets are not carried over to the real venue."""
    filters: str = ""
    """Differs between settings of the filters."""
    source: str | None = None
    markets: int = 0
    eligible: int = 0
    unmet: tuple[str, ...] = ()
    """Follows that should have a market and have none."""


class Follow(Struct, frozen=True, gc=False):
    kind: Kind
    name: str
    owner: str
    asked: str
    """The name as its owner gave it."""
    source: str
    expires_ms: int | None = None

    @property
    def key(self) -> str:
        return f"{self.kind} {self.name!r} {self.owner}"


class Assignment(Struct, frozen=True, gc=False):
    """A market in the plan. One without a shard has ended."""

    record: Market
    shard: int | None
    followed: bool = False


class Budget(Struct, frozen=True):
    """What the governor's successor needs besides the assignments."""

    venue: str = ""
    limited_by: str | None = None
    tokens: int | None = None
    """None unless load has forced a contraction."""
    shed: frozenset[str] = frozenset()
    """The units that contractions took out."""
    changed_ms: int = 0


def unit_of(record: Market) -> str:
    """Markets of one unit are subscribed and dropped together."""
    return record.basket.id if record.basket else record.market


def pinned(record: Market, subscribed: Market) -> Market:
    """Keep the subjects and the partition that a market was subscribed with, whatever the catalogue says since.

    A basket that the catalogue no longer gives is not kept, because strategies would go on trading it.
    """
    if record.group != subscribed.group:
        record = replace(record, group=subscribed.group)
    if record.basket and unit_of(record) != unit_of(subscribed):
        record = replace(record, basket=subscribed.basket and Basket(subscribed.basket.id))
    return record


def normalize_candidate(row: Candidate) -> tuple[str, Candidate]:
    """This and the next two give a stored row its key and its market's canonical id, which it may lack."""
    record = _normalized(row.listing.record)
    return record.market, replace(row, listing=replace(row.listing, record=record))


def normalize_assignment(row: Assignment) -> tuple[str, Assignment]:
    record = _normalized(row.record)
    return record.market, replace(row, record=record)


def normalize_follow(row: Follow) -> tuple[str, Follow]:
    row = replace(row, name=canonical_id(row.name)) if row.kind == "market" else row
    return row.key, row


def _normalized(record: Market) -> Market:
    return replace(record, market=canonical_id(record.market))


def no_room(limit: str | None) -> str:
    """Why an eligible market is not subscribed."""
    if limit == LOAD:
        return "left out because of load"
    return f"no room: {limit} is taken up by followed or better markets" if limit else "waiting for the governor"
