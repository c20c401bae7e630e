"""What the order manager asks of an executor, and what an executor reports back."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Protocol

from msgspec import Struct

from polybus.wire.accounts import Order, OrderState
from polybus.wire.market import Market


class Signed(Struct, frozen=True):
    """The order as the venue will get it. It is stored before `submit`, and never signed again."""

    order: str
    """`Order.id`, here and in the other reports."""
    venue_id: str
    payload: str


class StateChanged(Struct, frozen=True):
    """Report a final state only after all of the order's fills: until then, its worst case stays reserved."""

    order: str
    state: OrderState
    """`open`, `unknown` or a final one. Fills make an open order `partly_filled`."""
    reason: str | None = None


class Matched(Struct, frozen=True):
    """A fill. A repeat of it changes nothing. One for an order that was `rejected` is booked, and halts trading."""

    order: str
    id: str
    """Unique among all orders' fills."""
    price: Decimal
    size: Decimal
    fee: Decimal
    maker: bool


class MatchFailed(Struct, frozen=True):
    """A fill's settlement failed, so it is taken back. A later `Matched` with the same `id` books it again."""

    order: str
    id: str
    match: Matched | None = None
    """The fill, in case it was never reported. It stays reserved, since it can still be confirmed."""


class SaleConfirmed(Struct, frozen=True):
    """A live sale has settled. Until then its shares count against the limits, since they can come back."""

    order: str
    id: str


class Discrepancy(Struct, frozen=True):
    """The venue's account differs from the journal in a way that cannot be explained. It halts trading."""

    detail: str


ExecutionReport = Signed | StateChanged | Matched | MatchFailed | SaleConfirmed | Discrepancy
Reporter = Callable[[ExecutionReport], None]


class Executor(Protocol):
    """No call waits or raises. Whatever comes of one goes to the `Reporter`, during the call or later."""

    def refusal(self, record: Market, source: str) -> str | None:
        """Why no order may be sent now in this market, whose book has this `source`."""

    def prepare(self, order: Order, record: Market) -> bool:
        """True if it can be submitted as it is. Otherwise a `Signed` or a rejection will be reported."""

    def submit(self, order: Order, record: Market, signed: Signed | None) -> None:
        """Called at most once for an order, after it is stored and has passed the last checks. Send it now or never."""

    def cancel(self, orders: Sequence[Order]) -> None:
        """These were submitted, or given to `reconcile`."""

    def reconcile(self, orders: Sequence[tuple[Order, Market]]) -> None:
        """Take on the open orders of an earlier leader, which may or may not have sent them. Never send one again."""
