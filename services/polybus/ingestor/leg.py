"""One socket: what it is subscribed to, what it still owes, and its statistics."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Final, Protocol

from polybus.exchange.stream import Codec
from polybus.ingestor.stream import Stream
from polybus.runtime.pacing import Backoff
from polybus.wire.health import LegStatus

MEMBER: Final = "member"
REPLACEMENT: Final = "replacement"
SNAPSHOT: Final = "scout"
"""A temporary socket that fetches opening books."""

BOOK_WAIT_SECS = 2.0
MAX_BOOK_WAIT_SECS = 30.0
WAIT_SECS_PER_MARKET = 0.04
"""The venue gets this long for each market that the ingestor has asked for and not yet got."""
MAX_FILLS = 4096
PONG_LEAD_SECS = 30.0
"""A `PONG` queues behind the socket's data, but the venue may be this late in queueing that."""
BOOK_BACKOFF = Backoff(0.5, 30, factor=3)


class Sockets(Protocol):
    """Each dial is later reported as opened or closed. Nothing is reported of a socket after `close`."""

    def dial(self, leg: int) -> None: ...
    def send(self, leg: int, text: str) -> None: ...
    def close(self, leg: int) -> None: ...


@dataclass
class BookRequest:
    """One subscription command."""

    sent_at: float
    deadline: float


class ShardLeg:
    def __init__(self, number: int, shard: int, role: str, codec: Codec, sockets: Sockets, now: float) -> None:
        self.number, self.shard, self.role = number, shard, role
        self.dialled_at = self.heard_at = self.changed_at = now
        self.opened_at: float | None = None
        self.subscribed_at: float | None = None
        self.added_at = self.probed_at = float("-inf")
        self.delivered_until = now
        """The socket will deliver nothing that the venue sent before this time."""
        self.replaces: ShardLeg | None = None
        self.answered = False
        """Something other than a `PONG` has arrived."""
        self.fault: str | None = None
        """Why it should be replaced."""
        self.in_step = False
        """It is subscribed to exactly its shard's markets."""
        self.streams: dict[str, Stream] = {}
        self.tokens = 0
        self.dead_tokens: set[str] = set()
        """Unsubscribed. The venue may go on counting and sending them."""
        self.queued: dict[str, Stream] = {}
        """Those of `streams` that wait for their turn to be subscribed, or renewed."""
        self.awaiting: dict[str, BookRequest] = {}
        self.retry_at: dict[str, float] = {}
        self.failures: dict[str, int] = {}
        self.messages = self.bytes = self.parse_errors = self.races_won = self.pongs = 0
        self.least_lag_ms: int | None = None
        self.round_trip: float | None = None
        self.pings: deque[float] = deque()
        """When each unanswered one was sent, by the exact clock."""
        self.pinged_at = float("-inf")
        self._unsent: set[str] = set()  # those of `queued` that the venue has not been asked for yet
        self._answer_secs = 0.0
        self._marks_openings = False
        self._after_pong: deque[tuple[int, BookRequest, Sequence[Stream]]] = deque()
        self._fills: dict[str, int] = {}
        self._codec, self._sockets = codec, sockets

    @property
    def is_subscribed(self) -> bool:
        return self.subscribed_at is not None

    def age(self, now: float) -> float:
        return 0.0 if self.opened_at is None else now - self.opened_at

    def is_trusted(self, stream: Stream) -> bool:
        return self.number in stream.arbiter.trusted

    def note_fault(self, fault: str) -> None:
        self.fault = self.fault or fault

    def venue_knows_of(self, stream: Stream) -> bool:
        """The venue may decide to close a socket before it has read our latest subscription."""
        return self.is_on_wire(stream) and (stream.id not in self.awaiting or self.added_at == self.subscribed_at)

    def is_on_wire(self, stream: Stream) -> bool:
        return stream.id in self.streams and stream.id not in self._unsent

    def owes_books(self, stream: Stream) -> bool:
        return stream.id in self.queued or stream.id in self.awaiting

    def enqueue(self, stream: Stream) -> bool:
        """Note that `subscribe` will be called for the market. Returns False if that was noted already."""
        if stream.id in self.queued:
            return False
        if stream.id not in self.streams:
            self.streams[stream.id] = stream
            self._unsent.add(stream.id)
            self.tokens += len(stream.tokens)
        self.queued[stream.id] = stream
        self.retry_at.pop(stream.id, None)
        stream.queued += 1
        return True

    def subscribe(self, streams: Sequence[Stream], now: float, exact_now: float, in_flight: int) -> None:
        """Ask for opening books, renewing the subscription of any market that we already have."""
        if not streams:
            return
        if held := [token for stream in streams if self.is_on_wire(stream) for token in stream.tokens]:
            self._sockets.send(self.number, self._codec.unsubscribe(held))
        request, renewals = BookRequest(now, now + self.book_wait(in_flight)), []
        for stream in streams:
            if renewed := self.is_on_wire(stream) or not self.dead_tokens.isdisjoint(stream.tokens):
                renewals.append(stream)
            if stream.id in self._unsent:
                self.added_at = now
                self.dead_tokens.difference_update(stream.tokens)
            self._dequeue(stream)
            stream.arbiter.join(self.number, renewed=renewed)
            self.awaiting[stream.id] = request
            self.retry_at.pop(stream.id, None)
        if renewals and not self._marks_openings:  # only the `PONG` can tell the new subscription's books from the old
            self._after_pong.append((self.ping(now, exact_now), request, renewals))
        self.ask_for(streams, now)

    def book_wait(self, in_flight: int) -> float:
        """How long to wait for the first book of a request."""
        return min(max(BOOK_WAIT_SECS, WAIT_SECS_PER_MARKET * in_flight, 2 * self._answer_secs), MAX_BOOK_WAIT_SECS)

    def ask_for(self, streams: Sequence[Stream], now: float) -> None:
        tokens = [token for stream in streams for token in stream.tokens]
        self._sockets.send(self.number, self._codec.subscribe(tokens, first=not self.is_subscribed))
        if self.subscribed_at is None:
            self.subscribed_at = now

    def unsubscribe(self, streams: Sequence[Stream]) -> None:
        tokens = [token for stream in streams if self.is_on_wire(stream) for token in stream.tokens]
        if tokens:
            self._sockets.send(self.number, self._codec.unsubscribe(tokens))
        self.tokens -= sum(len(stream.tokens) for stream in streams)
        self.dead_tokens.update(tokens)
        self._drop(streams, "unsubscribed")

    def end(self, reason: str) -> None:
        self._drop(list(self.streams.values()), reason)

    def _drop(self, streams: Iterable[Stream], reason: str) -> None:
        for stream in streams:
            del self.streams[stream.id]
            self._dequeue(stream)
            for table in (self.awaiting, self.retry_at, self.failures):
                table.pop(stream.id, None)
            stream.arbiter.drop(self.number, reason)

    def _dequeue(self, stream: Stream) -> None:
        self._unsent.discard(stream.id)
        if self.queued.pop(stream.id, None) is not None:
            stream.queued -= 1

    def saw_book(self, stream: Stream, now: float, *, marked: bool) -> None:
        """`marked` says that the venue marked it as an opening book."""
        self._marks_openings |= marked
        if stream.arbiter.awaits(self.number):
            self.awaiting.setdefault(stream.id, BookRequest(now, now + BOOK_WAIT_SECS))
        elif request := self.awaiting.pop(stream.id, None):
            self._answer_secs, request.deadline = now - request.sent_at, now + BOOK_WAIT_SECS
            self.retry_at.pop(stream.id, None)
        elif self.is_trusted(stream):
            self.retry_at.pop(stream.id, None)

    def give_up(self, stream: Stream) -> None:
        """Its opening books are overdue. They may have come without their mark."""
        self._marks_openings = False
        stream.arbiter.drop(self.number, "no opening book")

    def retry_later(self, stream: Stream, now: float, *, at_once: bool = False) -> None:
        failures = 0 if at_once else self.failures.get(stream.id, 0)
        self.failures[stream.id] = failures + 1
        self.retry_at[stream.id] = now + BOOK_BACKOFF.wait(failures)
        self.awaiting.pop(stream.id, None)

    def count_fill(self, identity: str) -> int:
        """How many trades alike in every field this socket has now delivered."""
        fills = self._fills
        fills[identity] = count = fills.pop(identity, 0) + 1
        if len(fills) > MAX_FILLS:
            del fills[next(iter(fills))]
        return count

    def ping(self, now: float, exact_now: float) -> int:
        """Returns what `pongs` will be once it is answered. The venue closes a socket that pings unsubscribed."""
        if self.is_subscribed:
            self._sockets.send(self.number, self._codec.ping)
            self.pings.append(exact_now)
            self.pinged_at = now
        return self.pongs + len(self.pings)

    def ponged(self, now: float, exact_now: float) -> None:
        if self.pings:
            self.round_trip = exact_now - self.pings.popleft()
            self.delivered_until = max(self.delivered_until, now - self.round_trip - PONG_LEAD_SECS)
            self.pongs += 1
        while self._after_pong and self._after_pong[0][0] <= self.pongs:
            _, request, streams = self._after_pong.popleft()
            for stream in streams:
                if self.awaiting.get(stream.id) is request:
                    stream.arbiter.expect_books(self.number)

    def report(self, now: float) -> LegStatus:
        state = "dialling" if self.opened_at is None else "opening" if not self.answered else "working"
        return LegStatus(
            leg=self.number,
            role=self.role,
            state="ailing" if self.fault else state,
            age_secs=round(self.age(now), 1),
            tokens=self.tokens,
            dead_tokens=len(self.dead_tokens),
            messages=self.messages,
            bytes=self.bytes,
            parse_errors=self.parse_errors,
            races_won=self.races_won,
            round_trip_ms=None if self.round_trip is None else round(self.round_trip * 1000, 2),
        )
