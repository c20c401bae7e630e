"""Runs the real processes under market churn and random faults, then checks the books and that nothing grew.

make soak ARGS="--minutes 20"
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections import Counter, defaultdict
from random import Random
from statistics import median

import psutil
from redis.asyncio import Redis

from tests.support.cluster import FEED, Cluster
from tests.support.truth import sim, until_exact, watching
from tests.support.waiting import until

SAMPLE_SECS = 5
SERVICES = (*FEED[1:], "trader", "recorder", "gateway")
VALUES = {
    "sim.markets": 60,
    "sim.rate": 400,
    "sim.churn_secs": 3,
    "sim.close_delay_secs": 5,
    "sim.faults_per_min": 12,
    "sim.plant_every_secs": 15,
    "sim.series": ["btc-updown-20s"],
    "sim.series_ahead": 8,
    "follow.series": ["btc-updown-20s"],
    "discovery.top_interval_secs": 10,
    "discovery.keep_closed_secs": 30,
    "exchange_config.market_filter.min_volume_24h": 0,
    "exchange_config.market_filter.min_liquidity": 0,
    "exchange_config.connections.connection_ttl_secs": 180,
    "recorder.rotate_secs": 120,
    "gateway.port": 0,
}
# How far the last quarter's median may lie above the second quarter's: a share of it, and an amount.
ALLOWED = {"memory_mb": (0.05, 3), "tasks": (0.1, 4), "sockets": (0.1, 4), "keys": (0.1, 10)}


async def sample(cluster, redis):
    readings = {("redis", "keys"): await redis.dbsize()}
    for name in SERVICES:
        process = cluster.running[name][0]
        assert process.poll() is None, f"{name} exited with {process.returncode}"
        handle = psutil.Process(process.pid)
        readings[name, "memory_mb"] = handle.memory_info().rss / 2**20
        readings[name, "sockets"] = len(handle.net_connections())
        readings[name, "tasks"] = (await cluster.samples(process, "tasks"))[0].value
    return readings


async def disturb(cluster, rng, done):
    """The first process of each service stays, to be measured. Others come and go, and so do the servers."""
    while True:
        await asyncio.sleep(rng.uniform(10, 30))
        fault = rng.choice(["worker", "ingestor"] * 3 + ["nats", "redis"])
        if fault in ("nats", "redis"):
            server = getattr(cluster, fault)
            server.kill()
            try:
                await asyncio.sleep(rng.uniform(0, 4))
            finally:
                server.start()
            done[f"{fault} restarted"] += 1
        elif len(cluster.running[fault]) == 1:
            cluster.start(fault)
            done[f"{fault} started"] += 1
        else:
            how = rng.choice(["kill", "terminate"])
            getattr(cluster.running[fault].pop(), how)()
            done[f"{fault} ended by {how}"] += 1


async def soak(cluster, minutes, seed):
    history, done = defaultdict(list), Counter()
    cluster.start("sim", *SERVICES)
    redis = Redis.from_url(cluster.redis.url)
    async with watching(cluster, 1) as (feed, trades):
        await until(lambda: all(cluster.http_url(cluster.running[name][0]) for name in SERVICES))
        disturber = asyncio.create_task(disturb(cluster, Random(seed), done))
        end = time.monotonic() + 60 * minutes
        while time.monotonic() < end:
            if cluster.redis.process.poll() is None:
                await redis.connection_pool.disconnect()
                for key, value in (await sample(cluster, redis)).items():
                    history[key].append(value)
            await asyncio.sleep(SAMPLE_SECS)
        disturber.cancel()
        await asyncio.wait([disturber])
        await sim(cluster, "pause")
        await sim(cluster, "heal")
        await until_exact(cluster, feed, 90)
        print(f"All {len(await sim(cluster, 'books'))} books equal the truth, after {dict(done)}.")
    await redis.aclose()
    return judge(history, trades, cluster)


def judge(history, trades, cluster):
    repeated = sum(count > 1 for count in trades.values())
    print(f"{len(trades)} trades, {repeated} repeated.")
    failures = ["trades were repeated"] if repeated else []
    for (name, what), values in history.items():
        quarter = len(values) // 4
        before, after = median(values[quarter : 2 * quarter]), median(values[-quarter:])
        share, amount = ALLOWED[what]
        print(f"{name:10} {what:10} {before:8.1f} -> {after:8.1f}")
        if after > before * (1 + share) + amount:
            failures.append(f"{name}: {what} grew")
    for name in SERVICES:
        tracebacks = [line for line in cluster.logs(cluster.running[name][0]) if "traceback" in line]
        failures += [f"{name}: {line['traceback']}" for line in tracebacks[:1]]
    return failures


def main():
    parser = argparse.ArgumentParser("soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, VALUES | {"sim.seed": args.seed}) as cluster:
        failures = asyncio.run(soak(cluster, args.minutes, args.seed))
    print(*failures or ["The soak passed."], sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
