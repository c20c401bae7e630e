"""The page on a real cluster fed by the simulator, and then on a replay of what that cluster recorded."""

import asyncio
import sys
from datetime import UTC, datetime
from decimal import Decimal

import aiohttp
import pytest
from playwright.async_api import expect

from tests.gateway.browser import cells, visiting
from tests.support.cluster import FEED, Cluster
from tests.support.servers import free_port
from tests.support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="module")

VALUES = {
    "sim.markets": 10,
    "sim.rate": 50,
    "sim.series": [],
    "connection_pool.num_shards": 1,
    "trader.max_trade_cost": 2000,
    "strategies.ttl_ms": 30_000,
}


async def ladder(page):
    """Bids and asks, best first."""
    exact = "rows => rows.map(({cells: [at, size]}) => [at.textContent, size.firstChild.title || size.textContent])"
    bids, asks = [await page.locator(f".ladder tr.{side}").evaluate_all(exact) for side in ("bid", "ask")]
    return [[[Decimal(cell.replace(",", "")) for cell in row] for row in side] for side in (bids, asks[::-1])]


async def shows_the_venues_book(page, sim):
    await sim("pause")
    market = (await sim("markets", "GET"))[0]
    await page.goto(f"{page.url.partition('#')[0]}#/markets/{market['slug']}?levels=all")
    await expect(page.locator("h1")).to_have_text(market["question"])

    async def same():
        book = (await sim("books", "GET"))[market["market"]]["books"][market["tokens"][0]]
        return await ladder(page) == [[list(map(Decimal, level)) for level in book[side]] for side in ("bids", "asks")]

    await until(same)
    await expect(page.locator(".times")).to_contain_text("up to date")
    await sim("trade", market=market["slug"])
    await expect(page.locator(".trades tbody tr:not(.gap)").first).to_be_visible()


async def shows_the_cluster(page):
    await page.keyboard.press("3")
    await expect(page.locator("a.health")).to_have_text("healthy")
    await expect(page.locator(".shard tbody .tag")).to_have_text(["working", "working"])
    await expect(page.locator(".partitions .held")).to_have_count(64)
    await expect(page.locator(".governor")).to_contain_text("Token budget")


async def shows_arbitrage(page, sim):
    await page.keyboard.press("2")
    await expect(page.locator(".orders")).to_be_visible()
    plant = await sim("plant", kind="no_basket", secs=600)
    await expect(page.locator(".opportunity tbody tr")).to_have_count(len(plant["legs"]))
    limits = [Decimal(row[2]) for row in await cells(page.locator(".opportunity tbody tr"))]
    assert sorted(limits) == sorted(map(Decimal, plant["legs"].values()))
    await expect(page.locator(".orders")).to_contain_text("filled")
    await expect(page.locator(".positions tbody tr")).to_have_count(len(plant["legs"]))


async def shows_a_replay(page, cluster, moment):
    for name in ("recorder", "trader", *FEED):
        (process,) = cluster.running[name]
        process.terminate()
    await until(lambda: all(cluster.running[name][0].poll() is not None for name in ("recorder", "trader", *FEED)))
    await page.keyboard.press("1")
    await expect(page.locator("#filters b").nth(1)).to_have_text("0")
    await expect(page.locator("a.health")).to_have_text("health unknown")

    argv = [sys.executable, "-m", "polybus.cli", "replay", "--from", moment.isoformat(), "--speed", "0.001"]
    replay = await asyncio.create_subprocess_exec(*argv, env=cluster.environ(), cwd=cluster.folder)
    try:
        await expect(page.locator(".sources")).to_contain_text("Replay 0.001")
        await expect(page.locator("#market .title .status")).to_have_text("live")
        await expect(page.locator(".ladder tr.bid").first).to_be_visible()
        await expect(page.locator("#filters b")).to_have_text(["10", "10", "0"])
        await expect(page.locator(".source")).to_have_count(1)
    finally:
        replay.terminate()
        await replay.wait()
    await expect(page.locator("#alarm")).to_contain_text("The replay is over")
    await expect(page.locator("#filters b").nth(1)).to_have_text("0")


async def test_the_page_on_a_cluster_and_on_its_replay(browser, tmp_path):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with Cluster(tmp_path, VALUES | {"gateway.port": port}) as cluster:
        recorder, gateway = cluster.start(*FEED, "trader", "recorder"), cluster.start("gateway")
        await until(lambda: any(line.get("url") == url for line in cluster.logs(gateway)))
        async with aiohttp.ClientSession(raise_for_status=True) as http, visiting(browser, url) as page:

            async def sim(action, method="POST", **body):
                async with http.request(method, f"{cluster.sim_url}/sim/{action}", json=body or None) as reply:
                    return await reply.json()

            async def records_all():
                status, text = await cluster.get(recorder, "/metrics")
                assert status == 200
                return 'recorder_markets{state="recording"} 10' in text

            await expect(page.locator("#filters b")).to_have_text(["10", "10", "0"])
            await expect(page.locator(".source")).to_have_text("Simulated")
            await shows_the_venues_book(page, sim)
            await shows_the_cluster(page)
            async with http.get(f"{url}/api/v1/status") as reply:
                assert (await reply.json())["health"]["coverage"]["subscribed"] == 10
            await until(records_all)
            moment = datetime.now(UTC)
            await shows_arbitrage(page, sim)
            await shows_a_replay(page, cluster, moment)
        gateway.terminate()
        assert gateway.wait(30) == 0
