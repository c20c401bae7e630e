"""Turns a recording's messages into tables, and writes them as Parquet or CSV a batch at a time."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from functools import lru_cache
from pathlib import Path
from typing import Final, Literal

from polybus.recording.file import shown
from polybus.recording.format import RecordingError
from polybus.recording.playback import Gap, Message
from polybus.wire.books import BookMessage, Snapshot, Status, Top, Trade, Update
from polybus.wire.market import Market

Kind = Literal["text", "integer", "flag", "price", "size", "decimal"]
Columns = dict[str, Kind]
Row = tuple[str | int | None, ...]

_OF_BOOK: Final[Columns] = {
    "at_us": "integer",
    "event_ms": "integer",
    "recv_us": "integer",
    "market": "text",
    "token": "text",
    "outcome": "text",
}
_OF_STATE: Final[Columns] = _OF_BOOK | {"epoch": "integer", "seq": "integer", "status": "text"}

TABLES: Final[dict[str, Columns]] = {
    "levels": _OF_STATE | {"kind": "text", "side": "text", "price": "price", "size": "size"},
    "tops": _OF_STATE | {"bid": "price", "bid_size": "size", "ask": "price", "ask_size": "size"},
    "trades": _OF_BOOK | {"side": "text", "price": "price", "size": "size", "id": "text", "tx": "text"},
    "markets": {
        "at_us": "integer",
        **dict.fromkeys(("market", "group", "slug", "question", "event", "series"), "text"),
        **dict.fromkeys(("outcome_1", "token_1", "outcome_2", "token_2"), "text"),
        **dict.fromkeys(("tick_size", "min_order_size", "fee_rate", "fee_exponent"), "decimal"),
        "neg_risk": "flag",
        **dict.fromkeys(("start_ms", "end_ms"), "integer"),
        **dict.fromkeys(("basket", "state", "winner", "source"), "text"),
        **dict.fromkeys(("payout_1", "payout_2"), "decimal"),
        "final": "flag",
    },
    "gaps": {
        **dict.fromkeys(("at_us", "from_us", "to_us", "from_ms", "to_ms"), "integer"),
        **dict.fromkeys(("market", "origin", "reason"), "text"),
    },
}
_NO_LEVEL: Final = (None, None)


class Tabulator:
    """Give it the messages of a recording in order."""

    def __init__(self, tables: frozenset[str]) -> None:
        self._tables = tables
        self._outcomes: dict[str, str] = {}
        self._statuses: dict[str, dict[str, str]] = {}  # by market and token, as last given in `levels`

    def rows(self, at_us: int, message: Message) -> tuple[str, list[Row]] | None:
        """The table and the rows for a message, if it belongs in one of those chosen."""
        if isinstance(message, Market):
            self._outcomes.update((outcome.token, outcome.name) for outcome in message.outcomes)
        match message:
            case Update() | Snapshot() | Status() if "levels" in self._tables:
                return "levels", list(self._levels(at_us, message))
            case Top() if "tops" in self._tables:
                return "tops", [
                    (*self._state(at_us, message, quote.token), *(quote.bid or _NO_LEVEL), *(quote.ask or _NO_LEVEL))
                    for quote in message.books
                ]
            case Trade() if "trades" in self._tables:
                return "trades", [_trade(at_us, message)]
            case Market() if "markets" in self._tables and message.outcomes:
                return "markets", [_market(at_us, message)]
            case Gap() if "gaps" in self._tables:
                return "gaps", [_gap(at_us, message)]
        return None

    def _state(self, at_us: int, of: BookMessage | Top, token: str) -> Row:
        return at_us, of.event_ms, of.recv_us, of.market, token, self._outcomes.get(token), of.epoch, of.seq, of.status

    def _levels(self, at_us: int, message: BookMessage) -> Iterator[Row]:
        kind = "update" if isinstance(message, Update) else "snapshot"
        statuses = self._statuses.setdefault(message.market, {})
        for levels in () if isinstance(message, Status) else message.books:
            state = self._state(at_us, message, levels.token)
            if kind == "snapshot":  # an empty book must show too
                yield *state, "clear", None, None, None
            yield from ((*state, kind, "bid", price, size) for price, size in levels.bids)
            yield from ((*state, kind, "ask", price, size) for price, size in levels.asks)
            if kind == "snapshot" or levels.bids or levels.asks:
                statuses[levels.token] = message.status
        for token, status in statuses.items():
            if status != message.status:
                statuses[token] = message.status
                yield *self._state(at_us, message, token), "status", None, None, None


def _trade(at_us: int, trade: Trade) -> Row:
    where = at_us, trade.event_ms, trade.recv_us, trade.market, trade.token, trade.outcome
    return *where, trade.side, trade.price, trade.size, trade.id, trade.tx


def _market(at_us: int, record: Market) -> Row:
    outcomes = [part for outcome in record.outcomes for part in (outcome.name, outcome.token)]
    return (
        *(at_us, record.market, record.group, record.slug, record.question, record.event, record.series),
        *[*outcomes, None, None][:4],
        *(record.tick_size, record.min_order_size),
        *((record.fee.rate, record.fee.exponent) if record.fee else (None, None)),
        *(record.neg_risk, record.start_ms, record.end_ms),
        *(record.basket.id if record.basket else None, record.state, record.winner, record.source),
        *(*[*(record.payouts or ()), None, None][:2], record.final),
    )


def _gap(at_us: int, gap: Gap) -> Row:
    market = gap.record.market if gap.record else None
    return at_us, gap.from_us, gap.to_us, gap.from_ms, gap.to_ms, market, gap.origin, gap.reason


BATCH_ROWS = 50_000

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[=+\-@])')  # in many locales a spreadsheet splits cells at semicolons


class CsvSink:
    """Numbers keep their exact text, and outside text is made `inert`."""

    def __init__(self, path: Path, columns: Columns) -> None:
        self._file = path.open("w", encoding="utf-8", newline="")
        self._writer = csv.writer(self._file, lineterminator="\n")
        self._writer.writerow(columns)

    def write(self, rows: list[Row]) -> None:
        self._writer.writerows([inert(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)

    def close(self) -> None:
        self._file.close()


class ParquetSink:
    """Prices and sizes go from text to decimal columns directly."""

    def __init__(self, path: Path, columns: Columns) -> None:
        try:
            import pyarrow as pa
            import pyarrow.parquet
        except ImportError:
            raise RecordingError("Parquet needs pyarrow: install polybus[parquet], or export CSV") from None
        plain = {"text": pa.string(), "integer": pa.int64(), "flag": pa.bool_()}
        exact = {"price": pa.decimal128(7, 6), "size": pa.decimal128(24, 6), "decimal": pa.decimal128(38, 18)}
        self._arrow = pa
        self._given = [plain.get(kind, pa.string()) for kind in columns.values()]
        self._schema = pa.schema([(name, (plain | exact)[kind]) for name, kind in columns.items()])
        self._writer = pyarrow.parquet.ParquetWriter(path, self._schema, compression="zstd")

    def write(self, rows: list[Row]) -> None:
        arrays = []
        for values, given, field in zip(zip(*rows, strict=True), self._given, self._schema, strict=True):
            try:
                arrays.append(self._arrow.array(values, given).cast(field.type))
            except (ValueError, OverflowError) as error:
                raise RecordingError(f"a value of {field.name} is not {field.type}: {str(error)[:200]!a}") from None
        self._writer.write_batch(self._arrow.record_batch(arrays, schema=self._schema))

    def close(self) -> None:
        self._writer.close()


Sink = CsvSink | ParquetSink
SINKS: dict[str, type[Sink]] = {"parquet": ParquetSink, "csv": CsvSink}


@lru_cache(maxsize=4096)
def inert(text: str) -> str:
    """Text that neither a terminal nor a spreadsheet will act on."""
    return _FORMULA.sub("'", _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text))


def export(
    messages: Iterable[tuple[int, Message]],
    directory: Path,
    kind: str = "parquet",
    tables: Iterable[str] = TABLES,
    *,
    overwrite: bool = False,
) -> dict[Path, int]:
    """Returns the rows in each file. A file gets its name only once every table is complete."""
    targets = {table: directory / f"{table}.{kind}" for table in tables}
    if unknown := sorted(targets.keys() - TABLES.keys()):
        raise RecordingError(f"there is no table {unknown[0]!a}; there are {', '.join(TABLES)}")
    drafts = {table: path.with_name(f".{path.name}.partial") for table, path in targets.items()}
    try:
        if not overwrite and (taken := next((path for path in targets.values() if path.exists()), None)):
            raise RecordingError(f"{shown(taken)} exists: choose another directory, or overwrite it with --force")
        directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as cleanup:
            for draft in drafts.values():
                cleanup.callback(draft.unlink, missing_ok=True)
            with ExitStack() as files:
                sinks = {name: files.enter_context(closing(SINKS[kind](drafts[name], TABLES[name]))) for name in drafts}
                counts = _fill(sinks, messages)
            return {drafts[table].replace(path): counts[table] for table, path in targets.items()}
    except OSError as error:
        raise RecordingError(f"cannot write to {shown(directory)}: {error.strerror or error}") from None


def _fill(sinks: dict[str, Sink], messages: Iterable[tuple[int, Message]]) -> dict[str, int]:
    tabulator = Tabulator(frozenset(sinks))
    batches: dict[str, list[Row]] = {table: [] for table in sinks}
    counts = dict.fromkeys(sinks, 0)
    for at_us, message in messages:
        if found := tabulator.rows(at_us, message):
            table, rows = found
            counts[table] += len(rows)
            batches[table] += rows
            if len(batches[table]) >= BATCH_ROWS:
                sinks[table].write(batches[table])
                batches[table] = []
    for table, rows in batches.items():
        if rows:
            sinks[table].write(rows)
    return counts
