"""The three checks of books under each reading of the venue's numbers, on a virtual clock."""

import pytest

from polybus.ingestor import subscriptions
from polybus.worker import market as worker_market
from polybus.worker import telemetry
from polybus.worker.status import Cause
from tests.simulation.schedules import NUMBERINGS
from tests.simulation.test_venue_faults import ONE_LEG, a_socket, assert_lossless, dials, reasons
from tests.simulation.world import World

TRUSTWORTHY = ["token", "market", "burst", "socket"]


def withhold(world, market, **reach):
    """One change is lost in a market that has no other traffic. Returns its time."""
    world.venue.pause()
    world.run(0.5)
    fault = world.venue.inject("lose", market=market, **reach)
    world.venue.set_levels(market, bids={"0.01": "77"})
    world.venue.heal(fault)
    world.run(0.025)
    return world.venue.truth(market).ms


def is_announced(world, market, ms):
    return any(start <= ms <= end for start, end, _ in world.subscriber.copies[market].gaps)


@pytest.mark.parametrize("numbering", NUMBERINGS)
def test_a_healthy_venue_loses_nothing_and_verifies_every_book_under_any_reading(numbering):
    world = World(numbering=numbering, rate=100).warm()
    world.run(20)
    assert world.ingestor.rule.trusted == (numbering in TRUSTWORTHY)
    assert_lossless(world)
    world.run_until(lambda: all(market.verifies() for market in world.worker.markets.values()), 3)
    assert world.venue.opening_books <= 12 + 6 and not +world.worker.context.counts.mismatches


@pytest.mark.parametrize("numbering", TRUSTWORTHY)
@pytest.mark.parametrize("values", [{}, ONE_LEG])
def test_a_skipped_number_is_never_published_as_live(numbering, values):
    world = World(numbering=numbering, values=values).warm().earn_trust()
    market = world.markets[0]
    lost_ms = withhold(world, market)
    world.venue.set_levels(market, bids={"0.02": "5"})
    world.settle(1)
    assert reasons(world, market)[0] == "the venue's sequence numbers skipped"
    assert world.subscriber.copies[market].longest_wrong is None and is_announced(world, market, lost_ms)
    assert world.subscriber.copies[market].gaps[-1][0] > lost_ms - 2000


@pytest.mark.parametrize("numbering", TRUSTWORTHY)
def test_a_number_that_one_socket_skips_costs_nothing(numbering):
    world = World(numbering=numbering).warm().earn_trust()
    for socket in list(world.of("ingestor")[0].sockets.open.values()):
        withhold(world, world.markets[0], socket=socket.id)
        world.venue.set_levels(world.markets[0], bids={"0.01": "0"})
        world.run(1)
    assert_lossless(world)
    assert world.ingestor.counts.twin_repairs == world.ingestor.rule.holes["skip"] == 2


@pytest.mark.parametrize("rest_timestamp", ["change", "reply"])
@pytest.mark.parametrize("values", [{}, ONE_LEG])
def test_without_numbers_the_audit_finds_a_change_withheld_from_a_busy_book(rest_timestamp, values):
    world = World(numbering="none", rest_timestamp=rest_timestamp, values=values).warm()
    market = world.markets[0]
    lost_ms = withhold(world, market)
    for size in range(1, 200):
        world.venue.set_levels(market, bids={"0.02": str(size)})
        world.step()
    world.settle(0.2)
    assert is_announced(world, market, lost_ms) and not world.subscriber.false_verified
    assert world.subscriber.copies[market].longest_wrong < 4 and world.worker.context.counts.audits["behind"] == 1


@pytest.mark.parametrize("ms", [0, 60_000])
def test_a_quiet_book_that_changes_with_no_message_and_no_newer_timestamp_is_found_by_the_next_audit(ms):
    world = World().warm().earn_trust()
    world.settle()
    market, gaps = world.markets[0], len(world.subscriber.gaps())
    world.venue.inject("unannounced_change", market=market, ms=ms)
    assert not world.subscriber.is_exact(market)
    world.settle(15 + 5)
    assert len(world.subscriber.gaps()) == gaps + 1


def test_a_market_silent_on_every_socket_is_found_by_the_audit():
    world = World().warm().earn_trust()
    market = world.markets[0]
    world.venue.inject("silence", market=market)
    world.run(15 + 3)
    world.settle(1)
    assert all(is_announced(world, market, ms) for ms in world.subscriber.missed(market))
    assert all(not reasons(world, other) for other in world.markets[1:])


@pytest.mark.parametrize("numbering", ["token", "none"])
@pytest.mark.parametrize("fault", ["stale_rest", "rest_error"])
def test_a_stale_or_failing_rest_costs_nothing_and_few_fresh_books(numbering, fault):
    world = World(numbering=numbering).warm()
    world.venue.inject(fault)
    before = world.venue.opening_books
    world.run(100)
    assert_lossless(world)
    assert (world.venue.opening_books - before) / 6 <= 4 and not telemetry.unverifiable(world.worker)
    assert world.worker.auditor.is_failing == (fault == "rest_error")


def test_a_new_epoch_everywhere_is_a_gap_and_no_reason_to_stand_down():
    world = World(markets=40, rate=400).warm().earn_trust()
    world.venue.inject("new_epoch")
    world.run(5)
    world.settle(16)
    assert world.trusts_numbers() and world.ingestor.rule.holes["epoch"] >= 40
    assert all(is_announced(world, market, ms) for market in world.markets for ms in world.subscriber.missed(market))


@pytest.mark.parametrize("markets", [1, 10])
def test_a_rule_that_stops_holding_stands_down(markets):
    world = World(markets=markets).warm().earn_trust()
    world.venue.inject("sparse_numbers")
    world.run_until(lambda: world.ingestor.rule.state == "stood_down", 8)
    world.run(3)
    world.run_until(world.all_live, 1)
    gaps = len(world.subscriber.gaps())
    world.run(10)
    assert len(world.subscriber.gaps()) == gaps and not world.subscriber.faults


@pytest.mark.parametrize("variant", ["missing", "empty", "malformed"])
@pytest.mark.parametrize("lasts", [{"count": 1}, {"secs": 20}])
def test_unreadable_numbers_cost_nothing(variant, lasts):
    world = World().warm().earn_trust()
    world.venue.inject("bad_numbers", variant=variant, **lasts)
    world.run(19)
    assert world.ingestor.rule.state == ("trusted" if "count" in lasts else "absent")
    world.run(10)
    assert world.trusts_numbers()
    assert_lossless(world)


def test_opening_books_without_a_tick_size_are_known_by_having_been_asked_for():
    world = World(opening_tick_size=False).warm().earn_trust()
    market = world.markets[0]
    withhold(world, market)
    world.venue.set_levels(market, bids={"0.02": "5"})
    world.settle(1)
    world.run(45)  # the quiet sockets are probed
    assert len(dials(world)) == 2 and world.ingestor.queue.probes and world.is_whole()


def test_equal_trades_without_a_transaction_are_as_many_as_one_socket_delivered():
    world = World(transaction_hashes=False).warm()
    world.run(1.5)
    world.settle()
    before = set(world.subscriber.trade_ids)
    world.venue.inject("lose", variant="last_trade_price", socket=a_socket(world), count=1)
    world.venue.trade(world.markets[0], fills=3)
    world.run(0.5)
    first, *others = sorted(world.subscriber.trade_ids - before)
    assert others == [f"{first}-2", f"{first}-3"] and not world.subscriber.repeated_trades()


def test_trades_are_published_after_the_venue_returns_with_an_earlier_clock():
    world = World().warm()
    world.run(75)
    world.venue.inject("cut")
    world.venue.inject("clock_back", ms=600_000)
    world.run(1)
    published, made = len(world.subscriber.trade_ids), len(world.venue.trades)
    world.run(70)
    world.settle()
    world.run(0.5)
    assert len(world.subscriber.trade_ids) - published >= len(world.venue.trades) - made > 20


def test_an_exception_in_a_batch_makes_its_markets_stale_until_they_are_resynced(monkeypatch):
    world = World().warm()
    market = world.markets[0]
    world.settle()
    world.run(1)
    with monkeypatch.context() as patch:
        patch.setattr(worker_market, "apply", lambda *_: 1 / 0)
        world.venue.step(market)
        world.run(0.15)
    world.settle(3)
    assert reasons(world, market)[0] == "the worker failed to apply a change"
    assert is_announced(world, market, world.venue.truth(market).ms)
    assert world.subscriber.copies[market].longest_wrong is None and not world.subscriber.seq_gaps


def test_the_default_profile_loses_nothing_when_a_socket_is_cut():
    world = World(values={"profile": "local"}).warm()
    world.venue.inject("cut", socket=a_socket(world))
    world.run(3)
    assert_lossless(world)


def test_unsubscribing_is_tried_again_after_the_venue_ignored_it_once():
    world = World().warm()
    for ignored in (True, False):
        fault = world.venue.inject("ignore_unsubscribe", **({"count": 1} if ignored else {"after": 1000}))
        before = len(dials(world))
        world.resync(world.markets[:1])
        world.run(35)
        assert (fault.hits, len(dials(world)) > before) == (ignored, ignored)


@pytest.mark.parametrize("trouble", ["resync", "cut"])
def test_a_thousand_markets_come_back_from_a_slow_venue_with_the_followed_ones_first(trouble):
    world = World(markets=1000, shards=5, rate=100, history=True).warm()
    followed = world.markets[-5:]
    world.replan(world.plan.shard_of, followed=followed)
    world.run(1)
    world.venue.inject("slow_books", ms=10)
    before, sockets, most = world.venue.opening_books, len(dials(world)), []
    if trouble == "cut":
        world.venue.inject("cut")
    else:
        for market in world.worker.markets.values():
            market.go_stale(Cause.BATCH_LOST)
    world.run(0.2)

    def are_live(markets):
        most.append(world.ingestor.queue.in_flight)
        return all(world.subscriber.status(market) == "live" for market in markets)

    world.run_until(lambda: are_live(followed), 8)
    world.run_until(lambda: are_live(world.markets), 30)  # the venue needs 20 s for them
    assert max(most) <= subscriptions.MAX_IN_FLIGHT + subscriptions.RESERVED_FOR_FOLLOWED
    assert world.venue.opening_books - before < 3000 and len(dials(world)) - sockets == (10 if trouble == "cut" else 0)
