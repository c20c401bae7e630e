"""Who is alive among the members of one role, and whether we may count ourselves."""

from typing import Final

from msgspec import Struct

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
    """Our standing is a lease that runs from the sending of the last beat that came back to us.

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
        """Give up our standing, and listen for a whole time-out before claiming it again."""
        self.state = JOINING if self.state in (JOINING, ACTIVE) else GONE
        self.lease_until, self._listening_since = float("-inf"), None
        self._peers.clear()

    def advance(self, now: float) -> None:
        # A peer's silence counts only as far as our own beats prove that we could have heard it.
        listened_until = min(now, self.lease_until - TIMEOUT_SECS + BEAT_SECS)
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
