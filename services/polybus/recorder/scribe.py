"""Decides what of the bus's traffic goes into the recording. There is no I/O here."""

from collections import Counter

import msgspec

from polybus.recorder.page import Page
from polybus.recorder.track import Track
from polybus.recording.format import ALIVE_US, ENDINGS, Header, Line, Loss, VenueEvent, check
from polybus.runtime.log import Log
from polybus.runtime.messages import feed
from polybus.runtime.ports import Clock
from polybus.wire.books import BookMessage, Trade
from polybus.wire.health import Health
from polybus.wire.market import Lifecycle, Market

CAUSES = ("sequence", "silence", "bus", "overflow", "disk", "unreadable", "venue_events")
FORGET_FEED_US = 600_000_000

_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)
_decode_book = msgspec.json.Decoder(BookMessage).decode
_decode_trade = msgspec.json.Decoder(Trade).decode
_decode_lifecycle = msgspec.json.Decoder(Lifecycle).decode
_decode_health = msgspec.json.Decoder(Health).decode

log = Log(__name__)


class Scribe:
    """The `on_` methods are bus handlers. Tops and heartbeats are left out, because a reader can derive them."""

    def __init__(self, page: Page, clock: Clock, heartbeat_secs: float, groups: tuple[str, ...] = ()) -> None:
        self.tracks: dict[str, Track] = {}
        self.losses = Counter(dict.fromkeys(CAUSES, 0))
        self._page, self._clock, self._heartbeat_secs, self._groups = page, clock, heartbeat_secs, frozenset(groups)
        self._feeds: dict[str, tuple[int, int]] = {}  # by ingestor: its last turn, and when it came
        self._heard_us = page.now_us()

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
            self._heard_us = self._page.written_us

    def on_trade(self, subject: str, payload: bytes, reply: str = "") -> None:
        try:
            trade = _decode_trade(payload)
            check(Line(0, trade=trade))
            if trade.market not in self.tracks:
                self._begin(_unnamed(subject, trade.market, trade.source))
        except _UNREADABLE as error:
            self._unreadable(subject, error)
        else:
            self._page.write(Line(self._page.now_us(), trade=trade))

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
        self._page.write(Line(self._page.now_us(), lifecycle=message))

    def on_health(self, subject: str, payload: bytes, reply: str = "") -> None:
        try:
            health = _decode_health(payload)
        except _UNREADABLE as error:
            log.sparingly("cannot read a health message", cause=str(error))
        else:
            self._page.write(Line(self._page.now_us(), health=health))

    def on_feed(self, subject: str, payload: bytes, reply: str = "") -> None:
        batch, at_us = feed.decode(payload), self._page.now_us()
        turn, since_us = self._feeds.get(batch.source, (batch.follows, 0))
        self._feeds[batch.source] = batch.turn, at_us
        if batch.follows != turn:
            self.losses["venue_events"] += 1
            self._page.write(Line(at_us, venue_loss=Loss(None, since_us, "the recorder missed venue events")))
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

    def joining(self) -> list[Track]:
        """Markets whose record or book must be requested."""
        return [track for track in self.tracks.values() if track.wants_record or track.needs_snapshot]

    def lose_all(self, cause: str, reason: str) -> None:
        """Trades have no sequence numbers, so after any dropped message every market has a gap."""
        self.losses[cause] += 1
        self._page.write(Line(self._page.now_us(), loss=Loss(None, self._heard_us, reason)))
        for track in self.tracks.values():
            track.lose()
            track.wants_record = True

    def tick(self) -> None:
        now, at_us = self._clock.now(), self._page.now_us()
        for market in list(self.tracks):
            self._drop_if_silent(market, now)
        self._feeds = {key: last for key, last in self._feeds.items() if at_us - last[1] < FORGET_FEED_US}
        if at_us - self._page.written_us >= ALIVE_US:
            self._page.write(Line(at_us))

    def open_file(self, header: Header) -> int:
        """Write the lines that begin a file, and return their time."""
        at_us = self._page.now_us()
        self._page.write(Line(at_us, header=header))
        for track in self.tracks.values():
            track.restate(at_us)
        return at_us

    def _begin(self, record: Market) -> Track:
        check(Line(0, record=record))
        track = Track(record, self._page, self.losses, self._clock.now())
        self.tracks[record.market] = track
        return track

    def _drop_if_silent(self, market: str, now: float) -> None:
        if (track := self.tracks.get(market)) and now - track.heard > self._heartbeat_secs:
            self.tracks.pop(market).fall_silent()

    def _write_event(self, at_us: int, item: feed.Change | feed.Books, kind: str, raw: bytes) -> None:
        event = VenueEvent(item.market, kind, item.recv_us, raw.decode(errors="replace"))
        self._page.write(Line(at_us, venue=event))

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
