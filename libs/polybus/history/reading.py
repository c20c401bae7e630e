"""Finds the history's file and reads it as a person asks, for `polybus fills` and the data frames alike."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import date
from pathlib import Path

from msgspec.structs import replace

from polybus.history.store import FILE_NAME, History, HistoryError
from polybus.recording.format import Instant, RecordingError, to_micros
from polybus.runtime.config.running import DEMO_FOLDER, DEMO_STATE_FOLDER, REDIS_FILES
from polybus.wire.accounts import ACCOUNT_NAME
from polybus.wire.history import HistoryPage, HistoryRequest, Row, Table

Time = Instant | date

_LATEST_US = 2**53 - 1
_TIME_FORMS = "a date such as 2026-07-04, a time such as 2026-07-04T21:30:00Z, or microseconds since 1970"
_LEFT_BY_A_REAL_CLUSTER = (FILE_NAME, REDIS_FILES, "logs")


def make_request(table: Table, account: str | None, start: Time | None, end: Time | None) -> HistoryRequest:
    if account is not None and not re.match(ACCOUNT_NAME, account):
        raise HistoryError(f"{account[:60]!a} is not an account's name, which has up to 40 of a-z, 0-9, _ and -")
    from_us = None if start is None else _to_micros(start)
    to_us = None if end is None else _to_micros(end)
    if from_us is not None and to_us is not None and from_us >= to_us:
        raise HistoryError("the end must be after the start. A date means 00:00 UTC, so end a day with the next date")
    return HistoryRequest(table=table, account=account, from_us=from_us, to_us=to_us)


def _to_micros(time: Time) -> int:
    instant = time.isoformat() if isinstance(time, date) else time
    if isinstance(instant, str) and instant.startswith("+"):
        raise HistoryError(f"{instant[:60]!a} is an offset, and the history has no start for it: give {_TIME_FORMS}")
    try:
        at_us = to_micros(instant, origin_us=0)
    except RecordingError:
        raise HistoryError(f"{str(instant)[:60]!a} is not a time: give {_TIME_FORMS}") from None
    return min(max(at_us, 0), _LATEST_US)


def find_file(data_dir: Path) -> Path:
    """The demo's counts only where no real cluster has run."""
    real, demo = data_dir / FILE_NAME, data_dir / DEMO_FOLDER / DEMO_STATE_FOLDER / FILE_NAME
    try:
        has_real_cluster = any(any(data_dir.glob(pattern)) for pattern in _LEFT_BY_A_REAL_CLUSTER)
        if not has_real_cluster and demo.exists():
            return demo
        if real.exists():
            return real
    except OSError as error:
        raise HistoryError(f"cannot read {data_dir}: {error.strerror}") from None
    raise HistoryError(
        f"there is no history at {os.path.abspath(real)}. The trader makes it in its data_dir when it has a first row"
    )


def is_of_demo(path: Path) -> bool:
    return path.parent.parts[-2:] == (DEMO_FOLDER, DEMO_STATE_FOLDER)


def read_file(path: Path, request: HistoryRequest) -> Iterator[list[Row]]:
    """The rows of every page. An account that the file does not know is an error."""
    with closing(History(path)) as history:
        if request.account is not None and not history.has_account(request.account):
            raise HistoryError(f"the history in {path} has no account named {request.account}")
        yield from all_pages(history.page(request), request, history.page)


def all_pages(
    first: HistoryPage, request: HistoryRequest, fetch: Callable[[HistoryRequest], HistoryPage]
) -> Iterator[list[Row]]:
    """The rows of the first page, and of each one after it."""
    page = first
    yield page.rows
    while page.next_cursor is not None:
        page = fetch(replace(request, cursor=page.next_cursor))
        yield page.rows
