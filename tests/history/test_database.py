"""The history's file under other processes, crashes and faults."""

import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from polybus.history.store import FILE_NAME, History, HistoryError
from polybus.wire.history import HistoryRequest
from tests.history.rows import ONE_OF_EACH, fill, keys, read, save
from tests.support.cluster import ROOT

SAMPLE = Path(__file__).with_name("version-1.sqlite3")
PRELUDE = """
import itertools, os, pathlib, resource, sys
from polybus.history.store import History, HistoryError
from tests.history.rows import fill, keys
history = History(pathlib.Path(sys.argv[1]))
"""
WRITE_FOR_EVER = """
for number in itertools.count():
    history.write([fill(f"{os.getpid()}-{number}-{part}") for part in range(5)])
    print(f"{os.getpid()}-{number}-4", flush=True)
"""
AS_ANOTHER_USER = """
if os.getuid() == 0:  # root may write anywhere
    os.setuid(65534)
"""


@contextmanager
def process(path, code):
    argv = [sys.executable, "-c", PRELUDE + code, path]
    with subprocess.Popen(argv, cwd=ROOT, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child
        finally:
            child.kill()


def output(path, code):
    with process(path, code) as child:
        return child.stdout.read().splitlines()


@pytest.fixture
def path(tmp_path):
    return tmp_path / FILE_NAME


def test_a_file_of_version_1_can_be_read_and_written(path):
    history = History(shutil.copyfile(SAMPLE, path))
    assert {table: read(history, table=table) for table in ONE_OF_EACH} == {
        table: [row] for table, row in ONE_OF_EACH.items()
    }
    history.write([fill("later")])
    assert keys(history) == ["f1", "later"]


def test_only_a_write_makes_the_file_and_its_folder(tmp_path):
    folder = tmp_path / "a?b #%41" / "state"
    history = History(folder / FILE_NAME)
    assert keys(history) == [] and not history.has_account("maker") and os.listdir(tmp_path) == []
    history.write([fill()])
    assert keys(history) == ["f1"] and os.listdir(folder) == [FILE_NAME]


def test_the_call_after_a_failure_tries_again(tmp_path):
    (tmp_path / "state").write_text("a file in the folder's place")
    history = History(tmp_path / "state" / FILE_NAME)
    with pytest.raises(HistoryError, match="Not a directory"):
        history.write([fill()])
    (tmp_path / "state").unlink()
    history.write([fill()])
    assert keys(history) == ["f1"]


@pytest.mark.parametrize("put_in_place", [shutil.copyfile, os.replace])
def test_a_file_that_was_replaced_is_used(path, put_in_place):
    history = History(path)
    history.write([fill("old")])
    save(path.parent / "backup", [fill("restored")])
    put_in_place(path.parent / "backup" / FILE_NAME, path)
    history.write([fill("new")])
    assert keys(history) == keys(History(path)) == ["restored", "new"]


def test_a_file_that_was_deleted_is_made_again_though_a_program_has_it_open(path):
    history = History(path)
    history.write([fill("old")])
    with closing(sqlite3.connect(path)) as other:
        other.execute("SELECT * FROM fills").fetchall()
        history.write([fill("in the log")])
        cursor = history.page(HistoryRequest(limit=1)).next_cursor
        path.unlink()
        with pytest.raises(HistoryError, match="deleted before its last page"):
            history.page(HistoryRequest(cursor=cursor))
        history.write([fill("new")])
    assert keys(history) == ["new"]


def set_version(path, version):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(f"PRAGMA user_version = {version}")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: set_version(path, 2), "format version 2"),
        (lambda path: set_version(path, 0), "not a polybus history"),
        (lambda path: path.write_text("time,account\n" * 100), "not a database"),
        (lambda path: os.truncate(path, 10_000), "malformed"),
    ],
)
def test_a_file_that_cannot_be_used_is_left_alone(path, spoil, message):
    history = History(path)
    history.write([fill()])
    spoil(path)
    before = path.read_bytes()
    for call in (lambda: history.write([fill("f2")]), lambda: keys(history), lambda: history.has_account("maker")):
        with pytest.raises(HistoryError, match=message):
            call()
    assert path.read_bytes() == before and os.listdir(path.parent) == [FILE_NAME]


def test_a_value_that_was_edited_to_nonsense_is_an_error(path):
    save(path.parent, [fill()])
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE fills SET price = 'cheap'")
    with pytest.raises(HistoryError, match="price"):
        keys(History(path))


def test_a_full_disk_loses_nothing_that_was_written(path):
    save(path.parent, [fill()])
    code = """
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))
try:
    history.write([fill(str(number)) for number in range(5000)])
except HistoryError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
history.write([fill("later")])
"""
    assert output(path, code) == [f"cannot write to the history in {path}: disk I/O error"]
    assert keys(History(path)) == ["f1", "later"]


def test_a_long_query_does_not_hold_up_a_write(path):
    save(path.parent, [fill()])
    with closing(sqlite3.connect(path, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM fills").fetchall()
        save(path.parent, [fill("f2")])
        assert keys(History(path)) == ["f1", "f2"]


def test_two_writers_that_are_killed_lose_no_finished_write_and_leave_no_part_of_one(path):
    history, finished = History(path), set()
    for _ in range(3):
        with process(path, WRITE_FOR_EVER) as first, process(path, WRITE_FOR_EVER) as second:
            for writer in [first, second] * 5:
                finished.add(writer.stdout.readline().strip())
                assert history.page(HistoryRequest(limit=5)).rows
        found = keys(history)
        assert finished <= set(found) and len(found) % 5 == 0


@pytest.mark.parametrize("killed", [False, True])
def test_a_read_only_folder_can_be_read(killed):
    with tempfile.TemporaryDirectory() as name:  # another user cannot enter pytest's folders
        path = Path(name, FILE_NAME)
        save(path.parent, [fill()])
        keep_the_log = "import sqlite3; other = sqlite3.connect(sys.argv[1]); other.execute('SELECT 1 FROM fills')\n"
        output(path, (keep_the_log if killed else "") + "history.write([fill('f2')]); os._exit(0)")
        assert Path(f"{path}-wal").exists() == killed
        for file in path.parent.iterdir():
            file.chmod(0o444)
        path.parent.chmod(0o555)
        code = """
print(*keys(history))
try:
    history.write([fill("f3")])
except HistoryError as error:
    print(error)
"""
        found, refusal = output(path, AS_ANOTHER_USER + code)
    assert found == "f1 f2" and refusal.endswith("is read-only")
