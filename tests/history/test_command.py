"""`polybus fills`, with a stand-in for the trader and without one."""

import asyncio
import csv
import io
import json
import os
import subprocess
import sys
from decimal import Decimal

import msgspec
import pytest

from polybus.history.store import FILE_NAME, History
from polybus.wire.accounts import UNKNOWN_ACCOUNT
from polybus.wire.errors import NOT_READY, Failure
from polybus.wire.history import GET_HISTORY, HistoryRequest, Row
from tests.history.rows import DAY_US, JULY_4_US, ONE_OF_EACH, TOKEN, fill, save
from tests.support.settings import environment

HOSTILE = "=HYPERLINK(1)\x1b[2J\n\u202e,é"
CSV = {
    "fills": "time,account,mode,slug,market,outcome,side,size,price,notional,fee,liquidity,status,"
    "id,client_id,venue_order_id,venue_trade_id,transaction_hash,token\n"
    "2026-07-04T00:00:00.000000Z,maker,live,rain-in-london,0x5f65,Yes,BUY,10.5,0.4,4.2,0.000001,maker,confirmed,"
    f"f1,c1,0xab,28c4d2eb,0xcd,{TOKEN}\n",
    "payouts": "time,account,mode,slug,market,winner,size,cost,payout,correction\n"
    "2026-07-04T00:00:00.000000Z,maker,live,rain-in-london,0x5f65,Yes,10.5,4.200001,10.5,False\n",
    "orders": "time,account,mode,slug,market,outcome,side,time_in_force,size,price,amount,filled,notional,fees,"
    "state,reason,detail,created,client_id,venue_order_id,token\n"
    "2026-07-04T00:00:00.000000Z,maker,live,rain-in-london,0x5f65,Yes,BUY,GTC,20,0.4,,10.5,4.2,0,"
    f"cancelled,requested,,2026-07-03T23:59:59.999999Z,c1,0xab,{TOKEN}\n",
    "adjustments": "time,account,mode,kind,cash,slug,market,outcome,size,cost,token\n"
    "2026-07-04T00:00:00.000000Z,,live,withdrawal,-25.5,,,,0,0,\n",
}


@pytest.fixture
def run(tmp_path):
    """Runs the command in `tmp_path`, which is also its `data_dir`."""

    def command(*arguments, **settings):
        variables = os.environ | environment({"data_dir": tmp_path} | settings)
        argv = [sys.executable, "-m", "polybus.cli", "fills", *arguments]
        return subprocess.run(argv, env=variables, cwd=tmp_path, capture_output=True, encoding="utf-8")

    return command


def records(text):
    return list(csv.DictReader(io.StringIO(text)))


async def serve(nc, rows, *, refuse=lambda request: None):
    history = History(None)
    history.write(rows)

    async def answer(message):
        request = msgspec.json.decode(message.data, type=HistoryRequest)
        await message.respond(msgspec.json.encode(refuse(request) or history.page(request)))

    await nc.subscribe(GET_HISTORY, cb=answer)
    await nc.flush()


@pytest.mark.parametrize("table", CSV)
def test_each_table_is_read_from_the_file_when_no_trader_answers(run, tmp_path, table):
    save(tmp_path, list(ONE_OF_EACH.values()))
    choice = [] if table == "fills" else [f"--{table}"]
    done = run("--csv", *choice)
    assert (done.returncode, done.stdout) == (0, CSV[table])
    assert done.stderr.startswith("No trader answered") and str(tmp_path / FILE_NAME) in done.stderr
    assert msgspec.json.decode(run("--json", *choice).stdout, type=Row) == ONE_OF_EACH[table]
    assert run(*choice).stdout.splitlines()[1].startswith("2026-07-04T00:00:00.000Z")


async def test_every_page_comes_from_the_trader(run, tmp_path, nc, nats_url):
    save(tmp_path, [fill("only in the file")])
    await serve(nc, [fill(str(number)) for number in range(1201)])
    done = await asyncio.to_thread(run, "--csv", "out.csv", nats_url=nats_url)
    assert (done.stdout, done.stderr) == ("", "Wrote 1,201 rows to out.csv.\n")
    assert [row["id"] for row in records((tmp_path / "out.csv").read_text())] == list(map(str, range(1201)))


async def test_the_traders_refusal_is_an_error(run, tmp_path, nc, nats_url):
    save(tmp_path, [fill()])
    await serve(nc, [], refuse=lambda request: Failure("there is no account maker", UNKNOWN_ACCOUNT))
    done = await asyncio.to_thread(run, "--csv", "--account", "maker", nats_url=nats_url)
    assert (done.returncode, done.stdout, done.stderr) == (1, "", "polybus: there is no account maker\n")


async def test_the_file_is_read_if_nats_runs_but_no_trader_is_ready(run, tmp_path, nc, nats_url):
    save(tmp_path, [fill()])
    assert (await asyncio.to_thread(run, "--csv", nats_url=nats_url)).stdout == CSV["fills"]
    await serve(nc, [], refuse=lambda request: Failure("the journal is being loaded", NOT_READY))
    done = await asyncio.to_thread(run, "--csv", nats_url=nats_url)
    assert done.stdout == CSV["fills"] and "the journal is being loaded" in done.stderr


async def test_a_trader_that_stops_half_way_leaves_the_earlier_csv(run, tmp_path, nc, nats_url):
    (tmp_path / "out.csv").write_text("earlier")
    rows = [fill(str(number)) for number in range(501)]
    await serve(nc, rows, refuse=lambda request: request.cursor and Failure("stopping", NOT_READY))
    done = await asyncio.to_thread(run, "--csv", "out.csv", nats_url=nats_url)
    assert done.returncode == 1 and "before the last row" in done.stderr
    assert os.listdir(tmp_path) == ["out.csv"] and (tmp_path / "out.csv").read_text() == "earlier"


def test_an_account_and_times_choose_rows(run, tmp_path):
    times = {"before": -1, "first": 0, "last": DAY_US - 1, "after": DAY_US}
    save(tmp_path, [fill(key, at_us=JULY_4_US + us) for key, us in times.items()] + [fill("other", account="other")])
    done = run("--json", "--account", "maker", "--from", "2026-07-04", "--to", "2026-07-05T02:00+02:00")
    assert [json.loads(line)["key"] for line in done.stdout.splitlines()] == ["first", "last"]
    assert run("--from", "2027-01-01").stdout == "No fills.\n"


def test_outside_text_stays_text(run, tmp_path):
    save(tmp_path, [fill(slug=HOSTILE, outcome="-1", fee=Decimal("-0.02"))])
    (row,) = records(run("--csv").stdout)
    assert (row["slug"], row["outcome"], row["fee"]) == (r"'=HYPERLINK(1)\x1b[2J\n\u202e,é", "'-1", "-0.02")
    _, line = run().stdout.splitlines()
    assert r"=HYPERLINK(1)\x1b[2J\n\u202e,é" in line and line.isprintable()


def test_the_table_lists_every_row_and_repeats_its_header_when_it_widens(run, tmp_path):
    save(tmp_path, [fill(str(number), size=Decimal(1 if number < 1000 else 12345)) for number in range(1001)])
    lines = run().stdout.splitlines()
    assert len(lines) == 1003
    assert lines[-2:] == [
        "time                      account  mode  slug            outcome  side   size  price  notional       fee"
        "  liquidity  status",
        "2026-07-04T00:00:00.000Z  maker    live  rain-in-london  Yes      BUY   12345    0.4       4.2  0.000001"
        "  maker      confirmed",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--csv", "--account", "nobody"], "has no account named nobody"),
        (["--account", "No\x1bBody"], r"'No\x1bBody' is not an account's name"),
        (["--from", "+2h"], "'+2h' is an offset"),
        (["--to", "soon"], "'soon' is not a time"),
        (["--from", "2026-07-04", "--to", "2026-07-04"], "the end must be after the start"),
        (["--payouts", "--orders"], "only one of"),
        (["--csv", "--json"], "only one of"),
        (["maker"], "an account needs --account"),
        (["--csv", "missing/out.csv"], "cannot write missing/out.csv"),
        (["--csv", FILE_NAME], "named like the history itself"),
    ],
)
def test_a_mistake_is_an_error_with_no_output(run, tmp_path, arguments, message):
    save(tmp_path, [fill()])
    done = run(*arguments)
    assert (done.returncode, done.stdout) == (1, "") and message in done.stderr and "Traceback" not in done.stderr


def test_the_demos_file_counts_only_where_no_real_cluster_has_run(run, tmp_path):
    save(tmp_path / "demo/state", [fill()])
    done = run("--csv")
    assert done.stdout == CSV["fills"] and "SIMULATED" in done.stderr
    (tmp_path / "appendonlydir").mkdir()
    done = run("--csv")
    assert (done.returncode, done.stdout) == (1, "") and f"no history at {tmp_path / FILE_NAME}" in done.stderr
    assert not (tmp_path / FILE_NAME).exists()
