"""The opportunities that are open, and those that closed last. There is no I/O here, and no clock."""

from collections import deque

from msgspec import Struct
from msgspec.structs import replace

from polybus.wire.arb import Opportunity

MAX_OPEN = 2000
MAX_SHOWN = 50
MAX_CLOSED = 12
EXPIRED = "expired"


class Shown(Struct):
    count: int
    """Of open ones; `open` has the oldest `MAX_SHOWN`."""
    open: list[Opportunity]
    closed: list[Opportunity]
    """Newest first, each as it last stood while open."""


class Opportunities:
    def __init__(self) -> None:
        self._open: dict[str, tuple[Opportunity, float]] = {}
        self._closed: deque[Opportunity] = deque(maxlen=MAX_CLOSED)

    def receive(self, message: Opportunity, now: float) -> None:
        if message.type == "closed":
            self._close(message.id, message.reason, message.sent_us)
        elif message.id in self._open or len(self._open) < MAX_OPEN:
            # Its times are on another machine's clock, or a recording's, so only their difference is used.
            self._open[message.id] = message, now + (message.expires_us - message.sent_us) / 1e6
            if message.id in (closed.id for closed in self._closed):
                self._closed = deque((each for each in self._closed if each.id != message.id), MAX_CLOSED)

    def expire(self, now: float) -> None:
        for message, deadline in list(self._open.values()):
            if deadline <= now:
                self._close(message.id, EXPIRED, message.sent_us)

    def shown(self) -> Shown:
        oldest = [message for message, _ in list(self._open.values())[:MAX_SHOWN]]
        return Shown(len(self._open), oldest, list(self._closed))

    def _close(self, name: str, reason: str | None, sent_us: int) -> None:
        if held := self._open.pop(name, None):
            self._closed.appendleft(replace(held[0], type="closed", reason=reason, sent_us=sent_us))
