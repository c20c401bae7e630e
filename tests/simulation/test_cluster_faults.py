"""Members that come, go, stall and lose the bus, on a virtual clock."""

import pytest

from tests.simulation.test_venue_faults import assert_lossless, reasons
from tests.simulation.world import World


def cluster(**sizes):
    return World(markets=12, shards=6, rate=60, **sizes).warm()


def busiest(world, role):
    return max(world.of(role), key=lambda process: len(process.node.member.handover.held))


@pytest.mark.parametrize("role", ["worker", "ingestor"])
def test_scaling_up_and_a_rolling_restart_lose_nothing(role):
    world = cluster()
    for _ in range(3):
        world.start(role)
    world.run(1)
    world.run_until(world.is_whole, 6)
    for old in world.of(role):
        world.start(role)
        old.terminate()
        world.run_until(lambda old=old: old not in world.processes, 3.5)
    world.run_until(world.is_whole, 6)
    assert_lossless(world)


def test_each_member_consumes_only_its_own_share():
    world = cluster(workers=3, ingestors=2)
    world.run(3)
    wanted = [process.node.reader.interest for process in world.of("worker")]
    assert sum(wanted) == 2**64 - 1 and sorted(each.bit_count() for each in wanted) == [21, 21, 22]
    assert sum(len(process.sockets.open) for process in world.of("ingestor")) == 12


def test_moving_markets_between_shards_and_ingestors_loses_nothing():
    world = cluster(ingestors=2)
    for shift in (1, 2):
        world.replan({market: (shard + shift) % 6 for market, shard in world.plan.shard_of.items()})
        world.run(5)
    assert sum(len(each.tokens) for process in world.of("ingestor") for each in process.sockets.open.values()) == 48
    assert_lossless(world)


@pytest.mark.parametrize("role", ["worker", "ingestor"])
def test_after_a_crash_books_are_flagged_and_back_within_five_seconds(role):
    world = cluster(workers=2, ingestors=2)
    world.run(20)
    busiest(world, role).kill()
    flagged = world.run_until(lambda: not world.all_live(), 2.7)
    world.run_until(world.all_live, 5 - flagged)
    world.settle()
    for market in world.markets:
        gaps = world.subscriber.copies[market].gaps
        assert all(any(start <= ms <= end for start, end, _ in gaps) for ms in world.subscriber.missed(market))
        assert not reasons(world, market) or gaps[-1][1] - gaps[-1][0] < 15_000


@pytest.mark.parametrize("role", ["worker", "ingestor"])
@pytest.mark.parametrize("members", [1, 2])
def test_a_member_that_was_paused_publishes_nothing_old_as_live(role, members):
    world = cluster(workers=members, ingestors=members)
    process = busiest(world, role)
    process.paused = True
    world.run(8)
    process.paused = False
    world.run(5)
    world.settle()
    assert world.subscriber.oldest_live_secs < 2.2 and not world.subscriber.faults


def test_gaps_cover_all_that_was_missed_while_one_worker_was_paused_and_the_other_dead():
    world = cluster(workers=2)
    world.run(16)
    paused, killed = world.of("worker")
    paused.paused = True
    killed.kill()
    world.run(15)
    paused.paused = False
    world.run_until(world.all_live, 8)
    world.settle()
    for market in world.markets:
        gaps = [(start, end) for start, end, reason in world.subscriber.copies[market].gaps if start]
        assert all(any(start <= ms <= end for start, end in gaps) for ms in world.subscriber.missed(market))


def test_a_worker_that_cannot_keep_up_flags_its_books():
    world = cluster()
    world.of("worker")[0].port.delay = 1.3
    world.run(4)
    assert {world.subscriber.status(market) for market in world.markets} == {"stale"}
    assert reasons(world, world.markets[0]) == ["the worker cannot keep up"]
    world.of("worker")[0].port.delay = 0
    world.settle(5)


def test_five_minutes_without_nats_need_no_operator():
    world = World(rate=2).warm()
    world.broker.up = False
    for port in world.broker.ports:
        port.reconnect()
    world.run(300)
    world.broker.up = True
    world.run_until(world.all_live, 4)
    world.settle()
    assert world.subscriber.oldest_live_secs < 1 and not world.subscriber.faults


def test_two_halves_of_a_split_bus_end_with_one_holder_each():
    world = cluster(workers=2, ingestors=2)
    halves = [{process.port for process in world.processes[half::2]} for half in (0, 1)]
    for half in halves:
        for port in half:
            port.reaches = half
    world.run(6)
    assert all(len(process.node.member.handover.held) in (12, 64) for process in world.processes)
    for process in world.processes:
        process.port.reaches = None
    world.run(1)
    world.run_until(world.is_whole, 6)
    world.run(1)
    world.settle()


def test_the_last_members_to_stop_flag_their_books():
    for role in ("worker", "ingestor"):
        world = cluster()
        world.of(role)[0].terminate()
        world.run(0.2)
        assert {reasons(world, market)[0] for market in world.markets} == {f"the {role} stopped"}
