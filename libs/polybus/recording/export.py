"""Writes a recording's tables as Parquet or CSV, a batch at a time."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from polybus.book import spell
from polybus.recording.file import shown
from polybus.recording.format import Instant, RecordingError, to_datetime
from polybus.recording.playback import Message
from polybus.recording.reader import Recording
from polybus.recording.tables import GRIDS, TABLES, Cells, Columns, Grid, Tabulator, require_tables

if TYPE_CHECKING:
    from polars import DataFrame

    from polybus.recording.arrow import ArrowSink

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[=+\-@])')  # in many locales a spreadsheet splits cells at semicolons


class CsvSink:
    """Numbers keep their exact text, and outside text is made `inert`."""

    def __init__(self, path: Path, columns: Columns) -> None:
        self.rows = 0
        self._file = path.open("w", encoding="utf-8", newline="")
        self._writer, self._kinds = csv.writer(self._file, lineterminator="\n"), list(columns.values())
        self._writer.writerow(columns)

    def write(self, cells: Cells) -> None:
        self.rows += len(cells) // len(self._kinds)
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


@lru_cache(maxsize=4096)
def inert(text: str) -> str:
    """Text that neither a terminal nor a spreadsheet will act on."""
    return _FORMULA.sub("'", _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text))


def export(
    recording: Recording,
    directory: Path,
    kind: str = "parquet",
    tables: Iterable[str] = TABLES,
    *,
    start: Instant | None = None,
    end: Instant | None = None,
    only: Sequence[str] = (),
    overwrite: bool = False,
    grid: Grid | None = None,
    cores: int = 1,
) -> dict[Path, int]:
    """Returns the rows in each file. A file gets its name only once every table is complete."""
    targets = {table: directory / f"{table}.{kind}" for table in tables}
    require_tables(targets)
    drafts = {table: path.with_name(f".{path.name}.partial") for table, path in targets.items()}
    try:
        if not overwrite and (taken := next((path for path in targets.values() if path.exists()), None)):
            raise RecordingError(f"{shown(taken)} exists: choose another directory, or overwrite it with --force")
        directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as cleanup:
            for draft in drafts.values():
                cleanup.callback(draft.unlink, missing_ok=True)
            with ExitStack() as files:
                sinks = {name: files.enter_context(closing(_open(kind, drafts[name], name))) for name in drafts}
                if kind == "parquet" and cores > 1 and not only and not sinks.keys() & GRIDS.keys():
                    _fill_in_parallel(sinks, recording, start, end, cores, directory)
                else:
                    _fill(sinks, recording.messages(start, end, only, venue_events=False), grid)
            return {drafts[table].replace(path): sinks[table].rows for table, path in targets.items()}
    except OSError as error:
        raise RecordingError(f"cannot write to {shown(directory)}: {error.strerror or error}") from None


def _open(kind: str, path: Path, table: str) -> "CsvSink | ArrowSink":
    columns = (TABLES | GRIDS)[table]
    if kind == "csv":
        return CsvSink(path, columns)
    from polybus.recording.arrow import ArrowSink

    return ArrowSink.parquet(path, columns)


def _fill_in_parallel(
    sinks: Mapping[str, Any],
    recording: Recording,
    start: Instant | None,
    end: Instant | None,
    cores: int,
    scratch: Path,
) -> None:
    from polybus.recording.segments import OF_RECORDS, Segments

    if (segments := Segments(recording, start, end, cores)).processes < 2:
        return _fill(sinks, recording.messages(start, end, venue_events=False))
    with closing(segments.read({name: sinks[name] for name in sinks.keys() - OF_RECORDS}, scratch)) as records:
        return _fill({name: sinks[name] for name in sinks.keys() & OF_RECORDS}, records)


def _fill(
    sinks: Mapping[str, "CsvSink | ArrowSink"], messages: Iterable[tuple[int, Message]], grid: Grid | None = None
) -> None:
    grids = sinks.keys() & GRIDS.keys()
    tables, builder = sinks.keys() - grids, None
    if grids:
        from polybus.recording.frames import FrameBuilder

        builder = FrameBuilder(grids, grid or Grid())
        tables, messages = tables | builder.needs, builder.watch(messages)
    for table, cells in Tabulator(tables).batches(messages):
        if builder:
            builder.add(table, cells)
        if table in sinks:
            sinks[table].write(cells)
    for table in grids:
        assert builder
        sinks[table].write_frame(builder.build(table))


def _iso_time(at_us: int) -> str:
    return to_datetime(at_us).isoformat(timespec="microseconds").replace("+00:00", "Z")
