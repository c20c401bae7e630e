from itertools import pairwise

import pytest
from msgspec.structs import replace

from polybus.exchange.catalogue import Authority
from polybus.exchange.stream import Notice
from polybus.registry.records import Candidate, CatalogueSummary
from tests.discovery.rig import START, Rig
from tests.support.listings import make_listing, market_id
from tests.support.reports import ingestor_report, shard_report

DAY = 86_400


@pytest.fixture
def rig():
    return Rig()


def notice(rig, kind, number, **fields):
    for _ in range(3):  # one from each socket
        rig.inventory.notice(Notice(kind, market_id(number), **fields), rig.now)
    rig.recompute()


def full_scan(rig, *listings):
    rig.inventory.begin_full_scan()
    rig.learn(*listings)
    rig.inventory.end_full_scan(len(listings))
    rig.recompute()


def test_a_market_68_days_past_its_end_stays_until_closure_is_confirmed(rig):
    end_ms = 1000 * (START - 68 * DAY)
    rig.learn(make_listing(1, end_ms=end_ms))
    rig.learn(make_listing(1, end_ms=end_ms, volume=0, spread=1, obstacle="it is not accepting orders"))
    rig.run(1000, step=5)
    assert rig.subscribed == {1}
    assert len(rig.asked) >= 10

    rig.venue[market_id(1)] = make_listing(1, state="closed")
    rig.run(100)
    assert (rig.subscribed, rig.announcements) == (set(), [("closed", 1)])


def test_a_market_is_checked_within_30_s_of_its_end_and_from_then_on():
    rig = Rig({"exchange_config.market_filter.max_markets": 1, "discovery.top_interval_secs": 3600})
    rig.learn(make_listing(1, end_ms=1000 * (START + 50)), make_listing(2, volume=2000, end_ms=1000 * (START + 50)))
    rig.run(250)
    for number in (1, 2):  # subscribed, and waiting for room
        times = [START + 50, *(at for at, market in rig.asked if market == market_id(number)), rig.now]
        assert all(0 <= later - earlier <= 30 for earlier, later in pairwise(times))


def test_a_quiet_closure_is_announced_once_and_forgotten_after_an_hour(rig):
    rig.learn(opened := make_listing(1), make_listing(2))
    rig.venue[market_id(1)] = closed = make_listing(1, state="closed")
    rig.run(100)
    rig.learn(closed, opened)  # a cached row does not reopen it
    assert (rig.subscribed, rig.announcements) == ({2}, [("closed", 1)])
    assert rig.plan[market_id(1)].shard is None

    rig.learn(make_listing(1, state="closed", winner="101"))
    assert rig.record(1).winner == "101"
    rig.run(3500, step=50)
    assert market_id(1) in rig.candidates
    rig.run(150, step=50)
    assert set(rig.candidates) == set(rig.plan) == set(rig.inventory.index.listings) == {market_id(2)}


def test_a_resolution_on_the_stream_is_announced_once(rig):
    rig.learn(make_listing(1))
    notice(rig, "resolved", 1, winner="102")
    rig.learn(make_listing(1, state="closed"))
    assert (rig.subscribed, rig.announcements) == (set(), [("resolved", 1)])
    assert (rig.record(1).state, rig.record(1).winner) == ("resolved", "102")


def closed_row(payouts, authority, final=True):
    listing = make_listing(1, state="closed")
    return replace(listing, record=listing.record.with_result(payouts, final=final), authority=authority)


def test_a_result_gives_way_only_to_one_of_at_least_its_authority(rig):
    rig.learn(make_listing(1))
    rig.learn(presumed := closed_row(("1", "0"), Authority.ROW))
    assert rig.record(1).winner == "101"
    rig.learn(disputed := closed_row(("1", "0"), Authority.ROW, final=False))
    assert (rig.record(1).winner, rig.record(1).final) == (None, False)
    notice(rig, "resolved", 1, winner="102")
    rig.learn(presumed, disputed, make_listing(1))
    assert (rig.record(1).winner, rig.record(1).payouts) == ("102", ("0", "1"))

    rig.venue[market_id(1)] = closed_row(("0.5", "0.5"), Authority.CONFIRMED)
    rig.run(20)
    notice(rig, "resolved", 1, winner="102")
    assert (rig.record(1).winner, rig.record(1).payouts, rig.record(1).final) == (None, ("0.5", "0.5"), True)
    assert rig.announcements == [("closed", 1), ("resolved", 1), ("resolved", 1)] and not rig.inventory.refreshes


@pytest.mark.parametrize(("state", "winner"), [("closed", None), ("resolved", "101")])
def test_a_stored_winner_that_is_not_marked_final_stands_only_if_the_stream_named_it(rig, state, winner):
    stored = Candidate(make_listing(1, state=state, winner="101"), ended_ms=1000 * START)
    rig.candidate_list.restore({market_id(1): stored}, CatalogueSummary(rig.candidate_list.venue), rig.now)
    assert (rig.record(1).winner, rig.record(1).final) == (winner, winner is not None)
    rig.venue[market_id(1)] = closed_row(("0", "1"), Authority.CONFIRMED)
    rig.run(20)
    assert rig.record(1).winner == "102"


def test_a_subscribed_market_loses_a_basket_that_the_catalogue_no_longer_gives(rig):
    rig.learn_event(make_listing(1, basket="race"), make_listing(2, basket="race"))
    rig.learn(make_listing(1, event="race", group="race"))
    assert rig.plan[market_id(1)].record.basket is None


def test_a_new_market_is_asked_for_until_the_catalogue_knows_it_and_announced_once(rig):
    notice(rig, "listed", 7, slug="market-7")
    rig.run(30)
    assert rig.announcements == []
    rig.venue[market_id(7)] = make_listing(7)
    rig.run(70)
    notice(rig, "listed", 7)
    assert (rig.subscribed, rig.announcements) == ({7}, [("listed", 7)])


def test_a_market_that_never_appears_is_asked_for_less_and_less_often_for_11_minutes(rig):
    notice(rig, "listed", 7)
    rig.run(1000)
    times = [at for at, _ in rig.asked]
    assert [later - earlier for earlier, later in pairwise(times)] == [1, 2, 4, 8, 16, 32, 64, 128, 200, 200]
    assert (len(rig.inventory.refreshes), rig.inventory.refreshes.awaiting_row) == (0, {})


def test_only_markets_found_after_the_first_scan_are_news(rig):
    full_scan(rig, make_listing(1))
    full_scan(rig, make_listing(1), make_listing(2), make_listing(3, state="closed"))
    assert rig.announcements == [("listed", 2)]


def test_a_scan_closes_nothing_and_forgets_only_what_nobody_needs(rig):
    full_scan(rig, make_listing(1), make_listing(2, volume=0), make_listing(3, volume=0))
    full_scan(rig)
    rig.inventory.begin_full_scan()  # this one fails, so it never ends
    assert len(rig.inventory.index.listings) == 3
    full_scan(rig, make_listing(3, volume=0))
    assert set(rig.inventory.index.listings) == {market_id(1), market_id(3)}
    assert (rig.subscribed, rig.announcements) == ({1}, [])


def test_a_cached_row_does_not_undo_a_tick_size_from_the_stream(rig):
    rig.learn(make_listing(1, tick_size="0.01"))
    notice(rig, "tick_size", 1, tick_size="0.0010")
    notice(rig, "tick_size", 1, tick_size="NaN")
    rig.learn(make_listing(1, tick_size="0.001"))
    rig.learn(make_listing(1, tick_size="0.01"))
    rig.run(2000, step=10)
    assert (rig.plan[market_id(1)].record.tick_size, rig.announcements) == ("0.001", [("tick_size", 1)])

    rig.learn(make_listing(1, tick_size="0.0001"))  # a change that the stream missed
    assert (rig.plan[market_id(1)].record.tick_size, len(rig.announcements)) == ("0.0001", 2)


def test_a_change_to_the_time_of_clearing_is_announced(rig):
    for clears_at_ms in 1000, 1000, 2000:
        rig.learn(make_listing(1, clears_at_ms=clears_at_ms))
    assert (rig.plan[market_id(1)].record.clears_at_ms, rig.announcements) == (2000, [("clears_at", 1)])
    rig.learn(make_listing(1))
    assert (rig.plan[market_id(1)].record.clears_at_ms, len(rig.announcements)) == (None, 2)


def test_a_subscribed_market_keeps_its_group_and_basket(rig):
    rig.learn(make_listing(1, group="first", event="first"))
    rig.learn_event(make_listing(1, basket="second"), make_listing(2, basket="second"))
    for record in (rig.plan[market_id(1)].record, rig.record(1)):
        assert (record.group, record.event, record.basket) == ("first", "second", None)


def bookless_for(rig, secs, number):
    for _ in range(secs // 5):
        rig.inventory.observations.add_report(ingestor_report([shard_report()], bookless=[market_id(number)]), rig.now)
        rig.run(5, step=5)


def test_a_market_without_a_book_gives_up_its_place_for_a_while(rig):
    rig.learn(make_listing(1))
    bookless_for(rig, 250, 1)
    assert rig.subscribed == {1}
    bookless_for(rig, 60, 1)
    assert (rig.subscribed, rig.record(1).reason, rig.announcements) == (set(), "the venue has no book for it", [])
    rig.run(1800, step=60)
    assert rig.subscribed == {1}


def test_a_planned_market_with_neither_book_nor_row_is_dropped(rig):
    rig.learn(make_listing(1), make_listing(2))
    rig.venue.clear()
    rig.restart()
    bookless_for(rig, 20, 1)
    assert rig.subscribed == {2}


def test_observed_traffic_replaces_volume_and_a_quiet_market_does_not_bounce_back():
    rig = Rig({"exchange_config.market_filter.max_markets": 1, "exchange_config.scoring.weights.activity": 1})
    rig.learn(make_listing(1, volume=900_000), make_listing(2, volume=100_000))
    history = []
    for _ in range(60):
        rig.inventory.observations.add_report(ingestor_report([shard_report()], rates={market_id(2): 5.0}), rig.now)
        rig.run(30, step=30)
        history += rig.subscribed
    assert (history[0], history[-1]) == (1, 2)
    assert history == sorted(history)


def test_opportunities_raise_a_score_and_then_fade(rig):
    rig.learn(listing := make_listing(1))
    for _ in range(6):
        rig.inventory.opportunity([market_id(1), market_id(1), "0xother"])
    before = rig.candidates[market_id(1)].score
    rig.run(1)
    assert rig.candidates[market_id(1)].score > before
    rig.run(3600, step=60)
    assert rig.candidate_list.row(listing).factors.opportunity == pytest.approx(0.75, abs=0.005)
    rig.run(12 * 3600, step=600)
    assert rig.candidates[market_id(1)].score == before
