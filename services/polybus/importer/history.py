"""Keeps what the worker published while books were live, and works out from when each book was not to be trusted."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from polybus.book import MarketView
from polybus.importer.clock import VirtualClock
from polybus.importer.spool import Spooled
from polybus.wire.books import CLOSED, LIVE, BookMessage, Snapshot, TradeMessage, Update
from polybus.worker.market import MarketState
from polybus.worker.status import Cause

COMPARISONS_KEPT = 64
MESSAGE_BYTES = 500
BOOK_BYTES = 20_000


class TickSize(Struct, tag="tick_size"):
    market: str
    tick_size: str


Message = Snapshot | Update | TradeMessage | TickSize
Published = tuple[int, Message]


class Position(NamedTuple):
    """A time, and how many messages had been published by then."""

    at_us: int
    messages: int


class StaleFrom(NamedTuple):
    """A book is stale from this position until its next snapshot."""

    position: Position
    market: str
    reason: str
    is_fault: bool
    """False if its socket merely ended, which is a gap only if the market comes back."""


class _LiveSpan:
    def __init__(self, start: Position, ms: int) -> None:
        self.start = start
        self.changed_us, self.messages = start
        """The position after its last change."""
        self.comparisons = deque([(ms, start)], COMPARISONS_KEPT)

    def last_good_comparison(self, sure_ms: int) -> Position:
        # The worker counts a comparison as a millisecond earlier if a change followed it within its millisecond.
        return next((position for ms, position in reversed(self.comparisons) if ms <= sure_ms + 1), self.start)


class History:
    """The worker's `Observer`. Call `store` outside the worker's code, which would swallow the disk's errors."""

    wants_messages = True

    def __init__(self, messages: Spooled[Published], clock: VirtualClock) -> None:
        self.messages = messages
        self.stale: list[StaleFrom] = []
        self.losing: tuple[str, bool] | None = None
        """Set while a socket is dropped at a known instant: the reason, and whether that is a fault."""
        self._clock = clock
        self._live: dict[str, _LiveSpan] = {}
        self._unstored: list[Message] = []

    def add(self, message: Message) -> None:
        self._unstored.append(message)

    def store(self) -> None:
        for message in self._unstored:
            self.messages.append(
                (self._clock.at_us, message), BOOK_BYTES if type(message) is Snapshot else MESSAGE_BYTES
            )
        self._unstored.clear()

    def compared(self, market: MarketState) -> None:
        """The venue has just sent books that equal ours."""
        if span := self._live.get(market.market):
            if span.comparisons[-1][0] == market.compared_ms:
                span.comparisons.pop()
            span.comparisons.append((market.compared_ms, self._position()))

    def published(self, view: MarketView, message: BookMessage) -> None:
        span = self._live.get(message.market)
        if span and type(message) is Update and message.status == LIVE:
            self._unstored.append(message)
            span.changed_us, span.messages = self._clock.at_us, self.messages.length + len(self._unstored)
            return
        assert isinstance(view, MarketState)
        if span and (message.status != LIVE or isinstance(message, Snapshot)):
            del self._live[message.market]
            if message.status != CLOSED:
                self._note_stale(view, span)
        if message.status == LIVE and message.market not in self._live:
            self._unstored.append(view.snapshot())
            self._live[message.market] = _LiveSpan(self._position(), view.compared_ms)

    def changed(self, views: Iterable[MarketView], recv_us: int) -> None: ...

    def removed(self, view: MarketView) -> None:
        self._live.pop(view.record.market, None)

    def tick(self) -> None: ...

    def _position(self) -> Position:
        return Position(self._clock.at_us, self.messages.length + len(self._unstored))

    def _note_stale(self, market: MarketState, span: _LiveSpan) -> None:
        if (outage := market.machine.outage) is None:
            return
        reason, is_fault = outage.reason, True
        if market.machine.cause is Cause.STREAM_LOST and self.losing:
            position, (reason, is_fault) = self._position(), self.losing
        elif market.machine.cause is Cause.STREAM_LOST and (outage.sure_ms or 0) >= market.event_ms:
            position = Position(span.changed_us, span.messages)  # sequence numbers vouched for all before their hole
        else:
            position = span.last_good_comparison(outage.sure_ms or 0)
        self.stale.append(StaleFrom(position, market.market, reason, is_fault))
