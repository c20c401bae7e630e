"""`polybus export` and `polybus replay` as a person uses them."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from typer.testing import CliRunner

from polybus.cli.main import app
from polybus.cli.terminal import CommandError
from polybus.replay import player
from polybus.wire import replay
from tests.recording.harness import RecorderHarness
from tests.support.markets import make_market
from tests.support.settings import environment


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "recordings").mkdir()
    harness = RecorderHarness(tmp_path / "recordings")
    for number in (1, 2):
        harness.hear(harness.add(make_market(number)).trade(), after=1)
    harness.stop()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def polybus(*args):
    return CliRunner().invoke(app, args, env=environment(), catch_exceptions=False)


def spawn(*args, values=None, **options):
    env = os.environ | environment(values) | {"TERM": "xterm"}
    return subprocess.Popen([sys.executable, "-m", "polybus.cli", *args], env=env, **options)


def test_export_takes_the_recorders_directory_and_can_be_narrowed(folder):
    def rows(*args):
        return json.loads(polybus("export", "--json", "--force", "--table", "trades", *args).stdout)["trades"]["rows"]

    assert [rows(), rows("--only", "market-2"), rows("--from", "+0.5s"), rows("--to", "+0.5s")] == [2, 1, 1, 1]
    assert [path.name for path in (folder / "export").iterdir()] == ["trades.parquet"]


def test_the_demos_recordings_are_found_unless_there_are_real_ones(folder):
    (demo := folder / "polybus-data/demo").mkdir(parents=True)
    (folder / "recordings").rename(demo / "recordings")
    done = polybus("export", "--json")
    assert json.loads(done.stdout)["trades"]["rows"] == 2 and "SIMULATED" in done.stderr
    (folder / "recordings").mkdir()
    RecorderHarness(folder / "recordings").stop()
    assert json.loads(polybus("export", "--json", "--force").stdout)["trades"]["rows"] == 0


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        (["export", "no\x1b[2Jwhere"], "not a file or a directory"),
        (["export", "."], "no recording"),
        (["export", "--only", "typo\x1b"], "nothing named"),
        (["export", "--from", "yesterday"], "not a time"),
        (["export", "--from", "+2s", "--to", "+1s"], "before the start"),
        (["replay", "--from", "+1d"], "ends earlier"),
        (["replay", "--speed", "0"], "--speed"),
        (["replay", "--speed", "nan"], "--speed"),
        (["replay", "--lossless", "--consumers", "0"], "at least one consumer"),
        (["replay"], "cannot connect to NATS at nats://127.0.0.1:9"),
    ],
)
def test_a_mistake_gets_a_plain_message(folder, monkeypatch, args, problem):
    monkeypatch.setattr(player, "CONNECT_SECS", 0.05)
    with pytest.raises(CommandError, match=problem) as caught:
        polybus(*args)
    assert str(caught.value).isprintable()
    assert not list(folder.glob("export/*"))


def test_export_shows_its_progress_on_a_terminal(folder):
    ours, theirs = pty.openpty()
    process = spawn("export", "--format", "csv", stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while text := terminal.read(4096):
            shown += text
    assert process.wait() == 0
    assert all(text in shown for text in (b"Exporting", b"100%", b"2 rows  export/trades.csv"))


async def test_an_interrupted_replay_tells_its_consumers(folder, nc, nats_url):
    clocks, ends = await nc.subscribe(replay.CLOCK), await nc.subscribe(replay.END)
    with spawn("replay", "--lossless", values={"nats_url": nats_url}, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert json.loads((await clocks.next_msg(60)).data)["wants_ack"]
        finally:
            process.send_signal(signal.SIGINT)
        assert not json.loads((await ends.next_msg(60)).data)["complete"]
        assert (process.stderr.read(), process.wait()) == ("polybus: the replay was interrupted\n", 1)
