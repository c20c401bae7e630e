"""Requests about markets: `get.market`, `get.series`, `get.markets`, `ctl.follow` and `ctl.unfollow`."""

from typing import Annotated, Final, Literal

from msgspec import Meta, Struct

from polybus.wire.market import Market

# The `state` of a market record.
LISTED: Final = "listed"
"""Open at the venue and not a candidate; `reason` says why."""
PENDING: Final = "pending"
"""A candidate for which there is no room yet."""
SUBSCRIBED: Final = "subscribed"
CLOSED: Final = "closed"
RESOLVED: Final = "resolved"

MAX_PAGE: Final = 1000
MAX_FOLLOWS: Final = 10_000
MAX_TTL_SECS: Final = 366 * 86400

Kind = Literal["market", "event", "series"]
KINDS: Final[tuple[Kind, ...]] = ("market", "event", "series")
State = Literal["listed", "pending", "subscribed", "closed", "resolved"]
Name = Annotated[str, Meta(min_length=1, max_length=1000)]
Owner = Annotated[str, Meta(min_length=1, max_length=100)]


class MarketRequest(Struct, omit_defaults=True, kw_only=True, forbid_unknown_fields=True):
    """Set exactly one field. `market` takes any name; `event` and `series` insist on that meaning."""

    market: Name | None = None
    """A slug, condition id, token, polymarket.com URL, event slug or series name."""
    event: Name | None = None
    series: Name | None = None


class MarketReply(Market, tag="market", frozen=True, kw_only=True):
    """The market record itself, with a `type`."""


class EventReply(Struct, tag="event"):
    event: str
    group: str
    markets: list[Market]
    """Those that are open."""


class SeriesReply(Struct, tag="series"):
    series: str
    group: str
    current: Market | None
    next: Market | None


Found = MarketReply | EventReply | SeriesReply
"""The reply to `get.market`."""


class FollowRequest(MarketRequest, omit_defaults=True, kw_only=True):
    """Repeating a follow renews it."""

    owner: Owner
    ttl_secs: Annotated[float, Meta(gt=0, le=MAX_TTL_SECS)] | None = None
    batch: Owner | None = None
    """Any name for requests that belong together. An `over_limit` then counts all of them that did not fit."""


class Following(Struct, tag="following"):
    kind: Kind
    name: str
    """The condition id, event slug or series name."""
    group: str
    owner: str
    expires_ms: int | None
    markets: list[Market]
    """What the follow covers now. An event can gain markets and a series always does, within the same `group`.

    A child event's market that was subscribed before its parent was looked up keeps the `group` in its record.
    """


class UnfollowRequest(MarketRequest, omit_defaults=True, kw_only=True):
    owner: Owner


class Unfollowed(Struct, tag="unfollowed"):
    kind: Kind
    name: str
    owner: str
    removed: bool
    """False if this owner did not follow it."""
    other_owners: list[str]


class SearchRequest(Struct, omit_defaults=True, kw_only=True, forbid_unknown_fields=True):
    query: Annotated[str, Meta(max_length=1000)] = ""
    """Words that must all occur in the slug, question or event; or an id or URL."""
    state: State | None = None
    followed: bool = False
    """Only followed markets."""
    offset: Annotated[int, Meta(ge=0, le=10**9)] = 0
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE)] = 100


class Factors(Struct, frozen=True, gc=False):
    """The parts of a score, each from 0 to 1."""

    liquidity: float
    spread: float
    opportunity: float
    outcome_count: float
    activity: float


class MarketRow(Struct, kw_only=True):
    record: Market
    """Its `state` and `reason` say whether it is subscribed, and why."""
    score: float
    factors: Factors
    rank: int | None = None
    """1 is the best candidate; null for a market that is not one."""
    shard: int | None = None
    followed_by: list[str] = []
    volume_24h: float = 0
    liquidity: float = 0
    spread: float | None = None


class MarketPage(Struct, tag="markets"):
    """Subscribed markets first, then by rank, then by volume. A page is cut short to fit the bus's `max_payload`."""

    markets: list[MarketRow]
    total: int
    next_offset: int | None
    scanning: bool = False
    """The first scan of the venue's catalogue is not complete."""
