"""The history as Polars data frames."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from polybus.history.columns import COLUMNS, page_cells
from polybus.history.reading import Time, find_file, is_of_demo, make_request, read_file
from polybus.history.store import HistoryError
from polybus.recording.format import RecordingError
from polybus.runtime.config.running import running_data_dir
from polybus.wire.history import HistoryRequest

if TYPE_CHECKING:
    from polars import DataFrame


def fills(
    account: str | None = None, start: Time | None = None, end: Time | None = None, data_dir: Path | str | None = None
) -> "DataFrame":
    """Every fill from `start` until before `end`, oldest first, with the columns of `polybus fills --csv`.

    A time is a date, a datetime, ISO 8601 text or microseconds since 1970, in UTC unless it says otherwise. Without
    `data_dir`, the file is found as the command finds it. A missing file or an unknown account raises `HistoryError`.
    """
    return _frame(make_request("fills", account, start, end), data_dir)


def payouts(
    account: str | None = None, start: Time | None = None, end: Time | None = None, data_dir: Path | str | None = None
) -> "DataFrame":
    """Like `fills`, with the columns of `polybus fills --payouts --csv`."""
    return _frame(make_request("payouts", account, start, end), data_dir)


def conversions(
    account: str | None = None, start: Time | None = None, end: Time | None = None, data_dir: Path | str | None = None
) -> "DataFrame":
    """Like `fills`, for merges, splits and redemptions, with the columns of `polybus fills --conversions --csv`."""
    return _frame(make_request("conversions", account, start, end), data_dir)


def _frame(request: HistoryRequest, data_dir: Path | str | None) -> "DataFrame":
    try:
        import polars as pl

        from polybus.recording.arrow import TableBuilder
    except (ImportError, RecordingError):
        raise HistoryError("data frames need Polars and pyarrow: install polybus[research], or write CSV") from None

    path = find_file(running_data_dir(None) if data_dir is None else Path(data_dir).expanduser())
    if is_of_demo(path):
        warnings.warn(f"this is the demo's history, of SIMULATED data, from {path}", stacklevel=3)
    builder = TableBuilder(COLUMNS[request.table])
    try:
        for rows in read_file(path, request):
            builder.add(page_cells(request.table, rows))
        return pl.DataFrame(builder.build())
    except RecordingError as error:
        raise HistoryError(str(error)) from None
