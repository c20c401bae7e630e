"""Cells as CSV that is safe to open in a spreadsheet or a terminal."""

import csv
import re
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, TextIO

from polybus.book import spell
from polybus.recording.format import to_datetime
from polybus.recording.tables import Cells, Columns

if TYPE_CHECKING:
    from polars import DataFrame

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[=+\-@])')  # in many locales a spreadsheet splits cells at semicolons
_NEGATIVE = re.compile(r"-[0-9]+(?:\.[0-9]+)?")


class CsvSink:
    """Numbers keep their exact text, and outside text is made `inert`."""

    def __init__(self, file: TextIO, columns: Columns) -> None:
        self.rows = 0
        self._file = file
        self._writer, self._kinds = csv.writer(self._file, lineterminator="\n"), list(columns.values())
        self._writer.writerow(columns)

    def write(self, cells: Cells) -> None:
        self.rows += len(cells) // len(self._kinds)
        columns = []
        for index, kind in enumerate(self._kinds):
            column = cells[index :: len(self._kinds)]
            if kind == "time":
                column = [_iso_time(cell) if isinstance(cell, int) else cell for cell in column]
            elif kind == "text":
                column = [inert(cell) if isinstance(cell, str) else cell for cell in column]
            elif kind not in ("integer", "flag"):
                column = [_inert_amount(cell) if isinstance(cell, str) else cell for cell in column]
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


@lru_cache(maxsize=4096)
def _inert_amount(text: str) -> str:
    """A negative amount stays a number, though it begins as a formula can."""
    return text if _NEGATIVE.fullmatch(text) else inert(text)


def _iso_time(at_us: int) -> str:
    return to_datetime(at_us).isoformat(timespec="microseconds").replace("+00:00", "Z")
