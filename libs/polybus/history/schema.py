"""Version 1 of the file's format: its tables, and how a row is stored in them. There is no I/O here."""

import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Final

import msgspec
from msgspec.structs import asdict

from polybus.wire.history import AdjustmentRow, ConversionRow, FillRow, OrderRow, PayoutRow, Row, Table

VERSION: Final = 1

ROW_TYPES: Final[dict[Table, type[Row]]] = {
    "fills": FillRow,
    "payouts": PayoutRow,
    "conversions": ConversionRow,
    "orders": OrderRow,
    "adjustments": AdjustmentRow,
}
TABLE_OF: Final = {row_type: table for table, row_type in ROW_TYPES.items()}
TABLES_WITH_SEQ: Final = ("fills", "payouts", "conversions")

# `row_id` counts the rows in the order of their first writing. SQLite ends every index with it.
CREATE: Final = f"""
BEGIN;

CREATE TABLE fills (
    row_id INTEGER PRIMARY KEY,
    key TEXT NOT NULL UNIQUE,
    at_us INTEGER NOT NULL,
    mode TEXT NOT NULL,
    account TEXT NOT NULL,
    id TEXT NOT NULL,
    client_id TEXT NOT NULL,
    market TEXT NOT NULL,
    slug TEXT NOT NULL,
    token TEXT NOT NULL,
    outcome TEXT NOT NULL,
    side TEXT NOT NULL,
    size TEXT NOT NULL,
    price TEXT NOT NULL,
    notional TEXT NOT NULL,
    fee TEXT NOT NULL,
    maker INTEGER NOT NULL,
    status TEXT NOT NULL,
    venue_order_id TEXT,
    venue_trade_id TEXT,
    transaction_hash TEXT,
    seqs TEXT NOT NULL, -- a JSON array
    seq INTEGER -- the last of seqs
);
CREATE INDEX fills_by_at_us ON fills (at_us);
CREATE INDEX fills_by_account_at_us ON fills (account, at_us);
CREATE INDEX fills_by_account_seq ON fills (account, seq);

CREATE TABLE payouts (
    row_id INTEGER PRIMARY KEY,
    key TEXT NOT NULL UNIQUE,
    at_us INTEGER NOT NULL,
    mode TEXT NOT NULL,
    account TEXT NOT NULL,
    market TEXT NOT NULL,
    slug TEXT NOT NULL,
    winner TEXT,
    size TEXT NOT NULL,
    cost TEXT NOT NULL,
    payout TEXT NOT NULL,
    correction INTEGER NOT NULL,
    seq INTEGER NOT NULL
);
CREATE INDEX payouts_by_at_us ON payouts (at_us);
CREATE INDEX payouts_by_account_at_us ON payouts (account, at_us);
CREATE INDEX payouts_by_account_seq ON payouts (account, seq);

CREATE TABLE conversions (
    row_id INTEGER PRIMARY KEY,
    key TEXT NOT NULL UNIQUE,
    at_us INTEGER NOT NULL,
    mode TEXT NOT NULL,
    account TEXT NOT NULL,
    client_id TEXT NOT NULL,
    source TEXT NOT NULL,
    kind TEXT NOT NULL,
    market TEXT NOT NULL,
    slug TEXT NOT NULL,
    size TEXT NOT NULL,
    cash TEXT NOT NULL,
    cost TEXT NOT NULL,
    state TEXT NOT NULL,
    reason TEXT,
    detail TEXT,
    outside INTEGER NOT NULL,
    token TEXT,
    transaction_hash TEXT,
    created_us INTEGER NOT NULL,
    updated_us INTEGER NOT NULL,
    seq INTEGER NOT NULL
);
CREATE INDEX conversions_by_at_us ON conversions (at_us);
CREATE INDEX conversions_by_account_at_us ON conversions (account, at_us);
CREATE INDEX conversions_by_account_seq ON conversions (account, seq);

CREATE TABLE orders (
    row_id INTEGER PRIMARY KEY,
    key TEXT NOT NULL UNIQUE,
    at_us INTEGER NOT NULL,
    mode TEXT NOT NULL,
    account TEXT NOT NULL,
    client_id TEXT NOT NULL,
    source TEXT NOT NULL,
    market TEXT NOT NULL,
    slug TEXT NOT NULL,
    token TEXT NOT NULL,
    outcome TEXT NOT NULL,
    side TEXT NOT NULL,
    time_in_force TEXT NOT NULL,
    price TEXT NOT NULL,
    size TEXT NOT NULL,
    amount TEXT,
    post_only INTEGER NOT NULL,
    expires_ms INTEGER,
    state TEXT NOT NULL,
    reason TEXT,
    detail TEXT,
    cancel_requested INTEGER NOT NULL,
    filled TEXT NOT NULL,
    notional TEXT NOT NULL,
    fees TEXT NOT NULL,
    venue_id TEXT,
    created_us INTEGER NOT NULL,
    updated_us INTEGER NOT NULL
);
CREATE INDEX orders_by_at_us ON orders (at_us);
CREATE INDEX orders_by_account_at_us ON orders (account, at_us);

CREATE TABLE adjustments (
    row_id INTEGER PRIMARY KEY,
    key TEXT NOT NULL UNIQUE,
    at_us INTEGER NOT NULL,
    mode TEXT NOT NULL,
    account TEXT,
    kind TEXT NOT NULL,
    cash TEXT NOT NULL,
    market TEXT,
    slug TEXT,
    token TEXT,
    outcome TEXT,
    size TEXT NOT NULL,
    cost TEXT NOT NULL
);
CREATE INDEX adjustments_by_at_us ON adjustments (at_us);
CREATE INDEX adjustments_by_account_at_us ON adjustments (account, at_us);

PRAGMA user_version = {VERSION};
COMMIT;
"""


def to_columns(row: Row) -> dict[str, Any]:
    """Amounts become decimal text without an exponent."""
    values = asdict(row)
    if isinstance(row, OrderRow):
        values = asdict(values.pop("order")) | values
    elif isinstance(row, ConversionRow):
        values = asdict(values.pop("conversion")) | values
    elif isinstance(row, FillRow):
        values["seqs"] = json.dumps(row.seqs)
        values["seq"] = row.seqs[-1] if row.seqs else None
    if "transaction" in values:  # which is a keyword of SQL
        values["transaction_hash"] = values.pop("transaction")
    return {name: format(value, "f") if isinstance(value, Decimal) else value for name, value in values.items()}


def from_columns(table: Table, columns: Mapping[str, Any]) -> Row:
    """Raises `ValueError` if a value does not fit its field."""
    fields = {**columns, "transaction": columns.get("transaction_hash")}
    if table == "orders":
        fields["order"] = columns
    elif table == "conversions":
        fields["conversion"] = dict(fields)
    elif table == "fills":
        fields["seqs"] = msgspec.json.decode(columns["seqs"])
    return msgspec.convert(fields, ROW_TYPES[table], strict=False)
