"""The guides' own code and commands, against one cluster on the simulator."""

import asyncio
import json
import re
import subprocess
import sys

import aiohttp
import pytest

from polybus.client import connect
from polybus.wire.accounts import GET_ACCOUNTS, Accounts
from tests.support.cluster import FEED, ROOT, Cluster
from tests.support.guides import blocks, commands
from tests.support.waiting import until

# Runs the cells in one namespace and one event loop, with `await` allowed at the top level, as a notebook does.
KERNEL = """
import ast, asyncio, sys

async def main(namespace):
    for cell in sys.argv[1:]:
        if running := eval(compile(cell, "cell", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace):
            await running

asyncio.run(main({}))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guides")
    (folder / "polybus.toml").write_text(blocks("production", "toml")[0])
    values = {"sim.markets": 4, "sim.rate": 100, "recorder.directory": "polybus-data/demo/recordings"}

    async def ready():
        async with connect(cluster.nats.url, timeout=90) as client:
            await (await client.subscribe("btc-updown-5m")).book(timeout=90)
            async with asyncio.timeout(90):
                while (await client.status()).health.level:  # noqa: ASYNC110
                    await asyncio.sleep(0.2)

    with Cluster(folder, values | {"config": folder / "polybus.toml"}) as cluster:
        cluster.start("recorder", "trader", "bots", *FEED)
        asyncio.run(ready())
        yield cluster


async def test_the_production_guide_checks_a_cluster(cluster):
    printed, file = {}, cluster.folder / "polybus.toml"
    (cluster.folder / "maker.py").write_text("async def main(client, size): print(size)")
    markets, bot, *_ = blocks("production", "toml")
    file.write_text(markets + bot)
    for args in commands("production", "docker compose exec trader polybus "):
        done = await cluster.command(*args)
        printed[args[0]] = done.stdout
        # Smoke also judges latency, which depends on what else this machine is doing.
        assert done.returncode == 0 or args[0] == "smoke", done.stdout + done.stderr
    assert "markets live" in printed["status"] and "(by config)" in printed["markets"]
    assert re.search(r"ok +messages", printed["smoke"]), printed["smoke"]
    assert "bots.maker.file" in printed["apply"]
    file.write_text(markets)  # the other guides run their own bots
    assert "accounts.maker.budget: 200 -> not set" in (await cluster.command("apply")).stdout


async def test_the_notebook_runs_from_its_first_cell_to_its_last(cluster):
    argv = [sys.executable, "-c", KERNEL, *blocks("notebook", "python")]
    options = {"env": cluster.environ(), "cwd": cluster.folder, "capture_output": True, "text": True, "timeout": 120}
    done = await asyncio.to_thread(subprocess.run, argv, **options)
    assert done.returncode == 0, done.stderr
    for expected in (r"btc-updown-5m-\d+ live", r"shape: \(5, 2\)", "widest_spread", r"recorded live \[\('0\."):
        assert re.search(expected, done.stdout), done.stdout


async def test_the_bot_in_the_readme_quotes_on_paper_and_in_a_backtest(cluster):
    _, source = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (cluster.folder / "bot.py").write_text(source)
    argv = [sys.executable, "-m", "polybus.cli", "run", "bot.py"]
    bot = await asyncio.create_subprocess_exec(*argv, env=cluster.environ(), cwd=cluster.folder)
    async with connect(cluster.nats.url, timeout=30) as client:

        async def has_quoted():
            found = await client.request(GET_ACCOUNTS, None, Accounts)
            return any(each.account == "readme" and (each.orders or each.fills) for each in found.accounts)

        try:
            await until(has_quoted)
        finally:
            bot.terminate()
    assert await bot.wait() == 0
    assert "Time in gaps" in (await cluster.command("backtest", "bot.py")).stdout


async def test_the_market_maker_guide_runs_on_paper_and_then_as_a_backtest(cluster):
    first, comparison = blocks("market-maker", "python")
    (cluster.folder / "first.py").write_text(first)
    (cluster.folder / "examples").symlink_to(ROOT / "examples")
    running, backtest = commands("market-maker", ".venv/bin/polybus ")
    argvs = [[sys.executable, "-m", "polybus.cli", *args] for args in (running, ["run", "first.py"])]
    bots = [await asyncio.create_subprocess_exec(*argv, env=cluster.environ(), cwd=cluster.folder) for argv in argvs]
    async with connect(cluster.nats.url, timeout=30) as client:

        async def both_have_orders():
            found = await client.request(GET_ACCOUNTS, None, Accounts)
            return {each.account for each in found.accounts if each.seq > 1} >= {"maker", "first"}

        try:
            await until(both_have_orders)
        finally:
            for bot in bots:
                bot.terminate()
    assert [await bot.wait() for bot in bots] == [0, 0]
    assert "Time in gaps" in (await cluster.command(*backtest)).stdout and (cluster.folder / "maker.html").exists()
    options = {"env": cluster.environ(), "cwd": cluster.folder, "capture_output": True, "text": True, "timeout": 120}
    (cluster.folder / "wrong.py").write_text("async def main(client):\n    raise ValueError('mine')")
    failed = (await cluster.command("backtest", "wrong.py")).stderr
    assert re.findall(r"File .*", failed) == ['File "wrong.py", line 2, in main'] and "ValueError: mine" in failed
    done = await asyncio.to_thread(subprocess.run, [sys.executable, "-c", comparison], **options)
    assert re.search(r"^[12] \{'size': '20'\} -?[0-9.]+ $", done.stdout, re.MULTILINE), done.stdout + done.stderr


async def test_the_first_subscriber_prints_books_and_trades_and_notices_a_cut(cluster):
    listed, watched = [await cluster.command(*args) for args in commands("first-subscriber", ".venv/bin/polybus ")]
    assert "btc-updown-5m-" in listed.stdout and len(watched.stdout.splitlines()) == 3
    [(url, _, body)] = commands("first-subscriber", "curl ")
    output = cluster.folder / "subscriber.out"
    with output.open("wb") as file:
        argv = [sys.executable, "-u", "-c", *blocks("first-subscriber", "python")]
        process = await asyncio.create_subprocess_exec(*argv, env=cluster.environ(), stdout=file, stderr=file)

    async def prints(pattern):
        await until(lambda: re.search(pattern, output.read_text(), re.DOTALL), 60, pattern)

    async def post(path, body):
        async with aiohttp.request("POST", cluster.sim_url + path, json=body, raise_for_status=True):
            pass

    try:
        await prints(r"book sim btc-updown-5m-\d+ Level")
        await post("/sim/trade", {"market": re.findall(r"book sim (\S+)", output.read_text())[-1]})
        await prints(r"trade (Up|Down) (BUY|SELL)")
        await post(url.removeprefix("127.0.0.1:8900"), json.loads(body))
        await prints(r"book sim .*do not quote: stale.*book sim ")
        await prints("trades may be missing")
    finally:
        process.kill()
        await process.wait()
