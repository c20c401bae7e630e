"""Accounts and their orders: the requests on `pm.v1.trading`, and the messages on `pm.v1.account`."""

from decimal import Decimal
from typing import Annotated, Final, Literal

from msgspec import Meta, Struct

from polybus.wire.subjects import PREFIX

OPEN_ACCOUNT: Final = f"{PREFIX}.trading.open"
PLACE: Final = f"{PREFIX}.trading.place"
CANCEL: Final = f"{PREFIX}.trading.cancel"
GET_ACCOUNTS: Final = f"{PREFIX}.get.accounts"

Mode = Literal["paper", "live"]
Side = Literal["BUY", "SELL"]
TimeInForce = Literal["GTC", "GTD", "FOK", "FAK"]
OrderState = Literal["sent", "open", "partly_filled", "unknown", "filled", "cancelled", "expired", "rejected"]
FINAL_STATES: Final = frozenset({"filled", "cancelled", "expired", "rejected"})

AccountName = Annotated[str, Meta(pattern=r"^[a-z0-9][a-z0-9_-]{0,39}(?!\n)$")]
ClientId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:-]{1,64}(?!\n)$")]
Id = Annotated[str, Meta(min_length=1, max_length=200)]


def account_subject(name: str = "*") -> str:
    return f"{PREFIX}.account.{name}"


class OpenAccount(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """Makes the account if it is new. Repeat it as a heartbeat. The reply is an `AccountReport`."""

    account: AccountName
    cash: Decimal | None = None
    """What a new paper account begins with."""
    cancel_after_secs: Annotated[float, Meta(gt=0, le=86_400)] | None = 5.0
    """Its resting orders are cancelled once no request has named it for this long. Null keeps them."""


class PlaceOrder(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """The reply is the `Order`, once it is stored. A repeat with the same `client_id` places nothing."""

    account: AccountName
    client_id: ClientId
    market: Id
    token: Id
    side: Side
    price: Decimal
    """The worst that is accepted."""
    size: Decimal | None = None
    """Shares. A FOK or FAK buy spends `size` times `price`, so a better price gives it more of them."""
    amount: Decimal | None = None
    """Instead of `size`, for a FOK or FAK buy: the money to spend, before fees."""
    time_in_force: TimeInForce = "GTC"
    post_only: bool = False
    expires_ms: Annotated[int, Meta(ge=0, lt=2**53)] | None = None
    """For GTD. The venue wants it 180 s ahead, and ends the order 60 s before it."""
    source: Id | None = None
    """That of the prices that it was decided on. The order is refused if the market's book has another."""
    send_by_us: Annotated[int, Meta(ge=0, lt=2**53)] | None = None
    """It is not sent after this time. Nor is it sent later than 2 s after the trader has taken it."""


class CancelOrders(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """One order, all in a market, or all of the account's. The reply is `Cancelling`."""

    account: AccountName
    client_id: ClientId | None = None
    market: Id | None = None


class AccountsRequest(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    account: AccountName | None = None
    fills: Annotated[int, Meta(ge=0, le=200)] = 20


class Order(Struct, frozen=True, kw_only=True, tag="order", gc=False):
    """An order as it now stands."""

    account: str
    client_id: str
    mode: Mode
    source: str
    market: str
    slug: str
    token: str
    outcome: str
    side: Side
    time_in_force: TimeInForce
    price: Decimal
    size: Decimal
    """For an order with an `amount`: the shares that it buys at `price`."""
    amount: Decimal | None = None
    post_only: bool = False
    expires_ms: int | None = None
    state: OrderState = "sent"
    reason: str | None = None
    filled: Decimal = Decimal(0)
    notional: Decimal = Decimal(0)
    """The sum of price times size over its fills."""
    fees: Decimal = Decimal(0)
    venue_id: str | None = None
    created_us: int
    updated_us: int

    @property
    def id(self) -> str:
        return f"{self.account}/{self.client_id}"

    @property
    def is_open(self) -> bool:
        """It may yet fill."""
        return self.state not in FINAL_STATES

    @property
    def remaining(self) -> Decimal:
        return max(self.size - self.filled, Decimal(0))


class Fill(Struct, frozen=True, kw_only=True, tag="fill", gc=False):
    id: str
    account: str
    client_id: str
    mode: Mode
    market: str
    slug: str
    token: str
    outcome: str
    side: Side
    price: Decimal
    size: Decimal
    fee: Decimal
    maker: bool
    at_us: int
    seq: int = 0
    """That of the message that announced it."""
    reversed: bool = False
    """Its settlement failed, and it is taken back. It may come again."""


class Payout(Struct, frozen=True, kw_only=True, tag="payout"):
    """A market's result is final, and the account's shares in it have been paid."""

    account: str
    mode: Mode
    market: str
    slug: str
    cost: Decimal
    payout: Decimal
    at_us: int
    correction: bool = False


class AccountPosition(Struct, frozen=True, kw_only=True):
    market: str
    slug: str
    token: str
    outcome: str
    size: Decimal
    cost: Decimal
    """With fees."""
    mark: Decimal | None
    """The midpoint of a live book, or null."""


class AccountReport(Struct, kw_only=True, tag="account"):
    account: str
    mode: Mode
    seq: int
    """That of the last message on the account's subject that this includes."""
    cash: Decimal
    available: Decimal
    """`cash` less the most that open orders can cost."""
    realised: Decimal
    fees: Decimal
    marked: Decimal | None
    """`realised`, plus the positions at their marks less their cost. Null while one has no mark."""
    worst_case: Decimal
    positions: list[AccountPosition]
    orders: list[Order]
    """The open ones."""
    fills: list[Fill]
    """The latest, newest first."""


class Accounts(Struct, tag="accounts"):
    accounts: list[AccountReport]


class Cancelling(Struct, tag="cancelling"):
    """The orders whose cancellation has been sent. They can still fill until their state says otherwise."""

    client_ids: list[str]


class AccountUpdate(Struct, kw_only=True, tag="account_update"):
    """One stored change to an account, on `pm.v1.account.<name>`."""

    source: str
    account: str
    seq: int
    """Rises by one. After a skip, ask for the account again."""
    cash: Decimal
    realised: Decimal
    order: Order | None = None
    fill: Fill | None = None
    payout: Payout | None = None
    position: AccountPosition | None = None
    """That of the fill's token, after it."""
