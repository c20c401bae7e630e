"""The columns of the history as CSV and as data frames, and the cells that a row makes. There is no I/O here."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Final

from msgspec.structs import asdict

from polybus.book import spell
from polybus.recording.tables import Cells, Columns, columns
from polybus.wire.history import ConversionRow, FillRow, OrderRow, Row, Table

_FIRST: Final = columns("time", "time") | columns("text", "account mode")

COLUMNS: Final[dict[Table, Columns]] = {
    "fills": _FIRST
    | columns("text", "slug market outcome side")
    | columns("decimal", "size price notional fee")
    | columns("text", "liquidity status id client_id venue_order_id venue_trade_id transaction_hash token"),
    "payouts": _FIRST
    | columns("text", "slug market winner")
    | columns("decimal", "size cost payout")
    | columns("flag", "correction"),
    "conversions": _FIRST
    | columns("text", "slug market kind")
    | columns("decimal", "size cash cost")
    | columns("text", "state reason detail")
    | columns("flag", "outside")
    | columns("text", "client_id transaction_hash"),
    "orders": _FIRST
    | columns("text", "slug market outcome side time_in_force")
    | columns("decimal", "size price amount filled notional fees")
    | columns("text", "state reason detail")
    | columns("time", "created")
    | columns("text", "client_id venue_order_id token"),
    "adjustments": _FIRST
    | columns("text", "kind")
    | columns("decimal", "cash")
    | columns("text", "slug market outcome")
    | columns("decimal", "size cost")
    | columns("text", "token"),
}


def row_cells(row: Row, names: Iterable[str]) -> Cells:
    """Times are microseconds, and amounts are exact text."""
    values = asdict(row)
    values["time"] = row.at_us
    if isinstance(row, FillRow):
        values["liquidity"] = "maker" if row.maker else "taker"
        values["transaction_hash"] = row.transaction
    elif isinstance(row, ConversionRow):
        values |= asdict(row.conversion)
        values["transaction_hash"] = row.conversion.transaction
    elif isinstance(row, OrderRow):
        values |= asdict(row.order)
        values["created"] = row.order.created_us
        values["venue_order_id"] = row.order.venue_id
    chosen = (values[name] for name in names)
    return [spell(value) if isinstance(value, Decimal) else value for value in chosen]


def page_cells(table: Table, rows: Iterable[Row]) -> Cells:
    return [cell for row in rows for cell in row_cells(row, COLUMNS[table])]
