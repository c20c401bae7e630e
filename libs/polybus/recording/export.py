"""Writes a recording's tables as Parquet or CSV, a batch at a time."""

import csv
import re
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from decimal import Decimal
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from polybus.book import spell
from polybus.recording.file import shown
from polybus.recording.format import RecordingError, to_datetime
from polybus.recording.playback import Message
from polybus.recording.tables import GRIDS, TABLES, Cells, Columns, Grid, Tabulator, require_tables

if TYPE_CHECKING:
    from polars import DataFrame

GROUP_ROWS = 100_000

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[=+\-@])')  # in many locales a spreadsheet splits cells at semicolons


class CsvSink:
    """Numbers keep their exact text, and outside text is made `inert`."""

    def __init__(self, path: Path, columns: Columns) -> None:
        self._file = path.open("w", encoding="utf-8", newline="")
        self._writer, self._kinds = csv.writer(self._file, lineterminator="\n"), list(columns.values())
        self._writer.writerow(columns)

    def write(self, cells: Cells) -> None:
        columns = []
        for index, kind in enumerate(self._kinds):
            column = cells[index :: len(self._kinds)]
            if kind == "time":
                column = [_iso_time(cell) if isinstance(cell, int) else cell for cell in column]
            elif kind not in ("integer", "flag"):
                column = [inert(cell) if isinstance(cell, str) else cell for cell in column]
            columns.append(column)
        self._writer.writerows(zip(*columns, strict=True))

    def write_frame(self, frame: "DataFrame") -> None:
        for piece in frame.with_columns(frame["time"].dt.epoch("us")).iter_slices():
            self.write([spell(cell) if isinstance(cell, Decimal) else cell for row in piece.rows() for cell in row])

    def close(self) -> None:
        self._file.close()


class ParquetSink:
    """One row group is converted and compressed in a thread while the next is gathered."""

    def __init__(self, path: Path, columns: Columns) -> None:
        from polybus.recording.arrow import TableBuilder, parquet_writer

        self._new_group = partial(TableBuilder, columns)
        self._group, self._writer = self._new_group(), parquet_writer(path, columns)
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] = self._thread.submit(lambda: None)

    def write(self, cells: Cells) -> None:
        self._group.add(cells)
        if self._group.rows >= GROUP_ROWS:
            self._end_group()

    def write_frame(self, frame: "DataFrame") -> None:
        self._writer.write_table(frame.to_arrow().cast(self._writer.schema))

    def close(self) -> None:
        with closing(self._writer), self._thread:
            if self._group.rows:
                self._end_group()
            self._writing.result()

    def _end_group(self) -> None:
        group, self._group = self._group, self._new_group()
        self._writing.result()
        self._writing = self._thread.submit(lambda: self._writer.write_table(group.build()))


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
    grid: Grid | None = None,
) -> dict[Path, int]:
    """Returns the rows in each file. A file gets its name only once every table is complete."""
    targets = {table: directory / f"{table}.{kind}" for table in tables}
    require_tables(targets)
    columns = TABLES | GRIDS
    drafts = {table: path.with_name(f".{path.name}.partial") for table, path in targets.items()}
    try:
        if not overwrite and (taken := next((path for path in targets.values() if path.exists()), None)):
            raise RecordingError(f"{shown(taken)} exists: choose another directory, or overwrite it with --force")
        directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as cleanup:
            for draft in drafts.values():
                cleanup.callback(draft.unlink, missing_ok=True)
            with ExitStack() as files:
                sinks = {
                    name: files.enter_context(closing(SINKS[kind](drafts[name], columns[name]))) for name in drafts
                }
                counts = _fill(sinks, messages, grid or Grid())
            return {drafts[table].replace(path): counts[table] for table, path in targets.items()}
    except OSError as error:
        raise RecordingError(f"cannot write to {shown(directory)}: {error.strerror or error}") from None


def _fill(sinks: dict[str, Sink], messages: Iterable[tuple[int, Message]], grid: Grid) -> dict[str, int]:
    counts, grids = dict.fromkeys(sinks, 0), sinks.keys() & GRIDS.keys()
    tables, builder = sinks.keys() - grids, None
    if grids:
        from polybus.recording.frames import FrameBuilder

        builder = FrameBuilder(grids, grid)
        tables, messages = tables | builder.needs, builder.watch(messages)
    for table, cells in Tabulator(tables).batches(messages):
        if builder:
            builder.add(table, cells)
        if table in sinks:
            counts[table] += len(cells) // len(TABLES[table])
            sinks[table].write(cells)
    for table in grids:
        assert builder
        sinks[table].write_frame(frame := builder.build(table))
        counts[table] = len(frame)
    return counts


def _iso_time(at_us: int) -> str:
    return to_datetime(at_us).isoformat(timespec="microseconds").replace("+00:00", "Z")
