"""What all of a worker's markets share."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from polybus.book import MarketView
from polybus.exchange.protocol import Exchange
from polybus.runtime.ports import Clock
from polybus.runtime.service.metrics import Latency, zeros
from polybus.wire.books import STATUSES, BookMessage

if TYPE_CHECKING:
    from polybus.worker.market import MarketState


class Observer(Protocol):
    """Reacts to books, and never raises."""

    wants_messages: bool
    """Whether to call `published`."""

    def published(self, view: MarketView, message: BookMessage) -> None: ...
    def changed(self, views: Iterable[MarketView], recv_us: int) -> None: ...
    def removed(self, view: MarketView) -> None: ...
    def tick(self) -> None: ...


@dataclass(slots=True)
class Counts:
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
    feed_faults: Counter[str] = field(default_factory=lambda: zeros("gap", "silence", "lag", "error"))
    mismatches: Counter[str] = field(default_factory=lambda: zeros("best_prices", "book", "fresh_books"))
    audits: Counter[str] = field(default_factory=lambda: zeros("level", "behind", "rest_wrong", "failed"))
    requests: Counter[str] = field(default_factory=lambda: zeros("answered", "refused"))
    total: Latency = field(default_factory=Latency)
    """From the ingestor's receipt of an event to our publishing it."""
    batch: Latency = field(default_factory=Latency)


class Desk:
    def __init__(
        self,
        exchange: Exchange,
        publish: Callable[[str, bytes], None],
        clock: Clock,
        observer: Observer,
        new_epoch: Callable[[int], int],
    ) -> None:
        """`new_epoch` returns one that is larger than its argument, and than any that we know of."""
        self.exchange, self.publish, self.observer, self.new_epoch = exchange, publish, observer, new_epoch
        self.clock, self.wall_us = clock, clock.wall_us
        self.read = exchange.codec().book_event
        self.now = clock.now()
        """When the present batch or tick began."""
        self.counts = Counts()
        self.sequenced: set[str] = set()
        """The ingestors that trust the venue's sequence numbers."""
        self.unchecked: dict[MarketState, float] = {}
        """Markets with changes that nothing has verified, and since when no more of them has been."""
        self.urgent: dict[MarketState, None] = {}
        """Those of them that a strategy or a handler has asked about."""
        self.in_burst: dict[MarketState, float] = {}
        """Markets that lack a stated best price, and since when. The rest of their burst may bring it."""
        self.troubled: dict[MarketState, None] = {}
        """Markets that need fresh books."""
