"""A member that shares keyed work with the others of its role: membership and custody, joined up."""

import asyncio
from collections.abc import Callable, Set

from polybus.runtime import custody
from polybus.runtime.custody import Custody, Keeper
from polybus.runtime.membership import TICK_SECS, Membership
from polybus.runtime.metrics import Metrics
from polybus.runtime.ports import Clock, Port
from polybus.runtime.roster import ACTIVE, GONE, JOINING

HANDOVER_SECS = 3.4
"""The longest that a member waits for its work to be taken before it stops."""


class Member:
    """`share` gives the keys that belong to us when the work is shared among some members.

    `catch_up` brings the keeper up to date and publishes what it has pending, so that a handover never overtakes
    what came before it.
    """

    def __init__(
        self,
        role: str,
        me: str,
        port: Port,
        clock: Clock,
        keeper: Keeper,
        share: Callable[[frozenset[str]], Set[str]],
        catch_up: Callable[[], object],
    ) -> None:
        self.me = me
        self.membership = Membership(role, me, port, clock, self._lapsed)
        self.in_good_standing = self.membership.in_good_standing
        self.custody = Custody(me, keeper, self._send)
        self.members: frozenset[str] | None = None
        self._port, self._clock, self._share, self._catch_up = port, clock, share, catch_up
        self._leave_by = float("inf")
        port.subscribe(f"{custody.SUBJECT}.{me}", self._receive)

    def tick(self) -> bool:
        """Returns whether we are in good standing."""
        self.membership.tick()
        now, roster = self._clock.now(), self.membership.roster
        if not self.in_good_standing(now):
            return False
        if (members := roster.members()) != self.members:
            self.members = members
            self.custody.want(self._share(members), now)
        self.custody.tick(roster.possible_holders(now), now)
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
        return roster.state == GONE or not self.custody.held or not heirs or self._clock.now() >= self._leave_by

    def export(self, metrics: Metrics) -> None:
        metrics.counter("handovers", "Markets or partitions handed to another member", lambda: self.custody.handovers)
        metrics.counter("lapses", "Times that a member gave up all its work", lambda: self.membership.lapses)

    def _lapsed(self) -> None:
        self.members = None
        self.custody.forget_all()

    def _send(self, peer: str, payload: bytes) -> None:
        self._catch_up()
        self._port.publish(f"{custody.SUBJECT}.{peer}", payload)

    def _receive(self, subject: str, payload: bytes, reply: str) -> None:
        if self.in_good_standing(now := self._clock.now()) or self.membership.roster.state == JOINING:
            self._catch_up()
            self.custody.receive(payload, now)
            self._catch_up()


async def hand_over(member: Member) -> None:
    """Leave, and wait until the others have taken our work."""
    member.leave()
    while not member.may_stop:  # noqa: ASYNC110 - it turns true with time as well as with messages
        await asyncio.sleep(TICK_SECS)
