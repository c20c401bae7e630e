"""What an ingestor tells the governor, Prometheus and `/stats`."""

from collections import Counter

from polybus.exchange import sequence
from polybus.ingestor.node import Ingestor
from polybus.runtime.messages.reports import IngestorLoad, Report
from polybus.runtime.service.metrics import Metrics
from polybus.wire.health import LegStatus

RATES_EVERY = 5


class IngestorTelemetry:
    def __init__(self, ingestor: Ingestor) -> None:
        self._ingestor, self._counts = ingestor, ingestor.counts
        self.load = IngestorLoad([], 0, 0, {}, [])
        """As last reported."""
        self._reports = 0
        self._rated_at = ingestor.clock.now()

    def extend(self, report: Report) -> None:
        markets, counts, rule = self._ingestor.markets, self._counts, self._ingestor.rule
        self._reports += 1
        self.load = report.ingestor = IngestorLoad(
            shards=[shard.report(markets.now) for _, shard in sorted(markets.shards.items())],
            events=counts.events,
            duplicates=counts.duplicates,
            recycles=dict(self._ingestor.pool.recycles),
            bookless=[stream.id for stream in markets.streams.values() if stream.bookless],
            sequence=rule.state,
            holes=rule.holes.total(),
            twin_repairs=counts.twin_repairs,
            rates=None if self._reports % RATES_EVERY else self._take_rates(),
        )

    def not_ready(self) -> str | None:
        ingestor = self._ingestor
        if ingestor.member.members is None and not ingestor.markets.streams:
            return "joining the cluster"
        if not ingestor.markets.plan.version:
            return "waiting for the governor's plan"
        shards = self.load.shards
        if shards and not any(shard.covered for shard in shards):
            error = next((shard.last_error for shard in shards if shard.last_error), None)
            return f"cannot connect to the venue: {error}" if error else "no working connection to the venue"
        return None

    def export(self, metrics: Metrics) -> None:
        counts, ingestor, pool = self._counts, self._ingestor, self._ingestor.pool
        counter, gauge = metrics.counter, metrics.gauge
        counter("ingestor_frames", "Frames received on all legs", lambda: counts.frames)
        counter("ingestor_bytes", "Bytes received on all legs", lambda: counts.bytes)
        counter("ingestor_events", "First copies of venue events", lambda: counts.events)
        counter("ingestor_duplicates", "Later copies of venue events", lambda: counts.duplicates)
        counter("ingestor_trades", "Trades published", lambda: counts.trades)
        counter("ingestor_unwanted", "Events of markets that we had unsubscribed", lambda: counts.unwanted)
        counter("ingestor_parse_errors", "Frames or events that could not be read", lambda: counts.parse_errors)
        counter("ingestor_probes", "Silent legs probed", lambda: ingestor.queue.probes)
        counter("ingestor_dials", "Dials", lambda: pool.dials, "result")
        counter("ingestor_closes", "Sockets closed, by code; `ours` if we closed it", lambda: pool.closes, "code")
        counter("ingestor_recycles", "Replacements of legs", self._recycles, "result")
        counter("ingestor_markets_moved", "Markets moved by replacements", lambda: pool.recycles["markets_moved"])
        counter("ingestor_resyncs", "Fresh books fetched", lambda: counts.resyncs, "cause")
        counter(
            "ingestor_sequence_holes", "Holes in one socket's sequence numbers", lambda: ingestor.rule.holes, "kind"
        )
        counter("ingestor_twin_repairs", "Holes that another socket covered", lambda: counts.twin_repairs)
        gauge("ingestor_sequence_check", "1 for the state of the sequence check", self._sequence_check, "state")
        gauge("ingestor_books_in_flight", "Markets whose opening books are awaited", lambda: ingestor.queue.in_flight)
        gauge("ingestor_shards", "Shards with sockets here", lambda: len(self.load.shards))
        gauge("ingestor_markets", "Markets, by whether a working leg carries them", self._markets, "state")
        gauge("ingestor_legs", "Sockets", self._legs_by_state, "state")
        gauge("ingestor_breakers", "Shards, by the state of their circuit breaker", self._breakers, "state")
        gauge("ingestor_round_trip_seconds", "The slowest leg's last PING", self._round_trip)
        gauge("ingestor_venue_lag_seconds", "The worst shard's lag behind the venue's timestamps", self._venue_lag)
        gauge("ingestor_dedup_entries", "Trades and lifecycle events remembered", lambda: len(ingestor.recent))
        ingestor.member.export(metrics)
        metrics.latency({"ingest": counts.latency})

    def _take_rates(self) -> dict[str, float]:
        now = self._ingestor.clock.now()
        secs, self._rated_at = max(now - self._rated_at, 1), now
        rates = {}
        for stream in self._ingestor.markets.streams.values():
            if stream.events:
                rates[stream.id], stream.events = round(stream.events / secs, 2), 0
        return rates

    def _sequence_check(self) -> dict[str, bool]:
        return {state: state == self._ingestor.rule.state for state in sequence.STATES}

    def _legs(self) -> list[LegStatus]:
        return [leg for shard in self.load.shards for leg in shard.legs]

    def _recycles(self) -> dict[str, int]:
        return {result: self._ingestor.pool.recycles[result] for result in ("started", "completed", "failed")}

    def _markets(self) -> dict[str, int]:
        covered, bookless = sum(shard.covered for shard in self.load.shards), len(self.load.bookless)
        uncovered = sum(shard.markets for shard in self.load.shards) - covered - bookless
        return {"covered": covered, "uncovered": max(uncovered, 0), "bookless": bookless}

    def _legs_by_state(self) -> dict[str, int]:
        found = Counter(leg.state for leg in self._legs())
        return {state: found[state] for state in ("dialling", "opening", "working", "ailing")}

    def _breakers(self) -> dict[str, int]:
        found = Counter(shard.breaker for shard in self.load.shards)
        return {state: found[state] for state in ("closed", "open", "half_open")}

    def _round_trip(self) -> float:
        return max((leg.round_trip_ms or 0 for leg in self._legs()), default=0) / 1000

    def _venue_lag(self) -> float:
        lags = (shard.venue_lag_ms for shard in self.load.shards if shard.venue_lag_ms is not None)
        return max(lags, default=0) / 1000
