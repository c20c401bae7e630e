from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st

from polybus.trading.holding import Holding, Lot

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
    assert Holding(True, lots, markets if complete else None).least_payout == worst
