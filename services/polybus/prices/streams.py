"""Turns a socket's ticks into the messages on `pm.v1.price`, with status, heartbeats and gaps. There is no I/O here."""

from collections import Counter
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from polybus.exchange.prices import Lost, PriceKey, Refused, Ticks
from polybus.runtime.ports import Clock
from polybus.wire.books import LIVE, STALE
from polybus.wire.market import Market
from polybus.wire.prices import HEARTBEAT_SECS, SPOT, TWAP, PriceMessage, PriceUpdate

MAX_PRICES = 64
"""On one socket."""
MAX_STEP_MS = 1500
"""Providers tick every second, so ticks further apart than this have one missing between them."""
MAX_AHEAD_MS = 10_000
"""A tick from further in the future is ignored, or every true one would seem to be a repeat."""

WAITING = "waiting for the first tick"
OLD = "this tick is from the past"


def keys_of(records: Iterable[Market]) -> list[PriceKey]:
    """The prices that these markets resolve by, and their spot prices."""
    keys = set()
    for record in records:
        if record.underlying:
            keys.add(PriceKey(record.underlying, SPOT))
            keys.update([PriceKey(record.underlying, TWAP, record.twap_secs)] if record.twap_secs else [])
    return sorted(keys)[:MAX_PRICES]


class _PriceState:
    def __init__(self, price: PriceUpdate, now: float) -> None:
        self.price = price
        self.sent_at = float("-inf")
        self.ticked_at = now
        self.ticked_on_socket = False
        self.lost: str | None = None
        """Why ticks are certainly missing."""
        self.interrupted: str | None = None
        """Why they may be."""


class PriceStreams:
    """Call `tick` several times a second."""

    def __init__(self, publish: Callable[[PriceMessage], None], clock: Clock, max_silent_secs: float) -> None:
        self.counts = Counter(ticks=0, gaps=0)
        self._publish, self._clock, self._max_silent_secs = publish, clock, max_silent_secs
        self._streams: dict[PriceKey, _PriceState] = {}
        self._epoch = 0

    @property
    def prices(self) -> dict[PriceKey, PriceUpdate]:
        return {key: stream.price for key, stream in self._streams.items()}

    def want(self, keys: Iterable[PriceKey], source: str, reason: str = "no followed series needs it") -> None:
        """The `reason` is for those that are left out."""
        keys = list(keys)
        for key in [key for key, stream in self._streams.items() if key not in keys or stream.price.source != source]:
            self._mark_stale(self._streams.pop(key), reason)
        for key in keys:
            if key not in self._streams:
                price = PriceUpdate(
                    **key._asdict(),
                    epoch=self._new_epoch(),
                    seq=0,
                    event_ms=0,
                    recv_us=0,
                    sent_us=0,
                    source=source,
                    provider="",
                    status=STALE,
                    value=None,
                    reason=WAITING,
                )
                self._streams[key] = _PriceState(price, self._clock.now())

    def receive(self, event: Ticks | Refused | Lost) -> None:
        for key, stream in self._streams.items():
            if isinstance(event, Lost):
                stream.lost = "the venue dropped frames" if key.kind == event.kind else stream.lost
            elif isinstance(event, Refused):
                if event.key in (key, None):
                    self._mark_stale(stream, event.reason)
            elif event.key == key:
                self._take(stream, event)

    def disconnected(self, keys: Iterable[PriceKey], reason: str) -> None:
        for key in keys:
            self._streams[key].ticked_on_socket = False
            self._mark_stale(self._streams[key], reason)

    def is_stalled(self, subscribed: Iterable[PriceKey], open_secs: float) -> bool:
        """Whether a new socket may help. A price that the venue never sends must not cost the others theirs."""
        now, streams = self._clock.now(), [self._streams[key] for key in subscribed if key in self._streams]
        silent = [stream for stream in streams if min(now - stream.ticked_at, open_secs) > self._max_silent_secs]
        return any(stream.ticked_on_socket for stream in silent) or 0 < len(silent) == len(streams)

    def tick(self) -> None:
        now = self._clock.now()
        for stream in self._streams.values():
            if stream.price.status == LIVE and self._is_old(stream):
                self._mark_stale(stream, f"no tick is newer than {self._max_silent_secs:g} s")
            elif now - stream.sent_at >= HEARTBEAT_SECS:
                self._send(stream, stream.price)

    def _take(self, stream: _PriceState, ticks: Ticks) -> None:
        now_us, last = self._clock.wall_us(), stream.price
        if last.provider != ticks.provider and last.seq:  # two providers' ticks never share a sequence
            stream.price = replace(last, epoch=self._new_epoch(), seq=0)
            stream.lost = f"the venue has changed the provider from {last.provider} to {ticks.provider}"
        points = {ms: value for ms, value in ticks.points if last.event_ms < ms <= now_us // 1000 + MAX_AHEAD_MS}
        newest_ms = max(points, default=0)
        for ms, value in sorted(points.items()):
            before, stream.ticked_at, stream.ticked_on_socket = stream.price, self._clock.now(), True
            stream.price = replace(
                before, provider=ticks.provider, seq=before.seq + 1, value=value, event_ms=ms, recv_us=now_us
            )
            is_live = ms == newest_ms and not self._is_old(stream)
            price = replace(stream.price, status=LIVE if is_live else STALE, reason=None if is_live else OLD)
            if stream.lost or ms - before.event_ms > MAX_STEP_MS:
                usual = "the venue sent none" if before.event_ms else "the stream has just begun"
                reason = stream.lost or (before.event_ms and stream.interrupted) or usual
                self._publish(replace(price.gap_since(before.event_ms, reason), sent_us=now_us))
                self.counts["gaps"] += 1
            stream.lost = stream.interrupted = None
            self.counts["ticks"] += 1
            self._send(stream, price)

    def _is_old(self, stream: _PriceState) -> bool:
        """By both clocks: a socket can lag without falling silent, and our wall clock can be behind."""
        age_secs = self._clock.wall_us() / 1e6 - stream.price.event_ms / 1000
        return max(age_secs, self._clock.now() - stream.ticked_at) > self._max_silent_secs

    def _mark_stale(self, stream: _PriceState, reason: str) -> None:
        stream.interrupted = stream.interrupted or reason
        if (stream.price.status, stream.price.reason) != (STALE, reason):
            self._send(stream, replace(stream.price, status=STALE, reason=reason))

    def _send(self, stream: _PriceState, price: PriceUpdate) -> None:
        stream.price, stream.sent_at = replace(price, sent_us=self._clock.wall_us()), self._clock.now()
        self._publish(stream.price)

    def _new_epoch(self) -> int:
        self._epoch = max(self._epoch + 1, self._clock.wall_us())
        return self._epoch
