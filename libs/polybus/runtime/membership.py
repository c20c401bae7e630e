"""A roster kept current by heartbeats on the bus."""

from collections.abc import Callable

import msgspec

from polybus.runtime.log import Log
from polybus.runtime.ports import Clock, Port
from polybus.runtime.roster import ACTIVE, BEAT_SECS, GONE, JOINING, LEAVING, TIMEOUT_SECS, Beat, Roster

TICK_SECS = 0.05
SUBJECT = "polybus.beat"

_decode = msgspec.json.Decoder(Beat).decode
log = Log(__name__)


class Membership:
    """Call `tick` every `TICK_SECS`, and ask `in_good_standing` before acting for the cluster."""

    def __init__(self, role: str, me: str, port: Port, clock: Clock, on_lapse: Callable[[], None] | None = None):
        self.roster = Roster(me)
        self.lapses = 0
        self._subject = f"{SUBJECT}.{role}"
        self._port, self._clock, self._on_lapse = port, clock, on_lapse
        self._connection = 0
        self._next_beat = self._patient_until = 0.0
        port.subscribe(self._subject, self._hear)

    def in_good_standing(self, now: float) -> bool:
        return (
            now < self.roster.lease_until
            and self._port.connection == self._connection
            and self.roster.state in (ACTIVE, LEAVING)
        )

    @property
    def is_leader(self) -> bool:
        return self.in_good_standing(self._clock.now()) and self.roster.is_leader()

    def tick(self) -> None:
        now, roster = self._clock.now(), self.roster
        deaf = self._connection != 0 and now > max(self._patient_until, roster.lease_until)
        if self._port.connection == self._connection and (roster.lapsed(now) or deaf):
            log.warning("our own heartbeat did not come back in time")
            self._port.reconnect()
        if self._port.connection != self._connection:
            self._connection = self._port.connection
            self._patient_until, self._next_beat = now + 2 * TIMEOUT_SECS, now
            self._lapse()
        before = roster.state
        roster.advance(now)
        if self._connection and (now >= self._next_beat or roster.state != before):
            self._send(now)

    def leave(self) -> None:
        """Tell the others to take over our work."""
        self.roster.state = LEAVING if self.roster.state == ACTIVE else GONE
        self._send(self._clock.now())

    def sign_off(self) -> None:
        self.roster.state = GONE
        self._send(self._clock.now())

    def _lapse(self) -> None:
        had_standing = self.roster.state not in (JOINING, GONE)
        self.roster.restart()
        if had_standing:
            self.lapses += 1
            log.warning("giving up all work until we have rejoined the cluster")
            if self._on_lapse:
                self._on_lapse()

    def _send(self, now: float) -> None:
        self._next_beat = now + BEAT_SECS - TICK_SECS / 2
        self._port.publish(self._subject, msgspec.json.encode(self.roster.beat(now)))

    def _hear(self, subject: str, payload: bytes, reply: str) -> None:
        if self._port.connection == self._connection:
            self.roster.hear(_decode(payload), self._clock.now())
