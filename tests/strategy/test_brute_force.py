"""The strategies against a search of every subset and size, in fractions and with none of their code."""

import random
from fractions import Fraction as F
from itertools import combinations
from math import ceil

import pytest

from polybus.wire.market import Basket, Fee
from tests.support.arbitrage import Bench, View

MICRO = F(1, 10**6)
FEES = [Fee("0", "1"), Fee("0.03", "1"), Fee("0.07", "1"), Fee("0.25", "2")]


def random_event(rng, side, count):
    fair = 1000 * (count - 1 if side == "no" else 1) // count
    views = []
    for number in range(1, count + 1):
        prices = {f"{min(998, fair + rng.randint(-200, 200)) / 1000:g}" for _ in range(rng.randint(1, 4))}
        asks = {price: f"{rng.randint(1, 200) / 1000:g}" for price in sorted(prices)}
        fields = {"fee": rng.choice(FEES), "min_order_size": rng.choice(["0.01", "0.05", "0.155"])}
        views.append(View(number, **{side: asks}, tick_size="0.001", basket=Basket("race", count, True), **fields))
    return views


def outlay(view, token, size):
    """Cost and unrounded fee, or None."""
    fee, left, cost, charge = view.record.fee, size, 0, 0
    for price, shown in sorted((F(price), F(shown)) for price, shown in view.books[token].asks.items()):
        shares = min(left, shown)
        cost += shares * price
        charge += shares * F(fee.rate) * (price * (1 - price)) ** int(fee.exponent)
        left -= shares
    return None if left or size < F(view.record.min_order_size) else (cost, charge)


def search(views, side):
    best = 0
    for size in (F(lots, 100) for lots in range(1, 81)):
        costs = [sum(each) for view in views if (each := outlay(view, view.record.tokens[side == "no"], size))]
        for count in range(1, len(views) + 1) if side == "no" else [len(views)]:
            for subset in combinations(costs, count):
                best = max(best, size * (count - 1 if side == "no" else 1) - sum(subset))
    return best


@pytest.mark.parametrize("side", ["no", "yes"])
def test_baskets_agree_with_brute_force_and_pay_what_they_state(side):
    signals = 0
    for seed in range(100):
        views = random_event(random.Random(seed), side, 2 + seed % 3)
        best, sent = search(views, side), Bench(views, min_profit="0.000001").sent
        if not sent:
            assert best < MICRO * (len(views) + 1), seed
            continue
        signals += 1
        (found,) = sent
        size, by_market = F(found.size), {view.record.market: view for view in views}
        paid = [outlay(by_market[leg.market], leg.token, size) for leg in found.legs]
        assert F(found.payout) - sum(map(sum, paid)) == best, seed
        rounded = [(cost, ceil(fee / MICRO) * MICRO) for cost, fee in paid]
        assert [(F(leg.cost), F(leg.fee)) for leg in found.legs] == rounded, seed
        assert F(found.profit) == F(found.payout) - sum(map(sum, rounded)), seed
        winners = [*by_market, "one that is not listed"] if side == "no" else by_market
        payouts = [size * sum((leg.market == won) == (leg.outcome == "Yes") for leg in found.legs) for won in winners]
        assert min(payouts) == F(found.payout), seed
    assert 30 < signals < 95


@pytest.mark.parametrize("side", ["no", "yes"])
def test_running_sums_agree_with_a_fresh_start(side):
    rng = random.Random(side)
    views = random_event(rng, side, 3)
    bench, agreed = Bench(views, min_profit="0.000001"), 0
    for _ in range(400):
        batch = rng.sample(views, rng.randint(1, len(views)))
        for view in batch:
            other = rng.choice(random_event(rng, side, 3))
            view.quote(**{side: other.books[other.record.tokens[side == "no"]].asks})
            view.status = rng.choices(["live", "stale", "suspect"], [20, 1, 1])[0]
        if rng.random() < 0.1:
            bench.engine.removed(batch[0], bench.now_us)
        bench.change(*batch)
        bench.wait(100)
        fresh = Bench(views, min_profit="0.000001").sent
        assert [each.legs for each in bench.engine.open] == [each.legs for each in fresh]
        agreed += len(fresh)
    assert agreed > 50
