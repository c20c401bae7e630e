"""`polybus up` with live trading on, and `halt` once it has stopped."""

import asyncio
import json
import signal
import stat

import psutil
import pytest

from polybus.cli import halt
from polybus.cli.terminal import CommandError
from polybus.cli.up.layout import lay_out
from polybus.registry import connect_redis
from polybus.runtime.config import load
from polybus.runtime.processes import landlock
from polybus.trader.store import Store
from tests.cli.test_up import POLYBUS, Up
from tests.live.rig import GUARD, live_values
from tests.support.cluster import ROOT
from tests.support.guides import blocks, commands
from tests.support.settings import environment, make_settings
from tests.support.waiting import until

HANDLER = """
import json, pathlib

def refusals():
    data, refused = pathlib.Path("polybus-data"), []
    for path in pathlib.Path("key"), pathlib.Path("reads.py"), data / "up.json", *data.glob("demo/*.*"):
        try:
            path.read_bytes()
        except PermissionError:
            refused.append(path.name)
    return json.dumps(sorted(refused))

class Reads:
    def on_start(self, publish):
        pathlib.Path("refused.json").write_text(refusals())

    def on_trade(self, *args):
        pass
"""
BOT = """
import os, pathlib
from reads import refusals

async def main(client):
    own = pathlib.Path.cwd()
    os.chdir(pathlib.Path(__file__).parent)
    (own / "refused.json").write_text(refusals())
"""


async def test_the_rehearsal_of_the_guide_makes_the_logins_and_trades_live(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(GUARD))
    monkeypatch.setenv("HOME", str(tmp_path))
    _install, make_keys = blocks("going-live", "sh")[0].splitlines()
    await (await asyncio.create_subprocess_shell(make_keys)).wait()
    (tmp_path / "polybus.toml").write_text(blocks("going-live", "toml")[0])
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    start, doctor, run_bot = commands("going-live", "polybus ")
    values = {"config": tmp_path / "polybus.toml", "sim.markets": 4, "sim.rate": 10, "sim.port": 0, "gateway.port": 0}
    with Up(tmp_path, *start, "--workers", "1", "--no-record", values=values) as up:
        await up.says("LIVE orders, at the simulator: real-maker")

        async def can_trade():
            asking = await asyncio.create_subprocess_exec(
                *POLYBUS, "wallet", "--json", env=up.environ, cwd=tmp_path, stdout=-1, stderr=-1
            )
            output, _ = await asking.communicate()
            return output and json.loads(output)["refusal"] is None

        def has_an_order():
            return any(wallet["orders"] for wallet in up.sim("wallets").values())

        await until(can_trade)
        assert "orders go to the simulator" in await up.command(*doctor)
        bot = await asyncio.create_subprocess_exec(*POLYBUS, *run_bot, env=up.environ, cwd=tmp_path)
        try:
            await until(has_an_order)
        finally:
            bot.terminate()
        assert await bot.wait() == 0

        data = tmp_path / "polybus-data"
        private = [data / "up.json", *(data / "demo" / name for name in ("logins.json", "nats.conf", "redis.conf"))]
        assert {stat.S_IMODE(path.stat().st_mode) for path in private} == {0o600}
        passwords, children = json.loads(private[1].read_text()), psutil.Process(up.process.pid).children()
        [worker] = [str(child.environ()) for child in children if child.cmdline()[-1] == "worker"]
        assert [role for role, password in passwords.items() if password in worker] == ["worker", "redis_worker"]
        visible = str([child.cmdline() for child in children]) + up.log.read_text()
        assert not [role for role, password in passwords.items() if password in visible]
        up.process.send_signal(signal.SIGINT)
        assert await asyncio.to_thread(up.process.wait, 60) == 0


@pytest.mark.skipif(not landlock.is_available(), reason="this kernel has no Landlock")
async def test_a_users_handler_and_bot_can_read_neither_the_key_nor_the_passwords(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{GUARD}:{tmp_path}")
    (tmp_path / "reads.py").write_text(HANDLER)
    values = live_values(tmp_path) | {"sim.markets": 2, "sim.port": 0, "gateway.port": 0}
    values |= {"handlers.classes": ["reads:Reads"], "bots.reader.file": tmp_path / "reader.py"}
    (tmp_path / "reader.py").write_text(BOT)
    with Up(tmp_path, "up", "--demo", "--workers", "1", "--no-record", values=values) as up:
        await up.says("LIVE orders, at the simulator: maker")
        refused = await until(lambda: (path := tmp_path / "refused.json").exists() and path.read_text())
        assert json.loads(refused) == ["key", "logins.json", "nats.conf", "redis.conf", "up.json"]
        by_bot = await until(
            lambda: [path.read_text() for path in tmp_path.rglob("bots/reader/refused.json") if path.stat().st_size]
        )
        assert by_bot == [refused]
        await up.stop()


@pytest.mark.parametrize("code", [{"handlers.classes": ["mine:Code"]}, {"strategies.enabled": ["pair", "mine:Code"]}])
@pytest.mark.parametrize("is_live", [True, False])
def test_without_landlock_up_refuses_users_code_beside_a_secret(tmp_path, monkeypatch, code, is_live):
    def lay_out_with(values):
        environ = environment({"nats_url": "", "redis_url": "", "data_dir": tmp_path} | values)
        return lay_out(load(environ=environ), demo=False, workers=1, consumers=["trader"])

    monkeypatch.setattr(landlock, "is_available", lambda: False)
    secret = live_values(tmp_path) if is_live else {"prices.credentials_file": tmp_path / "key"}
    assert lay_out_with(secret).runs("worker-1") and lay_out_with(code).runs("worker-1")
    with pytest.raises(CommandError, match=r"mine:Code would run in the workers, and could read .*key"):
        lay_out_with(secret | code)


def test_up_does_not_go_live_on_servers_whose_logins_it_cannot_make(tmp_path):
    with pytest.raises(CommandError, match="only on servers of its own"):
        lay_out(load(environ=environment(live_values(tmp_path))), demo=False, workers=1, consumers=["trader"])


async def test_halt_does_not_trust_a_redis_that_it_only_found_on_the_default_port(tmp_path, redis_url):
    """The default is stood in for by a server of the test's own."""
    loaded = load(environ=environment({"redis_url": "", "data_dir": tmp_path}))
    async with connect_redis(make_settings({"redis_url": redis_url})) as redis:
        store = Store(redis, 10)
        with pytest.raises(CommandError, match="nothing was stored"):
            await halt._require_our_redis(store, loaded)
        await redis.hset("polybus:trader:ledger", mapping={"version": 2, "revision": 1, "writer": "a"})
        await halt._require_our_redis(store, loaded)
        (tmp_path / "appendonlydir").mkdir()  # `up` has run here, on a Redis of its own
        with pytest.raises(CommandError, match="nothing was stored"):
            await halt._require_our_redis(store, loaded)
