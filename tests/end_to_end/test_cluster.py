"""The real processes on the simulator, through each kind of failure, seen by a client."""

import json
import signal

import nats
import pytest

from tests.support.cluster import FEED, Cluster
from tests.support.truth import sim, until_exact, watching
from tests.support.waiting import until

MARKETS = 12
VALUES = {"sim.markets": MARKETS, "sim.rate": 150, "sim.series": [], "connection_pool.num_shards": 6}

pytestmark = pytest.mark.timeout(400)


async def until_ready(cluster, process):
    async def ready():
        return (await cluster.get(process, "/readyz"))[0] == 200

    await until(ready)


async def stop(process, number=signal.SIGTERM):
    process.send_signal(number)
    await until(lambda: process.poll() is not None)
    return process.returncode


async def test_services_start_before_their_servers_serve_true_books_and_stop_cleanly(tmp_path):
    with Cluster(tmp_path, VALUES) as cluster:
        cluster.nats.kill()
        cluster.redis.kill()
        cluster.start(*reversed(FEED))
        services = [cluster.running[name][0] for name in FEED[1:]]
        for server, message in ((cluster.nats, "waiting for NATS"), (cluster.redis, "waiting for Redis")):
            for process in services:
                await until(lambda p=process, m=message: any(line["message"] == m for line in cluster.logs(p)))
                assert (await cluster.get(process, "/readyz"))[0] == 503
                assert (await cluster.get(process, "/healthz"))[0] == 200
            server.start()

        async with watching(cluster, MARKETS) as (feed, trades):
            market = next(iter(feed.held()))
            await sim(cluster, "trade", market=market)
            await until(lambda: trades)
            await until_exact(cluster, feed)
            assert all(book.verified_ms and book.source == "sim" for book in feed.held().values())
            assert set(trades.values()) == {1} and trades.keys() <= {
                each["tx"] for each in await sim(cluster, "trades")
            }
            assert not any((await sim(cluster, "stats"))["provocations"].values())

        nc = await nats.connect(cluster.nats.url)

        async def ask(subject, body=b""):
            return json.loads((await nc.request(f"pm.v1.{subject}", body, timeout=30)).data)

        assert (await ask(f"get.top.{market}"))["type"] == "top"
        assert (await ask("get.book.0x404"))["code"] == "unknown_market"
        assert (await ask("get.book.<b>"))["code"] == "bad_request"
        assert (await ask("ctl.recycle", b'{"shard": 99}'))["code"] == "bad_request"
        assert len((await ask("ctl.recycle"))["shards"]) >= 6
        await nc.close()

        for process in services:
            await until_ready(cluster, process)
            assert "process_resident_memory_bytes" in (await cluster.get(process, "/metrics"))[1]
            assert await cluster.stats(process)
        for process, number in zip(services, [signal.SIGINT, signal.SIGTERM] * 2, strict=True):
            assert await stop(process, number) == 0
            assert not [line for line in cluster.logs(process) if line["level"] == "error"]


async def test_books_return_to_the_truth_after_every_failure_and_no_trade_repeats(tmp_path):
    with Cluster(tmp_path, VALUES) as cluster:
        cluster.start(*FEED, "worker", "ingestor")
        workers, ingestors = cluster.running["worker"], cluster.running["ingestor"]
        async with watching(cluster, MARKETS) as (feed, trades):
            for role in ("worker", "ingestor"):
                await until_ready(cluster, cluster.start(role))
                assert await stop(cluster.running[role].pop(0)) == 0
            await until_exact(cluster, feed)

            await sim(cluster, "inject", kind="cut")
            await until_exact(cluster, feed)

            workers[0].send_signal(signal.SIGSTOP)
            ingestors.pop(0).kill()
            for market in feed.held():
                await sim(cluster, "step", market=market)
            await until_exact(cluster, feed)
            workers[0].send_signal(signal.SIGCONT)
            await until(lambda: any("giving up all work" in line["message"] for line in cluster.logs(workers[0])))

            for server in (cluster.nats, cluster.redis):
                server.kill()
                server.start()
            await until_ready(cluster, cluster.start("worker"))  # a newcomer finds the registry refilled
            for _ in range(2):
                workers.pop(0).kill()
            for market in feed.held():
                await sim(cluster, "step", market=market)
            await until_exact(cluster, feed)
            assert set(trades.values()) == {1}
