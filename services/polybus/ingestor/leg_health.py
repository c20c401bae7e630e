"""Judges a shard's legs by pings, silence, lag and dead tokens, and replaces those that have a fault or are old."""

from collections.abc import Mapping

from polybus.exchange.protocol import Limits
from polybus.ingestor.dialling import ShardLegs
from polybus.ingestor.leg import REPLACEMENT, SNAPSHOT, ShardLeg
from polybus.ingestor.stream import Stream
from polybus.ingestor.subscriptions import SubscriptionQueue
from polybus.runtime.config.feed import ConnectionSettings, PoolSettings

FIRST_ANSWER_SECS = 3.0
MAX_FIRST_ANSWER_SECS = 30.0
DEAD_SHARE = 0.3
DEAD_MIN_AGE_SECS = 300.0
REPLACE_SECS = 15.0
MIN_OVERLAP_SECS = 0.3
MAX_OVERLAP_SECS = 2.0
INSIST_TIMES = 2
"""Replacements given up for want of a book, before we believe that the venue no longer has it."""


class LegHealth:
    """Closes a leg that is no use at all. One that is merely worse than it should be gets a `fault`."""

    def __init__(
        self,
        legs: ShardLegs,
        streams: Mapping[str, Stream],
        queue: SubscriptionQueue,
        settings: PoolSettings,
        limits: Limits,
        first_sweep_at: float,
    ) -> None:
        self._legs, self._streams, self._queue, self._settings, self._limits = legs, streams, queue, settings, limits
        self._sweep_at = first_sweep_at
        self._watermarks: dict[str, int] = {}
        self._advanced: list[tuple[Stream, int, list[int]]] = []

    def tick(self, now: float, exact_now: float) -> None:
        for leg in list(self._legs.all):
            if leg.is_subscribed and (failure := self._failure(leg, now, exact_now)):
                self._legs.close(leg, failure, now, failed=True)
        if now >= self._sweep_at:
            self._sweep_at = now + self._settings.max_lag_secs
            self._sweep(now)

    def _failure(self, leg: ShardLeg, now: float, exact_now: float) -> str | None:
        if now - leg.pinged_at >= self._limits.ping_secs:
            leg.ping(now, exact_now)
        if not leg.answered:
            # The wait grows, so that a slow link still gets a large first frame through.
            wait = min(FIRST_ANSWER_SECS * (1 + self._legs.breaker.failures), MAX_FIRST_ANSWER_SECS)
            overdue = not leg.awaiting or any(now >= request.deadline for request in leg.awaiting.values())
            return "no answer to the subscription" if overdue and now - (leg.subscribed_at or 0) > wait else None
        unanswered = exact_now - leg.pings[0] if leg.pings else 0.0
        if unanswered > self._limits.pong_timeout_secs:
            return "no answer to PING"
        if unanswered > self._settings.max_lag_secs:
            leg.note_fault("slow to answer PING")
        return None if leg.role == SNAPSHOT else self._silence(leg, now, exact_now)

    def _silence(self, leg: ShardLeg, now: float, exact_now: float) -> str | None:
        """Silence proves nothing, since markets can be quiet. An unanswered resubscription does."""
        if leg.heard_at < leg.probed_at:
            overdue = now - leg.probed_at >= leg.book_wait(self._queue.in_flight)
            return "silent, and no answer to a probe" if overdue else None
        if now - leg.heard_at >= self._settings.max_silent_secs:
            streams = [stream for stream in leg.streams.values() if leg.is_trusted(stream)]
            # A probe costs the leg that market for a moment, so it waits while the twin is in the same state.
            spare = [stream for stream in streams if len(stream.arbiter.trusted) > 1]
            if choice := spare or [stream for stream in streams if not stream.arbiter.has_joiners]:
                self._queue.probe(leg, choice, now, exact_now)
            elif not streams:
                leg.heard_at = now
        return None

    def _sweep(self, now: float) -> None:
        """A leg is behind if it has still not got to where the stream was at the last sweep."""
        legs = {leg.number: leg for leg in self._legs.all}
        for stream, watermark, trusted in self._advanced:
            for number in trusted:
                if number in legs and stream.arbiter.trusted.get(number, watermark) < watermark:
                    legs[number].note_fault("behind its twin")
        before, self._watermarks, self._advanced = self._watermarks, {}, []
        for stream in self._streams.values():
            arbiter = stream.arbiter
            self._watermarks[stream.id] = arbiter.watermark
            stream.note_progress()
            if before.get(stream.id, arbiter.watermark) != arbiter.watermark:
                self._advanced.append((stream, arbiter.watermark, list(arbiter.trusted)))
                arbiter.age()
        for leg in legs.values():
            dead = len(leg.dead_tokens)
            if dead and leg.age(now) >= DEAD_MIN_AGE_SECS and dead >= DEAD_SHARE * (dead + leg.tokens):
                leg.note_fault("too many dead tokens")
            for market in [market for market in leg.failures if leg.is_trusted(leg.streams[market])]:
                del leg.failures[market]


class LegReplacer:
    """Replaces one leg at a time, opening the new socket before closing the old."""

    def __init__(self, legs: ShardLegs, settings: PoolSettings, connections: ConnectionSettings) -> None:
        self._legs, self._settings, self._connections = legs, settings, connections
        self._requested: set[int] = set()
        self._aged_at = self._faulted_at = float("-inf")
        self._level_at: float | None = None  # since when the new leg has carried all that the old one does
        self._drained_at_pong = self._incomplete = 0

    def request(self) -> None:
        """Replace every present member, as soon as may be."""
        self._requested = {leg.number for leg in self._legs.members}

    def tick(self, now: float, exact_now: float) -> None:
        if (new := self._legs.with_role(REPLACEMENT)) and new.replaces:
            self._advance(new.replaces, new, now, exact_now)
        elif (due := self._due(now)) and self._legs.replace(*due, now):
            old, reason = due
            self._level_at = None
            if reason == "age":
                self._aged_at = now
            elif reason == old.fault:
                self._faulted_at = now

    def _due(self, now: float) -> tuple[ShardLeg, str] | None:
        settings, ttl = self._settings, self._connections.connection_ttl_secs
        legs = sorted((leg for leg in self._legs.members if leg.opened_at is not None), key=lambda leg: -leg.age(now))
        for leg in legs:
            if leg.number in self._requested:
                return leg, "requested"
            if leg.fault and now - self._faulted_at >= settings.health_check_interval_secs:
                return leg, leg.fault
        stagger = min(settings.stagger_offset_secs, ttl / settings.connections_per_shard)
        # Legs that were opened together take turns, so the oldest goes early enough for the last to be on time.
        soonest = max((leg.age(now) + turn * stagger for turn, leg in enumerate(legs)), default=0)
        if soonest >= ttl - self._connections.preemptive_reconnect_secs and now - self._aged_at >= stagger:
            return legs[0], "age"
        return None

    def _advance(self, old: ShardLeg, new: ShardLeg, now: float, exact_now: float) -> None:
        if new.answered and not (lacking := self._lacking(old, new)):
            if self._level_at is None:
                # PONG queues behind data: once it is here, so is every trade from before the new leg's time.
                self._level_at, self._drained_at_pong = now, old.ping(now, exact_now)
            if now - self._level_at >= (MIN_OVERLAP_SECS if old.pongs >= self._drained_at_pong else MAX_OVERLAP_SECS):
                self._incomplete = 0
                self._legs.close(old, "it was replaced", now)
        elif new.answered and not new.queued and now - new.added_at > REPLACE_SECS:
            self._incomplete += 1
            for stream in lacking:
                stream.ask_catalogue()
            self._legs.close(new, "it did not get every book", now)
            self._legs.breaker.failed(now)
        else:
            self._level_at = None

    def _lacking(self, old: ShardLeg, new: ShardLeg) -> list[Stream]:
        """The markets that would be worse off without the old leg."""
        return [
            stream
            for stream in old.streams.values()
            if not new.is_trusted(stream)
            and (new.owes_books(stream) if stream.arbiter.paused else old.is_trusted(stream))
            and not (self._incomplete >= INSIST_TIMES and new.failures.get(stream.id))
        ]
