"""Where a result's profit came from, its report, and sweeps."""

import csv
import json
import os
import subprocess
import sys
from decimal import Decimal

import pytest
from msgspec.structs import replace

from polybus.backtest import BotError, LimitWarning, backtest, sweep
from polybus.backtest.report import render
from polybus.client import RequestError
from polybus.recording import RecordingError
from tests.backtest.recordings import begin, busy_recording, change, random_recording, sale
from tests.backtest.test_prepared import restless
from tests.gateway.browser import chromium
from tests.support.settings import environment, make_settings

D = Decimal
BOT = """
import os
from polybus.client import Bid, MarketBook

async def main(client, size=5, mood="calm"):
    if mood == "raises":
        raise ValueError("=no luck")
    if mood == "dies":
        os._exit(3)
    feed, account = await client.follow("market-1"), await client.account("bot")
    print("a bot's own output")
    async for book in feed.events(account):
        if isinstance(book, MarketBook) and book.live and not account.position(book["Yes"]):
            await account.quote(book, [Bid(book["Yes"], "0.6", size)])
"""


async def converting(client, seen, seed):
    """Beside `restless`, a second account splits and merges."""
    account, book = await client.account("other"), await (await client.follow("market-1")).book()
    await account.split(book, "33.33")
    await client.sleep(6)
    await account.merge(book, 7)
    await restless(client, seen, seed)


@pytest.mark.filterwarnings("ignore::polybus.backtest.LimitWarning")
@pytest.mark.parametrize("seed", range(12))
def test_the_parts_of_the_profit_add_up_exactly(tmp_path, seed):
    busy_recording(tmp_path / "recording", seed, steps=800)
    end = None if seed % 3 else "+22s"
    result = backtest(
        converting, tmp_path / "recording", params={"seen": [], "seed": seed}, end=end, settings=make_settings()
    )
    assert result.parts.profit == result.profit == sum(market.profit for market in result.markets)
    assert all(market.parts.profit == market.profit for market in result.markets)
    assert result.parts.fees == -result.fees and len(result.conversions) == 2 and result.fills


@pytest.fixture
def worked(tmp_path):
    """A maker buys 10 at 0.4 under a midpoint of 0.5. That falls to 0.45 after 2 s, and then Yes wins."""
    harness, worker = begin(tmp_path)
    harness.clock.advance(1)
    harness.hear(sale(worker, "0.4", "40"), after=2)
    harness.hear(change(worker, asks=[("0.5", "30")]), after=1)
    for second in range(31):
        harness.hear(change(worker, asks=[("0.9", str(second + 1))]), after=1)
    harness.hear(worker.news("resolved", {"state": "resolved", "winner": "101"}), after=1)
    harness.stop()

    async def main(client):
        book, account = await (await client.follow("market-1")).book(), await client.account("bot")
        await account.buy(book["Yes"], size=10, price="0.4")
        await client.sleep(3600)

    return backtest(main, tmp_path, settings=make_settings())


def test_a_worked_example(worked):
    parts, [market] = worked.parts, worked.markets
    assert (parts.spread, parts.price_moves, parts.fees, parts.settlement) == (1, D("-0.5"), 0, D("5.5"))
    assert [(each.secs, each.maker, each.per_share) for each in worked.markouts] == [
        (1, True, 0),
        (5, True, D("-0.05")),
        (30, True, D("-0.05")),
    ]
    assert (market.winner, market.profit, worked.max_capital, worked.orders_with_fills) == ("Yes", 6, 4, 1)
    assert worked.fills_frame().select("side", "size", "maker").rows() == [("BUY", 10, True)]
    assert worked.markets_frame().select("winner", "settlement").rows() == [("Yes", D("5.5"))]


async def test_a_report_of_thousands_of_markets_is_small_and_fits_a_phone(worked, tmp_path):
    [market], [fill], slugs = worked.markets, worked.fills, [f"<b>window</b>-{number}" for number in range(5000)]
    many = replace(
        worked,
        simulated=True,
        markets=[replace(market, slug=slug, market=slug, profit=D(number)) for number, slug in enumerate(slugs)],
        fills=[replace(fill, slug=slug, market=slug) for slug in slugs for _ in range(600 if slug in slugs[:6] else 3)],
        first_outcomes=dict.fromkeys(slugs, "Yes"),
    )
    (path := tmp_path / "report.html").write_text(render(many, "bot.py"))
    assert path.stat().st_size < 1_000_000
    async with chromium() as browser:
        page = await browser.new_page(viewport={"width": 375, "height": 700})
        await page.goto(path.as_uri())
        text = await page.inner_text("body")
        assert "SIMULATED" in text and "<b>window</b>-4999" in text and "<b>window</b>-0:" in text
        assert await page.evaluate("document.documentElement.scrollWidth") == 375


def test_a_result_that_a_limit_shaped_says_so(tmp_path):
    random_recording(tmp_path / "recording", 100)
    (tmp_path / "bot.py").write_text(BOT)
    with pytest.warns(LimitWarning, match="'size': '500'.*daily_loss"):
        result = backtest(tmp_path / "bot.py", tmp_path / "recording", params={"size": 500}, settings=make_settings())
    assert list(result.limited_by) == ["daily_loss"] and "daily_loss" in result.warnings()[-1]


def test_a_recording_without_fees_or_results_needs_a_rate_and_names_what_could_not_settle(tmp_path):
    harness, worker = begin(tmp_path, fee=None)
    harness.hear(change(worker, asks=[("0.9", "1")]), after=2)
    harness.stop()

    async def main(client):
        book, account = await (await client.follow("market-1")).book(), await client.account("bot")
        try:
            await account.buy(book["Yes"], size=10, price="0.6")
        except RequestError:
            return
        await client.sleep(1)

    assert "--fee-rate" in backtest(main, tmp_path, settings=make_settings()).warnings()[-1]
    result = backtest(main, tmp_path, fee_rate=0.07, settings=make_settings())
    assert result.fees == D("0.168") and "market-1 could not settle" in result.warnings()[-1]
    with pytest.raises(BotError, match="from 0 to 1"):
        backtest(main, tmp_path, fee_rate="7%", settings=make_settings())


@pytest.fixture
def folder(tmp_path):
    random_recording(tmp_path / "recording", 300)
    (tmp_path / "bot.py").write_text(BOT)
    return tmp_path


def test_a_sweep_ranks_what_can_be_compared_and_marks_the_rest(folder):
    grid = {"size": [5, 500, 10], "mood": ["calm", "raises", "dies"]}
    runs = sweep(folder / "bot.py", folder / "recording", grid=grid, settings=make_settings())
    assert [(run.rank, run.params["size"], run.result.remark) for run in runs[:5]] == [
        (1, "10", ""),
        (2, "5", ""),
        (None, "500", "shaped by daily_loss"),
        (None, "5", "failed: ValueError: =no luck"),
        (None, "5", "failed: its process ended with status 3"),
    ]
    alone = backtest(folder / "bot.py", folder / "recording", params={"size": 10}, settings=make_settings())
    assert runs[0].result.profit == alone.profit > 0 and len(runs) == 9


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"grid": {"sise": [1]}}, BotError, "no parameter 'sise'"),
        ({"grid": {"size": ["5", "x"]}}, BotError, "size='x'"),
        ({"grid": {"size": []}}, BotError, "at least one value"),
        ({"grid": {"latency_ms": ["-1"]}}, BotError, "whole number"),
        ({"grid": {"size": [1]}, "params": {"size": 2}}, BotError, "both"),
        ({"grid": {"size": range(101), "mood": range(100)}}, BotError, "10,100 combinations"),
        ({"grid": {"size": [5]}, "test_from": "+1d"}, RecordingError, "ends earlier"),
    ],
)
def test_a_mistake_in_a_sweep_is_refused_before_any_run(folder, options, error, text):
    with pytest.raises(error, match=text):
        sweep(folder / "bot.py", folder / "recording", settings=make_settings(), **options)


def test_the_command_shows_the_test_period_beside_the_ranking(folder):
    grids = ["--grid", "size=5, 10", "--grid", "latency-ms=0,250", "--test-from", "+8s"]
    argv = [sys.executable, "-m", "polybus.cli", "sweep", "bot.py", "recording", *grids, "--csv", "runs.csv", "--json"]
    done = subprocess.run(argv, cwd=folder, env=os.environ | environment(), capture_output=True, text=True, check=True)
    runs = json.loads(done.stdout)
    with (folder / "runs.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["rank"], row["profit"], row["test_profit"]) for row in rows] == [
        (str(run["rank"]), run["result"]["profit"], run["test"]["profit"]) for run in runs
    ]
    # The market resolves only in the test period, and the ranking knows nothing of that.
    assert [run["params"]["size"] for run in runs] == ["5", "5", "10", "10"]
    assert D(runs[0]["result"]["profit"]) < 0 < D(runs[0]["test"]["profit"]) < D(runs[-1]["test"]["profit"])
