from decimal import Decimal
from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from polybus.trading.core.daily_loss import EventLoss
from polybus.trading.core.payoff import Commitment
from polybus.trading.core.positions import EventPosition, Lot

shares = st.integers(0, 9)


@given(st.lists(st.tuples(shares, shares), min_size=1, max_size=4), st.booleans())
def test_the_least_payout_is_that_of_the_worst_resolution(held, complete):
    markets = [str(number) for number in range(len(held))]
    lots = {
        f"{market}{outcome}": Lot("race", market, market, outcome, Decimal(size))
        for market, sizes in zip(markets, held, strict=True)
        for outcome, size in zip(("Yes", "No"), sizes, strict=True)
        if size
    }
    winners = range(len(held) + (not complete))
    worst = min(sum(yes if index == won else no for index, (yes, no) in enumerate(held)) for won in winners)
    assert EventPosition(True, lots, markets if complete else None).least_payout() == worst


orders = st.tuples(st.sampled_from("ab"), st.sampled_from(["Yes", "No"]), st.integers(-9, 9), st.integers(1, 9))


@given(st.lists(orders, min_size=1, max_size=5))
def test_open_orders_count_as_the_worst_choice_of_them_that_could_fill(drawn):
    open_orders = [
        Commitment(m, m + outcome, outcome, Decimal(size), Decimal(size * cents) / 10)
        for m, outcome, size, cents in drawn
    ]
    worst = min(
        sum(
            fills * (each.shares * ((each.market == winner) == (each.outcome == "Yes")) - each.cost)
            for each, fills in zip(open_orders, chosen, strict=True)
        )
        for winner in ("a", "b", None)
        for chosen in product((0, 1), repeat=len(drawn))
    )
    assert EventLoss(EventPosition(True)).today(open_orders) == -worst
