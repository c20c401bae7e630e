"""The leader is paused at each step of an order's life, and goes on after a take-over and a halt."""

import asyncio
import contextlib
import signal

import psutil
import pytest

from polybus.client import RequestError
from tests.live.cluster import LiveCluster
from tests.live.trading_rig import STILL_VENUE, holds, refusal
from tests.support.cluster import FEED
from tests.support.waiting import until

MAX_DAILY_LOSS = 100
VALUES = STILL_VENUE | {"live.accounts": ["bot"], "live.max_daily_loss": MAX_DAILY_LOSS, "sim.quirks": False}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, left_loopback):
    with LiveCluster(tmp_path_factory.mktemp("paused"), VALUES) as cluster:
        cluster.start(*FEED)
        cluster.start("trader", "trader", module="tests.live.pausing")
        yield cluster


@contextlib.asynccontextmanager
async def leader_paused(rig, step, buying):
    """The body runs once the standby acts. By the end, the first leader has run again and seen that it is not one."""
    leader, standby = await rig.leader_and_standby()

    def times_stood_by():
        return sum(line["message"] == "standing by" for line in rig.cluster.logs(leader))

    before = times_stood_by()
    (rig.cluster.folder / step).touch()
    request = asyncio.create_task(buying)
    try:
        await until(lambda: psutil.Process(leader.pid).status() == psutil.STATUS_STOPPED, 30)
        await until(lambda: rig.acts(standby))
        with contextlib.suppress(RequestError):  # the client has asked the new leader, and that was too late
            await request
        yield
    finally:
        leader.send_signal(signal.SIGCONT)
    await until(lambda: times_stood_by() > before)
    assert not await rig.acts(leader)


async def halt(rig):
    """It fails if the order's fate is still unknown."""
    done = await rig.cluster.command("halt")
    assert "Trading is halted" in done.stdout, done.stderr
    assert done.returncode == ("NOT confirmed" in done.stdout)
    return done.stdout


@pytest.mark.parametrize("step", ["received", "signed", "stored", "posting"])
async def test_an_order_that_has_not_left_is_never_posted(rig, step):
    account, outcome = await rig.account(), await rig.outcome()
    posts = await rig.inject("order_error", variant="slow")  # it delays nothing, and counts every post

    async with leader_paused(rig, step, account.buy(outcome, size=6, price="0.5")):
        await halt(rig)

    await rig.succeeds("resume")
    await until(lambda: not account.open_orders(), 30)
    assert await rig.hits(posts) == 0
    assert (await rig.venue_statuses(outcome), account.position(outcome)) == ([], 0)


async def test_an_order_that_was_posted_is_booked_once_and_not_posted_again(rig):
    account, outcome = await rig.account(), await rig.outcome()
    posts = await rig.inject("order_error", variant="slow")

    async with leader_paused(rig, "posted", account.buy(outcome, size=6, price="0.5")):
        await halt(rig)

    await rig.succeeds("resume")
    await holds(account, outcome, await rig.shares(outcome))
    assert (await rig.hits(posts), await rig.shares(outcome), await rig.halt_reason()) == (1, 6, None)


async def test_an_order_that_leaves_late_after_its_last_check_is_covered_by_its_reservation(rig):
    """Nothing can stop it then. Either purchase is more than half of the limit."""
    account, outcome, other = await rig.account(), await rig.outcome(), await rig.outcome()
    cash = await rig.cash()

    async with leader_paused(rig, "checked", account.buy(outcome, size=120, price="0.5")):
        await until(lambda: not account.open_orders(), 30)
        await rig.cluster.ready(rig.client)
        assert await rig.venue_statuses(outcome) == []
        assert await refusal(account.buy(other, size=120, price="0.5")) == "daily_loss"
        assert "could still get it" in await halt(rig)

    await until(lambda: rig.shares(outcome), 30)
    await holds(account, outcome, await rig.shares(outcome))
    await rig.succeeds("resume")
    assert await refusal(account.buy(other, size=120, price="0.5")) == "daily_loss"
    assert 60 <= cash - await rig.cash() <= MAX_DAILY_LOSS
    assert "agree" in await rig.succeeds("reconcile")
