"""The queries that read one page of a table, and the cursor between pages."""

import re
import sqlite3
from typing import Any, NamedTuple

from polybus.history.schema import TABLES_WITH_SEQ, from_columns
from polybus.wire.errors import BAD_REQUEST, RequestError
from polybus.wire.history import MAX_ROWS, HistoryPage, HistoryRequest

_CURSOR = re.compile(r"(\w+):(\w+):(-?[0-9]{1,18}):([0-9]{1,18})")


class _Cursor(NamedTuple):
    """The last row of the page before."""

    sort_value: int
    row_id: int


class PageQuery:
    """Rows are sorted by time, or with `after_seq` by `seq`, and then by `row_id`. Each order has an index."""

    def __init__(self, request: HistoryRequest) -> None:
        """Raises `RequestError`."""
        _check(request)
        self._request = request
        self._sort_column = "at_us" if request.after_seq is None else "seq"
        self._cursor = None if request.cursor is None else self._parse_cursor(request.cursor)

    def run(self, connection: sqlite3.Connection) -> HistoryPage:
        request, column = self._request, self._sort_column
        wanted = request.limit + 1  # one more shows whether another page follows
        start = (request.from_us or 0) if request.after_seq is None else request.after_seq + 1
        found = []
        if self._cursor is not None and self._cursor.sort_value >= start:
            # For `(at_us, row_id) > (?, ?)` SQLite would step over all the earlier rows of the cursor's time.
            found += self._select(connection, f"{column} = ? AND row_id > ?", self._cursor, wanted)
            start = self._cursor.sort_value + 1
        found += self._select(connection, f"{column} >= ?", (start,), wanted - len(found))
        page = HistoryPage(rows=[from_columns(request.table, each) for each in found[: request.limit]])
        if len(found) == wanted:
            last = found[request.limit - 1]
            page.next_cursor = f"{request.table}:{column}:{last[column]}:{last['row_id']}"
        return page

    def _select(
        self, connection: sqlite3.Connection, condition: str, values: tuple[int, ...], limit: int
    ) -> list[dict[str, Any]]:
        request = self._request
        optional = {"account = ?": request.account, "at_us < ?": request.to_us}
        if self._sort_column != "at_us":
            optional["at_us >= ?"] = request.from_us
        filters = {text: value for text, value in optional.items() if value is not None}
        indexed = self._sort_column if request.account is None else f"account_{self._sort_column}"
        rows = connection.execute(
            f"SELECT * FROM {request.table} INDEXED BY {request.table}_by_{indexed}"
            f" WHERE {' AND '.join([condition, *filters])} ORDER BY {self._sort_column}, row_id LIMIT ?",
            [*values, *filters.values(), limit],
        )
        names = [description[0] for description in rows.description]
        return [dict(zip(names, row, strict=True)) for row in rows]

    def _parse_cursor(self, text: str) -> _Cursor:
        match = _CURSOR.fullmatch(text)
        if match is None or match[1] != self._request.table or match[2] != self._sort_column:
            raise RequestError(BAD_REQUEST, "cursor is not the next_cursor of a page of this request")
        return _Cursor(int(match[3]), int(match[4]))


def _check(request: HistoryRequest) -> None:
    if not 1 <= request.limit <= MAX_ROWS:
        raise RequestError(BAD_REQUEST, f"limit must be from 1 to {MAX_ROWS}")
    if request.after_seq is not None and request.account is None:
        raise RequestError(BAD_REQUEST, "after_seq needs an account")
    if request.after_seq is not None and request.table not in TABLES_WITH_SEQ:
        raise RequestError(BAD_REQUEST, "after_seq is only for fills, payouts and conversions")
