"""Moves pieces of work between the members of one role, so that each has one holder and its state goes with it.

A member that wants a key asks every peer for it. The holder hands it over once it no longer wants it and the
claimant is ready. A key that no peer holds is taken with no state.
"""

from collections.abc import Callable, Set
from typing import Protocol

import msgspec
from msgspec import Struct

SUBJECT = "polybus.custody"
ROUND_SECS = 0.1
RETRY_SECS = 1.0
IN_TRANSIT_SECS = 2.0
"""How long a key that was handed over is still reported as taken, and a claim given up still accepts it."""
OFFER_SECS = 3.0
MAX_GRANT_BYTES = 2**20
"""An answer grants no more once it has this much state, so that a large move stalls neither side."""

Mark = dict[str, int]
"""Where a claimant's own copy of the stream begins."""


class Keeper(Protocol):
    """Does the work that keys stand for."""

    pace: int
    """The most keys to take on with no state at one time, since a long stall would cost us our standing."""

    def engage(self, key: str) -> None:
        """Start buffering the key's stream."""

    def mark(self, key: str) -> Mark | None:
        """None until ready to take over."""

    def adopt(self, key: str, state: bytes | None) -> None:
        """Start publishing, from the last holder's `state` if there is one."""

    def can_release(self, key: str, mark: Mark, waited: float) -> bool:
        """Whether we have got to where the claimant's copy begins."""

    def release(self, key: str, to: str) -> bytes: ...
    def disengage(self, key: str) -> None: ...
    def contested(self, key: str) -> None:
        """Another member held the key as well, and has now stopped."""


class Claim(Struct, tag=True):
    sender: str
    round: int
    marks: dict[str, Mark | None]


class Answer(Struct, tag=True):
    sender: str
    round: int
    taken: list[str]
    states: dict[str, bytes]


class Offer(Struct, tag=True):
    """Keys that we hold, do not want, and that nobody claims: their rightful owner may think it has them."""

    sender: str
    keys: list[str]


_decode = msgspec.msgpack.Decoder(Claim | Answer | Offer).decode


class Custody:
    def __init__(self, me: str, keeper: Keeper, send: Callable[[str, bytes], None]) -> None:
        """`send` takes the name of one peer."""
        self.held: set[str] = set()
        self.handovers = 0
        self._me, self._keeper, self._send = me, keeper, send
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
    def settled(self) -> bool:
        return self.held == self._wanted

    def want(self, keys: Set[str], now: float) -> None:
        self._wanted, self._offer_at = keys, now + OFFER_SECS
        self._ready_since = {key: since for key, since in self._ready_since.items() if key not in keys}
        for key in self._claiming - keys:
            self._abandoned[key] = now
        claiming = set(keys - self.held)
        for key in sorted(claiming - self._claiming):
            if self._abandoned.pop(key, None) is None:
                self._keeper.engage(key)
        self._claiming = claiming

    def forget(self, key: str) -> None:
        """The work has ceased to exist."""
        if key in self.held or key in self._claiming or key in self._abandoned:
            self.held.discard(key)
            self._claiming.discard(key)
            self._abandoned.pop(key, None)
            self._ready_since.pop(key, None)
            self._keeper.disengage(key)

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
                marks = {key: self._keeper.mark(key) for key in sorted(self._claiming)}
                self._tell(peers, Claim(self._me, self._round, marks))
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
        for key, mark in claim.marks.items():
            if key in self.held:
                if self._may_grant(key, mark, now) and room > 0:
                    answer.states[key] = state = self._keeper.release(key, claim.sender)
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

    def _may_grant(self, key: str, mark: Mark | None, now: float) -> bool:
        if key in self._wanted or mark is None:
            return False
        return self._keeper.can_release(key, mark, now - self._ready_since.setdefault(key, now))

    def _hear(self, answer: Answer) -> None:
        for key, state in answer.states.items():
            if key in self.held:
                self._keeper.contested(key)
            elif key in self._claiming or key in self._abandoned:
                self._take(key, state)
        if answer.round == self._round:
            self._free.difference_update(answer.taken)
            self._unanswered.discard(answer.sender)
            self._take_free()

    def _take_free(self) -> None:
        if self._free and not self._unanswered:
            free = sorted(self._free & self._claiming)
            self._free = set(free[self._keeper.pace :])
            for key in free[: self._keeper.pace]:
                self._take(key, None)

    def _take(self, key: str, state: bytes | None) -> None:
        self._claiming.discard(key)
        self._abandoned.pop(key, None)
        self.held.add(key)
        self._keeper.adopt(key, state)
