"""One market in an ingestor: its arbiter, and where the arbiter's decisions go."""

from collections import deque
from dataclasses import dataclass, field

from polybus.exchange.stream import Notice
from polybus.ingestor.arbiter import Arbiter
from polybus.ingestor.outlet import Outlet
from polybus.ingestor.trades import Recent
from polybus.runtime import feed
from polybus.runtime.ownership import partition_of
from polybus.wire.books import Trade
from polybus.wire.market import Market

MAX_HELD_TRADES = 5000


@dataclass
class Requests:
    """What streams have asked of the ingestor since its last tick. Dictionaries keep the order repeatable."""

    waiting: dict["Stream", None] = field(default_factory=dict)
    resyncs: dict["Stream", None] = field(default_factory=dict)
    resolved: dict["Stream", None] = field(default_factory=dict)
    overtaken: dict["Stream", None] = field(default_factory=dict)
    resubscriptions: dict[tuple["Stream", int], None] = field(default_factory=dict)


class Stream:
    def __init__(self, record: Market, home: int, outlet: Outlet, requests: Requests, *, dedup: bool) -> None:
        self.record, self.id, self.tokens = record, record.market, record.tokens
        self.home = home
        """The shard that should carry it. Another may go on doing so until this one does."""
        self.partition = partition_of(record)
        self.arbiter = Arbiter(self.tokens, self, paused=True, dedup=dedup)
        self.recent = Recent()
        self.held_trades: deque[Trade] | None = None
        self.held_notices: dict[str, tuple[Notice, int]] = {}
        self.events = 0
        self.whole_since_us: int | None = None
        self.ended = self.resolved = self.bookless = False
        self._outlet, self._requests = outlet, requests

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

    def change(self, raw: bytes) -> None:
        outlet = self._outlet
        outlet.records[self.partition].append(feed.Change(self.id, outlet.recv_us, raw))

    def books(self, openings: list[bytes], events: list[bytes], *, gap: bool, rewound: bool) -> None:
        self.bookless = False
        recv_us, first = self._outlet.recv_us, self.whole_since_us is None
        if gap or self.whole_since_us is None:
            self.whole_since_us = recv_us
        whole_us = None if first else recv_us - self.whole_since_us
        self.send(feed.Books(self.id, recv_us, self.record, openings, events, gap, rewound, whole_us))

    def stale(self, reason: str) -> None:
        self.send(feed.Stale(self.id, reason))

    def missed(self, reason: str) -> None:
        if not self.arbiter.wants_books:
            self.send(feed.Suspect(self.id, reason))
            self.whole_since_us = self.whole_since_us and self._outlet.recv_us
            self.arbiter.request_books()
            self._requests.resyncs[self] = None

    def resubscribe(self, leg: int) -> None:
        self._requests.resubscriptions[self, leg] = None

    def overtaken(self) -> None:
        self._requests.overtaken[self] = None

    def wake(self) -> None:
        self._requests.waiting[self] = None
