"""A configured bot under `polybus up`, through what can happen to it in a week."""

import json
import os
import signal

import pytest

from polybus.client import connect
from polybus.runtime.processes import landlock
from polybus.wire import subjects
from polybus.wire.accounts import GET_ACCOUNTS, Accounts, AccountsRequest
from polybus.wire.orders import Switch
from tests.cli.test_up import Up
from tests.deploy.monitoring import webhook
from tests.support.bots import BIDDER, bot_when, new_bid
from tests.support.servers import free_port
from tests.support.waiting import until

CONFIG = """
[bots.bidder]
file = "bidder.py"
params = {{size = 200, files = {files}}}
"""


@pytest.fixture
def receiver():
    with webhook() as (url, bodies):
        yield url.replace("http://", "json://") + "/secret-token", bodies


async def test_a_bot_trades_again_after_a_kill_and_restarts_and_its_owner_is_told(tmp_path, receiver):
    url, bodies = receiver

    def told(text):
        return sum(body["message"].count(text) for body in bodies)

    files = [tmp_path / name for name in ("polybus.toml", "polybus.toml~", ".env")[: 3 * landlock.is_available()]]
    for path in files:
        path.touch()
    (tmp_path / "bidder.py").write_text(BIDDER)
    (file := tmp_path / "polybus.toml").write_text(config := CONFIG.format(files=json.dumps(list(map(str, files)))))
    values = {"config": file, "sim.markets": 3, "sim.rate": 20, "sim.port": free_port(), "gateway.port": free_port()}
    values |= {"notify.urls": url, "notify.min_interval_secs": 0}
    arguments, runs = ("up", "--demo", "--workers", "1"), set()

    with Up(tmp_path, *arguments, values=values) as up:
        await up.says("SIMULATED")
        async with connect(up.chosen["POLYBUS_NATS_URL"]) as client:
            pid, _ = await new_bid(client, runs)
            os.kill(pid, signal.SIGKILL)
            await new_bid(client, runs)
            bot = await bot_when(client, "bidder", "running")
            assert bot.restarts >= 1 and (bot.accounts, bot.error) == (["bidder"], "it was ended by signal 9")
            log = await up.command("bots", "LOG", "bidder", "--lines", "1000")
            assert "variables: []" in log and ("readable: []" in log or not landlock.is_available())

            await until(lambda: told("The bot bidder has crashed: it was ended by signal 9"))

            [nats] = up.children("nats-server")
            nats.kill()
            await new_bid(client, runs)
            started_us = (await bot_when(client, "bidder", "running")).started_us

            limits = "trader = {max_daily_loss = 77, max_total_cost = 900, history = 5}\n"
            limits += "accounts.bidder.max_daily_loss = 1\n"
            file.write_text(f"{limits}{config}[bots.other]\nfile = 'typo.py'")
            with pytest.raises(AssertionError, match=r"typo.py is not a file\s+Nothing was changed"):
                await up.command("apply")
            shown = json.loads(await up.command("config", "trader.max", "--json"))
            assert (shown["trader.max_daily_loss"]["value"], shown["trader.max_total_cost"]["value"]) == (
                "250",
                "10000000",
            )

            (tmp_path / "typo.py").write_text("async def main(client): pass")
            applied = await up.command("apply")
            assert "trader.max_total_cost: 10000000 -> 900" in applied and "restart:\n  trader.history\n" in applied
            await bot_when(client, "other", "finished")
            account = await client.account("bidder", read_only=True)
            await until(lambda: not account.open_orders())  # its bid could lose $2
            assert (await bot_when(client, "bidder", "running")).started_us == started_us
            assert "finished" in await up.command("bots")

            await until(lambda: told("Limit reached: daily_loss refuses requests of bidder"))
            ledger = await up.command("ledger", "--account", "bidder")
            assert "Limits used" in ledger and "daily_loss: it can lose" in ledger
            [report] = (await client.request(GET_ACCOUNTS, AccountsRequest(account="bidder"), Accounts)).accounts
            assert report.latest_refusals[0].code == report.refusals[0].code == "daily_loss"
            assert [use.limit for use in report.limit_use if use.name == "max_daily_loss"] == [1, 77]
            await client.request(subjects.HALT, {"reason": "lunch"}, Switch)
            await until(lambda: told("Trading is halted: lunch"))
            await client.request(subjects.RESUME, None, Switch)
            await until(lambda: told("the halt has ended"))
        await up.stop()
    assert not [log.name for log in tmp_path.rglob("*.log") if "permissions violation" in log.read_text().lower()]

    file.write_text(config)
    with Up(tmp_path, *arguments, values=values) as up:
        await up.says("SIMULATED")
        async with connect(up.chosen["POLYBUS_NATS_URL"]) as client:
            await new_bid(client, runs)
        await up.stop()
    assert (told("is halted"), told("the halt has ended")) == (1, 1)
    logs = "".join(log.read_text() for log in tmp_path.rglob("*.log"))
    assert "a request was refused" in logs and "secret-token" not in logs
