"""What a worker gives each of its markets: a way to publish, the time, its counters and its timers."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from polybus.book import MarketView
from polybus.exchange.stream import Codec
from polybus.runtime.service.metrics import Latency, zeros
from polybus.wire.books import STATUSES, BookMessage
from polybus.worker.timers import ResyncTimers


class Observer(Protocol):
    """Reacts to books, and never raises."""

    wants_messages: bool
    """Whether to call `published`."""

    def published(self, view: MarketView, message: BookMessage) -> None: ...
    def changed(self, views: Iterable[MarketView], recv_us: int) -> None: ...
    def removed(self, view: MarketView) -> None: ...
    def tick(self) -> None: ...


@dataclass(slots=True)
class WorkerCounts:
    """What a worker has done since it started, and how many books it has in each status."""

    events: int = 0
    updates: int = 0
    snapshots: int = 0
    tops: int = 0
    gaps: int = 0
    bad_events: int = 0
    resyncs: int = 0
    books: Counter[str] = field(default_factory=lambda: zeros(*STATUSES))
    checks: Counter[str] = field(default_factory=lambda: zeros("match", "mismatch"))
    mismatches: Counter[str] = field(default_factory=lambda: zeros("best_prices", "book", "fresh_books"))
    audits: Counter[str] = field(default_factory=lambda: zeros("level", "behind", "rest_wrong", "failed"))
    feed_faults: Counter[str] = field(default_factory=lambda: zeros("gap", "silence", "lag", "error"))
    requests: Counter[str] = field(default_factory=lambda: zeros("answered", "refused"))
    total: Latency = field(default_factory=Latency)
    """From the ingestor's receipt of an event to our publishing it."""
    batch: Latency = field(default_factory=Latency)


@dataclass(slots=True)
class WorkerContext:
    codec: Codec
    publish: Callable[[str, bytes], None]
    wall_us: Callable[[], int]
    new_epoch: Callable[[int], int]
    """Returns one that is larger than its argument, and than any that we know of."""
    observer: Observer
    now: float
    """When the present batch or tick began."""
    counts: WorkerCounts = field(default_factory=WorkerCounts)
    resyncs: ResyncTimers = field(default_factory=ResyncTimers)
    unchecked: dict[str, float] = field(default_factory=dict)
    """Markets with changes that nothing has verified, and since when no more of them has been."""
    urgent: dict[str, None] = field(default_factory=dict)
    """Markets that are to be audited at once."""
    in_burst: dict[str, float] = field(default_factory=dict)
    """Markets that lack a stated best price, and since when. The rest of their burst may bring it."""
