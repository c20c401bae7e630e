"""How CPU per event, memory and the time to go live grow with the number of markets, at one event rate.

    python -m benchmarks.scale [--markets 2000 20000] [--rate 3000] [--depth 4]

Real processes on the simulator: discovery, the governor, one ingestor and one worker.
"""

import argparse
import asyncio
import tempfile
import time

import psutil

from tests.support.cluster import FEED, Cluster
from tests.support.waiting import until

SERVICES = FEED[1:]


async def measure(cluster: Cluster, markets: int, secs: float) -> None:
    async def all_live() -> bool:
        await asyncio.sleep(0.5)
        return (await cluster.stats(worker)).get("books", {}).get("live") == markets

    async def reading() -> tuple[int, list[float]]:
        return (await cluster.stats(worker))["events"], [sum(each.cpu_times()[:2]) for each in processes]

    sim = cluster.start("sim")
    await until(lambda: any("serving" in line["message"] for line in cluster.logs(sim)))
    started = time.monotonic()
    processes = [psutil.Process(cluster.start(name).pid) for name in SERVICES]
    (worker,) = cluster.running["worker"]
    await until(all_live, 180)
    live_secs = time.monotonic() - started
    await asyncio.sleep(10)
    events_before, cpu_before = await reading()
    await asyncio.sleep(secs)
    events_after, cpu_after = await reading()
    events = events_after - events_before
    costs = [1e6 * (after - before) / events for before, after in zip(cpu_before, cpu_after, strict=True)]
    print(f"\n{markets} markets: all live after {live_secs:.1f} s; then {events / secs:.0f} book events a second")
    for name, cost, process in zip(SERVICES, costs, processes, strict=True):
        print(f"  {name:10} {cost:6.1f} µs an event {process.memory_info().rss / 2**20:6.0f} MB")
    pauses = [(await cluster.samples(cluster.running[n][0], "gc_longest_pause_seconds"))[0].value for n in SERVICES]
    print(
        "  longest collection, ms:", *(f"{name} {1000 * each:.1f}" for name, each in zip(SERVICES, pauses, strict=True))
    )
    still = (await cluster.stats(worker))["books"]["live"]
    print(f"  {'together':10} {sum(costs):6.1f} µs an event; {still} live at the end", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("scale", description=__doc__)
    parser.add_argument("--markets", type=int, nargs="+", default=[2000, 20000])
    parser.add_argument("--rate", type=float, default=3000)
    parser.add_argument("--depth", type=int, default=4, help="the most levels on a side")
    parser.add_argument("--secs", type=float, default=20)
    args = parser.parse_args()
    for markets in args.markets:
        values = {
            "sim.markets": markets,
            "sim.rate": args.rate,
            "sim.depth": args.depth,
            "sim.series": [],
            "exchange_config.market_filter.max_markets": markets,
            "exchange_config.market_filter.max_subscriptions": 2 * markets,
            "exchange_config.connections.max_connections": markets // 50 + 40,
        }
        with tempfile.TemporaryDirectory() as folder, Cluster(folder, values) as cluster:
            asyncio.run(measure(cluster, markets, args.secs))


if __name__ == "__main__":
    main()
