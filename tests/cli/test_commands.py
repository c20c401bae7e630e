"""What the commands do without a cluster."""

import asyncio
import json
import os
import subprocess
import sys
from decimal import Decimal
from importlib.metadata import version

import pytest
from rich.console import Console
from typer.testing import CliRunner

from polybus.cli.main import COMMANDS, SERVICES, app
from polybus.cli.markets import read_names
from polybus.cli.terminal import CommandError, plain, print_json
from polybus.cli.watch import draw, print_lines
from polybus.client import Gap, Trade, connect
from polybus.wire.market import Outcome
from tests.client.publisher import Source, publishing, windows
from tests.support.cluster import Cluster
from tests.support.settings import environment
from tests.support.waiting import until

HOSTILE = "[bold]<script>\x1b[2J\x9b31m\u202e\r=1+1 é"


def test_outside_text_cannot_drive_a_terminal(capsys):
    assert plain(HOSTILE) == r"[bold]<script>\x1b[2J\x9b31m\u202e\r=1+1 é"
    print_json({"question": HOSTILE})
    line = capsys.readouterr().out
    assert line.isascii() and line[:-1].isprintable() and json.loads(line) == {"question": HOSTILE}


async def drawn(nats_url, sources, trades=(), **names):
    async with publishing(nats_url, *sources), connect(nats_url) as client:
        feed = await client.follow(**names) if names else await client.subscribe()
        await until(lambda: sum(book.live for book in feed.held().values()) == len(sources))
        console = Console(width=200, color_system=None)
        with console.capture() as capture:
            console.print(draw(feed, trades, 3))
    return capture.get()


async def test_the_ladder_shows_levels_trades_and_gaps_and_keeps_text_as_text(nats_url):
    source = Source(question=HOSTILE, slug=HOSTILE, outcomes=(Outcome(HOSTILE, "101"), Outcome("No", "102")))
    trade = Trade("sim", "1", "m", "101", HOSTILE, Decimal("0.07"), Decimal("2.01"), "BUY", 0, 0)
    text = await drawn(nats_url, [source], [trade, Gap("disconnected")])
    assert text.count(plain(HOSTILE)) >= 3 and all(line.isprintable() for line in text.split("\n"))
    assert all(
        part in " ".join(text.split()) for part in ("SIMULATED", "live", "10 0.4 0.6 20", "0.07 2.01", "gap disc")
    )


async def test_a_series_shows_its_open_window_and_an_event_all_of_its_markets(nats_url, capsys):
    ended, current, _ = sources = windows()
    trades = [
        Trade("sim", "1", source.record.market, source.yes, "Yes", Decimal(price), Decimal(1), "BUY", 0, 0)
        for source, price in ((ended, "0.991"), (current, "0.512"))
    ]
    text = await drawn(nats_url, sources, trades, series="btc")
    assert all(part in text for part in ("Market 2?", " s left", "0.512"))
    assert not any(part in text for part in ("market-1", "market-3", "0.991"))
    async with publishing(nats_url, *sources) as cluster, connect(nats_url) as client:
        feed = await client.follow(series="btc")
        await until(lambda: len(feed.held()) == 3)
        printing = asyncio.create_task(print_lines(feed, 1, 2))
        while not printing.done():
            for source in sources:
                await cluster.send(source, source.trade(1))
            await asyncio.wait([printing], timeout=0.05)
    assert [json.loads(line)["market"] for line in capsys.readouterr().out.splitlines()] == [current.record.market] * 2
    text = await drawn(nats_url, [Source(1), Source(2)])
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


def test_the_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"polybus {version('polybus')}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("text", ["a\nb", "a\r\nb\r\n", "\n  a \t\r\r\xa0b\xa0\n \n", '# mine\n"a",\n,\n\ufeffb;\n'])
def test_a_list_of_names_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    (path := tmp_path / "names").write_bytes(("\ufeff" * (encoding == "utf-16-be") + text).encode(encoding))
    assert read_names(path) == ["a", "b"]


@pytest.mark.parametrize(
    ("data", "problem"), [(b"a\xe9", "byte 1"), (b"a\0", "not text"), (b"a" * 2**23, "limit")], ids=range(3)
)
def test_a_file_that_is_no_list_is_refused(tmp_path, data, problem):
    (path := tmp_path / "names").write_bytes(data)
    with pytest.raises(CommandError, match=problem):
        read_names(path)


async def test_follow_takes_several_names_and_markets_fits_100_columns(nats_url, tmp_path):
    sources = [Source(1, end_ms=4_102_444_800_000), Source(2, slug="long-" * 18), Source(3)]
    (tmp_path / "names").write_text("market-1\r\nnope\r\nmarket-3\r\nmarket-3 \r\n", "utf-16")

    async def polybus(*args):
        argv, env = [sys.executable, "-m", "polybus.cli", *args], os.environ | environment({"nats_url": nats_url})
        return await asyncio.to_thread(subprocess.run, argv, env=env, cwd=tmp_path, capture_output=True, text=True)

    async with publishing(nats_url, *sources) as cluster:
        followed, listed = await polybus("follow", "market-1", "--file", "names"), await polybus("markets")
    assert [body["market"] for body in cluster.asked("pm.v1.ctl.follow")] == ["market-1", "nope", "market-3"]
    assert (followed.returncode, followed.stdout.count("Following the market")) == (1, 2)
    assert followed.stderr == "polybus: followed 2 of 3 names\nno market is called nope\n"
    lines = listed.stdout.splitlines()
    assert lines[2].split() == ["subscribed", "0.4", "0.6", "0", "2100-01-01", "market-1"]
    assert max(map(len, lines)) <= 100 and "long-" * 18 in listed.stdout


def test_every_command_takes_a_configuration_file():
    for name in (*COMMANDS, *SERVICES):
        assert "--config" in CliRunner().invoke(app, [name, "--help"], env={"NO_COLOR": "1"}).stdout, name


def test_starting_imports_nothing_heavy():
    script = "import sys, polybus.cli.main; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"aiohttp", "nats", "pydantic", "redis", "pyarrow", "websockets"} & set(modules)
