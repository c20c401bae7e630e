"""How untidily the simulator reports orders, trades and balances, and that the wallet stays exact."""

import random
from decimal import ROUND_FLOOR, ROUND_HALF_EVEN, Decimal

import pytest

from polybus.sim.wallets import OrderRefused
from tests.sim.user import KEY, WEATHER_SEED, User

CENT = Decimal("0.01")


def trade_a_lot(**settings):
    """Purchases that take two levels of the book, and purchases that rest and then fill."""
    user, rng = User(seed=WEATHER_SEED, wallet_cash=Decimal(100_000), **settings), random.Random(1)
    user.pending_rows = []
    for _ in range(150):
        user.use(user.market)
        size = Decimal(rng.randint(1100, 6000)) / 100
        user.buy(6000, size)
        user.buy(4300, size)
        user.venue.set_levels(user.market.id, asks={"0.43": "100"})
        user.pending_rows += user.orders.trade_rows(user.wallet)[-2:]
        user.wait(1)
    return user


@pytest.fixture(scope="module")
def busy():
    return trade_a_lot()


def forms(rows, name):
    return {row.get(name, "absent") for row in rows} & {"", None, "absent"}


def of_type(user, kind):
    return [event for event in user.events if event["event_type"] == kind]


def test_numbers_are_blank_in_every_way(busy):
    every = {"", None, "absent"}
    for rows in busy.pending_rows, of_type(busy, "trade"):
        makers = [maker for row in rows for maker in row["maker_orders"]]
        assert forms(rows, "fee_rate_bps") == forms(rows, "size") == forms(rows, "price") == every
        assert forms(makers, "matched_amount") == forms(makers, "price") == every
        assert any("routing" in row for row in rows)
    assert forms(of_type(busy, "order"), "size_matched") == every


def test_confirmed_rows_add_up_to_the_wallet_though_prices_are_off_the_tick(busy):
    cash, shares, prices = Decimal(100_000), 0, set()
    for row in busy.orders.trade_rows(busy.wallet):
        assert row["status"] in ("CONFIRMED", "TRADE_STATUS_CONFIRMED")
        for maker in row["maker_orders"]:
            size, price = Decimal(maker["matched_amount"]), Decimal(maker["price"])
            price = price if maker["asset_id"] == busy.token else 1 - price
            cash -= (size * price).quantize(Decimal("1e-6"), ROUND_HALF_EVEN)
            if row["trader_side"] == "TAKER":
                cash -= (size * Decimal("0.05") * price * (1 - price)).quantize(Decimal("1e-5"), ROUND_FLOOR)
            shares += size
            prices.add(price)
    assert (cash, shares) == (busy.wallet.cash, busy.wallet.shares[busy.token])
    assert 0 < max(abs(price - round(price, 2)) for price in prices) < Decimal("1e-8")


def test_sizes_are_off_by_at_most_a_hundredth(busy):
    orders = busy.orders.orders
    assert {order.status for order in orders.values()} == {"MATCHED"}
    assert 0 < max(order.size - order.matched for order in orders.values()) <= CENT
    ends = [each for each in of_type(busy, "order") if each["status"] == "MATCHED" and each.get("size_matched")]
    assert 0 < max(abs(Decimal(each["size_matched"]) - orders[each["id"]].matched) for each in ends) <= CENT


def test_events_pass_each_other(busy):
    statuses = {}
    for event in of_type(busy, "order"):
        statuses.setdefault(event["id"], []).append(event["status"])
    assert {("LIVE", "MATCHED"), ("MATCHED", "LIVE")} <= set(map(tuple, statuses.values()))
    delays_ms = sorted(at % 1000 for at in busy.event_times if at % 1000 < 200)
    assert delays_ms[0] == 0 and 0 < delays_ms[len(delays_ms) // 2] < 5 and 10 < delays_ms[-1] <= 60


def test_the_same_seed_gives_the_same_events():
    assert trade_a_lot().events == trade_a_lot().events


def test_without_quirks_all_is_exact_and_at_once():
    user = trade_a_lot(quirks=False)
    assert user.orders.trade_rows(user.wallet) == [trade.json for trade in user.wallet.trades]
    assert all(order.matched == order.size for order in user.orders.orders.values())
    assert {at % 1000 for at in user.event_times} == {0, 200}
    assert not forms(of_type(user, "order"), "size_matched")
    user.venue.transfer("0xwallet", "5")
    assert user.balance() == user.wallet.cash
    assert user.sell(4000, 5).matched == 5


def test_a_cancellation_that_races_fills_may_say_that_nothing_matched():
    sequences, statuses = set(), set()
    for seed in range(1, 160, 4):
        user = User(seed=seed)
        order = user.buy(4500, 20)
        user.wait(1)
        user.events.clear()
        for _ in range(2):
            user.venue.set_levels(user.market.id, asks={"0.45": "3"})
        user.orders.cancel(user.wallet, [order.id])
        user.wait(0.1)
        assert order.matched == 6
        told = [each for each in user.events if each.get("type") != "UPDATE"]
        sequences.add(tuple(each.get("size_matched") if "type" in each else "fill" for each in told))
        statuses.update(each["status"] for each in told if "type" in each)
    assert {("0", "fill", "fill"), ("fill", "fill", "6")} <= sequences
    assert {"CANCELED", "CANCELED_USER_REQUEST"} <= statuses


def test_an_order_is_found_by_its_id_only_while_it_rests():
    user = User()
    order, answers = user.buy(4100, 10), set()
    assert user.orders.order_row(KEY, order.id)["status"] == "LIVE"
    user.orders.cancel(user.wallet, [order.id])
    for _ in range(20):
        try:
            answers.add(user.orders.order_row(KEY, order.id))
        except OrderRefused as refusal:
            answers.add(refusal.status)
    assert answers == {None, 404}


def test_the_cache_follows_a_trade_soon_and_a_transfer_only_when_asked():
    user = User()
    user.venue.transfer("0xwallet", "-300")
    user.buy(5000, 10, kind="FOK", amount=Decimal(5))
    user.wait(0.2)
    assert (user.wallet.cash, user.balance(), user.balance(user.token)) == (695, 1000, 0)
    user.wait(0.5)
    assert (user.balance(), user.balance(user.token)) == (995, 10)
    user.orders.refresh_balance(user.wallet, user.token)
    assert user.balance() == 995
    user.orders.refresh_balance(user.wallet)
    assert user.balance() == 695


def test_a_refresh_does_not_count_a_trade_twice():
    user = User()
    user.buy(5000, 10, kind="FOK", amount=Decimal(5))
    user.wait(0.2)
    user.orders.refresh_balance(user.wallet)
    user.wait(1)
    assert user.balance() == 995


def test_only_a_tokens_first_sale_needs_a_refresh_after_the_shares_arrived():
    user = User()
    user.buy(5000, 10, kind="FOK", amount=Decimal(5))
    user.orders.refresh_balance(user.wallet, user.token)
    user.wait(5)
    user.sell(4000, 10, kind="FOK")
    assert "not enough balance / allowance" in str(user.reply)
    user.orders.refresh_balance(user.wallet, user.token)
    assert user.sell(4000, 10, kind="FOK").matched == 10
    user.buy(6000, 20, kind="FOK", amount=Decimal(12))
    user.wait(1)
    assert user.sell(4000, 20, kind="FOK").matched == 20
