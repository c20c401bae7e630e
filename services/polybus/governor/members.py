"""The latest report of every member of the cluster."""

from polybus.runtime.reports import IngestorLoad, Report, ShardReport, WorkerLoad

SILENT_SECS = 3.0
WORKING = "working"


class Members:
    """A member that stops reporting is forgotten, and what it owned then shows as missing."""

    def __init__(self) -> None:
        self.reports: dict[str, Report] = {}
        self._heard_at: dict[str, float] = {}

    def hear(self, report: Report, now: float) -> None:
        self.reports[report.member], self._heard_at[report.member] = report, now

    def forget_silent(self, now: float) -> None:
        for member in [member for member, at in self._heard_at.items() if now - at > SILENT_SECS]:
            del self.reports[member], self._heard_at[member]

    def has(self, service: str) -> bool:
        return any(report.service == service for report in self.reports.values())

    def workers(self) -> dict[str, WorkerLoad]:
        return {member: report.worker for member, report in self.reports.items() if report.worker}

    def ingestors(self) -> dict[str, IngestorLoad]:
        return {member: report.ingestor for member, report in self.reports.items() if report.ingestor}

    def shards(self) -> dict[int, tuple[str, ShardReport]]:
        """Each with its owner. During a hand-over, that is the one that covers more of it."""
        claims = [(member, shard) for member, load in self.ingestors().items() for shard in load.shards]
        return {claim[1].shard: claim for claim in sorted(claims, key=lambda claim: claim[1].covered)}


def working_legs(shard: ShardReport) -> int:
    """An ailing leg counts only if it is all that carries the shard."""
    return max(sum(leg.state == WORKING for leg in shard.legs), min(1, shard.covered))
