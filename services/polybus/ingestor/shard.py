"""A set of markets, and the redundant legs that carry it."""

from random import Random

from polybus.exchange.protocol import Limits
from polybus.ingestor.dialling import ConnectionPool, ShardLegs
from polybus.ingestor.leg import SNAPSHOT, ShardLeg
from polybus.ingestor.leg_health import LegHealth, LegReplacer
from polybus.ingestor.resync import Resyncs
from polybus.ingestor.stream import Stream
from polybus.ingestor.subscriptions import SubscriptionQueue
from polybus.runtime.config import Settings
from polybus.runtime.messages.reports import ShardReport

CHANGE_GAP_SECS = 0.25
"""Between changes to the subscriptions of two legs: sockets have been seen to close soon after one."""


class Shard:
    """Keeps its legs subscribed to its markets."""

    def __init__(
        self,
        number: int,
        pool: ConnectionPool,
        queue: SubscriptionQueue,
        settings: Settings,
        limits: Limits,
        rng: Random,
        now: float,
    ) -> None:
        pooling, connections = settings.connection_pool, settings.exchange_config.connections
        self.number, self._queue, self._max_tokens = number, queue, connections.subscriptions_per_connection
        self.streams: dict[str, Stream] = {}
        self.legs = ShardLegs(number, pool, pooling, rng)
        self.replacer = LegReplacer(self.legs, pooling, connections)
        self.resyncs = Resyncs(self.legs, self.streams, queue, self._max_tokens)
        # Shards start together; a random phase keeps their sweeps from falling into one turn of the loop.
        first_sweep_at = now + pooling.max_lag_secs * rng.random()
        self._health = LegHealth(self.legs, self.streams, queue, pooling, limits, first_sweep_at)
        self._change_at = now

    def add(self, stream: Stream) -> None:
        self.streams[stream.id] = stream
        for leg in self.legs.all:
            leg.in_step = False

    def remove(self, streams: list[Stream]) -> None:
        for stream in streams:
            del self.streams[stream.id]
        for leg in self.legs.all:
            leg.unsubscribe([stream for stream in streams if stream.id in leg.streams])
            leg.in_step = False

    def tick(self, now: float, exact_now: float) -> None:
        if not self.streams:
            for leg in list(self.legs.all):
                self.legs.close(leg, "the shard has no markets", now)
            return
        self.legs.keep_dialled(now)
        behind = [
            leg for leg in self.legs.all if not leg.in_step and leg.opened_at is not None and leg.role != SNAPSHOT
        ]
        if behind and now >= self._change_at and self._subscribe(min(behind, key=lambda leg: leg.changed_at), now):
            self._change_at = now + CHANGE_GAP_SECS
        self._health.tick(now, exact_now)
        self.resyncs.tick(now)
        self.replacer.tick(now, exact_now)

    def opened(self, leg: ShardLeg, now: float) -> None:
        if self.legs.opened(leg, now) and leg.role != SNAPSHOT:
            self._subscribe(leg, now)

    def closed(self, leg: ShardLeg, code: int, reason: str, now: float, *, all_ended: bool) -> None:
        """With `all_ended`, the venue says that every market of the socket has ended."""
        ended = [stream for stream in leg.streams.values() if all_ended and leg.venue_knows_of(stream)]
        self.legs.closed(leg, code, reason, now, failed=not ended)
        for stream in ended:
            stream.ended = True
            stream.ask_catalogue()
        self.remove(ended)

    def report(self, now: float) -> ShardReport:
        legs = self.legs
        lags = [leg.least_lag_ms for leg in legs.all if leg.least_lag_ms is not None]
        for leg in legs.all:
            leg.least_lag_ms = None
        carrying = [leg for leg in legs.all if any(map(leg.is_trusted, leg.streams.values()))]
        return ShardReport(
            shard=self.number,
            markets=len(self.streams),
            covered=sum(stream.arbiter.covered for stream in self.streams.values()),
            breaker=legs.breaker.state(now),
            legs=[leg.report(now) for leg in legs.all],
            reconnects=max(legs.reconnects, 0),
            closes=dict(legs.closes),
            last_closes=list(legs.last_closes),
            last_error=legs.last_error,
            venue_lag_ms=min(lags, default=None),
            silence_ms=round(1000 * (now - max(leg.heard_at for leg in carrying))) if carrying else None,
        )

    def _subscribe(self, leg: ShardLeg, now: float) -> bool:
        """Subscribe to as many of the missing markets as the venue's limit leaves room for."""
        room = self._max_tokens - leg.tokens - len(leg.dead_tokens)
        adding = []
        for stream in self.streams.values():
            if stream.id not in leg.streams:
                room -= sum(token not in leg.dead_tokens for token in stream.tokens)
                if room < 0:
                    if leg.dead_tokens:
                        leg.note_fault("no room for more tokens")
                    break
                adding.append(stream)
        leg.in_step, leg.changed_at = True, now
        self._queue.add(leg, adding)
        return bool(adding)
