from decimal import Decimal

import msgspec
import pytest
from msgspec.structs import replace

from polybus.runtime.config.trading import TraderSettings
from polybus.trading import Conditions, Desk, Ledger
from polybus.trading.ledger import DAY_US, MAX_REMEMBERED, State
from polybus.trading.report import report
from polybus.wire.market import Fee
from polybus.wire.orders import Fill, LedgerRequest
from tests.support.arbitrage import START_US, View, event, opportunity

HEALTHY = Conditions(0)


class Floor:
    """A desk, its books and its clock."""

    def __init__(self, executor=None, **settings):
        self.settings = TraderSettings(**settings)
        self.sent, self.views, self.now_us = [], {}, START_US
        self.desk = Desk(self.settings, Ledger(self.settings.history), self.sent.append, executor)

    def offer(self, views, conditions=HEALTHY):
        """An opportunity that opens and vanishes. Returns the decision."""
        self.now_us += 1
        self.views |= {view.record.market: view for view in views}
        found = opportunity(views, self.now_us)
        self.desk.consider(found, conditions, self.now_us)
        self.desk.consider(replace(found, type="closed", reason="gone"), conditions, self.now_us)
        return self.sent[-1]

    def wait(self, ms=250):
        self.now_us += ms * 1000
        self.desk.advance(self.views.get, self.now_us)
        return self.sent[-1]

    def trade(self, views):
        self.offer(views)
        return self.wait()

    def resolve(self, view, outcome):
        self.desk.resolve(replace(view.record, winner=view.record.tokens[outcome == "No"]), self.now_us)

    def restart(self):
        state = msgspec.json.decode(msgspec.json.encode(self.desk.ledger.state), type=State)
        self.desk = Desk(self.settings, Ledger(10, state), self.sent.append)

    def report(self, max_bytes=10**6, **request):
        return report(self.desk.ledger, self.settings, LedgerRequest(**request), self.now_us, max_bytes)


@pytest.fixture
def views():
    return event("no", "0.4", "0.5")


def other_event(number, side="no", asks=("0.4", "0.5")):
    return event(side, *asks, name=f"race-{number}", first=10 * number)


def test_an_order_fills_after_the_delay_against_the_book_as_it_then_stands():
    floor, views = Floor(), event("no", "0.4", "0.5", fee=Fee("0.04", "1"))
    order = floor.offer(views)
    assert (order.reason, order.size, order.profit, order.max_cost) == ("within_limits", "100", "8.04", "91.96")
    views[0].quote(no={"0.3": "50", "0.4": "100"})
    assert floor.wait(249) is order
    done = floor.wait(1)
    assert (done.result, done.cost, done.fees, done.payout, done.profit) == ("filled", "85", "1.9", "100", "13.1")
    assert (done.fills[0].levels, done.fills[0].seq) == ([("0.3", "50"), ("0.4", "50")], 2)
    assert (floor.report().worst_case, floor.report().exposure) == ("13.1", "0")


@pytest.mark.parametrize(
    ("asks", "status", "reason"),
    [
        ({"0.4": "99.99", "0.41": "500"}, "live", "no_liquidity"),
        ({}, "live", "no_liquidity"),
        ({"0.4": "100"}, "suspect", "not_live"),
    ],
)
def test_a_leg_fails_alone_and_leaves_exposure(views, asks, status, reason):
    floor = Floor()
    floor.offer(views)
    views[0].quote(no=asks).status = status
    done = floor.wait()
    assert [(fill.size, fill.reason) for fill in done.fills] == [("0", reason), ("100", None)]
    assert (done.result, done.payout, done.profit) == ("partial", "0", "-50")
    assert (floor.report().exposure, floor.report().daily_loss) == ("50", "50")


def test_an_order_waits_for_its_books_but_not_for_ever(views):
    floor = Floor()
    order = floor.offer(views)
    floor.views.clear()
    assert floor.wait(2250) is order
    done = floor.wait(1)
    assert (done.result, {fill.reason for fill in done.fills}) == ("killed", {"timed_out"})
    assert (floor.desk.ledger.committed(), floor.desk.wanted(floor.now_us)) == (0, set())


def test_displayed_shares_are_filled_once(views):
    floor = Floor()
    floor.offer(views)
    assert floor.offer(views).reason == "liquidity_taken"  # claimed by the order under way
    assert floor.wait().result == "filled"
    floor.restart()
    assert floor.offer(views).reason == "liquidity_taken"
    more = [view.quote(no={price: "130"}) for view, price in zip(views, ["0.4", "0.5"], strict=True)]
    assert floor.offer(more).size == "30"
    views[0].quote(no={"0.4": "120"})
    assert [fill.reason for fill in floor.wait().fills] == ["no_liquidity", None]


def test_shares_that_left_the_book_and_came_back_are_new(views):
    floor = Floor()
    floor.trade(views)
    assert floor.desk.wanted(floor.now_us) == set(floor.views)
    for view, price in zip(views, ["0.4", "0.5"], strict=True):
        floor.desk.observe(view.record.market, view.quote(no={}))
        view.quote(no={price: "100"})
    assert floor.desk.wanted(floor.now_us) == set()
    assert floor.trade(views).result == "filled"


def test_a_stale_book_frees_nothing_and_books_are_not_followed_for_ever(views):
    floor = Floor()
    floor.trade(views)
    views[0].quote().status = "stale"
    floor.desk.observe(views[0].record.market, views[0])
    floor.wait(60_000)
    assert (floor.desk.wanted(floor.now_us), len(floor.desk.ledger.state.taken)) == (set(), 2)


@pytest.mark.parametrize(
    ("conditions", "reason"),
    [
        (Conditions(2), "within_limits"),
        (Conditions(3), "degraded"),
        (Conditions(4), "degraded"),
        (Conditions(None), "health_unknown"),
        (Conditions(0, can_store=False), "ledger_unavailable"),
    ],
)
def test_conditions(views, conditions, reason):
    assert Floor().offer(views, conditions).reason == reason


def test_an_expired_opportunity_is_rejected_and_not_retried(views):
    floor, found = Floor(), opportunity(views)
    floor.desk.consider(found, HEALTHY, found.expires_us)
    floor.restart()
    floor.desk.consider(replace(found, type="changed", expires_us=2 * START_US), HEALTHY, found.expires_us)
    assert [each.reason for each in floor.sent] == ["expired"]


@pytest.mark.parametrize("ending", ["removed", "not_live", None])
def test_the_same_opportunity_from_another_worker_is_not_traded_again(views, ending):
    floor, found = Floor(max_trade_cost=9), opportunity(views)
    floor.desk.consider(found, HEALTHY, START_US)
    if ending:
        floor.desk.consider(replace(found, type="closed", reason=ending), HEALTHY, START_US)
    for later_us in (START_US + 3_000_000, START_US + 63_000_000):
        floor.desk.consider(opportunity(views, later_us), HEALTHY, later_us)
    assert [each.reason for each in floor.sent] == ["trade_limit", "duplicate", "trade_limit"]


def test_the_kill_switch(views):
    floor = Floor()
    floor.desk.halt("lunch")
    floor.restart()
    assert (floor.offer(views).reason, floor.sent[-1].detail) == ("halted", "lunch")
    floor.desk.resume()
    assert floor.offer(views).reason == "within_limits"


def test_limits_cut_orders_down_and_count_those_under_way():
    floor, deep = Floor(max_trade_cost=45, max_event_cost=63, max_total_cost=90), ({"0.4": "999"}, {"0.5": "999"})
    decisions = [floor.offer(other_event(1, asks=deep)) for _ in range(3)]
    floor.wait()
    decisions += [floor.offer(other_event(number)) for number in (2, 3)]
    assert [(each.reason, getattr(each, "size", None)) for each in decisions] == [
        ("trade_limit", "50"),
        ("event_limit", "20"),
        ("event_limit", None),
        ("total_limit", "30"),
        ("total_limit", None),
    ]


def test_a_limit_holds_even_if_every_share_costs_its_limit_price():
    floor, views = Floor(max_trade_cost=54), event("no", {"0.1": "10", "0.4": "90"}, "0.5")
    assert floor.offer(views).cost == "51"
    views[0].quote(no={"0.4": "90"})
    assert floor.wait().cost == "54"


def test_the_minimum_profit_applies_to_the_final_size(views):
    assert Floor(min_profit=10).offer(views).reason == "within_limits"
    assert Floor(min_profit=10, max_trade_cost=89).offer(views).reason == "min_profit"


def test_the_daily_loss_breaker_holds_until_midnight(views):
    floor = Floor(max_daily_loss=50)
    floor.offer(views)
    views[0].quote()
    floor.wait()
    floor.resolve(views[1], "No")
    floor.restart()
    floor.desk.resume()
    assert (floor.report().realised, floor.offer(other_event(1)).reason) == ("50", "daily_loss")
    floor.now_us += DAY_US - floor.now_us % DAY_US
    assert (floor.report().breaker_tripped, floor.trade(other_event(2)).result) == (False, "filled")


@pytest.mark.parametrize(("side", "asks"), [("no", ("0.5", "0.6", "0.8")), ("yes", ("0.5", "0.3", "0.1"))])
@pytest.mark.parametrize("winner", [0, 1, 2])
def test_a_basket_that_settles_leg_by_leg_never_looks_like_a_loss(side, asks, winner):
    floor, views = Floor(max_daily_loss=1), event(side, *asks)
    floor.trade(views)
    for index, view in enumerate(views):
        for _ in range(2):
            floor.resolve(view, "Yes" if index == winner else "No")
        assert (floor.report().worst_case, floor.report().breaker_tripped) == ("10", False)
    final = floor.report()
    assert (final.realised, final.open_cost, final.positions, final.counts["settled"]) == ("10", "0", [], 3)
    assert floor.desk.ledger.state.taken == {}


def test_a_broken_yes_basket_is_all_exposure():
    floor, views = Floor(), event("yes", "0.5", "0.3", "0.1")
    floor.offer(views)
    views[2].quote()
    assert floor.wait().profit == "-80"


def test_a_pair_pays_whichever_wins_and_a_record_without_a_winner_settles_nothing():
    floor, view = Floor(), View(1, {"0.45": "30"}, {"0.5": "100"}, mirror=False)
    assert floor.trade([view]).payout == "30"
    for state, ended, news in ("subscribed", False, 0), ("closed", True, 1), ("resolved", True, 0):
        before = floor.desk.changes
        floor.desk.resolve(replace(view.record, state=state), floor.now_us)
        assert floor.desk.changes == before + news
        floor.restart()
        assert [position.ended for position in floor.report().positions] == [ended, ended]
    floor.resolve(view, "No")
    assert floor.report().realised == "1.5"


def test_a_split_settles_at_its_payouts_once_it_is_final():
    floor, view = Floor(), View(1, {"0.4": "100"}, {"0.5": "100"}, mirror=False)
    assert floor.trade([view]).cost == "90"
    closed = replace(view.record, state="closed")
    floor.desk.resolve(closed.with_result(("1", "0"), final=False), floor.now_us)
    assert (floor.report().realised, floor.report().open_cost) == ("0", "90")
    floor.restart()
    floor.desk.resolve(closed.with_result(("0.5", "0.5"), final=True), floor.now_us)
    assert (floor.report().realised, floor.report().open_cost, floor.report().positions) == ("10", "0", [])


def test_a_corrected_result_enters_the_difference_once(views):
    floor = Floor()
    floor.trade(views)
    floor.resolve(views[0], "No")
    assert floor.report().realised == "60"
    floor.restart()
    for _ in range(2):
        floor.resolve(views[0], "Yes")
    settled = [(each.payout, each.correction) for each in floor.sent[2:]]
    assert (settled, floor.report().realised) == ([("100", False), ("-100", True)], "-40")


def test_after_a_split_no_other_member_is_counted_on_to_win():
    floor, views = Floor(), event("yes", "0.5", "0.4")
    floor.trade(views)
    floor.desk.resolve(views[0].record.with_result(("0.5", "0.5"), final=True), floor.now_us)
    assert floor.report().worst_case == "-40"


def test_another_executor_takes_the_place_of_paper(views):
    class Refusing:
        def due_us(self, order):
            return order.sent_us

        def execute(self, order, books, now_us):
            return [Fill(market=leg.market, slug="", token=leg.token, outcome="", reason="no") for leg in order.legs]

    floor = Floor(Refusing())
    floor.offer(views)
    assert floor.wait(0).result == "killed"


def test_the_report_is_paged_and_the_history_bounded():
    floor = Floor(history=50)
    for number in range(1, 31):
        floor.trade(other_event(number))
    orders, positions, request = [], [], {"orders": 1000}
    while True:
        page = floor.report(12_000, **request)
        assert len(msgspec.json.encode(page)) <= 12_000
        orders += page.orders
        positions += page.positions
        if page.next_before is None and page.next_positions_from is None:
            break
        request |= {"before": page.next_before or 0, "positions_from": len(positions)}
    assert orders == floor.sent[:-51:-1]
    assert (len({each.token for each in positions}), page.counts["filled"]) == (60, 30)
    assert sum(Decimal(each.cost) for each in positions) == Decimal(page.open_cost) == 2700


def test_memory_of_opportunities_is_bounded(views):
    floor, found = Floor(), opportunity(views)
    for number in range(MAX_REMEMBERED + 5):
        floor.desk.consider(replace(found, id=str(number), key=str(number)), Conditions(4), START_US)
    state = floor.desk.ledger.state
    assert len(state.decided) == len(state.unfinished) == MAX_REMEMBERED
