"""A set of markets, and the redundant legs that carry it."""

from collections import Counter, deque

from polybus.exchange.stream import Notice
from polybus.ingestor.breaker import DESPERATE_SECS, STABLE_SECS, Breaker
from polybus.ingestor.health import Health
from polybus.ingestor.leg import MEMBER, SCOUT, Leg
from polybus.ingestor.pool import Pool
from polybus.ingestor.recycler import Recycler
from polybus.ingestor.repair import Repair
from polybus.ingestor.stream import Stream
from polybus.runtime.log import Log
from polybus.runtime.messages.reports import Close, ShardReport

CHANGE_GAP_SECS = 0.25
"""Between changes to the subscriptions of two legs: sockets have been seen to close soon after one."""
RECENT_TOKEN_SECS = 60.0

log = Log(__name__)


class Shard:
    """Keeps its legs dialled and subscribed. `Health` judges them, `Recycler` replaces them, `Repair` gets books."""

    def __init__(self, number: int, pool: Pool, now: float) -> None:
        self.number, self.pool = number, pool
        self.streams: dict[str, Stream] = {}
        self.legs: list[Leg] = []
        self.breaker = Breaker(pool.settings, pool.rng)
        self.health = Health(self, now)
        self.recycler = Recycler(self)
        self.repair = Repair(self)
        self._change_at = now
        self._opened = 0
        self._closes: Counter[int] = Counter()
        self._last_closes: deque[Close] = deque(maxlen=5)
        self._last_error: str | None = None

    @property
    def members(self) -> list[Leg]:
        return [leg for leg in self.legs if leg.role == MEMBER]

    def add(self, stream: Stream) -> None:
        self.streams[stream.id] = stream
        for leg in self.legs:
            leg.in_step = False

    def remove(self, streams: list[Stream]) -> None:
        for stream in streams:
            del self.streams[stream.id]
        for leg in self.legs:
            leg.unsubscribe([stream for stream in streams if stream.id in leg.streams])
            leg.in_step = False

    def tick(self, now: float) -> None:
        if not self.streams:
            for leg in list(self.legs):
                self.close(leg, "the shard has no markets", now)
            return
        self._keep_dialled(now)
        self._keep_subscribed(now)
        self.health.tick(now)
        self.repair.tick(now)
        self.recycler.tick(now)

    def dial(self, role: str, now: float) -> Leg | None:
        if leg := self.pool.dial(self.number, role, now):
            self.legs.append(leg)
        return leg

    def opened(self, leg: Leg, now: float) -> None:
        leg.opened_at = leg.heard_at = now
        self._last_error = None
        self.pool.counts.dials["opened"] += 1
        if leg.role == MEMBER:
            if sum(each.opened_at is not None for each in self.members) > self.pool.settings.connections_per_shard:
                self.close(leg, "an earlier dial succeeded too", now)
                return
            self._opened += 1
        if leg.role != SCOUT:
            self._subscribe(leg, now)
            self.pool.send_subscriptions(now)

    def closed(self, leg: Leg, code: int, reason: str, now: float) -> None:
        """The venue or the network ended the socket, or the dial failed."""
        if leg.opened_at is None:
            self._last_error = reason
            self.pool.counts.dials["failed"] += 1
            log.sparingly("cannot connect to the venue; retrying", shard=self.number, cause=reason)
        else:
            close = Close(code, round(leg.age(now), 1), now - leg.added_at < RECENT_TOKEN_SECS)
            self._last_closes.append(close)
            self._closes[code] += 1
            self.pool.counts.closed(code)
            log.warning(
                "a socket closed",
                shard=self.number,
                leg=leg.number,
                code=code,
                reason=reason,
                uptime_secs=close.uptime_secs,
                token_added=close.token_added,
            )
        final = self.pool.codec.is_final_close(code, reason)
        ended = [stream for stream in leg.streams.values() if final and not self._just_asked(leg, stream)]
        self._remove_leg(leg, f"the connection closed ({code})", now, failed=not ended)
        for stream in ended:
            stream.ended = True
            self.pool.outlet.notify(Notice("recheck", stream.id))
        self.remove(ended)

    def close(self, leg: Leg, reason: str, now: float, *, failed: bool = False) -> None:
        if leg.opened_at is not None:
            self.pool.counts.closed(None)
        (log.warning if failed else log.debug)("closing a socket", shard=self.number, leg=leg.number, reason=reason)
        self._remove_leg(leg, reason, now, failed=failed)

    def may_dial(self, now: float, *, desperate: bool = False) -> bool:
        unproven = sum(leg.dialled_at >= self.breaker.failed_at for leg in self.legs if leg.role != SCOUT)
        return self.breaker.allows(now, unproven=unproven, desperate=desperate)

    def report(self, now: float) -> ShardReport:
        lags = [leg.least_lag_ms for leg in self.legs if leg.least_lag_ms is not None]
        for leg in self.legs:
            leg.least_lag_ms = None
        return ShardReport(
            shard=self.number,
            markets=len(self.streams),
            covered=sum(stream.arbiter.covered for stream in self.streams.values()),
            breaker=self.breaker.state(now),
            legs=[leg.report(now) for leg in self.legs],
            reconnects=max(self._opened - self.pool.settings.connections_per_shard, 0),
            closes=dict(self._closes),
            last_closes=list(self._last_closes),
            last_error=self._last_error,
            venue_lag_ms=min(lags, default=None),
        )

    def _just_asked(self, leg: Leg, stream: Stream) -> bool:
        """The venue may have decided to close before it read our latest subscription."""
        return not leg.is_on_wire(stream) or (stream.id in leg.awaiting and leg.added_at != leg.subscribed_at)

    def _remove_leg(self, leg: Leg, reason: str, now: float, *, failed: bool) -> None:
        self.legs.remove(leg)
        self.pool.hang_up(leg)
        leg.end(reason)
        if failed and leg.role != SCOUT and leg.age(now) < STABLE_SECS:
            self.breaker.failed(now)
        self.recycler.lost(leg, now)

    def _keep_dialled(self, now: float) -> None:
        breaker, members = self.breaker, self.members
        if breaker.failures and any(
            leg.dialled_at >= breaker.failed_at and leg.age(now) >= STABLE_SECS for leg in members
        ):
            breaker.succeeded()
        desperate = all(leg.opened_at is None for leg in members)
        if len(members) < self.pool.settings.connections_per_shard:
            due = self.may_dial(now, desperate=desperate)
        else:  # dials that hang must not hold up the next try
            due = desperate and now - max(leg.dialled_at for leg in members) >= DESPERATE_SECS
        if due and self.dial(MEMBER, now):
            breaker.dialled(now)

    def _keep_subscribed(self, now: float) -> None:
        behind = [leg for leg in self.legs if not leg.in_step and leg.opened_at is not None and leg.role != SCOUT]
        if behind and now >= self._change_at and self._subscribe(min(behind, key=lambda leg: leg.changed_at), now):
            self._change_at = now + CHANGE_GAP_SECS

    def _subscribe(self, leg: Leg, now: float) -> bool:
        """Subscribe to as many of the missing markets as the venue's limit leaves room for."""
        room = self.pool.connections.subscriptions_per_connection - leg.tokens - len(leg.dead_tokens)
        adding = []
        for stream in self.streams.values():
            if stream.id not in leg.streams:
                room -= sum(token not in leg.dead_tokens for token in stream.tokens)
                if room < 0:
                    leg.ailment = leg.ailment or ("no room for more tokens" if leg.dead_tokens else None)
                    break
                adding.append(stream)
        leg.in_step, leg.changed_at = True, now
        self.pool.queue.add(leg, adding)
        return bool(adding)
