"""What the journal folds to, in the form that is stored as a snapshot, and its migration from version 1."""

from decimal import Decimal
from typing import Final

import msgspec
from msgspec import Struct, field

from polybus.book.money import ZERO, total
from polybus.exchange.executor import Signed
from polybus.trading.positions import EventPosition, Lot, Settlement
from polybus.wire.accounts import Fill, Mode, Order
from polybus.wire.ids import canonical_id
from polybus.wire.market import Fee, Market
from polybus.wire.orders import Approved, OrderMessage, Sent

VERSION: Final = 2
STRATEGY_ACCOUNTS: Final[dict[Mode, str]] = {"paper": "strategies", "live": "strategies-live"}

Used = dict[str, dict[str, dict[str, Decimal]]]
"""Shares by market, token and ask price."""


class OrderRecord(Struct, omit_defaults=True):
    order: Order
    digest: str
    group: str
    event: str
    exclusive: bool
    record: Market | None
    """Kept while the order is open."""
    basket: str | None = None
    signed: Signed | None = None
    cancel_reason: str | None = None
    fills: dict[str, Fill] = {}
    fee: Fee | None = None
    """Kept once a live order has ended, for a fill that is reported late."""


class AccountState(Struct):
    mode: Mode
    cash: Decimal
    cancel_after_secs: float | None = None
    seq: int = 0
    realised: Decimal = ZERO
    fees: Decimal = ZERO
    events: dict[str, EventPosition] = {}
    settlements: dict[str, Settlement] = {}
    """The latest, by market."""
    fills: list[Fill] = []
    """The latest, oldest first."""

    @property
    def lots(self) -> dict[str, Lot]:
        return {token: lot for position in self.events.values() for token, lot in position.lots.items()}

    def lot(self, token: str) -> Lot | None:
        return next((position.lots[token] for position in self.events.values() if token in position.lots), None)


class OpenBasket(Struct):
    decision: Approved | Sent
    orders: list[str] = []
    """One for each leg, and then those of repairs."""
    fills: list[Fill] = []
    refusal: str | None = None


class Day(Struct):
    number: int = 0
    start: Decimal = ZERO
    """The worst-case profit from which the day's loss is measured."""
    deepest_loss: Decimal = ZERO


class LedgerState(Struct, kw_only=True):
    halt_reason: str | None = None
    accounts: dict[str, AccountState] = {}
    open: dict[str, OrderRecord] = {}
    closed: dict[str, OrderRecord] = {}
    """The latest."""
    retired: dict[str, bool] = {}
    """Digests of the ids of orders before those."""
    days: dict[Mode, Day] = field(default_factory=lambda: {"paper": Day(), "live": Day()})
    wallet: tuple[str, str] | None = None
    """The venue and the address with which the live accounts trade."""
    sources: list[str] = []
    used: Used = {}
    baskets: dict[str, OpenBasket] = {}
    decided: dict[str, int] = {}
    """When each recent opportunity was decided, by id."""
    unfinished: dict[str, int] = {}
    """When each decided opportunity that was not seen to vanish was last heard of, by key."""
    counts: dict[str, int] = {}
    history: list[OrderMessage] = []
    history_length: int = 0
    """Messages ever put in `history`."""


class _Version1(Struct, kw_only=True):
    halt_reason: str | None = None
    sources: list[str] = []
    counts: dict[str, int] = {}
    entries: int = 0
    realised: Decimal = ZERO
    fees: Decimal = ZERO
    day: int = 0
    day_start: Decimal = ZERO
    day_deepest_loss: Decimal = ZERO
    holdings: dict[str, EventPosition] = {}
    pending: dict[str, Approved] = {}
    taken: Used = {}
    decided: dict[str, int] = {}
    unfinished: dict[str, int] = {}


def from_version_1(state: bytes, history: list[bytes]) -> LedgerState:
    """Its positions become the strategies' paper account, under the canonical ids of their markets."""
    old = msgspec.json.decode(state, type=_Version1)
    events = {event if held.exclusive else canonical_id(event): held for event, held in old.holdings.items()}
    for position in events.values():
        position.contenders = position.contenders and list(map(canonical_id, position.contenders))
        for lot in position.lots.values():
            lot.market = canonical_id(lot.market)
    cash = old.realised - total(position.cost for position in events.values())
    account = AccountState("paper", cash, realised=old.realised, fees=old.fees, events=events)
    return LedgerState(
        halt_reason=old.halt_reason,
        accounts={STRATEGY_ACCOUNTS["paper"]: account},
        days={"paper": Day(old.day, old.day_start, old.day_deepest_loss), "live": Day()},
        sources=old.sources,
        used={canonical_id(market): used for market, used in old.taken.items()},
        baskets={name: OpenBasket(approved) for name, approved in old.pending.items()},
        decided=old.decided,
        unfinished=old.unfinished,
        counts=old.counts,
        history=[msgspec.json.decode(entry, type=tuple[int, OrderMessage])[1] for entry in history],
        history_length=old.entries,
    )
