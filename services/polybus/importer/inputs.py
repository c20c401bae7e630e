"""Reads each input file into the survey."""

from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from itertools import chain, islice
from pathlib import Path

from polybus.exchange import stream
from polybus.exchange.archive import ArchiveError, ArchiveFormats, ArchiveTable
from polybus.exchange.stream import Codec
from polybus.importer.capture import UNREADABLE_LINE, CaptureReader
from polybus.importer.layouts import EARLIEST_SECS, LATEST_SECS, Keys, Layout, find_layout
from polybus.importer.report import ImportReport
from polybus.importer.survey import Survey
from polybus.importer.text_file import DamagedTail, line_batches

PARQUET = b"PAR1"
LINES_FOR_LAYOUT = 100
BYTES_FOR_LAYOUT = 2**23

OnShare = Callable[[float], None]


class InputFile:
    """Making one reads only enough to refuse a file of the wrong kind. Every error is an `ArchiveError`."""

    def __init__(self, path: Path, keys: Keys, codec: Codec, formats: ArchiveFormats) -> None:
        self.path, self._codec, self._formats = path, codec, formats
        self.table: ArchiveTable | None = None
        self._layout: Layout | None = None
        with self._naming_errors():
            if not path.is_file():
                raise ArchiveError("it is a directory: name the files in it" if path.is_dir() else "it is not a file")
            self.size = path.stat().st_size
            with path.open("rb") as file:
                if file.peek(4).startswith(PARQUET):
                    self.table = formats.table(path)
                    if not all(EARLIEST_SECS <= us // 10**6 < LATEST_SECS for us in self.table.span_us):
                        raise ArchiveError("its times of receipt are not between 2017 and 2096")
                elif first := _first_lines(file):
                    self._layout = find_layout(first, keys)

    def read(self, survey: Survey, report: ImportReport, on_share: OnShare) -> None:
        with self._naming_errors():
            if self.table:
                self._read_table(self.table, survey, report, on_share)
            elif self._layout:
                self._read_capture(self._layout, survey, report, on_share)
            else:
                report.warnings.append(f"{self.path} is empty")

    def _read_capture(self, layout: Layout, survey: Survey, report: ImportReport, on_share: OnShare) -> None:
        reader = CaptureReader(str(self.path), layout, survey, self._codec, self._formats, report)
        with self.path.open("rb") as file:
            try:
                for batch in line_batches(file):
                    for line in batch:
                        reader.add(_trimmed(line))
                    on_share(file.tell() / self.size)
            except DamagedTail as error:
                report.warnings.append(f"{self.path} is damaged after line {reader.number}, and ends there ({error})")
        reader.finish()

    def _read_table(self, table: ArchiveTable, survey: Survey, report: ImportReport, on_share: OnShare) -> None:
        stretch, passed = survey.begin_stretch(table.span_us[0]), 0
        stretch.end_us, stretch.lines, stretch.is_table = table.span_us[1], table.rows, True

        def on_rows(rows: int) -> None:
            nonlocal passed
            passed += rows
            on_share(passed / table.rows)

        for group in table.groups(survey.only, on_rows):
            for at_us, frame in group:
                events = self._codec.split(frame)
                if events[0].kind in (stream.BROKEN, stream.JUNK):
                    report.skip(UNREADABLE_LINE, f"{self.path}, received at {at_us // 1000}")
                report.frames += 1
                survey.add_frame(stretch, at_us, frame, events)
            stretch.flush()
            survey.begin_part(stretch)
        for name in survey.markets.keys() & table.tokens.keys():
            survey.markets[name].note_tokens(sorted(table.tokens[name]))

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (ArchiveError, DamagedTail) as error:
            problem = f"it is damaged ({error})" if isinstance(error, DamagedTail) else error
            raise ArchiveError(f"cannot import {self.path}: {problem}") from None
        except PermissionError as error:
            raise ArchiveError(f"cannot read {self.path}: {error.strerror}") from None


def _trimmed(line: bytes) -> bytes:
    """Files that were joined have a byte order mark before each one's first line."""
    return line.removeprefix(BOM_UTF8).strip()


def _first_lines(file: BufferedReader) -> list[bytes]:
    lines: list[bytes] = []
    try:
        for line in islice(filter(None, map(_trimmed, chain.from_iterable(line_batches(file)))), LINES_FOR_LAYOUT):
            lines.append(line)
            if sum(map(len, lines)) > BYTES_FOR_LAYOUT:
                break
    except DamagedTail:
        if not lines:
            raise
    return lines
