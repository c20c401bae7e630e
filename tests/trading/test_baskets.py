from decimal import Decimal

import msgspec
import pytest
from msgspec.structs import replace

from polybus.trading.baskets.ledger import MAX_DECIDED
from polybus.trading.core.context import Conditions
from polybus.trading.core.engine import DAY_US
from polybus.wire.market import Fee
from tests.support.arbitrage import START_US, View, event, opportunity
from tests.support.trading import Harness


@pytest.fixture
def views():
    return event("no", "0.4", "0.5")


def other_event(number, side="no", asks=("0.4", "0.5")):
    return event(side, *asks, name=f"race-{number}", first=10 * number)


def test_an_order_fills_after_the_delay_against_the_book_as_it_then_stands():
    trader, views = Harness(), event("no", "0.4", "0.5", fee=Fee("0.04", "1"))
    order = trader.offer(views)
    assert (order.reason, order.size, order.profit, order.max_cost) == ("within_limits", "100", "8.04", "91.96")
    views[0].quote(no={"0.3": "50", "0.4": "100"})
    assert trader.wait(249) is order
    done = trader.wait(1)
    assert (done.result, done.cost, done.fees, done.payout, done.profit) == ("filled", "85", "1.9", "100", "13.1")
    assert (done.fills[0].levels, done.fills[0].seq) == ([("0.3", "50"), ("0.4", "50")], 2)
    assert (trader.report().worst_case, trader.report().exposure) == ("13.1", "0")


@pytest.mark.parametrize(
    ("asks", "status", "first"),
    [
        ({"0.4": "40", "0.99": "500"}, "live", ("40", "no_liquidity")),
        ({}, "live", ("0", "no_liquidity")),
        ({"0.4": "100"}, "suspect", ("0", "not_live")),
    ],
)
def test_a_missed_leg_that_cannot_be_repaired_within_the_limit_is_reported_as_exposure(views, asks, status, first):
    trader = Harness(max_repair_loss=5)
    trader.offer(views)
    views[0].quote(no=asks).status = status
    done = trader.wait(11_000)
    assert [(fill.size, fill.reason) for fill in done.fills] == [first, ("100", None)]
    assert (done.result, done.repair, done.payout) == ("partial", "failed", first[0])
    assert trader.report().exposure == trader.report().daily_loss == done.profit.removeprefix("-")


@pytest.mark.parametrize(
    ("ask", "repair", "order", "profit"),
    [("0.52", "completed", ("BUY", "60", "31.2"), "2.8"), ("0.6", "unwound", ("SELL", "60", "28.2"), "2.2")],
)
def test_a_missed_leg_is_completed_or_unwound_whichever_is_better(views, ask, repair, order, profit):
    trader = Harness()
    trader.offer(views)
    views[0].quote(no={"0.4": "40", ask: "500"})
    views[1].quote(no={"0.5": "100"}, yes={"0.53": "500"})
    trader.wait(400)
    trader.restart()
    done = trader.wait(1000)
    assert (done.result, done.repair, done.profit, trader.report().worst_case) == ("partial", repair, profit, profit)
    assert [(each.side, each.size, each.cost) for each in done.repairs] == [order]


def test_no_leg_is_sent_unless_all_can_be(views):
    trader, found = Harness(views[0]), opportunity(views)
    trader.consider(found)
    assert trader.wait(2000) is trader.sent[0]
    done = trader.wait(1)
    assert (done.result, {fill.reason for fill in done.fills}) == ("killed", {"timed_out"})
    assert trader.report().at_risk == "0"


def test_baskets_under_way_reserve_their_worst_case_so_the_daily_limit_cannot_be_passed():
    trader, baskets = Harness(), [other_event(n, "yes", ({"0.56": "999"}, {"0.4": "999"})) for n in range(1, 25)]
    decisions = [trader.offer(views) for views in baskets]
    for views in baskets:
        views[1].quote()
    trader.wait(11_000)
    assert {each.reason for each in decisions} == {"daily_loss"} and decisions[0].size == "260.41"
    assert 240 < Decimal(trader.report().daily_loss) <= 250


def test_displayed_shares_are_filled_once(views):
    trader = Harness()
    trader.offer(views)
    assert trader.offer(views).reason == "liquidity_taken"  # claimed by the order under way
    assert trader.wait().result == "filled"
    trader.restart()
    assert trader.offer(views).reason == "liquidity_taken"
    more = [view.quote(no={price: "130"}) for view, price in zip(views, ["0.4", "0.5"], strict=True)]
    assert trader.offer(more).size == "30"
    views[0].quote(no={"0.4": "120"})
    assert [fill.size for fill in trader.wait(11_000).fills] == ["20", "30"]


def test_shares_that_left_a_live_book_and_came_back_are_new(views):
    trader = Harness()
    trader.trade(views)
    for status, reason in ("stale", "liquidity_taken"), ("live", "within_limits"):
        for view, price in zip(views, ["0.4", "0.5"], strict=True):
            view.status = status
            trader.quote(view)
            view.quote(no={price: "100"}).status = "live"
        assert trader.offer(views).reason == reason


def test_a_leg_under_the_venue_s_least_amount_is_not_tried():
    assert Harness().offer(event("yes", {"0.01": "99"}, "0.9")).reason == "min_size"


def test_an_expired_opportunity_is_rejected_and_not_retried(views):
    trader, found = Harness(), opportunity(views)
    trader.at_us = found.expires_us
    trader.consider(found)
    trader.restart()
    trader.consider(replace(found, type="changed", expires_us=2 * START_US))
    assert [each.reason for each in trader.sent] == ["expired"]


@pytest.mark.parametrize("ending", ["removed", "not_live", None])
def test_the_same_opportunity_from_another_worker_is_not_traded_again(views, ending):
    trader, found = Harness(max_trade_cost=4), opportunity(views)
    trader.consider(found)
    if ending:
        trader.consider(replace(found, type="closed", reason=ending))
    for trader.at_us in (START_US + 3_000_000, START_US + 63_000_000):
        trader.consider(opportunity(views, trader.at_us))
    assert [each.reason for each in trader.sent] == ["trade_limit", "duplicate", "trade_limit"]


def test_the_kill_switch(views):
    trader = Harness()
    trader.system.halt("lunch")
    trader.commit()
    trader.restart()
    assert (trader.offer(views).reason, trader.sent[-1].detail) == ("halted", "lunch (`polybus resume` ends it)")
    trader.system.resume()
    assert trader.offer(views).reason == "within_limits"


def test_limits_cut_orders_down_and_count_those_under_way():
    trader, deep = Harness(max_trade_cost=45, max_event_cost=63, max_total_cost=90), ({"0.4": "999"}, {"0.5": "999"})
    decisions = [trader.offer(other_event(1, asks=deep)) for _ in range(3)]
    trader.wait()
    decisions += [trader.offer(other_event(number)) for number in (2, 3)]
    assert [(each.reason, getattr(each, "size", None)) for each in decisions] == [
        ("trade_limit", "50"),
        ("event_limit", "20"),
        ("event_limit", None),
        ("total_limit", "30"),
        ("total_limit", None),
    ]


def test_a_limit_holds_even_if_every_share_costs_its_limit_price():
    trader, views = Harness(max_trade_cost=54), event("no", {"0.1": "10", "0.4": "90"}, "0.5")
    assert trader.offer(views).cost == "51"
    views[0].quote(no={"0.4": "90"})
    assert trader.wait().cost == "54"


def test_the_minimum_profit_applies_to_the_final_size(views):
    assert Harness(min_profit=10).offer(views).reason == "within_limits"
    assert Harness(min_profit=10, max_trade_cost=89).offer(views).reason == "min_profit"


def test_the_daily_loss_breaker_holds_until_midnight(views):
    trader = Harness(max_daily_loss=50)
    trader.offer(views)
    views[0].quote()
    trader.wait(11_000)
    trader.resolve(views[1], "No")
    trader.restart()
    trader.system.resume()
    assert (trader.report().realised, trader.offer(other_event(1)).reason) == ("50", "daily_loss")
    trader.wait((DAY_US - trader.at_us % DAY_US) // 1000 + 1)
    assert (trader.report().breaker_tripped, trader.trade(other_event(2)).result) == (False, "filled")


@pytest.mark.parametrize(("side", "asks"), [("no", ("0.5", "0.6", "0.8")), ("yes", ("0.5", "0.3", "0.1"))])
@pytest.mark.parametrize("winner", [0, 1, 2])
def test_a_basket_that_settles_leg_by_leg_never_looks_like_a_loss(side, asks, winner):
    trader, views = Harness(max_daily_loss=95), event(side, *asks)
    trader.trade(views)
    for index, view in enumerate(views):
        for _ in range(2):
            trader.resolve(view, "Yes" if index == winner else "No")
        assert (trader.report().worst_case, trader.report().daily_loss) == ("10", "0")
    final = trader.report()
    assert (final.realised, final.open_cost, final.positions, final.counts["settled"]) == ("10", "0", [], 3)
    assert trader.ledgers.liquidity.used == {}


def test_a_broken_yes_basket_is_all_exposure():
    trader, views = Harness(), event("yes", "0.5", "0.3", "0.1")
    trader.offer(views)
    views[2].quote()
    assert trader.wait(11_000).profit == "-80"


def test_a_pair_pays_whichever_wins_and_a_record_without_a_winner_settles_nothing():
    trader, view = Harness(), View(1, {"0.45": "30"}, {"0.5": "100"}, mirror=False)
    assert trader.trade([view]).payout == "30"
    for state, ended, news in ("subscribed", False, 0), ("closed", True, 1), ("resolved", True, 0):
        before = trader.queue.length
        trader.settle(replace(view.record, state=state))
        assert trader.queue.length == before + news
        trader.restart()
        assert [position.ended for position in trader.report().positions] == [ended, ended]
    trader.resolve(view, "No")
    assert trader.report().realised == "1.5"


def test_a_split_settles_at_its_payouts_once_it_is_final():
    trader, view = Harness(), View(1, {"0.4": "100"}, {"0.5": "100"}, mirror=False)
    assert trader.trade([view]).cost == "90"
    closed = replace(view.record, state="closed")
    trader.settle(closed.with_result(("1", "0"), final=False))
    assert (trader.report().realised, trader.report().open_cost) == ("0", "90")
    trader.restart()
    trader.settle(closed.with_result(("0.5", "0.5"), final=True))
    assert (trader.report().realised, trader.report().open_cost, trader.report().positions) == ("10", "0", [])


def test_a_corrected_result_enters_the_difference_once(views):
    trader = Harness()
    trader.trade(views)
    trader.resolve(views[0], "No")
    assert trader.report().realised == "60"
    trader.restart()
    for _ in range(2):
        trader.resolve(views[0], "Yes")
    settled = [(each.payout, each.correction) for each in trader.sent[2:]]
    assert (settled, trader.report().realised) == ([("100", False), ("-100", True)], "-40")


def test_after_a_split_no_other_member_is_counted_on_to_win():
    trader, views = Harness(), event("yes", "0.5", "0.4")
    trader.trade(views)
    trader.settle(views[0].record.with_result(("0.5", "0.5"), final=True))
    assert trader.report().worst_case == "-40"


def test_the_report_is_paged_and_the_history_bounded():
    trader = Harness(history=50)
    for number in range(1, 31):
        trader.trade(other_event(number))
    orders, positions, request = [], [], {"orders": 1000}
    while True:
        page = trader.report(12_000, **request)
        assert len(msgspec.json.encode(page)) <= 12_000
        orders += page.orders
        positions += page.positions
        if page.next_before is None and page.next_positions_from is None:
            break
        request |= {"before": page.next_before or 0, "positions_from": len(positions)}
    assert orders == trader.sent[:-51:-1]
    assert (len({each.token for each in positions}), page.counts["filled"]) == (60, 30)
    assert sum(Decimal(each.cost) for each in positions) == Decimal(page.open_cost) == 2700


def test_memory_of_opportunities_is_bounded(views):
    trader, found = Harness(), opportunity(views)
    trader.health = Conditions(4)
    for number in range(MAX_DECIDED + 5):
        trader.consider(replace(found, id=str(number), key=str(number)))
    state = trader.ledgers.baskets.state
    assert len(state.decided) == len(state.unfinished) == MAX_DECIDED
