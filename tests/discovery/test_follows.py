import pytest

from polybus.exchange.stream import Notice
from polybus.wire.errors import RequestError
from tests.discovery.rig import FILTER, START, Rig
from tests.support.listings import make_listing, market_id

SERIES = "btc-updown-5m"


def window(number):
    start_ms = 1000 * (START + 300 * number)
    return make_listing(number, volume=0, series=SERIES, group=SERIES, start_ms=start_ms, end_ms=start_ms + 300_000)


def test_a_follow_bypasses_the_filters_evicts_the_worst_and_needs_every_owner_to_end():
    rig = Rig({FILTER + "max_markets": 2})
    rig.learn(make_listing(1, liquidity=9e5), make_listing(2), make_listing(3, volume=900))
    mine, theirs = rig.follow("market", market_id(3)), rig.follow("event", "event-3", "them")
    assert (rig.subscribed, rig.record(3).reason) == ({1, 3}, "it is followed")
    assert rig.inventory.follows.owners_of(rig.record(3)) == ["me", "them"]
    for follow, subscribed in ((mine, {1, 3}), (theirs, {1, 2})):
        rig.inventory.follows.remove(follow)
        rig.recompute()
        assert rig.subscribed == subscribed


def test_a_follow_ends_with_its_time_to_live_unless_renewed():
    rig = Rig()
    rig.learn(make_listing(1, volume=0))
    rig.follow("market", market_id(1), expires_ms=1000 * (START + 10))
    rig.follow("market", market_id(1), expires_ms=1000 * (START + 20))
    rig.run(19)
    assert rig.subscribed == {1}
    rig.run(1)
    assert (rig.subscribed, rig.inventory.follows.rows) == (set(), {})


def test_a_followed_event_gains_markets_and_its_follow_ends_with_the_last():
    rig = Rig()
    rig.learn(make_listing(1, volume=0, event="e"), make_listing(2, event="e", obstacle="it is not active"))
    rig.follow("event", "e")
    rig.learn(make_listing(3, volume=0, event="e"))
    assert rig.subscribed == {1, 3}
    rig.learn_event(*(make_listing(number, event="e", state="closed") for number in (1, 2, 3)))
    assert (rig.subscribed, rig.inventory.follows.rows) == (set(), {})


def test_a_stored_follow_ends_if_its_market_closed_while_nobody_was_watching():
    rig = Rig()
    rig.venue[market_id(1)] = make_listing(1, state="closed")
    rig.follow("market", market_id(1))
    assert rig.inventory.follows.unmet() == [market_id(1)]
    rig.run(1)
    assert (rig.inventory.follows.rows, rig.inventory.follows.unmet()) == ({}, [])


def test_one_member_of_an_event_too_large_to_subscribe_can_be_followed():
    rig = Rig({FILTER + "max_markets": 5})
    rig.learn_event(*(make_listing(number, basket="cup") for number in range(30)))
    follow = rig.follow("market", market_id(7))
    assert rig.subscribed == {7}
    rig.inventory.follows.remove(follow)
    rig.recompute()
    assert rig.subscribed == set()


@pytest.mark.parametrize(
    ("limit", "values"),
    [
        ("max_markets", {FILTER + "max_markets": 3}),
        ("max_subscriptions", {FILTER + "max_subscriptions": 7}),
        (
            "max_connections",
            {
                "exchange_config.connections.max_connections": 8,
                "exchange_config.connections.subscriptions_per_connection": 3,
            },
        ),
    ],
)
def test_a_follow_past_a_hard_limit_is_refused(limit, values):
    rig = Rig(values)
    rig.learn(*(make_listing(number, volume=0) for number in range(4)))
    for number in range(3):
        rig.follow("market", market_id(number))
    rig.follow("market", market_id(0), "them")
    with pytest.raises(RequestError, match=limit) as refusal:
        rig.follow("market", market_id(3))
    assert (refusal.value.code, rig.subscribed) == ("over_limit", {0, 1, 2})


def test_a_series_keeps_room_for_its_rollovers():
    rig = Rig({FILTER + "max_markets": 3})
    rig.learn(window(0), window(1), make_listing(9))
    rig.follow("series", SERIES)
    with pytest.raises(RequestError, match="max_markets"):
        rig.follow("market", market_id(9))


def test_500_rollovers_miss_no_opening_and_leave_nothing_behind():
    rig = Rig()
    rig.learn(window(0))
    rig.follow("series", SERIES)
    for number in range(1, 501):
        rig.learn(window(number))
        rig.run(120, step=120)
        if number % 10 != 1:  # for the others, neither the stream nor the catalogue ever tells of an end
            rig.inventory.notice(Notice("resolved", market_id(number - 2)), rig.now)
        rig.run(120, step=120)
        assert {number - 1, number} <= rig.subscribed  # a minute before it opens
        rig.run(60, step=60)
        assert len(rig.subscribed) <= 3
        assert {row.record.group for row in rig.plan.values()} == {SERIES}
        if number % 6 == 0:
            rig.inventory.begin_full_scan()
            rig.inventory.end_full_scan(1)
    inventory = rig.inventory
    assert (
        max(map(len, (inventory.index.listings, inventory.refreshes, inventory.ended, rig.candidates, rig.plan))) < 20
    )


def test_a_series_without_a_window_is_reported():
    rig = Rig()
    rig.learn(window(0))
    rig.follow("series", SERIES)
    assert rig.candidate_list.summary([]).unmet == ()
    rig.inventory.notice(Notice("resolved", market_id(0)), rig.now)
    rig.recompute()
    assert rig.candidate_list.summary([]).unmet == (SERIES,)
