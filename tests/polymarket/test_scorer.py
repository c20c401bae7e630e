import pytest
from msgspec.structs import replace

from polybus.exchange.catalogue import Observed
from polybus.polymarket.scorer import PolymarketScorer
from polybus.runtime.config import ConfigError
from polybus.wire.catalogue import Factors
from tests.support.listings import make_listing
from tests.support.settings import make_settings

NONE, ALL = Factors(0, 0, 0, 0, 0), Factors(1, 1, 1, 1, 1)


def scorer(**values):
    dotted = {f"exchange_config.scoring.{key.replace('__', '.')}": value for key, value in values.items()}
    return PolymarketScorer(make_settings(dotted))


def factors(outcomes=2, rate=None, opportunities=0, **fields):
    return scorer().factors(make_listing(**fields), outcomes, Observed(rate, opportunities))


@pytest.mark.parametrize(
    ("factor", "given", "values"),
    [
        ("liquidity", "liquidity", {0: 0, 1000: 0.5, 1e6: 1, 1e9: 1}),
        ("spread", "spread", {0: 1, 0.01: 0.9, 0.05: 0.5, 0.1: 0, 1: 0, None: 0}),
        ("opportunity", "opportunities", {0: 0.5, 1: 0.625, 3: 0.75, 1e6: 1}),
        ("outcome_count", "outcomes", {2: 0.231, 6: 0.598, 20: 1, 128: 1}),
        ("activity", "volume", {0: 0, 1000: 0.5, 1e6: 1, 1e9: 1}),
        ("activity", "rate", {0: 0, 1: 0.642, 10: 1, 900: 1}),
    ],
)
def test_each_factor(factor, given, values):
    found = {value: getattr(factors(**{given: value}), factor) for value in values}
    assert found == pytest.approx(values, abs=0.001)


@pytest.mark.parametrize(
    ("factor", "weight"),
    [("liquidity", 0.30), ("spread", 0.20), ("opportunity", 0.25), ("outcome_count", 0.15), ("activity", 0.10)],
)
def test_each_weight(factor, weight):
    alone = replace(NONE, **{factor: 1})
    assert scorer().score(alone, 2) == pytest.approx(weight)
    assert scorer(**{f"weights__{factor}": weight + 1}).score(alone, 2) == pytest.approx((weight + 1) / 2)


def test_the_outcome_bonus():
    assert [scorer().score(ALL, outcomes) for outcomes in (2, 3, 5, 6, 50)] == pytest.approx([1, 1.5, 1.5, 2, 2])
    custom = scorer(outcome_bonus__binary=7, outcome_bonus__three_to_five=8, outcome_bonus__six_plus=9)
    assert [custom.score(ALL, outcomes) for outcomes in (2, 3, 6)] == pytest.approx([7, 8, 9])


def test_weights_that_are_all_zero_stop_the_start():
    with pytest.raises(ConfigError, match=r"scoring\.weights"):
        scorer(**{f"weights__{name}": 0 for name in Factors.__struct_fields__})
