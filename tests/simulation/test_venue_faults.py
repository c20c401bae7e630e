"""What ingestors and workers make of each fault of the venue's, on a virtual clock."""

from collections import Counter

import pytest

from tests.simulation.world import World

ONE_LEG = {"connection_pool.connections_per_shard": 1}


def assert_lossless(world):
    world.settle()
    world.run(0.5)
    subscriber = world.subscriber
    assert not subscriber.faults and not subscriber.seq_gaps and not +world.venue.provocations
    for market in world.markets:
        copy = subscriber.copies[market]
        assert not subscriber.missed(market) and not subscriber.lost_trades(market)
        assert copy.longest_wrong is None and copy.statuses[-1][0] <= round(world.warm_at, 2)
        assert [gap for gap in copy.gaps if gap[2] != "no worker was running"] == []


def reasons(world, market):
    return [reason for at, _, reason in world.subscriber.copies[market].statuses if at > world.warm_at]


def a_socket(world):
    return next(iter(world.of("ingestor")[0].sockets.open.values())).id


def dials(world):
    return world.of("ingestor")[0].sockets.dials


@pytest.mark.parametrize(
    "fault", [{"kind": "cut"}, {"kind": "freeze"}, {"kind": "blackhole"}, {"kind": "lag", "ms": 8000}]
)
def test_a_failing_leg_is_replaced_and_nothing_is_lost(fault):
    world = World().warm()
    socket = a_socket(world)
    world.venue.inject(**fault, socket=socket)
    world.run_until(lambda: socket not in [each.id for each in world.of("ingestor")[0].sockets.open.values()], 10)
    world.run_until(world.is_whole, 3)
    assert_lossless(world)


@pytest.mark.parametrize("kind", ["batch", "junk"])
def test_other_shapes_and_junk_give_the_same_books_on_the_same_sockets(kind):
    world = World().warm()
    world.venue.inject(kind)
    world.run(5)
    assert len(dials(world)) == 2
    assert world.ingestor.counts.parse_errors == (8 if kind == "junk" else 0)
    world.settle()
    assert not world.subscriber.faults


def test_books_are_flagged_at_once_and_live_within_five_seconds_of_losing_every_leg():
    world = World().warm()
    world.venue.inject("cut")
    world.run_until(lambda: not any(world.subscriber.status(market) == "live" for market in world.markets), 0.2)
    world.run_until(world.all_live, 2)
    assert all(world.subscriber.copies[market].gaps[-1][2].startswith("the connection") for market in world.markets)


def test_fifty_sockets_refused_together_are_redialled_at_a_pace_and_apart():
    world = World(markets=25, shards=25, values={"exchange_config.connections.max_connections": 60}).warm()
    world.venue.inject("refuse", status=429, secs=20)
    world.venue.inject("cut")
    world.run(20)
    assert max(Counter(int(at) for at in dials(world)).values()) <= 22
    assert len({round(at, 2) for at in dials(world)[-25:]}) > 12
    assert {
        shard.legs.breaker.state(world.ingestor.markets.now) for shard in world.ingestor.markets.shards.values()
    } == {"open"}
    world.run_until(world.all_live, 5)


@pytest.mark.parametrize("values", [{}, ONE_LEG])
def test_frozen_sockets_are_found_by_a_probe(values):
    world = World(values=values).warm().earn_trust()
    world.venue.inject("freeze", socket="open")
    world.run_until(lambda: not world.all_live(), 12.5)
    world.run_until(world.all_live, 2)
    world.settle()


@pytest.mark.parametrize("values", [{}, ONE_LEG])
@pytest.mark.parametrize("markets", [1, 3])
def test_quiet_markets_cause_no_reconnects_and_stay_live(values, markets):
    world = World(markets=markets, values=values).warm()
    world.venue.pause()
    before = len(dials(world))
    world.run(45)
    assert len(dials(world)) == before and world.ingestor.queue.probes >= 4
    assert {connection.pings for connection in world.of("ingestor")[0].sockets.open.values()} == {5}
    assert_lossless(world)


def test_a_book_that_never_comes_is_retried_then_tried_elsewhere_then_reported():
    world = World()
    bookless, *others = world.markets
    world.venue.set_rate(0, bookless)  # a trade would bring a book of its own
    fault = world.venue.inject("withhold_book", token=world.plan.markets[bookless].tokens[1])
    world.run_until(lambda: all(world.subscriber.status(market) == "live" for market in others), 3)
    world.run_until(lambda: world.notices, 10)
    world.run(0.1)
    assert [(notice["kind"], notice["market"]) for notice in world.notices] == [("recheck", bookless)]
    assert len(dials(world)) == 3 and fault.hits >= 5
    assert world.worker.markets[bookless].reason == "the venue sends no book"
    world.venue.heal()
    world.settle(35)


def test_a_leg_that_alone_lacks_a_book_is_replaced():
    world = World().warm()
    world.venue.pause()
    added = world.venue.open_market().id
    world.venue.inject("withhold_book", socket=a_socket(world), market=added)
    world.replan({**world.plan.shard_of, added: 0})
    world.run(8)
    assert world.is_whole()
    assert world.ingestor.pool.recycles["completed"] == 1


@pytest.mark.parametrize("variant", ["unparsable", "nan", "negative", "above_one", "seven_decimals", "far_future"])
def test_an_invalid_event_resyncs_its_market_alone(variant):
    world = World().warm()
    market = world.markets[0]
    world.venue.inject("corrupt", market=market, variant=variant)
    world.run(4)
    world.settle(1)
    assert reasons(world, market) and not any(reasons(world, other) for other in world.markets[1:])
    assert world.subscriber.copies[market].longest_wrong is None and not world.subscriber.seq_gaps
    assert len(dials(world)) <= 3 and not world.subscriber.faults


def test_opening_books_from_the_past_are_never_shown_in_the_same_epoch():
    world = World(markets=1).warm()
    copy = world.subscriber.copies[world.markets[0]]
    world.venue.inject("stale_book")
    world.run(1)
    world.venue.pause()
    world.run(0.2)
    epoch, ms = copy.epoch, copy.ms
    world.venue.inject("cut")
    world.run_until(lambda: copy.ms < ms, 10)
    assert copy.epoch > epoch


def test_a_socket_closed_because_all_resolved_is_not_redialled():
    world = World(markets=1).warm()
    world.venue.inject("lose", variant="market_resolved")
    world.venue.resolve(world.markets[0])
    world.run(30)
    assert len(dials(world)) == 2 and not +world.venue.provocations
    assert world.notices[0]["kind"] == "recheck" and not world.all_live()


def test_a_resolution_closes_the_book_and_is_passed_on_once():
    world = World().warm()
    market = world.markets[0]
    world.venue.resolve(market, winner=1)
    world.run(2)
    assert world.subscriber.status(market) == "closed"
    assert [(each["kind"], each["winner"]) for each in world.notices] == [
        ("resolved", world.plan.markets[market].tokens[1])
    ]


def test_a_new_market_on_every_socket_is_passed_on_once():
    world = World(shards=3).warm()
    opened = world.venue.open_market()
    world.run(1)
    assert [(each["kind"], each["market"]) for each in world.notices] == [("listed", opened.id)]


def test_a_shard_without_tokens_has_no_socket():
    world = World().warm()
    world.replan({})
    world.run(30)
    assert len(dials(world)) == 2 and not world.ingestor.pool.legs and not +world.venue.provocations
    assert {copy.statuses[-1][1:] for copy in world.subscriber.copies.values()} == {("stale", "dropped")}


def test_five_hundred_rollovers_leave_nothing_behind():
    world = World(markets=2, rate=5).warm()
    most_tokens = 0
    for _ in range(500):
        old, newer = world.markets
        world.venue.resolve(old)
        world.replan({newer: 0, world.venue.open_market().id: 0}, closed=[old])
        world.run(0.7)
        most_tokens = max(most_tokens, *(len(each.tokens) for each in world.of("ingestor")[0].sockets.open.values()))
    world.settle()
    world.run(70)
    assert most_tokens <= 8 and not +world.venue.provocations
    assert len(world.ingestor.markets.streams) == len(world.worker.markets) == 2
    assert len(world.ingestor.recent) == 0
    assert all(leg.tokens + len(leg.dead_tokens) <= 500 for leg in world.ingestor.pool.legs.values())


def test_a_venue_that_ignores_unsubscribe_gets_its_sockets_recycled_at_30_percent_dead_tokens():
    world = World(markets=10, rate=10).warm()
    world.venue.inject("ignore_unsubscribe")
    counts, pool = world.ingestor.counts, world.ingestor.pool
    world.replan(dict.fromkeys(world.markets[:7], 0))
    world.run(290)
    assert counts.unwanted and not pool.recycles["started"]
    world.run(25)
    assert pool.recycles["completed"] == 2
    assert {len(each.tokens) for each in world.of("ingestor")[0].sockets.open.values()} == {14}


def test_a_venue_that_ignores_unsubscribe_still_gets_resynced():
    world = World().warm()
    world.venue.inject("ignore_unsubscribe")
    for _ in range(2):
        world.venue.inject("corrupt", variant="nan")
        world.run(4)
        assert world.all_live()
    world.settle(1)


def test_no_socket_ever_gets_more_than_its_limit_of_tokens():
    values = {"exchange_config.connections.subscriptions_per_connection": 4}
    world = World(markets=4, shards=2, values=values).warm()
    world.replan({market: 1 - shard for market, shard in world.plan.shard_of.items()})
    for _ in range(1600):
        world.step()
        assert all(len(each.tokens) <= 4 for each in world.of("ingestor")[0].sockets.open.values())
    world.settle()
    assert {market: stream.shard for market, stream in world.ingestor.markets.streams.items()} == world.plan.shard_of


class TestRecycling:
    def test_by_age_it_is_staggered_and_no_socket_outlives_its_ttl(self):
        ttl = {
            "exchange_config.connections.connection_ttl_secs": 30,
            "exchange_config.connections.preemptive_reconnect_secs": 5,
            "connection_pool.stagger_offset_secs": 10,
        }
        world = World(values=ttl).warm()
        for _ in range(3200):
            world.step()
            assert all(leg.age(world.ingestor.markets.now) < 30 for leg in world.ingestor.pool.legs.values())
        replacements = dials(world)[2:]
        assert len(replacements) >= 5
        assert min(b - a for a, b in zip(replacements, replacements[1:], strict=False)) > 9.9  # noqa: RUF007
        assert_lossless(world)

    @pytest.mark.parametrize("legs", [1, 2])
    def test_on_request_every_leg_is_replaced_two_at_a_time_without_loss(self, legs):
        world = World(markets=5, shards=5, values={"connection_pool.connections_per_shard": legs}).warm()
        world.run(1)
        pool = world.ingestor.pool
        old, extra = set(pool.legs), set()
        world.ingestor.recycle(set(range(5)))
        world.run_until(lambda: extra.add(len(pool.legs) - 5 * legs) or old.isdisjoint(pool.legs), 15)
        assert max(extra) == 2
        assert pool.recycles == {
            "started": 5 * legs,
            "completed": 5 * legs,
            "failed": 0,
            "markets_moved": 5 * legs,
        }
        assert_lossless(world)

    @pytest.mark.parametrize("fault", ["refuse", "withhold_book"])
    def test_if_the_new_leg_fails_the_old_one_stays(self, fault):
        world = World(values=ONE_LEG).warm()
        world.run(1)
        old = set(world.ingestor.pool.legs)
        world.venue.inject(fault)
        world.ingestor.recycle({0})
        world.run_until(lambda: world.ingestor.pool.recycles["failed"], 20)
        assert set(world.ingestor.pool.legs) == old
        assert_lossless(world)


def test_each_leg_has_its_statistics_and_each_close_its_uptime():
    world = World().warm()
    world.run(11)
    world.venue.inject("slow_consumer", socket=a_socket(world))
    world.run(1)
    report = world.ingestor.markets.shards[0].report(world.ingestor.markets.now)
    assert (report.closes, report.reconnects, report.covered) == ({1013: 1}, 1, 3)
    assert 11 <= report.last_closes[0].uptime_secs < 13 and report.last_closes[0].token_added
    assert all(leg.messages and leg.bytes and leg.round_trip_ms is not None for leg in report.legs)
    assert sum(leg.races_won for leg in report.legs)
