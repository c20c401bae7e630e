"""Gets the opening books that a shard lacks: those that never came, and fresh ones for a resync."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from polybus.exchange.stream import Notice
from polybus.ingestor.leg import BOOK_WAIT_SECS, MEMBER, SCOUT, Leg
from polybus.ingestor.stream import Stream
from polybus.runtime.log import Log

if TYPE_CHECKING:
    from polybus.ingestor.shard import Shard

ATTEMPT_SECS = 1.0
SCOUT_GAP_SECS = 0.5
SCOUT_LIFE_SECS = 60.0
ESCALATE_AFTER = 2
"""Missing books are asked for this many times on one socket before another is tried."""
ESCALATE_GAP_SECS = 300.0

log = Log(__name__)


@dataclass
class _Resync:
    due: float
    attempts: int = 0


class Repair:
    def __init__(self, shard: "Shard") -> None:
        self._shard, self._pool = shard, shard.pool
        self._resyncs: dict[Stream, _Resync] = {}
        self._for_scout: dict[Stream, None] = {}
        self._escalated_at: dict[str, float] = {}
        self._scouted_at = float("-inf")

    def resync(self, stream: Stream, now: float) -> None:
        self._resyncs.setdefault(stream, _Resync(now))

    def tick(self, now: float) -> None:
        for leg in self._shard.legs:
            if leg.answered and (leg.awaiting or leg.retry_at):
                self._chase(leg, now)
        if self._resyncs:
            self._start_resyncs(now)
        self._run_scout(now)

    def _chase(self, leg: Leg, now: float) -> None:
        for market in [market for market, request in leg.awaiting.items() if now >= request.deadline]:
            stream = leg.streams[market]
            leg.give_up(stream)
            if leg.role == SCOUT:
                leg.unsubscribe([stream])
                self._report_bookless(stream)
                continue
            leg.retry_later(stream, now)
            if leg.role == MEMBER and leg.failures[market] >= ESCALATE_AFTER:
                self._escalate(leg, stream, now)
        self._pool.queue.add(leg, [leg.streams[market] for market, due in leg.retry_at.items() if now >= due])

    def _escalate(self, leg: Leg, stream: Stream, now: float) -> None:
        self._escalated_at = {key: at for key, at in self._escalated_at.items() if now - at < ESCALATE_GAP_SECS}
        step = "replace" if stream.arbiter.trusted else "scout"
        key = f"{step} {stream.id}"
        if key not in self._escalated_at:
            self._escalated_at[key] = now
            if stream.arbiter.trusted:
                leg.ailment = leg.ailment or "lacks books that another socket has"
            else:
                self._for_scout[stream] = None

    def _report_bookless(self, stream: Stream) -> None:
        if not stream.arbiter.covered and not stream.bookless:
            stream.bookless = True
            stream.stale("the venue sends no book")
            self._pool.outlet.notify(Notice("recheck", stream.id))
            log.sparingly("the venue sends no book for a market", market=stream.id, slug=stream.record.slug)

    def _start_resyncs(self, now: float) -> None:
        renewing: dict[Leg, list[Stream]] = {}
        members = self._shard.members
        for stream, resync in list(self._resyncs.items()):
            if not stream.arbiter.wants_books or self._shard.streams.get(stream.id) is not stream:
                del self._resyncs[stream]
            elif now >= resync.due and any(leg.owes_books(stream) for leg in self._shard.legs):
                resync.due = now + ATTEMPT_SECS  # asking again would only add to the venue's work
            elif now >= resync.due and resync.attempts and stream.arbiter.ready_ms() is not None:
                continue  # they have come, and wait for the stream to reach them
            elif now >= resync.due:
                if leg := self._leg_to_renew(stream, resync.attempts, members, now):
                    renewing.setdefault(leg, []).append(stream)
                elif resync.attempts or not stream.arbiter.has_joiners:  # else books are on their way
                    self._for_scout[stream] = None
                resync.attempts += 1
                resync.due = now + ATTEMPT_SECS * min(resync.attempts, 5)
        for leg, streams in renewing.items():
            self._pool.queue.add(leg, streams)

    def _leg_to_renew(self, stream: Stream, attempts: int, members: list[Leg], now: float) -> Leg | None:
        """The slower leg while another carries on; failing that a scout; and in the end even the only leg."""
        legs = [leg for leg in members if leg.is_trusted(stream)]
        if not self._pool.can_unsubscribe(now) or attempts % 2 or len(legs) < (1 if attempts >= 4 else 2):
            return None
        return min(legs, key=lambda leg: (stream.arbiter.trusted[leg.number], leg.races_won / max(leg.messages, 1)))

    def _run_scout(self, now: float) -> None:
        shard = self._shard
        if self._for_scout:
            self._for_scout = {
                stream: None
                for stream in self._for_scout
                if shard.streams.get(stream.id) is stream and (stream.arbiter.wants_books or not stream.arbiter.covered)
            }
        scout = next((leg for leg in shard.legs if leg.role == SCOUT), None)
        if scout is None:
            if self._for_scout and now - self._scouted_at >= SCOUT_GAP_SECS and shard.dial(SCOUT, now):
                self._scouted_at = now
        elif scout.opened_at is not None:
            self._send_scout(scout, now)
            waiting = scout.awaiting or scout.queued
            if not waiting and not any(self._needs(scout, stream, now) for stream in scout.streams.values()):
                shard.close(scout, "its books are fetched", now)

    def _send_scout(self, scout: Leg, now: float) -> None:
        room = self._pool.connections.subscriptions_per_connection - scout.tokens - len(scout.dead_tokens)
        going = []
        for stream in self._for_scout:
            if stream.id in scout.streams:
                if self._pool.can_unsubscribe(now) and not scout.owes_books(stream):
                    going.append(stream)
            elif (room := room - len(stream.tokens)) >= 0:
                going.append(stream)
        for stream in going:
            del self._for_scout[stream]
        self._pool.queue.add(scout, going)

    def _needs(self, scout: Leg, stream: Stream, now: float) -> bool:
        """It stays while its books wait their turn, and while it alone carries a market."""
        if scout.is_trusted(stream):
            return len(stream.arbiter.trusted) == 1 and scout.age(now) < SCOUT_LIFE_SECS
        return stream.arbiter.has_joiners and now - scout.heard_at < BOOK_WAIT_SECS and scout.age(now) < SCOUT_LIFE_SECS
