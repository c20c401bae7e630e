import asyncio
import contextlib
import json
import os
import subprocess
import sys
from decimal import Decimal

import pytest

from polybus.backtest import BotError, backtest
from polybus.client import Fill, Gap, MarketBook, MarketChange, Order, Payout, RequestError, Timer, Trade
from polybus.recording import RecordingError
from polybus.recording.format import Line
from tests.backtest.recordings import begin, change, observer, random_recording, sale
from tests.gateway.browser import chromium
from tests.recording.harness import START_US, write_lines
from tests.support.markets import make_market
from tests.support.settings import make_settings

BOT = """
from decimal import Decimal
from polybus.client import MarketBook

async def main(client, size=Decimal(5), name: str = "market-1"):
    feed, account = await client.subscribe(), await client.account("bot")
    print("a bot's own output")
    async for event in feed.events(account):
        if isinstance(event, MarketBook) and event.live and not account.open_orders():
            await account.buy(event["Yes"], size=size, price=0.4)
"""


def run(bot, folder, **options):
    return backtest(bot, folder, settings=make_settings(), **options)


def test_one_stream_has_everything_in_the_order_that_it_happened(tmp_path):
    harness, worker = begin(tmp_path)
    harness.clock.advance(0.98)
    harness.hear(change(worker, [("0.4", "0")]), sale(worker, "0.4", "32"))
    harness.hear(worker.news("resolved", {"state": "resolved", "winner": "101"}), after=0.5)
    harness.hear(worker.status("closed"))
    harness.stop()
    seen = []
    result = run(observer, tmp_path, params={"seen": seen}, start="+0.03s")
    kinds = [((at_us - START_US) // 1000, getattr(item, "state", type(item))) for at_us, item in seen]
    assert kinds == [
        (30, tuple),
        (30, "sent"),
        (280, "open"),
        (1000, Timer),
        (1010, tuple),
        (1020, Trade),
        (1020, Fill),
        (1020, "partly_filled"),
        (1030, MarketChange),
        (1030, "partly_filled"),  # with its cancel asked for
        (1030, Payout),
        (1280, "cancelled"),
        (1530, tuple),
    ]
    assert seen[8][1].payouts == {"Yes": 1, "No": 0} and seen[5][1].size == Decimal(32)
    assert (result.profit, [fill.size for fill in result.fills], result.orders) == (
        Decimal("1.2"),
        [2],
        {"cancelled": 1},
    )


def test_changing_the_future_changes_nothing_that_a_bot_saw_or_did_before_it(tmp_path):
    runs = []
    for seed in (2, 3):
        _, parting_us = random_recording(tmp_path / str(seed), future_seed=seed, future_from=400)
        run(observer, tmp_path / str(seed), params={"seen": (seen := [])})
        runs.append(([each for each in seen if each[0] < parting_us], [each for each in seen if each[0] > parting_us]))
    (past, future), (same_past, other_future) = runs
    assert past == same_past and future != other_future
    assert sum(isinstance(item, Fill) for _, item in past) > 10


def test_a_market_that_enters_later_can_be_followed_but_tells_nothing_of_its_future(tmp_path):
    harness, _ = begin(tmp_path)
    harness.clock.advance(0.5)
    harness.add(make_market(2, state="resolved", winner="201"))
    harness.stop()

    async def main(client):
        found = await client.find("market-2")
        assert (client.now_us, found.state, found.winner) == (START_US, "listed", None)
        assert (await (await client.follow("market-2")).book()).live and client.now_us > START_US + 500_000

    run(main, tmp_path)


def test_nothing_fills_in_a_gap_and_the_result_says_how_long_gaps_lasted(tmp_path):
    harness, worker = begin(tmp_path)
    harness.hear(change(worker, asks=[("0.6", "1")]), after=1)
    harness.hear(worker.status("stale"), after=1)
    harness.hear(sale(worker, "0.4", "500"), after=1)
    worker.state = "live"
    harness.hear(worker.snapshot(), worker.news("gap"), after=0.5)
    harness.stop()
    result = run(observer, tmp_path, params={"seen": (seen := [])})
    assert (result.fills, result.gap_ms, result.market_ms) == ([], 2000, 4020)
    assert any(isinstance(item, Gap) for _, item in seen)


def test_asyncio_s_own_timers_run_on_the_recorded_clock(tmp_path):
    random_recording(tmp_path)
    times = []

    async def main(client):
        feed = await client.subscribe()
        await asyncio.sleep(3)
        await client.sleep(0.5)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), 1)
        with pytest.raises(OSError, match="no network"):
            await asyncio.open_connection("127.0.0.1", 9)
        times.append((client.now_us - START_US, await asyncio.to_thread(int, "7"), (await anext(feed.tops())).live))
        await asyncio.Event().wait()

    run(main, tmp_path)
    assert times == [(4_500_000, 7, True)]


def test_refusals_are_counted_and_a_bot_s_error_is_raised(tmp_path):
    random_recording(tmp_path, 20)

    async def main(client, careful=True):
        book, account = await (await client.follow("market-1")).book(), await client.account("bot")
        try:
            await account.buy(book["Yes"], size=5, price=0.1 + 0.2)
        except RequestError:
            if not careful:
                raise

    assert run(main, tmp_path).refused == {"bad_price": 1}
    with pytest.raises(RequestError, match="multiple of"):
        run(main, tmp_path, params={"careful": "false"})
    for params, problem in ({"carful": "0"}, "no parameter 'carful'; it has careful"), ({"careful": "x"}, "`bool`"):
        with pytest.raises(BotError, match=problem):
            run(main, tmp_path, params=params)


def test_a_damaged_file_fails_the_backtest_whatever_the_bot_catches(tmp_path):
    write_lines(tmp_path / "a.jsonl.zst", Line(START_US + 1), Line(START_US + 2), b"not a line")

    async def main(client):
        with contextlib.suppress(Exception):
            async for _ in (await client.subscribe()).events():
                pass

    with pytest.raises(RecordingError):
        run(main, tmp_path)


async def test_it_can_be_called_where_an_event_loop_runs(tmp_path):
    random_recording(tmp_path, 100)
    seen = []
    assert run(observer, tmp_path, params={"seen": seen}).fills
    assert {MarketBook, Order} & {type(item) for _, item in seen} == {Order}


async def test_the_command_gives_the_same_bytes_on_every_run_and_a_report(tmp_path):
    random_recording(tmp_path / "recording")
    (tmp_path / "my <bot>.py").write_bytes(b"\xef\xbb\xbf" + BOT.replace("\n", "\r\n").encode())

    def command(*args, seed="0"):
        argv = [sys.executable, "-m", "polybus.cli", "backtest", "my <bot>.py", "recording", *args]
        return subprocess.run(argv, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed}, capture_output=True)

    first, second = (command("--json", "-p", "size=7.5", "--to", "+30s", seed=seed).stdout for seed in "12")
    result = json.loads(first)
    assert first == second and result["to_us"] <= START_US + 30_000_000
    assert max(Decimal(fill["size"]) for fill in result["fills"]) == Decimal("7.5")
    assert b"no parameter 'sise'" in command("-p", "sise=1").stderr
    assert b"Time in gaps" in command("-p", "size=7.5", "--to", "+30s", "--report", "report.html").stdout
    async with chromium() as browser:
        page, requests = await browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        await page.goto((tmp_path / "report.html").as_uri())
        assert await page.inner_text("h1") == "Backtest of my <bot>.py" and len(requests) == 1
        assert [await page.locator(each).count() for each in ("svg", "#buy use")] == [5, len(result["fills"])]
