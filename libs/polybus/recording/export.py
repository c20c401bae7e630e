"""Writes a recording's tables as Parquet or CSV, a batch at a time."""

import csv
import re
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import lru_cache
from pathlib import Path
from typing import Protocol

from polybus.recording.file import shown
from polybus.recording.format import RecordingError
from polybus.recording.playback import Message
from polybus.recording.tables import TABLES, Columns, Row, Tabulator

BATCH_ROWS = 50_000

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[=+\-@])')  # in many locales a spreadsheet splits cells at semicolons


class Sink(Protocol):
    def write(self, rows: list[Row]) -> None: ...
    def close(self) -> None: ...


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


SINKS: dict[str, type[CsvSink | ParquetSink]] = {"parquet": ParquetSink, "csv": CsvSink}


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
                counts = _fill(dict(sinks), messages)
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
