"""The degradation level, and the reasons for it in plain words."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from polybus.governor.load import Members, working_legs
from polybus.governor.planner import Planner
from polybus.registry.records import CatalogueSummary
from polybus.wire.books import LIVE, STALE, SUSPECT
from polybus.wire.health import (
    ABSENT,
    DEGRADED,
    FAILING,
    HEALTHY,
    IMPAIRED,
    OFFLINE,
    SEQUENCE_STATES,
    STOOD_DOWN,
    SURVIVAL,
    UNKNOWN,
    WORKING,
    Checks,
    Coverage,
    Health,
)

RECOVERY_SECS = 3.0
ROLLOVER_SECS = 3.0
"""A window that is not open may be this long in coming or going. Otherwise every rollover would count as a fault."""
OPENING_SECS = 5.0
"""A shard that is added to a working plan has this long to connect. The old ones carry its markets meanwhile."""
NOTABLE_LAG_MS = 400
MOSTLY = 0.9
MAX_REASONS = 20
MAX_REASON_LENGTH = 400
MAX_NAMED = 1000

Finding = tuple[int, str]
"""The level that something calls for, and what it is."""


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


@dataclass(frozen=True)
class Assessment:
    health: Health
    followed_not_live: int
    """The message names only the first `MAX_NAMED`."""
    complete: bool
    """Every shard is carried and nearly every book is live."""


class HealthMonitor:
    """The level rises at once. It falls after `RECOVERY_SECS`, so that a flapping socket does not make it flap."""

    def __init__(self, members: Members, planner: Planner, legs_per_shard: int) -> None:
        self._members, self._planner, self._legs = members, planner, legs_per_shard
        self._last_at = dict.fromkeys(range(DEGRADED, OFFLINE + 1), -math.inf)
        self._has_worked = False
        self._rolling_since: dict[str, float] = {}
        self._planned_since: dict[int, float] = {}

    def assess(self, summary: CatalogueSummary, now: float) -> Assessment:
        planner, reported = self._planner, self._members.shards()
        shards = [reported[number][1] for number in planner.shards.shards if number in reported]
        coverage = Coverage(
            catalogue=summary.markets,
            eligible=summary.eligible,
            subscribed=len(planner.held),
            live=self._live(),
            followed=len(planner.followed),
            shed=planner.selection.shed_markets,
            tokens=sum(shard.tokens for shard in planner.shards.shards.values()),
        )
        live = {market for load in self._members.workers().values() for market in load.followed_live}
        waiting = [market for market in planner.followed if market not in live]
        rolling = self._rolling(waiting, now)
        not_live = [*summary.unmet, *(market for market in waiting if market not in rolling)]
        lag = max((shard.venue_lag_ms for shard in shards if shard.venue_lag_ms is not None), default=None)
        books = self._books(coverage, len(not_live), len(rolling))
        sockets, checks = self._sockets(self._due_shards(now), summary), self._checks()
        findings = [*sockets, *books, *_weak_checks(checks), *self._services()]
        if lag is not None and abs(lag) >= NOTABLE_LAG_MS:
            findings.append((HEALTHY, f"the venue lag is {lag:.0f} ms, from network delay or a clock offset"))
        level = self._level(findings, now)
        reasons = dict.fromkeys(text[:MAX_REASON_LENGTH] for _, text in sorted(findings, key=lambda each: -each[0]))
        first = next(iter(planner.held.values()), None)
        health = Health(
            source=first.record.source if first else summary.source or "venue",
            sent_us=int(now * 1e6),
            level=level,
            reasons=list(reasons)[:MAX_REASONS],
            coverage=coverage,
            limited_by=planner.selection.choice.limited_by,
            followed_not_live=not_live[:MAX_NAMED],
            venue_lag_ms=lag,
            venue_silence_ms=max((shard.silence_ms for shard in shards if shard.silence_ms is not None), default=None),
            checks=checks,
        )
        carried = sum(map(bool, map(working_legs, shards))) == len(planner.shards.shards)
        bookless = sum(len(load.bookless) for load in self._members.ingestors().values())
        return Assessment(health, len(not_live), carried and coverage.live + bookless >= MOSTLY * coverage.subscribed)

    def _level(self, findings: list[Finding], now: float) -> int:
        level = max((level for level, _ in findings), default=HEALTHY)
        if self._has_worked and level > HEALTHY:  # starting up is nothing to recover from
            self._last_at[level] = now
        self._has_worked |= level == HEALTHY
        recent = max((each for each, at in self._last_at.items() if 0 <= now - at < RECOVERY_SECS), default=HEALTHY)
        if recent > level:
            findings.append((recent, f"recovering from level {recent}"))
        return max(level, recent)

    def _rolling(self, not_live: list[str], now: float) -> set[str]:
        records = (self._planner.held[market].record for market in not_live if market in self._planner.held)
        shut = (each for each in records if each.series and not (each.start_ms or 0) <= 1000 * now < (each.end_ms or 0))
        self._rolling_since = {each.market: self._rolling_since.get(each.market, now) for each in shut}
        return {market for market, since in self._rolling_since.items() if now - since < ROLLOVER_SECS}

    def _live(self) -> int:
        """Takes the lower count: two workers report a book during a handover, and a dead one's report lingers."""
        books = _totals(load.books for load in self._members.workers().values())
        return max(0, min(books[LIVE], len(self._planner.held) - books[STALE] - books[SUSPECT]))

    def _due_shards(self, now: float) -> list[int]:
        """The planned shards, less those that are still opening. Otherwise every split would count as an outage."""
        legs = {number: working_legs(shard) for number, (_, shard) in self._members.shards().items()}
        self._planned_since = {number: self._planned_since.get(number, now) for number in self._planner.shards.shards}
        young = {number for number, since in self._planned_since.items() if 0 <= now - since < OPENING_SECS}
        if not any(legs.get(number) for number in self._planned_since.keys() - young):
            return list(self._planned_since)
        return [number for number in self._planned_since if number not in young or legs.get(number, 0) >= self._legs]

    def _sockets(self, planned: list[int], summary: CatalogueSummary) -> Iterator[Finding]:
        reported = self._members.shards()
        if not planned:
            none_pass = summary.markets and not summary.eligible
            yield OFFLINE, "no market passes the filters" if none_pass else "no market is subscribed yet"
            return
        shards = [reported[number][1] for number in planned if number in reported]
        legs = [min(self._legs, working_legs(shard)) for shard in shards]
        working, expected, down = sum(legs), self._legs * len(planned), len(planned) - sum(map(bool, legs))
        error = next((shard.last_error for shard in shards if shard.last_error), None)
        if not working:
            if error:
                yield OFFLINE, f"cannot reach the venue: {error}"
            else:
                yield OFFLINE, "no socket is working" if self._members.ingestors() else "no ingestor is reporting"
            return
        # A lone shard that is down to one of its two legs has lost no more than its spare.
        if working == 1 and (down or expected > 2):
            yield SURVIVAL, f"only one of {expected} sockets is working: detection only, no execution"
        elif working < expected:
            yield (
                DEGRADED,
                f"{working} of {expected} sockets are working" + (f"; the last error: {error}" * bool(error)),
            )
        if down:
            yield IMPAIRED if 2 * down >= len(planned) else DEGRADED, f"{down} of {len(planned)} shards are down"
        if len(shards) < len(planned):
            yield DEGRADED, f"no ingestor reports {_count(len(planned) - len(shards), 'shard')}"

    def _books(self, coverage: Coverage, followed_not_live: int, rolling: int) -> Iterator[Finding]:
        live, subscribed, workers = coverage.live, coverage.subscribed, self._members.workers().values()
        if subscribed and not workers:
            yield OFFLINE, "no worker is reporting"
        elif live + rolling < subscribed or (subscribed and not live):
            level = OFFLINE if not live else IMPAIRED if 2 * live < subscribed else DEGRADED
            yield level, f"{live} of {subscribed} books are live"
        if followed_not_live:
            yield DEGRADED, f"{_count(followed_not_live, 'followed market')} not live"
        if coverage.shed:
            level = IMPAIRED if coverage.shed >= 3 * subscribed else DEGRADED
            yield level, f"{_count(coverage.shed, 'market')} shed because of load"
        if lagging := sum(load.lagging for load in workers):
            yield DEGRADED, f"{_count(lagging, 'worker')} cannot keep up"
        if bookless := sum(len(load.bookless) for load in self._members.ingestors().values()):
            yield HEALTHY, f"the venue sends no book for {_count(bookless, 'market')}"

    def _checks(self) -> Checks:
        """An ingestor that carries no market sees no numbers, and so does not count towards their state."""
        ingestors, workers = self._members.ingestors().values(), self._members.workers().values()
        states = {load.sequence for load in ingestors if any(shard.covered for shard in load.shards)}
        return Checks(
            sequence=next((state for state in SEQUENCE_STATES if state in states), UNKNOWN),
            audit=FAILING if any(load.audit_failing for load in workers) else WORKING if workers else UNKNOWN,
            holes=sum(load.holes for load in ingestors),
            twin_repairs=sum(load.twin_repairs for load in ingestors),
            audits=_totals(load.audits for load in workers),
            mismatches=_totals(load.mismatches for load in workers),
            unverifiable=sum(load.unverifiable for load in workers),
        )

    def _services(self) -> Iterator[Finding]:
        if not self._members.has("discovery"):
            yield DEGRADED, "discovery is not reporting, so closures and new markets go unnoticed"
        for report in self._members.reports.values():
            yield from ((HEALTHY, alert) for alert in report.alerts)
            if report.not_ready and report.not_ready not in (*report.alerts, "stopping"):
                yield HEALTHY, f"{report.service} is not ready: {report.not_ready}"


def _totals(counts: Iterable[Mapping[str, int]]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for each in counts:
        totals.update(each)
    return totals


def _weak_checks(checks: Checks) -> Iterator[Finding]:
    if checks.audit == FAILING and checks.verifying:
        yield HEALTHY, "REST audits are failing, so a loss that skips no sequence number is found later"
    elif checks.audit == FAILING:
        yield DEGRADED, "books are not being verified: REST audits are failing, and no sequence numbers are trusted"
    if checks.sequence == STOOD_DOWN:
        yield HEALTHY, "the sequence check has stood down: the venue's numbers skip more often than losses explain"
    elif checks.sequence == ABSENT:
        yield HEALTHY, "the venue sends no usable sequence numbers, so books are checked by content alone"
    if checks.unverifiable:
        yield HEALTHY, f"{_count(checks.unverifiable, 'book')} with changes that have not been verified for a minute"
