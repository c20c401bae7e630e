"""What a trading engine asks of its executor, and what the executor reports back."""

from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple, Protocol

from msgspec import Struct

from polybus.exchange.transactions import SplitsRead, TransactionChanged, TransactionSender
from polybus.wire.accounts import Block, FillStatus, Order, OrderState
from polybus.wire.errors import RequestError
from polybus.wire.history import FillRow
from polybus.wire.market import Fee, Market


class Refusal(NamedTuple):
    code: str
    detail: str

    def error(self) -> RequestError:
        return RequestError(self.code, self.detail)


class Signed(Struct, frozen=True):
    """The order as the venue will get it. It is stored before `submit`, and never signed again."""

    order: str
    """`Order.id`, here and in the other reports."""
    venue_id: str
    payload: str


class StateChanged(Struct, frozen=True):
    order: str
    state: OrderState
    """`open`, `unknown` or a final one. Fills make an open order `partly_filled`."""
    reason: str | None = None
    detail: str | None = None
    may_fill: bool = False
    """With a final state: more fills could still be reported, so the order stays reserved until it is `Released`."""


class FillReport(Struct, frozen=True, omit_defaults=True):
    """A fill and its present status. Reports of one fill may repeat, and come in any order."""

    order: str
    id: str
    """Unique among all orders' fills."""
    status: FillStatus
    price: Decimal
    size: Decimal
    fee: Decimal
    maker: bool
    venue_trade_id: str | None = None
    transaction: str | None = None


class Released(Struct, frozen=True):
    """These ended orders can no longer fill."""

    orders: list[str]


class WatchEnded(Struct, frozen=True):
    """Nothing more will be reported of these ended orders. Until then, the ledger keeps every order that was signed."""

    orders: list[str]


class Balances(Struct, frozen=True):
    """A read of the wallet. Every fill that it can include has been reported before it, or is `in_doubt`."""

    age_us: int
    """The time since the read began."""
    cash: Decimal | None
    shares: Mapping[str, Decimal]
    """By token, for those that were asked for and could be read."""
    in_doubt: Sequence[str] = ()
    """Orders that have, or may have, fills whose figures could not be read. The balances can include those."""
    unreadable: Sequence[str] = ()
    """The other tokens that were asked for."""


class OutsidePurchase(Struct, frozen=True):
    """Someone else has bought with the wallet, which explains that much less cash in it."""

    most_cost: Decimal


OrderReport = Signed | StateChanged | FillReport | Released | WatchEnded
ExecutionReport = OrderReport | TransactionChanged | Balances | OutsidePurchase | SplitsRead
Reporter = Callable[[ExecutionReport], None]
LastCheck = Callable[[Order], Refusal | None]
"""Why a submitted order must not leave after all."""


class Placement(NamedTuple):
    order: Order
    record: Market
    signed: Signed | None = None


class InheritedOrder(NamedTuple):
    """An order from an earlier leader: one that is open, or that has ended and is still watched."""

    order: Order
    record: Market | None
    """None once it has ended."""
    fee: Fee | None
    fills: Sequence[FillRow]
    is_reserved: bool


class Executor(Protocol):
    """No call waits or raises. Whatever comes of one goes to the `Reporter`, during the call or later."""

    max_batch: int | None
    """The most orders that it can ever send together."""
    shows_in_book: bool
    """The market's book includes its resting orders."""

    @property
    def transactions(self) -> TransactionSender: ...

    def refusal(self, batch: Sequence[Placement]) -> Refusal | None:
        """Why these orders cannot all be sent now."""

    def blocks(self) -> list[Block]:
        """All that makes it refuse orders now."""

    def prepare(self, order: Order, record: Market) -> bool:
        """True if it can be submitted as it is. Otherwise a `Signed` or a rejection will be reported."""

    def submit(self, batch: Sequence[Placement], last_check: LastCheck) -> None:
        """Send all of them now, or none ever. They are stored, and `refusal` has just passed them.

        An executor that cannot write an order during this call asks `last_check` right before it does.
        """

    def cancel(self, orders: Sequence[Order]) -> None:
        """These were submitted, or given to `adopt`."""

    def adopt(self, orders: Sequence[InheritedOrder]) -> None:
        """The earlier leader may or may not have sent them. Never send one again."""

    def read_wallet(self, tokens: Sequence[str], *, at_once: bool) -> None:
        """Include these tokens in the next `Balances`. An executor without a wallet is never asked."""
