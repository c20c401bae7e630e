"""Judges a shard's legs: pings, silence, lag and dead tokens."""

from typing import TYPE_CHECKING

from polybus.ingestor.leg import SCOUT, Leg
from polybus.ingestor.stream import Stream

if TYPE_CHECKING:
    from polybus.ingestor.shard import Shard

FIRST_ANSWER_SECS = 3.0
MAX_FIRST_ANSWER_SECS = 30.0
DEAD_SHARE = 0.3
DEAD_MIN_AGE_SECS = 300.0


class Health:
    """Closes a leg that is no use at all. One that is merely worse than it should be gets an `ailment`."""

    def __init__(self, shard: "Shard", now: float) -> None:
        self._shard, self._pool = shard, shard.pool
        # Shards start together; a random phase keeps their sweeps from falling into one turn of the loop.
        self._sweep_at = now + self._pool.settings.max_lag_secs * self._pool.rng.random()
        self._watermarks: dict[str, int] = {}
        self._advanced: list[tuple[Stream, int, list[int]]] = []
        self._probes = 0

    def tick(self, now: float) -> None:
        for leg in list(self._shard.legs):
            if leg.is_subscribed and (fault := self._fault(leg, now)):
                self._shard.close(leg, fault, now, failed=True)
        if now >= self._sweep_at:
            self._sweep_at = now + self._pool.settings.max_lag_secs
            self._sweep(now)

    def _fault(self, leg: Leg, now: float) -> str | None:
        pool = self._pool
        if now - leg.pinged_at >= pool.limits.ping_secs:
            leg.ping(now, pool.exact_now)
        if not leg.answered:
            # The patience grows, so that a slow link still gets a large first frame through.
            patience = min(FIRST_ANSWER_SECS * (1 + self._shard.breaker.failures), MAX_FIRST_ANSWER_SECS)
            overdue = now - (leg.subscribed_at or 0) > patience and self._books_overdue(leg, now)
            return "no answer to the subscription" if overdue else None
        unanswered = pool.exact_now - leg.pings[0] if leg.pings else 0.0
        if unanswered > pool.limits.pong_timeout_secs:
            return "no answer to PING"
        if unanswered > pool.settings.max_lag_secs:
            leg.ailment = leg.ailment or "slow to answer PING"
        return None if leg.role == SCOUT else self._silence(leg, now)

    def _silence(self, leg: Leg, now: float) -> str | None:
        """Silence proves nothing, since markets can be quiet. An unanswered resubscription does."""
        if leg.probed_at is not None:
            if leg.heard_at < leg.probed_at:
                return "silent, and no answer to a probe" if self._probe_overdue(leg, now) else None
            leg.probed_at = None
        if now - leg.heard_at >= self._pool.settings.max_silent_secs:
            self._probe(leg, now)
        return None

    def _probe(self, leg: Leg, now: float) -> None:
        streams = [stream for stream in leg.streams.values() if leg.is_trusted(stream)]
        if not streams:
            leg.heard_at = now
            return
        self._probes += 1
        self._pool.counts.probes += 1
        stream = streams[self._probes % len(streams)]
        leg.probed_at = now
        if self._pool.can_unsubscribe(now):
            stream.renewed_at = now
            leg.subscribe([stream], now, self._pool.exact_now, self._pool.in_flight)
        else:
            leg.ask_for([stream], now)

    def _probe_overdue(self, leg: Leg, now: float) -> bool:
        return now - (leg.probed_at or 0) >= leg.patience(self._pool.in_flight)

    @staticmethod
    def _books_overdue(leg: Leg, now: float) -> bool:
        return not leg.awaiting or any(now >= request.deadline for request in leg.awaiting.values())

    def _sweep(self, now: float) -> None:
        """A leg is behind if it has still not got to where the stream was at the last sweep."""
        legs = {leg.number: leg for leg in self._shard.legs}
        for stream, watermark, trusted in self._advanced:
            for number in trusted:
                if number in legs and stream.arbiter.trusted.get(number, watermark) < watermark:
                    legs[number].ailment = legs[number].ailment or "behind its twin"
        before, self._watermarks, self._advanced = self._watermarks, {}, []
        for stream in self._shard.streams.values():
            arbiter = stream.arbiter
            self._watermarks[stream.id] = arbiter.watermark
            stream.note_progress()
            if before.get(stream.id, arbiter.watermark) != arbiter.watermark:
                self._advanced.append((stream, arbiter.watermark, list(arbiter.trusted)))
                arbiter.age()
        for leg in legs.values():
            dead = len(leg.dead_tokens)
            if dead and leg.age(now) >= DEAD_MIN_AGE_SECS and dead >= DEAD_SHARE * (dead + leg.tokens):
                leg.ailment = leg.ailment or "too many dead tokens"
            for market in [market for market in leg.failures if leg.is_trusted(leg.streams[market])]:
                del leg.failures[market]
