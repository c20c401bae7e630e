"""What the cluster's members report: the latest state of each, and the load over a check interval."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from polybus.runtime.config import Settings
from polybus.runtime.messages.reports import IngestorLoad, Report, ShardReport, WorkerLoad
from polybus.runtime.service.metrics import quantile_ms

SILENT_SECS = 3.0
TRANSIT_SECS = 1.0
"""A worker reports that it gave partitions away a moment before the new owner reports that it has them."""
WORKING = "working"


class Members:
    """A member that stops reporting is forgotten, and what it owned then shows as missing."""

    def __init__(self) -> None:
        self.reports: dict[str, Report] = {}
        self._reported_at: dict[str, float] = {}
        self._before_handover: dict[str, tuple[WorkerLoad, float]] = {}
        """A worker's last report before it held fewer partitions, and since when it has."""

    def add_report(self, report: Report, now: float) -> None:
        before = self.reports.get(report.member, report).worker
        if before and report.worker and set(before.partitions).difference(report.worker.partitions):
            self._before_handover.setdefault(report.member, (before, now))
        self.reports[report.member], self._reported_at[report.member] = report, now

    def forget_old(self, now: float) -> None:
        for member in [member for member, at in self._reported_at.items() if now - at > SILENT_SECS]:
            del self.reports[member], self._reported_at[member]
        workers = self._reported_workers()
        held = {partition for load in workers.values() for partition in load.partitions}
        self._before_handover = {
            member: (load, at)
            for member, (load, at) in self._before_handover.items()
            if len(workers) > 1 and 0 <= now - at < TRANSIT_SECS and not held.issuperset(load.partitions)
        }

    def has(self, service: str) -> bool:
        return any(report.service == service for report in self.reports.values())

    def workers(self) -> dict[str, WorkerLoad]:
        """One whose partitions are on their way to another still counts as it was before it gave them away."""
        return self._reported_workers() | {member: load for member, (load, _) in self._before_handover.items()}

    def ingestors(self) -> dict[str, IngestorLoad]:
        return {member: report.ingestor for member, report in self.reports.items() if report.ingestor}

    def shards(self) -> dict[int, tuple[str, ShardReport]]:
        """Each with its owner. During a hand-over, that is the one that covers more of it."""
        claims = [(member, shard) for member, load in self.ingestors().items() for shard in load.shards]
        return {claim[1].shard: claim for claim in sorted(claims, key=lambda claim: claim[1].covered)}

    def _reported_workers(self) -> dict[str, WorkerLoad]:
        return {member: report.worker for member, report in self.reports.items() if report.worker}


def working_legs(shard: ShardReport) -> int:
    """A faulty leg counts only if it is all that carries the shard."""
    return max(sum(leg.state == WORKING for leg in shard.legs), min(1, shard.covered))


SLOW_CONSUMER = 1013
RISES = 3
"""Checks in a row at which the venue lag must rise. A new constant delay makes it rise once."""
LEAST_RISE_MS = 10
"""More than clocks drift in a check interval."""


class Quantiles(NamedTuple):
    p50: float
    p95: float
    p99: float


class HostResources(NamedTuple):
    """The machine that the governor runs on. Hosts without limits of their own are taken to be like it."""

    cores: float
    memory_bytes: int


@dataclass(frozen=True)
class Load:
    latency: Quantiles | None = None
    """Of all workers together, in milliseconds."""
    worker_latency: dict[str, Quantiles] = field(default_factory=dict)
    cpu: dict[str, float] = field(default_factory=dict)
    """Each worker's and ingestor's share of its budget, or its host's share if that is larger."""
    memory: dict[str, float] = field(default_factory=dict)
    lagging: frozenset[str] = frozenset()
    """Workers that said that they cannot keep up."""
    growing_lag: frozenset[int] = frozenset()
    slow_consumer: frozenset[int] = frozenset()
    """Shards that the venue closed for not reading."""
    shards: int = 0
    events_per_sec: float | None = None
    complete: bool = False
    """Every shard was carried and nearly every book live, so the figures show the whole load."""


def quantiles(counts: Sequence[int]) -> Quantiles | None:
    return Quantiles(*(quantile_ms(counts, share) or 0 for share in (0.5, 0.95, 0.99))) if any(counts) else None


@dataclass
class _Interval:
    """A member's reports in this interval. Counters run from its start, so the first is the baseline."""

    first: Report
    last: Report
    cpu: list[float] = field(default_factory=list)
    lagging: bool = False
    was_silent: bool = False


@dataclass
class _Lag:
    least: float | None = None
    previous: float | None = None
    before_rising: float = 0
    rises: int = 0

    def close_interval(self) -> float:
        """How much it has grown, if it keeps growing."""
        least, previous, self.least = self.least, self.previous, None
        self.previous = least
        if least is None or previous is None or least - previous < LEAST_RISE_MS:
            self.rises, self.before_rising = 0, least or 0
            return 0
        self.rises += 1
        return least - self.before_rising if self.rises >= RISES else 0


class LoadMeter:
    """`add_report` every report, and `measure` at each check."""

    def __init__(self, settings: Settings, host: HostResources) -> None:
        self._resources, self._host = settings.resources, host
        self._max_growth_ms = settings.governor.scaling.max_lag_growth_ms
        self._seen: dict[str, _Interval] = {}
        self._lags: defaultdict[int, _Lag] = defaultdict(_Lag)
        self._slow: set[int] = set()

    def add_report(self, report: Report) -> None:
        seen = self._seen.setdefault(report.member, _Interval(report, report))
        before = {shard.shard: shard for shard in seen.last.ingestor.shards} if seen.last.ingestor else {}
        for shard in report.ingestor.shards if report.ingestor else ():
            self._add_shard_report(shard, before.get(shard.shard, shard))
        seen.last = report
        seen.cpu.append(report.cpu)
        seen.lagging |= report.worker is not None and report.worker.lagging

    def measure(self, shards: Collection[int], complete: bool) -> Load:
        seen = {member: each for member, each in self._seen.items() if each.cpu}
        silent = {member: each for member, each in self._seen.items() if not each.cpu and not each.was_silent}
        counts = {member: _new_samples(each) for member, each in seen.items() if each.last.worker}
        self._lags = defaultdict(_Lag, {shard: lag for shard, lag in self._lags.items() if shard in shards})
        growth = {shard: lag.close_interval() for shard, lag in self._lags.items()}
        cpu, memory = self._usage(seen)
        load = Load(
            latency=quantiles([sum(bucket) for bucket in zip(*counts.values(), strict=False)]),
            worker_latency={member: found for member, each in counts.items() if (found := quantiles(each))},
            cpu=cpu,
            memory=memory,
            lagging=frozenset(member for member, each in seen.items() if each.lagging),
            growing_lag=frozenset(shard for shard, grown in growth.items() if grown >= self._max_growth_ms),
            slow_consumer=frozenset(self._slow.intersection(shards)),
            shards=len(shards),
            events_per_sec=sum(map(_events_per_sec, seen.values())) if counts else None,
            complete=complete and not any(each.last.worker or each.last.ingestor for each in silent.values()),
        )
        # A member that was too busy to report has the samples that matter most, so its baseline is kept once more.
        self._seen = {
            member: _Interval(each.last, each.last, was_silent=member in silent)
            for member, each in (seen | silent).items()
        }
        self._slow = set()
        return load

    def _add_shard_report(self, shard: ShardReport, before: ShardReport) -> None:
        if shard.closes.get(SLOW_CONSUMER, 0) > before.closes.get(SLOW_CONSUMER, 0):
            self._slow.add(shard.shard)
        if shard.venue_lag_ms is not None:
            lag = self._lags[shard.shard]
            lag.least = shard.venue_lag_ms if lag.least is None else min(lag.least, shard.venue_lag_ms)

    def _usage(self, seen: dict[str, _Interval]) -> tuple[dict[str, float], dict[str, float]]:
        """Services on one host, or in one container, share its budgets. Each can use one core at most."""
        host_cpu, host_memory = defaultdict[str, float](float), defaultdict[str, float](float)
        for each in seen.values():
            host_cpu[each.last.host] += fmean(each.cpu)
            host_memory[each.last.host] += each.last.rss_bytes
        cpu, memory = {}, {}
        for member, each in seen.items():
            if (report := each.last).worker or report.ingestor:
                cores, memory_bytes = self._budgets(report)
                cpu[member] = max(fmean(each.cpu), host_cpu[report.host] / cores if cores else 0)
                if memory_bytes:
                    memory[member] = host_memory[report.host] / memory_bytes
        return cpu, memory

    def _budgets(self, report: Report) -> tuple[float | None, int | None]:
        configured = self._resources.max_memory_mb and self._resources.max_memory_mb * 2**20
        if not self._resources.auto_detect:
            return None, configured
        detected = report.memory_limit_bytes or configured or self._host.memory_bytes
        return report.cpu_limit or self._host.cores, min(detected, configured or detected)


def _new_samples(seen: _Interval) -> list[int]:
    if not seen.first.worker or not seen.last.worker:
        return []
    return [max(0, new - old) for new, old in zip(seen.last.worker.latency, seen.first.worker.latency, strict=False)]


def _events_per_sec(seen: _Interval) -> float:
    secs = seen.last.uptime_secs - seen.first.uptime_secs
    if not seen.first.worker or not seen.last.worker or secs <= 0:
        return 0
    return (seen.last.worker.events - seen.first.worker.events) / secs
