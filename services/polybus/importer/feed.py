"""Runs the ingestor's merge and the worker's books over the captured sockets, on a virtual clock.

Membership, dialling and REST audits are left out, because a file answers no request.
"""

import heapq
import weakref
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from polybus.book.numbers import mirror_price
from polybus.exchange import stream as kinds
from polybus.exchange.archive import ArchiveFormats
from polybus.exchange.sequence import SequenceRule
from polybus.exchange.stream import BadEvent, Change, Codec, Event, Notice
from polybus.importer.arbiter import CaptureArbiter
from polybus.importer.clock import VirtualClock
from polybus.importer.history import History, TickSize
from polybus.importer.ordering import Arrival, ReorderBuffer
from polybus.importer.records import ImportedMarket
from polybus.importer.sockets import CapturedSocket, Edge
from polybus.ingestor.dispatcher import Dispatcher
from polybus.ingestor.leg import MEMBER, ShardLeg
from polybus.ingestor.publisher import BatchPublisher
from polybus.ingestor.recent import RecentCache
from polybus.ingestor.stream import IngestorCounts, PendingWork, Stream
from polybus.ingestor.subscriptions import SubscriptionQueue
from polybus.runtime.cluster.membership import TICK_SECS
from polybus.runtime.config.feed import DedupSettings
from polybus.runtime.messages import feed, reports
from polybus.runtime.ports import Handler
from polybus.wire.books import LIVE, STALE, SUSPECT, TradeMessage
from polybus.worker.context import WorkerContext
from polybus.worker.feed_reader import FeedReader
from polybus.worker.market import MarketState
from polybus.worker.status import Cause

NAME = "import"
TICK_US = int(TICK_SECS * 1e6)
UNREADABLE = "a line could not be read"

_decode_trade = msgspec.json.Decoder(TradeMessage).decode
_decode_notice = msgspec.json.Decoder(Notice).decode


class _Unconnected:
    """The bus and the sockets of an ingestor that has neither."""

    connection = 0

    def publish(self, subject: str, payload: bytes) -> None: ...
    def subscribe(self, subject: str, handler: Handler) -> None: ...
    def reconnect(self) -> None: ...
    def dial(self, leg: int) -> None: ...
    def send(self, leg: int, text: str) -> None: ...
    def close(self, leg: int) -> None: ...


class _BookOnlyState(MarketState):
    __slots__ = ()

    def publish_top(self) -> None:
        """A recording has no tops: its reader derives them."""


class _Market:
    def __init__(self, stream: Stream, arbiter: CaptureArbiter, state: MarketState) -> None:
        self.stream, self.arbiter, self.state = stream, arbiter, state
        self.lost_on: set[int] = set()
        """The sockets whose copy of it has had a hole."""
        first, second = stream.tokens
        self.other_token = {first: second, second: first}


class ImportFeed:
    """Call `receive` with each frame in order of time, and then `finish`. The outcome is in the `History`."""

    def __init__(
        self,
        markets: Mapping[str, ImportedMarket],
        codec: Codec,
        formats: ArchiveFormats,
        history: History,
        clock: VirtualClock,
    ) -> None:
        self._wanted, self._codec, self._formats, self._history, self._clock = markets, codec, formats, history, clock
        self._ordering = ReorderBuffer()
        self._markets: dict[str, _Market] = {}
        self._leaving: list[tuple[int, str]] = []
        self._legs: dict[CapturedSocket, ShardLeg] = {}
        self._turn = self._tick_us = 0

        self._rule, self._pending, self._counts = SequenceRule(), PendingWork(), IngestorCounts()
        self._publisher = BatchPublisher(NAME, _Unconnected(), clock, self._rule)
        recent, queue = RecentCache(DedupSettings.model_validate({})), SubscriptionQueue({})
        self._dispatcher = Dispatcher(codec, self._publisher, recent, queue, self._counts, clock)

        self._states: dict[str, MarketState] = {}
        self._context = WorkerContext(codec, self._hear_worker, clock.wall_us, lambda after: after + 1, history, 0.0)
        self._reader = FeedReader(self._context, self._states, lambda books: None, float("inf"))

    def receive(self, at_us: int, socket: CapturedSocket, frame: bytes | list[str] | Edge) -> None:
        while arrival := self._ordering.release(at_us):
            self._handle(arrival)
        if not isinstance(frame, bytes):
            self._ordering.add_mark(at_us, socket, frame)
            return
        for event in self._codec.split(frame):
            if event.market not in self._wanted:
                continue
            if event.kind == kinds.BROKEN:
                self._ordering.add_mark(at_us, socket, [event.market])
            elif event.kind <= kinds.RESOLVED:
                self._ordering.add(at_us, socket, event)

    def finish(self) -> None:
        while arrival := self._ordering.release(2**62):
            self._handle(arrival)
        self._history.messages.flush()

    def _handle(self, arrival: Arrival) -> None:
        socket, what = arrival.socket, arrival.what
        if arrival.at_us >= self._tick_us:
            self._tick(arrival.at_us)
        self._set_time(arrival.at_us)
        if isinstance(what, Event):
            self._take_event(socket, what)
        elif isinstance(what, list):
            for name in [name for name in self._markets if name in (what or socket.markets)]:
                self._drop(self._markets[name], socket, UNREADABLE, is_fault=True)
        elif what is Edge.OPENS:
            self._legs[socket] = ShardLeg(socket.number, 0, MEMBER, self._codec, _Unconnected(), self._context.now)
        else:
            self._close(socket)

    def _set_time(self, at_us: int) -> None:
        self._clock.at_us = self._publisher.recv_us = at_us
        self._context.now = at_us / 1e6

    def _tick(self, next_us: int) -> None:
        """Do what falls due before the next frame."""
        pending = self._pending
        while pending.waiting and self._tick_us <= next_us:
            self._set_time(self._tick_us)
            for stream in list(pending.waiting):
                if not stream.arbiter.expire_holds(self._context.now):
                    del pending.waiting[stream]
            self._deliver()
            self._tick_us += TICK_US
        self._tick_us = next_us + TICK_US
        self._note_holes()
        for asked_of_the_venue in (pending.resyncs, pending.resolved, pending.overtaken):
            asked_of_the_venue.clear()
        while self._leaving and self._leaving[0][0] < next_us:
            self._remove(heapq.heappop(self._leaving)[1])

    def _note_holes(self) -> None:
        for stream, leg in self._pending.resubscriptions:
            self._markets[stream.id].lost_on.add(leg)
        self._pending.resubscriptions.clear()

    def _take_event(self, socket: CapturedSocket, event: Event) -> None:
        market = self._markets.get(event.market) or self._admit(event.market)
        if market.stream.resolved and event.kind != kinds.TRADE:
            return
        if event.kind == kinds.DELTA:
            changes = event.changes or ()
            if changes and changes[0][0] == changes[-1][0] and socket.mirrors(event.market):
                event = _with_mirror(event, changes, market.other_token)
            market.arbiter.offer(socket.number, event, self._context.now)
        elif event.kind <= kinds.OPENING:
            self._take_books(market, socket, event)
        else:
            leg = self._legs[socket]
            leg.streams[event.market] = market.stream
            self._dispatcher.frames(leg, [event.raw], self._context.now)
            leg.streams.clear()
        self._deliver()

    def _take_books(self, market: _Market, socket: CapturedSocket, book: Event) -> None:
        books = [book]
        if socket.mirrors(book.market) and book.token in market.other_token:
            try:
                books += self._codec.split(self._formats.mirror(book.raw, market.other_token[book.token]))
            except BadEvent:
                self._drop(market, socket, UNREADABLE, is_fault=True)
                return
        arbiter, state, leg = market.arbiter, market.state, socket.number
        was_trusted = leg in arbiter.trusted
        is_news = any([arbiter.offer(leg, each, self._context.now) for each in books])  # noqa: C419
        self._deliver()
        needs_fresh_books = state.status in (SUSPECT, STALE) and state.machine.cause is not Cause.BOOK_DIFFERS
        if needs_fresh_books and book.ms >= arbiter.watermark:
            for trusted in list(arbiter.trusted):
                arbiter.drop(trusted, state.reason or "")
        if was_trusted and not arbiter.knows(leg):  # the book could not be used as a check, so it opens the market
            for each in books:
                arbiter.offer(leg, each, self._context.now)
        elif state.status == LIVE and state.compared_ms == book.ms and (is_news or len(arbiter.trusted) == 1):
            self._history.compared(state)

    def _close(self, socket: CapturedSocket) -> None:
        """Another socket takes a market over if it has the market's latest change, or a later one."""
        del self._legs[socket]
        self._note_holes()
        for name in [name for name in self._markets if name in socket.markets]:
            market = self._markets[name]
            for other in self._legs:
                if (carried := other.markets.get(name)) is None:
                    continue
                if carried.last_ms < market.arbiter.watermark:
                    self._drop(market, other, socket.ending, is_fault=False)
                elif other.number not in market.lost_on:
                    market.arbiter.adopt(other.number, self._context.now)
                else:
                    market.arbiter.adopt_if_held_before(market.arbiter.watermark + 1, other.number, self._context.now)
            if market.arbiter.trusted.keys() == {socket.number}:
                self._end_burst(market)
            self._drop(market, socket, socket.ending, is_fault=False)

    def _drop(self, market: _Market, socket: CapturedSocket, reason: str, *, is_fault: bool) -> None:
        self._deliver()
        market.lost_on.add(socket.number)
        self._history.losing = reason, is_fault
        market.arbiter.drop(socket.number, reason)
        self._deliver()
        self._history.losing = None

    def _end_burst(self, market: _Market) -> None:
        """Otherwise the market's next event does this, however long that takes."""
        self._deliver()
        if market.stream.id in self._context.in_burst:
            market.state.end_burst()

    def _admit(self, name: str) -> _Market:
        record = replace(self._wanted[name].record, tick_size="")  # so that the worker reports the first that is stated
        stream = Stream(record, 0, self._publisher, self._pending, self._rule, self._counts, dedup=True)
        stream.arbiter = arbiter = CaptureArbiter(stream.tokens, weakref.proxy(stream), self._rule)
        self._states[name] = state = _BookOnlyState(record, stream.partition, self._context)
        self._markets[name] = market = _Market(stream, arbiter, state)
        heapq.heappush(self._leaving, (self._wanted[name].leaves_us, name))
        return market

    def _remove(self, name: str) -> None:
        self._end_burst(self._markets[name])
        self._pending.waiting.pop(self._markets.pop(name).stream, None)
        self._states.pop(name).remove()

    def _deliver(self) -> None:
        """One batch for each event, so that each change is an update of its own."""
        publisher = self._publisher
        records, publisher.records = publisher.records, []
        if len(records) == 1 and type(change := records[0]) is feed.Change:  # nearly all: what the reader would do
            if (state := self._states[change.market]).machine.ingestor:
                state.change(change)
                state.flush()
        elif records:
            self._turn = turn = self._turn + 1
            self._reader.receive(feed.Batch(NAME, turn, turn - 1, self._context.now, 0, records, self._rule.trusted))
        if publisher.messages:
            for subject, payload in publisher.messages:
                if subject != reports.NOTICES:
                    self._history.add(_decode_trade(payload))
            publisher.messages.clear()
        self._history.store()

    def _hear_worker(self, subject: str, payload: bytes) -> None:
        if subject == reports.NOTICES and (notice := _decode_notice(payload)).tick_size:
            self._history.add(TickSize(notice.market, notice.tick_size))


def _with_mirror(event: Event, changes: tuple[Change, ...], other_token: Mapping[str, str]) -> Event:
    """Adds the other outcome's entries to a change that has none."""
    token = changes[0][0]
    if token not in other_token or any(change[0] != token for change in changes):
        return event
    for _, side, price, size, bid, ask in changes:
        best = ask and mirror_price(ask), bid and mirror_price(bid)
        changes += ((other_token[token], "SELL" if side == "BUY" else "BUY", mirror_price(price), size, *best),)
    return replace(event, changes=changes, identity=hash((event.ms, frozenset(changes))))
