"""Rebates and liquidity rewards."""

from decimal import Decimal

import pytest

from polybus.book.rewards import RewardTerms
from polybus.exchange.executor import StateChanged
from polybus.wire.market import Fee
from tests.support.arbitrage import View
from tests.support.trading import FakeExecutor, Harness, fill_report, live_settings

D = Decimal
TERMS = {"reward_min_size": "20", "reward_max_spread": "0.04", "reward_daily_rate": "1440", "rebate_rate": "0.2"}


def rewarded(size="100"):
    """Yes is bid at 0.49 and asked at 0.51, so an order at the top scores (3/4)² of its size."""
    return View(1, yes={"0.51": size}, no={"0.51": size}, fee=Fee("0.07", "1"), **TERMS)


@pytest.mark.parametrize(
    ("midpoint", "bids", "asks", "score"),
    [
        ("0.5", [("0.48", 100)], [("0.52", 100)], 25),
        ("0.5", [("0.48", 120)], [], 10),
        ("0.95", [("0.93", 120)], [], 0),
        ("0.5", [("0.46", 100), ("0.49", 19)], [], 0),
    ],
)
def test_the_score_is_the_venue_s(midpoint, bids, asks, score):
    sides = ([(D(price), D(size)) for price, size in side] for side in (bids, asks))
    assert RewardTerms(D(20), D("0.04"), D(1)).score(D(midpoint), *sides) == score


def test_a_paper_maker_gets_its_share_of_each_minute_s_pool_and_no_profit_from_it():
    paper = Harness(view := rewarded()).open()
    for outcome in ("Yes", "No"):
        paper.place(view, "BUY", "100", "0.49", outcome=outcome)
    paper.wait(180_000)
    paper.restart()
    report = paper.account()
    assert (report.estimates.rewards, report.cash, report.realised, report.marked) == (D("1.5"), 10_000, 0, 0)


def test_a_live_maker_s_own_orders_are_not_counted_twice_and_a_failed_fill_earns_no_rebate():
    live = Harness(view := rewarded("200"), live=live_settings(max_daily_loss=500), venue=FakeExecutor())
    live.open().with_wallet(400)
    orders = [live.place(view, "BUY", "100", "0.49", outcome=outcome) for outcome in ("Yes", "No")]
    for order in orders:
        live.venue.report(StateChanged(order, "open"))
    live.wait(60_000)
    assert live.account().estimates.rewards == D("0.5")
    live.venue.report(fill_report(orders[0], "100", price="0.49"))
    assert live.account().estimates.rebates == 100 * D("0.07") * D("0.49") * D("0.51") * D("0.2")
    live.venue.report(fill_report(orders[0], "100", price="0.49", status="failed"))
    assert live.account().estimates.rebates == 0
