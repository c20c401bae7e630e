"""Accounts and their orders: the requests on `pm.v1.trading`, and the messages on `pm.v1.account`."""

from decimal import Decimal
from typing import Annotated, Final, Literal

from msgspec import Meta, Struct

from polybus.wire.subjects import PREFIX

OPEN_ACCOUNT: Final = f"{PREFIX}.trading.open"
PLACE: Final = f"{PREFIX}.trading.place"
PLACE_BATCH: Final = f"{PREFIX}.trading.batch"
CANCEL: Final = f"{PREFIX}.trading.cancel"
MERGE: Final = f"{PREFIX}.trading.merge"
SPLIT: Final = f"{PREFIX}.trading.split"
GET_ACCOUNTS: Final = f"{PREFIX}.get.accounts"
DELETE_ACCOUNT: Final = f"{PREFIX}.ctl.delete"

MAX_BATCH: Final = 40
MAX_OPEN_ORDERS: Final = 500
UNKNOWN_ACCOUNT: Final = "unknown_account"

Mode = Literal["paper", "live"]
Side = Literal["BUY", "SELL"]
TimeInForce = Literal["GTC", "GTD", "FOK", "FAK"]
OrderState = Literal["sent", "open", "partly_filled", "unknown", "filled", "cancelled", "expired", "rejected"]
FINAL_STATES: Final = frozenset({"filled", "cancelled", "expired", "rejected"})
FillStatus = Literal["matched", "confirmed", "failed", "failed_for_good"]
FILL_STATUS_RANKS: Final[dict[FillStatus, int]] = {"matched": 0, "failed": 1, "failed_for_good": 2, "confirmed": 3}
"""The status of a fill only ever moves to a higher rank."""
ConversionKind = Literal["merge", "split", "redeem"]
ConversionState = Literal["sent", "unknown", "confirmed", "failed"]
RefusalKind = Literal["refused", "rejected"]
LimitName = Literal["max_trade_cost", "max_event_cost", "max_total_cost", "max_daily_loss"]

ACCOUNT_NAME: Final = r"^[a-z0-9][a-z0-9_-]{0,39}(?!\n)$"
AccountName = Annotated[str, Meta(pattern=ACCOUNT_NAME)]
ClientId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:-]{1,64}(?!\n)$")]
Id = Annotated[str, Meta(min_length=1, max_length=200)]
Timestamp = Annotated[int, Meta(ge=0, lt=2**53)]
SilenceSecs = Annotated[float, Meta(gt=0, le=86_400)]


def account_subject(name: str = "*") -> str:
    return f"{PREFIX}.account.{name}"


class Session(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """One connection to an account. The orders that it places are cancelled when it falls silent.

    Requests that name no session share one, whose `cancel_after_secs` is that of the account's last opening.
    """

    id: ClientId
    cancel_after_secs: SilenceSecs | None = 5.0
    """Null keeps its orders."""


class OpenAccount(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """Makes the account if it is new. Repeat it as a heartbeat. The reply is an `AccountReport`."""

    account: AccountName
    cash: Decimal | None = None
    """The account's budget. A new value moves its cash by the difference. A configured budget caps it."""
    cancel_after_secs: SilenceSecs | None = 5.0
    """Orders without a session are cancelled once no request without one has come for this long. Null keeps them."""
    session: Session | None = None
    heartbeat: bool = False
    """`cash` counts only if the account has to be made again, or two programs would change it back and forth."""
    stalled: bool = False
    """The program has stopped reading its events, so its session's orders are cancelled as if it were silent."""


class OrderTerms(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """One order of a batch."""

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
    expires_ms: Timestamp | None = None
    """For GTD. The venue wants it 180 s ahead, and ends the order 60 s before it."""
    source: Id | None = None
    """That of the prices that it was decided on. The order is refused if the market's book has another."""


class PlaceOrder(OrderTerms, kw_only=True):
    """The reply is the `Order`, once it is stored. A repeat with the same `client_id` places nothing."""

    account: AccountName
    session: Session | None = None
    send_by_us: Timestamp | None = None
    """It is not sent after this time. Nor is it sent later than 2 s after the trader has taken it."""

    def as_batch(self) -> "PlaceBatch":
        terms = OrderTerms(**{name: getattr(self, name) for name in OrderTerms.__struct_fields__})
        return PlaceBatch(account=self.account, orders=[terms], session=self.session, send_by_us=self.send_by_us)


class PlaceBatch(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """Orders that pass the checks together or not at all. The reply is `Placed`. A repeat places nothing."""

    account: AccountName
    orders: Annotated[list[OrderTerms], Meta(min_length=1, max_length=MAX_BATCH)]
    session: Session | None = None
    send_by_us: Timestamp | None = None
    """They are not sent after this time. Nor are they sent later than 2 s after the trader has taken them."""


class CancelOrders(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """One order, several, all in a market, or all of the account's. The reply is `Cancelling`."""

    account: AccountName
    client_id: ClientId | None = None
    client_ids: Annotated[list[ClientId], Meta(min_length=1, max_length=MAX_OPEN_ORDERS)] | None = None
    market: Id | None = None
    session: Session | None = None
    only_session: bool = False
    """Leave the orders that other sessions placed."""


class Convert(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """A merge or a split. The reply is the `Conversion`, once it is stored. A repeat does nothing."""

    account: AccountName
    client_id: ClientId
    market: Id
    size: Decimal | None = None
    """Pairs, each of which is worth $1. A merge without it takes all that are free."""
    source: Id | None = None
    """That of the prices that it was decided on. It is refused if the market has another."""
    send_by_us: Timestamp | None = None
    """It is refused if the trader gets it after this time."""


class DeleteAccount(Struct, forbid_unknown_fields=True, kw_only=True):
    """Removes a paper account with its positions. The reply is its last `AccountReport`."""

    account: AccountName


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
    detail: str | None = None
    """More about the `reason`, such as the venue's own words."""
    cancel_requested: bool = False
    """Its cancel has been asked for. It can still fill until its state is final."""
    filled: Decimal = Decimal(0)
    notional: Decimal = Decimal(0)
    """The sum of price times size over its fills."""
    fees: Decimal = Decimal(0)
    venue_id: str | None = None
    created_us: int
    updated_us: int

    @property
    def id(self) -> str:
        """The account's name and the `client_id`, which together are unique."""
        return f"{self.account}/{self.client_id}"

    @property
    def is_open(self) -> bool:
        """It may yet fill."""
        return self.state not in FINAL_STATES

    @property
    def remaining(self) -> Decimal:
        """The shares that have not filled."""
        return max(self.size - self.filled, Decimal(0))


class Fill(Struct, frozen=True, kw_only=True, tag="fill", gc=False):
    """A trade of one of an account's orders."""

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
    """It failed on chain, and it is taken back. It may come again."""
    status: FillStatus = "confirmed"
    """A live fill is `matched` until it is confirmed on chain. No message announces that."""
    notional: Decimal = Decimal(0)
    """The money that it moved before the fee, in whole millionths."""
    venue_trade_id: str | None = None
    transaction: str | None = None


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
    size: Decimal = Decimal(0)
    """The shares that were paid, of all outcomes."""
    winner: str | None = None
    """The name of the outcome that pays 1. A split result has none."""
    seq: int = 0
    """That of the message that announced it."""


class Conversion(Struct, frozen=True, kw_only=True, tag="conversion"):
    """Shares turned into cash or the reverse, without a trade: a merge, a split or a redemption, as it now stands."""

    account: str
    client_id: str
    mode: Mode
    source: str
    kind: ConversionKind
    market: str
    slug: str
    size: Decimal
    """Pairs, or the winning shares of a redemption."""
    cash: Decimal
    """What it adds to the wallet once it is confirmed. That of a split is negative."""
    cost: Decimal = Decimal(0)
    """Of a confirmed merge: what its shares had cost."""
    state: ConversionState = "sent"
    reason: str | None = None
    detail: str | None = None
    outside: bool = False
    """The wallet's owner or the venue made it, and not polybus."""
    token: str | None = None
    """Set if a merge made outside took only this outcome's shares from the account, and the others from another."""
    transaction: str | None = None
    """Its hash on chain, if that is known."""
    created_us: int
    updated_us: int
    seq: int = 0
    """That of the message that announced this state."""

    @property
    def id(self) -> str:
        """The account's name and the `client_id`, which together are unique."""
        return f"{self.account}/{self.client_id}"

    @property
    def is_open(self) -> bool:
        """It may yet be confirmed."""
        return self.state in ("sent", "unknown")


class Estimates(Struct, frozen=True, kw_only=True):
    """What the venue may pay a maker besides the spread, in dollars. They are in no profit, cash or limit."""

    rebates: Decimal = Decimal(0)
    rewards: Decimal = Decimal(0)


class Limits(Struct, frozen=True, kw_only=True):
    """The four limits on money, in dollars. Null sets none."""

    max_trade_cost: Decimal | None = None
    max_event_cost: Decimal | None = None
    max_total_cost: Decimal | None = None
    max_daily_loss: Decimal | None = None


class LimitUse(Struct, frozen=True, kw_only=True):
    """One limit of an account, or of all accounts of its mode together."""

    scope: Literal["account", "mode"]
    name: LimitName
    limit: Decimal | None
    used: Decimal
    """By the largest open purchase, the fullest event, all positions and orders, or today's loss with what open orders
    can add to it."""


class RefusalCount(Struct, frozen=True, kw_only=True):
    """How often an account has met one cause, since the acting trader took the lead."""

    account: str
    kind: RefusalKind
    """A request is `refused` by an error in reply, and `rejected` after it was accepted."""
    code: str
    count: int
    last_us: int


class RefusedRequest(Struct, frozen=True, kw_only=True):
    account: str
    kind: RefusalKind
    request: str
    """`order`, `batch`, `merge`, `split` or `redeem`."""
    code: str
    detail: str
    at_us: int


class Block(Struct, frozen=True, kw_only=True):
    """Something that refuses new orders: in a whole mode, or only in one `account` or `market`."""

    mode: Mode
    code: str
    """That of the refusals."""
    cause: str
    remedy: str
    """What ends it."""
    account: str | None = None
    market: str | None = None

    def __str__(self) -> str:
        return f"{self.cause} ({self.remedy})"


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
    """`cash`, less what open orders can cost and what is unconfirmed or due. Live, at most what the wallet has free."""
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
    budget: Decimal = Decimal(0)
    """The money that the account was given. `cash` is this, plus what it has received, less what it has paid."""
    limits: Limits = Limits()
    """Its own, from the configuration. Those of its mode apply too."""
    daily_loss: Decimal = Decimal(0)
    at_risk: Decimal = Decimal(0)
    """The most that open orders can add to `daily_loss`."""
    halt_reason: str | None = None
    """Why the account or its mode is halted."""
    note: str | None = None
    """In the reply to an opening: what became of its `cash`, if that changed the budget or could not."""
    due: Decimal = Decimal(0)
    """The part of `cash` that is winnings which have not been redeemed yet."""
    conversions: list[Conversion] = []
    """The open ones."""
    may_fill: list[Order] = []
    """Live orders that have ended, of which a fill could still be reported."""
    estimates: Estimates = Estimates()
    limit_use: list[LimitUse] = []
    """Its own four limits, then its mode's. This and the refusals are only in the reply to `get.accounts`."""
    refusals: list[RefusalCount] = []
    latest_refusals: list[RefusedRequest] = []
    """Newest first: up to ten if the request names the account, else one."""


class Accounts(Struct, tag="accounts"):
    accounts: list[AccountReport]


class Placed(Struct, tag="placed"):
    """The orders of a batch, in the order of the request."""

    orders: list[Order]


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
    """That of the token whose shares a fill or an adjustment changed, after it."""
    unpaid: list[AccountPosition] = []
    """With a payout: the market's shares that stay unpaid until their purchase is confirmed."""
    due: Decimal = Decimal(0)
    conversion: Conversion | None = None
    converted: list[AccountPosition] = []
    """With a confirmed merge or split: the positions that it changed, after it."""
    may_fill: Order | None = None
    """A live order that has ended, of which a fill could still be reported."""
    released: str | None = None
    """The `client_id` of such an order, once it can have no more fills."""
