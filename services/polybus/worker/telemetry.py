"""What a worker tells the governor, Prometheus and `/stats`."""

from polybus.runtime.messages.reports import WorkerLoad
from polybus.runtime.service.metrics import Metrics, quantile_ms
from polybus.wire.books import LIVE
from polybus.worker.node import Worker

LAGGING_SECS = 2.0
UNVERIFIABLE_SECS = 60.0


def is_lagging(worker: Worker) -> bool:
    return worker.clock.now() - worker.reader.late_at < LAGGING_SECS


def unverifiable(worker: Worker) -> int:
    return sum(worker.context.now - since > UNVERIFIABLE_SECS for since in worker.context.unchecked.values())


def load(worker: Worker) -> WorkerLoad:
    counts, markets = worker.context.counts, worker.markets
    followed = (markets.get(key) for key in worker.partitions.plan.followed)
    return WorkerLoad(
        partitions=sorted(map(int, worker.member.handover.held)),
        books=dict(counts.books),
        followed_live=[market.market for market in followed if market and market.status == LIVE],
        unverifiable=unverifiable(worker),
        audits=dict(counts.audits),
        audit_failing=worker.auditor.is_failing,
        mismatches=dict(counts.mismatches),
        lagging=is_lagging(worker),
        events=counts.events,
        latency=list(counts.total.counts),
    )


def stats(worker: Worker) -> dict[str, object]:
    counts = worker.context.counts
    return {
        "partitions": sorted(map(int, worker.member.handover.held)),
        "books": counts.books,
        "events": counts.events,
        "hash_checks": counts.checks,
        "mismatches": counts.mismatches,
        "audits": counts.audits,
        "resyncs": counts.resyncs,
        "gaps": counts.gaps,
        "latency_ms": {f"p{share}": quantile_ms(counts.total.counts, share / 100) for share in (50, 95, 99)},
    }


def not_ready(worker: Worker) -> str | None:
    if worker.member.members is None:
        return "joining the cluster"
    if not worker.partitions.plan.version and not worker.markets:
        return "waiting for the governor's plan"
    return "cannot keep up with the feed" if is_lagging(worker) else None


def export(worker: Worker, metrics: Metrics) -> None:
    context, counts = worker.context, worker.context.counts
    counter, gauge = metrics.counter, metrics.gauge
    counter("worker_events", "Records received from ingestors", lambda: counts.events)
    counter(
        "worker_published",
        "Messages published, `status` aside",
        lambda: {"update": counts.updates, "snapshot": counts.snapshots, "top": counts.tops},
        "type",
    )
    counter("worker_gaps", "Gaps announced", lambda: counts.gaps)
    counter("worker_bad_events", "Book events refused", lambda: counts.bad_events)
    counter("worker_hash_checks", "Books compared in full with the venue's", lambda: counts.checks, "result")
    counter("worker_mismatches", "Live books found wrong", lambda: counts.mismatches, "check")
    counter("ingestor_audits", "Markets compared with REST", lambda: counts.audits, "result")
    counter("worker_resync_requests", "Requests for a market's fresh books", lambda: counts.resyncs)
    counter("worker_feed_faults", "Times that a partition's books went stale", lambda: counts.feed_faults, "kind")
    counter("worker_requests", "Requests for a book or a top", lambda: counts.requests, "result")
    gauge("worker_books", "Markets", lambda: counts.books, "status")
    gauge("worker_partitions", "Partitions held", lambda: len(worker.member.handover.held))
    gauge("worker_unverifiable", "Books with changes unverified for over a minute", lambda: unverifiable(worker))
    gauge("worker_unchecked", "Books with changes that are not verified yet", lambda: len(context.unchecked))
    gauge("worker_backlog_seconds", "How long the latest batch of the feed waited", lambda: worker.reader.backlog_secs)
    gauge("worker_lagging", "Whether the feed comes too late to be shown", lambda: is_lagging(worker))
    worker.member.export(metrics)
    metrics.latency({"apply": counts.batch, "total": counts.total})
