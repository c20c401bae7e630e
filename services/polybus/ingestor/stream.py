"""One market in an ingestor: its arbiter, and where the arbiter's decisions go."""

import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec

from polybus.exchange.sequence import SequenceRule
from polybus.exchange.stream import Event, Notice
from polybus.ingestor.merge import Arbiter
from polybus.ingestor.publisher import BatchPublisher
from polybus.ingestor.recent import Recent
from polybus.runtime.cluster.assignment import partition_of
from polybus.runtime.messages import feed
from polybus.runtime.service.metrics import Latency, zeros
from polybus.wire.books import TradeMessage
from polybus.wire.market import Market

MAX_HELD_TRADES = 5000
MAX_PROGRESS = 8

Fields = ParamSpec("Fields")


@dataclass(slots=True)
class IngestorCounts:
    """What an ingestor has read since it started."""

    frames: int = 0
    bytes: int = 0
    events: int = 0
    duplicates: int = 0
    trades: int = 0
    unwanted: int = 0
    parse_errors: int = 0
    twin_repairs: int = 0
    resyncs: Counter[str] = field(default_factory=lambda: zeros("worker", "evidence"))
    latency: Latency = field(default_factory=Latency)


@dataclass
class PendingWork:
    """What streams have asked of the ingestor since its last tick. Dictionaries keep the order repeatable."""

    waiting: dict["Stream", None] = field(default_factory=dict)
    resyncs: dict["Stream", None] = field(default_factory=dict)
    resolved: dict["Stream", None] = field(default_factory=dict)
    overtaken: dict["Stream", None] = field(default_factory=dict)
    resubscriptions: dict[tuple["Stream", int], bool] = field(default_factory=dict)
    """For each leg, whether to skip the back-off."""


class Stream:
    def __init__(
        self,
        record: Market,
        shard: int,
        publisher: BatchPublisher,
        pending: PendingWork,
        rule: SequenceRule,
        counts: IngestorCounts,
        *,
        dedup: bool,
    ) -> None:
        self.record, self.id, self.tokens = record, record.market, record.tokens
        self.shard = shard
        """The shard that should carry it. Another may go on doing so until this one does."""
        self.partition = partition_of(record)
        # A weak reference, because a dropped market is freed by reference counting alone.
        self.arbiter = Arbiter(self.tokens, weakref.proxy(self), rule, paused=True, dedup=dedup)
        self.recent = Recent()
        self.held_trades: deque[TradeMessage] | None = None
        self.held_notices: dict[str, tuple[Notice, int]] = {}
        self.events = 0
        self.progress: list[tuple[int, int]] | None = None
        """Samples of our wall clock and the watermark since anything was last missed. None before the first books."""
        self.queued = 0
        """Legs that are waiting for their turn to ask for its books."""
        self.renewed_at = float("-inf")
        self.ended = self.resolved = self.bookless = False
        self._publisher, self._pending, self._counts = publisher, pending, counts

    def send(
        self, kind: Callable[Concatenate[str, int, Fields], feed.Record], *args: Fields.args, **kwargs: Fields.kwargs
    ) -> None:
        """Publish a record of this kind about the market, unless another ingestor still has it."""
        if not self.arbiter.paused:
            self._publisher.records.append(kind(self.id, self.partition, *args, **kwargs))

    def ask_catalogue(self) -> None:
        """The stream suggests that the market has ended, which only discovery can confirm."""
        self._publisher.notify(Notice("recheck", self.id))

    def hold(self, trade: TradeMessage) -> None:
        """Keep a trade that the present owner may not get to publish. It has long published the oldest."""
        if self.held_trades is None:
            self.held_trades = deque(maxlen=MAX_HELD_TRADES)
        self.held_trades.append(trade)

    def resolve(self) -> None:
        self.ended = self.resolved = True
        self.arbiter.stop()
        self.send(feed.Closed)
        self._pending.resolved[self] = None

    def note_progress(self) -> None:
        """A worker that takes over from a failed one finds the venue time of the failure by these samples."""
        progress, watermark = self.progress, self.arbiter.watermark
        if progress is not None and self.arbiter.covered and (not progress or progress[-1][1] != watermark):
            progress.append((self._publisher.recv_us, watermark))
            if len(progress) > MAX_PROGRESS:
                del progress[1]

    def change(self, event: Event, sequenced: bool) -> None:
        publisher, levels = self._publisher, event.changes
        raw = event.raw if levels is None or publisher.wants_raw else b""
        publisher.records.append(
            feed.Change(self.id, self.partition, publisher.recv_us, sequenced, event.ms, levels, raw)
        )

    def books(self, openings: list[bytes], events: list[Event], *, gap: bool, rewound: bool, sequenced: bool) -> None:
        self.bookless = False
        recv_us, first = self._publisher.recv_us, self.progress is None
        if gap or self.progress is None:
            self.progress = []
        progress = None if first else [(recv_us - at_us, ms) for at_us, ms in self.progress]
        changes = [feed.Change(self.id, self.partition, recv_us, sequenced, e.ms, e.changes, e.raw) for e in events]
        self.send(feed.Books, recv_us, self.record, openings, changes, gap, rewound, progress)

    def stale(self, reason: str) -> None:
        self.send(feed.Stale, reason)

    def missed(self, reason: str, ms: int | None = None) -> None:
        self.send(feed.Suspect, reason, ms)
        self.progress = self.progress and []
        if not self.arbiter.wants_books:
            self.arbiter.request_books()
            self._pending.resyncs[self] = None

    def resubscribe(self, leg: int, *, at_once: bool = False) -> None:
        self._pending.resubscriptions[self, leg] = at_once

    def repaired(self) -> None:
        self._counts.twin_repairs += 1

    def overtaken(self) -> None:
        self._pending.overtaken[self] = None

    def wake(self) -> None:
        self._pending.waiting[self] = None
