import msgspec
import pytest

from polybus.governor.governor import Governor
from polybus.registry.records import CatalogueSummary
from polybus.wire.health import Checks, Health
from tests.governor.world import HOST
from tests.support.listings import by_id, make_candidate, market_id
from tests.support.reports import ingestor_report, make_report, shard_report, worker_report
from tests.support.settings import make_settings


@pytest.fixture
def governor():
    """One shard with one leg. Market 1 of 4 is followed."""
    governor = Governor(make_settings({"connection_pool.connections_per_shard": 1}), HOST)
    governor.offer(
        by_id(make_candidate(n, followed=n == 1) for n in range(4)), CatalogueSummary("v", "", "sim", 9, 4), 0
    )
    return governor


def worker(name="worker", **load):
    return worker_report(name, {"books": {"live": 4}, "followed_live": [market_id(1)]} | load)


def numbered(sequence, name="ingestor", **counts):
    return ingestor_report([shard_report(0, 4, 1)], name, sequence=sequence, **counts)


def health(governor, now=0, **changes):
    reports = {"discovery": make_report("discovery"), "ingestor": ingestor_report([shard_report(0, 4, 1)])}
    for report in filter(None, (reports | {"worker": worker()} | changes).values()):
        governor.add_report(report, now)
    return governor.assess(now).health


def test_a_shard_that_is_planned_with_one_leg_is_healthy_on_it(governor):
    found = health(governor)
    assert (found.level, found.reasons, found.source, found.followed_not_live) == (0, [], "sim", [])
    assert (found.coverage.catalogue, found.coverage.live, found.coverage.tokens) == (9, 4, 8)


@pytest.mark.parametrize(
    ("changes", "level", "reason"),
    [
        ({"discovery": None}, 1, "discovery is not reporting"),
        ({"worker": None}, 4, "no worker is reporting"),
        ({"ingestor": None}, 4, "no ingestor is reporting"),
        ({"ingestor": ingestor_report([shard_report(0, 4, 0, error="refused")])}, 4, "cannot reach the venue: refused"),
        ({"worker": worker(books={"live": 3, "suspect": 1})}, 1, "3 of 4 books are live"),
        ({"worker": worker(books={"live": 1})}, 2, "1 of 4 books are live"),
        ({"successor": worker("new", books={"stale": 1})}, 1, "3 of 4 books are live"),
        ({"worker": worker(followed_live=[])}, 1, "1 followed market not live"),
        ({"worker": worker(lagging=True)}, 1, "1 worker cannot keep up"),
        ({"worker": worker(unverifiable=2)}, 0, "2 books with changes that have not been verified"),
        ({"ingestor": numbered("absent")}, 0, "the venue sends no usable sequence numbers"),
        ({"ingestor": numbered("stood_down")}, 0, "the sequence check has stood down"),
        ({"worker": worker(audit_failing=True)}, 0, "REST audits are failing"),
        *(
            ({"ingestor": numbered(state), "worker": worker(audit_failing=True)}, 1, "books are not being verified")
            for state in ("absent", "observing", "stood_down")
        ),
        ({"discovery": make_report("discovery", alerts=["cannot reach Gamma"])}, 0, "cannot reach Gamma"),
        ({"trader": make_report("trader", not_ready="waiting for Redis")}, 0, "trader is not ready: waiting for Redis"),
    ],
)
def test_each_fault_has_a_level_and_a_reason(governor, changes, level, reason):
    found = health(governor, **changes)
    assert found.level == level
    assert found.reasons[0].startswith(reason)


def test_checks_have_the_weakest_state_of_the_ingestors_that_carry_markets_and_the_totals(governor):
    found = health(
        governor,
        ingestor=numbered("trusted", holes=3, twin_repairs=2),
        second=numbered("observing", "second", holes=1, twin_repairs=1),
        idle=ingestor_report([], "idle", sequence="absent"),
        worker=worker(audits={"level": 5, "failed": 0}, mismatches={"book": 1}),
        other=worker("other", books={}, audits={"level": 2, "behind": 1}, mismatches={"book": 2}),
    )
    assert (found.level, found.reasons) == (0, [])
    assert found.checks == Checks(
        sequence="observing",
        audit="working",
        holes=4,
        twin_repairs=3,
        audits={"level": 7, "failed": 0, "behind": 1},
        mismatches={"book": 3},
    )


def test_checks_are_unknown_without_members_and_in_a_message_that_lacks_them(governor):
    recorded = msgspec.json.decode(b'{"type":"health","source":"sim","sent_us":1,"level":0,"coverage":{}}', type=Health)
    for checks in (recorded.checks, governor.assess(0).health.checks):
        assert (checks.sequence, checks.audit, checks.verifying) == ("unknown", "unknown", False)


def test_a_silent_member_is_missed_and_recovery_waits_a_moment(governor):
    assert [health(governor, now, worker=None if 0 < now < 6 else worker()).level for now in range(10)] == [
        *(0, 0, 0, 0),
        *(4, 4, 4, 4),
        *(0, 0),
    ]


@pytest.mark.parametrize(("heir_at", "levels"), [(0.2, [0, 0, 0]), (9, [0, 0, 4])])
def test_partitions_on_their_way_to_another_worker_count_for_a_moment(governor, heir_at, levels):
    full, empty = {"partitions": [0, 1]}, {"books": {}, "followed_live": []}
    assert health(governor, worker=worker(**full), receiver=worker("receiver", **empty)).level == 0
    found = [
        health(governor, now, worker=worker(**empty), receiver=worker("receiver", **(full if now > heir_at else empty)))
        for now in (0.1, 0.5, 1.5)
    ]
    assert [each.level for each in found] == levels


def test_the_last_worker_has_nobody_to_hand_over_to(governor):
    health(governor, worker=worker(partitions=[0, 1]))
    assert health(governor, 0.1, worker=worker(books={}, followed_live=[])).level == 4


@pytest.mark.parametrize(("old_legs", "levels"), [(1, [0, 0, 3]), (0, [4, 4, 4])])
def test_a_new_shard_has_a_moment_to_connect_while_the_old_ones_work(governor, old_legs, levels):
    health(governor)
    assert governor.planner.shards.split(0, {}, 10)
    ingestor = ingestor_report([shard_report(0, 4, old_legs)])
    assert [health(governor, now, ingestor=ingestor).level for now in (10, 14, 15)] == levels


@pytest.mark.parametrize(("start_ms", "levels"), [(90_000, [0, 0, 0, 1]), (0, [1, 1, 1, 1])])
def test_only_a_window_that_is_not_open_gets_a_moment_to_go_live(governor, start_ms, levels):
    window = make_candidate(9, None, followed=True, series="s", start_ms=start_ms, end_ms=start_ms + 300_000)
    governor.offer(by_id([window]), governor.summary, 0)
    found = [health(governor, now, worker=worker(books={"live": 4, "stale": 1})) for now in range(4)]
    assert [each.level for each in found] == [len(each.followed_not_live) for each in found] == levels


def test_with_no_plan_the_source_is_the_catalogues_and_the_reason_is_given():
    governor = Governor(make_settings(), HOST)
    governor.offer({}, CatalogueSummary("v", "", "sim", markets=5, unmet=("btc-updown-5m",)), 0)
    found = governor.assess(0).health
    assert (found.level, found.source, found.reasons[0]) == (4, "sim", "no market passes the filters")
    assert found.followed_not_live == ["btc-updown-5m"]
