"""What an ingestor's shards share: the settings, the pace of dials and the room for extra sockets."""

from itertools import count
from random import Random

from polybus.exchange.protocol import Exchange
from polybus.exchange.sequence import SequenceRule
from polybus.ingestor.counts import Counts
from polybus.ingestor.leg import MEMBER, REPLACEMENT, Leg, Sockets
from polybus.ingestor.outlet import Outlet
from polybus.ingestor.subscriptions import SubscriptionQueue
from polybus.runtime.config import Settings
from polybus.runtime.pacing import TokenBucket

MAX_RECYCLES = 2
UNSUBSCRIBE_PAUSE_SECS = 30.0
"""After the venue has ignored an unsubscription, fresh books come from new sockets for this long."""


class Pool:
    def __init__(
        self, settings: Settings, exchange: Exchange, sockets: Sockets, outlet: Outlet, rule: SequenceRule, rng: Random
    ) -> None:
        self.settings = settings.connection_pool
        self.connections = settings.exchange_config.connections
        self.limits, self.codec = exchange.limits, exchange.codec()
        self.outlet, self.rule, self.rng = outlet, rule, rng
        self.queue = SubscriptionQueue()
        self.counts = Counts()
        self.legs: dict[int, Leg] = {}
        self.spare = MAX_RECYCLES
        """Sockets that we may have besides the shards' members."""
        self.unsubscribe_ignored_at = float("-inf")
        self.exact_now = 0.0
        self._sockets = sockets
        self._numbers = count(1)
        self._pace = TokenBucket(self.settings.dials_per_sec, max(1, self.settings.dials_per_sec / 10))

    @property
    def in_flight(self) -> int:
        """Markets whose opening books were asked for and have not come."""
        return sum(len(leg.awaiting) for leg in self.legs.values())

    def can_unsubscribe(self, now: float) -> bool:
        return now - self.unsubscribe_ignored_at >= UNSUBSCRIBE_PAUSE_SECS

    def send_subscriptions(self, now: float) -> None:
        if self.queue:
            self.queue.send(self.in_flight, now, self.exact_now)

    def dial(self, shard: int, role: str, now: float) -> Leg | None:
        """None if there is no room for the socket, or it is not yet its turn."""
        if role != MEMBER:
            extra = [leg.role for leg in self.legs.values() if leg.role != MEMBER]
            if len(extra) >= self.spare or (role == REPLACEMENT and extra.count(REPLACEMENT) >= MAX_RECYCLES):
                return None
        if not self._pace.take(now):
            return None
        leg = Leg(next(self._numbers), shard, role, self.codec, self._sockets, now)
        self.legs[leg.number] = leg
        self._sockets.dial(leg.number)
        return leg

    def hang_up(self, leg: Leg) -> None:
        del self.legs[leg.number]
        self._sockets.close(leg.number)
