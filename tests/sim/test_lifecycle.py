"""Markets open and resolve, and series roll."""

import pytest
from pydantic import ValidationError

from polybus.sim import SimSettings
from tests.sim.subscriber import START_MS, Subscriber, make_venue, run


def row(venue, slug):
    answer = venue.gamma.get(f"/markets/slug/{slug}")
    return answer.json() if answer.status == 200 else None


def test_the_stream_is_ahead_of_gamma_at_both_ends_of_a_market():
    venue = make_venue(rate=0)
    listener = Subscriber(venue, [])
    market = venue.open_market(question="Will it work?")
    (news,) = listener.read(999)
    assert (news["event_type"], news["condition_id"], news["question"]) == ("new_market", market.id, "Will it work?")
    assert row(venue, market.slug) is None
    run(venue, 1)
    venue.resolve(market.id, winner=1)
    run(venue, 59_999)
    assert row(venue, market.slug)["closed"] is False
    run(venue, 1)
    assert (row(venue, market.slug)["closed"], row(venue, market.slug)["outcomePrices"]) == (True, '["0", "1"]')


@pytest.mark.parametrize(("winner", "winners"), [(0, [1, 1, 0, 1]), (1, [0, 1, 1, 1])])
def test_a_neg_risk_event_resolves_whole_with_one_winner(winner, winners):
    venue = make_venue(neg_risk_events=1)
    (event,) = venue.neg_risk_events.values()
    venue.plant()
    venue.resolve(event.markets[2].id, winner)
    run(venue, 60_000)
    assert [market.winner for market in event.markets] == winners
    assert venue.markets == {}


def test_a_window_is_listed_ahead_trades_while_open_and_resolves_after_its_end():
    venue = make_venue(markets=0, rate=20, series=["btc-updown-5m"], series_ahead=1)
    slug = f"btc-updown-5m-{START_MS // 1000 + 300}"
    window = venue.market(slug)
    listed = row(venue, slug)
    assert (listed["events"][0]["seriesSlug"], listed["outcomes"]) == ("btc-up-or-down-5m", '["Up", "Down"]')
    assert "volume24hr" not in listed
    run(venue, 299_999)
    assert len(venue.history.states(window.id)) == 1
    run(venue, 1 + 300_000 + 119_999)
    assert len(venue.history.states(window.id)) > 1000
    assert window.winner is None
    run(venue, 1)
    assert window.winner is not None
    slugs = [market.slug for market in venue.markets.values()]
    assert slugs == [f"btc-updown-5m-{START_MS // 1000 + secs}" for secs in (600, 900)]


def test_a_price_near_certainty_gets_a_finer_tick():
    venue = make_venue(markets=0, rate=500, series=["btc-updown-20s"], history=False, depth=2)
    subscriber = Subscriber(venue, next(iter(venue.markets.values())).tokens[:1], custom=False)
    assert [event["new_tick_size"] for event in subscriber.read(27_000, "tick_size_change")] == ["0.001"]


def test_a_series_can_be_missing_from_the_market_listings():
    venue = make_venue(markets=0, series=["eth-updown-15m"])
    venue.inject("series_only_in_events")
    assert venue.gamma.get("/markets/keyset").json() == {"markets": []}
    assert len(venue.gamma.get("/events/keyset").json()["events"]) == 4


def test_rollovers_and_churn_leave_the_venue_small(monkeypatch):
    monkeypatch.setattr("polybus.sim.catalogue.CLOSED_KEPT", 20)
    venue = make_venue(rate=2, series=["btc-updown-5m"], series_period_secs=1, churn_secs=1, close_delay_secs=0)
    first = list(venue.markets)
    run(venue, 500_500)
    assert len(venue.markets) == len(first) == 8
    assert venue.markets.keys().isdisjoint(first)
    assert len(venue.gamma.get("/markets", "closed=true&limit=100&version=v1&version=v2").json()) == 20


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"markets": 5, "neg_risk_events": 2}, "neg_risk_events"), ({"series": ["bitcoin"]}, "btc-updown-5m")],
)
def test_settings_that_cannot_work_are_refused(settings, named):
    with pytest.raises(ValidationError, match=named):
        SimSettings(**settings)
