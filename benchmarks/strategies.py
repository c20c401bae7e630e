"""What the strategies add to a worker's CPU time on one neg-risk event of 60 markets.

    python -m benchmarks.strategies [--markets 60] [--rate 1000] [--secs 20]

Two workers, one of them without strategies, run side by side on the same simulated traffic. Each is a real process
in a cluster of its own. They are measured while prices are fair, and then while a basket of all markets stands open
and its legs keep changing. The exit code is 1 if the strategies add 15% or more in either case.
"""

import argparse
import asyncio
import itertools
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil

from tests.support.cluster import FEED, Cluster
from tests.support.settings import venue_urls
from tests.support.waiting import until

LIMIT = 0.15


class Side:
    """One cluster's worker."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        (self._process,) = cluster.running["worker"]

    def cpu_secs(self) -> float:
        return sum(psutil.Process(self._process.pid).cpu_times()[:2])

    async def metric(self, prefix: str) -> float:
        lines = (await self._cluster.get(self._process, "/metrics"))[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"polybus_{prefix}"))


async def measure(name: str, with_them: Side, without: Side, secs: float) -> float:
    walks, before = await with_them.metric("arb_walks_total"), (with_them.cpu_secs(), without.cpu_secs())
    await asyncio.sleep(secs)
    used, base = with_them.cpu_secs() - before[0], without.cpu_secs() - before[1]
    walks = await with_them.metric("arb_walks_total") - walks
    print(f"{name:12} {base / secs:12.1%} {used / secs:12.1%} {used / base - 1:+8.1%} {walks / secs:8.1f}")
    return used / base - 1


async def churn(http: aiohttp.ClientSession, sim_url: str, legs: dict[str, str], rate: float) -> None:
    """A planted event stands still, so change the size of its legs, at the pace of the ordinary traffic."""
    started = time.monotonic()
    for number, (token, price) in enumerate(itertools.cycle(legs.items())):
        bid = f"{1 - float(price):.3f}"  # the simulator quotes Yes, whose bids are the asks of No
        body = {"market": token, "bids": {bid: str(100 + number % 97)}}
        async with http.post(f"{sim_url}/sim/set_levels", json=body) as reply:
            reply.raise_for_status()
        await asyncio.sleep(started + number / rate - time.monotonic())


async def run(folder: Path, markets: int, rate: float, secs: float) -> float:
    values = {"sim.markets": markets, "sim.event_size": markets, "sim.neg_risk_events": 1, "sim.series": []}
    values |= {"sim.rate": rate, "exchange_config.market_filter.max_outcomes": markets}
    (folder / "other").mkdir()
    with Cluster(folder, values) as first:
        same_venue = venue_urls(first.sim_url.removeprefix("http://"))
        with Cluster(folder / "other", values | same_venue | {"strategies.enabled": []}) as second:
            first.start(*FEED)
            second.start(*(name for name in FEED if name != "sim"))
            async with aiohttp.ClientSession() as http:
                sides = Side(first), Side(second)

                async def all_live() -> bool:
                    return all([await side.metric('worker_books{status="live"}') == markets for side in sides])

                await until(all_live, timeout=120)
                print(f"{'':12} {'core without':>12} {'core with':>12} {'added':>8} {'walks/s':>8}")
                fair = await measure("fair prices", *sides, secs)
                plant = {"kind": "no_basket", "secs": secs + 120}
                async with http.post(f"{first.sim_url}/sim/plant", json=plant) as reply:
                    legs = (await reply.json())["legs"]
                await until(lambda: sides[0].metric("arb_open"))
                changes = asyncio.create_task(churn(http, first.sim_url, legs, rate))
                standing = await measure("basket open", *sides, secs)
                if changes.done():
                    changes.result()
                changes.cancel()
    return max(fair, standing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--markets", type=int, default=60)
    parser.add_argument("--rate", type=float, default=1000, help="venue events a second")
    parser.add_argument("--secs", type=float, default=20, help="of each measurement")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(int(asyncio.run(run(Path(folder), args.markets, args.rate, args.secs)) >= LIMIT))


if __name__ == "__main__":
    main()
