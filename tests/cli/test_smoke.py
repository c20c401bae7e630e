import json
import time
from collections import Counter

import pytest

from polybus.cli.checks.smoke import Seen, evaluate_run
from polybus.client import MarketBook, Replica
from polybus.wire.health import Checks, ClusterStatus, Coverage, GovernorStatus, Health
from tests.client.publisher import Source
from tests.support.cluster import Cluster
from tests.support.waiting import until


async def test_starts_a_cluster_of_its_own_and_passes_on_the_simulator(tmp_path):
    # Speed is for the benchmarks.
    values = {"sim.markets": 4, "sim.series": [], "sim.rate": 50, "governor.latency.max_p99_ms": 60_000}
    with Cluster(tmp_path, values | {"resources.worker_threads": 1}) as cluster:
        sim = cluster.start("sim")
        await until(lambda: cluster.http_url(sim))
        done = await cluster.command("smoke", "--secs", "2", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    checks = {check["check"]: check for check in json.loads(done.stdout)["checks"]}
    assert checks["books"]["detail"] == "4 of 4 live at the end" and "source SIM" in checks["messages"]["detail"]
    assert checks["verification"]["detail"].startswith("4 of 4 books verify; checks in force: ")
    assert "Stopped." in done.stderr


def troubles(state="live", verified_ms=1, sequence="trusted", audit="working", unverifiable=0, **noted):
    source, replica = Source(), Replica(1000)
    source.state = state
    replica.reply(source.snapshot(), time.monotonic())
    replica.verified_ms = verified_ms
    health = Health(source="sim", sent_us=0, level=0, coverage=Coverage(subscribed=1, live=1), venue_lag_ms=5)
    health.checks = Checks(sequence=sequence, audit=audit, unverifiable=unverifiable)
    governor = GovernorStatus(enabled=False, budget_tokens=2, limit_tokens=2)
    status = ClusterStatus(health=health, members=[], shards=[], governor=governor, plan_version=1)
    seen = Seen(**{"delays_ms": Counter({1: 99, 900: 1}), "latest": status, **noted})
    results = evaluate_run(seen, [MarketBook("m", replica, lambda: True, None)], max_p99_ms=200)
    return {verdict.check: verdict.result for verdict in results if verdict.result != "ok"}


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({}, {}),
        ({"delays_ms": Counter()}, {"messages": "fail", "latency": "fail"}),
        ({"delays_ms": Counter({1: 98, 900: 2})}, {"latency": "fail"}),
        ({"state": "stale"}, {"books": "fail"}),
        ({"verified_ms": None}, {"verification": "fail"}),
        ({"unverifiable": 1}, {"verification": "fail"}),
        ({"sequence": "absent", "audit": "failing"}, {"verification": "fail"}),
        ({"audit": "failing"}, {}),
        *(({"sequence": state}, {}) for state in ("absent", "observing", "stood_down")),
        ({"parse_errors": {("ingestor", 0, 1): 1}}, {"errors": "fail"}),
        ({"members": {"worker-that-died"}}, {"errors": "fail"}),
        ({"losses": 1}, {"errors": "fail"}),
        ({"gaps": 1}, {"gaps": "warn"}),
    ],
)
def test_each_fault_fails_its_own_check(fault, expected):
    assert troubles(**fault) == expected
