"""Reads version 2 of the pmxt archive: a Parquet file for each hour, with a row for each outcome's half of an event."""

from collections import Counter
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from polybus.book import BadNumber, exact_price, exact_size
from polybus.book.numbers import mirror_price
from polybus.exchange.archive import ArchiveError

BATCH_ROWS = 16_384
GROUP_ROWS = 100_000
"""Markets are sorted by time in groups of about this many rows. One market's rows are never divided."""
HALVES_APART_MS = 5000
"""The two halves of an event have been seen 200 ms apart."""
VERSION_1_COLUMNS = {"update_type", "data"}


class _Row(NamedTuple):
    timestamp_received: int
    timestamp: int | None
    market: str | None
    event_type: str | None
    asset_id: str | None
    bids: str | None
    asks: str | None
    price: str | None
    size: str | None
    side: str | None
    best_bid: str | None
    best_ask: str | None
    new_tick_size: str | None
    fee_rate_bps: str | None
    transaction_hash: str | None


TIMES, REQUIRED = _Row._fields[:2], _Row._fields[:10]

_encode = msgspec.json.Encoder().encode
_decode_levels = msgspec.json.Decoder(list[tuple[str | int, str | int]], float_hook=str).decode


class PmxtFile:
    """Implements `ArchiveTable`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.tokens: dict[str, set[str]] = {}
        with self._opened() as file:
            names = set(file.schema_arrow.names)
            if names >= VERSION_1_COLUMNS:
                raise ArchiveError("it is version 1 of the pmxt archive, and only version 2 can be imported")
            if missing := [name for name in REQUIRED if name not in names]:
                raise ArchiveError(f"it is not pmxt version 2: it lacks the columns {', '.join(missing)}")
            self.rows: int = file.metadata.num_rows
            self.span_us = _span_us(file)

    def groups(self, markets: Set[str] | None, on_rows: Callable[[int], None]) -> Iterator[Iterator[tuple[int, bytes]]]:
        held: list[Any] = []
        with self._opened() as file:
            for batch in _batches(file, markets, on_rows):
                held.append(batch)
                self._note_tokens(batch)
                last = batch["market"][-1]
                if sum(map(len, held)) >= GROUP_ROWS and held[0]["market"][0] != last:
                    table = pa.Table.from_batches(held)
                    is_last = pc.equal(table["market"], last)
                    yield _frames(table.filter(pc.invert(is_last)))
                    held = [each for each in table.filter(is_last).to_batches() if len(each)]
        if held:
            yield _frames(pa.Table.from_batches(held))

    def _note_tokens(self, batch: Any) -> None:
        pairs = pa.Table.from_batches([batch]).group_by(["market", "asset_id"], use_threads=False).aggregate([])
        for pair in pairs.drop_null().to_pylist():
            self.tokens.setdefault(pair["market"], set()).add(pair["asset_id"])

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with pq.ParquetFile(self._path, buffer_size=2**20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise ArchiveError(f"it is cut, damaged or not pmxt version 2 ({str(error)[:200]})") from None


def _span_us(file: Any) -> tuple[int, int]:
    ends: list[int] = []
    for batch in file.iter_batches(2**18, columns=["timestamp_received"], use_threads=False):
        found = pc.min_max(_milliseconds(batch[0])).as_py().values()
        ends += (ms for ms in found if ms is not None)
    if not ends:
        raise ArchiveError("it has no rows")
    return 1000 * min(ends), 1000 * max(ends)


def _batches(file: Any, markets: Set[str] | None, on_rows: Callable[[int], None]) -> Iterator[Any]:
    """The wanted rows, with the columns of `_Row`. Of a row group without any, only the markets are read."""
    names = [name for name in _Row._fields if name in file.schema_arrow.names]
    wanted = None if markets is None else pa.array(sorted(markets), pa.string())

    def is_wanted(batch: Any) -> Any:
        return pc.is_in(_text(batch["market"]), wanted)

    for group in range(file.num_row_groups):
        ids = file.iter_batches(BATCH_ROWS, [group], ["market"], use_threads=False)
        if wanted is not None and not any(pc.any(is_wanted(batch)).as_py() for batch in ids):
            on_rows(file.metadata.row_group(group).num_rows)
            continue
        for batch in file.iter_batches(BATCH_ROWS, [group], names, use_threads=False):
            on_rows(len(batch))
            if wanted is not None:
                batch = batch.filter(is_wanted(batch))
            if batch["market"].null_count or batch["timestamp_received"].null_count:
                raise ArchiveError("it has a row without a market or a time of receipt")
            if len(batch):
                yield pa.record_batch([_column(batch, name) for name in _Row._fields], names=_Row._fields)


def _column(batch: Any, name: str) -> Any:
    if name not in batch.schema.names:
        return pa.nulls(len(batch), pa.string())
    return _milliseconds(batch[name]) if name in TIMES else _text(batch[name])


def _milliseconds(column: Any) -> Any:
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("ms", column.type.tz), safe=False)
    return column.cast(pa.int64())


def _text(column: Any) -> Any:
    return column.cast(pa.string())


def _frames(table: Any) -> Iterator[tuple[int, bytes]]:
    order = pc.sort_indices(table, [(name, "ascending") for name in TIMES])  # stable, so ties keep the file's order
    table, halves = table.combine_chunks(), _Halves()
    for start in range(0, len(order), BATCH_ROWS):
        columns = table.take(order[start : start + BATCH_ROWS]).columns
        for row in map(_Row, *(column.to_pylist() for column in columns)):
            try:
                if not halves.is_second(row):
                    yield 1000 * row.timestamp_received, _encode(_event(row))
            except (ValueError, BadNumber):  # the codec finds this event broken, which costs its market a gap
                yield 1000 * row.timestamp_received, _encode({"market": row.market, "event_type": "price_change"})


class _Halves:
    """Recognises the second half of an event. Each half implies the other, so only the first to arrive is used."""

    def __init__(self) -> None:
        self._first_tokens: dict[str | None, str | None] = {}
        self._young: Counter[object] = Counter()
        self._old: Counter[object] = Counter()
        self._aged_ms = 0

    def is_second(self, row: _Row) -> bool:
        if row.event_type not in ("price_change", "book"):
            return False
        if (passed_ms := row.timestamp_received - self._aged_ms) > HALVES_APART_MS:
            self._old = self._young if passed_ms < 2 * HALVES_APART_MS else Counter()
            self._young, self._aged_ms = Counter(), row.timestamp_received
        is_first_token = self._first_tokens.setdefault(row.market, row.asset_id) == row.asset_id
        event: object = row.market, row.timestamp
        if row.event_type == "price_change":
            price = exact_price(row.price or "")
            is_bid = (row.side == "BUY") == is_first_token
            event = event, is_bid, price if is_first_token else mirror_price(price), row.size
        # The lead of the first token's halves over the second's. A level can go 5, 0, 5 within a millisecond.
        lead = self._young.pop(event, 0) or self._old.pop(event, 0)
        if new_lead := lead + (1 if is_first_token else -1):
            self._young[event] = new_lead
        return abs(new_lead) < abs(lead)


def _event(row: _Row) -> dict[str, object]:
    """As the market channel sends it, except that a change has only this outcome's entry."""
    event: dict[str, object] = {"market": row.market, "timestamp": row.timestamp, "event_type": row.event_type}
    if row.event_type == "price_change":
        entry = {
            "asset_id": row.asset_id,
            "price": exact_price(row.price or ""),
            "size": exact_size(row.size or ""),
            "side": row.side,
            "best_bid": row.best_bid and exact_price(row.best_bid),
            "best_ask": row.best_ask and exact_price(row.best_ask),
        }
        return event | {"price_changes": [entry]}
    event["asset_id"] = row.asset_id
    if row.event_type == "book":
        return event | {"bids": _levels(row.bids), "asks": _levels(row.asks)}
    if row.event_type == "tick_size_change":
        return event | {"new_tick_size": row.new_tick_size}
    trade = {"price": row.price, "size": row.size, "side": row.side, "fee_rate_bps": row.fee_rate_bps}
    return event | trade | {"transaction_hash": row.transaction_hash}


def _levels(text: str | None) -> list[dict[str, str]]:
    return [{"price": str(price), "size": str(size)} for price, size in _decode_levels(text or "[]")]
