"""Users' orders at the simulator, without signatures or I/O."""

import itertools
from decimal import Decimal

import pytest

from polybus.sim import SimSettings, Venue
from polybus.sim.orders import OrderRefused, UserOrder

START_MS = 1_800_000_000_000


class User:
    def __init__(self):
        self.venue = Venue(SimSettings(markets=1, rate=0, series=(), wallet_cash=Decimal(1000)), START_MS)
        [self.market] = self.venue.markets.values()
        self.wallet, self._names = self.venue.orders.wallet("0xwallet"), itertools.count()
        self.venue.set_levels(self.market.id, {"0.4": "100"}, {"0.5": "10", "0.6": "100"}, replace=True)

    def buy(self, price, size, outcome=0, key="key", **fields):
        about = {"wallet": self.wallet, "market": self.market, "outcome": outcome, "side": "BUY", "key": key}
        order, replies = UserOrder(id=str(next(self._names)), price=price, size=Decimal(size), **about, **fields), []
        self.venue.orders.place(order, replies.append)
        self.reply = replies[0] if replies else None
        return order

    def wait(self, secs):
        self.venue.advance(self.venue.now_ms + secs * 1000)


@pytest.fixture
def user():
    return User()


def test_a_taker_consumes_the_book_of_either_outcome_and_is_paid_on_confirmation(user):
    user.buy(6000, 30, outcome=1)
    assert user.venue.truth(user.market.id).books[user.market.tokens[0]].bids[0] == ("0.4", "70")
    assert user.wallet.cash == 1000
    user.wait(1)
    fee = 30 * Decimal(str(user.market.tag.fee_rate or 0)) * Decimal("0.24")
    assert (user.wallet.cash, dict(user.wallet.shares)) == (1000 - 18 - fee, {user.market.tokens[1]: 30})


def test_an_order_that_meets_its_owners_is_cancelled_from_there_on(user):
    resting, incoming = user.buy(4500, 20, outcome=1), user.buy(6000, 50)
    assert (resting.status, resting.matched, incoming.status, incoming.matched) == ("LIVE", 0, "CANCELED", 10)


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
