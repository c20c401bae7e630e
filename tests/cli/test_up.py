"""`polybus up` as a user runs it, and the other commands and the examples against that one demo."""

import asyncio
import contextlib
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import urllib.request
from collections import Counter
from decimal import Decimal

import nats
import psutil
import pytest

from polybus.client import connect
from tests.scripts.schemas import channel_of, message_name
from tests.support.cluster import ROOT
from tests.support.settings import NOWHERE, environment
from tests.support.waiting import until

POLYBUS = [sys.executable, "-m", "polybus.cli"]


class Up:
    """Has a terminal's worth of environment: no NATS or Redis named, and a venue on a closed port."""

    def __init__(self, folder, *args, values=None):
        self.folder, self.log = folder, folder / "output"
        self.environ = {name: value for name, value in os.environ.items() if not name.startswith("POLYBUS_")}
        self.environ |= environment({"nats_url": "", "redis_url": "", **(values or {})})
        self.environ |= {"XDG_STATE_HOME": str(folder / "state"), "PYTHONUNBUFFERED": "1"}
        with self.log.open("wb") as log:
            self.process = subprocess.Popen([*POLYBUS, *args], env=self.environ, cwd=folder, stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *exc):
        self.process.kill()
        self.process.wait()

    async def says(self, pattern):
        def found():
            running, text = self.process.poll() is None, self.log.read_text()
            assert running or re.search(pattern, text), text
            return re.search(pattern, text)

        return await until(found, 120, pattern)

    @property
    def chosen(self):
        return json.loads((self.folder / "polybus-data/up.json").read_text())

    def children(self, word=""):
        return [child for child in psutil.Process(self.process.pid).children() if word in " ".join(child.cmdline())]

    async def stop(self):
        children = self.children()
        self.process.send_signal(signal.SIGINT)
        assert await asyncio.to_thread(self.process.wait, 60) == 0
        assert children and not [child for child in children if child.is_running()]
        assert "killed" not in self.log.read_text() and "Traceback" not in self.log.read_text()

    async def command(self, *args):
        """From another directory, as in another terminal."""
        assert self.process.poll() is None
        options = {"env": self.environ, "cwd": self.folder / "state", "capture_output": True, "text": True}
        done = await asyncio.to_thread(subprocess.run, [*POLYBUS, *args], timeout=90, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def sim(self, path, body=None):
        url = f"http://127.0.0.1:{self.chosen['POLYBUS_SIM__PORT']}/sim/{path}"
        with urllib.request.urlopen(url, None if body is None else json.dumps(body).encode()) as reply:
            return json.load(reply)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    values = {"sim.markets": 10, "sim.rate": 50, "sim.plant_every_secs": 3, "sim.plant_secs": 2}
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # then something else holds it, which does as well
            stack.enter_context(socket.create_server(("127.0.0.1", 4222)))
        up = stack.enter_context(Up(tmp_path_factory.mktemp("demo"), "up", "--demo", "--workers", "1", values=values))
        asyncio.run(up.says(r"btc-updown-5m-\d+ .* live"))
        yield up


@pytest.fixture
async def slug(demo):
    """A live market that stands alone."""
    async with connect(demo.chosen["POLYBUS_NATS_URL"]) as client:
        records = [row.record async for row in client.markets(state="subscribed")]
        record = next(record for record in records if not record.series and not record.neg_risk)
        return (await (await client.subscribe(record.slug)).book(timeout=60)).slug


async def test_the_demo_says_what_it_is_and_where(demo):
    text = demo.log.read_text()
    assert "SIMULATED" in text and "because 4222 is taken" in text and "deleted oldest first" in text
    assert f'connect("{demo.chosen["POLYBUS_NATS_URL"]}")' in text

    def page():
        with contextlib.suppress(OSError), urllib.request.urlopen(re.search(r"Web page +(\S+)", text)[1]) as reply:
            return b"<html" in reply.read()

    await until(page)
    listening = [each for child in demo.children() for each in child.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    await demo.says("healthy|degraded")
    assert {path.name for path in demo.folder.iterdir()} == {"output", "state", "polybus-data"}
    assert {path.name for path in (demo.folder / "polybus-data").iterdir()} == {"demo", "up.json"}


async def test_status_and_recycle(demo):
    async def legs():
        shards = json.loads(await demo.command("status", "--json"))["shards"]
        return {leg["leg"] for leg in shards[0]["legs"] if leg["state"] == "working"}

    before, text = await asyncio.gather(until(legs), demo.command("status"))
    assert len(before) == 2
    assert all(word in text for word in ("SIMULATED", "markets live", "ingestor-", "partitions", "working"))
    assert json.loads(await demo.command("recycle", "0", "--json"))["shards"] == [0]

    async def replaced():
        return await legs() - before

    await until(replaced)


async def test_watch_prints_json_in_a_pipe_and_a_ladder_on_a_terminal(demo, slug):
    lines = (await demo.command("watch", slug, "--count", "2", "--depth", "2")).splitlines()
    book = next(line for line in map(json.loads, lines) if line["type"] == "book")
    assert len(lines) == 2 and (book["slug"], book["source"]) == (slug, "sim") and len(book["books"][0]["bids"]) <= 2
    ours, theirs = pty.openpty()
    options = {"env": demo.environ | {"TERM": "xterm"}, "cwd": demo.folder, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([*POLYBUS, "watch", "btc-updown-5m"], **options) as watch:  # noqa: ASYNC220
        os.close(theirs)
        screen = b""
        try:
            while not all(word in screen for word in (b"SIMULATED", b"live", b"Down", b"mid 0.")):
                screen += await asyncio.to_thread(os.read, ours, 65536)
            watch.send_signal(signal.SIGINT)
            with contextlib.suppress(OSError):
                while more := os.read(ours, 65536):
                    screen += more
        finally:
            watch.kill()
    os.close(ours)
    assert b"Traceback" not in screen


async def test_doctor_looks_at_the_running_demo(demo):
    report = json.loads(await demo.command("doctor", "--json", "--secs", "0.2"))
    checks = {check["check"]: check for check in report["checks"]}
    assert {checks[name]["result"] for name in ("NATS", "Redis", "Gamma", "seq type")} == {"ok"}
    assert checks["NATS"]["detail"] == demo.chosen["POLYBUS_NATS_URL"] and "SIMULATED" in checks["Gamma"]["detail"]


async def test_real_messages_fit_the_asyncapi_document(demo, slug):
    nc, seen, checked = await nats.connect(demo.chosen["POLYBUS_NATS_URL"]), set(), Counter()

    async def ask(subject, body=None):
        if body is not None:
            message_name(channel_of(subject), body)
        reply = json.loads((await nc.request(subject, json.dumps(body).encode() if body else b"", 10)).data)
        seen.add(message_name(f"{channel_of(subject)}_reply", reply))
        return reply

    subscription = await nc.subscribe("pm.v1.>")
    market = (await ask("pm.v1.get.market", {"market": slug}))["market"]
    for subject in (f"book.{market}", f"top.{market}", "book.0x0", "series.btc-updown-5m", "status"):
        await ask(f"pm.v1.get.{subject}")
    await ask("pm.v1.get.markets", {"limit": 20})
    await ask("pm.v1.ctl.follow", {"market": slug, "owner": "test", "ttl_secs": 5})
    await ask("pm.v1.ctl.unfollow", {"market": slug, "owner": "test"})
    demo.sim("change_tick", {"market": slug, "tick": "0.0001"})
    demo.sim("trade", {"market": slug})
    async with asyncio.timeout(60):
        while not seen >= {"Update", "Top", "Trade", "Lifecycle", "Health", "Opportunity", "Approved", "Executed"}:
            message = await subscription.next_msg(30)
            if not message.reply:
                body = json.loads(message.data)
                assert body["source"] == "sim"
                checked[body["type"]] += 1
                if checked[body["type"]] <= 20:  # validating is slower than the feed
                    seen.add(message_name(channel_of(message.subject), body))
    await ask("pm.v1.get.ledger", {"orders": 5})
    await ask("pm.v1.ctl.halt", {"reason": "test"})
    await ask("pm.v1.ctl.resume")
    await nc.close()
    assert seen >= {"Snapshot", "Failure", "SeriesReply", "ClusterStatus", "MarketPage", "LedgerReport", "Switch"}


async def test_a_killed_worker_is_restarted_and_the_examples_end_with_the_true_books(demo, slug, tmp_path):
    environ = demo.environ | {"POLYBUS_NATS_URL": demo.chosen["POLYBUS_NATS_URL"]}
    with contextlib.ExitStack() as stack:
        for name in ("subscriber", "plain_nats"):
            argv = [sys.executable, ROOT / f"examples/{name}.py", slug]
            output = stack.enter_context((tmp_path / name).open("wb"))
            stack.callback(stack.enter_context(subprocess.Popen(argv, env=environ, stdout=output)).kill)  # noqa: ASYNC220

        def last(name):
            return ["", *(tmp_path / name).read_text().splitlines()][-1]

        await until(lambda: " mid " in last("subscriber") and " live " in last("plain_nats"))
        async with connect(environ["POLYBUS_NATS_URL"]) as client:
            book = await (await client.subscribe(slug)).book()
            epoch = book.epoch
            demo.children("polybus.cli worker")[0].kill()
            await demo.says("worker-1 was ended by signal 9; restarting")
            await until(lambda: book.live and book.epoch > epoch)
            demo.sim("pause", {})
            demo.sim("set_levels", {"market": slug, "bids": {"0.31": "7"}, "asks": {"0.34": "2.01"}, "replace": True})
            truth = demo.sim(f"books?market={slug}")[book.market]["books"]

            def held():
                snapshot = book.replica.snapshot()
                return json.loads(json.dumps({x.token: {"bids": x.bids, "asks": x.asks} for x in snapshot.books}))

            await until(lambda: held() == truth)
            assert book[0].midpoint == Decimal("0.325")
        await until(lambda: last("subscriber").endswith("mid 0.325 shares 7 2.01"))
        await until(lambda: re.fullmatch(r"sim live \d+ 0.31 0.34", last("plain_nats")))


async def test_a_second_up_is_refused_and_ctrl_c_leaves_nothing(demo, tmp_path):
    with Up(tmp_path, "up", "--demo", values={"data_dir": demo.folder / "polybus-data"}) as second:
        await second.says("already running in")
    with Up(tmp_path, "up", "--demo", values={"nats_url": demo.chosen["POLYBUS_NATS_URL"]}) as second:
        await second.says("a cluster is already running on this nats_url")
    await demo.stop()
    assert not list(demo.folder.glob("**/up.json"))
    # With no cluster to find, a command would try the usual port of NATS.
    options = {"env": demo.environ | {"POLYBUS_NATS_URL": f"nats://{NOWHERE}"}, "cwd": demo.folder, "timeout": 90}
    exported, ledger = [
        json.loads(await asyncio.to_thread(subprocess.check_output, [*POLYBUS, command, "--json"], **options))
        for command in ("export", "ledger")
    ]
    assert exported["levels"]["rows"] and ledger["sources"] == ["sim"] and ledger["counts"]["approved"]


async def test_an_unreachable_venue_is_said_plainly_and_redis_persists(tmp_path):
    with Up(tmp_path, "up", "--workers", "1", "--no-record") as up:
        await up.says(r"The venue cannot be reached .*\n.*keeps retrying.*\n.*make demo")
        assert "SIMULATED" not in up.log.read_text() and not up.children("polybus.cli recorder")
        await up.stop()
    assert list((tmp_path / "polybus-data").glob("appendonly*"))
