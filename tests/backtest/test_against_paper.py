"""The example market maker on paper against real processes, and then on what was recorded meanwhile."""

import asyncio
import json
import signal
import sys
import time
from collections import Counter
from decimal import Decimal

import aiohttp

from polybus.client import connect
from polybus.wire.accounts import GET_ACCOUNTS, Accounts, AccountsRequest
from tests.support.cluster import FEED, ROOT, Cluster
from tests.support.waiting import until

BOT = str(ROOT / "examples/market_maker.py")
PARAMS = ["-p", "stop_secs=2", "-p", "max_inventory=200", "-p", "size=5"]
VALUES = {
    "sim.markets": 0,
    "sim.rate": 0,
    "sim.series_period_secs": 12,
    "sim.close_delay_secs": 0,
    "connection_pool.num_shards": 1,
}
TOLERANCE = Decimal("0.1")
"""The share of the volume that may differ. The trader and the recorder get each message some milliseconds apart, so an
order can meet a book that is one change older or newer. The test moves the book only while no order is on its way, so
that this does not depend on how busy the machine is."""


async def move_the_book(http, cluster, market):
    for action in ["step"] * 10 + ["trade"]:
        if 0.6 < time.time() % 1 < 0.9:
            await http.post(f"{cluster.sim_url}/sim/{action}", json={"market": market}, raise_for_status=True)


async def test_a_backtest_gives_the_fills_of_the_paper_run(tmp_path):
    with Cluster(tmp_path, VALUES) as cluster:
        cluster.start(*FEED, "trader")
        recorder = cluster.start("recorder")
        async with connect(cluster.nats.url, timeout=30) as client, aiohttp.ClientSession() as http:
            feed = await client.follow("btc-updown-5m")
            await feed.book(timeout=30)
            argv = [sys.executable, "-m", "polybus.cli", "run", BOT, *PARAMS]
            bot = await asyncio.create_subprocess_exec(*argv, env=cluster.environ(), stderr=asyncio.subprocess.PIPE)
            try:
                assert b"maker trades on paper" in await bot.stderr.readline()
                began_us = client.now_us

                async def account():
                    return (await client.request(GET_ACCOUNTS, AccountsRequest(fills=200), Accounts)).accounts[-1]

                async def has_rolled_over():
                    await move_the_book(http, cluster, (await feed.book(timeout=60)).market)
                    fills = (await account()).fills
                    return len(fills) >= 20 and len({fill.slug for fill in fills}) > 1 and (await account()).realised

                await until(has_rolled_over, timeout=120)
                ended_us = client.now_us
            finally:
                bot.send_signal(signal.SIGINT)
                assert await bot.wait() == 0

            async def has_no_orders():
                return not (await account()).orders

            await until(has_no_orders)
            on_paper = [fill for fill in (await account()).fills if fill.at_us <= ended_us]
        recorder.terminate()
        await until(lambda: recorder.poll() is not None)
        done = await cluster.command("backtest", BOT, *PARAMS, "--json", "--from", str(began_us), "--to", str(ended_us))
    assert done.returncode == 0, done.stderr
    paper, recorded = Counter(), Counter()
    for fill in on_paper:
        paper[fill.token, fill.price] += fill.size
    for fill in json.loads(done.stdout)["fills"]:
        recorded[fill["token"], Decimal(fill["price"])] += Decimal(fill["size"])
    different = (paper - recorded).total() + (recorded - paper).total()
    print(f"{len(on_paper)} fills of {paper.total()} shares on paper, {recorded.total()} recorded, {different} differ")
    assert different <= TOLERANCE * (paper.total() + recorded.total())
