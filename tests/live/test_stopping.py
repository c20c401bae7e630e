"""What stops live trading, what the operator is told, and how trading begins again. Two traders run."""

import contextlib
import json
from decimal import Decimal

import pytest

from polybus.client import RequestError
from polybus.wire.live import GET_WALLET, Wallet
from tests.live.cluster import LiveCluster
from tests.live.trading_rig import STILL_VENUE, about, holds, once_taken, refusal, sell_once_confirmed
from tests.support.cluster import FEED
from tests.support.waiting import until

VALUES = STILL_VENUE | {"live.accounts": ["bot"], "sim.markets": 24}
STARTING = "venue_unavailable", "health_unknown", "not_live", "venue_silent", "degraded"
"""Refusals while the cluster recovers."""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, left_loopback):
    with LiveCluster(tmp_path_factory.mktemp("stopping"), VALUES) as cluster:
        cluster.start(*FEED, "trader", "trader")
        yield cluster


async def adjustments(rig):
    return [json.loads(line) for line in (await rig.succeeds("fills", "--adjustments", "--json")).splitlines()]


async def test_resting_orders_are_refused_while_the_venue_takes_no_heartbeat(rig):
    account, outcome = await rig.account(), await rig.outcome()
    await rig.inject("heartbeat_error", variant="lose_request")
    assert "ends with the next heartbeat" in await rig.alert("has stopped taking our heartbeat")

    with pytest.raises(RequestError, match="heartbeat") as refused:
        await account.buy(outcome, size=10, price="0.4")
    assert (refused.value.code, await rig.venue_statuses(outcome)) == ("venue_unavailable", [])
    await account.buy(outcome, amount=5, price="0.5", time_in_force="FAK")
    await until(lambda: rig.shares(outcome), 30)

    await rig.cluster.sim("heal")
    order = await once_taken(lambda: account.buy(outcome, size=10, price="0.4"), "venue_unavailable")
    await rig.reaches(order, "open")
    assert (await rig.venue_statuses(outcome))[1:] == ["LIVE"]
    await account.cancel(order)
    await rig.ended(order)


async def test_a_refusal_for_the_region_blocks_orders_until_the_venue_allows_it_again(rig):
    account, outcome = await rig.account(), await rig.outcome()
    await rig.inject("geoblock")
    assert (await rig.ended(await account.buy(outcome, size=10, price="0.5"))).state == "rejected"
    with pytest.raises(RequestError, match="region"):
        await account.buy(outcome, size=10, price="0.5")

    assert "are refused: the venue said: Trading restricted in your region" in await rig.succeeds("resume")

    await rig.cluster.sim("heal")
    await rig.ended(await once_taken(lambda: account.buy(outcome, size=10, price="0.5"), "venue_unavailable"))
    assert await rig.shares(outcome) == about(10)


async def test_missing_shares_halt_trading_until_the_wallet_s_figures_are_accepted(rig):
    account, outcomes = await rig.account(), [await rig.outcome(), await rig.outcome()]
    for outcome in outcomes:
        await rig.ended(await account.buy(outcome, size=20, price="0.5"))
    first, second = [await rig.shares(outcome) for outcome in outcomes]
    for outcome, size in zip(outcomes, (first, 7), strict=True):
        await rig.transfer(-size, outcome.token)

    assert "shares of token" in await until(rig.halt_reason, 30)
    resumed = await rig.succeeds("resume")
    assert "Live trading is halted" in resumed
    assert "polybus reconcile --accept" in resumed
    assert await refusal(account.buy(outcomes[0], size=10, price="0.5")) == "halted"
    shown = (await rig.reconcile())["differences"]
    assert {each["token"]: (Decimal(each["ledger"]), Decimal(each["wallet"])) for each in shown} == {
        outcomes[0].token: (first, 0),
        outcomes[1].token: (second, second - 7),
    }
    assert await rig.halt_reason()

    assert "are booked" in await rig.succeeds("reconcile", "--accept")

    booked = {row["token"]: Decimal(row["size"]) for row in await adjustments(rig) if row["account"] == "bot"}
    assert [booked[each.token] for each in outcomes] == [-first, -7]
    for outcome in outcomes:
        await holds(account, outcome, await rig.shares(outcome))
    async with rig.take_over():
        pass
    assert (await rig.reconcile())["differences"] == []
    await rig.ended(await once_taken(lambda: account.sell(outcomes[1], size=12, price="0.49"), *STARTING))
    assert (await rig.shares(outcomes[1]), await rig.halt_reason()) == (about(second - 19), None)


async def test_one_command_restores_trading_after_the_owner_has_used_the_wallet(rig):
    account, held, other = await rig.account(), await rig.outcome(), await rig.outcome()
    await rig.ended(await account.buy(held, size=30, price="0.5"))
    await rig.settled_wallet()

    async def by_hand(outcome, side, size):
        await rig.cluster.sim("trade_by_hand", wallet=rig.address, token=outcome.token, side=side, size=size)

    async def free_cash_is_the_wallet_s():
        free = (await rig.client.request(GET_WALLET, None, Wallet)).free
        return abs(free - await rig.cash()) <= Decimal("0.01")

    await rig.transfer(700)
    await by_hand(other, "BUY", "40")
    await until(free_cash_is_the_wallet_s, 30)
    assert await rig.halt_reason() is None

    await by_hand(held, "SELL", "10")
    await rig.transfer(-300)
    await rig.settled_wallet()
    await until(rig.halt_reason, 30)
    await rig.succeeds("reconcile", "--accept")

    assert ((await rig.reconcile())["differences"], await rig.halt_reason()) == ([], None)
    await holds(account, held, left := await rig.shares(held))
    await rig.ended(await sell_once_confirmed(account, held, size=19, price="0.49"))
    assert (await rig.shares(held), await rig.shares(other), account.position(other)) == (about(left - 19), 40, 0)
    await until(free_cash_is_the_wallet_s, 30)
    assert {"deposit", "withdrawal"} <= {row["kind"] for row in await adjustments(rig)}


@contextlib.contextmanager
def nats_down(rig):
    rig.cluster.nats.kill()
    try:
        yield
    finally:
        rig.cluster.nats.start()


@contextlib.contextmanager
def traders_down(rig):
    for trader in rig.traders:
        trader.kill()
    try:
        yield
    finally:
        rig.cluster.start("trader", "trader")


@pytest.mark.parametrize("outage", [nats_down, traders_down])
async def test_halt_fails_and_lists_the_orders_that_it_cannot_cancel(rig, outage):
    account, outcome = await rig.account(), await rig.outcome()
    order = await once_taken(lambda: account.buy(outcome, size=10, price="0.4"), *STARTING)
    order = await rig.reaches(order, "open")

    with outage(rig):
        done = await rig.cluster.command("halt", "an outage")

    assert done.returncode == 1
    [line] = [line for line in done.stdout.splitlines() if "LIVE" in line]
    assert all(part in line for part in (order.id, "NOT confirmed", order.slug, order.venue_id))
    assert "cancel them under Portfolio at polymarket.com" in done.stdout
    await rig.cluster.ready(rig.client)
    await until(lambda: not account.open_orders(), 30)
    assert (await rig.halt_reason(), await rig.venue_statuses(outcome)) == ("an outage", ["CANCELED"])
    await rig.succeeds("resume")
