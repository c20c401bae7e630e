"""The only arbitrage is what was planted."""

from decimal import Decimal

import pytest

from tests.sim.subscriber import START_MS, make_venue, run


def best(state, market, side):
    levels = getattr(state.books[market.tokens[0]], side)
    return Decimal(levels[0][0]) if levels else Decimal(side == "asks")


def is_free_of_arbitrage(venue, event, from_ms, to_ms):
    """Takes each member at its most tempting moment in the window, with no fees."""
    bids = asks = 0
    for market in event.markets:
        states = venue.history.at(market.id, from_ms)[-1:]
        states += [state for state in venue.history.states(market.id) if from_ms < state.ms <= to_ms]
        bids += max(best(state, market, "bids") for state in states)
        asks += min(best(state, market, "asks") for state in states)
    return bids < 1 < asks


@pytest.mark.parametrize(("seed", "size", "depth"), [(1, 2, 1), (2, 4, 4), (3, 6, 2), (4, 20, 3)])
def test_ordinary_traffic_has_none_even_when_books_are_seen_far_apart(seed, size, depth):
    venue = make_venue(seed=seed, markets=size, neg_risk_events=1, event_size=size, depth=depth, rate=5)
    (event,) = venue.neg_risk_events.values()
    run(venue, 600_000)
    assert all(is_free_of_arbitrage(venue, event, ms, ms + 29_999) for ms in range(START_MS, venue.now_ms, 5000))
    bids = [[best(state, market, "bids") for state in venue.history.states(market.id)] for market in event.markets]
    assert any(max(each) > each[0] for each in bids), "no bid passes its opening price unless the anchors move"


def test_books_that_are_minutes_apart_can_show_one():
    venue = make_venue(seed=2, markets=4, neg_risk_events=1, event_size=4, depth=4, rate=5)
    (event,) = venue.neg_risk_events.values()
    run(venue, 600_000)
    assert not is_free_of_arbitrage(venue, event, START_MS, venue.now_ms)


@pytest.mark.parametrize("size", [2, 4, 6, 20, 60])
@pytest.mark.parametrize("kind", ["no_basket", "yes_basket", "decoy"])
def test_a_plant_pays_after_fees_for_as_long_as_it_was_asked_to(kind, size):
    venue = make_venue(seed=size, markets=2 * size, neg_risk_events=2, event_size=size, rate=300)
    run(venue, 500)
    plant = venue.plant(kind, secs=1, edge=0.04, shares="150")
    event = venue.neg_risk_events[plant.event]
    assert kind == "no_basket" or event.augmented == (kind == "decoy")

    run(venue, 999)
    for token, price in plant.legs.items():
        assert venue.truth(token).books[token].asks[0] == (price, "150")
    assert list(plant.legs) == [market.tokens[kind == "no_basket"] for market in event.markets]
    prices = list(map(Decimal, plant.legs.values()))
    payout = size - 1 if kind == "no_basket" else 1
    assert payout - sum(price + Decimal("0.03") * price * (1 - price) for price in prices) >= Decimal("0.04")

    run(venue, 500)
    assert is_free_of_arbitrage(venue, event, START_MS, plant.start_ms - 1)
    assert is_free_of_arbitrage(venue, event, plant.end_ms, venue.now_ms)


def test_the_demo_gets_both_kinds_in_turn():
    venue = make_venue(markets=40, rate=10, plant_every_secs=10, history=False)
    run(venue, 600_000)
    assert [plant.kind for plant in venue.planted] == ["no_basket", "yes_basket"] * 30
    assert {plant.end_ms - plant.start_ms for plant in venue.planted} == {4000}


def test_a_plant_that_cannot_be_made_is_refused():
    venue = make_venue(neg_risk_events=1)
    with pytest.raises(ValueError, match="suits a decoy"):
        venue.plant("decoy")
    with pytest.raises(ValueError, match="no room"):
        venue.plant(edge=0.9)
    venue.plant()
    with pytest.raises(ValueError, match="suits a no_basket"):
        venue.plant()
    assert len(venue.planted) == 1
