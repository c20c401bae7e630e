"""How smooth the web page is with many markets, and what the gateway costs.

    python -m benchmarks.page [--markets 2000] [--rate 2000] [--secs 10]

A real cluster runs on the simulator, and headless Chromium shows the table beside an open market. The browser draws
in software and shares the machine with the cluster, so a desktop does better.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
from playwright.async_api import Page, expect

from tests.gateway.browser import chromium, visiting
from tests.support.cluster import FEED, Cluster
from tests.support.servers import free_port
from tests.support.waiting import until

# Gives the time between screen frames, while the table moves by `pixels` in each.
FRAMES = """async ([secs, pixels]) => {
  const table = document.getElementById("table"), gaps = [];
  const frame = () => new Promise(requestAnimationFrame);
  for (let before = await frame(), end = before + secs * 1000; before < end; ) {
    if (pixels) table.scrollTop = (table.scrollTop + pixels) % (table.scrollHeight - table.clientHeight);
    const now = await frame();
    gaps.push(now - before);
    before = now;
  }
  return gaps;
}"""


class Meter:
    """A process's CPU time since this was made, as a share of one core."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._start = self._used(), time.monotonic()

    def __str__(self) -> str:
        share = (self._used() - self._start[0]) / (time.monotonic() - self._start[1])
        return f"{share:.1%} of a core, {self._process.memory_info().rss / 2**20:.0f} MB"

    def _used(self) -> float:
        return sum(self._process.cpu_times()[:2])


async def measure(page: Page, name: str, secs: float, pixels: int) -> None:
    devtools = await page.context.new_cdp_session(page)
    await devtools.send("Performance.enable", {"timeDomain": "threadTicks"})

    async def metrics() -> dict[str, float]:
        return {each["name"]: each["value"] for each in (await devtools.send("Performance.getMetrics"))["metrics"]}

    before = await metrics()
    gaps = await page.evaluate(FRAMES, [secs, pixels])
    busy = (await metrics())["TaskDuration"] - before["TaskDuration"]
    p99 = statistics.quantiles(gaps, n=100, method="inclusive")[98]
    print(
        f"page, {name}: {1000 * len(gaps) / sum(gaps):.0f} frames/s, p99 {p99:.0f} ms between frames;"
        f" main thread {1000 * busy / sum(gaps):.0%} busy, {1000 * busy / len(gaps):.1f} ms of CPU a frame"
    )


async def all_live(url: str, markets: int) -> bool:
    await asyncio.sleep(0.5)
    async with aiohttp.request("GET", f"{url}/api/v1/status") as reply:
        return reply.ok and (await reply.json())["health"]["coverage"]["live"] == markets


async def run(args: argparse.Namespace, folder: str) -> None:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    values = {
        "gateway.port": port,
        "sim.markets": args.markets,
        "sim.rate": args.rate,
        "sim.series": [],
        "exchange_config.market_filter.max_markets": args.markets,
        "exchange_config.market_filter.max_subscriptions": 2 * args.markets,
    }
    with Cluster(folder, values) as cluster:
        gateway = cluster.start(*FEED, "gateway")
        await until(lambda: any(line["message"] == "serving" for line in cluster.logs(gateway)))
        await until(lambda: all_live(url, args.markets), 120, "the cluster to have every market live")
        meter = Meter(gateway.pid)
        await asyncio.sleep(args.secs)
        print(f"{args.markets} markets, {args.rate:g} events/s\ngateway, no page: {meter}")
        async with chromium() as browser, visiting(browser, url) as page:
            await expect(page.locator("#filters b").nth(1)).to_have_text(f"{args.markets:,}")
            await page.keyboard.press("ArrowDown")
            await expect(page.locator("#market .status")).to_have_text("live")
            meter = Meter(gateway.pid)
            await measure(page, "at rest", args.secs, 0)
            await measure(page, "scrolling", args.secs, 40)
            print(f"gateway, one page: {meter}\nelements in the page: {await page.locator('*').count()}")
            if args.screenshot:
                await page.screenshot(path=args.screenshot)


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.page", description=__doc__)
    parser.add_argument("--markets", type=int, default=2000)
    parser.add_argument("--rate", type=float, default=2000, help="venue events a second")
    parser.add_argument("--secs", type=float, default=10, help="of each measurement")
    parser.add_argument("--screenshot", type=Path, help="save the page here at the end")
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(run(parser.parse_args(), folder))


if __name__ == "__main__":
    main()
