"""Users' orders at the simulator, without signatures or I/O."""

from decimal import Decimal

import pytest

from polybus.sim.wallets import OrderRefused
from tests.sim.subscriber import START_MS
from tests.sim.user import WEATHER_SEED, User


@pytest.fixture
def user():
    return User(quirks=False)


def test_a_taker_consumes_the_book_of_either_outcome_and_is_paid_on_confirmation(user):
    user.buy(6000, 30, outcome=1)
    assert user.venue.truth(user.market.id).books[user.market.tokens[0]].bids[0] == ("0.4", "70")
    assert user.wallet.cash == 1000
    user.wait(1)
    fee = 30 * Decimal(str(user.market.tag.fee_rate or 0)) * Decimal("0.24")
    assert (user.wallet.cash, dict(user.wallet.shares)) == (1000 - 18 - fee, {user.market.tokens[1]: 30})


def test_an_order_that_meets_its_owners_ends_there(user):
    resting, incoming = user.buy(4500, 20, outcome=1), user.buy(6000, 50)
    assert (resting.status, resting.matched, incoming.status, incoming.matched) == ("LIVE", 0, "MATCHED", 10)
    assert user.buy(6000, 50).status == "CANCELED"


@pytest.mark.parametrize("kind", ["FAK", "FOK"])
def test_the_minimum_size_does_not_bind_an_order_that_cannot_rest(user, kind):
    user.wallet.shares[user.market.tokens[0]] = Decimal(3)
    assert user.sell(4000, 3, kind=kind).matched == 3


def test_a_purchase_needs_a_dollar_only_if_it_is_marketable(user):
    assert user.buy(1000, 5).status == "LIVE"
    user.venue.set_levels(user.market.id, {"0.05": "100"}, {"0.15": "100"}, replace=True)
    user.buy(1500, 5)
    assert "min size: $1" in str(user.reply)


@pytest.mark.parametrize("fields", [{}, {"kind": "FOK", "amount": Decimal(5)}])
def test_a_taker_must_be_able_to_pay_its_fee(fields):
    user = User(seed=WEATHER_SEED, quirks=False)
    user.wallet.cash = Decimal("5.124999")
    user.buy(5000, 10, **fields)
    assert "not enough balance" in str(user.reply)
    user.wallet.cash = Decimal("5.125")
    user.buy(5000, 10, **fields)
    user.wait(1)
    assert user.wallet.cash == 0


@pytest.mark.parametrize(("size", "cost"), [("2.000001", "1"), ("2.000003", "1.000002")])
def test_the_money_of_a_match_is_rounded_half_even_to_millionths(user, size, cost):
    user.venue.set_levels(user.market.id, asks={"0.5": size})
    user.buy(5000, 10)
    user.wait(1)
    assert user.wallet.cash == 1000 - Decimal(cost)


def test_a_fill_or_kill_purchase_may_leave_a_millionth_unspent(user):
    user.venue.set_levels(user.market.id, {"0.4": "100"}, {"0.97": "100", "0.98": "100"}, replace=True)
    for cents in range(100, 130):
        user.buy(9800, 1, kind="FOK", amount=Decimal(cents) / 100)
        assert user.reply["status"] == "matched"
    assert {len(trade.json["maker_orders"]) for trade in user.wallet.trades} == {1}


def test_without_heartbeats_only_that_keys_orders_are_cancelled(user):
    ours, other = user.buy(4100, 10), user.buy(4100, 10, key="other")
    first = user.venue.orders.heartbeat("key", "")
    user.wait(9)
    with pytest.raises(OrderRefused, match="Invalid Heartbeat ID"):
        user.venue.orders.heartbeat("key", "stale")
    user.venue.orders.heartbeat("key", first)
    user.wait(9)
    assert ours.status == "LIVE"
    user.wait(2)
    assert (ours.status, other.status) == ("CANCELED", "LIVE")


def test_a_good_till_date_order_ends_a_minute_early(user):
    order = user.buy(4100, 10, kind="GTD", expiration=START_MS // 1000 + 180)
    user.wait(119)
    assert order.status == "LIVE"
    user.wait(2)
    assert order.status == "CANCELED_EXPIRED_ORDER"


@pytest.mark.parametrize(
    ("price", "size", "fields", "cause"),
    [
        (4101, 10, {}, "tick size"),
        (4100, 4, {}, "lower than the minimum"),
        (4100, 3000, {}, "not enough balance"),
        (5000, 10, {"post_only": True}, "crosses book"),
        (4100, 10, {"kind": "GTD", "expiration": START_MS // 1000 + 100}, "invalid expiration"),
        (5000, 20, {"kind": "FOK", "amount": Decimal(10)}, "fully filled"),
    ],
)
def test_a_bad_order_is_refused_in_the_venues_words(user, price, size, fields, cause):
    user.buy(price, size, **fields)
    assert cause in str(user.reply)
    assert not user.venue.orders.open
    assert not user.wallet.trades


def test_orders_past_the_burst_are_refused(user):
    for _ in range(61):
        user.buy(100, 5)
    assert (len(user.venue.orders.open), user.reply.status, user.venue.provocations["order_rate"]) == (60, 429, 1)
