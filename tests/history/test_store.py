"""What the history keeps, and how it pages."""

import itertools
import random
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal

import pytest

from polybus.history.paging import PageQuery
from polybus.history.store import FILE_NAME, History, HistoryError
from polybus.wire.errors import BAD_REQUEST, RequestError
from polybus.wire.history import HistoryRequest
from tests.history.rows import ONE_OF_EACH, adjustment, fill, keys, order, payout, read, save

STATUSES = ["matched", "failed", "failed_for_good", "confirmed"]


@pytest.fixture(params=["file", "memory"])
def history(request, tmp_path):
    with closing(History(tmp_path / FILE_NAME if request.param == "file" else None)) as made:
        yield made


def test_each_kind_of_row_comes_back_once_however_often_it_is_written(history):
    for _ in range(2):
        history.write(list(ONE_OF_EACH.values()))
    for table, row in ONE_OF_EACH.items():
        assert read(history, table=table) == [row]


def test_sql_sees_amounts_as_exact_text(tmp_path):
    save(tmp_path, [fill(size=Decimal("1E+2"), notional=Decimal("123456789012345678.000001"), fee=Decimal("1E-7"))])
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection:
        found = connection.execute("SELECT size, price, notional, fee, transaction_hash FROM fills").fetchall()
    assert found == [("100", "0.40", "123456789012345678.000001", "0.0000001", "0xcd")]


def test_a_fill_never_goes_back_to_a_lower_status(history):
    for first, second in itertools.product(STATUSES, repeat=2):
        earlier, later = fill(first + second, status=first), fill(first + second, status=second, transaction="0xef")
        history.write([earlier])
        history.write([later])
        assert read(history)[-1] == (later if STATUSES.index(second) >= STATUSES.index(first) else earlier)


def test_an_order_never_goes_back_to_an_older_update(history):
    for updated_us, filled, kept in [(10, 1, 1), (9, 2, 1), (10, 3, 3), (11, 4, 4)]:
        history.write([order(updated_us=updated_us, filled=Decimal(filled))])
        assert [row.order.filled for row in read(history, table="orders")] == [kept]


def test_a_write_that_fails_keeps_none_of_its_rows(history):
    with pytest.raises(HistoryError, match="cannot write to the history"):
        history.write([fill("good"), fill("bad", at_us=2**70)])
    history.write([fill("next")])
    assert keys(history) == ["next"]


@pytest.mark.parametrize("limit", [1, 7, 500])
def test_pages_are_oldest_first_and_then_in_the_order_of_first_writing(history, limit):
    rng = random.Random(limit)
    rows = [fill(f"{rng.random()}", at_us=rng.randrange(6), account=rng.choice("ab")) for _ in range(120)]
    history.write(rows)
    history.write(rng.sample(rows, 60))
    rows.sort(key=lambda row: row.at_us)
    assert read(history, limit=limit) == rows
    chosen = [row for row in rows if row.account == "a" and 2 <= row.at_us < 5]
    assert read(history, limit=limit, account="a", from_us=2, to_us=5) == chosen


def test_a_cursor_outlasts_writes_and_a_full_last_page_has_none(history):
    history.write([fill(key, at_us=5) for key in "cba"])
    cursor = history.page(HistoryRequest(limit=2)).next_cursor
    history.write([fill("older", at_us=4), fill("c", at_us=5), fill("newer", at_us=5)])
    page = history.page(HistoryRequest(limit=2, cursor=cursor))
    assert ([row.key for row in page.rows], page.next_cursor) == (["a", "newer"], None)


def test_after_seq_gives_what_later_messages_announced_in_their_order(history):
    seqs = {"again": (1, 8, 9), "seen": (4,), "new": (5,), "never": ()}
    history.write([fill(key, seqs=each, at_us=number) for number, (key, each) in enumerate(seqs.items())])
    history.write([fill("other", account="other", seqs=(7,)), payout("paid", seq=4), payout("unpaid", seq=6)])
    assert keys(history, account="maker", after_seq=4, limit=1) == ["new", "again"]
    assert keys(history, account="maker", after_seq=0, from_us=1, limit=1) == ["seen", "new"]
    assert keys(history, account="maker", after_seq=4, table="payouts") == ["unpaid"]


@pytest.mark.parametrize(
    "fields",
    [
        {"after_seq": 1},
        {"after_seq": 1, "account": "maker", "table": "orders"},
        {"cursor": ""},
        {"cursor": "fills:at_us:1:" + "9" * 30},
        {"cursor": "payouts:at_us:1:1"},
        {"cursor": "fills:at_us:1:1", "after_seq": 1, "account": "maker"},
        {"limit": 0},
    ],
)
def test_a_bad_request_is_refused(history, fields):
    with pytest.raises(RequestError) as refused:
        history.page(HistoryRequest(**fields))
    assert refused.value.code == BAD_REQUEST


@pytest.mark.parametrize("fields", [{}, {"account": "maker", "from_us": 0}, {"account": "maker", "after_seq": 0}])
def test_the_work_for_a_page_does_not_grow_with_the_table(tmp_path, fields):
    def most_instructions(count):
        save(tmp_path, [fill(str(number)) for number in range(count)])  # all of one time and one seq
        cursor, costs = None, []
        with closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection:
            for _ in range(count // 20):
                steps = itertools.count()
                connection.set_progress_handler(lambda steps=steps: next(steps) < 0, 1)
                cursor = PageQuery(HistoryRequest(limit=20, cursor=cursor, **fields)).run(connection).next_cursor
                costs.append(next(steps))
        return max(costs[1:])  # the first also reads the schema

    assert most_instructions(100) == pytest.approx(most_instructions(3000), rel=0.1)


def test_an_account_is_known_by_a_row_in_any_table(history):
    assert not history.has_account("a")
    history.write([fill(account="a"), payout(account="b"), order(account="c"), adjustment(account="d")])
    assert [history.has_account(name) for name in "abcde"] == [True, True, True, True, False]


def test_threads_can_share_a_history(history):
    def write_and_count(number):
        history.write([fill(f"{number}a"), fill(f"{number}b")])
        return len(read(history))

    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(write_and_count, range(40)))
    assert max(counts) == 80 and all(count % 2 == 0 for count in counts)


def test_the_store_imports_nothing_heavy():
    code = "import sys, polybus.history.store; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"polars", "pyarrow", "pydantic", "polybus.runtime", "polybus.recording"} & set(modules)
