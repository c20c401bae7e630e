"""Rows for the history's tests."""

from contextlib import closing
from decimal import Decimal

from msgspec.structs import replace

from polybus.history.reading import all_pages
from polybus.history.store import FILE_NAME, History
from polybus.wire.accounts import Conversion, Order
from polybus.wire.history import AdjustmentRow, ConversionRow, FillRow, HistoryRequest, OrderRow, PayoutRow

JULY_4_US = 1_783_123_200_000_000
"""2026-07-04T00:00:00Z"""
DAY_US = 86_400_000_000
TOKEN = "71321045679252212594626385532706912750332728571942532289631379312455583992563"
MARKET = {"market": "0x5f65", "slug": "rain-in-london"}
SHARES = MARKET | {"token": TOKEN, "outcome": "Yes"}


def fill(key="f1", **changes):
    row = FillRow(
        key=key,
        at_us=JULY_4_US,
        mode="live",
        account="maker",
        id=key,
        client_id="c1",
        side="BUY",
        size=Decimal("10.5"),
        price=Decimal("0.40"),
        notional=Decimal("4.2"),
        fee=Decimal("0.000001"),
        maker=True,
        status="confirmed",
        venue_order_id="0xab",
        venue_trade_id="28c4d2eb",
        transaction="0xcd",
        seqs=(3,),
        **SHARES,
    )
    return replace(row, **changes)


def payout(key="p1", **changes):
    amounts = {"size": Decimal("10.5"), "cost": Decimal("4.200001"), "payout": Decimal("10.5")}
    row = PayoutRow(
        key=key,
        at_us=JULY_4_US,
        mode="live",
        account="maker",
        winner="Yes",
        correction=False,
        seq=9,
        **amounts,
        **MARKET,
    )
    return replace(row, **changes)


def conversion(key="m1", account="maker", **changes):
    ended = Conversion(
        account=account,
        client_id="m1",
        mode="live",
        source="venue",
        kind="merge",
        size=Decimal("10.5"),
        cash=Decimal("10.5"),
        cost=Decimal("10.290001"),
        state="confirmed",
        transaction="0xef",
        created_us=JULY_4_US - 1,
        updated_us=JULY_4_US,
        seq=7,
        **MARKET,
    )
    return ConversionRow(key=key, at_us=JULY_4_US, mode="live", account=account, conversion=replace(ended, **changes))


def order(key="o1", account="maker", **changes):
    ended = Order(
        account=account,
        client_id="c1",
        mode="live",
        source="venue",
        side="BUY",
        time_in_force="GTC",
        price=Decimal("0.4"),
        size=Decimal(20),
        state="cancelled",
        reason="requested",
        cancel_requested=True,
        filled=Decimal("10.5"),
        notional=Decimal("4.2"),
        venue_id="0xab",
        created_us=JULY_4_US - 1,
        updated_us=JULY_4_US,
        **SHARES,
    )
    return OrderRow(key=key, at_us=JULY_4_US, mode="live", account=account, order=replace(ended, **changes))


def adjustment(key="a1", **changes):
    row = AdjustmentRow(key=key, at_us=JULY_4_US, mode="live", account=None, kind="withdrawal", cash=Decimal("-25.5"))
    return replace(row, **changes)


ONE_OF_EACH = {
    "fills": fill(),
    "payouts": payout(),
    "conversions": conversion(),
    "orders": order(),
    "adjustments": adjustment(),
}
"""What version-1.sqlite3 holds."""


def save(data_dir, rows):
    with closing(History(data_dir / FILE_NAME)) as history:
        history.write(rows)


def read(history, **fields):
    request = HistoryRequest(**fields)
    return [row for rows in all_pages(history.page(request), request, history.page) for row in rows]


def keys(history, **fields):
    return [row.key for row in read(history, **fields)]
