"""One market in an ingestor: its arbiter, and where the arbiter's decisions go."""

from collections import deque
from dataclasses import dataclass, field

from polybus.exchange.sequence import SequenceRule
from polybus.exchange.stream import Notice
from polybus.ingestor.arbiter import Arbiter
from polybus.ingestor.counts import Counts
from polybus.ingestor.outlet import Outlet
from polybus.ingestor.trades import Recent
from polybus.runtime.cluster.assignment import partition_of
from polybus.runtime.messages import feed
from polybus.wire.books import Trade
from polybus.wire.market import Market

MAX_HELD_TRADES = 5000
MAX_PROGRESS = 8


@dataclass
class Requests:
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
        home: int,
        outlet: Outlet,
        requests: Requests,
        rule: SequenceRule,
        counts: Counts,
        *,
        dedup: bool,
    ) -> None:
        self.record, self.id, self.tokens = record, record.market, record.tokens
        self.home = home
        """The shard that should carry it. Another may go on doing so until this one does."""
        self.partition = partition_of(record)
        self.arbiter = Arbiter(self.tokens, self, rule, paused=True, dedup=dedup)
        self.recent = Recent()
        self.held_trades: deque[Trade] | None = None
        self.held_notices: dict[str, tuple[Notice, int]] = {}
        self.events = 0
        self.progress: list[tuple[int, int]] | None = None
        """Samples of our wall clock and the watermark since anything was last missed. None before the first books."""
        self.queued = 0
        """Legs that are waiting for their turn to ask for its books."""
        self.renewed_at = float("-inf")
        self.ended = self.resolved = self.bookless = False
        self._outlet, self._requests, self._counts = outlet, requests, counts

    def send(self, record: feed.Record) -> None:
        if not self.arbiter.paused:
            self._outlet.records[self.partition].append(record)

    def hold(self, trade: Trade) -> None:
        """Keep a trade that the present holder may not get to publish. It has long published the oldest."""
        if self.held_trades is None:
            self.held_trades = deque(maxlen=MAX_HELD_TRADES)
        self.held_trades.append(trade)

    def resolve(self) -> None:
        self.ended = self.resolved = True
        self.arbiter.stop()
        self.send(feed.Closed(self.id))
        self._requests.resolved[self] = None

    def note_progress(self) -> None:
        """A worker that takes over from a failed one finds the venue time of the failure by these samples."""
        progress, watermark = self.progress, self.arbiter.watermark
        if progress is not None and self.arbiter.covered and (not progress or progress[-1][1] != watermark):
            progress.append((self._outlet.recv_us, watermark))
            if len(progress) > MAX_PROGRESS:
                del progress[1]

    def change(self, raw: bytes, sequenced: bool) -> None:
        outlet = self._outlet
        outlet.records[self.partition].append(feed.Change(self.id, outlet.recv_us, raw, sequenced))

    def books(self, openings: list[bytes], events: list[bytes], *, gap: bool, rewound: bool, sequenced: bool) -> None:
        self.bookless = False
        recv_us, first = self._outlet.recv_us, self.progress is None
        if gap or self.progress is None:
            self.progress = []
        progress = None if first else [(recv_us - at_us, ms) for at_us, ms in self.progress]
        self.send(feed.Books(self.id, recv_us, self.record, openings, events, gap, rewound, progress, sequenced))

    def stale(self, reason: str) -> None:
        self.send(feed.Stale(self.id, reason))

    def missed(self, reason: str, ms: int | None = None) -> None:
        self.send(feed.Suspect(self.id, reason, ms))
        self.progress = self.progress and []
        if not self.arbiter.wants_books:
            self.arbiter.request_books()
            self._requests.resyncs[self] = None

    def resubscribe(self, leg: int, *, at_once: bool = False) -> None:
        self._requests.resubscriptions[self, leg] = at_once

    def repaired(self) -> None:
        self._counts.twin_repairs += 1

    def overtaken(self) -> None:
        self._requests.overtaken[self] = None

    def wake(self) -> None:
        self._requests.waiting[self] = None
