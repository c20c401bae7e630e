"""Real processes on the simulator."""

import asyncio
import contextlib
import json
import signal
import time

import aiohttp
import nats
import pytest

from polybus.client import connect
from tests.support.cluster import FEED, Cluster
from tests.support.waiting import until

SERIES = "btc-updown-2s"
VALUES = {
    "sim.markets": 20,
    "sim.rate": 20,
    "sim.catalogue": 20,
    "sim.series": [SERIES],
    "sim.series_ahead": 8,
    "discovery.series_lead_secs": 10,
    "governor.enabled": True,
    "governor.scaling.check_interval_secs": 1,
    "governor.scaling.cooldown_secs": 1,
    "governor.scaling.contract_step": 8,
    "governor.scaling.expand_step": 40,
    "governor.scaling.min_tokens": 2,
    "governor.scaling.max_lag_growth_ms": 60_000,
    "governor.planning.hot_events_per_sec": 1e6,
    "governor.planning.shard_events_per_sec": 1e6,
    # Wide enough that whatever else the machine is doing does not count as overload.
    "governor.latency.target_p50_ms": 300,
    "governor.latency.target_p95_ms": 400,
    "governor.latency.target_p99_ms": 2000,
    "governor.latency.max_p99_ms": 5000,
    "resources.auto_detect": False,
    "resources.cpu_usage_target": 1,
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), VALUES) as cluster:
        cluster.start(*FEED)
        yield cluster


@contextlib.asynccontextmanager
async def serving(cluster):
    async with connect(cluster.nats.url, timeout=90) as client:

        async def is_serving():
            health = (await client.status()).health
            return health.level <= 1 and health.coverage.live >= 20

        await until(is_serving, timeout=120)
        yield client


@contextlib.asynccontextmanager
async def throttled(process):
    """As a CPU quota does, so that the same traffic overloads a worker on any machine."""

    async def throttle():
        while True:
            process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(0.8)
            process.send_signal(signal.SIGCONT)
            await asyncio.sleep(0.3)

    task = asyncio.create_task(throttle())
    try:
        yield
    finally:
        task.cancel()
        process.send_signal(signal.SIGCONT)


async def printed(cluster, *args):
    done = await cluster.command(*args)
    assert done.returncode == 0, done.stderr
    return done.stdout


async def test_overload_causes_a_contraction_and_relief_an_expansion(cluster):
    async with serving(cluster) as client, aiohttp.ClientSession(raise_for_status=True) as http:

        async def after(action, since_us):
            status = await client.status()
            taken = any(each.action == action and each.sent_us > since_us for each in status.governor.decisions)
            return taken and (status.health.coverage.shed > 0) == (action == "contract") and status

        started = time.time_ns() // 1000
        await http.post(f"{cluster.sim_url}/sim/set_rate", json={"rate": 400})
        async with throttled(cluster.running["worker"][0]):
            status = await until(lambda: after("contract", started))
        assert (status.health.limited_by, status.health.level > 0) == ("load", True)
        assert status.governor.budget_tokens < 42
        await http.post(f"{cluster.sim_url}/sim/set_rate", json={"rate": 20})
        status = await until(lambda: after("expand", status.health.sent_us))
        assert status.health.coverage.subscribed >= 20
    logs = cluster.logs(cluster.running["governor"][0])
    assert {"contract", "expand"} <= {line["action"] for line in logs if line["message"] == "decided"}


async def test_a_followed_series_rolls_over_three_times_with_no_gap(cluster):
    heard = []

    async def keep(message):
        heard.append(json.loads(message.data))

    def opened():
        """Windows that were followed for their whole lead."""
        return [each for each in heard if each["type"] == "window_open" and each["record"]["start_ms"] > since_ms]

    async with serving(cluster), await nats.connect(cluster.nats.url) as nc:
        for kind in ("top", "market"):
            await nc.subscribe(f"pm.v1.{kind}.{SERIES}.*", cb=keep)
        assert f"pm.v1.top.{SERIES}.*" in await printed(cluster, "follow", "btc-up-or-down-2s")
        since_ms = 1000 * time.time() + 6000
        table = await printed(cluster, "markets", "--followed")
        await until(lambda: len(opened()) > 3)

    assert "SIMULATED" in table and "it is followed (by cli)" in table
    starts = [each["record"]["start_ms"] for each in opened()[:4]]
    assert starts == list(range(starts[0], starts[0] + 8000, 2000))
    for opening in opened()[:4]:
        about = [each for each in heard if each["market"] == opening["market"]]
        before = [each for each in about[: about.index(opening)] if each["type"] == "top"]
        assert before[-1]["status"] == "live"
        assert not [each for each in about[about.index(opening) :] if each["type"] in ("gap", "dropped")]


async def test_the_commands(cluster):
    async with serving(cluster):
        page = json.loads(await printed(cluster, "markets", "--state", "listed", "--limit", "2", "--json"))
        slug = page["markets"][0]["record"]["slug"]
        assert (len(page["markets"]), page["next_offset"]) == (2, 2)
        assert "was not following" in await printed(cluster, "unfollow", slug)
        refused = await cluster.command("follow", f"{slug}x")
    assert refused.returncode == 1
    assert f"did you mean {slug!r}" in refused.stderr and "Traceback" not in refused.stderr
