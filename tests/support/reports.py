"""Made-up reports of ingestors and workers."""

from polybus.runtime.messages.reports import IngestorLoad, Report, ShardReport, WorkerLoad
from polybus.wire.health import LegStatus


def make_report(service, member=None, **fields):
    defaults = {"sent_us": 0, "uptime_secs": 0, "http": "", "cpu": 0.05, "rss_bytes": 2**26, "host": member or service}
    return Report(service=service, member=member or service, **defaults | fields)


def shard_report(shard=0, markets=1, legs=2, *, closes=None, error=None, lag_ms=20.0):
    counts = {"tokens": 2 * markets, "dead_tokens": 0, "messages": 1, "bytes": 1, "parse_errors": 0, "races_won": 0}
    working = [
        LegStatus(leg=number, role="member", state="working", age_secs=60, round_trip_ms=20, **counts)
        for number in range(legs)
    ]
    return ShardReport(shard, markets, markets * bool(legs), "closed", working, 0, closes or {}, [], error, lag_ms)


def ingestor_report(
    shards, member=None, *, bookless=(), rates=None, sequence="trusted", holes=0, twin_repairs=0, **fields
):
    load = IngestorLoad(
        shards, 0, 0, {}, list(bookless), rates, sequence=sequence, holes=holes, twin_repairs=twin_repairs
    )
    return make_report("ingestor", member, ingestor=load, **fields)


def worker_report(member=None, load=None, **fields):
    """`load` overrides fields of the `WorkerLoad`."""
    idle = {"partitions": [], "books": {}, "followed_live": [], "unverifiable": 0, "lagging": False, "events": 0}
    return make_report("worker", member, worker=WorkerLoad(**idle | {"latency": []} | (load or {})), **fields)
