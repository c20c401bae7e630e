"""The entries of the journal. Each is a fact, so that folding them needs no settings and no clock."""

from decimal import Decimal

from msgspec import Struct

from polybus.exchange.executor import Signed
from polybus.wire.accounts import Fill, Mode, Order, OrderState
from polybus.wire.market import Market
from polybus.wire.orders import Approved, Executed, Rejected, Sent


class _Entry(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class AccountOpened(_Entry, frozen=True):
    """For an account that exists, only `cancel_after_secs` counts."""

    account: str
    mode: Mode
    cash: Decimal
    cancel_after_secs: float | None


class OrderPlaced(_Entry, frozen=True):
    order: Order
    record: Market
    digest: str
    """Of the request, to tell a retry from another order with the same id."""
    basket: str | None = None


class OrderSigned(_Entry, frozen=True):
    signed: Signed


class OrderChanged(_Entry, frozen=True):
    order: str
    state: OrderState
    reason: str | None
    at_us: int


class CancelRequested(_Entry, frozen=True):
    order: str
    reason: str


class OrderFilled(_Entry, frozen=True):
    """Or, if the fill is `reversed`, no longer so."""

    fill: Fill


class FillConfirmed(_Entry, frozen=True):
    order: str
    id: str


class MarketSettled(_Entry, frozen=True):
    record: Market
    at_us: int


class MarketEnded(_Entry, frozen=True):
    market: str
    ended: bool


class WalletChosen(_Entry, frozen=True):
    venue: str
    address: str


class HaltChanged(_Entry, frozen=True):
    reason: str | None


class DayBegun(_Entry, frozen=True):
    mode: Mode
    day: int
    start: Decimal


class BasketDecided(_Entry, frozen=True):
    key: str
    decision: Approved | Sent | Rejected


class BasketRefused(_Entry, frozen=True):
    """Its legs could not be placed."""

    basket: str
    reason: str


class BasketFinished(_Entry, frozen=True):
    executed: Executed


class OpportunityGone(_Entry, frozen=True):
    key: str


class LiquidityUsed(_Entry, frozen=True):
    """All that paper fills have now used up in one market: shares by token and ask price."""

    market: str
    used: dict[str, dict[str, Decimal]]


Entry = (
    AccountOpened
    | OrderPlaced
    | OrderSigned
    | OrderChanged
    | CancelRequested
    | OrderFilled
    | FillConfirmed
    | MarketSettled
    | MarketEnded
    | WalletChosen
    | HaltChanged
    | DayBegun
    | BasketDecided
    | BasketRefused
    | BasketFinished
    | OpportunityGone
    | LiquidityUsed
)
