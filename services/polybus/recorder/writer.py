"""Turns the bus's messages into the lines of a recording, and buffers them for the disk. There is no I/O here."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from polybus.client import Replica
from polybus.recorder.prices import PriceWriter
from polybus.recording.format import ALIVE_US, ENDINGS, MAX_LINE_BYTES, Header, Line, Loss, VenueEvent, check
from polybus.runtime.log import Log
from polybus.runtime.messages import feed
from polybus.runtime.ports import Clock
from polybus.wire.books import CLOSED, STALE, BookMessage, Snapshot, Status, TradeMessage
from polybus.wire.health import Health
from polybus.wire.market import Lifecycle, Market

MAX_BUFFER_BYTES = 128 * 2**20
CHECKPOINT_BYTES = 12 * 2**20
CHECKPOINT_SHARE = 0.05
"""A checkpoint follows that much text, or more if checkpoints would otherwise be over this share of it."""

_encode = msgspec.json.Encoder().encode


class LineBuffer:
    """A bounded buffer. Once a line has been left out, so is every later one, until `clear`: a file has no holes."""

    def __init__(self, clock: Clock, limit: int = MAX_BUFFER_BYTES) -> None:
        self.lines = 0
        self.bytes = self._venue_bytes = 0
        self.overflowed: str | None = None
        """Why lines are being left out, if they are."""
        self.written_us = 0
        self._clock, self._limit = clock, limit
        self._text = bytearray()
        self._now_us = 0

    def __len__(self) -> int:
        return len(self._text)

    @property
    def book_share(self) -> float:
        """How much of the text so far was not venue events."""
        return 1 - self._venue_bytes / max(self.bytes, 1)

    def now_us(self) -> int:
        """It waits for a clock that was set back, because readers find their place by time."""
        self._now_us = max(self._now_us, self._clock.wall_us())
        return self._now_us

    def write(self, line: Line) -> None:
        """A line whose time was taken before that of the last line gets the later time."""
        if self.overflowed:
            return
        line.at_us = max(line.at_us, self.written_us)
        text = _encode(line)
        if len(text) > MAX_LINE_BYTES:
            self.overflowed = "a message was too large to record"
        elif len(self._text) + len(text) > self._limit:
            self.overflowed = "the disk did not keep up"
        else:
            self._text += text
            self._text += b"\n"
            self.lines += 1
            self.bytes += len(text)
            self._venue_bytes += len(text) if line.venue else 0
            self.written_us = line.at_us

    def take(self) -> bytes:
        text, self._text = bytes(self._text), bytearray()
        return text

    def clear(self) -> None:
        self._text, self.overflowed = bytearray(), None


class MarketWriter:
    """Writes only what follows on from the last book written, and otherwise a loss and then a snapshot."""

    def __init__(self, record: Market, buffer: LineBuffer, losses: Counter[str], now: float) -> None:
        self.record = record
        self.wants_record = not record.outcomes
        self.ended = False
        """It was dropped or has closed, so its silence is to be expected."""
        self.received_at = now
        self._buffer, self._losses = buffer, losses
        self._replica = Replica(on_accept=self._accept)
        self._last: BookMessage | None = None  # written last, unless something has been missed since
        self._bookless = False
        self._verified_ms: int | None = None
        self._complete_us = buffer.now_us()  # nothing is missing up to this time
        self._lost_for: str | None = None
        buffer.write(Line(self._complete_us, record=record))

    @property
    def is_joined(self) -> bool:
        return self._last is not None

    def receive(self, message: BookMessage, now: float) -> None:
        replica = self._replica
        replica.receive(message, now)
        if message.epoch < max(replica.epoch, self._last.epoch if self._last else 0):  # from a former owner
            return
        self.received_at = now
        if self.is_joined and not self._bookless and (message.epoch, message.seq) <= (replica.epoch, replica.seq):
            return
        if isinstance(message, Status) and _needs_no_book(message, replica.epoch):
            self._without_book(message)
        else:
            self._skipped()

    def reply(self, snapshot: Snapshot, now: float) -> bool:
        check(Line(0, snapshot))
        return bool(snapshot.books) and not self.is_joined and self._replica.reply(snapshot, now)

    def describe(self, record: Market) -> None:
        self.wants_record = False
        if (record := record.after(self.record)) != self.record:
            self.record = record
            self._buffer.write(Line(self._buffer.now_us(), record=record))

    def state(self, at_us: int) -> Iterator[Line]:
        """All that a reader needs who begins here."""
        yield Line(at_us, record=self.record)
        if last := self._last:
            book = last if self._bookless else self._replica.snapshot(last.sent_us)
            book.event_ms, book.recv_us = last.event_ms, last.recv_us  # a heartbeat's times were not written
            yield Line(at_us, book=book)
        elif self._lost_for:
            yield Line(at_us, loss=Loss(self.record.market, self._complete_us, self._lost_for))

    def lose(self, reason: str) -> None:
        """The caller writes the loss."""
        self._lost_for = reason
        self._replica.lose()
        self._last = None

    def miss(self, cause: str, reason: str) -> None:
        self._write_loss(cause, reason)
        self.lose(reason)

    def end_for_silence(self) -> None:
        status = self._last and self._last.status
        if status != CLOSED and not (self.ended and status == STALE):
            self._write_loss("silence", "the recorder heard nothing of the market")
        self._buffer.write(Line(self._buffer.now_us(), gone=self.record.market))

    def _accept(self, message: BookMessage) -> None:
        last = self._last
        if isinstance(message, Snapshot) and last and message.epoch == last.epoch and message.seq > last.seq + 1:
            self._skipped()
        self._write(message, bookless=False)

    def _without_book(self, status: Status) -> None:
        last = self._last
        if last and last.epoch == status.epoch and last.seq != status.seq:
            self._skipped()
        self._write(status, bookless=True)

    def _write(self, message: BookMessage, *, bookless: bool) -> None:
        self._complete_us = self._buffer.now_us()
        last, verified_ms = self._last, self._replica.verified_ms
        if last and isinstance(message, Status) and verified_ms == self._verified_ms and _repeats(message, last):
            return
        self._buffer.write(Line(self._complete_us, book=message))
        self._last, self._bookless, self._verified_ms = message, bookless, verified_ms

    def _skipped(self) -> None:
        if self.is_joined:
            self._write_loss("sequence", "the recorder missed a message")
            self._last = None

    def _write_loss(self, cause: str, reason: str) -> None:
        self._losses[cause] += 1
        self._lost_for = reason
        self._buffer.write(Line(self._buffer.now_us(), loss=Loss(self.record.market, self._complete_us, reason)))


def _repeats(status: Status, last: BookMessage) -> bool:
    """Whether it is a heartbeat."""
    reason = last.reason if isinstance(last, Status) else status.reason
    return (status.epoch, status.seq, status.status, status.reason) == (last.epoch, last.seq, last.status, reason)


def _needs_no_book(status: Status, held_epoch: int) -> bool:
    """A closed market, or a new owner that has no book yet: there is no snapshot to ask for."""
    return status.status == CLOSED or (status.status == STALE and status.seq == 0 and status.epoch != held_epoch)


CAUSES = ("sequence", "silence", "bus", "overflow", "disk", "unreadable", "venue_events")
FORGET_FEED_US = 600_000_000

_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)
_decode_book = msgspec.json.Decoder(BookMessage).decode
_decode_trade = msgspec.json.Decoder(TradeMessage).decode
_decode_lifecycle = msgspec.json.Decoder(Lifecycle).decode
_decode_health = msgspec.json.Decoder(Health).decode

log = Log(__name__)


class Writer:
    """The `on_` methods are bus handlers. Tops and heartbeats are left out, because a reader can derive them."""

    def __init__(self, buffer: LineBuffer, clock: Clock, heartbeat_secs: float, groups: tuple[str, ...] = ()) -> None:
        self.tracks: dict[str, MarketWriter] = {}
        self.losses = Counter(dict.fromkeys(CAUSES, 0))
        self._buffer, self._clock, self._heartbeat_secs, self._groups = buffer, clock, heartbeat_secs, frozenset(groups)
        self._feeds: dict[str, tuple[int, int]] = {}  # by ingestor: its last turn, and when it came
        self._received_us = buffer.now_us()
        self._checkpoint_bytes = 0  # of the buffer, when the next one is due
        self.prices = PriceWriter(buffer.write, buffer.now_us, clock, self.losses)

    def on_book(self, subject: str, payload: bytes, reply: str = "") -> None:
        now = self._clock.now()
        try:
            message = _decode_book(payload)
            check(Line(0, message))
            self._drop_if_silent(message.market, now)  # after a stall of ours, a backlog can come before the tick
            track = self.tracks.get(message.market) or self._begin(_unnamed(subject, message.market, message.source))
        except _UNREADABLE as error:  # if it was real, the next `seq` shows the loss
            log.sparingly("cannot read a book message", subject=subject, cause=str(error))
        else:
            track.receive(message, now)
            self._received_us = self._buffer.written_us

    def on_trade(self, subject: str, payload: bytes, reply: str = "") -> None:
        try:
            trade = _decode_trade(payload)
            check(Line(0, trade=trade))
            if trade.market not in self.tracks:
                self._begin(_unnamed(subject, trade.market, trade.source))
        except _UNREADABLE as error:
            self._unreadable(subject, error)
        else:
            self._buffer.write(Line(self._buffer.now_us(), trade=trade))

    def on_lifecycle(self, subject: str, payload: bytes, reply: str = "") -> None:
        try:
            message = _decode_lifecycle(payload)
            check(Line(0, lifecycle=message))
        except _UNREADABLE as error:
            self._unreadable(subject, error)
            return
        track = self.tracks.get(message.market)
        if track is None and message.type == "subscribed":
            track = self._begin(message.record)
        # A worker's copy of the record, which comes with a `gap`, can be older than the catalogue's.
        if track and (message.type != "gap" or not track.record.outcomes):
            track.describe(message.record)
        if track and message.type in ("subscribed", *ENDINGS):
            track.ended = message.type in ENDINGS
        self._buffer.write(Line(self._buffer.now_us(), lifecycle=message))

    def on_health(self, subject: str, payload: bytes, reply: str = "") -> None:
        try:
            health = _decode_health(payload)
        except _UNREADABLE as error:
            log.sparingly("cannot read a health message", cause=str(error))
        else:
            self._buffer.write(Line(self._buffer.now_us(), health=health))

    def on_feed(self, subject: str, payload: bytes, reply: str = "") -> None:
        batch, at_us = feed.decode(payload), self._buffer.now_us()
        turn, since_us = self._feeds.get(batch.source, (batch.follows, 0))
        self._feeds[batch.source] = batch.turn, at_us
        if batch.follows != turn:
            self.losses["venue_events"] += 1
            self._buffer.write(Line(at_us, venue_loss=Loss(None, since_us, "the recorder missed venue events")))
        for item in batch.records:
            if isinstance(item, feed.Change):
                if not self._groups or item.market in self.tracks:
                    self._write_event(at_us, item, "change", item.raw)
            elif isinstance(item, feed.Books) and (not self._groups or item.record.group in self._groups):
                for kind, events in ("opening", item.openings), ("catch_up", [each.raw for each in item.events]):
                    for raw in events:
                        self._write_event(at_us, item, kind, raw)
                try:
                    self.take_record(item.record, begin=True)
                except ValueError as error:
                    log.sparingly("cannot read a market's record", subject=subject, cause=str(error))

    def take_record(self, record: Market, *, begin: bool = False) -> None:
        track = self.tracks.get(record.market)
        if track is None and begin:
            self._begin(record)
        elif track and track.wants_record:
            check(Line(0, record=record))
            track.describe(record)

    def joining(self) -> list[MarketWriter]:
        """Markets whose record or book must be requested."""
        return [track for track in self.tracks.values() if track.wants_record or not track.is_joined]

    def lose_all(self, cause: str, reason: str) -> None:
        """Trades have no sequence numbers, so after any dropped message every market has a gap."""
        self.losses[cause] += 1
        self._buffer.write(Line(self._buffer.now_us(), loss=Loss(None, self._received_us, reason)))
        self.prices.lose()
        for track in self.tracks.values():
            track.lose(reason)
            track.wants_record = True

    def tick(self) -> None:
        now, at_us = self._clock.now(), self._buffer.now_us()
        for market in list(self.tracks):
            self._drop_if_silent(market, now)
        self._feeds = {key: last for key, last in self._feeds.items() if at_us - last[1] < FORGET_FEED_US}
        self.prices.tick()
        if 0 < self._checkpoint_bytes <= self._buffer.bytes:
            state = self._state(at_us)
            self._restate([Line(at_us, checkpoint=len(state)), *state])
        if at_us - self._buffer.written_us >= ALIVE_US:
            self._buffer.write(Line(at_us))

    def open_file(self, header: Header) -> int:
        """Write the lines that begin a file, and return their time."""
        at_us = self._buffer.now_us()
        self._restate([Line(at_us, header=header), *self._state(at_us)])
        return at_us

    def _state(self, at_us: int) -> list[Line]:
        return [*(line for track in self.tracks.values() for line in track.state(at_us)), *self.prices.state(at_us)]

    def _restate(self, lines: list[Line]) -> None:
        buffer, before = self._buffer, self._buffer.bytes
        for line in lines:
            buffer.write(line)
        self._checkpoint_bytes = buffer.bytes + max(CHECKPOINT_BYTES, int((buffer.bytes - before) / CHECKPOINT_SHARE))

    def _begin(self, record: Market) -> MarketWriter:
        check(Line(0, record=record))
        track = MarketWriter(record, self._buffer, self.losses, self._clock.now())
        self.tracks[record.market] = track
        return track

    def _drop_if_silent(self, market: str, now: float) -> None:
        if (track := self.tracks.get(market)) and now - track.received_at > self._heartbeat_secs:
            self.tracks.pop(market).end_for_silence()

    def _write_event(self, at_us: int, item: feed.Change[str] | feed.Books, kind: str, raw: bytes) -> None:
        event = VenueEvent(item.market, kind, item.recv_us, raw.decode(errors="replace"))
        self._buffer.write(Line(at_us, venue=event))

    def _unreadable(self, subject: str, error: Exception) -> None:
        log.sparingly("cannot read a message", subject=subject, cause=str(error))
        if track := self.tracks.get(subject.rpartition(".")[2]):
            track.miss("unreadable", "the recorder could not read a message")


def _unnamed(subject: str, market: str, source: str) -> Market:
    """Stands in for the record until the catalogue answers."""
    group = subject.split(".")[3]
    return Market(
        market=market, group=group, slug="", question="", outcomes=(), tick_size="", min_order_size="", source=source
    )
