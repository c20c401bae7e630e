"""The governor's view of the cluster, as the reply to `get.status` and as metrics."""

from collections import Counter
from collections.abc import Callable, Mapping

import msgspec

from polybus.governor.governor import Governor
from polybus.governor.health import Assessment
from polybus.governor.shards import PlannedShard
from polybus.registry.leadership import Leadership
from polybus.registry.records import LIMITS
from polybus.runtime.messages.reports import Report, ShardReport
from polybus.runtime.service.runner import Service
from polybus.wire.health import ClusterStatus, GovernorStatus, Health, MemberStatus, ShardStatus

ROLES = ("discovery", "governor", "ingestor", "worker", "prices", "trader", "bots", "notify", "recorder", "gateway")
COVERAGE = ("catalogue", "eligible", "subscribed", "live", "followed", "shed")


def cluster_status(governor: Governor, health: Health, enabled: bool, plan_version: int) -> ClusterStatus:
    selection, latency, reported = governor.planner.selection, governor.load.latency, governor.members.shards()
    shards = sorted(governor.planner.shards.shards.items())
    return ClusterStatus(
        health=health,
        members=[_member(report) for _, report in sorted(governor.members.reports.items())],
        shards=[_shard(number, shard, reported.get(number), governor.traffic.latest) for number, shard in shards],
        governor=GovernorStatus(
            enabled=enabled,
            budget_tokens=selection.budget_tokens,
            limit_tokens=selection.limit_tokens,
            p50_ms=latency.p50 if latency else None,
            p95_ms=latency.p95 if latency else None,
            p99_ms=latency.p99 if latency else None,
            events_per_sec=governor.load.events_per_sec,
            decisions=list(governor.decisions),
        ),
        plan_version=plan_version,
    )


def _member(report: Report) -> MemberStatus:
    member = msgspec.convert(report, MemberStatus, from_attributes=True)
    if report.ingestor:
        member.shards = sorted(shard.shard for shard in report.ingestor.shards)
    if report.worker:
        member.partitions, member.books = report.worker.partitions, report.worker.books
    return member


def _shard(
    number: int, shard: PlannedShard, claim: tuple[str, ShardReport] | None, rates: Mapping[str, float]
) -> ShardStatus:
    reported = msgspec.structs.asdict(claim[1]) | {"owner": claim[0]} if claim else {}
    planned = {"shard": number, "markets": len(shard.markets), "tokens": shard.tokens}
    traffic = {"events_per_sec": round(sum(rates.get(stream, 0) for stream in shard.streams()), 1)}
    return msgspec.convert(reported | planned | traffic, ShardStatus, from_attributes=True)


def export(service: Service, leadership: Leadership, governor: Governor, latest: Callable[[], Assessment]) -> None:
    gauge, planner, settings = leadership.gauge, governor.planner, service.settings
    targets, resources = settings.governor.latency, settings.resources

    def members() -> dict[str, int]:
        counts = Counter(report.service for report in governor.members.reports.values())
        return {role: counts[role] for role in ROLES}

    def usage() -> dict[str, float]:
        shares = {"cpu": governor.load.cpu, "memory": governor.load.memory}
        return {resource: max(members.values()) for resource, members in shares.items() if members}

    def health() -> Health:
        return latest().health

    gauge("health_level", "0 healthy, 1 degraded, 2 impaired, 3 survival, 4 offline", lambda: health().level)
    gauge("coverage_markets", "Markets", lambda: {kind: getattr(health().coverage, kind) for kind in COVERAGE}, "kind")
    gauge("subscribed_tokens", "Tokens in the plan", lambda: health().coverage.tokens)
    gauge("followed_not_live", "Follows without a live book", lambda: latest().followed_not_live)
    gauge(
        "limited_by", "What keeps markets out", lambda: {each: each == health().limited_by for each in LIMITS}, "limit"
    )
    gauge("planned_shards", "Shards in the plan", lambda: len(planner.shards.shards))
    gauge("members", "Members that are reporting", members, "role")
    gauge("governor_budget_tokens", "Tokens that load allows", lambda: planner.selection.budget_tokens)
    gauge("governor_limit_tokens", "Tokens that the configuration allows", lambda: planner.selection.limit_tokens)
    gauge(
        "governor_latency_ms",
        "From receipt to publish, over the last check interval",
        lambda: governor.load.latency._asdict() if governor.load.latency else {},
        "quantile",
    )
    gauge(
        "governor_latency_target_ms",
        "The targets for that latency",
        lambda: {"p50": targets.target_p50_ms, "p95": targets.target_p95_ms, "p99": targets.target_p99_ms},
        "quantile",
    )
    gauge("governor_events_per_second", "Handled by all workers", lambda: governor.load.events_per_sec or 0)
    gauge("governor_resource_usage", "The largest share of its budget that a member uses", usage, "resource")
    gauge(
        "governor_resource_target",
        "The share above which markets are shed",
        lambda: {"cpu": resources.cpu_usage_target, "memory": resources.memory_usage_target},
        "resource",
    )
    service.metrics.counter("plan_moves", "Markets moved between shards", lambda: planner.moves)
    service.metrics.counter("governor_decisions", "Decisions taken", lambda: governor.decided, "action", "reason")
