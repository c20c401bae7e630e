"""One socket: what it is subscribed to, what it still owes, and its statistics."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Final, Protocol

from polybus.exchange.stream import Codec
from polybus.ingestor.stream import Stream
from polybus.wire.health import LegStatus

MEMBER: Final = "member"
REPLACEMENT: Final = "replacement"
SCOUT: Final = "scout"
"""A temporary socket that fetches opening books."""

BOOK_WAIT_SECS = 2.0
RETRY_SECS = (0.0, 0.5, 2.0, 5.0, 10.0, 30.0)


class Sockets(Protocol):
    """Each dial is later reported as opened or closed. Nothing is reported of a socket after `close`."""

    def dial(self, leg: int) -> None: ...
    def send(self, leg: int, text: str) -> None: ...
    def close(self, leg: int) -> None: ...


class Leg:
    def __init__(self, number: int, shard: int, role: str, codec: Codec, sockets: Sockets, now: float) -> None:
        self.number, self.shard, self.role = number, shard, role
        self.dialled_at = self.heard_at = self.changed_at = now
        self.opened_at: float | None = None
        self.added_at = float("-inf")
        self.probed_at: float | None = None
        self.answered = False
        """Something other than a `PONG` has arrived."""
        self.ailment: str | None = None
        self.in_step = False
        """It is subscribed to exactly its shard's markets."""
        self.streams: dict[str, Stream] = {}
        self.tokens = 0
        self.dead_tokens: set[str] = set()
        """Unsubscribed. The venue may go on counting and sending them."""
        self.awaiting: dict[str, float] = {}
        self.retry_at: dict[str, float] = {}
        self.failures: dict[str, int] = {}
        self.messages = self.bytes = self.parse_errors = self.races_won = self.pongs = 0
        self.least_lag_ms: int | None = None
        self.round_trip: float | None = None
        self.pings: deque[float] = deque()
        self.pinged_at = float("-inf")
        self._greeted = False
        self._codec, self._sockets = codec, sockets

    @property
    def is_subscribed(self) -> bool:
        return self._greeted

    def age(self, now: float) -> float:
        return 0.0 if self.opened_at is None else now - self.opened_at

    def is_trusted(self, stream: Stream) -> bool:
        return self.number in stream.arbiter.trusted

    def subscribe(self, streams: Sequence[Stream], now: float) -> None:
        """Ask for opening books, renewing the subscription of any market that we already have."""
        if not streams:
            return
        if held := [token for stream in streams if stream.id in self.streams for token in stream.tokens]:
            self._sockets.send(self.number, self._codec.unsubscribe(held))
        for stream in streams:
            renewed = stream.id in self.streams or not self.dead_tokens.isdisjoint(stream.tokens)
            if stream.id not in self.streams:
                self.streams[stream.id], self.added_at = stream, now
                self.tokens += len(stream.tokens)
                self.dead_tokens.difference_update(stream.tokens)
            stream.arbiter.join(self.number, renewed=renewed)
            self.awaiting[stream.id] = now + BOOK_WAIT_SECS
            self.retry_at.pop(stream.id, None)
        self.ask_for(streams)

    def ask_for(self, streams: Sequence[Stream]) -> None:
        tokens = [token for stream in streams for token in stream.tokens]
        self._sockets.send(self.number, self._codec.subscribe(tokens, first=not self._greeted))
        self._greeted = True

    def unsubscribe(self, streams: Sequence[Stream]) -> None:
        tokens = [token for stream in streams for token in stream.tokens]
        if tokens:
            self._sockets.send(self.number, self._codec.unsubscribe(tokens))
        self.tokens -= len(tokens)
        self.dead_tokens.update(tokens)
        self._let_go(streams, "unsubscribed")

    def end(self, reason: str) -> None:
        self._let_go(list(self.streams.values()), reason)

    def _let_go(self, streams: Iterable[Stream], reason: str) -> None:
        for stream in streams:
            del self.streams[stream.id]
            for table in (self.awaiting, self.retry_at, self.failures):
                table.pop(stream.id, None)
            stream.arbiter.drop(self.number, reason)

    def saw_book(self, stream: Stream, now: float) -> None:
        if stream.arbiter.awaits(self.number):
            self.awaiting.setdefault(stream.id, now + BOOK_WAIT_SECS)
        elif self.awaiting.pop(stream.id, None) is not None or self.is_trusted(stream):
            self.retry_at.pop(stream.id, None)

    def retry_later(self, stream: Stream, now: float) -> None:
        failures = self.failures.get(stream.id, 0)
        self.failures[stream.id] = failures + 1
        self.retry_at[stream.id] = now + RETRY_SECS[min(failures, len(RETRY_SECS) - 1)]
        self.awaiting.pop(stream.id, None)

    def ping(self, now: float, exact_now: float) -> int:
        """Returns what `pongs` will be once it is answered. The venue closes a socket that pings unsubscribed."""
        if self._greeted:
            self._sockets.send(self.number, self._codec.ping)
            self.pings.append(exact_now)
            self.pinged_at = now
        return self.pongs + len(self.pings)

    def ponged(self, exact_now: float) -> None:
        if self.pings:
            self.round_trip = exact_now - self.pings.popleft()
            self.pongs += 1

    def report(self, now: float) -> LegStatus:
        state = "dialling" if self.opened_at is None else "opening" if not self.answered else "working"
        return LegStatus(
            leg=self.number,
            role=self.role,
            state="ailing" if self.ailment else state,
            age_secs=round(self.age(now), 1),
            tokens=self.tokens,
            dead_tokens=len(self.dead_tokens),
            messages=self.messages,
            bytes=self.bytes,
            parse_errors=self.parse_errors,
            races_won=self.races_won,
            round_trip_ms=None if self.round_trip is None else round(self.round_trip * 1000, 2),
        )
