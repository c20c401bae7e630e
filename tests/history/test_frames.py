"""The history as data frames, and the manual's examples."""

import fcntl
import json
import re
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from polybus.history import HistoryError, fills, payouts
from polybus.history.columns import COLUMNS
from polybus.history.store import FILE_NAME
from polybus.runtime.config.running import RUNNING_FILE, latest_link
from tests.history.rows import DAY_US, JULY_4_US, TOKEN, fill, payout, save
from tests.support.cluster import ROOT


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))


async def test_fills_have_the_csvs_columns_exact_amounts_and_utc_times_inside_an_event_loop(tmp_path):
    save(tmp_path / "polybus-data", [fill(str(number), slug="=1", maker=False) for number in range(1001)])
    frame = fills()
    first = frame.row(0, named=True)
    assert frame.columns == list(COLUMNS["fills"]) and frame["fee"].sum() == Decimal("0.001001")
    assert (first["time"], first["price"]) == (datetime(2026, 7, 4, tzinfo=UTC), Decimal("0.4"))
    assert (first["slug"], first["liquidity"], first["token"]) == ("=1", "taker", TOKEN)


def test_an_account_and_times_choose_rows_and_an_empty_frame_keeps_its_types(tmp_path):
    save(tmp_path, [payout(str(day), at_us=JULY_4_US + day * DAY_US, payout=Decimal(-day)) for day in range(4)])
    frame = payouts("maker", date(2026, 7, 5), datetime(2026, 7, 7), str(tmp_path))
    assert frame["payout"].to_list() == [-1, -2]
    empty = payouts(start="1900-01-01", end="2000-01-01", data_dir=tmp_path)
    assert empty.is_empty() and empty.schema == frame.schema


def test_errors_are_those_of_the_command(tmp_path):
    with pytest.raises(HistoryError, match="there is no history at"):
        fills()
    save(tmp_path / "polybus-data", [fill()])
    with pytest.raises(HistoryError, match="no account named nobody"):
        fills("nobody")
    with pytest.raises(HistoryError, match="is an offset"):
        fills(start="+2h")


def test_the_demos_file_comes_with_a_warning_and_yields_to_a_real_one(tmp_path):
    save(tmp_path / "polybus-data/demo/state", [fill("demo")])
    with pytest.warns(UserWarning, match="SIMULATED"):
        assert fills()["id"].to_list() == ["demo"]
    save(tmp_path / "polybus-data", [fill("real")])
    assert fills()["id"].to_list() == ["real"]


@pytest.mark.filterwarnings("ignore:this is the demo")
@pytest.mark.parametrize("kind", ["real", "demo"])
def test_the_file_of_an_up_that_runs_in_another_directory_is_found(tmp_path, kind):
    folder = tmp_path / "elsewhere"
    save(folder, [fill("real")])
    save(folder / "demo/state", [fill("demo")])
    chosen = {"POLYBUS_NATS_URL": "nats://127.0.0.1:9"}
    if kind == "demo":
        chosen["POLYBUS_DATA_DIR"] = str(folder / "demo/state")
    (folder / RUNNING_FILE).write_text(json.dumps(chosen))
    latest_link().parent.mkdir(parents=True)
    latest_link().symlink_to(folder / RUNNING_FILE)
    with (folder / RUNNING_FILE).open() as running:
        fcntl.flock(running, fcntl.LOCK_EX)
        assert fills()["id"].to_list() == [kind]


def test_the_manuals_python_and_sql_run(tmp_path, capsys):
    save(tmp_path / "polybus-data", [fill(), fill("f2", status="failed"), payout()])
    page = (ROOT / "docs/reference/history.md").read_text(encoding="utf-8")
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], {})
    assert [Decimal(line) for line in capsys.readouterr().out.split()] == [Decimal("0.000001"), Decimal("10.5")]
    with closing(sqlite3.connect(tmp_path / "polybus-data" / FILE_NAME)) as connection:
        found = connection.execute(re.search(r"(?s)```sql\n(.*?)```", page)[1]).fetchall()
    assert found == [("2026-07-04", "maker", 1)]
