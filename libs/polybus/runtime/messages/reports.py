"""What every service tells the governor, once a second, on `polybus.report.<service>` as JSON."""

from collections import Counter, defaultdict

from msgspec import Struct

from polybus.wire.health import LegStatus

SUBJECT = "polybus.report"
INTERVAL_SECS = 1.0
NOTICES = "polybus.notice"
"""Carries `polybus.exchange.stream.Notice`, as JSON, to discovery."""


class Close(Struct):
    code: int
    uptime_secs: float
    token_added: bool
    """A token was added in the socket's last minute, which has been seen to precede 1006."""


class ShardReport(Struct):
    shard: int
    markets: int
    """Those whose stream this ingestor publishes, or is about to."""
    covered: int
    """Of those, the ones that a working leg carries."""
    breaker: str
    """`closed`, `open` or `half_open`."""
    legs: list[LegStatus]
    reconnects: int
    closes: dict[int, int]
    """By code, since the ingestor took the shard."""
    last_closes: list[Close]
    last_error: str | None
    """Why the latest dial failed, until one succeeds."""
    venue_lag_ms: float | None
    """Our clock less the venue's timestamp, at its least in the last second. It includes any clock offset."""
    silence_ms: float | None = None
    """Since market data last came on a leg that carries a market."""


class IngestorLoad(Struct):
    shards: list[ShardReport]
    events: int
    duplicates: int
    recycles: dict[str, int]
    """`started`, `completed`, `failed` and `markets_moved`."""
    bookless: list[str]
    rates: dict[str, float] | None = None
    """Events a second of each market that had any; present in every fifth report."""
    sequence: str = "absent"
    """The state of the check of the venue's numbers: `absent`, `observing`, `trusted` or `stood_down`."""
    holes: int = 0
    """Times that one socket's numbers skipped, went back or changed epoch, since the start."""
    twin_repairs: int = 0
    """Holes that cost nothing because the other socket had the events, since the start."""


class WorkerLoad(Struct):
    partitions: list[int]
    books: dict[str, int]
    """By status."""
    followed_live: list[str]
    unverifiable: int
    """Live books that have had unverified changes for over 60 s."""
    lagging: bool
    events: int
    latency: list[int]
    """From our receipt to our publish, since the start, in the buckets of `metrics.Latency`."""
    audits: dict[str, int] = {}
    """REST audits since the start, by result: `level`, `behind`, `rest_wrong` or `failed`."""
    audit_failing: bool = False
    """The last three REST requests failed."""
    mismatches: dict[str, int] = {}
    """Books found wrong since the start, by check: `best_prices`, `book` or `fresh_books`."""


class Report(Struct, kw_only=True):
    service: str
    member: str
    sent_us: int
    uptime_secs: float
    http: str
    cpu: float
    """Cores in use since the last report."""
    rss_bytes: int
    cpu_limit: float | None = None
    """Cores that the member's cgroup allows."""
    memory_limit_bytes: int | None = None
    host: str = ""
    venue: str = ""
    """The venue's hosts, as this member is configured."""
    not_ready: str | None = None
    alerts: list[str] = []
    """Troubles that belong in `pm.v1.health`."""
    ingestor: IngestorLoad | None = None
    worker: WorkerLoad | None = None


class TrafficMeter:
    """Call `take` regularly: it is what bounds the memory."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._samples: Counter[str] = Counter()

    def hear(self, report: Report) -> None:
        load = report.ingestor
        # Without a working socket, silence says nothing about the markets.
        if load is None or load.rates is None or not any(shard.covered for shard in load.shards):
            return
        self._samples[report.member] += 1
        sums = self._sums[report.member]
        for market, rate in load.rates.items():
            sums[market] += rate

    def take(self) -> dict[str, float] | None:
        """Events a second since the last call, for markets that had any; None if nothing was reported."""
        if not self._samples:
            return None
        rates: dict[str, float] = {}
        for member, sums in self._sums.items():
            samples = self._samples[member]
            for market, total in sums.items():  # two ingestors report a market while it is handed over
                rates[market] = max(total / samples, rates.get(market, 0))
        self._sums.clear()
        self._samples.clear()
        return rates
