from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polybus.governor.load import HostResources, Load, LoadMeter, Quantiles, quantiles
from polybus.governor.policy import recommend
from polybus.runtime.service.metrics import LATENCY_BOUNDS_MS, Latency
from tests.support.reports import make_report, worker_report
from tests.support.settings import make_settings

SETTINGS = make_settings({"profile": "production"})
CALM = Load(latency=Quantiles(1, 5, 10), cpu={"w": 0.1}, memory={"w": 0.1}, shards=3, complete=True)
EXPANSIVENESS = ["contract", "split", "hold", "expand"]


@pytest.mark.parametrize(
    ("changes", "action", "reason"),
    [
        ({"latency": Quantiles(10, 34.9, 100)}, "expand", "headroom"),
        ({"latency": Quantiles(1, 35, 40)}, "hold", "near_target"),
        ({"latency": Quantiles(10.1, 20, 40)}, "hold", "near_target"),
        ({"latency": Quantiles(1, 20, 101)}, "hold", "near_target"),
        ({"latency": Quantiles(1, 60, 200)}, "hold", "near_target"),
        ({"latency": Quantiles(1, 60.1, 70)}, "contract", "p95"),
        ({"latency": Quantiles(1, 5, 201)}, "contract", "p99"),
        ({"cpu": {"w": 0.71}}, "contract", "cpu"),
        ({"memory": {"w": 0.81}, "latency": None, "complete": False}, "contract", "memory"),
        ({"lagging": frozenset("w")}, "contract", "lagging"),
        ({"latency": None}, "hold", "missing_data"),
        ({"complete": False}, "hold", "missing_data"),
    ],
)
def test_the_thresholds(changes, action, reason):
    advice = recommend(replace(CALM, **changes), SETTINGS)
    assert (advice.action, advice.reason) == (action, reason)


@pytest.mark.parametrize(
    ("key", "value", "action"),
    [
        ("governor.latency.target_p50_ms", 0.5, "hold"),
        ("governor.latency.target_p95_ms", 4, "contract"),
        ("governor.latency.target_p99_ms", 9, "hold"),
        ("governor.latency.max_p99_ms", 9, "contract"),
        ("governor.scaling.expand_threshold", 0.05, "hold"),
        ("resources.cpu_usage_target", 0.05, "contract"),
        ("resources.memory_usage_target", 0.05, "contract"),
    ],
)
def test_each_target_is_a_setting(key, value, action):
    assert recommend(CALM, make_settings({key: value})).action == action


@given(
    st.lists(st.tuples(st.integers(0, 80_000), st.integers(0, 150_000), st.integers(1, 50)), min_size=1, max_size=6),
    st.floats(0, 0.8),
    st.booleans(),
    st.frozensets(st.integers(0, 2)),
)
def test_worse_latency_never_gives_a_more_expansive_recommendation(samples, cpu, complete, growing):
    def expansiveness(slowed):
        latency = Latency()
        for micros, extra, times in samples:
            for _ in range(times):
                latency.add(micros // 4 + slowed * extra)
        load = replace(CALM, latency=quantiles(latency.counts), cpu={"w": cpu}, complete=complete, growing_lag=growing)
        return EXPANSIVENESS.index(recommend(load, SETTINGS).action)

    assert expansiveness(True) <= expansiveness(False)


def histogram(by_ms):
    return [by_ms.get(bound, 0) for bound in (*LATENCY_BOUNDS_MS, None)]


def test_histograms_are_merged_over_the_interval_and_name_the_slow_worker():
    meter = LoadMeter(SETTINGS, HostResources(8, 2**34))
    for name, before, after in (("fast", {5000: 999}, {5000: 999, 1: 900}), ("slow", {}, {100: 100})):
        meter.add_report(worker_report(name, {"latency": histogram(before)}))
        meter.add_report(worker_report(name, {"latency": histogram(after), "events": 500}, uptime_secs=10))
    load = meter.measure([0], complete=True)
    assert load.latency.p50 <= 1 and 99 < load.latency.p95 < 100
    assert (load.events_per_sec, recommend(load, SETTINGS).members) == (100, {"slow"})

    meter.add_report(worker_report("fast", {"latency": histogram({5000: 999, 1: 1000})}))
    assert recommend(meter.measure([0], complete=True), SETTINGS).reason == "missing_data"
    meter.add_report(worker_report("slow", {"latency": histogram({100: 200})}))
    assert recommend(meter.measure([0], complete=True), SETTINGS).reason == "p95"


@pytest.mark.parametrize(
    ("resources", "limits", "cpu", "memory"),
    [
        ({}, {}, 0.3, 0.125),
        ({}, {"cpu_limit": 0.5, "memory_limit_bytes": 2**30}, 0.8, 0.5),
        ({"max_memory_mb": 512}, {"memory_limit_bytes": 2**30}, 0.3, 1),
        ({"max_memory_mb": 2048}, {"memory_limit_bytes": 2**30}, 0.3, 0.5),
        ({"auto_detect": False}, {"cpu_limit": 0.5, "memory_limit_bytes": 2**30}, 0.3, None),
        ({"auto_detect": False, "max_memory_mb": 2048}, {"memory_limit_bytes": 2**30}, 0.3, 0.25),
    ],
)
def test_budgets_come_from_cgroups_the_host_or_the_configuration(resources, limits, cpu, memory):
    values = {f"resources.{key}": value for key, value in resources.items()}
    meter = LoadMeter(make_settings({"profile": "production", **values}), HostResources(cores=4, memory_bytes=2**32))
    meter.add_report(worker_report("w", cpu=0.3, rss_bytes=2**28, host="one", **limits))
    meter.add_report(make_report("discovery", cpu=0.1, rss_bytes=2**28, host="one", **limits))
    meter.add_report(make_report("recorder", cpu=1, rss_bytes=2**33, host="two"))
    load = meter.measure([], complete=True)
    assert (load.cpu, load.memory.get("w")) == ({"w": cpu}, memory)
