"""Transactions on the history's SQLite database, in a file or in memory."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from polybus.history.schema import CREATE, VERSION

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

BUSY_SECS = 5.0
"""How long to wait for another process's transaction."""
READ_ONLY_TRIES = 100
READ_ONLY_PAUSE_SECS = 0.01


class HistoryError(Exception):
    """The history cannot be read or written as asked. The text says why, for the person who asked."""


class MemoryDatabase:
    def __init__(self) -> None:
        self._connection: sqlite3.Connection | None = None

    def write(self, work: Work[None]) -> None:
        if self._connection is None:
            self._connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
            self._connection.executescript(CREATE)
        with self._connection:
            self._connection.execute("BEGIN")
            work(self._connection)

    def read(self, work: Work[T]) -> T | None:
        """None if nothing was ever written."""
        return None if self._connection is None else work(self._connection)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


class FileDatabase:
    """A file with a write-ahead log, so that no reader holds up the trader.

    Each transaction opens the file anew. A connection that stayed open would go on writing to a file that was deleted,
    and its log would corrupt a file that was put in the old one's place.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def write(self, work: Work[None]) -> None:
        path = Path(os.path.realpath(self._path))
        if _is_missing(path):
            _create(path)
        elif not _is_writable(path):
            # SQLite would leave a read-only log behind, which stops writes even after the file's mode is corrected.
            raise HistoryError(f"cannot write to the history in {self._path}: the file or its folder is read-only")
        self._transact(path, "mode=rw", "BEGIN IMMEDIATE", work)

    def read(self, work: Work[T]) -> T | None:
        """None if nothing was ever written."""
        path = Path(os.path.realpath(self._path))
        if _is_missing(path):
            return None
        if _is_writable(path):
            return self._transact(path, "mode=rw", "BEGIN", work)  # with mode=ro it could not remove the log afterwards
        return self._read_without_writing(path, work)

    def close(self) -> None:
        """Nothing is open between transactions."""

    def _read_without_writing(self, path: Path, work: Work[T]) -> T:
        """Without a log to join, SQLite can only read with no locks. So try again if a writer came or went."""
        failure = sqlite3.Error("it keeps changing, and this user may not lock it")
        for _ in range(READ_ONLY_TRIES):
            modified_ns = path.stat().st_mtime_ns
            try:
                if _beside(path, "-wal").exists():
                    return self._transact(path, "mode=ro", "BEGIN", work)
                result = self._transact(path, "immutable=1", "BEGIN", work)
                if not _beside(path, "-wal").exists() and path.stat().st_mtime_ns == modified_ns:
                    return result
            except sqlite3.Error as error:
                failure = error
            time.sleep(READ_ONLY_PAUSE_SECS)
        raise failure

    def _transact(self, path: Path, access: str, begin: str, work: Work[T]) -> T:
        connection = sqlite3.connect(f"{path.as_uri()}?{access}", BUSY_SECS, isolation_level=None, uri=True)
        with closing(connection), connection:
            connection.execute("PRAGMA synchronous = FULL")
            connection.execute(begin)
            self._check_version(connection)
            return work(connection)

    def _check_version(self, connection: sqlite3.Connection) -> None:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise HistoryError(
                f"{self._path} has format version {version}, and this polybus knows only {VERSION}: upgrade polybus"
            )
        if version != VERSION:
            raise HistoryError(f"{self._path} is an SQLite database, but not a polybus history")


def _is_missing(path: Path) -> bool:
    try:
        return path.stat().st_size == 0
    except FileNotFoundError:
        return True


def _is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _create(path: Path) -> None:
    """The file gets its name only once it has its tables. A lock on the folder lets one process make it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        if not _is_missing(path):
            return
        for leftover in ("-wal", "-shm", ".new", ".new-journal", ".new-wal", ".new-shm"):
            _beside(path, leftover).unlink(missing_ok=True)
        draft = _beside(path, ".new")
        with closing(sqlite3.connect(draft, isolation_level=None)) as connection:
            connection.execute("PRAGMA synchronous = FULL")
            connection.executescript(CREATE)
            connection.execute("PRAGMA journal_mode = WAL")
        draft.replace(path)
        os.fsync(folder)
    finally:
        os.close(folder)
