from itertools import groupby, pairwise

import pytest

from polybus.governor.governor import Governor
from tests.governor.world import HOST, START, World, worker_of
from tests.support.listings import by_id, make_candidate, market_id

seeds = pytest.mark.parametrize("seed", [1, 2])


def turns(world):
    return [action for action, _ in groupby(action for action, _ in world.changes())]


def levels(world):
    return [level for level, _ in groupby(health.level for health in world.healths)]


@seeds
def test_a_tenfold_news_spike_is_shed_from_the_bottom_and_recovered_from_without_oscillating(seed):
    world = World(seed)
    world.run(60)
    assert (world.changes(), world.health.level, world.decisions[-1].reason) == ([], 0, "at_limit")

    world.surge = 10
    world.run(720)
    assert 30 < len(world.held) < 80
    assert {market_id(number) for number in range(20)} <= world.held.keys()
    assert (world.health.limited_by, world.health.coverage.shed) == ("load", 200 - len(world.held))
    assert world.health.level in (1, 2)
    assert world.governor.load.latency.p95 < 60
    assert world.changes().count(("expand", "headroom")) <= 1

    world.surge, during_spike = 1, len(world.changes())
    world.run(1080)
    assert (len(world.held), world.health.level, world.health.limited_by) == (200, 0, None)
    assert set(world.changes()[during_spike:]) == {("expand", "headroom")}
    times = [each.sent_us for each in world.decisions if each.action != "hold"]
    assert min(later - earlier for earlier, later in pairwise(times)) >= 60e6


def test_a_step_that_overloads_each_time_is_tried_ever_more_rarely():
    world = World(markets=30, values={"governor.scaling.contract_step": 20, "resources.cpu_usage_target": 1})
    world.rates[market_id(20)] = 1500
    world.run(3000)
    tries = [each.sent_us // 10**6 for each in world.decisions if each.action == "expand"]
    assert [later - earlier for earlier, later in pairwise(tries)] == [180, 300, 540, 1020]


@seeds
def test_gradual_growth_is_followed_a_step_at_a_time(seed):
    world = World(seed)
    for _ in range(40):
        world.surge *= 1.05
        world.run(60)
        assert world.governor.load.latency.p95 < 60
        assert max(world.governor.load.cpu.values()) < 0.8
    assert 50 < len(world.held) < 110
    assert turns(world) == ["contract"]


@seeds
def test_memory_pressure_sheds_only_on_the_member_that_has_it(seed):
    world = World(seed, values={"resources.max_memory_mb": 1000})
    world.memory = lambda worker, markets: 2**20 * (100 + markets * (12 if worker == "worker-1" else 1))
    world.run(200)
    shed = world.candidates.keys() - world.held.keys()
    assert {worker_of(market) for market in shed} == {"worker-1"}
    assert set(world.changes()) == {("contract", "memory")}
    kept = [market for market in world.held if worker_of(market) == "worker-1" and market not in world.followed]
    assert max(kept) < min(shed)  # ids rise as scores fall

    world.memory = lambda worker, markets: 2**26
    world.run(600)
    assert len(world.held) == 200


def test_pressure_that_shedding_does_not_relieve_stops_at_the_top_markets():
    world = World(values={"resources.max_memory_mb": 10})
    world.run(900)
    assert world.held.keys() == world.followed | {market_id(number) for number in range(10)}
    assert (world.decisions[-1].reason, world.health.level) == ("nothing_to_shed", 2)


@seeds
@pytest.mark.parametrize("lag_ms", [500, -500])
def test_a_constant_delay_or_clock_offset_is_only_reported(seed, lag_ms):
    world = World(seed, 50)
    world.run(60)
    world.lag_ms = lambda shard: lag_ms
    world.run(600)
    assert (world.changes(), world.health.level, world.governor.planner.moves) == ([], 0, 0)
    assert world.health.venue_lag_ms == pytest.approx(lag_ms, abs=10)
    assert "venue lag" in world.health.reasons[0]


@seeds
def test_a_growing_delay_splits_one_shard_and_contracts_when_all_have_it(seed):
    world = World(seed)
    world.lag_ms = lambda shard: 20 + (min(500, 8 * (world.now - START)) if shard == 1 else 0)
    world.run(200)
    assert (world.changes(), len(world.governor.planner.shards.shards)) == ([("split", "growing_lag")], 4)
    assert len(world.held) == 200

    since = world.now
    world.lag_ms = lambda shard: 520 + 5 * (world.now - since)
    world.run(140)
    assert world.changes()[-1] == ("contract", "growing_lag")
    assert len(world.held) < 200


def test_a_1013_close_splits_the_shard_or_contracts_it_when_no_connection_is_left():
    world = World(values={"exchange_config.connections.max_connections": 10})
    for _ in range(2):
        world.run(70)
        world.closes[0][1013] += 1
        before = dict(world.held)
        world.run(10)
    assert world.changes() == [("split", "slow_consumer"), ("contract", "slow_consumer")]
    assert {row.shard for market, row in before.items() if market not in world.held} == {0}


@seeds
def test_flapping_connections_show_in_health_and_change_no_plan(seed):
    world = World(seed, 50)
    world.run(20)
    plan = dict(world.held)
    world.legs = lambda shard: world.rng.choice([0, 1, 2, 2])
    world.run(600)
    assert (world.changes(), world.held) == ([], plan)
    assert all(health.level > 0 for health in world.healths if health.coverage.live < 50)
    assert "missing_data" in {each.reason for each in world.decisions}
    world.legs = lambda shard: 2
    world.run(6)
    assert (world.health.level, world.health.reasons) == (0, [])


def test_nothing_expands_while_a_shard_is_missing():
    world = World()
    world.surge = 10
    world.run(20)
    world.surge, world.legs = 1, lambda shard: 2 * (shard != 2)
    world.run(600)
    assert turns(world) == ["contract"]


def test_the_levels_are_entered_and_left_and_the_top_tier_moves_to_what_still_works():
    world = World()
    for legs in ([2, 2, 2], [2, 2, 1], [2, 0, 0], [1, 0, 0]):
        world.legs = legs.__getitem__
        world.run(40)
    assert {world.held[market].shard for market in (*world.followed, *map(market_id, range(49)))} == {0}
    assert world.health.followed_not_live == []
    assert len(world.governor.planner.shards.shards) == 3

    world.legs = lambda shard: 0
    world.run(40)
    assert world.health.reasons[0] == "cannot reach the venue: HTTP 429"
    assert set(world.health.followed_not_live) == world.followed
    world.legs = lambda shard: 2
    world.run(10)
    assert levels(world) == [0, 1, 2, 3, 4, 0]


def test_a_disabled_governor_plans_and_never_sheds():
    world = World(values={"governor.enabled": False})
    world.surge = 10
    world.run(200)
    assert (world.decisions, len(world.held)) == ([], 200)


def test_a_hot_market_gets_a_shard_of_its_own_and_nothing_else_moves():
    world = World(markets=50)
    world.rates[hot := market_id(5)] = 300
    world.run(10)
    world.rates[hot] = 1  # a burst is not enough
    world.run(30)
    assert world.governor.planner.moves == 0
    world.rates[hot] = 300
    world.run(40)
    world.candidates |= by_id(make_candidate(number) for number in range(50, 60))
    world.offer()
    assert [market for market, row in world.held.items() if row.shard == world.held[hot].shard] == [hot]
    assert world.governor.planner.moves == 1


def test_a_successor_inherits_a_recent_contraction_but_not_an_old_one():
    world = World()
    world.surge = 10
    world.run(100)
    rows, budget, summary = world.governor.planner.rows(), world.governor.budget, world.governor.summary
    for later, same in ((5, True), (86_400, False)):
        successor = Governor(world.settings, HOST)
        successor.restore(rows, budget, world.now + later)
        successor.offer(world.candidates, summary, world.now + later)
        assert successor.planner.rows().items() >= rows.items()
        assert (successor.planner.rows() == rows) == same
