"""Gets the opening books that a shard lacks: those that never came, and fresh ones for a resync."""

from collections.abc import Mapping
from dataclasses import dataclass

from polybus.ingestor.dialling import ShardLegs
from polybus.ingestor.leg import BOOK_WAIT_SECS, MEMBER, SNAPSHOT, ShardLeg
from polybus.ingestor.stream import Stream
from polybus.ingestor.subscriptions import SubscriptionQueue
from polybus.runtime.log import Log
from polybus.runtime.pacing import Backoff

ATTEMPT_BACKOFF = Backoff(1, 5)
SNAPSHOT_GAP_SECS = 0.5
SNAPSHOT_LIFE_SECS = 60.0
ESCALATE_AFTER = 2
"""Missing books are asked for this many times on one socket before another is tried."""
ESCALATE_GAP_SECS = 300.0

log = Log(__name__)


@dataclass
class _Resync:
    due: float
    attempts: int = 0


class Resyncs:
    """It renews a subscription where a twin carries on meanwhile, and otherwise dials a snapshot connection."""

    def __init__(
        self, legs: ShardLegs, streams: Mapping[str, Stream], queue: SubscriptionQueue, max_tokens: int
    ) -> None:
        self._legs, self._streams, self._queue, self._max_tokens = legs, streams, queue, max_tokens
        self._resyncs: dict[Stream, _Resync] = {}
        self._for_snapshot: dict[Stream, None] = {}
        self._escalated_at: dict[str, float] = {}
        self._dialled_at = float("-inf")

    def add(self, stream: Stream, now: float) -> None:
        self._resyncs.setdefault(stream, _Resync(now))

    def tick(self, now: float) -> None:
        for leg in self._legs.all:
            if leg.answered and (leg.awaiting or leg.retry_at):
                self._retry_missing(leg, now)
        if self._resyncs:
            self._start_resyncs(now)
        self._use_snapshot_connection(now)

    def _retry_missing(self, leg: ShardLeg, now: float) -> None:
        for market in [market for market, request in leg.awaiting.items() if now >= request.deadline]:
            stream = leg.streams[market]
            leg.give_up(stream)
            if leg.role == SNAPSHOT:
                leg.unsubscribe([stream])
                self._report_bookless(stream)
                continue
            leg.retry_later(stream, now)
            if leg.role == MEMBER and leg.failures[market] >= ESCALATE_AFTER:
                self._escalate(leg, stream, now)
        self._queue.add(leg, [leg.streams[market] for market, due in leg.retry_at.items() if now >= due])

    def _escalate(self, leg: ShardLeg, stream: Stream, now: float) -> None:
        self._escalated_at = {key: at for key, at in self._escalated_at.items() if now - at < ESCALATE_GAP_SECS}
        step = "replace" if stream.arbiter.trusted else "snapshot"
        key = f"{step} {stream.id}"
        if key not in self._escalated_at:
            self._escalated_at[key] = now
            if stream.arbiter.trusted:
                leg.note_fault("lacks books that another socket has")
            else:
                self._for_snapshot[stream] = None

    def _report_bookless(self, stream: Stream) -> None:
        if not stream.arbiter.covered and not stream.bookless:
            stream.bookless = True
            stream.stale("the venue sends no book")
            stream.ask_catalogue()
            log.sparingly("the venue sends no book for a market", market=stream.id, slug=stream.record.slug)

    def _start_resyncs(self, now: float) -> None:
        renewing: dict[ShardLeg, list[Stream]] = {}
        members = self._legs.members
        for stream, resync in list(self._resyncs.items()):
            if not stream.arbiter.wants_books or self._streams.get(stream.id) is not stream:
                del self._resyncs[stream]
            elif now >= resync.due and any(leg.owes_books(stream) for leg in self._legs.all):
                resync.due = now + ATTEMPT_BACKOFF.first  # asking again would only add to the venue's work
            elif now >= resync.due and resync.attempts and stream.arbiter.ready_ms() is not None:
                continue  # they have come, and wait for the stream to reach them
            elif now >= resync.due:
                if leg := self._leg_to_renew(stream, resync.attempts, members, now):
                    renewing.setdefault(leg, []).append(stream)
                elif resync.attempts or not stream.arbiter.has_joiners:  # else books are on their way
                    self._for_snapshot[stream] = None
                resync.attempts += 1
                resync.due = now + ATTEMPT_BACKOFF.wait(resync.attempts)
        for leg, streams in renewing.items():
            self._queue.add(leg, streams)

    def _leg_to_renew(self, stream: Stream, attempts: int, members: list[ShardLeg], now: float) -> ShardLeg | None:
        """The slower leg while another carries on; else none, for a snapshot connection; in the end the only leg."""
        legs = [leg for leg in members if leg.is_trusted(stream)]
        if not self._queue.can_unsubscribe(now) or attempts % 2 or len(legs) < (1 if attempts >= 4 else 2):
            return None
        return min(legs, key=lambda leg: (stream.arbiter.trusted[leg.number], leg.races_won / max(leg.messages, 1)))

    def _use_snapshot_connection(self, now: float) -> None:
        if self._for_snapshot:
            self._for_snapshot = {
                stream: None
                for stream in self._for_snapshot
                if self._streams.get(stream.id) is stream and (stream.arbiter.wants_books or not stream.arbiter.covered)
            }
        extra = self._legs.with_role(SNAPSHOT)
        if extra is None:
            if self._for_snapshot and now - self._dialled_at >= SNAPSHOT_GAP_SECS and self._legs.dial(SNAPSHOT, now):
                self._dialled_at = now
        elif extra.opened_at is not None:
            self._subscribe_snapshot(extra, now)
            waiting = extra.awaiting or extra.queued
            if not waiting and not any(self._needs(extra, stream, now) for stream in extra.streams.values()):
                self._legs.close(extra, "its books are fetched", now)

    def _subscribe_snapshot(self, extra: ShardLeg, now: float) -> None:
        room = self._max_tokens - extra.tokens - len(extra.dead_tokens)
        going = []
        for stream in self._for_snapshot:
            if stream.id in extra.streams:
                if self._queue.can_unsubscribe(now) and not extra.owes_books(stream):
                    going.append(stream)
            elif (room := room - len(stream.tokens)) >= 0:
                going.append(stream)
        for stream in going:
            del self._for_snapshot[stream]
        self._queue.add(extra, going)

    def _needs(self, extra: ShardLeg, stream: Stream, now: float) -> bool:
        """It stays while its books wait their turn, and while it alone carries a market."""
        if extra.is_trusted(stream):
            return len(stream.arbiter.trusted) == 1 and extra.age(now) < SNAPSHOT_LIFE_SECS
        return (
            stream.arbiter.has_joiners and now - extra.heard_at < BOOK_WAIT_SECS and extra.age(now) < SNAPSHOT_LIFE_SECS
        )
