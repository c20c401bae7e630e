"""The faults and control actions that concern a user's orders."""

import json
from decimal import Decimal

import pytest

from polybus.sim import control
from polybus.sim.balances import NEG_RISK_ADAPTER
from polybus.sim.wallets import OrderRefused
from tests.sim.subscriber import START_MS, Subscriber
from tests.sim.user import KEY, SPORTS_SEED, User


@pytest.fixture
def user():
    return User(quirks=False)


def act(user, action, **arguments):
    return control.act(user.venue, action, json.dumps(arguments).encode())


@pytest.mark.parametrize(
    ("variant", "status", "text", "outcomes"),
    [
        ("context_canceled", 400, "context canceled", {"carried out", "dropped"}),
        ("record_not_found", 404, "record not found", {"carried out", "dropped"}),
        ("match_delayed", 400, "order match delayed due to market conditions", {"carried out", "dropped"}),
        ("timed_out", 500, "order timed out", {"dropped"}),
    ],
)
def test_an_error_may_hide_an_order_that_was_carried_out(user, variant, status, text, outcomes):
    user.venue.inject("order_error", variant=variant, count=20)
    seen = set()
    for _ in range(20):
        order = user.buy(4100, 5)
        assert (user.reply.status, user.reply.body) == (status, {"error": text})
        seen.add("carried out" if order.id in user.orders.open else "dropped")
    assert seen == outcomes
    assert user.buy(4100, 5).status == "LIVE"


@pytest.mark.parametrize(("variant", "status"), [("unmatched", "LIVE"), ("canceled", "CANCELED")])
def test_a_reply_may_have_a_rarer_status(user, variant, status):
    user.venue.inject("order_error", variant=variant, count=1)
    order = user.buy(4100, 5)
    assert (user.reply["status"], order.status, user.events[-1]["status"]) == (variant, status, status)


def test_the_engine_leaves_a_lost_reply_to_the_http_layer(user):
    fault = user.venue.inject("order_error")
    assert (user.buy(4100, 5).status, fault.hits) == ("LIVE", 0)


def test_trading_is_disabled_for_orders_and_cancels(user):
    order = user.buy(4100, 5)
    user.venue.inject("restriction", variant="trading_is_disabled")
    user.buy(4100, 5)
    assert (user.reply.status, str(user.reply)) == (503, "trading is disabled")
    with pytest.raises(OrderRefused, match="trading is disabled"):
        user.orders.cancel(user.wallet, [order.id])


def test_an_order_that_the_list_leaves_out_is_found_by_its_id(user):
    first, second = user.buy(4100, 5), user.buy(4200, 5)
    user.venue.inject("omit_order", count=1)
    assert user.orders.order_rows(KEY) == [second.json()]
    assert user.orders.order_row(KEY, first.id) == first.json()
    assert len(user.orders.order_rows(KEY)) == 2


def test_a_held_trade_stays_matched_until_it_is_healed(user):
    fault = user.venue.inject("hold_settlement", count=1)
    user.buy(5000, 5)
    user.buy(5000, 5)
    user.wait(600)
    assert [row["status"] for row in user.orders.trade_rows(user.wallet)] == ["MATCHED", "CONFIRMED"]
    assert user.wallet.shares[user.token] == 5
    user.venue.heal(fault)
    user.wait(1)
    assert user.wallet.shares[user.token] == 10


@pytest.mark.parametrize("variant", ["unreadable", "unknown_status"])
def test_one_row_or_event_is_spoiled(user, variant):
    user.venue.inject("user_event", variant=variant, count=1)
    first, second = user.buy(4100, 5), user.buy(4200, 5)
    user.venue.inject("user_row", variant=variant, count=1)
    for spoiled, whole in user.orders.order_rows(KEY), user.events:
        assert not first.json().items() <= spoiled.items()
        assert second.json().items() <= whole.items()
        assert (spoiled["status"] == "UNDER_REVIEW") == (variant == "unknown_status")


def test_an_event_of_an_unknown_type_is_added(user):
    user.venue.inject("user_event", variant="unknown_type", count=1)
    user.buy(4100, 5)
    assert [event["event_type"] for event in user.events] == ["account_notice", "order"]


def test_only_neg_risk_orders_need_the_adapters_allowance():
    user = User(markets=10)
    user.venue.inject("no_approval", variant="neg_risk_adapter")
    for token in None, user.token:
        allowances = user.orders.balance(user.wallet, token)["allowances"]
        assert [spender for spender, amount in allowances.items() if amount == "0"] == [NEG_RISK_ADAPTER]
    assert user.buy(4100, 5).status == "LIVE"
    user.use(next(market for market in user.venue.markets.values() if market.neg_risk))
    user.buy(4100, 5)
    assert f"the allowance is not enough -> spender: {NEG_RISK_ADAPTER}" in str(user.reply)


def test_the_owners_trades_by_hand_move_the_wallet_and_are_listed():
    user = User()
    about = {"wallet": "0xwallet", "token": user.token}
    assert act(user, "trade_by_hand", **about, side="BUY", size="15").json()["size_matched"] == "15"
    user.wait(1)
    act(user, "trade_by_hand", **about, side="SELL", size="5")
    assert act(user, "trade_by_hand", **about, side="BUY", size="5", price="0.3").json()["status"] == "LIVE"
    user.wait(1)
    assert (user.wallet.cash, user.wallet.shares[user.token]) == (Decimal(994), 10)
    assert [row["owner"] for row in user.orders.trade_rows(user.wallet)] == ["by-hand"] * 2
    assert user.events == user.orders.order_rows(KEY) == []
    for wrong in {"size": "11"}, {"size": "0"}, {"wallet": "0xother"}, {"token": user.market.slug}, {"price": "2"}:
        assert act(user, "trade_by_hand", **(about | {"side": "SELL", "size": "5"} | wrong)).status == 400


def gamma_row(user):
    return user.venue.gamma.get(f"markets/slug/{user.market.slug}").json()


def test_a_sports_market_is_cleared_two_days_after_it_opens(user):
    assert "gameStartTime" not in gamma_row(user)
    user = User(seed=SPORTS_SEED)
    assert (gamma_row(user)["clearBookOnStart"], gamma_row(user)["gameStartTime"]) == (True, "2027-01-17 08:00:00+00")
    order = user.buy(4100, 5)
    user.wait(2 * 86_400 - 1)
    assert order.status == "LIVE"
    user.wait(1)
    assert order.status == "CANCELED"


def test_a_games_start_empties_and_rebuilds_the_book_at_the_time_last_set():
    user = User(seed=SPORTS_SEED, history=True)
    subscriber, order = Subscriber(user.venue), user.buy(4100, 5)
    act(user, "start_game", market=user.market.slug, secs=5)
    act(user, "start_game", market=user.market.slug, secs=9.5)
    assert gamma_row(user)["gameStartTime"] == "2027-01-15 08:00:10+00"
    subscriber.follow(9999)
    assert order.status == "LIVE"
    subscriber.follow(100)
    depths = [state.books[user.token] for state in user.venue.history.at(user.market.id, START_MS + 10_000)]
    assert ((), ()) in depths and [price for price, _ in depths[-1].asks] == ["0.5", "0.6"]
    assert (order.status, order.matched) == ("CANCELED", 0) and subscriber.is_right(user.market)


def test_a_game_can_start_now_and_only_once(user):
    user.venue.start_game(user.market.id, 1)
    before = user.buy(4100, 5)
    user.venue.start_game(user.market.id)
    after = user.buy(4100, 5)
    user.wait(2)
    assert (before.status, after.status) == ("CANCELED", "LIVE")
    assert act(user, "start_game", market=user.market.id, secs=-1).status == 400
