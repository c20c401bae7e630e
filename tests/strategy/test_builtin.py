from decimal import Decimal, localcontext

import pytest
from msgspec.structs import replace

from polybus.book.money import buy
from polybus.wire.market import Basket, Fee, Outcome
from tests.support.arbitrage import Bench, View, event, opportunity


@pytest.mark.parametrize(
    ("fee", "price", "size", "expected"),
    [
        (Fee("0.05", "1"), "0.13", "25", "0.141375"),
        (Fee("0", "1"), "0.13", "25", "0"),
        (Fee("0.25", "2"), "0.5", "100", "1.5625"),
        (Fee("0.07", "1"), "0.333", "5.01", "0.077895"),  # 0.0778943277, rounded up
        (Fee("0.02", "0.5"), "0.2", "10", "0.08"),
        (Fee("0.02", "0"), "0.2", "10", "0.2"),
    ],
)
def test_fee(fee, price, size, expected):
    assert buy([(Decimal(price), Decimal(1000))], Decimal(size), fee).fee == Decimal(expected)


def test_the_worked_example_of_the_manual():
    asks = {"0.55": "40", "0.57": "60", "0.7": "500"}, {"0.62": "100", "0.66": "500"}, {"0.75": "300"}
    found = opportunity(event("no", *asks, fee=Fee("0.03", "1")))
    assert [(leg.token, leg.limit_price, leg.levels, leg.cost, leg.fee) for leg in found.legs] == [
        ("102", "0.57", [("0.55", "40"), ("0.57", "60")], "56.2", "0.73818"),
        ("202", "0.62", [("0.62", "100")], "62", "0.7068"),
        ("302", "0.75", [("0.75", "100")], "75", "0.5625"),
    ]
    figures = found.size, found.cost, found.fees, found.payout, found.profit, found.edge
    assert figures == ("100", "193.2", "2.00748", "200", "4.79252", "0.02455")
    assert {(leg.epoch, leg.seq) for leg in found.legs} == {(7, 1)}
    assert (found.strategy, found.source, found.group, found.exhaustive) == ("no_basket", "sim", "race", False)


def test_a_thin_member_is_left_out_when_the_rest_make_more():
    found = opportunity(event("no", "0.4", "0.5", {"0.9": "10"}))
    assert ([leg.token for leg in found.legs], found.payout, found.profit) == (["102", "202"], "100", "10")


def test_each_market_pays_its_own_fee():
    views = event("no", "0.4", "0.5")
    views[1].record = replace(views[1].record, fee=Fee("0.04", "1"))
    assert [leg.fee for leg in opportunity(views).legs] == ["0", "1"]


def test_fees_can_take_the_whole_profit():
    assert opportunity(event("no", "0.49", "0.5")).profit == "1"
    assert Bench(event("no", "0.49", "0.5", fee=Fee("0.03", "1"))).sent == []


@pytest.mark.parametrize("side", ["yes", "no"])
def test_an_unknown_fee_is_never_taken_as_zero(side):
    views = event(side, "0.4", "0.4")
    views[0].record = replace(views[0].record, fee=None)
    assert Bench(views).sent == []


def test_yes_asks_of_an_augmented_event_give_no_signal():
    assert Bench(event("yes", "0.4", "0.2", "0.1", complete=False)).sent == []
    found = opportunity(event("yes", "0.4", "0.2", "0.1"))
    assert (found.strategy, found.payout, found.profit, found.exhaustive) == ("yes_basket", "100", "30", True)


@pytest.mark.parametrize(
    "change",
    [
        {"basket": Basket("race", 4, True)},
        {"basket": Basket("race", 0, True)},
        {"basket": Basket("race", 3, False)},
        {"basket": None},
        {"state": "resolved"},
        {"outcomes": (Outcome("Over", "301"), Outcome("Under", "302"))},
    ],
)
def test_one_doubtful_member_rules_out_the_yes_basket(change):
    views = event("yes", "0.4", "0.2", "0.1")
    views[2].record = replace(views[2].record, **change)
    assert Bench(views).sent == []


def test_a_member_without_asks_rules_out_the_yes_basket():
    assert Bench(event("yes", "0.4", "0.2", {})).sent == []


def test_tokens_go_by_their_labels():
    views = event("no", "0.4", "0.5")
    views[0].record = replace(views[0].record, outcomes=(Outcome("No", "101"), Outcome("Yes", "102")))
    views[0].quote(no={"0.4": "100"})
    assert [(leg.token, leg.outcome) for leg in opportunity(views).legs] == [("101", "No"), ("202", "No")]


def test_minimum_order_sizes():
    assert Bench(event("no", {"0.4": "4.99"}, "0.5")).sent == []
    forced = opportunity(event("no", {"0.3": "4", "0.6": "100"}, "0.5"))
    assert (forced.size, forced.legs[0].limit_price, forced.profit) == ("5", "0.6", "0.7")


def test_limit_prices_are_on_the_tick_and_sizes_on_the_lot():
    found = opportunity(event("no", {"0.403": "50.129"}, "0.5"))
    assert (found.size, found.legs[0].limit_price, found.legs[0].cost) == ("50.12", "0.41", "20.19836")
    assert len(opportunity(event("no", "0.4", "0.5", "0.995")).legs) == 2  # no valid limit reaches 0.995


@pytest.mark.parametrize(
    ("settings", "found"),
    [
        ({"min_profit": "10"}, True),
        ({"min_profit": "10.01"}, False),
        ({"min_edge": "0.111111"}, True),
        ({"min_edge": "0.111112"}, False),
        ({"enabled": "yes_basket,pair"}, False),
    ],
)
def test_thresholds(settings, found):
    assert bool(Bench(event("no", "0.4", "0.5"), **settings).sent) == found


def test_figures_are_exact_whatever_the_decimal_context():
    size = "999999999999999999.99"
    with localcontext(prec=3):
        found = opportunity(event("no", {"0.400001": size}, {"0.5": size}))
    assert found.profit == "99998999999999999.99900001"


def test_a_pair_needs_verified_books():
    view = View(1, {"0.45": "30"}, {"0.5": "100"}, mirror=False)
    found = opportunity([view])
    assert (found.strategy, found.size, found.profit, found.basket) == ("pair", "30", "1.5", None)
    view.verified = False
    bench = Bench([view])
    bench.wait(10_000)
    assert (bench.sent, bench.engine.counts.bad_books["pair"]) == ([], 1)


def test_cheap_asks_on_mirrored_books_are_counted_as_bad_data():
    view = View(1, {"0.45": "30"}, {"0.5": "100"})
    bench = Bench([view])
    bench.wait(10_000)
    bench.change(view.quote({"0.51": "30"}, {"0.5": "100"}))
    bench.change(view.quote({"0.45": "30"}, {"0.5": "100"}))
    bench.wait(10_000)
    assert (bench.sent, bench.engine.counts.bad_books["pair"]) == ([], 2)


def test_a_crossed_book_is_no_leg():
    views = event("no", "0.4", "0.5")
    views[0].quote(yes={"0.55": "10"}, no={"0.4": "100"})
    bench = Bench(views)
    bench.wait(5000)
    assert bench.sent == []
