"""`pm.v1.health`, and the reply to `pm.v1.get.status`."""

from typing import Final

from msgspec import Struct, field

HEALTHY: Final = 0
DEGRADED: Final = 1
IMPAIRED: Final = 2
SURVIVAL: Final = 3
"""Detection only: nothing may be executed from this level on."""
OFFLINE: Final = 4
LEVEL_NAMES: Final = ("healthy", "degraded", "impaired", "survival", "offline")

UNKNOWN: Final = "unknown"
STOOD_DOWN: Final = "stood_down"
ABSENT: Final = "absent"
OBSERVING: Final = "observing"
TRUSTED: Final = "trusted"
SEQUENCE_STATES: Final = (STOOD_DOWN, ABSENT, OBSERVING, TRUSTED)
"""The weakest first."""
WORKING: Final = "working"
FAILING: Final = "failing"


class Coverage(Struct, kw_only=True):
    """Counts of markets, except `tokens`."""

    catalogue: int = 0
    eligible: int = 0
    """Followed, or passing the filters."""
    subscribed: int = 0
    live: int = 0
    followed: int = 0
    shed: int = 0
    """Left out because of load, though the limits have room."""
    tokens: int = 0


class Checks(Struct, kw_only=True):
    """Which checks of books are in force. Counts are totals over the running members, each since it started."""

    sequence: str = UNKNOWN
    """The weakest state among the ingestors: `stood_down`, `absent`, `observing` or `trusted`; else `unknown`."""
    audit: str = UNKNOWN
    """The REST audit: `working`, `failing` on some worker, or `unknown`."""
    holes: int = 0
    """Times that the venue's numbers on one socket skipped, went back or changed epoch."""
    twin_repairs: int = 0
    """Holes that cost nothing, because the shard's other socket had the events."""
    audits: dict[str, int] = {}
    """By result: `level`, `behind`, `rest_wrong` or `failed`."""
    mismatches: dict[str, int] = {}
    """Books found wrong, by check: `best_prices`, `book` or `fresh_books`."""
    unverifiable: int = 0
    """Live books that now have had unverified changes for over 60 s."""

    @property
    def verifying(self) -> bool:
        """Whether trusted numbers or REST can verify a book that has changed."""
        return self.sequence == TRUSTED or self.audit == WORKING


class Health(Struct, tag="health", kw_only=True):
    """Sent every second. Silence means unknown."""

    source: str
    sent_us: int
    level: int
    reasons: list[str] = []
    """In plain words, the gravest first. There can be some at level 0."""
    coverage: Coverage
    limited_by: str | None = None
    """What keeps eligible markets out: `max_markets`, `max_subscriptions`, `max_connections` or `load`."""
    followed_not_live: list[str] = []
    """Condition ids, or the name as given for a follow that has no market."""
    venue_lag_ms: float | None = None
    """Our clock less the venue's, on the slowest shard. It includes any clock offset."""
    venue_silence_ms: float | None = None
    """The longest that a shard with live books has had no market data on any socket. Quiet sockets are probed."""
    checks: Checks = field(default_factory=Checks)


class MemberStatus(Struct, kw_only=True):
    service: str
    member: str
    host: str
    http: str
    uptime_secs: float
    cpu: float
    """Cores in use."""
    rss_bytes: int
    not_ready: str | None = None
    alerts: list[str] = []
    shards: list[int] = []
    partitions: list[int] = []
    books: dict[str, int] = {}
    """A worker's, by status."""


class LegStatus(Struct, kw_only=True):
    leg: int
    role: str
    """`member`, `replacement` or `scout`."""
    state: str
    """`dialling`, `opening` (no book yet), `working` or `ailing`."""
    age_secs: float
    tokens: int
    dead_tokens: int
    messages: int
    bytes: int
    parse_errors: int
    races_won: int
    round_trip_ms: float | None


class ShardStatus(Struct, kw_only=True):
    """A planned shard. Without an `owner`, no ingestor reports it."""

    shard: int
    markets: int
    tokens: int
    events_per_sec: float = 0
    owner: str | None = None
    covered: int = 0
    """Markets that a working leg carries."""
    breaker: str | None = None
    legs: list[LegStatus] = []
    reconnects: int = 0
    closes: dict[int, int] = {}
    last_error: str | None = None
    venue_lag_ms: float | None = None


class Decision(Struct, kw_only=True):
    sent_us: int
    action: str
    """`expand`, `contract`, `split` or `hold`."""
    reason: str
    """One word, such as `p95`, `memory` or `cooldown`."""
    detail: str
    budget_tokens: int


class GovernorStatus(Struct, kw_only=True):
    enabled: bool
    budget_tokens: int
    """The most that load allows to be subscribed."""
    limit_tokens: int
    """The most that the configuration allows."""
    p50_ms: float | None = None
    p95_ms: float | None = None
    p99_ms: float | None = None
    events_per_sec: float | None = None
    decisions: list[Decision] = []
    """The latest last. A run of holds for one reason counts once."""


class ClusterStatus(Struct, tag="status", kw_only=True):
    health: Health
    members: list[MemberStatus]
    shards: list[ShardStatus]
    governor: GovernorStatus
    plan_version: int
