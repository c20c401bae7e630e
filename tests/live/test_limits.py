"""Limits and budgets of live accounts, through real processes. Money is judged by the simulator's wallet."""

import asyncio
from decimal import Decimal
from itertools import count

import pytest

from polybus.client import RequestError
from polybus.wire.accounts import OPEN_ACCOUNT, AccountReport, OpenAccount
from polybus.wire.errors import OVER_LIMIT
from polybus.wire.live import GET_WALLET, Wallet
from polybus.wire.orders import GET_LEDGER, LedgerReport, LedgerRequest
from tests.live.cluster import LiveCluster
from tests.live.rig import key_file
from tests.live.trading_rig import Rig, holds, refusal, sell_once_confirmed
from tests.support.cluster import FEED
from tests.support.waiting import until

WALLET_CASH = 400
MAX_DAILY_LOSS = 50
VALUES = {
    "live.accounts": ["first", "second", "third"],
    "live.max_trade_cost": 500,
    "live.max_daily_loss": MAX_DAILY_LOSS,
    "strategies.enabled": [],
    "sim.markets": 16,
    "sim.neg_risk_events": 0,
    "sim.rate": 20,
    "sim.quirks": False,
    "sim.series": [],
    "sim.wallet_cash": WALLET_CASH,
    "sim.settlement_ms": 1500,  # long enough to place an order while a trade is unconfirmed
}

_databases = count(1)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, left_loopback):
    with LiveCluster(tmp_path_factory.mktemp("limits"), VALUES) as cluster:
        cluster.start(*FEED)
        yield cluster


@pytest.fixture
async def rig(cluster, tmp_path, request):
    """Limits, halts and the wallet cover all accounts, so each test has a trader with its own journal and key."""
    own = {
        "redis_url": f"{cluster.values['redis_url']}/{next(_databases)}",
        "data_dir": tmp_path / "data",
        "live.key_file": key_file(tmp_path),
    }
    trader = cluster.start("trader", values=own | getattr(request, "param", {}))
    try:
        async with cluster.bot() as client:
            await cluster.ready(client)
            yield Rig(cluster, client, (await client.request(GET_WALLET, None, Wallet)).address)
    finally:
        trader.terminate()
        await asyncio.to_thread(trader.wait, 60)
        await cluster.sim("heal")


def spent(wallet):
    """All of it is lost if the wallet's shares lose."""
    return WALLET_CASH - Decimal(wallet["cash"])


async def test_an_unconfirmed_sale_gives_no_room_under_the_loss_limit(rig):
    account, outcome = await rig.client.account("first"), await rig.outcome()
    await account.buy(outcome, size=80, price="0.5")
    await rig.settled_wallet(trades=1)
    await rig.cluster.sim("inject", kind="fail_settlement", variant="for_good", count=1)
    await sell_once_confirmed(account, outcome, size=80, price="0.49")
    await holds(account, outcome, 0)

    code = await refusal(account.buy(outcome, size=80, price="0.5"))

    wallet = await rig.settled_wallet(trades=2 if code else 3)
    assert wallet["trades"][1]["status"] == "FAILED"
    assert spent(wallet) <= MAX_DAILY_LOSS
    assert code == "daily_loss"


async def test_an_order_that_may_still_arrive_keeps_its_reservation(rig):
    account, outcome, other = await rig.client.account("first"), await rig.outcome(), await rig.outcome()
    await rig.cluster.sim("inject", kind="order_error", variant="late", ms=5000, count=1)
    await account.buy(outcome, size=90, price="0.5")
    await until(lambda: not account.open_orders(), 30)

    code = await refusal(account.buy(other, size=90, price="0.5"))

    assert spent(await rig.settled_wallet(trades=1 if code else 2)) <= MAX_DAILY_LOSS
    assert code == "daily_loss"
    await holds(account, outcome, 90)
    assert not (await rig.client.request(GET_LEDGER, LedgerRequest(mode="live"), LedgerReport)).halted


async def test_a_live_account_cannot_spend_more_than_its_cash(rig):
    account, outcome = await rig.client.account("first", cash=20), await rig.outcome()
    assert await refusal(account.buy(outcome, size=60, price="0.5")) == "not_enough_cash"
    assert (account.mode, account.cash) == ("live", 20)
    await account.buy(outcome, size=30, price="0.5")
    assert 15 <= spent(await rig.settled_wallet(trades=1)) <= 20


@pytest.mark.parametrize("rig", [{"live.max_daily_loss": 2000}], indirect=True, ids=["loose limits"])
async def test_accounts_that_share_a_wallet_have_no_more_available_than_it_has_free(rig):
    first, second, third = accounts = [await rig.client.account(name) for name in VALUES["live.accounts"]]
    outcome = await rig.outcome()
    await first.buy(outcome, size=680, price="0.5")
    await second.buy(outcome, size=50, price="0.4")
    await until(lambda: [order.state for order in second.open_orders()] == ["open"], 30)
    free = Decimal((await rig.settled_wallet(trades=1))["cash"]) - 20

    available = [(await account.report()).available for account in accounts]
    assert max(available) <= free
    # The venue does not list an order that it refuses, but any order that reaches it uses up this fault.
    fault = await rig.cluster.sim("inject", kind="order_error", variant="slow", ms=1, count=1)
    assert await refusal(third.buy(outcome, size=100, price="0.5")) == "not_enough_cash"

    async def health_mentions_the_wallet():
        return any("wallet" in reason for reason in (await rig.client.status()).health.reasons)

    await until(health_mentions_the_wallet, 30)
    assert fault["id"] in [each["id"] for each in (await rig.cluster.sim("stats"))["faults"]]


async def test_paper_accounts_do_not_use_up_the_room_for_live_ones(rig):
    for number in range(100):
        try:
            await rig.client.request(OPEN_ACCOUNT, OpenAccount(account=f"paper-{number}"), AccountReport)
        except RequestError as error:  # a built-in account may count towards the limit
            assert error.code == OVER_LIMIT
    assert (await rig.client.account("first")).mode == "live"


async def test_orders_that_cannot_rest_may_be_smaller_than_the_minimum_size(rig):
    account = await rig.client.account("first")
    held, wanted = await rig.outcome(), await rig.outcome(bid="0.79", ask="0.8")
    await account.buy(held, size=8, price="0.5")
    await rig.settled_wallet(trades=1)
    await sell_once_confirmed(account, held, size=5, price="0.49")
    await holds(account, held, 3)

    purchase = await refusal(account.buy(wanted, amount=2, price="0.8", time_in_force="FAK"))
    sale = await refusal(account.sell(held, size=3, price="0.49", time_in_force="FAK"))

    assert (purchase, sale) == (None, None)
    shares = (await rig.settled_wallet(trades=4))["shares"]
    assert [Decimal(shares.get(each.token, 0)) for each in (wanted, held)] == [Decimal("2.5"), 0]
    await holds(account, wanted, "2.5")
    await holds(account, held, 0)
