import pytest

from polybus.discovery.candidates import RESERVE
from polybus.exchange.stream import Notice
from polybus.wire.market import Basket
from tests.discovery.rig import FILTER, Rig
from tests.support.listings import make_listing, market_id


def members(*numbers, **fields):
    return [make_listing(number, basket="race", **fields) for number in numbers]


@pytest.mark.parametrize(
    ("values", "fields", "reason"),
    [
        ({"min_volume_24h": 60_000}, {}, "its 24 h volume of 50,000 is under min_volume_24h (60,000)"),
        ({"min_liquidity": 2_000_000}, {}, "its liquidity of 20,000 is under min_liquidity (2,000,000)"),
        ({"max_spread_pct": 0.005}, {}, "its spread of 0.01 is over max_spread_pct (0.005)"),
        ({"include_binary": False}, {}, "include_binary is off"),
        ({}, {"obstacle": "it is archived"}, "it is archived"),
    ],
)
def test_each_filter_keeps_a_market_out_and_says_so(values, fields, reason):
    rig = Rig({FILTER + key: value for key, value in values.items()})
    rig.learn(make_listing(1, **fields))
    assert (rig.subscribed, rig.record(1).state, rig.record(1).reason) == (set(), "listed", reason)


@pytest.mark.parametrize(
    ("values", "subscribed", "reason"),
    [
        ({"include_binary": False}, {1, 2, 3}, "it ranks within the limits"),
        ({"include_multi_outcome": False}, set(), "include_multi_outcome is off"),
        ({"max_outcomes": 2}, set(), "its event has 3 open markets, over max_outcomes (2)"),
    ],
)
def test_filters_on_events(values, subscribed, reason):
    rig = Rig({FILTER + key: value for key, value in values.items()})
    rig.learn_event(*members(1, 2, 3))
    assert (rig.subscribed, rig.record(1).reason) == (subscribed, reason)


@pytest.mark.parametrize(("key", "most"), [("max_markets", 2), ("max_subscriptions", 5)])
def test_a_market_without_room_names_the_limit(key, most):
    rig = Rig({FILTER + key: most})
    rig.learn(*(make_listing(number, liquidity=1000 * number) for number in (1, 2, 3)))
    row = rig.candidate_list.row(make_listing(1, liquidity=1000))
    assert (rig.subscribed, row.rank, row.record.state) == ({2, 3}, 3, "pending")
    assert key in row.record.reason


def test_a_subscribed_market_near_a_threshold_does_not_come_and_go():
    rig = Rig()
    for volume, subscribed in [(999, set()), (1000, {1}), (600, {1}), (499, set()), (600, set())]:
        rig.learn(make_listing(1, volume=volume))
        assert rig.subscribed == subscribed


def test_the_registry_gets_the_best_candidates_and_coverage_counts_everything():
    rig = Rig({FILTER + "max_markets": 10})
    rig.learn(*(make_listing(number, liquidity=1000 + number) for number in range(1000)), make_listing(1000, volume=0))
    summary = rig.candidate_list.summary([])
    assert (len(rig.candidates), summary.eligible, summary.markets) == (20 + RESERVE, 1000, 1001)


def test_an_event_waits_for_its_member_list_then_enters_and_leaves_whole():
    rig = Rig()
    rig.learn(*members(1))
    assert (rig.subscribed, rig.inventory.baskets.wanted(9)) == (set(), {"race": "race"})
    assert "waiting" in rig.record(1).reason
    rig.learn_event(*members(1), *members(2, 3, volume=0))
    assert (rig.subscribed, rig.inventory.baskets.wanted(9)) == ({1, 2, 3}, {})
    rig.learn(*members(1, volume=0))
    assert rig.subscribed == set()


@pytest.mark.parametrize("change", [members(3), members(2, state="closed")], ids=["comes", "ends"])
def test_a_member_list_is_read_again_when_a_member(change):
    rig = Rig()
    rig.learn_event(*members(1, 2))
    assert rig.inventory.baskets.wanted(9) == {}
    rig.learn(*change)
    assert rig.inventory.baskets.wanted(9) == {"race": "race"}


def test_an_event_that_the_catalogue_cannot_show_is_subscribed_with_nothing_claimed():
    rig = Rig()
    rig.learn(*members(1, 2))
    rig.inventory.learn_basket("race", None, rig.now)
    rig.recompute()
    assert (rig.subscribed, rig.record(1).basket) == ({1, 2}, Basket("race", 0, False))


@pytest.mark.parametrize(
    ("third", "options", "size", "complete"),
    [
        ({}, {}, 3, True),
        ({}, {"exhaustive": False}, 3, False),
        ({}, {"unreadable": 1}, 4, False),
        ({"obstacle": "it is not active"}, {}, 3, True),
        ({"state": "closed", "winner": "302"}, {}, 2, True),
        ({"state": "closed", "winner": "301"}, {}, 3, False),
        ({"state": "closed"}, {}, 3, False),
    ],
)
def test_a_basket_is_complete_only_when_that_is_proved(third, options, size, complete):
    rig = Rig()
    rig.learn_event(*members(1, 2), *members(3, **third), **options)
    assert rig.plan[market_id(1)].record.basket == Basket("race", size, complete)


@pytest.mark.parametrize(("winner", "size", "complete"), [("302", 2, True), ("301", 3, False), (None, 3, False)])
def test_a_member_that_resolves_changes_the_basket_at_once_whatever_a_cached_event_says(winner, size, complete):
    rig = Rig()
    rig.learn_event(*members(1, 2, 3))
    rig.inventory.notice(Notice("resolved", market_id(3), winner=winner), rig.now)
    rig.recompute()
    assert rig.plan[market_id(1)].record.basket == Basket("race", size, complete)
    rig.learn_event(*members(1, 2, 3))
    assert (rig.subscribed, rig.plan[market_id(1)].record.basket) == ({1, 2}, Basket("race", size, complete))


def test_a_basket_does_not_become_complete_when_its_winner_is_forgotten():
    rig = Rig({"discovery.keep_closed_secs": 5})
    rig.learn_event(*members(1, 2, 3))
    rig.inventory.notice(Notice("resolved", market_id(3), winner="301"), rig.now)
    rig.run(10)
    assert not rig.plan[market_id(1)].record.basket.complete


def test_a_member_missing_from_the_event_row_disproves_completeness():
    rig = Rig()
    rig.learn_event(*members(1, 2))
    rig.learn(*members(3))
    assert (rig.subscribed, rig.record(1).basket) == ({1, 2, 3}, Basket("race", 3, False))


@pytest.fixture
def busy():
    rig = Rig()
    rig.learn_event(*members(1), *members(2, 3, volume=0))
    rig.learn(make_listing(4), make_listing(5), make_listing(6))
    rig.learn(make_listing(4, volume=600), make_listing(6, state="closed"))
    rig.inventory.notice(Notice("tick_size", market_id(5), tick_size="0.001"), rig.now)
    rig.inventory.opportunity([market_id(5)])
    rig.recompute()
    rig.announcements.clear()
    return rig


def test_a_successor_changes_nothing(busy):
    plan, candidates, summary = busy.plan, busy.candidates, busy.candidate_list.summary([])
    busy.restart()
    busy.candidate_list.restore(candidates, summary, busy.now)
    busy.recompute()
    assert busy.candidates == candidates
    busy.learn(*busy.venue.values())
    assert (busy.plan, busy.announcements) == (plan, [])


def test_a_successor_with_other_filters_applies_them(busy):
    summary = busy.candidate_list.summary([])
    busy.restart({FILTER + "min_volume_24h": 700})
    busy.candidate_list.restore(busy.candidates, summary, busy.now)
    busy.recompute()
    assert busy.subscribed == {1, 2, 3, 5}


def test_a_successor_for_another_venue_takes_nothing_over(busy):
    summary = busy.candidate_list.summary([])
    busy.restart({"exchange_config.connections.gamma_url": "http://127.0.0.1:9/other"})
    busy.candidate_list.restore(busy.candidates, summary, busy.now)
    assert busy.inventory.index.listings == {}


def test_an_empty_or_partly_refilled_catalogue_unsubscribes_nothing(busy):
    busy.restart()
    busy.learn(make_listing(9))
    busy.learn(*members(2, volume=0))  # alone, it would fail the filter
    busy.inventory.notice(Notice("recheck", market_id(5)), busy.now)
    busy.recompute()
    assert busy.subscribed == {1, 2, 3, 4, 5, 9}
    busy.learn_event(*members(1, 2, 3, volume=0))
    assert busy.subscribed == {4, 5, 9}
