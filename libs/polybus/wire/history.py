"""The history of fills, payouts, conversions, live orders and adjustments, and the request that reads it."""

from decimal import Decimal
from typing import Annotated, Final, Literal

from msgspec import Meta, Struct

from polybus.wire.accounts import AccountName, Conversion, Fill, FillStatus, Mode, Order, Payout, Side, Timestamp
from polybus.wire.subjects import PREFIX

GET_HISTORY: Final = f"{PREFIX}.get.history"
MAX_ROWS: Final = 500

Table = Literal["fills", "payouts", "conversions", "orders", "adjustments"]
AdjustmentKind = Literal["budget", "deleted", "deposit", "withdrawal", "outside_trade", "outside_split", "shares"]


class _Row(Struct, frozen=True, kw_only=True, gc=False):
    key: str
    """Unique in its table. A row is written again under the same key when it changes."""
    at_us: int
    mode: Mode


class FillRow(_Row, frozen=True, kw_only=True, tag="fill_row"):
    """A fill, at the time of its match and with its latest status."""

    account: str
    id: str
    client_id: str
    market: str
    slug: str
    token: str
    outcome: str
    side: Side
    size: Decimal
    price: Decimal
    notional: Decimal
    """The money that it moved before the fee."""
    fee: Decimal
    maker: bool
    status: FillStatus
    venue_order_id: str | None = None
    venue_trade_id: str | None = None
    transaction: str | None = None
    seqs: tuple[int, ...] = ()
    """The account's messages that announced it. They alternate: booked, taken back, booked again."""

    def as_fill(self, seq: int, at_us: int, *, reversed: bool) -> Fill:
        """As one of those messages had it."""
        shared = {name: getattr(self, name) for name in _IN_FILL_AND_ROW}
        return Fill(seq=seq, at_us=at_us, reversed=reversed, **shared)


_IN_FILL_AND_ROW: Final = [name for name in Fill.__struct_fields__ if name not in ("seq", "at_us", "reversed")]


class PayoutRow(_Row, frozen=True, kw_only=True, tag="payout_row"):
    """What an account's shares in a resolved market were paid."""

    account: str
    market: str
    slug: str
    winner: str | None
    size: Decimal
    cost: Decimal
    payout: Decimal
    correction: bool
    seq: int
    """That of the account's message that announced it."""

    def as_payout(self) -> Payout:
        return Payout(**{name: getattr(self, name) for name in Payout.__struct_fields__})


class ConversionRow(_Row, frozen=True, kw_only=True, tag="conversion_row"):
    """How a merge, a split or a redemption ended, at the time of its end."""

    account: str
    conversion: Conversion


class OrderRow(_Row, frozen=True, kw_only=True, tag="order_row"):
    """How a live order ended, at the time of its placing. A fill that is reported after the end rewrites it."""

    account: str
    order: Order


class AdjustmentRow(_Row, frozen=True, kw_only=True, tag="adjustment_row"):
    """A change of cash or shares that no fill, payout or conversion of an account made."""

    account: str | None
    """Null for a change to the wallet that belongs to no account."""
    kind: AdjustmentKind
    cash: Decimal = Decimal(0)
    market: str | None = None
    slug: str | None = None
    token: str | None = None
    outcome: str | None = None
    size: Decimal = Decimal(0)
    """The change in the token's shares."""
    cost: Decimal = Decimal(0)
    """The change in what the account's shares cost."""


Row = FillRow | PayoutRow | ConversionRow | OrderRow | AdjustmentRow


class HistoryRequest(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """One page of a table, oldest first. The reply is a `HistoryPage`."""

    table: Table = "fills"
    account: AccountName | None = None
    from_us: Timestamp | None = None
    to_us: Timestamp | None = None
    """Rows of this time or later are left out."""
    after_seq: Timestamp | None = None
    """For one account's fills, payouts or conversions: only those that a message with a later `seq` announced."""
    cursor: Annotated[str, Meta(max_length=400)] | None = None
    """The `next_cursor` of the page before."""
    limit: Annotated[int, Meta(ge=1, le=MAX_ROWS)] = MAX_ROWS


class HistoryPage(Struct, kw_only=True, tag="history"):
    rows: list[Row]
    next_cursor: str | None = None
