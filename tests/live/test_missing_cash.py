"""Cash leaves the wallet while a bot trades without a pause, and while the trader that acts changes."""

import asyncio
import contextlib

import pytest

from tests.live.cluster import LiveCluster
from tests.live.trading_rig import STILL_VENUE, holds, paused, refusal
from tests.support.cluster import FEED
from tests.support.waiting import until

VALUES = STILL_VENUE | {
    "live.accounts": ["bot"],
    "live.max_daily_loss": 2000,
    "live.balance_lag_secs": 30,  # longer than any gap between fills, so the wallet is never known exactly
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, left_loopback):
    with LiveCluster(tmp_path_factory.mktemp("cash"), VALUES) as cluster:
        cluster.start(*FEED, "trader", "trader")
        yield cluster


@contextlib.asynccontextmanager
async def nats_paused(rig):
    leader, _ = await rig.leader_and_standby()

    async def has_lost_the_lead():
        return not await rig.acts(leader)

    with paused(rig.cluster.nats.process):
        yield
        await until(has_lost_the_lead)


@pytest.mark.parametrize("upset", [nats_paused, lambda rig: rig.take_over()], ids=["NATS paused", "take-over"])
async def test_missing_cash_halts_trading_that_never_pauses(rig, upset):
    account, outcome, codes = await rig.account(), await rig.outcome(), []

    async def keep_buying():
        while True:
            codes.append(await refusal(account.buy(outcome, size=5, price="0.5")))
            await asyncio.sleep(0.15)  # under the time to settle, so a purchase is always unconfirmed

    async def buys_more():
        held = account.position(outcome)
        await until(lambda: account.position(outcome) >= held + 15, 30)

    async def halts():
        assert "where our fills should have left" in await until(rig.halt_reason, 30)
        await until(lambda: codes[-1] == "halted", 30)
        await rig.succeeds("reconcile", "--accept")

    bot = asyncio.create_task(keep_buying())
    try:
        await buys_more()
        async with upset(rig):
            await rig.transfer(-1000)
        await halts()
        await buys_more()
    finally:
        bot.cancel()
    await until(lambda: not account.open_orders(), 30)
    await holds(account, outcome, await rig.shares(outcome))
