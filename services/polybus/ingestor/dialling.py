"""Dials and closes a shard's sockets, within the ingestor's pace of dials and the shard's circuit breaker."""

from collections import Counter, deque
from itertools import count
from random import Random

from polybus.exchange.stream import Codec
from polybus.ingestor.leg import MEMBER, REPLACEMENT, SNAPSHOT, ShardLeg, Sockets
from polybus.runtime.config.feed import PoolSettings
from polybus.runtime.log import Log
from polybus.runtime.messages.reports import Close
from polybus.runtime.pacing import Backoff, TokenBucket
from polybus.runtime.service.metrics import zeros

MAX_REPLACEMENTS = 2
STABLE_SECS = 10.0
"""A socket that lives this long was a success."""
NO_LEG_SECS = 1.9
"""A shard with no working leg dials at least this often, whatever has failed."""
RECENT_TOKEN_SECS = 60.0

log = Log(__name__)


class CircuitBreaker:
    """Back-off after quick failures, then an open circuit, then one probing dial."""

    def __init__(self, settings: PoolSettings, rng: Random) -> None:
        self.failures = 0
        self.failed_at = self._next_at = self._no_leg_at = float("-inf")
        self._settings, self._rng = settings, rng
        self._backoff = Backoff(settings.backoff_initial_secs, settings.backoff_max_secs)

    def state(self, now: float) -> str:
        if self.failures < self._settings.breaker_failures:
            return "closed"
        return "open" if now < self._next_at else "half_open"

    def allows(self, now: float, *, unproven: int, no_leg: bool) -> bool:
        """`unproven` counts the sockets dialled since the last failure that are not yet known to be stable."""
        if no_leg and now >= self._no_leg_at:
            return True
        return now >= self._next_at and not (unproven and self.state(now) == "half_open")

    def dialled(self, now: float) -> None:
        self._no_leg_at = now + NO_LEG_SECS * self._rng.uniform(0.5, 1)

    def failed(self, now: float) -> None:
        self.failures, self.failed_at = self.failures + 1, now
        if self.failures >= self._settings.breaker_failures:
            self._next_at = now + self._settings.breaker_open_secs
        else:
            self._next_at = now + self._backoff.wait(self.failures) * self._rng.uniform(0.5, 1)

    def succeeded(self) -> None:
        self.failures, self._next_at = 0, float("-inf")


class ConnectionPool:
    """All of an ingestor's sockets."""

    def __init__(self, dials_per_sec: float, codec: Codec, sockets: Sockets) -> None:
        self.legs: dict[int, ShardLeg] = {}
        self.spare = MAX_REPLACEMENTS
        """Sockets that we may have besides the shards' members."""
        self.dials = zeros("opened", "failed")
        self.closes = zeros("1000", "1006", "1008", "1013", "ours", "other")
        self.recycles = zeros("started", "completed", "failed", "markets_moved")
        self._codec, self._sockets, self._numbers = codec, sockets, count(1)
        self._pace = TokenBucket(dials_per_sec, max(1, dials_per_sec / 10))

    def dial(self, shard: int, role: str, now: float) -> ShardLeg | None:
        """None if there is no room for the socket, or it is not yet its turn."""
        if role != MEMBER:
            extra = [leg.role for leg in self.legs.values() if leg.role != MEMBER]
            if len(extra) >= self.spare or (role == REPLACEMENT and extra.count(REPLACEMENT) >= MAX_REPLACEMENTS):
                return None
        if not self._pace.take(now):
            return None
        leg = ShardLeg(next(self._numbers), shard, role, self._codec, self._sockets, now)
        self.legs[leg.number] = leg
        self._sockets.dial(leg.number)
        return leg

    def hang_up(self, leg: ShardLeg) -> None:
        del self.legs[leg.number]
        self._sockets.close(leg.number)


class ShardLegs:
    """One shard's sockets. It keeps `connections_per_shard` members dialled."""

    def __init__(self, shard: int, pool: ConnectionPool, settings: PoolSettings, rng: Random) -> None:
        self.all: list[ShardLeg] = []
        self.breaker = CircuitBreaker(settings, rng)
        self.closes: Counter[int] = Counter()
        self.last_closes: deque[Close] = deque(maxlen=5)
        self.last_error: str | None = None
        self.reconnects = -settings.connections_per_shard
        self._shard, self._pool, self._wanted = shard, pool, settings.connections_per_shard

    @property
    def members(self) -> list[ShardLeg]:
        return [leg for leg in self.all if leg.role == MEMBER]

    def with_role(self, role: str) -> ShardLeg | None:
        return next((leg for leg in self.all if leg.role == role), None)

    def keep_dialled(self, now: float) -> None:
        breaker, members = self.breaker, self.members
        if any(leg.dialled_at >= breaker.failed_at and leg.age(now) >= STABLE_SECS for leg in members):
            breaker.succeeded()
        no_leg = all(leg.opened_at is None for leg in members)
        if len(members) < self._wanted:
            due = self._may_dial(now, no_leg=no_leg)
        else:  # dials that hang must not hold up the next try
            due = no_leg and now - max(leg.dialled_at for leg in members) >= NO_LEG_SECS
        if due and self.dial(MEMBER, now):
            breaker.dialled(now)

    def dial(self, role: str, now: float) -> ShardLeg | None:
        if leg := self._pool.dial(self._shard, role, now):
            self.all.append(leg)
        return leg

    def replace(self, old: ShardLeg, reason: str, now: float) -> bool:
        """Dial a socket that takes the place of `old` once that is closed. Returns whether it was dialled."""
        if not self._may_dial(now) or (new := self.dial(REPLACEMENT, now)) is None:
            return False
        new.replaces = old
        self._pool.recycles["started"] += 1
        log.info("replacing a socket", shard=self._shard, leg=old.number, reason=reason)
        return True

    def opened(self, leg: ShardLeg, now: float) -> bool:
        """Returns whether the socket is still wanted."""
        leg.opened_at = leg.heard_at = now
        self.last_error = None
        self._pool.dials["opened"] += 1
        if sum(each.opened_at is not None for each in self.members) > self._wanted and leg.role == MEMBER:
            self.close(leg, "an earlier dial succeeded too", now)
            return False
        self.reconnects += leg.role == MEMBER
        return True

    def closed(self, leg: ShardLeg, code: int, reason: str, now: float, *, failed: bool) -> None:
        """The venue or the network ended the socket, or the dial failed."""
        if leg.opened_at is None:
            self.last_error = reason
            self._pool.dials["failed"] += 1
            log.sparingly("cannot connect to the venue; retrying", shard=self._shard, cause=reason)
        else:
            uptime, added = round(leg.age(now), 1), now - leg.added_at < RECENT_TOKEN_SECS
            self.last_closes.append(Close(code, uptime, added))
            self.closes[code] += 1
            self._pool.closes[str(code) if str(code) in self._pool.closes else "other"] += 1
            where = {"shard": self._shard, "leg": leg.number}
            log.warning("a socket closed", **where, code=code, reason=reason, uptime_secs=uptime, token_added=added)
        self._remove(leg, f"the connection closed ({code})", now, failed=failed)

    def close(self, leg: ShardLeg, reason: str, now: float, *, failed: bool = False) -> None:
        self._pool.closes["ours"] += leg.opened_at is not None
        (log.warning if failed else log.debug)("closing a socket", shard=self._shard, leg=leg.number, reason=reason)
        self._remove(leg, reason, now, failed=failed)

    def _may_dial(self, now: float, *, no_leg: bool = False) -> bool:
        unproven = sum(leg.dialled_at >= self.breaker.failed_at for leg in self.all if leg.role != SNAPSHOT)
        return self.breaker.allows(now, unproven=unproven, no_leg=no_leg)

    def _remove(self, leg: ShardLeg, reason: str, now: float, *, failed: bool) -> None:
        self.all.remove(leg)
        self._pool.hang_up(leg)
        leg.end(reason)
        if failed and leg.role != SNAPSHOT and leg.age(now) < STABLE_SECS:
            self.breaker.failed(now)
        if leg.replaces:
            self._pool.recycles["failed"] += 1
            log.warning("a replacement failed; the old socket stays", shard=self._shard, leg=leg.replaces.number)
        elif (new := self.with_role(REPLACEMENT)) and new.replaces is leg:
            new.role, new.replaces = MEMBER, None
            self._pool.recycles.update(completed=1, markets_moved=len(new.streams))
