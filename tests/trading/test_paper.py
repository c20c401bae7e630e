"""The paper executor: latency, the queue, and shares that are used once."""

import random
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal

import pytest
from msgspec.structs import replace

from polybus.book import spell
from tests.support.arbitrage import START_US, View
from tests.support.trading import Harness

D = Decimal
ASKS = {"0.45": "100", "0.46": "100"}


@pytest.fixture
def view():
    """Yes is bid 0.43 for 60, and 0.42 for 100."""
    return View(1, yes=ASKS, no={"0.57": "60", "0.58": "100"})


@pytest.fixture
def paper(view):
    return Harness(view).open()


def resting(paper, view, size="50", price="0.43", **fields):
    order = paper.place(view, "BUY", size, price, **fields)
    paper.wait(500)
    return order


def test_an_order_acts_after_the_latency_and_the_taker_delay_and_cannot_be_cancelled_meanwhile(paper, view):
    view.record = replace(view.record, taker_delay_ms=150)
    order = paper.place(view, "BUY", "150", "0.45")
    paper.cancel(order)
    paper.wait(399)
    paper.quote(view, yes={"0.44": "30", "0.45": "10"})
    assert paper.outcome(order) == ("sent", None, 0)
    paper.wait(1)
    assert (paper.outcome(order), paper.order(order).notional) == (("cancelled", "requested", 40), D("17.7"))


@pytest.mark.parametrize(
    ("size", "price", "fields", "outcome"),
    [
        ("100", "0.46", {"time_in_force": "FOK"}, ("filled", None, D("102.1739"))),
        ("101", "0.45", {"time_in_force": "FOK"}, ("cancelled", "no_liquidity", 0)),
        ("101", "0.45", {"time_in_force": "FAK"}, ("cancelled", "no_liquidity", 100)),
        ("101", "0.45", {}, ("partly_filled", None, 100)),
        ("10", "0.45", {"post_only": True}, ("rejected", "crosses_book", 0)),
        ("10", "0.44", {"post_only": True}, ("open", None, 0)),
    ],
)
def test_each_kind_of_order(paper, view, size, price, fields, outcome):
    assert paper.outcome(resting(paper, view, size, price, **fields)) == outcome


def test_a_gtd_order_ends_a_minute_early(paper, view):
    order = paper.place(view, "BUY", "10", "0.4", time_in_force="GTD", expires_ms=START_US // 1000 + 180_000)
    paper.wait(119_999)
    assert paper.order(order).state == "open"
    paper.wait(1)
    assert paper.order(order).state == "expired"


def test_meeting_one_s_own_order_cancels_the_incoming_remainder(paper, view):
    own = resting(paper, view, "10", "0.54", outcome="No")
    order = resting(paper, view, "150", "0.46")
    assert (paper.outcome(order), paper.outcome(own)) == (("cancelled", "self_trade", 100), ("open", None, 0))


@pytest.mark.parametrize(
    ("trade", "filled"),
    [
        (("SELL", "70", "0.43", "Yes"), 10),
        (("BUY", "70", "0.57", "No"), 10),
        (("SELL", "500", "0.42", "Yes"), 50),
        (("SELL", "60", "0.43", "Yes"), 0),
        (("SELL", "500", "0.44", "Yes"), 0),
        (("BUY", "500", "0.43", "Yes"), 0),
        (("SELL", "500", "0.57", "No"), 0),
    ],
)
def test_only_a_taker_on_the_other_side_fills_it_and_only_past_the_queue(paper, view, trade, filled):
    order = resting(paper, view)
    paper.print_trade(view, *trade)
    assert paper.order(order).filled == filled


def test_a_trade_that_may_be_older_than_the_order_does_not_fill_it(paper, view):
    order = paper.place(view, "BUY", "50", "0.44")
    paper.wait(300)
    paper.print_trade(view, "SELL", "500", "0.44")
    assert paper.order(order).filled == 0


def test_what_a_taker_took_at_better_prices_never_reaches_it(paper, view):
    order = resting(paper, view, price="0.42")
    paper.quote(view, yes=ASKS, no={})
    paper.print_trade(view, "SELL", "170", "0.42")
    assert paper.order(order).filled == 10


def test_a_trade_and_the_book_change_that_it_caused_count_once(paper, view):
    order = resting(paper, view)
    paper.quote(view, yes={"0.43": "40"} | ASKS, no={"0.58": "100"})
    paper.wait(30)
    paper.print_trade(view, "SELL", "60", "0.43")
    paper.quote(view, yes={"0.43": "40", "0.45": "1"}, no={"0.58": "100"})
    assert [(fill.size, fill.price, fill.maker) for fill in paper.account().fills] == [(40, D("0.43"), True)]
    paper.restart()
    paper.quote(view, yes={"0.43": "40"})
    assert paper.order(order).filled == 40


def test_cancels_shorten_the_queue_only_as_far_as_they_must(paper, view):
    order = resting(paper, view)
    for size in ("90", "20", "80"):
        paper.quote(view, yes=ASKS, no={"0.57": size})
        paper.wait(1000)
    paper.print_trade(view, "SELL", "25", "0.43")
    assert paper.order(order).filled == 5


def test_shares_are_used_once_across_orders_and_outcomes(paper, view):
    orders = [resting(paper, view, "30", price) for price in ("0.44", "0.44")]
    paper.print_trade(view, "SELL", "40", "0.44")
    assert [paper.order(order).filled for order in orders] == [30, 10]
    paper.cancel(orders[1])
    paper.wait()
    paper.place(view, "SELL", "40", "0.43")
    bought = resting(paper, view, "50", "0.57", outcome="No")
    assert paper.order(bought).filled == 20


def test_nothing_fills_on_a_book_that_is_not_live(paper, view):
    order, late = resting(paper, view), paper.place(view, "BUY", "10", "0.45")
    view.status = "suspect"
    paper.quote(view, yes={"0.4": "500"})
    paper.print_trade(view, "SELL", "500", "0.4")
    paper.wait()
    assert (paper.order(order).filled, paper.outcome(late)) == (0, ("rejected", "not_live", 0))


@dataclass(eq=False)
class Resting:
    name: object
    side: str
    cents: int
    size: int


class MatchingEngine:
    """Price, then time, order by order."""

    def __init__(self):
        self.orders, self.fills = [], []

    def submit(self, name, side, cents, size, *, rests):
        sign = 1 if side == "BUY" else -1
        crossed = [each for each in self.orders if each.side != side and sign * each.cents <= sign * cents]
        trades = []
        for maker in sorted(crossed, key=lambda each: sign * each.cents):
            if shares := min(size, maker.size):
                maker.size, size = maker.size - shares, size - shares
                trades.append((maker.cents, shares))
                self.fills += [(maker.cents, shares)] * ("ours" in (name, maker.name))
        self.orders = [each for each in self.orders if each.size] + [Resting(name, side, cents, size)] * (
            rests and size > 0
        )
        return trades

    def would_cross(self, side, cents):
        return any(o.side != side and (o.cents <= cents if side == "BUY" else o.cents >= cents) for o in self.orders)

    def cancel(self, name):
        self.orders = [each for each in self.orders if each.name != name]

    def asks(self):
        levels = {"SELL": Counter(), "BUY": Counter()}
        for each in self.orders:
            levels[each.side][spell(D(each.cents if each.side == "SELL" else 100 - each.cents) / 100)] += each.size
        yes, no = ({price: str(size) for price, size in levels[side].items()} for side in ("SELL", "BUY"))
        return {"yes": yes, "no": no}


def compare_with_matching_engine(seed):
    """The same flow goes to a venue without our order, which is the feed, and to one with it."""
    rng, feed, truth, view = random.Random(seed), MatchingEngine(), MatchingEngine(), View(1)
    paper, side = Harness(view, fill_delay_ms=0).open(), rng.choice(["BUY", "SELL"])
    cents, size, order, reports = rng.randint(47, 53), rng.randint(5, 120), None, []
    for step in range(150):
        for _ in range(rng.choice([1, 2, 10, 40])):
            paper.wait(10)
            while reports and reports[0][0] <= paper.at_us:
                paper.print_trade(view, *reports.pop(0)[1])
        other, price, shares = rng.choice(["BUY", "SELL"]), rng.randint(46, 54), rng.randint(1, 60)
        if step == 30:
            truth.submit("ours", side, cents, size, rests=True)
            limit = D(cents if side == "BUY" else 100 - cents) / 100
            order = paper.place(view, "BUY", size, limit, outcome="Yes" if side == "BUY" else "No")
        elif rng.random() < 0.25 and feed.orders:
            name = rng.choice(feed.orders).name
            feed.cancel(name), truth.cancel(name)
        else:
            # A competitor that finds its shares gone to us does not stay in the book: the model leaves that out.
            rests = rng.random() < 0.7 and (other != side or not feed.would_cross(other, price))
            truth.submit(step, other, price, shares, rests=rests)
            if trades := feed.submit(step, other, price, shares, rests=rests):
                taken = sum(shares for _, shares in trades)
                average = round(sum(price * shares for price, shares in trades) / taken)
                in_yes = other, str(taken), spell(D(average) / 100), "Yes"
                in_no = "BUY" if other == "SELL" else "SELL", str(taken), spell(1 - D(average) / 100), "No"
                reports.append((paper.at_us + rng.randint(0, 150_000), rng.choice([in_yes, in_no])))
        paper.quote(view, **feed.asks())
        ours = [fill.price for fill in reversed(paper.account().fills) for _ in range(int(fill.size))]
        true = [
            D(price if side == "BUY" else 100 - price) / 100 for price, shares in truth.fills for _ in range(shares)
        ]
        assert len(ours) <= len(true), (seed, step)
        assert all(price >= best for price, best in zip(ours, true, strict=False)), (seed, step)
    return paper.order(order).filled, len(true)


def test_paper_never_fills_earlier_or_better_than_a_matching_engine():
    ours, true = map(sum, zip(*map(compare_with_matching_engine, range(150)), strict=True))
    assert ours > true * 2 // 3
