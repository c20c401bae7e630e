"""Moves pieces of work between the members of one role, so that each has one holder and its state goes with it.

A member that wants a key asks every peer for it. The holder hands it over once it no longer wants it and the
claimant is ready. A key that no peer holds is taken with no state.
"""

import asyncio
from collections.abc import Callable, Set
from typing import Protocol

import msgspec
from msgspec import Struct

from polybus.runtime.cluster.membership import ACTIVE, GONE, JOINING, TICK_SECS, Membership
from polybus.runtime.ports import Clock, Port
from polybus.runtime.service.metrics import Metrics

SUBJECT = "polybus.handover"
ROUND_SECS = 0.1
RETRY_SECS = 1.0
IN_TRANSIT_SECS = 2.0
"""How long a key that was handed over is still reported as taken, and a claim given up still accepts it."""
OFFER_SECS = 3.0
MAX_GRANT_BYTES = 2**20
"""An answer grants no more once it has this much state, so that a large move stalls neither side."""

Positions = dict[str, int]
"""Where a claimant's own copy of each stream begins."""


class Owner(Protocol):
    """Does the work that keys stand for."""

    pace: int
    """The most keys to take on with no state at one time, since a long stall would cost us our lease."""

    def prepare(self, key: str) -> None:
        """Start buffering the key's stream."""

    def position(self, key: str) -> Positions | None:
        """None until ready to take over."""

    def take_over(self, key: str, state: bytes | None) -> None:
        """Start publishing, from the last holder's `state` if there is one."""

    def can_release(self, key: str, position: Positions, waited: float) -> bool:
        """Whether we have got to where the claimant's copy begins."""

    def release(self, key: str, to: str) -> bytes: ...
    def discard(self, key: str) -> None: ...
    def contested(self, key: str) -> None:
        """Another member held the key as well, and has now stopped."""


class Claim(Struct, tag=True):
    sender: str
    round: int
    positions: dict[str, Positions | None]


class Answer(Struct, tag=True):
    sender: str
    round: int
    taken: list[str]
    states: dict[str, bytes]


class Offer(Struct, tag=True):
    """Keys that we hold, do not want, and that nobody claims: their assigned owner may think it has them."""

    sender: str
    keys: list[str]


_decode = msgspec.msgpack.Decoder(Claim | Answer | Offer).decode


class Handover:
    def __init__(self, me: str, owner: Owner, send: Callable[[str, bytes], None]) -> None:
        """`send` takes the name of one peer."""
        self.held: set[str] = set()
        self.handovers = 0
        self._me, self._owner, self._send = me, owner, send
        self._wanted: Set[str] = frozenset()
        self._claiming: set[str] = set()
        self._abandoned: dict[str, float] = {}
        self._granted: dict[str, float] = {}
        self._ready_since: dict[str, float] = {}
        self._round = 0
        self._round_at = self._offer_at = float("-inf")
        self._unanswered: set[str] = set()
        self._free: set[str] = set()

    @property
    def is_complete(self) -> bool:
        return self.held == self._wanted

    def want(self, keys: Set[str], now: float) -> None:
        self._wanted, self._offer_at = keys, now + OFFER_SECS
        self._ready_since = {key: since for key, since in self._ready_since.items() if key not in keys}
        for key in self._claiming - keys:
            self._abandoned[key] = now
        claiming = set(keys - self.held)
        for key in sorted(claiming - self._claiming):
            if self._abandoned.pop(key, None) is None:
                self._owner.prepare(key)
        self._claiming = claiming

    def forget(self, key: str) -> None:
        """The work has ceased to exist."""
        if key in self.held or key in self._claiming or key in self._abandoned:
            self.held.discard(key)
            self._claiming.discard(key)
            self._abandoned.pop(key, None)
            self._ready_since.pop(key, None)
            self._owner.discard(key)

    def forget_all(self) -> None:
        for key in sorted({*self.held, *self._claiming, *self._abandoned}):
            self.forget(key)
        self._wanted, self._free, self._unanswered = frozenset(), set(), set()

    def tick(self, peers: Set[str], now: float) -> None:
        for key in [key for key, since in self._abandoned.items() if now - since > IN_TRANSIT_SECS]:
            self.forget(key)
        if self._granted:
            self._granted = {key: at for key, at in self._granted.items() if now - at < IN_TRANSIT_SECS}
        self._unanswered &= peers
        if self._claiming and now - self._round_at >= (RETRY_SECS if self._unanswered else ROUND_SECS):
            self._round, self._round_at = self._round + 1, now
            self._unanswered, self._free = set(peers), set(self._claiming)
            if peers:
                positions = {key: self._owner.position(key) for key in sorted(self._claiming)}
                self._tell(peers, Claim(self._me, self._round, positions))
        self._take_free()
        if now >= self._offer_at:
            self._offer_at = now + OFFER_SECS
            if unwanted := self.held - self._wanted:
                self._tell(peers, Offer(self._me, sorted(unwanted)))

    def receive(self, payload: bytes, now: float) -> None:
        message = _decode(payload)
        if isinstance(message, Claim):
            self._answer(message, now)
        elif isinstance(message, Answer):
            self._hear(message)
        elif ours := [key for key in message.keys if key in self.held and key in self._wanted]:
            self._tell({message.sender}, Claim(self._me, -1, {key: {} for key in ours}))

    def _tell(self, peers: Set[str], message: Claim | Answer | Offer) -> None:
        payload = msgspec.msgpack.encode(message)
        for peer in sorted(peers):
            self._send(peer, payload)

    def _answer(self, claim: Claim, now: float) -> None:
        answer = Answer(self._me, claim.round, [], {})
        room = MAX_GRANT_BYTES
        for key, position in claim.positions.items():
            if key in self.held:
                if self._may_grant(key, position, now) and room > 0:
                    answer.states[key] = state = self._owner.release(key, claim.sender)
                    room -= len(state)
                    self.forget(key)
                    self._granted[key] = now
                    self.handovers += 1
                else:
                    answer.taken.append(key)
            elif key in self._granted or (key in self._claiming and self._me < claim.sender):
                answer.taken.append(key)
            else:
                self._free.discard(key)  # of two claimants, the one that yields must not take it as well
        self._tell({claim.sender}, answer)

    def _may_grant(self, key: str, position: Positions | None, now: float) -> bool:
        if key in self._wanted or position is None:
            return False
        return self._owner.can_release(key, position, now - self._ready_since.setdefault(key, now))

    def _hear(self, answer: Answer) -> None:
        for key, state in answer.states.items():
            if key in self.held:
                self._owner.contested(key)
            elif key in self._claiming or key in self._abandoned:
                self._take(key, state)
        if answer.round == self._round:
            self._free.difference_update(answer.taken)
            self._unanswered.discard(answer.sender)
            self._take_free()

    def _take_free(self) -> None:
        if self._free and not self._unanswered:
            free = sorted(self._free & self._claiming)
            self._free = set(free[self._owner.pace :])
            for key in free[: self._owner.pace]:
                self._take(key, None)

    def _take(self, key: str, state: bytes | None) -> None:
        self._claiming.discard(key)
        self._abandoned.pop(key, None)
        self.held.add(key)
        self._owner.take_over(key, state)


HANDOVER_SECS = 3.4
"""The longest that a member waits for its work to be taken before it stops."""


class Member:
    """`share` gives the keys that belong to us when the work is shared among some members.

    `catch_up` brings the owner up to date and publishes what it has pending, so that a handover never overtakes
    what came before it.
    """

    def __init__(
        self,
        role: str,
        me: str,
        port: Port,
        clock: Clock,
        owner: Owner,
        share: Callable[[frozenset[str]], Set[str]],
        catch_up: Callable[[], object],
    ) -> None:
        self.me = me
        self.membership = Membership(role, me, port, clock, self._lapsed)
        self.has_lease = self.membership.has_lease
        self.handover = Handover(me, owner, self._send)
        self.members: frozenset[str] | None = None
        self._port, self._clock, self._share, self._catch_up = port, clock, share, catch_up
        self._leave_by = float("inf")
        port.subscribe(f"{SUBJECT}.{me}", self._receive)

    def tick(self) -> bool:
        """Returns whether we have a lease."""
        self.membership.tick()
        now, roster = self._clock.now(), self.membership.roster
        if not self.has_lease(now):
            return False
        if (members := roster.members()) != self.members:
            self.members = members
            self.handover.want(self._share(members), now)
        self.handover.tick(roster.possible_holders(now), now)
        return True

    def reshare(self) -> None:
        """The work has changed."""
        self.members = None

    def leave(self) -> None:
        self._leave_by = self._clock.now() + HANDOVER_SECS
        self.membership.leave()
        self.tick()

    @property
    def may_stop(self) -> bool:
        """After `leave`: our work has been taken, or there is no hope of that."""
        roster = self.membership.roster
        heirs = roster.peers(ACTIVE, JOINING)
        return roster.state == GONE or not self.handover.held or not heirs or self._clock.now() >= self._leave_by

    def export(self, metrics: Metrics) -> None:
        metrics.counter("handovers", "Markets or partitions handed to another member", lambda: self.handover.handovers)
        metrics.counter("lapses", "Times that a member gave up all its work", lambda: self.membership.lapses)

    def _lapsed(self) -> None:
        self.members = None
        self.handover.forget_all()

    def _send(self, peer: str, payload: bytes) -> None:
        self._catch_up()
        self._port.publish(f"{SUBJECT}.{peer}", payload)

    def _receive(self, subject: str, payload: bytes, reply: str) -> None:
        if self.has_lease(now := self._clock.now()) or self.membership.roster.state == JOINING:
            self._catch_up()
            self.handover.receive(payload, now)
            self._catch_up()


async def hand_over(member: Member) -> None:
    """Leave, and wait until the others have taken our work."""
    member.leave()
    while not member.may_stop:  # noqa: ASYNC110 - it turns true with time as well as with messages
        await asyncio.sleep(TICK_SECS)
