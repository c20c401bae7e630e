"""The bots service on real NATS and Redis, with bots that do not trade."""

import asyncio
import signal
import sys

import msgspec
import nats
import psutil

from polybus.bots import lifecycle
from polybus.bots.process import MAX_LINE_LENGTH
from polybus.bots.service import run
from polybus.client import connect
from polybus.runtime.pacing import Backoff
from polybus.wire import subjects
from polybus.wire.bots import BOT_LOG, CONTROL_BOT, BotLog, BotLogRequest, Bots, ControlBot
from polybus.wire.health import Coverage, Health
from tests.support.bots import bot_when
from tests.support.cluster import Cluster, running
from tests.support.settings import make_settings
from tests.support.waiting import until

BOTS = {
    "crashing": "async def main(client):\n    print('\\x1b[2J' + 'x' * 9000)\n    raise ValueError('\\x1b[2J' * 900)",
    "syntax": "def main(:",
    "parameter": "async def main(client, size=1): pass",
    "done": "async def main(client): pass",
    "waiting": "from polybus.client import Unavailable\nasync def main(client): raise Unavailable('no trader')",
}
EXCLUSIVE = """
import fcntl, os, pathlib, time

lock = open("lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # a second copy would fail here, for good

async def main(client):
    pathlib.Path("pid").write_text(str(os.getpid()))
    time.sleep(1000)  # it hangs, so it cannot end itself
"""
OUTAGE = """
from polybus.wire.health import ClusterStatus

async def main(client):
    print("called", flush=True)
    await client.request("pm.v1.get.status", None, ClusterStatus, timeout=0.1)
"""


async def keep_healthy(nc):
    health = msgspec.json.encode(Health(source="sim", sent_us=0, level=0, coverage=Coverage()))
    while True:
        await nc.publish(subjects.HEALTH, health)
        await asyncio.sleep(0.1)


async def test_each_bad_bot_fails_alone_with_its_cause(tmp_path, nats_url, redis_url, nc, monkeypatch):
    for name in "AFTER_CRASH", "AFTER_OUTAGE":
        monkeypatch.setattr(lifecycle, name, Backoff(0.1, 0.1))
    monkeypatch.setattr(lifecycle, "MAX_CRASHES", 2)
    for name, source in BOTS.items():
        (tmp_path / f"{name}.py").write_text(source)
    values = {f"bots.{name}.file": tmp_path / f"{name}.py" for name in (*BOTS, "absent")}
    values |= {"nats_url": nats_url, "redis_url": redis_url, "data_dir": tmp_path, "bots.parameter.params.size": "big"}
    health = asyncio.create_task(keep_healthy(nc))
    async with running("bots", make_settings(values), run) as service, connect(nats_url) as client:
        crashing = await bot_when(client, "crashing", "failed")
        assert crashing.restarts == 1 and crashing.error.startswith(r"ValueError at crashing.py:3: \x1b[2J")
        assert crashing.error.isprintable() and len(crashing.error) == 500
        for name, cause in ("syntax", "syntax.py, line 1"), ("parameter", "size='big'"), ("absent", "is not a file"):
            bot = await bot_when(client, name, "failed")
            assert cause in bot.error and bot.restarts == 0
        await bot_when(client, "done", "finished")
        await bot_when(client, "waiting", "restarting", lambda bot: bot.restarts >= 2)

        lines = (await client.request(BOT_LOG, BotLogRequest(name="crashing"), BotLog)).lines
        assert all(line.isprintable() and len(line) <= MAX_LINE_LENGTH for line in lines)
        assert {line for line in lines if "File" in line} == {f'  File "{tmp_path}/crashing.py", line 3, in main'}
        assert 'polybus_bot_state{bot="crashing",state="failed"} 1.0' in service.metrics.render().decode()
        report = await (await nc.subscribe("polybus.report.bots")).next_msg(30)
        assert b"the bot crashing has failed" in report.data
    health.cancel()


async def test_one_copy_runs_while_supervisors_are_paused_killed_and_cut_off_and_a_stop_lasts(tmp_path):
    (tmp_path / "only.py").write_text(EXCLUSIVE)
    seen = set()

    async def new_copy():
        def pid():
            path = tmp_path / "bots/only/pid"
            return path.exists() and (text := path.read_text()) not in seen and text

        seen.add(found := await until(pid))
        return psutil.Process(int(found))

    with Cluster(tmp_path, {"bots.only.file": tmp_path / "only.py", "data_dir": tmp_path}) as cluster:
        cluster.start("bots", "bots")
        async with connect(cluster.nats.url) as client:
            copy = await new_copy()
            first, second = sorted(cluster.running["bots"], key=lambda process: process.pid != copy.ppid())
            first.send_signal(signal.SIGSTOP)
            assert (await new_copy()).ppid() == second.pid
            first.send_signal(signal.SIGCONT)
            second.kill()
            copy = await new_copy()
            assert copy.ppid() == first.pid
            cluster.nats.process.send_signal(signal.SIGSTOP)  # as a partition: the sockets stay open, and are silent
            await until(lambda: not copy.is_running())
            cluster.nats.process.send_signal(signal.SIGCONT)
            await new_copy()

            standby = cluster.start("bots")
            stop = ControlBot(name="only", action="stop")
            [bot] = (await client.request(CONTROL_BOT, stop, Bots, once=True)).bots
            assert (bot.state, bot.started_us) == ("stopped", None)
            first.kill()
            await bot_when(client, "only", "stopped")
            assert not psutil.Process(standby.pid).children()


async def test_run_outlasts_an_outage_and_shows_a_refusal_with_its_code_and_place(tmp_path):
    async def refuse(message):
        await message.respond(b'{"type":"error","code":"over_limit","error":"too many"}')

    (tmp_path / "bot.py").write_text(OUTAGE)
    with Cluster(tmp_path) as cluster, (log := tmp_path / "output").open("w") as output:
        argv = sys.executable, "-m", "polybus.cli", "run", "bot.py"
        options = {"env": cluster.environ(), "cwd": tmp_path, "stdout": output, "stderr": output}
        process = await asyncio.create_subprocess_exec(*argv, **options)
        try:
            await until(lambda: "called" in log.read_text())
            cluster.nats.kill()
            await until(lambda: "Unavailable at bot.py:6" in log.read_text())
            cluster.nats.start()
            async with await nats.connect(cluster.nats.url) as nc:
                await nc.subscribe(subjects.GET_STATUS, cb=refuse)
                await until(lambda: process.returncode == 1)
        finally:
            if process.returncode is None:
                process.kill()
    assert [line for line in log.read_text().splitlines() if "File" in line] == ['  File "bot.py", line 6, in main']
    assert "too many" in log.read_text() and "the code over_limit" in log.read_text()
