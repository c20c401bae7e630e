"""The market record, and the lifecycle messages on `pm.v1.market`."""

from msgspec import Struct


class Outcome(Struct, frozen=True, gc=False):
    name: str
    token: str


class Fee(Struct, frozen=True, gc=False):
    """A taker pays shares * rate * (p * (1 - p)) ** exponent. A market without fees has rate "0"."""

    rate: str
    exponent: str


class Basket(Struct, frozen=True, gc=False):
    """The neg-risk event of a market: at most one of its members wins."""

    id: str
    size: int = 0
    """Members that can still win, or 0 if that is not known."""
    complete: bool = False
    """One of those members is certain to win."""


class Market(Struct, frozen=True, kw_only=True, gc=False):
    """All that is needed to place an order in a market."""

    market: str
    group: str
    slug: str
    question: str
    event: str | None = None
    outcomes: tuple[Outcome, ...]
    tick_size: str
    min_order_size: str
    neg_risk: bool = False
    basket: Basket | None = None
    fee: Fee | None = None
    """Null means unknown, never free."""
    series: str | None = None
    start_ms: int | None = None
    end_ms: int | None = None
    state: str = "listed"
    reason: str | None = None
    winner: str | None = None
    """The winning token, once resolved."""
    source: str = "venue"

    @property
    def tokens(self) -> tuple[str, ...]:
        return tuple(outcome.token for outcome in self.outcomes)


class Lifecycle(Struct, kw_only=True):
    """`listed`, `subscribed`, `window_open`, `tick_size`, `dropped`, `closed`, `resolved` or `gap`."""

    type: str
    source: str
    market: str
    sent_us: int
    record: Market
    from_ms: int | None = None
    """For a `gap`: changes and trades from this venue time on may be missing. 0 if the start is not known."""
    to_ms: int | None = None
    reason: str | None = None
