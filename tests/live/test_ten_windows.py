"""The example market maker is left alone with a wallet that holds enough for two windows."""

import asyncio
import contextlib
import signal
import subprocess
import sys
from collections import Counter
from decimal import Decimal

from polybus.wire.history import GET_HISTORY, HistoryPage, HistoryRequest
from tests.live.cluster import LiveCluster
from tests.live.trading_rig import open_rig
from tests.support.cluster import ROOT
from tests.support.waiting import until

WALLET_CASH = 30
WINDOW_COST = 15
VALUES = {
    "strategies.enabled": [],
    "sim.markets": 0,
    "sim.neg_risk_events": 0,
    "sim.rate": 0,
    "sim.series_period_secs": 6,
    "sim.close_delay_secs": 0,
    "sim.wallet_cash": WALLET_CASH,
    "follow.series": ["btc-updown-5m"],
    "connection_pool.num_shards": 1,
    "live.max_event_cost": WINDOW_COST,
    "trader.settle_check_secs": 1,
}
PARAMS = ["-p", "size=10", "-p", "max_inventory=10", "-p", "merge_pairs=15", "-p", "stop_secs=1"]


async def test_the_example_trades_ten_windows_and_the_ledger_equals_the_wallet_to_the_millionth(
    tmp_path, left_loopback
):
    with LiveCluster(tmp_path, VALUES) as cluster:
        cluster.start_all()
        async with open_rig(cluster) as rig:
            feed = await rig.client.follow("btc-updown-5m")
            argv = [sys.executable, "-m", "polybus.cli", "run", str(ROOT / "examples/market_maker.py"), *PARAMS]
            bot = await asyncio.create_subprocess_exec(*argv, env=cluster.environ(), stdout=subprocess.DEVNULL)

            async def has_traded_ten_windows():
                assert bot.returncode is None
                wallet = await rig.wallet()
                for order in (each for each in wallet["orders"] if each["status"] == "LIVE"):
                    await sell_into(cluster, feed, order)
                windows = Counter(trade["market"] for trade in wallet["trades"] if trade["status"] == "CONFIRMED")
                return sum(fills >= 2 for fills in windows.values()) >= 10

            try:
                await until(has_traded_ten_windows, 180)
                bot.send_signal(signal.SIGINT)
                await bot.wait()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    bot.kill()

            account = await rig.client.account("maker", read_only=True)

            async def is_all_cash():
                await cluster.command("redeem")
                report = await account.report()
                return not (report.positions or report.orders or report.due or report.conversions) and report

            report, wallet = await until(is_all_cash, 60), await rig.settled_wallet()
            assert report.realised == report.cash - report.budget == Decimal(wallet["cash"]) - WALLET_CASH
            fills = await rig.client.request(GET_HISTORY, HistoryRequest(), HistoryPage)
            assert sum(row.notional for row in fills.rows) > 3 * WALLET_CASH
            assert {each["submitted"] for each in wallet["transactions"]} == {1}
            assert not any(line["level"] == "error" for line in cluster.logs(cluster.running["trader"][0]))


async def sell_into(cluster, feed, order):
    """Someone sells at the order's price, however many shares wait before it."""
    if (book := feed.held().get(order["market"])) is None or not book.seconds_left:
        return
    price = Decimal(order["price"])
    levels = (
        {"asks": {str(price): "5000"}} if order["asset_id"] == book[0].token else {"bids": {str(1 - price): "5000"}}
    )
    await cluster.sim("set_levels", market=book.market, **levels)
    await cluster.sim("set_levels", market=book.market, replace=True, bids={"0.48": "50"}, asks={"0.52": "50"})
