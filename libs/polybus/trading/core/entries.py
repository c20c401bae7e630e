"""The entries of an engine's journal. Each is a fact, so that folding them needs no settings and no clock."""

from decimal import Decimal

from polybus.exchange.executor import FillReport, Signed
from polybus.exchange.transactions import ListedSplit, TransactionChanged
from polybus.trading.journal import JournalEntry
from polybus.wire.accounts import Conversion, Order, OrderState, Session
from polybus.wire.history import AdjustmentKind
from polybus.wire.market import Market


class AccountOpened(JournalEntry, frozen=True):
    account: str
    at_us: int


class SilenceSet(JournalEntry, frozen=True):
    """For the account's orders without a session."""

    account: str
    cancel_after_secs: float | None


class BudgetSet(JournalEntry, frozen=True):
    account: str
    budget: Decimal
    asked: Decimal | None
    at_us: int


class AccountDeleted(JournalEntry, frozen=True):
    account: str
    at_us: int


class OrderPlaced(JournalEntry, frozen=True):
    order: Order
    record: Market
    digest: str
    session: Session | None = None
    contenders: list[str] | None = None
    """Markets of the order's event, of which one is certain to resolve to Yes."""


class OrderSigned(JournalEntry, frozen=True):
    signed: Signed


class OrderChanged(JournalEntry, frozen=True):
    order: str
    state: OrderState
    at_us: int
    reason: str | None = None
    detail: str | None = None
    may_fill: bool = False


class CancelRequested(JournalEntry, frozen=True):
    order: str
    reason: str
    at_us: int


class FillChanged(JournalEntry, frozen=True):
    """One step in the table of `fill_states`."""

    fill: FillReport
    at_us: int


class OrdersReleased(JournalEntry, frozen=True):
    orders: list[str]


class OrdersClosed(JournalEntry, frozen=True):
    """They are no longer watched."""

    orders: list[str]


class ConversionAsked(JournalEntry, frozen=True):
    conversion: Conversion
    record: Market
    digest: str = ""


class ConversionWithdrawn(JournalEntry, frozen=True):
    """It has failed before it was part of a transaction."""

    conversion: str
    reason: str
    detail: str
    at_us: int


class ConversionFound(JournalEntry, frozen=True):
    """A merge or a redemption that was made outside polybus."""

    conversion: Conversion


class TransactionBegun(JournalEntry, frozen=True):
    """Once this is stored, the transaction may have been sent."""

    transaction: str
    conversions: list[str]
    expires_us: int


class TransactionReported(JournalEntry, frozen=True):
    change: TransactionChanged
    at_us: int


ConversionEntry = ConversionAsked | ConversionWithdrawn | ConversionFound | TransactionBegun | TransactionReported


class RewardsEstimated(JournalEntry, frozen=True):
    amounts: dict[str, Decimal]
    """For one minute, by account."""


class MarketPaid(JournalEntry, frozen=True):
    record: Market
    at_us: int


class MarketEnded(JournalEntry, frozen=True):
    market: str
    ended: bool


class HaltChanged(JournalEntry, frozen=True):
    reason: str | None
    account: str | None = None


class DayBegun(JournalEntry, frozen=True):
    day: int


class WalletChosen(JournalEntry, frozen=True):
    venue: str
    address: str


class WalletCashSet(JournalEntry, frozen=True):
    cash: Decimal
    at_us: int
    kind: AdjustmentKind | None = None
    """None for the first read."""


class OutsideSplitFound(JournalEntry, frozen=True):
    """Its shares belong to no account."""

    split: ListedSplit
    at_us: int


class ShortfallChanged(JournalEntry, frozen=True):
    asset: str
    detail: str | None


class SharesWrittenOff(JournalEntry, frozen=True):
    """An operator has accepted that the wallet does not have them."""

    account: str
    token: str
    size: Decimal
    at_us: int


class OutsideSharesSet(JournalEntry, frozen=True):
    token: str
    size: Decimal
    at_us: int


class RowsArchived(JournalEntry, frozen=True):
    """The oldest so many are in the history."""

    count: int


Entry = (
    AccountOpened
    | SilenceSet
    | BudgetSet
    | AccountDeleted
    | OrderPlaced
    | OrderSigned
    | OrderChanged
    | CancelRequested
    | FillChanged
    | OrdersReleased
    | OrdersClosed
    | ConversionEntry
    | RewardsEstimated
    | MarketPaid
    | MarketEnded
    | HaltChanged
    | DayBegun
    | WalletChosen
    | WalletCashSet
    | OutsideSplitFound
    | ShortfallChanged
    | SharesWrittenOff
    | OutsideSharesSet
    | RowsArchived
)
