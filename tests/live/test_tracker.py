"""The tracker's decisions, on a clock of the test's own."""

import itertools
from decimal import Decimal

import pytest

from polybus.exchange.executor import Discrepancy, Matched, MatchFailed, StateChanged
from polybus.polymarket.trading.messages import (
    Accepted,
    AccountSnapshot,
    Cancel,
    Failed,
    Heartbeat,
    MakerOrder,
    Read,
    UserTrade,
    VenueOrder,
)
from polybus.polymarket.trading.tracker import OrderTracker
from polybus.runtime.config.live import LiveSettings
from polybus.sim import SimSettings, Venue
from tests.live.orders import new_order, record_of

MARKET = next(iter(Venue(SimSettings(markets=1, series=()), 0).markets.values()))
TOKEN = MARKET.tokens[0]


def trade(status, order="a"):
    price, size = Decimal("0.4"), Decimal(10)
    return UserTrade(f"trade-{order}", "other", status, price, size, [MakerOrder(order, TOKEN, price, size)])


class Rig:
    def __init__(self):
        self.now, self.reports, self.requests, self.held = 1000.0, [], [], {}
        self.orders, self.trades, self.cash, self.shares, self.cancel_fails = [], [], Decimal(100), {}, None
        self.tracker = OrderTracker(LiveSettings(), self.reports.append, lambda: self.held, self.now)
        self.tracker.channel(True, self.now)
        self.wait(1)

    def submit(self, name="a", reply=None):
        order = new_order(MARKET, name, self.now, price="0.4", size="10")
        if self.tracker.submit(order, record_of(MARKET), name, self.now):
            self.tracker.posted(name, reply or Accepted(name, "live", Decimal(0)), self.now)
        return order

    def wait(self, secs):
        for _ in range(int(secs * 4)):
            for request in self.tracker.due(self.now):
                self.requests.append(request)
                if isinstance(request, Read):
                    self.tracker.read(
                        request, AccountSnapshot(self.orders, self.cash, self.shares, self.trades), self.now
                    )
                elif isinstance(request, Cancel):
                    self.tracker.cancelled(request, self.cancel_fails or dict.fromkeys(request.ids, False), self.now)
                else:
                    self.tracker.heartbeat_sent(True, self.now)
            self.now += 0.25

    def of(self, kind):
        return [each for each in self.reports + self.requests if isinstance(each, kind)]

    @property
    def states(self):
        return [each.state for each in self.of(StateChanged)]


@pytest.fixture
def rig():
    return Rig()


def test_an_unknown_order_ends_only_after_a_cancel_the_taker_delay_and_two_reads(rig):
    rig.cancel_fails = Failed("timed out")
    rig.submit(reply=Failed("timed out"))
    rig.wait(60)
    assert rig.states == ["unknown"]
    rig.cancel_fails = None
    rig.wait(5.75)
    assert rig.states == ["unknown"]
    rig.wait(2)
    assert rig.states == ["unknown", "rejected"]
    rig.trades = [trade("CONFIRMED")]
    rig.wait(20)
    assert len(rig.of(Matched)) == 1


def test_an_order_that_appears_after_it_was_settled_is_cancelled_and_halts(rig):
    rig.tracker.settle(rig.submit(reply=Failed("timed out")), rig.now)
    assert rig.states == ["unknown", "rejected"]
    rig.wait(1)
    rig.requests.clear()
    rig.orders = [VenueOrder("a", Decimal(0), "LIVE"), VenueOrder("not ours", Decimal(0), "LIVE")]
    rig.wait(15)
    assert rig.of(Cancel) == [Cancel(["a"])]
    assert "rests at the venue" in rig.of(Discrepancy)[0].detail


@pytest.mark.parametrize("statuses", list(itertools.permutations(["MATCHED", "FAILED", "CONFIRMED"])))
def test_a_confirmed_fill_stays_booked_in_any_order_of_reports(rig, statuses):
    rig.submit()
    for status in statuses * 2:
        rig.tracker.event(trade(status), rig.now)
    assert isinstance(rig.of(Matched | MatchFailed)[-1], Matched)
    assert rig.states == ["open", "filled"]


def test_a_cancellation_waits_for_the_fills_that_it_counts(rig):
    rig.submit()
    rig.tracker.event(VenueOrder("a", Decimal(10), "CANCELED", "CANCELLATION"), rig.now)
    rig.wait(30)
    assert rig.states == ["open", "unknown"]
    assert "lists trades for 0" in rig.of(Discrepancy)[0].detail


def test_orders_keep_under_the_rate_limit_and_wait_for_cancels(rig):
    orders = [rig.submit(str(number)) for number in range(70)]
    assert rig.states.count("open") == 50
    rig.cancel_fails = Failed("too many requests", retry_after=3)
    rig.tracker.cancel(orders)
    rig.wait(2)
    rig.submit("late")
    assert rig.of(StateChanged)[-1].reason == "cancels are waiting, and go first"
    assert len(rig.of(Cancel)) == 1


def test_heartbeats_begin_with_the_first_order(rig):
    rig.wait(30)
    assert not rig.of(Heartbeat)
    rig.submit()
    rig.wait(30)
    assert len(rig.of(Heartbeat)) == 10


def test_no_order_is_sent_between_a_reconnection_and_the_next_read(rig):
    rig.tracker.channel(False, rig.now)
    assert "not connected" in rig.tracker.refusal(rig.now)
    rig.tracker.channel(True, rig.now)
    assert "reconciled" in rig.tracker.refusal(rig.now)
    rig.wait(1)
    assert rig.tracker.refusal(rig.now) is None


@pytest.mark.parametrize(
    ("cash", "shares", "others", "found"),
    [(96, 10, [], 0), (500, 12, [], 0), (95, 10, [], 1), (96, 9, [], 1), (50, 10, [trade("CONFIRMED", "theirs")], 0)],
)
def test_only_an_unexplained_shortfall_is_a_discrepancy(rig, cash, shares, others, found):
    rig.submit()
    rig.trades, rig.held = [trade("CONFIRMED"), *others], {TOKEN: Decimal(10)}
    rig.cash, rig.shares = Decimal(cash), {TOKEN: Decimal(shares)}
    rig.wait(120)
    assert len(rig.of(Discrepancy)) == found
