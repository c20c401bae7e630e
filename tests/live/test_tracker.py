"""The tracker's decisions, on a clock of the test's own."""

import itertools
from decimal import Decimal

import pytest

from polybus.exchange.executor import (
    Balances,
    FillReport,
    OutsidePurchase,
    Placement,
    Released,
    Signed,
    StateChanged,
    WatchEnded,
)
from polybus.polymarket.trading.messages import (
    Accepted,
    AccountSnapshot,
    Cancel,
    CheckRegion,
    Failed,
    Heartbeat,
    MakerPart,
    Read,
    Unreadable,
    UserTrade,
    VenueOrder,
)
from polybus.polymarket.trading.refusals import failure
from polybus.polymarket.trading.tracker import OrderTracker
from polybus.runtime.config.live import LiveSettings
from polybus.sim import SimSettings, Venue
from tests.live.orders import new_order, record_of

D = Decimal
MARKET = next(iter(Venue(SimSettings(markets=1, series=()), 0).markets.values()))
TOKEN = MARKET.tokens[0]


def trade(status, order="a", size="10", name="1"):
    part = MakerPart(order, TOKEN, D("0.4"), size and D(size))
    return UserTrade(f"trade-{order}-{name}", "other", status, D("0.4"), size and D(size), [part])


class Rig:
    """It plays a venue that lists `orders` and `trades`, and finds `by_id` when it is asked for one order."""

    def __init__(self):
        self.now, self.reports, self.requests = 1000.0, [], []
        self.orders, self.by_id, self.trades = [], [], []
        self.cancel_fails = self.heartbeat_fails = None
        self.region_is_allowed = True
        self.tracker = OrderTracker(LiveSettings(), self.reports.append, "0xwallet", self.now)
        self.tracker.channel(True, self.now)
        self.wait(1)

    def order(self, name="a", **fields):
        return new_order(MARKET, name, self.now, price="0.4", size="10", **fields)

    def refusal(self, count=1, **fields):
        return self.tracker.refusal([self.order(**fields)] * count, self.now)

    def submit(self, name="a", reply=None, **fields):
        order = self.order(name, **fields)
        self.tracker.submit([Placement(order, record_of(MARKET), Signed(order.id, name, ""))], self.now)
        self.tracker.posted(name, reply or Accepted(name, "live"), self.now)
        return order

    def hear(self, *events):
        for event in events:
            self.tracker.event(event, self.now)

    def wait(self, secs):
        tracker = self.tracker
        for _ in range(int(secs * 4)):
            for request in tracker.due(self.now):
                self.requests.append(request)
                if isinstance(request, Read):
                    orders = [*self.orders, *(each for each in self.by_id if each.id in (request.expected or ()))]
                    tracker.read(request, AccountSnapshot(orders, D(100), {}, self.trades), self.now)
                elif isinstance(request, Cancel):
                    tracker.cancelled(request, self.cancel_fails or dict.fromkeys(request.ids, False), self.now)
                elif isinstance(request, Heartbeat):
                    tracker.availability.heartbeat_sent(request, self.heartbeat_fails, self.now)
                else:
                    tracker.availability.region_checked(self.region_is_allowed, self.now)
            self.now += 0.25

    def of(self, kind):
        return [each for each in self.reports + self.requests if isinstance(each, kind)]

    @property
    def states(self):
        return [each.state for each in self.of(StateChanged)]

    @property
    def last(self):
        change = self.of(StateChanged)[-1]
        return change.state, change.reason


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
    rig.trades = [trade("confirmed")]
    rig.wait(20)
    assert len(rig.of(FillReport)) == 1


def test_an_order_that_the_venue_never_showed_stays_reserved_while_it_could_arrive(rig):
    rig.submit(reply=Failed("timed out"))
    rig.wait(119)
    assert (rig.last, rig.of(StateChanged)[-1].may_fill, rig.of(Released)) == (("rejected", "not_placed"), True, [])
    rig.wait(2)
    assert rig.of(Released) == [Released(["maker/a"])]


def test_an_order_that_appears_after_it_was_settled_is_cancelled_and_reserved_until_it_is_gone(rig):
    rig.tracker.end_unknown(rig.submit(reply=Failed("timed out")), rig.now)
    assert rig.states == ["unknown", "rejected"]
    rig.wait(130)
    rig.requests.clear()
    rig.reports.clear()
    rig.orders = [VenueOrder("a", "live", D(0)), VenueOrder("not ours", "live", D(0))]
    rig.wait(20)
    assert {name for cancel in rig.of(Cancel) for name in cancel.ids} == {"a"}
    assert (rig.of(StateChanged)[-1].may_fill, rig.of(Released)) == (True, [])
    rig.orders = []
    rig.wait(7)
    assert rig.of(Released) == [Released(["maker/a"])]


@pytest.mark.parametrize("statuses", list(itertools.permutations(["matched", "failed", "confirmed"])))
def test_a_confirmed_fill_stays_booked_in_any_order_of_reports(rig, statuses):
    rig.submit()
    rig.hear(*map(trade, statuses * 2))
    assert rig.of(FillReport)[-1].status == "confirmed"
    assert rig.states == ["open", "filled"]


def test_a_fill_that_has_failed_is_given_up_after_an_hour_and_only_then_is_its_order_forgotten(rig):
    rig.submit()
    rig.hear(trade("failed"))
    rig.wait(3590)
    assert ([each.status for each in rig.of(FillReport)], rig.of(WatchEnded)) == (["failed"], [])
    rig.wait(30)
    assert (rig.of(FillReport)[-1].status, rig.of(WatchEnded)) == ("failed_for_good", [WatchEnded(["maker/a"])])


def test_a_cancellation_waits_for_the_fills_that_it_counts(rig):
    rig.submit()
    rig.hear(VenueOrder("a", "cancelled", D(6)))
    rig.wait(30)
    assert rig.last == ("unknown", "fills_missing")
    rig.trades = [trade("matched", size="6")]
    rig.wait(2)
    assert rig.last == ("cancelled", "venue_cancelled")


def test_fills_that_follow_a_cancellation_of_0_matched_are_booked_while_the_order_is_still_reserved(rig):
    rig.tracker.cancel([rig.submit()])
    rig.hear(VenueOrder("a", "cancelled", D(0)), trade("matched", size="2"), trade("matched", size="3", name="2"))
    assert (rig.last, rig.of(StateChanged)[-1].may_fill) == (("cancelled", None), True)
    assert ([fill.size for fill in rig.of(FillReport)], rig.of(Released)) == ([2, 3], [])
    rig.wait(1)
    assert rig.of(Released) == [Released(["maker/a"])]


@pytest.mark.parametrize("fill_first", [True, False])
@pytest.mark.parametrize(
    ("matched", "counted", "ending"),
    [
        ("4", "4", ("cancelled", "self_trade")),
        ("9.995", "10", ("filled", None)),
        ("4", "4.01", ("cancelled", "self_trade")),
    ],
)
def test_a_final_status_ends_an_order_at_once_in_the_right_state(rig, fill_first, matched, counted, ending):
    rig.submit()
    events = [trade("matched", size=matched), VenueOrder("a", "matched", D(counted))]
    rig.hear(*(events if fill_first else reversed(events)))
    assert (rig.states, rig.last) == (["open", ending[0]], ending)


def test_a_trade_with_blank_figures_is_not_guessed_and_is_booked_once_it_can_be_read(rig):
    rig.submit()
    rig.trades = [trade("matched", size=None)]
    rig.hear(VenueOrder("a", "cancelled"), *rig.trades)
    rig.wait(20)
    assert (rig.of(FillReport), rig.of(Released), rig.of(Balances)[-1].in_doubt) == ([], [], ["maker/a"])
    assert rig.refusal() is None
    rig.trades = [trade("confirmed", size="4")]
    rig.wait(2)
    assert ([fill.size for fill in rig.of(FillReport)], len(rig.of(Released))) == ([4], 1)


@pytest.mark.parametrize("row", [Unreadable(["a"]), trade(None)])
def test_an_order_is_not_called_rejected_while_a_row_that_names_it_cannot_be_read(rig, row):
    rig.trades = [row]
    rig.submit(reply=Failed("timed out"))
    rig.wait(60)
    assert ({*rig.states}, rig.of(FillReport)) == ({"unknown"}, [])


@pytest.mark.parametrize(
    ("status", "text", "ending"),
    [
        (400, "context canceled", ("unknown", "no_reply")),
        (404, "record not found", ("unknown", "no_reply")),
        (400, "order match delayed due to market conditions", ("unknown", "no_reply")),
        (400, "something that nobody has seen", ("unknown", "no_reply")),
        (400, "order 0xa is invalid. Duplicated.", ("unknown", "no_reply")),
        (400, "invalid post-only order: order crosses book", ("rejected", "crosses_book")),
        (400, "not enough balance / allowance: the balance is not enough", ("rejected", "not_enough_cash")),
        (400, "no orders found to match with FAK order.", ("cancelled", "no_liquidity")),
        (503, "trading is disabled", ("rejected", "venue_unavailable")),
    ],
)
def test_only_a_known_refusal_is_certain_and_it_keeps_the_venue_s_words(rig, status, text, ending):
    rig.submit(reply=failure(status, text))
    assert (rig.last, rig.of(StateChanged)[-1].detail) == (ending, text)


def test_while_trading_is_disabled_orders_pause_and_cancels_back_off(rig):
    order, rig.orders = rig.submit(), [VenueOrder("a", "live")]
    rig.cancel_fails = failure(503, "trading is disabled")
    rig.tracker.cancel([order])
    rig.wait(60)
    assert 5 < len(rig.of(Cancel)) <= 15 and "trading is disabled" in rig.refusal()
    rig.cancel_fails, rig.orders = None, []
    rig.wait(11)
    assert (rig.last, rig.refusal()) == (("cancelled", None), None)


def test_an_order_that_the_list_leaves_out_is_looked_up_before_it_is_cancelled(rig):
    rig.submit()
    rig.by_id = [VenueOrder("a", "live")]
    rig.wait(60)
    assert (rig.states, rig.of(Cancel)) == (["open"], [])
    rig.by_id = []
    rig.wait(20)
    assert rig.last == ("cancelled", "venue_cancelled")


def test_a_batch_passes_the_rate_limit_whole_or_not_at_all_and_waits_for_cancels(rig):
    orders = [rig.submit(str(number)) for number in range(49)]
    assert (rig.refusal(1), rig.refusal(2)) == (None, "the venue's limit of orders a second is used up")
    rig.cancel_fails = Failed("timed out", retry_after=3)
    rig.tracker.cancel(orders)
    rig.wait(2)
    assert (rig.refusal(), len(rig.of(Cancel))) == ("cancels are waiting, and go first", 1)


def test_orders_that_can_rest_are_refused_while_the_heartbeat_fails(rig):
    rig.wait(29)
    assert len(rig.of(Heartbeat)) == 10
    rig.heartbeat_fails = Failed("timed out")
    rig.wait(8)
    assert "heartbeat" in rig.refusal() and rig.refusal(time_in_force="FAK") is None
    rig.heartbeat_fails = None
    rig.wait(1)
    assert rig.refusal() is None


def test_a_refusal_of_the_region_is_checked_again(rig):
    rig.region_is_allowed = False
    rig.submit(reply=failure(403, "Trading restricted in your region"))
    rig.wait(30)
    assert "restricted in your region" in rig.refusal() and len(rig.of(CheckRegion)) == 5
    rig.region_is_allowed = True
    rig.wait(6)
    assert rig.refusal() is None


def test_no_order_is_sent_between_a_reconnection_and_the_next_read(rig):
    rig.tracker.channel(False, rig.now)
    assert "not connected" in rig.refusal()
    rig.tracker.channel(True, rig.now)
    assert "reconciled" in rig.refusal()
    rig.wait(1)
    assert rig.refusal() is None


def test_someone_else_s_recent_purchase_is_reported_once(rig):
    theirs = UserTrade("recent", "other", "matched", D("0.4"), D(100), side="BUY", is_taker=True, matched_at=rig.now)
    rig.trades = [theirs, theirs._replace(id="old", matched_at=1), theirs._replace(id="sale", side="SELL")]
    rig.wait(60)
    assert rig.of(OutsidePurchase) == [OutsidePurchase(D("42.5"))]
