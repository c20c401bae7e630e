"""The latest report of every member of the cluster."""

from polybus.runtime.messages.reports import IngestorLoad, Report, ShardReport, WorkerLoad

SILENT_SECS = 3.0
TRANSIT_SECS = 1.0
"""A worker reports that it gave partitions away a moment before their heir reports that it has them."""
WORKING = "working"


class Members:
    """A member that stops reporting is forgotten, and what it owned then shows as missing."""

    def __init__(self) -> None:
        self.reports: dict[str, Report] = {}
        self._heard_at: dict[str, float] = {}
        self._gave_away: dict[str, tuple[WorkerLoad, float]] = {}
        """A worker's last report before it held fewer partitions, and since when it has."""

    def hear(self, report: Report, now: float) -> None:
        before = self.reports.get(report.member, report).worker
        if before and report.worker and set(before.partitions).difference(report.worker.partitions):
            self._gave_away.setdefault(report.member, (before, now))
        self.reports[report.member], self._heard_at[report.member] = report, now

    def forget_old(self, now: float) -> None:
        for member in [member for member, at in self._heard_at.items() if now - at > SILENT_SECS]:
            del self.reports[member], self._heard_at[member]
        workers = self._reported_workers()
        held = {partition for load in workers.values() for partition in load.partitions}
        self._gave_away = {
            member: (load, at)
            for member, (load, at) in self._gave_away.items()
            if len(workers) > 1 and 0 <= now - at < TRANSIT_SECS and not held.issuperset(load.partitions)
        }

    def has(self, service: str) -> bool:
        return any(report.service == service for report in self.reports.values())

    def workers(self) -> dict[str, WorkerLoad]:
        """One whose partitions are on their way to another still counts as it was before it gave them away."""
        return self._reported_workers() | {member: load for member, (load, _) in self._gave_away.items()}

    def ingestors(self) -> dict[str, IngestorLoad]:
        return {member: report.ingestor for member, report in self.reports.items() if report.ingestor}

    def shards(self) -> dict[int, tuple[str, ShardReport]]:
        """Each with its owner. During a hand-over, that is the one that covers more of it."""
        claims = [(member, shard) for member, load in self.ingestors().items() for shard in load.shards]
        return {claim[1].shard: claim for claim in sorted(claims, key=lambda claim: claim[1].covered)}

    def _reported_workers(self) -> dict[str, WorkerLoad]:
        return {member: report.worker for member, report in self.reports.items() if report.worker}


def working_legs(shard: ShardReport) -> int:
    """An ailing leg counts only if it is all that carries the shard."""
    return max(sum(leg.state == WORKING for leg in shard.legs), min(1, shard.covered))
