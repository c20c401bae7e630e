"""Writes a recording's tables as Parquet or CSV, a batch at a time."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from polybus.recording.csv_sink import CsvSink
from polybus.recording.file import shown
from polybus.recording.format import Instant, RecordingError
from polybus.recording.playback import Message
from polybus.recording.reader import Recording
from polybus.recording.tables import GRIDS, TABLES, Grid, Tabulator, require_tables

if TYPE_CHECKING:
    from polybus.recording.arrow import ArrowSink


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
        return CsvSink(path.open("w", encoding="utf-8", newline=""), columns)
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
