import asyncio
import json
import logging
import re
from random import Random

import aiohttp
import pytest

from polybus.runtime.log import Log, configure
from polybus.runtime.service import cgroup
from polybus.runtime.service.metrics import LATENCY_BOUNDS_MS, Latency, Metrics, quantile_ms
from polybus.runtime.service.runner import Service
from tests.support.cluster import running
from tests.support.servers import nats_server
from tests.support.settings import make_settings
from tests.support.waiting import until


async def get(service, route):
    await until(lambda: service.http_url)
    async with aiohttp.ClientSession() as http, http.get(service.http_url + route) as response:
        return response.status, await response.text()


async def answers(service, route, status):
    return (await get(service, route))[0] == status


async def idle(service):
    await service.stopping.wait()


async def test_a_service_is_healthy_but_not_ready_while_it_waits_for_nats():
    server = nats_server()
    async with running("test", make_settings({"nats_url": server.url}), idle) as service:
        assert await get(service, "/readyz") == (503, "waiting for NATS\n")
        assert await get(service, "/healthz") == (200, "ok\n")
        with server:
            await until(lambda: answers(service, "/readyz", 200))
            assert "polybus_bus_connected 1.0" in (await get(service, "/metrics"))[1]
            assert json.loads((await get(service, "/stats"))[1])["member"] == service.member


async def test_a_step_that_never_ends_fails_healthz():
    async def scan():
        await asyncio.Event().wait()

    async def body(service):
        service.every(0.01, scan, stuck_secs=0.01)
        await idle(service)

    async with running("test", make_settings(), body, bus=False) as service:
        await until(lambda: answers(service, "/healthz", 503))
        assert (await get(service, "/healthz"))[1] == "stuck in scan\n"


async def test_a_task_that_fails_ends_the_service_with_an_error():
    async def body(service):
        service.every(1, lambda: 1 / 0)
        await idle(service)

    assert await Service("test", make_settings()).run(body, bus=False) == 1


@pytest.mark.parametrize("form", ["json", "text"])
def test_logs_hide_passwords_and_keep_outside_text_on_one_line(form, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    configure("test", "info", form)
    Log("polybus.test").info("waiting", url="redis://me:s3cr@t@host:1", slug="a\x1b[2J\nb")
    (line,) = capsys.readouterr().err.splitlines()
    assert "s3cr" not in line and "\x1b" not in line and "redis://***@host:1" in line


@pytest.mark.parametrize("median_ms", [0.3, 4, 45, 180, 600])
def test_quantiles_are_right_to_a_millisecond_up_to_a_second(median_ms):
    rng, latency = Random(1), Latency()
    samples = sorted(min(int(1000 * median_ms * rng.lognormvariate(0, 0.5)), 10**6) for _ in range(1000))
    for micros in samples:
        latency.add(micros)
    found = [quantile_ms(latency.counts, share) for share in (0.5, 0.95, 0.99)]
    assert found == pytest.approx([samples[rank - 1] / 1000 for rank in (500, 950, 990)], abs=1)
    assert quantile_ms(Latency().counts, 0.5) is None


def test_a_bucket_ends_with_its_bound():
    latency = Latency()
    for bound in LATENCY_BOUNDS_MS:
        latency.add(round(1000 * bound))
        latency.add(round(1000 * bound) + 1)
    assert latency.counts == [1, *[2] * (len(LATENCY_BOUNDS_MS) - 1), 1]


def test_prometheus_gets_fewer_buckets_with_exact_counts():
    latency, metrics = Latency(), Metrics()
    for micros in (-5, 100, 101, 12_000, 12_001, 1_000_001, 10**9):
        latency.add(micros)
    metrics.latency({"total": latency})
    buckets = dict(re.findall(r'_bucket\{le="(.+?)".*\} (\d+)', metrics.render().decode()))
    assert len(buckets) < 40
    assert [buckets[bound] for bound in ("0.0001", "0.0003", "0.012", "0.015", "1", "2", "5", "+Inf")] == [*"23455667"]


@pytest.mark.parametrize(
    ("files", "limits"),
    [
        ({"cpu.max": "150000 100000", "memory.max": "1024"}, (1.5, 1024)),
        ({"cpu.max": "max 100000", "memory.max": "max"}, (None, None)),
        (
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000", "memory/memory.limit_in_bytes": "7"},
            (0.5, 7),
        ),
        (
            {
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": str(2**63 - 4096),
            },
            (None, None),
        ),
        ({}, (None, None)),
    ],
)
def test_limits_are_read_from_either_version_of_cgroups(tmp_path, files, limits):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (cgroup.cpu_limit(tmp_path), cgroup.memory_limit(tmp_path)) == limits


@pytest.mark.parametrize("route", ["/stats", "/metrics", "/readyz"])
async def test_other_sites_are_refused_and_prometheus_is_not(route):
    settings = make_settings({"http.allowed_hosts": ["worker.corp.example"]})
    async with running("test", settings, idle, bus=False) as service, aiohttp.ClientSession() as http:
        await until(lambda: service.http_url)
        for headers, status in (
            ({"Host": "evil.example:9100"}, 421),
            ({"Origin": "http://evil.example"}, 403),
            *(({"Host": host}, 200) for host in ("172.18.0.5:9100", "worker:9100", "[fd00::2]", "worker.corp.example")),
        ):
            async with http.get(service.http_url + route, headers=headers) as response:
                assert response.status == status, headers


def test_a_warning_that_returns_after_a_quiet_time_is_logged_again(caplog, monkeypatch):
    log = Log("test")
    for _ in range(100):
        log.sparingly("trouble")
    caplog.clear()
    monkeypatch.setattr("polybus.runtime.log.QUIET_SECS", 0)
    log.sparingly("trouble")
    assert caplog.messages == ["trouble"]
