"""What the commands do without a cluster."""

import json
import subprocess
import sys
import time
from decimal import Decimal

import pytest
from rich.console import Console
from typer.testing import CliRunner

from polybus.cli.ladder import draw
from polybus.cli.main import app
from polybus.cli.terminal import plain, print_json
from polybus.client import Gap, MarketBook, Replica, Trade
from polybus.wire.market import Outcome
from tests.client.publisher import Source
from tests.support.cluster import Cluster
from tests.support.settings import environment

HOSTILE = "[bold]<script>\x1b[2J\x9b31m\u202e\r=1+1 é"


def test_outside_text_cannot_drive_a_terminal(capsys):
    assert plain(HOSTILE) == r"[bold]<script>\x1b[2J\x9b31m\u202e\r=1+1 é"
    print_json({"question": HOSTILE})
    line = capsys.readouterr().out
    assert line.isascii() and line[:-1].isprintable() and json.loads(line) == {"question": HOSTILE}


def drawn(sources, trades=(), now_ms=0):
    books = []
    for source in sources:
        replica = Replica(1000)
        replica.reply(source.snapshot(), time.monotonic())
        books.append(MarketBook(source.record.market, replica, lambda: True, source.record))
    console = Console(width=200, color_system=None)
    with console.capture() as capture:
        console.print(draw(books, trades, 3, now_ms))
    return capture.get()


def test_the_ladder_shows_levels_trades_and_gaps_and_keeps_text_as_text():
    source = Source(question=HOSTILE, slug=HOSTILE, outcomes=(Outcome(HOSTILE, "101"), Outcome("No", "102")))
    trade = Trade("sim", "1", "m", "101", HOSTILE, Decimal("0.07"), Decimal("2.01"), "BUY", 0, 0)
    text = drawn([source], [trade, Gap("disconnected")])
    assert text.count(plain(HOSTILE)) >= 3 and all(line.isprintable() for line in text.split("\n"))
    assert all(
        part in " ".join(text.split()) for part in ("SIMULATED", "live", "10 0.4 0.6 20", "0.07 2.01", "gap disc")
    )


def test_a_series_shows_its_open_window_and_an_event_all_of_its_markets():
    windows = [Source(n, series="btc", start_ms=n * 10, end_ms=n * 10 + 10) for n in (1, 2, 3)]
    text = drawn(windows, now_ms=25)
    assert "Market 2?" in text and "market-1" not in text and "market-3" not in text
    text = drawn([Source(1), Source(2)])
    assert "market-1" in text and "market-2" in text


def test_config_gives_values_and_origins_and_hides_secrets(tmp_path):
    (file := tmp_path / "my.toml").write_text('heartbeat_secs = 2\n[nats]\npassword = "hunter2"\ntoken = "hunter2"')
    secret = {"nats_url": "nats://me:hunter2@127.0.0.1:9", "redis_url": "unix:///absent.sock?password=hunter2"}
    text, as_json = (
        CliRunner().invoke(app, ["config", "--config", str(file), *extra], env=environment(secret)).stdout
        for extra in ([], ["--json"])
    )
    assert "hunter2" not in text + as_json and f"heartbeat_secs = 2.0 # {file}" in " ".join(text.split())
    values = json.loads(as_json)
    assert values["nats_url"] == {"value": ["nats://***@127.0.0.1:9"], "origin": "POLYBUS_NATS_URL"}
    assert values["governor.enabled"] == {"value": False, "origin": "profile local"}
    assert values["governor.latency.max_p99_ms"] == {"value": 200, "origin": "default"}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["status"], "cannot connect to NATS at nats://127.0.0.1:"),
        (["watch", "x", "--config", "absent.toml"], "cannot read absent.toml"),
        (["up", "--workers", "0"], "--workers"),
    ],
)
async def test_a_mistake_gets_a_message_and_no_traceback(tmp_path, args, message):
    done = await Cluster(tmp_path).command(*args)
    assert done.returncode != 0 and message in done.stderr and "Traceback" not in done.stderr


def test_every_command_takes_a_configuration_file():
    for command in app.registered_commands:
        assert "config" in command.callback.__annotations__, command.callback


def test_starting_imports_nothing_heavy():
    script = "import sys, polybus.cli.main; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"aiohttp", "nats", "pydantic", "redis", "pyarrow", "websockets"} & set(modules)
