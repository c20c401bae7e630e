"""Replaces a shard's legs, one at a time, opening the new socket before closing the old."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from polybus.exchange.stream import Notice
from polybus.ingestor.leg import MEMBER, REPLACEMENT, Leg
from polybus.ingestor.stream import Stream
from polybus.runtime.log import Log

if TYPE_CHECKING:
    from polybus.ingestor.shard import Shard

TIMEOUT_SECS = 15.0
MIN_OVERLAP_SECS = 0.3
MAX_OVERLAP_SECS = 2.0
INSIST_TIMES = 2
"""Replacements given up for want of a book, before we believe that the venue no longer has it."""

log = Log(__name__)


@dataclass
class _Recycle:
    old: Leg
    new: Leg
    reason: str
    level_at: float | None = None
    drained_at_pong: int = 0


class Recycler:
    def __init__(self, shard: "Shard") -> None:
        self._shard, self._pool = shard, shard.pool
        self._current: _Recycle | None = None
        self._requested: set[int] = set()
        self._planned_at = self._judged_at = float("-inf")
        self._incomplete = 0

    def request(self) -> None:
        """Replace every present member, as soon as may be."""
        self._requested = {leg.number for leg in self._shard.members}

    def tick(self, now: float) -> None:
        if self._current:
            self._advance(self._current, now)
        elif (due := self._due(now)) and self._shard.may_dial(now) and (new := self._shard.dial(REPLACEMENT, now)):
            old, reason = due
            self._current = _Recycle(old, new, reason)
            self._pool.counts.recycles["started"] += 1
            log.info("replacing a socket", shard=self._shard.number, leg=old.number, reason=reason)
            if reason == "age":
                self._planned_at = now
            elif reason == old.ailment:
                self._judged_at = now

    def lost(self, leg: Leg, now: float) -> None:
        """A socket has gone, whoever closed it."""
        if (recycle := self._current) is None or leg not in (recycle.old, recycle.new):
            return
        self._current, counts = None, self._pool.counts.recycles
        if leg is recycle.old:
            recycle.new.role, self._incomplete = MEMBER, 0
            counts["completed"] += 1
            counts["markets_moved"] += len(recycle.new.streams)
        else:
            counts["failed"] += 1
            log.warning("a replacement failed; the old socket stays", shard=self._shard.number, leg=recycle.old.number)

    def _due(self, now: float) -> tuple[Leg, str] | None:
        settings, connections = self._pool.settings, self._pool.connections
        legs = sorted((leg for leg in self._shard.members if leg.opened_at is not None), key=lambda leg: -leg.age(now))
        for leg in legs:
            if leg.number in self._requested:
                return leg, "requested"
            if leg.ailment and now - self._judged_at >= settings.health_check_interval_secs:
                return leg, leg.ailment
        ttl = connections.connection_ttl_secs
        stagger = min(settings.stagger_offset_secs, ttl / settings.connections_per_shard)
        # Legs that were opened together take turns, so the oldest goes early enough for the last to be on time.
        soonest = max((leg.age(now) + turn * stagger for turn, leg in enumerate(legs)), default=0)
        if soonest >= ttl - connections.preemptive_reconnect_secs and now - self._planned_at >= stagger:
            return legs[0], "age"
        return None

    def _advance(self, recycle: _Recycle, now: float) -> None:
        old, new = recycle.old, recycle.new
        if new.answered and not (lacking := self._lacking(old, new)):
            if recycle.level_at is None:
                # PONG queues behind data: once it is here, so is every trade from before the new leg's time.
                recycle.level_at, recycle.drained_at_pong = now, old.ping(now, self._pool.exact_now)
            overlap = now - recycle.level_at
            if overlap >= (MIN_OVERLAP_SECS if old.pongs >= recycle.drained_at_pong else MAX_OVERLAP_SECS):
                self._shard.close(old, f"replaced: {recycle.reason}", now)
        elif new.answered and not new.queued and now - new.added_at > TIMEOUT_SECS:
            self._incomplete += 1
            for stream in lacking:
                self._pool.outlet.notify(Notice("recheck", stream.id))
            self._shard.close(new, "it did not get every book", now)
            self._shard.breaker.failed(now)
        else:
            recycle.level_at = None

    def _lacking(self, old: Leg, new: Leg) -> list[Stream]:
        """The markets that would be worse off without the old leg."""
        return [
            stream
            for stream in old.streams.values()
            if not new.is_trusted(stream)
            and (new.owes_books(stream) if stream.arbiter.paused else old.is_trusted(stream))
            and not (self._incomplete >= INSIST_TIMES and new.failures.get(stream.id))
        ]
