"""Time and memory of discovery against a large simulated catalogue, and its idle cost with the governor.

    python -m benchmarks.catalogue --markets 62500 125000 250000
    python -m benchmarks.catalogue --markets 40000 --subscribe 20000 --idle-secs 130

The services are real processes. The pace of requests is lifted, so the scan is as fast as the simulator.
"""

import argparse
import asyncio
import contextlib
import tempfile
import time

import psutil

from polybus.client import Client, RequestError, connect
from polybus.wire import subjects
from polybus.wire.catalogue import MarketPage, SearchRequest
from tests.support.cluster import Cluster
from tests.support.waiting import until

SERVICES = ("discovery", "governor")
TRADING = 600
PATIENCE_SECS = 1800


def settings_for(markets: int, subscribe: int | None) -> dict[str, object]:
    values: dict[str, object] = {"sim.markets": TRADING, "sim.catalogue": markets - TRADING, "sim.rate": 0}
    values["discovery.requests_per_sec"] = 10_000
    if subscribe:  # every market becomes eligible, which is also the worst case for memory
        rules = {"max_markets": subscribe, "max_subscriptions": 2 * subscribe, "max_spread_pct": 1}
        rules |= {"min_volume_24h": 0, "min_liquidity": 0}
        values |= {f"exchange_config.market_filter.{key}": value for key, value in rules.items()}
        values["exchange_config.connections.max_connections"] = 40 + subscribe // 50
    return values


def cpu_secs(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


async def search(client: Client, query: str = "") -> MarketPage:
    return await client.request(subjects.GET_MARKETS, SearchRequest(query=query, limit=1), MarketPage)


async def measure(cluster: Cluster, idle_secs: float) -> None:
    simulator = cluster.start("sim")
    await until(lambda: cluster.http_url(simulator), PATIENCE_SECS)
    started = time.monotonic()
    processes = {name: psutil.Process(cluster.start(name).pid) for name in SERVICES}
    discovery = processes["discovery"]
    async with connect(cluster.nats.url, timeout=PATIENCE_SECS) as client:

        async def has_plan() -> int:
            return (await client.status()).health.coverage.subscribed

        await until(has_plan, PATIENCE_SECS)
        print(f"  first plan after {time.monotonic() - started:.1f} s")
        peak = 0
        while not any(line["message"].startswith("scanned") for line in cluster.logs(cluster.running["discovery"][0])):
            peak = max(peak, discovery.memory_info().rss)
            await asyncio.sleep(0.5)
        print(f"  scanned after {time.monotonic() - started:.0f} s, with {cpu_secs(discovery):.1f} s of CPU")
        for query in ("", "will 7"):
            before = cpu_secs(discovery)
            total = (await search(client, query)).total
            print(f"  a search for {query!r} finds {total:,} with {cpu_secs(discovery) - before:.2f} s of CPU")
        before = cpu_secs(discovery)
        with contextlib.suppress(RequestError):
            await client.find("will-the-misspelt-markt-be-found-by-2030")
        print(f"  near matches for a wrong name take {cpu_secs(discovery) - before:.2f} s of CPU")
        print(f"  discovery holds {max(peak, discovery.memory_info().rss) / 1e6:.0f} MB")
        if idle_secs:
            await asyncio.sleep(idle_secs / 4)  # the last changes reach the plan
            used = {name: cpu_secs(process) for name, process in processes.items()}
            await asyncio.sleep(idle_secs)
            shares = (f"{name} {(cpu_secs(each) - used[name]) / idle_secs:.1%}" for name, each in processes.items())
            print(f"  with {await has_plan():,} markets subscribed, CPU of one core: {', '.join(shares)}")


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.catalogue", description=__doc__.splitlines()[0])
    parser.add_argument("--markets", type=int, nargs="+", default=[250_000], help="sizes of the catalogue")
    parser.add_argument("--subscribe", type=int, help="lift the filters, and subscribe this many")
    parser.add_argument("--idle-secs", type=float, default=0, help="then measure CPU for this long")
    args = parser.parse_args()
    if min(args.markets) < TRADING:
        parser.error(f"a catalogue needs at least {TRADING} markets")
    for markets in args.markets:
        print(f"{markets:,} markets")
        with tempfile.TemporaryDirectory() as folder, Cluster(folder, settings_for(markets, args.subscribe)) as cluster:
            asyncio.run(measure(cluster, args.idle_secs))


if __name__ == "__main__":
    main()
