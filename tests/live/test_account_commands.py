"""Commands and client calls that concern one account among several, paper and live."""

import asyncio
import json

import pytest

from polybus.client import Bid, RequestError, connect
from tests.live.cluster import LiveCluster
from tests.live.trading_rig import STILL_VENUE, holds, open_rig, refusal
from tests.support.cluster import FEED

VALUES = STILL_VENUE | {"live.accounts": ["bot", "other", "small"], "sim.markets": 24, "sim.quirks": False}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, left_loopback):
    with LiveCluster(tmp_path_factory.mktemp("accounts"), VALUES) as cluster:
        cluster.start(*FEED, "trader")
        yield cluster


async def test_halting_one_account_cancels_and_refuses_only_its_orders(rig):
    bot, other, outcome = await rig.account(), await rig.account("other"), await rig.outcome()
    first, second = [await rig.reaches(await each.buy(outcome, size=10, price="0.4"), "open") for each in (bot, other)]

    halted = await rig.succeeds("halt", "misbehaving", "--account", "bot")

    assert "The account bot is halted: misbehaving" in halted
    assert f"{first.id}: cancelled" in halted
    assert second.id not in halted
    assert await rig.venue_statuses(outcome) == ["CANCELED", "LIVE"]
    assert [await refusal(each.buy(outcome, size=10, price="0.4")) for each in (bot, other)] == ["halted", None]
    assert "polybus resume --account bot" in await rig.alert("misbehaving")
    assert "is not halted" in await rig.succeeds("resume", "--account", "other")
    assert await refusal(bot.buy(outcome, size=10, price="0.5")) == "halted"

    assert "The account bot is not halted" in await rig.succeeds("resume", "--account", "bot")
    await rig.ended(await bot.buy(outcome, size=10, price="0.5"))
    assert await rig.shares(outcome) == 10


async def test_the_ledger_of_one_account_has_its_mode_and_only_its_positions(rig):
    outcome, sizes = await rig.outcome(), {"bot": 10, "other": 20, "on-paper": 30}
    for name, size in sizes.items():
        await rig.ended(await (await rig.account(name)).buy(outcome, size=size, price="0.5"))

    live, paper = await asyncio.gather(
        rig.succeeds("ledger", "--account", "other"), rig.succeeds("ledger", "--account", "on-paper", "--json")
    )

    assert "LIVE results of other" in live
    assert [line.split()[0] for line in live.splitlines() if outcome.name in line.split()] == ["other"]
    paper = json.loads(paper)
    assert (paper["mode"], [(each["account"], each["size"]) for each in paper["positions"]]) == (
        "paper",
        [("on-paper", "30")],
    )


async def test_a_command_for_an_unknown_account_fails_and_halts_nothing(rig):
    commands = [[name, "--account", "nobody"] for name in ("halt", "resume", "ledger")] + [["delete-account", "nobody"]]
    for done in await asyncio.gather(*(rig.cluster.command(*each) for each in commands)):
        assert (done.returncode, done.stdout) == (1, ""), done.args
        assert "nobody" in done.stderr
        assert "Traceback" not in done.stderr
    assert await rig.halt_reason() is None


async def test_only_a_paper_account_without_open_orders_can_be_deleted(rig):
    outcome = await rig.outcome()
    await rig.account()
    async with open_rig(rig.cluster) as bot:
        account = await bot.account("trial", cash=100)
        await bot.ended(await account.buy(outcome, size=10, price="0.5"))
        resting = await bot.reaches(await account.buy(outcome, size=10, price="0.4"), "open")

        busy, live = await asyncio.gather(*(rig.cluster.command("delete-account", name) for name in ("trial", "bot")))
        assert (busy.returncode, live.returncode) == (1, 1)
        assert "open orders" in busy.stderr
        assert "live account" in live.stderr
        await account.cancel(resting)
        await bot.ended(resting)

    assert "Deleted the paper account trial" in await rig.succeeds("delete-account", "trial")

    assert await refusal(rig.client.account("trial", read_only=True)) == "unknown_account"
    assert len((await rig.succeeds("fills", "--account", "trial", "--json")).splitlines()) == 1
    again = await rig.account("trial", cash=70)
    assert (again.cash, again.position(outcome)) == (70, 0)


@pytest.mark.parametrize("name", ["small", "small-on-paper"])
async def test_a_batch_is_placed_whole_or_not_at_all(rig, name):
    account, first, second = await rig.account(name, cash=20), await rig.outcome(), await rig.outcome()
    posts = await rig.inject("order_error", variant="slow")  # it delays nothing, and counts every post
    refused = {
        "not_enough_cash": [Bid(first, "0.5", 24), Bid(second, "0.5", 24)],
        "bad_price": [Bid(first, "0.5", 10), Bid(second, "0.40001", 10)],
        "min_size": [Bid(first, "0.5", 10), Bid(second, "0.4", 3)],
    }
    assert [await refusal(account.place(batch)) for batch in refused.values()] == list(refused)
    report = await account.report()
    assert (report.orders, report.fills, report.available, await rig.hits(posts)) == ([], [], 20, 0)

    orders = await account.place([Bid(first, "0.5", 10), Bid(second, "0.5", 12)])

    assert [(await rig.ended(order)).filled for order in orders] == [10, 12]
    at_venue = [await rig.hits(posts), await rig.shares(first), await rig.shares(second)]
    assert at_venue == ([1, 10, 12] if account.mode == "live" else [0, 0, 0])


async def test_a_read_only_account_follows_a_bot_and_changes_nothing(rig):
    bot, outcome = await rig.account(), await rig.outcome()
    order = await rig.reaches(await bot.buy(outcome, size=10, price="0.4"), "open")

    login = {"user": "consumer", "password": rig.cluster.passwords["consumer"]}  # it has no right to trade
    async with connect(rig.cluster.nats.url, **login) as notebook:
        seen = await notebook.account("bot", read_only=True)
        assert [each.id for each in seen.open_orders(outcome)] == [order.id]
        await bot.buy(outcome, size=6, price="0.5")
        await holds(seen, outcome, 6)
        for call in seen.buy(outcome, size=10, price="0.4"), seen.cancel(order), seen.cancel_all():
            assert await refusal(call) == "read_only"
        with pytest.raises(RequestError, match="nobody"):
            await notebook.account("nobody", read_only=True)
        with pytest.raises(ValueError, match="read_only"):
            await notebook.account("bot", cash=5, read_only=True)

    assert not any(each.cancel_requested for each in (await bot.report()).orders)
    assert await rig.venue_statuses(outcome) == ["LIVE", "MATCHED"]
