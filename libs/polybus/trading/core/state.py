"""What one engine's journal folds to, in the form that is stored as a snapshot."""

from decimal import Decimal
from typing import Any

from msgspec import Struct, field

from polybus.book.money import ZERO
from polybus.exchange.executor import Signed
from polybus.trading.core.positions import EventPosition, Lot, PaidMarket
from polybus.trading.core.retired_ids import RetiredIds
from polybus.wire.accounts import Conversion, Fill, Mode, Order, Session
from polybus.wire.history import FillRow, Row
from polybus.wire.market import Fee, Market


class OrderRecord(Struct, kw_only=True, omit_defaults=True):
    order: Order
    digest: str
    """Of the request, to tell a retry from another order with the same id."""
    group: str
    event: str
    exclusive: bool
    fee: Fee | None = None
    rebate_rate: str | None = None
    record: Market | None = None
    """Kept while the order is open, like `signed`."""
    signed: Signed | None = None
    session: Session | None = None
    cancel_reason: str | None = None
    is_reserved: bool = False
    """What is left of it counts against the limits: while it is open, and while more fills could be reported."""
    fills: dict[str, FillRow] = {}


class ConversionRecord(Struct, kw_only=True, omit_defaults=True):
    conversion: Conversion
    digest: str = ""
    """Of the request, to tell a retry from another conversion with the same id."""
    record: Market | None = None
    """Kept while it is open."""
    transaction: str | None = None
    """None while it waits for its turn."""


class TransactionRecord(Struct, kw_only=True, omit_defaults=True):
    """One that may have been sent."""

    conversions: list[str]
    expires_us: int
    """The venue cannot carry it out after this."""
    venue_id: str | None = None


class Winnings(Struct, kw_only=True, omit_defaults=True):
    """What an account's shares in a resolved market were paid, until the wallet has redeemed them."""

    record: Market
    since_us: int
    cash: Decimal = ZERO
    shares: dict[str, Decimal] = {}
    """Those that pay something, by token."""
    failures: int = 0
    failed_us: int = 0


class AccountState(Struct, kw_only=True):
    opened_us: int
    budget: Decimal = ZERO
    asked_budget: Decimal | None = None
    """The last `cash` that its bot gave."""
    cash: Decimal = ZERO
    cancel_after_secs: float | None = None
    """For orders without a session."""
    halt_reason: str | None = None
    seq: int = 0
    realised: Decimal = ZERO
    fees: Decimal = ZERO
    closed_loss: Decimal = ZERO
    """What events in which it has nothing left have added to its loss today."""
    deepest_loss: Decimal = ZERO
    """The most that its loss has been today."""
    events: dict[str, EventPosition] = {}
    paid_markets: dict[str, PaidMarket] = field(default_factory=dict, name="settlements")
    """The latest, by market."""
    fills: list[Fill] = []
    """The latest, oldest first."""
    winnings: dict[str, Winnings] = {}
    """By market."""
    due: Decimal = ZERO
    """Their sum."""
    rebates: Decimal = ZERO
    rewards: Decimal = ZERO
    """An estimate, like `rebates`."""

    @property
    def lots(self) -> dict[str, Lot]:
        """Those that have shares, by token."""
        return {token: lot for position in self.events.values() for token, lot in position.lots.items() if lot.size}


class Transfer(Struct, array_like=True):
    """What a confirmed fill or conversion has added to the wallet."""

    at_us: int
    token: str
    cash: Decimal
    shares: Decimal


class WalletState(Struct):
    """The wallet at the venue that the accounts share."""

    venue: str
    address: str
    cash: Decimal | None = None
    """What it should hold once every confirmed fill shows in it. None until it has been read."""
    recent: list[Transfer] = []
    """Those that may not show in a read yet, oldest first."""
    outside_shares: dict[str, Decimal] = {}
    """Shares that belong to no account, by token, as an operator has accepted them."""
    shortfalls: dict[str, str] = {}
    """What is missing from it, in words, by token or `cash`. Any of them halts trading."""
    accepted_us: int = 0
    """When its cash was first read, or last accepted by an operator."""
    outside_splits: dict[str, int] = {}
    """The latest that were booked, by the venue's id, each with its time."""


class LedgerState(Struct, kw_only=True):
    mode: Mode
    """A label for orders and reports."""
    archives_orders: bool = False
    """The history keeps how each order ended."""
    halt_reason: str | None = None
    accounts: dict[str, AccountState] = {}
    open: dict[str, OrderRecord] = {}
    watched: dict[str, OrderRecord] = {}
    """Ended orders of which the executor may report more. They stay until it says otherwise, however many they are."""
    closed: dict[str, OrderRecord] = {}
    """The latest orders after that."""
    retired: RetiredIds = field(default_factory=RetiredIds)
    conversions: dict[str, ConversionRecord] = {}
    """The open ones, oldest first."""
    ended_conversions: dict[str, ConversionRecord] = {}
    """The latest."""
    transactions: dict[str, TransactionRecord] = {}
    day: int = 0
    """Days since 1970, in UTC."""
    unassigned_loss: Decimal = ZERO
    """A part of today's loss that belongs to no present account."""
    deepest_loss: Decimal = ZERO
    """The most that the loss of all accounts has been today."""
    wallet: WalletState | None = None
    sources: list[str] = []
    unarchived: list[Row] = []
    """Rows that are not known to be in the history yet, oldest first."""


def remember(memory: dict[str, Any], name: str, value: object, most: int) -> str | None:
    """Returns the name that was forgotten to make room, if any."""
    memory[name] = value
    if len(memory) <= most:
        return None
    oldest = next(iter(memory))
    del memory[oldest]
    return oldest
