"""What `status` and `watch` say of the checks of books."""

import pytest

from polybus.cli.cluster import describe
from polybus.cli.up.screen import Screen
from polybus.cli.watch import draw_checks
from polybus.wire.health import OFFLINE, Checks, ClusterStatus, Coverage, GovernorStatus, Health

COUNTS = {
    "holes": 3,
    "twin_repairs": 2,
    "audits": {"level": 9, "rest_wrong": 1, "failed": 0},
    "mismatches": {"book": 4},
}


@pytest.mark.parametrize(
    ("sequence", "audit", "expected"),
    [
        ("trusted", "working", "sequence numbers, REST audit, best prices, later books"),
        ("stood_down", "working", "REST audit, best prices, later books; sequence numbers: stood down"),
        ("absent", "failing", "best prices, later books; sequence numbers: absent; REST audit: failing"),
    ],
)
def test_both_name_the_checks_in_force_and_give_the_counts(sequence, audit, expected):
    checks = Checks(sequence=sequence, audit=audit, **COUNTS)
    lines = [
        f"checks in force: {expected}",
        "sequence holes: 3, repaired by the twin socket: 2; books found wrong: 4; audits: 9 level, 1 rest wrong",
    ]
    health = Health(source="venue", sent_us=0, level=0, coverage=Coverage(), checks=checks)
    governor = GovernorStatus(enabled=False, budget_tokens=2, limit_tokens=2)
    status = ClusterStatus(health=health, members=[], shards=[], governor=governor, plan_version=1)
    assert [str(part).strip() for part in describe(status)][1:3] == lines
    assert str(draw_checks(checks)).splitlines() == lines


def test_watch_claims_no_check_without_health():
    assert str(draw_checks(Checks())) == "checks in force: unknown"


async def test_the_screen_of_up_never_calls_live_books_offline():
    class Client:
        async def status(self):
            return ClusterStatus(health=health, members=[], shards=[], governor=governor, plan_version=1)

    screen, governor = Screen(None, None), GovernorStatus(enabled=False, budget_tokens=2, limit_tokens=2)
    shown = []
    for level, live in (OFFLINE, 0), (OFFLINE, 45), (0, 45), (OFFLINE, 45):
        coverage, reasons = Coverage(subscribed=45, live=live), ["no socket works"] if level else []
        health = Health(source="sim", sent_us=0, level=level, reasons=reasons, coverage=coverage)
        await screen._ask_status(Client())
        shown.append(str(screen._summary()).partition(",")[0])
    assert shown == [
        "Starting: no socket works",
        "Starting: the first books are live",
        "healthy: 45 of 45 markets live",
        "offline",
    ]
