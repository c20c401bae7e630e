"""The market record, and the lifecycle messages on `pm.v1.market`."""

from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from polybus.wire.prices import CHAINLINK, OTHER_PROVIDER, provider_named_in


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
    parent_event: str | None = None
    """The event of which `event` is a child, such as the game of a spread. Known once that event is looked up."""
    outcomes: tuple[Outcome, ...]
    tick_size: str
    min_order_size: str
    neg_risk: bool = False
    basket: Basket | None = None
    fee: Fee | None = None
    """Null means unknown, never free."""
    taker_delay_ms: int = 0
    """The venue holds an order that would match for this long, and it cannot be cancelled meanwhile."""
    rebate_rate: str | None = None
    """The share of takers' fees that goes back to makers."""
    reward_min_size: str | None = None
    """An order earns liquidity rewards from this many shares."""
    reward_max_spread: str | None = None
    """And this far from the midpoint at most, as a price: "0.045" is 4.5 cents."""
    reward_daily_rate: str | None = None
    """The dollars of liquidity rewards that the market's makers share each day."""
    resolution_source: str | None = None
    series: str | None = None
    start_ms: int | None = None
    end_ms: int | None = None
    clears_at_ms: int | None = None
    """The venue cancels every resting order at this time."""
    underlying: str | None = None
    """Of an up-or-down window: the symbol on `pm.v1.price`."""
    twap_secs: int | None = None
    """The length of the Chainlink TWAP that it resolves by. Null if it does not, or the venue does not say."""
    price_to_beat: str | None = None
    """Null until the window opens, and while it is not known. It is never an estimate."""
    price_to_beat_source: str | None = None
    """`chainlink`: the TWAP's tick at `start_ms`. `gamma`: the venue's own figure, which replaces that."""
    state: str = "listed"
    reason: str | None = None
    winner: str | None = None
    """The token that pays 1, once the result is final. A split result has none."""
    payouts: tuple[str, ...] | None = None
    """What a share of each outcome pays, in the order of `outcomes`. Provisional unless `final`."""
    final: bool = False
    source: str = "venue"

    @property
    def tokens(self) -> tuple[str, ...]:
        return tuple(outcome.token for outcome in self.outcomes)

    @property
    def price_provider(self) -> str | None:
        """Whose price a window resolves by: `chainlink`, `binance`, `pyth` or `other`. None if that is not stated."""
        if named := provider_named_in(self.resolution_source or ""):
            return named
        if self.twap_secs:
            return CHAINLINK
        return OTHER_PROVIDER if self.resolution_source else None

    def takes_prices_from(self, provider: str) -> bool:
        """Whether that provider's prices are given as this window's.

        Chainlink's need a key, so for its windows any provider's serve as a guide. Other windows take only their own.
        """
        return self.price_provider in (provider, CHAINLINK, None)

    def with_result(self, payouts: tuple[str, ...] | None, *, final: bool) -> Self:
        final = final and payouts is not None
        winner = self.tokens[payouts.index("1")] if final and payouts and "1" in payouts else None
        return replace(self, winner=winner, payouts=payouts, final=final)

    def after(self, before: "Market | None") -> Self:
        """This record in the place of `before`, whose price to beat it keeps: the governor's copy may lack it."""
        if self.price_to_beat is None and before and before.price_to_beat and before.start_ms == self.start_ms:
            return replace(self, price_to_beat=before.price_to_beat, price_to_beat_source=before.price_to_beat_source)
        return self

    def won_by(self, token: str) -> Self:
        return self.with_result(tuple("1" if each == token else "0" for each in self.tokens), final=True)

    def final_payouts(self) -> dict[str, str] | None:
        """By token. A record may name only a winner, as those in older recordings do."""
        if self.final and self.payouts:
            return dict(zip(self.tokens, self.payouts, strict=False))
        return self.won_by(self.winner).final_payouts() if self.winner and self.winner in self.tokens else None


class Lifecycle(Struct, kw_only=True):
    """A change to a market.

    `listed`, `subscribed`, `window_open`, `price_to_beat`, `tick_size`, `clears_at`, `dropped`, `closed`, `resolved`
    or `gap`.
    """

    type: str
    source: str
    market: str
    sent_us: int
    record: Market
    from_ms: int | None = None
    """For a `gap`: changes and trades from this venue time on may be missing. 0 if the start is not known."""
    to_ms: int | None = None
    reason: str | None = None
