"""Messages on `pm.v1.order`, and the trader's requests and replies."""

from typing import Annotated, Final, Literal

from msgspec import Meta, Struct

from polybus.wire.accounts import (
    AccountName,
    Block,
    Estimates,
    Limits,
    LimitUse,
    Mode,
    Order,
    RefusalCount,
    RefusedRequest,
    Side,
)
from polybus.wire.arb import Leg
from polybus.wire.books import Level
from polybus.wire.subjects import PREFIX

GET_LEDGER: Final = f"{PREFIX}.get.ledger"
MAX_PAGE: Final = 1000
MAX_REASON: Final = 200


class _OfOrder(Struct, frozen=True, kw_only=True):
    source: str
    id: str
    """That of the opportunity: each is decided once."""
    strategy: str
    group: str
    sent_us: int
    mode: Mode = "paper"


class _Sized(_OfOrder, frozen=True, kw_only=True):
    reason: str
    """`within_limits`, or what made it smaller than the opportunity."""
    detail: str
    basket: str | None
    exhaustive: bool
    legs: list[Leg]
    size: str
    cost: str
    fees: str
    max_cost: str
    """With fees, if every share is bought at its limit price."""
    payout: str
    profit: str
    expires_us: int


class Approved(_Sized, frozen=True, kw_only=True, tag="approved"):
    """Buy `size` shares of every leg, unless `expires_us` has passed. polybus itself does so only on paper."""


class Sent(_Sized, frozen=True, kw_only=True, tag="sent"):
    """polybus is sending these legs to the venue itself. Nothing else may."""


class Rejected(_OfOrder, frozen=True, kw_only=True, tag="rejected"):
    reason: str
    detail: str


class LegFill(Struct, frozen=True, kw_only=True):
    """What became of one leg. It has a `reason` if `size` is less than the leg's."""

    market: str
    slug: str
    token: str
    outcome: str
    side: Side = "BUY"
    size: str = "0"
    levels: list[Level] = []
    cost: str = "0"
    fee: str = "0"
    reason: str | None = None
    epoch: int | None = None
    seq: int | None = None


class Executed(_OfOrder, frozen=True, kw_only=True, tag="executed"):
    """The result of a basket, after any repair."""

    result: Literal["filled", "partial", "killed"]
    """Of the first try."""
    fills: list[LegFill]
    repair: Literal["completed", "unwound", "failed"] | None = None
    """What was done about legs that filled unequally."""
    repairs: list[LegFill] = []
    cost: str
    """Purchases less sales."""
    fees: str
    payout: str
    """The least that the filled legs pay."""
    profit: str
    """In that worst case. Below zero, it is the exposure that failed legs left."""


class Settled(Struct, frozen=True, kw_only=True, tag="settled"):
    """A resolved market paid out."""

    source: str
    group: str
    market: str
    slug: str
    winner: str | None
    cost: str
    """With fees."""
    payout: str
    profit: str
    sent_us: int
    mode: Mode = "paper"
    correction: bool = False
    """The venue changed a result that was paid out. `payout` is the difference, and may be negative."""


OrderMessage = Approved | Sent | Rejected | Executed | Settled


class HaltRequest(Struct, forbid_unknown_fields=True):
    reason: Annotated[str, Meta(max_length=MAX_REASON)] = "halted by request"
    account: AccountName | None = None
    """Without one, all of them."""


class ResumeRequest(Struct, forbid_unknown_fields=True):
    account: AccountName | None = None
    """Without one, every halt ends, those of single accounts too."""


class Switch(Struct, tag="switch"):
    """The reply to `halt` and `resume`."""

    halted: bool
    reason: str | None
    breaker_tripped: bool
    stored: bool = True
    """False if Redis has not taken the halt yet. It is in force, and a restart would forget it."""
    cancelling: int = 0
    """Open orders whose cancellation has been sent, and is not confirmed yet."""
    live_orders: list[Order] = []
    """After `halt`, the live ones that were open, as they now stand. The venue has confirmed any that has ended."""
    may_arrive: list[Order] = []
    """Live orders that the venue has never shown, and that could still reach it and fill."""
    account: str | None = None
    """That of the request. The other fields then concern it alone."""
    blocks: list[Block] = []
    """All that refuses new orders now, halts included."""


class LedgerRequest(Struct, forbid_unknown_fields=True):
    orders: Annotated[int, Meta(ge=0, le=MAX_PAGE)] = 20
    """The most entries of the history to return. Fewer come if they would not fit in a reply."""
    before: Annotated[int, Meta(ge=0)] | None = None
    """The `next_before` of an earlier reply."""
    positions_from: Annotated[int, Meta(ge=0)] = 0
    """The `next_positions_from` of an earlier reply."""
    mode: Mode = "paper"
    account: AccountName | None = None
    """Only this account, whatever its mode."""


LEDGER_WITHOUT_ROWS: Final = LedgerRequest(orders=0, positions_from=2**31)
"""Asks for the totals, blocks and refusals alone."""


class Position(Struct, frozen=True, kw_only=True):
    account: str
    group: str
    market: str
    slug: str
    token: str
    outcome: str
    size: str
    cost: str
    """With fees."""
    ended: bool = False
    """The market has ended, and its result is not final yet."""


class LedgerReport(Struct, kw_only=True, tag="ledger"):
    """Totals and positions are of all accounts of one mode, counts of its strategies, and the history of both modes."""

    mode: Mode
    has_live: bool = False
    """There are live accounts too."""
    sources: list[str]
    """Of the prices that were traded on."""
    halted: bool
    halt_reason: str | None
    breaker_tripped: bool
    counts: dict[str, int]
    """`approved`, `rejected`, `filled`, `partial`, `killed` and `settled`, since the ledger began."""
    realised: str
    """Profit and loss of positions that were sold or paid out."""
    fees: str
    open_cost: str
    """What the open positions cost, with fees."""
    open_payout: str
    """The least that they pay."""
    exposure: str
    """The most that can be lost on events whose positions are not hedged."""
    at_risk: str
    """The most that open orders can add to `daily_loss`."""
    worst_case: str
    """`realised` plus `open_payout` less `open_cost`."""
    daily_loss: str
    """What today's trades can lose, plus what earlier positions have lost today. A day begins at midnight UTC."""
    positions: list[Position]
    orders: list[OrderMessage]
    """Newest first."""
    next_before: int | None = None
    next_positions_from: int | None = None
    account: str | None = None
    """That of the request."""
    limits: Limits = Limits()
    """Those in force for the mode, or the account's own."""
    blocks: list[Block] = []
    due: str = "0"
    """Winnings that have not been redeemed yet."""
    estimates: Estimates = Estimates()
    limit_use: list[LimitUse] = []
    """Of the mode's limits. For one account, its own come first."""
    refusals: list[RefusalCount] = []
    """Of the account, or of all accounts of both modes: the 200 most recent causes."""
    latest_refusals: list[RefusedRequest] = []
    """Up to ten, newest first."""
    low_wallet: str | None = None
    """Set while the wallet, and not a budget, is what keeps live accounts from buying."""
