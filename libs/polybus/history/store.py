"""Writes the history's rows, and reads them a page at a time."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Final

from polybus.history.database import FileDatabase, HistoryError, MemoryDatabase
from polybus.history.paging import PageQuery
from polybus.history.schema import ROW_TYPES, TABLE_OF, to_columns
from polybus.wire.accounts import FILL_STATUS_RANKS
from polybus.wire.history import HistoryPage, HistoryRequest, Row, Table

__all__ = ["FILE_NAME", "History", "HistoryError"]

FILE_NAME: Final = "history.sqlite3"
"""Directly in the trader's `data_dir`."""


class History:
    """Threads may share one, and processes may share its file. A failure is a `HistoryError`, and changes nothing."""

    def __init__(self, path: Path | None) -> None:
        """None is in memory. The file and its folder are made by the first write."""
        self._place = "memory" if path is None else str(path)
        self._database = MemoryDatabase() if path is None else FileDatabase(path)
        self._lock = threading.Lock()

    def write(self, rows: Sequence[Row]) -> None:
        """One durable transaction. A row replaces the one with its key, unless that one is further along."""

        def upsert(connection: sqlite3.Connection) -> None:
            for row in rows:
                columns = to_columns(row)
                connection.execute(_upsert_statement(TABLE_OF[type(row)], tuple(columns)), tuple(columns.values()))

        if rows:
            with self._access("write to"):
                self._database.write(upsert)

    def page(self, request: HistoryRequest) -> HistoryPage:
        """Oldest first, or with `after_seq` in the order of `seq`. Raises `RequestError` for a bad request."""
        query = PageQuery(request)
        with self._access("read"):
            page = self._database.read(query.run)
        if page is None and request.cursor is not None:
            raise HistoryError(f"the history in {self._place} was deleted before its last page was read")
        return page or HistoryPage(rows=[])

    def has_account(self, name: str) -> bool:
        """Whether any table has a row of this account."""

        def search(connection: sqlite3.Connection) -> bool:
            queries = (f"SELECT 1 FROM {table} WHERE account = ? LIMIT 1" for table in ROW_TYPES)
            return any(connection.execute(query, (name,)).fetchall() for query in queries)

        with self._access("read"):
            return bool(self._database.read(search))

    def close(self) -> None:
        """Waits for a call that is under way. A history in memory loses its rows."""
        with self._lock:
            self._database.close()

    @contextmanager
    def _access(self, verb: str) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except (sqlite3.Error, OSError, ValueError, OverflowError) as error:
                raise HistoryError(f"cannot {verb} the history in {self._place}: {error}") from error


@cache
def _upsert_statement(table: Table, columns: tuple[str, ...]) -> str:
    """An update keeps the `row_id`, and with it the row's place among those of its time."""
    values = ", ".join("?" for _ in columns)
    changes = ", ".join(f"{name} = excluded.{name}" for name in columns if name != "key")
    return (
        f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({values})"
        f" ON CONFLICT (key) DO UPDATE SET {changes} WHERE {_may_replace(table)}"
    )


def _may_replace(table: Table) -> str:
    """A deposed trader may write late, and must not undo what its successor wrote."""
    if table == "fills":
        return f"{_rank('excluded.status')} >= {_rank('fills.status')}"
    if table == "orders":
        return "excluded.updated_us >= orders.updated_us"
    return "TRUE"


def _rank(column: str) -> str:
    cases = " ".join(f"WHEN '{status}' THEN {rank}" for status, rank in FILL_STATUS_RANKS.items())
    return f"CASE {column} {cases} END"
