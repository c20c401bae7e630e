"""Takes each frame apart, and hands its events to the right market."""

import msgspec

from polybus.exchange import stream as kinds
from polybus.exchange.stream import DELTA, OPENING, BadEvent, Codec, Event, Notice
from polybus.ingestor.leg import ShardLeg
from polybus.ingestor.merge import StreamPosition
from polybus.ingestor.publisher import BatchPublisher
from polybus.ingestor.recent import Recent, RecentCache
from polybus.ingestor.stream import IngestorCounts, Stream
from polybus.ingestor.subscriptions import SubscriptionQueue
from polybus.runtime.log import Log
from polybus.runtime.messages import feed
from polybus.runtime.ports import Clock
from polybus.wire import subjects
from polybus.wire.books import TradeMessage

MAX_KEPT_BYTES = 2**23
MAX_KEPT_FRAMES = 4096

log = Log(__name__)


class Dispatcher:
    def __init__(
        self,
        codec: Codec,
        publisher: BatchPublisher,
        recent: RecentCache,
        queue: SubscriptionQueue,
        counts: IngestorCounts,
        clock: Clock,
    ) -> None:
        self._codec, self._publisher, self._recent = codec, publisher, recent
        self._queue, self._counts, self._clock = queue, counts, clock
        self._listed = Recent()
        self._parsed: dict[bytes, list[Event]] = {}  # the other leg's copy of a frame is usually the same bytes
        self._kept_bytes = 0

    def frames(self, leg: ShardLeg, frames: list[bytes], now: float) -> None:
        parsed, streams, number = self._parsed, leg.streams, leg.number
        won = lost = newest_ms = 0
        for frame in frames:
            events = parsed.pop(frame, None)
            if events is None:
                parsed[frame] = events = self._codec.split(frame)
            for event in events:
                stream, kind = streams.get(event.market), event.kind
                if kind > OPENING or stream is None:
                    self._other(leg, stream, event, now)
                    continue
                if stream.arbiter.receive(number, event, now):
                    won += 1
                    stream.events += 1
                    if event.ms > newest_ms:
                        newest_ms = event.ms
                else:
                    lost += 1
                if kind != DELTA:
                    leg.saw_book(stream, now, marked=kind == OPENING)
        counts, size = self._counts, sum(map(len, frames))
        leg.messages += len(frames)
        leg.bytes += size
        counts.frames += len(frames)
        counts.bytes += size
        counts.duplicates += lost
        if won or lost:
            leg.heard_at, leg.answered = now, True
        if won:
            leg.races_won += won
            counts.events += won
            lag_ms = self._publisher.recv_us // 1000 - newest_ms
            if leg.least_lag_ms is None or lag_ms < leg.least_lag_ms:
                leg.least_lag_ms = lag_ms
        self._kept_bytes += size
        if self._kept_bytes > MAX_KEPT_BYTES or len(parsed) > MAX_KEPT_FRAMES:
            parsed.clear()
            self._kept_bytes = 0

    def resume(self, stream: Stream, position: StreamPosition | None, recent: Recent | None, now: float) -> None:
        """Begin to publish a market, from where its last owner stopped if that is known, with what was held."""
        trades, stream.held_trades = stream.held_trades or (), None
        # Without a handover the held trades lie in a gap, and the last owner may have published any of them.
        stream.recent = recent or Recent({trade.id: -1 for trade in trades})
        self._recent.restore(stream.recent, now)
        if position:
            self._publisher.records.append(feed.Resume(stream.id, stream.partition))
        events = [event for raw in position.events for event in self._codec.split(raw)] if position else []
        stream.arbiter.resume(position, events, now)
        for trade in trades:
            self._publish_trade(stream, trade, now)
        for notice, ms in stream.held_notices.values():
            self._pass_on(stream, notice, ms, now)
        stream.held_notices.clear()

    def _publish_trade(
        self, stream: Stream, trade: TradeMessage, now: float, sent_after: float = float("-inf")
    ) -> bool:
        """Returns whether it was the first copy. The venue is known to have sent it after `sent_after`."""
        ceiling_ms = stream.arbiter.watermark  # a nonsensical timestamp must not shut out later trades
        forgotten = stream.recent.may_have_forgotten(trade.event_ms, sent_after)
        if forgotten or not self._recent.is_new(stream.recent, trade.id, now, min(trade.event_ms, ceiling_ms)):
            self._counts.duplicates += 1
            return False
        self._counts.trades += 1
        self._counts.events += 1
        self._publisher.messages.append((subjects.trade(stream.record.group, stream.id), msgspec.json.encode(trade)))
        return True

    def _pass_on(self, stream: Stream, notice: Notice, ms: int, now: float) -> None:
        """Act on the first copy of a change of tick size, or of a resolution."""
        if not self._recent.is_new(stream.recent, f"{notice!r}@{ms}", now):
            self._counts.duplicates += 1
        elif notice.tick_size:
            stream.send(feed.Tick, notice.tick_size)
        else:
            stream.resolve()
            self._publisher.notify(notice)

    def _other(self, leg: ShardLeg, stream: Stream | None, event: Event, now: float) -> None:
        kind = event.kind
        if kind == kinds.PONG:
            leg.ponged(now, self._clock.now())
            return
        leg.answered |= kind != kinds.LISTED
        try:
            if kind == kinds.ALREADY_SUBSCRIBED:
                self._already_subscribed(leg, now)
            elif kind == kinds.LISTED:
                self._announce(event, now)
            elif kind in (kinds.JUNK, kinds.BROKEN):
                raise BadEvent("not a known event" if kind == kinds.JUNK else "malformed")
            elif stream is None:
                self._counts.unwanted += kind != kinds.IGNORED
            else:
                leg.heard_at = now
                self._about_market(leg, stream, event, now)
        except BadEvent as error:
            leg.parse_errors += 1
            self._counts.parse_errors += 1
            sample = event.raw[:200].decode(errors="replace")
            log.sparingly("cannot read a frame", shard=leg.shard, leg=leg.number, cause=str(error), frame=sample)
            if stream is not None and kind in (kinds.BROKEN, kinds.TRADE):
                stream.arbiter.reject(leg.number, "an event could not be read")

    def _about_market(self, leg: ShardLeg, stream: Stream, event: Event, now: float) -> None:
        if event.kind == kinds.TRADE:
            trade = self._read_trade(leg, stream, event)
            if stream.arbiter.paused:
                stream.hold(trade)
            else:
                leg.races_won += self._publish_trade(stream, trade, now, leg.delivered_until)
        elif event.kind in (kinds.TICK, kinds.RESOLVED):
            notice = self._codec.notice(event.raw)
            if stream.arbiter.paused:
                stream.held_notices[notice.kind] = notice, event.ms
            else:
                self._pass_on(stream, notice, event.ms, now)

    def _read_trade(self, leg: ShardLeg, stream: Stream, event: Event) -> TradeMessage:
        trade, record = self._codec.trade(event.raw), stream.record
        outcome = next((outcome.name for outcome in record.outcomes if outcome.token == trade.token), None)
        if outcome is None:
            raise BadEvent("a trade in a token that is not the market's")
        # Without a transaction, only their number on one socket tells equal trades from copies.
        ordinal = 1 if trade.tx else leg.count_fill(trade.id)
        return TradeMessage(
            source=record.source,
            id=trade.id if ordinal == 1 else f"{trade.id}-{ordinal}",
            market=stream.id,
            token=trade.token,
            outcome=outcome,
            price=trade.price,
            size=trade.size,
            side=trade.side,
            event_ms=event.ms,
            recv_us=self._publisher.recv_us,
            tx=trade.tx,
        )

    def _announce(self, event: Event, now: float) -> None:
        notice = self._codec.notice(event.raw)
        if self._recent.is_new(self._listed, notice.market, now):
            self._publisher.notify(notice)
        else:
            self._counts.duplicates += 1

    def _already_subscribed(self, leg: ShardLeg, now: float) -> None:
        leg.heard_at = now
        if leg.awaiting:  # so an unsubscription was ignored, and those books will not come on this socket
            leg.note_fault("the venue ignored an unsubscription")
            self._queue.unsubscribe_ignored_at = now
