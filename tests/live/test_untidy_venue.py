"""What a bot sees when the venue's replies and events are as untidy as Polymarket's. No case may halt trading."""

import time
from decimal import Decimal

import pytest

from polybus.client import Bid, RequestError
from tests.live.cluster import LiveCluster
from tests.live.trading_rig import STILL_VENUE, about, holds, once_taken, sell_once_confirmed
from tests.support.cluster import FEED
from tests.support.waiting import until

VALUES = STILL_VENUE | {
    "live.accounts": ["bot"],
    "live.reconcile_secs": 0.5,
    "sim.markets": 40,
    "sim.close_delay_secs": 0,
    "trader.settle_check_secs": 0.5,
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, left_loopback):
    with LiveCluster(tmp_path_factory.mktemp("untidy"), VALUES) as cluster:
        cluster.start(*FEED, "trader")
        yield cluster


@pytest.fixture
async def rig(rig):
    yield rig
    assert await rig.halt_reason() is None
    assert (await rig.cluster.samples(rig.traders[0], "trader_discrepancies"))[0].value == 0


async def first_outcome(rig):
    book = await rig.book()
    return book.market, book[book.record.tokens[0]]


async def cancel(rig, account, order):
    await account.cancel(order)
    return await rig.ended(order)


async def test_fills_that_are_heard_of_after_the_cancellation_are_booked(rig):
    """The simulator sends half of such cancellations with nothing matched."""
    account, (market, outcome), orders = await rig.account(), await first_outcome(rig), []
    for _ in range(8):
        orders.append(await rig.reaches(await account.buy(outcome, size=20, price="0.4"), "open"))
        await rig.inject("user_event", variant="delay", ms=1000, count=4)  # a trade and an update for each fill
        for size in "3", "4":
            await rig.cluster.sim("set_levels", market=market, asks={"0.4": size})
        await cancel(rig, account, orders[-1])

    await until(lambda: [rig.latest(order).filled for order in orders] == [7] * 8, 30)
    assert {rig.latest(order).state for order in orders} == {"cancelled"}
    assert account.position(outcome) == await rig.shares(outcome) == 56


async def test_trades_are_booked_from_rows_with_blank_numbers(rig):
    """The simulator leaves three fee rates in ten blank, and the size and price of one pending trade in ten."""
    account, outcome = await rig.account(), await rig.outcome()
    cash, wallet_cash = account.cash, await rig.cash()
    await rig.inject("user_event", variant="lose")
    holding = await rig.inject("hold_settlement")
    orders = [await account.buy(outcome, size=5, price="0.5") for _ in range(25)]
    await until(lambda: account.position(outcome), 30)
    await rig.cluster.sim("heal", fault=holding["id"])

    assert {(await rig.ended(order)).state for order in orders} == {"filled"}
    await holds(account, outcome, await rig.shares(outcome))
    assert abs((cash - account.cash) - (wallet_cash - await rig.cash())) < Decimal("0.01")


async def test_a_row_that_cannot_be_read_refuses_no_order(rig):
    account, (market, outcome), other = await rig.account(), await first_outcome(rig), await rig.outcome()
    await rig.ended(await account.buy(outcome, size=10, price="0.5"))
    fault = await rig.inject("user_row", variant="unreadable", market=market)

    async def read_thrice():
        return await rig.hits(fault) >= 3

    await until(read_thrice, 30)
    assert (await rig.ended(await account.buy(other, size=10, price="0.5"))).state == "filled"
    assert await rig.shares(other) == about(10)
    assert any("unreadable" in each.labels["what"] for each in await oddities(rig))


async def oddities(rig):
    return await rig.cluster.samples(rig.traders[0], "trader_venue_oddities")


async def test_a_trade_that_stays_matched_wins_nothing_until_it_is_confirmed(rig):
    account, (market, outcome) = await rig.account(), await first_outcome(rig)
    realised, wallet_cash = account.realised, await rig.cash()
    await rig.inject("hold_settlement")
    # One matched trade in ten has blank numbers, and cannot be booked until it is confirmed.
    orders = await account.place([Bid(outcome, "0.5", 15) for _ in range(6)])
    await until(lambda: account.position(outcome), 30)

    await rig.cluster.sim("resolve", market=market, winner=0)

    alert = await rig.alert("not confirmed")
    assert any(order.id in alert for order in orders)
    assert (await account.report()).realised == realised
    assert outcome.token not in (await rig.wallet())["shares"]
    await rig.cluster.sim("heal")
    assert {(await rig.ended(order)).state for order in orders} == {"filled"}
    await holds(account, outcome, 0)
    cost = wallet_cash - await rig.cash()
    assert abs(account.realised - realised - (await rig.shares(outcome) - cost)) < Decimal("0.01")


async def test_an_order_that_meets_its_own_account_s_order_ends_without_a_read(rig):
    account, (market, outcome) = await rig.account(), await first_outcome(rig)
    await rig.ended(await account.buy(outcome, size=11, price="0.5"))
    await rig.settled_wallet()
    await rig.cluster.sim("set_levels", market=market, bids={"0.4": "500"}, asks={"0.5": "4"}, replace=True)
    ask = await rig.reaches(await sell_once_confirmed(account, outcome, size=10, price="0.6"), "open")
    await rig.inject("read_error", variant="lose_request")

    order = await rig.ended(await account.buy(outcome, size=10, price="0.6"))

    assert (order.state, order.reason, order.filled) == ("cancelled", "self_trade", 4)
    assert await rig.venue_statuses(outcome) == ["MATCHED", "LIVE", "MATCHED"]
    await cancel(rig, account, ask)


async def test_an_error_that_is_no_known_refusal_leaves_an_order_unknown(rig):
    """The simulator carries out half of these orders."""
    account, placed = await rig.account(), []
    outcomes = {variant: await rig.outcome() for variant in ("context_canceled", "record_not_found", "match_delayed")}
    await rig.inject("user_event", variant="lose")
    for variant, outcome in outcomes.items():
        await rig.inject("order_error", variant=variant, count=1)
        placed.append(await account.buy(outcome, size=10, price="0.5"))
        assert await rig.state_after_sending(placed[-1]) in ("unknown", "filled")

    for order, outcome in zip(placed, outcomes.values(), strict=True):
        order = await rig.ended(order)
        assert (order.state, order.reason, await rig.shares(outcome)) in [
            ("filled", None, about(10)),
            ("rejected", "not_placed", 0),
        ]
        await holds(account, outcome, await rig.shares(outcome))


async def test_a_reply_of_unmatched_is_a_resting_order_and_one_of_canceled_a_cancelled_one(rig):
    account, outcome, orders = await rig.account(), await rig.outcome(), []
    await rig.inject("user_event", variant="lose")
    for variant, state in ("unmatched", "open"), ("canceled", "cancelled"):
        await rig.inject("order_error", variant=variant, count=1)
        orders.append(await account.buy(outcome, size=10, price="0.4"))
        assert await rig.state_after_sending(orders[-1]) == state
    assert await rig.venue_statuses(outcome) == ["LIVE", "CANCELED"]
    await cancel(rig, account, orders[0])


async def test_a_resting_order_that_the_list_leaves_out_is_not_cancelled(rig):
    account, outcome = await rig.account(), await rig.outcome()
    order = await rig.reaches(await account.buy(outcome, size=10, price="0.4"), "open")
    fault = await rig.inject("omit_order", token=outcome.token)

    async def has_been_left_out_often():
        assert await rig.venue_statuses(outcome) == ["LIVE"]
        return await rig.hits(fault) >= 5

    await until(has_been_left_out_often, 30)
    assert rig.latest(order).state == "open"
    await cancel(rig, account, order)


async def test_a_cached_balance_is_refreshed_before_a_first_sale_and_before_it_is_believed(rig):
    """The simulator's cache has no transfer, and no shares to sell, until it is refreshed."""
    account, outcome = await rig.account(), await rig.outcome()
    await rig.ended(await account.buy(outcome, size=20, price="0.5"))
    sale = await rig.ended(await sell_once_confirmed(account, outcome, size=10, price="0.49"))
    assert (sale.state, await rig.shares(outcome)) == ("filled", pytest.approx(10, abs=Decimal("0.02")))

    await rig.transfer(50, outcome.token)
    found = await rig.reconcile()
    assert [Decimal(each["wallet"]) for each in found["differences"]] == [await rig.shares(outcome)]
    assert found["blocks"] == []


async def test_a_post_only_order_that_crosses_has_the_same_reason_on_paper_and_live(rig):
    outcome, accounts = await rig.outcome(), [await rig.account("on-paper"), await rig.account()]
    paper, live = [await rig.ended(await each.buy(outcome, size=10, price="0.5", post_only=True)) for each in accounts]
    assert [(each.mode, each.state, each.reason) for each in (paper, live)] == [
        ("paper", "rejected", "crosses_book"),
        ("live", "rejected", "crosses_book"),
    ]
    assert live.detail == "invalid post-only order: order crosses book"


async def test_orders_and_cancels_pause_while_trading_is_disabled(rig):
    account, outcome = await rig.account(), await rig.outcome()
    resting = await rig.reaches(await account.buy(outcome, size=10, price="0.4"), "open")
    fault = await rig.inject("restriction", variant="trading_is_disabled")

    order = await rig.reaches(await account.buy(outcome, size=10, price="0.5"), "rejected", "unknown")
    assert (order.state, order.reason) == ("rejected", "venue_unavailable")
    with pytest.raises(RequestError, match="trading is disabled"):
        await account.buy(outcome, size=10, price="0.5")

    async def three_cancels_were_sent():
        return await rig.hits(fault) >= 4

    began = time.monotonic()
    await account.cancel(resting)
    await until(three_cancels_were_sent, 30)
    assert time.monotonic() - began >= 1.5
    await rig.cluster.sim("heal")
    assert (await rig.ended(resting)).state == "cancelled"
    await rig.ended(await once_taken(lambda: account.buy(outcome, size=10, price="0.5"), "venue_unavailable"))
    assert await rig.venue_statuses(outcome) == ["CANCELED", "MATCHED"]
