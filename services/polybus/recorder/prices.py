"""Records reference prices without their heartbeats, and says where it missed any. There is no I/O here."""

from collections import Counter
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from polybus.recording.format import Line, check
from polybus.runtime.log import Log
from polybus.runtime.ports import Clock
from polybus.wire.books import LIVE, STALE
from polybus.wire.prices import SILENT_SECS, PriceGap, PriceMessage, PriceUpdate

_decode = msgspec.json.Decoder(PriceMessage).decode

log = Log(__name__)


class PriceWriter:
    def __init__(
        self, write: Callable[[Line], None], now_us: Callable[[], int], clock: Clock, losses: Counter[str]
    ) -> None:
        self._write, self._now_us, self._clock, self._losses = write, now_us, clock, losses
        self._last: dict[tuple[str, str, int], PriceUpdate] = {}
        self._heard_at: dict[tuple[str, str, int], float] = {}

    def on_price(self, subject: str, payload: bytes, reply: str = "") -> None:
        try:
            message = _decode(payload)
            check(Line(0, price=message))
        except (msgspec.DecodeError, ValueError, RecursionError) as error:  # the next `seq` shows the loss
            log.sparingly("cannot read a price", subject=subject, cause=str(error))
            return
        if isinstance(message, PriceGap):
            self._write(Line(self._now_us(), price=message))
            return
        self._heard_at[message.key] = self._clock.now()
        last = self._last.get(message.key)
        if last and replace(message, sent_us=last.sent_us) == last:
            return
        if last and message.epoch == last.epoch and message.seq > last.seq + 1:
            self._losses["sequence"] += 1
            self._write(Line(self._now_us(), price=message.gap_since(last.event_ms, "the recorder missed a message")))
        self._keep(message)

    def tick(self) -> None:
        for key, price in self._last.items():
            if price.status == LIVE and self._clock.now() - self._heard_at[key] > SILENT_SECS:
                self._losses["silence"] += 1
                reason = "the recorder heard nothing of the price"
                self._keep(replace(price, status=STALE, reason=reason, sent_us=self._now_us()))

    def lose(self) -> None:
        """The caller writes a loss of everything, from which a reader works out the gaps."""
        self._last.clear()

    def state(self, at_us: int) -> list[Line]:
        return [Line(at_us, price=price) for price in self._last.values()]

    def _keep(self, price: PriceUpdate) -> None:
        self._last[price.key] = price
        self._write(Line(self._now_us(), price=price))
