"""One stack on the simulator, taken through what an operator does to it. The tests run in this order."""

import asyncio
import contextlib
import json
import ssl

import aiohttp
import pytest

from polybus.client import Unavailable, connect
from polybus.wire import subjects
from polybus.wire.orders import GET_LEDGER, LedgerReport, Switch
from tests.deploy.files import make_secrets
from tests.deploy.monitoring import query, value
from tests.deploy.witness import witnessing
from tests.docker.images import run, stand_ins
from tests.docker.stack import SECURE, Stack
from tests.support.bots import BIDDER, bot_when, new_bid
from tests.support.cluster import FEED
from tests.support.waiting import until

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1200)]

MARKETS = 20
CONFIG = f"""
sim = {{markets = {MARKETS}, rate = 100, depth = 5, history = true}}
# Starting containers can starve the others, which would rightly shed markets or flag books.
governor.enabled = false
worker.max_lag_secs = 5
notify.min_interval_secs = 0

[bots.bidder]
file = "bidder.py"
params = {{size = 200, files = ["/config/polybus.toml", "/config/.env", "/proc/1/environ"]}}
"""


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    folder.chmod(0o755)
    (folder / "polybus.toml").write_text(CONFIG)
    (folder / "bidder.py").write_text(BIDDER)
    variables = {"WORKER_REPLICAS": 1, "POLYBUS_SIM__SERIES": "[]", "SIM_NOTIFY_URLS": "json://127.0.0.1:8700"}
    stack = Stack(folder, stand_ins() | variables)
    try:
        stack.start()  # builds the image, and waits for every health check
        yield stack
    finally:
        with contextlib.suppress(AssertionError):
            print(stack.compose("logs", "--tail=25"))  # shown if something failed
        stack.stop()


@pytest.fixture
async def witness(stack):
    async with witnessing(stack.url("SIM"), stack.url("NATS", "nats")) as witness:
        yield witness


async def docker(*args):
    """In a thread, because a client whose loop is blocked takes its books for stale."""
    return await asyncio.to_thread(run, "docker", *args)


async def shared_by(witness, role, count):
    """Wait until exactly `count` members of the role are known, ready and hold all the work. Returns them."""

    async def settled():
        status = await witness.client.status()
        members = [member for member in status.members if member.service == role]
        work = [member.partitions or member.shards for member in members]
        whole = status.health.level == 0 and status.health.coverage.live == MARKETS
        # With few shards, an ingestor may rightly have none.
        busy = all(work) if role == "worker" else sum(map(len, work)) == len(status.shards)
        return len(members) == count and whole and busy and not any(each.not_ready for each in members) and members

    members = await until(settled, what=f"{count} of {role} to share the work")
    await witness.agrees()
    return members


def busiest(members):
    """A member's host name is its container's id."""
    return max(members, key=lambda member: member.books["live"]).host


async def scraped(stack, **counts):
    async def found():
        series = await query(stack.url("PROMETHEUS"), 'sum by (service) (up{job="polybus"})')
        return counts.items() <= {each["metric"]["service"]: int(each["value"][1]) for each in series}.items()

    await until(found, what=f"Prometheus to scrape {counts}")


async def test_a_receiver_gets_one_message_for_a_halt_and_one_for_its_end(stack):
    def in_container(*args):
        return asyncio.to_thread(stack.compose, "exec", "-T", *args)

    async def told(text):
        return (await in_container("notify", "sh", "-c", "touch /tmp/received; cat /tmp/received")).count(text)

    await in_container("--detach", "notify", "python", "/receiver.py")
    async with connect(stack.url("NATS", "nats")) as client:
        await client.request(subjects.HALT, {"reason": "lunch"}, Switch)
        await until(lambda: told("Trading is halted: lunch"))
        await client.request(subjects.RESUME, None, Switch)
    await until(lambda: told("the halt has ended"))
    assert (await told("is halted"), await told("the halt has ended")) == (1, 1)
    await until(lambda: query(stack.url("PROMETHEUS"), "polybus_notify_replaces_alerts == 1"))


async def test_it_comes_up_healthy_with_the_users_file(stack, witness):
    assert {container.Health for container in stack.get_containers(include_all=True)} == {"healthy"}
    await shared_by(witness, "worker", 1)  # as many markets as polybus.toml says
    for container in stack.get_containers():
        assert (await docker("exec", container.ID, "id", "-u")).strip() != "0", container.Service
    status = await asyncio.to_thread(stack.compose, "exec", "-T", "gateway", "polybus", "status", "--json")
    assert len(json.loads(status)["shards"]) == 3  # the production profile's
    async with aiohttp.request("GET", f"{stack.url('GATEWAY')}/api/v1/status") as response:
        assert (await response.json())["health"]["source"] == "sim"
    await scraped(
        stack, discovery=1, governor=1, ingestor=1, worker=1, prices=1, trader=1, bots=1, recorder=1, gateway=1
    )
    trial = "amtool", "--alertmanager.url=http://127.0.0.1:9093", "alert", "add", "alertname=Trial"
    await asyncio.to_thread(stack.compose, "exec", "-T", "alertmanager", *trial)
    for expression in (
        "polybus:verdict == 0",
        "alertmanager_alerts_received_total > 0",
        "polybus_handler_calls_total > 0",
        "polybus_recorder_written_bytes_total > 0",
    ):
        await until(lambda expression=expression: query(stack.url("PROMETHEUS"), expression), what=expression)


async def test_scaling_loses_nothing_and_prometheus_follows(stack, witness):
    for workers, ingestors in (3, 2), (2, 1):
        await asyncio.to_thread(stack.up, worker=workers, ingestor=ingestors)
        await shared_by(witness, "worker", workers)
        await shared_by(witness, "ingestor", ingestors)
        await scraped(stack, worker=workers, ingestor=ingestors)
    assert witness.warnings == []


async def test_the_documented_update_loses_nothing(stack, witness):
    old = [member.host for member in await shared_by(witness, "worker", 2)]
    await asyncio.to_thread(stack.compose, "up", "-d", "--wait", "--no-recreate", "--scale=worker=4", "worker")
    await docker("stop", *old)
    assert (await docker("inspect", "--format={{.State.ExitCode}}", *old)).split() == ["0", "0"]
    await docker("rm", *old)
    await shared_by(witness, "worker", 2)
    assert witness.warnings == []


async def test_a_worker_cut_off_from_the_network_is_replaced_and_rejoins(stack, witness):
    worker = busiest(await shared_by(witness, "worker", 2))
    await docker("network", "disconnect", f"{stack.project}_default", worker)
    await shared_by(witness, "worker", 1)
    assert witness.warnings
    await docker("network", "connect", "--alias=worker", f"{stack.project}_default", worker)
    await shared_by(witness, "worker", 2)


async def test_a_killed_workers_books_are_flagged_and_come_back(stack, witness):
    worker = busiest(await shared_by(witness, "worker", 2))
    await docker("kill", worker)
    await shared_by(witness, "worker", 1)
    assert witness.warnings


async def test_a_crashed_ingestor_is_restarted(stack, witness):
    [old] = await shared_by(witness, "ingestor", 1)
    # `docker kill` counts as the operator's wish, and is not followed by a restart.
    await docker("exec", "--detach", old.host, "sh", "-c", "kill -9 $(cat /proc/1/task/1/children)")

    async def replaced():
        return old.member not in [member.member for member in (await witness.client.status()).members]

    await until(replaced)
    [new] = await shared_by(witness, "ingestor", 1)
    assert new.host == old.host
    assert witness.warnings


async def test_a_bot_trades_again_after_it_is_killed_and_after_nats_and_the_cluster_restart(stack):
    def compose(*args):
        return asyncio.to_thread(stack.compose, *args)

    runs = set()
    async with connect(stack.url("NATS", "nats")) as client:
        pid, _ = await new_bid(client, runs)
        await compose("exec", "-T", "bots", "sh", "-c", f"kill -9 {pid}")
        await new_bid(client, runs)
        log = await compose("exec", "-T", "trader", "polybus", "bots", "log", "bidder", "--lines=1000")
        assert "readable: []" in log and "variables: []" in log

        await compose("restart", "--no-deps", "nats")
        await new_bid(client, runs)

        (stack.folder / "polybus.toml").write_text(CONFIG.replace("size = 200", "size = 210"))
        assert "bots.bidder.params.size" in await compose("exec", "-T", "trader", "polybus", "apply")
        assert (await new_bid(client, runs))[1].size == 210

        await compose("restart", "nats", "redis", "trader", "bots", *FEED[1:])
        await new_bid(client, runs)


async def test_the_secure_variant_keeps_the_data_of_the_open_one(stack):
    url = stack.url("NATS", "nats")
    async with connect(url) as client:
        await client.request(subjects.HALT, {"reason": "before the move"}, Switch)
    files = stack.compose("exec", "-T", "recorder", "find", "/recordings", "-type", "f").split()
    stack.compose("down")  # keeps the volumes

    password = make_secrets(stack.folder)["NATS_CONSUMER_PASSWORD"]
    stack.compose_file_name.append(SECURE)
    stack.compose("up", "--wait")
    tls = ssl.create_default_context(cafile=stack.folder / "certs/ca.pem")
    with pytest.raises(Unavailable, match="Authorization Violation"):
        await connect(url, tls=tls)
    async with witnessing(stack.url("SIM"), url, user="consumer", password=password, tls=tls) as witness:
        ledger = await witness.client.request(GET_LEDGER, None, LedgerReport)
        assert ledger.halt_reason == "before the move"
        await bot_when(witness.client, "bidder", "running", lambda bot: bot.accounts == ["bidder"])
    assert "NOAUTH" in stack.compose("exec", "-T", "redis", "env", "-u", "REDISCLI_AUTH", "redis-cli", "ping")
    assert len(stack.compose("exec", "-T", "recorder", "find", "/recordings", "-type", "f").split()) > len(files) > 0
    assert await value(stack.url("PROMETHEUS"), 'max(max_over_time(sum(up{service="worker"})[1h:5s]))') >= 3
