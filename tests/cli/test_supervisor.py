import asyncio
import os
import subprocess
import sys

import psutil
import pytest

from polybus.cli.terminal import CommandError
from polybus.cli.up import supervisor as supervising
from polybus.cli.up.supervisor import STABLE_SECS, Restarts, Supervisor
from polybus.runtime.processes.children import Program
from tests.support.waiting import until


def shell(name, script, ready_line=""):
    return Program(name, ["/bin/sh", "-c", script], ready_line=ready_line)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def said():
    return []


@pytest.fixture
def supervisor(tmp_path, said):
    supervisor = Supervisor(os.environ, tmp_path, said.append)
    yield supervisor
    supervisor.kill()


def test_restarts_back_off_and_are_given_up_only_for_a_program_that_never_worked():
    never, once, killed = Restarts(), Restarts(), Restarts()
    assert [never.delay(1, 1) for _ in range(3)] == [0.2, 0.4, None]
    assert once.delay(STABLE_SECS, 1) == 0
    assert [once.delay(1, 1) for _ in range(8)] == [0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10, 10]
    assert None not in [killed.delay(1, -9) for _ in range(5)]


async def test_stops_in_reverse_order_and_kills_what_will_not_stop(supervisor, tmp_path, said, monkeypatch):
    order = tmp_path / "order"
    for name in ("first", "second", "third"):
        script = f"trap 'echo {name} >> {order}; exit' TERM; echo up; while :; do sleep 0.05; done"
        await supervisor.start([shell(name, script, "up")])
    await supervisor.stop()
    assert order.read_text().split() == ["third", "second", "first"]
    monkeypatch.setattr(supervising, "STOP_SECS", 0.1)
    await supervisor.start([shell("deaf", "trap '' TERM; sleep 100 & echo $! up; wait", "up")])
    await supervisor.stop()
    supervisor.kill()
    assert "deaf did not stop" in said[-1]
    await until(lambda: gone(int((tmp_path / "deaf.log").read_text().split()[0])))


async def test_a_program_that_cannot_start_is_reported_with_its_log(supervisor, said):
    await supervisor.start([shell("broken", r"printf 'no such \033[2J handler\n'; exit 1")])
    with pytest.raises(CommandError, match=r"broken cannot start(.|\n)*no such \\x1b\[2J handler"):
        await supervisor.watch()
    assert len(said) == 2 and "exited with 1; restarting" in said[0]
    with pytest.raises(CommandError, match="port in use"):
        await supervisor.start([shell("server", "echo port in use", "ready")])


async def test_logs_are_bounded(supervisor, tmp_path, monkeypatch):
    monkeypatch.setattr(supervising, "MAX_LOG_BYTES", 5)
    await supervisor.start([shell("talker", "echo 0123456789; exec sleep 100", "9")])
    watching = asyncio.create_task(supervisor.watch())
    await until(lambda: (tmp_path / "talker.log").stat().st_size == 0)
    watching.cancel()
    assert (tmp_path / "talker.log.1").read_text() == "0123456789\n"


def test_children_do_not_outlive_a_killed_supervisor(tmp_path):
    script = """if True:
        import asyncio, os, pathlib
        from polybus.runtime.processes.children import Program
        from polybus.cli.up.supervisor import Supervisor
        supervisor = Supervisor(os.environ, pathlib.Path(), print)
        asyncio.run(supervisor.start([Program("child", ["/bin/sh", "-c", "echo $$ up; exec sleep 100"], {}, "up")]))
        os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -9
    asyncio.run(until(lambda: gone(int((tmp_path / "child.log").read_text().split()[0]))))
