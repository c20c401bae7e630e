"""Who is alive among the members of one role, by heartbeats on the bus; our own lease; and who leads."""

from collections.abc import Callable
from typing import Final

import msgspec
from msgspec import Struct

from polybus.runtime.log import Log
from polybus.runtime.ports import Clock, Port

BEAT_SECS = 0.5
TIMEOUT_SECS = 2.0

JOINING: Final = "joining"
ACTIVE: Final = "active"
LEAVING: Final = "leaving"
GONE: Final = "gone"


class Beat(Struct):
    member: str
    state: str
    sent: float
    """On the sender's own clock, and of meaning only to the sender."""
    rank: int
    """Higher than that of every member that was active before this one."""
    epoch: int = 0


class Roster:
    """Our lease runs from the sending of the last beat that came back to us.

    Others hear that beat later than we sent it, so the lease ends before they take our work.
    """

    def __init__(self, me: str) -> None:
        self.me = me
        self.state: str = JOINING
        self.lease_until = float("-inf")
        self.epoch = 0
        """The highest that any member is known to have used, so that a slow clock cannot start a smaller one."""
        self._rank = 0
        self._listening_since: float | None = None
        self._peers: dict[str, tuple[Beat, float]] = {}
        self._joining_since: dict[str, float] = {}

    def beat(self, now: float) -> Beat:
        return Beat(self.me, self.state, now, self._rank, self.epoch)

    def hear(self, beat: Beat, now: float) -> None:
        self.epoch = max(self.epoch, beat.epoch)
        if beat.member != self.me:
            if beat.state == GONE:
                self._peers.pop(beat.member, None)
            else:
                self._peers[beat.member] = beat, now
                if beat.state != JOINING:
                    self._joining_since.pop(beat.member, None)
                else:
                    self._joining_since.setdefault(beat.member, now)
        elif now < beat.sent + TIMEOUT_SECS and not self.lapsed(now):
            self.lease_until = beat.sent + TIMEOUT_SECS
            if self._listening_since is None:
                self._listening_since = now

    def lapsed(self, now: float) -> bool:
        return self._listening_since is not None and now >= self.lease_until

    def restart(self) -> None:
        """Give up our lease, and listen for a whole time-out before claiming it again."""
        self.state = JOINING if self.state in (JOINING, ACTIVE) else GONE
        self.lease_until, self._listening_since = float("-inf"), None
        self._peers.clear()

    def awaits_proof(self, now: float) -> bool:
        """A time-out has passed, and counts once a beat that we send from now on has come back."""
        waits = [at for _, at in self._peers.values()]
        if self.state == JOINING and self._listening_since is not None:
            waits.append(self._listening_since)
        return any(now - at >= TIMEOUT_SECS for at in waits)

    def advance(self) -> None:
        # A peer's silence counts only as far as our own beats prove that we could have heard it.
        listened_until = self.lease_until - TIMEOUT_SECS
        self._peers = {name: peer for name, peer in self._peers.items() if listened_until - peer[1] < TIMEOUT_SECS}
        self._joining_since = {name: at for name, at in self._joining_since.items() if name in self._peers}
        since = self._listening_since
        if self.state == JOINING and since is not None and listened_until - since >= TIMEOUT_SECS:
            self.state = ACTIVE
            self._rank = 1 + max((beat.rank for beat, _ in self._peers.values()), default=0)

    def new_epoch(self, now_us: int, after: int = 0) -> int:
        self.epoch = max(now_us, self.epoch + 1, after + 1)
        return self.epoch

    def peers(self, *states: str) -> frozenset[str]:
        return frozenset(name for name, (beat, _) in self._peers.items() if beat.state in states)

    def possible_holders(self, now: float) -> frozenset[str]:
        """A joiner may be active by now, unless it has been trying so long that it must be unable to hear."""
        joiners = (name for name, since in self._joining_since.items() if now - since < 2 * TIMEOUT_SECS - BEAT_SECS)
        return self.peers(ACTIVE, LEAVING).union(joiners)

    def members(self) -> frozenset[str]:
        """Those among whom the work is shared."""
        return self.peers(ACTIVE) | ({self.me} if self.state == ACTIVE else frozenset())

    def is_leader(self) -> bool:
        """The longest active member leads, so a newcomer disturbs nothing."""
        rivals = ((beat.rank, name) for name, (beat, _) in self._peers.items() if beat.state == ACTIVE)
        return self.state == ACTIVE and all((self._rank, self.me) < rival for rival in rivals)


TICK_SECS = 0.05
SUBJECT = "polybus.beat"

_decode = msgspec.json.Decoder(Beat).decode
log = Log(__name__)


class Membership:
    """Call `tick` every `TICK_SECS`, and ask `has_lease` before acting for the cluster."""

    def __init__(self, role: str, me: str, port: Port, clock: Clock, on_lapse: Callable[[], None] | None = None):
        self.roster = Roster(me)
        self.lapses = 0
        self._term: int | None = None
        self._subject = f"{SUBJECT}.{role}"
        self._port, self._clock, self._on_lapse = port, clock, on_lapse
        self._connection = 0
        self._next_beat = self._patient_until = 0.0
        port.subscribe(self._subject, self._hear)

    def has_lease(self, now: float) -> bool:
        return (
            now < self.roster.lease_until
            and self._port.connection == self._connection
            and self.roster.state in (ACTIVE, LEAVING)
        )

    @property
    def term(self) -> int | None:
        """None unless we lead. Each time that a member begins to, it has a higher number than any it has heard of."""
        if not (self.has_lease(self._clock.now()) and self.roster.is_leader()):
            self._term = None
        elif self._term is None:
            self._term = self.roster.new_epoch(self._clock.wall_us())
        return self._term

    @property
    def is_leader(self) -> bool:
        return self.term is not None

    def supersede(self, term: int) -> None:
        """Begin a new term, above one that we did not hear of on the bus."""
        self.roster.epoch, self._term = max(self.roster.epoch, term), None

    def tick(self) -> None:
        now, roster = self._clock.now(), self.roster
        deaf = self._connection != 0 and now > max(self._patient_until, roster.lease_until)
        if self._port.connection == self._connection and (roster.lapsed(now) or deaf):
            log.warning("membership lease expired")
            self._port.reconnect()
        if self._port.connection != self._connection:
            self._connection = self._port.connection
            self._patient_until, self._next_beat = now + 2 * TIMEOUT_SECS, now
            self._lapse()
        before = roster.state
        roster.advance()
        if self._connection and (now >= self._next_beat or roster.state != before or roster.awaits_proof(now)):
            self._send(now)

    def leave(self) -> None:
        """Tell the others to take over our work."""
        self.roster.state = LEAVING if self.roster.state == ACTIVE else GONE
        self._send(self._clock.now())

    def sign_off(self) -> None:
        self.roster.state = GONE
        self._send(self._clock.now())

    def _lapse(self) -> None:
        had_lease = self.roster.state not in (JOINING, GONE)
        self.roster.restart()
        self._term = None
        if had_lease:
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
