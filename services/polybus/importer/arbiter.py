"""The ingestor's arbiter, for sockets that cannot be asked for opening books."""

from polybus.exchange.sequence import Numbering
from polybus.exchange.stream import BOOK, DELTA, OPENING, Event
from polybus.ingestor.merge import MAX_DISORDER_MS, Arbiter

MOST_HELD_WITHOUT_BOOKS = 200


class CaptureArbiter(Arbiter):
    """Any book can open a market. A socket without one is trusted once its events overlap those already merged."""

    _discarded_ms = -1
    """Events up to this venue time were let go while waiting for books."""

    def knows(self, leg: int) -> bool:
        return leg in self.trusted or leg in self._joiners

    def offer(self, leg: int, event: Event, now: float) -> bool:
        """Like `receive`, for a leg that need not have joined."""
        if leg in self.trusted:
            return self.receive(leg, event, now)
        if leg not in self._joiners:
            self.join(leg)
        if event.kind != DELTA and self._is_too_old_to_open(event):
            return False
        self.receive(leg, event, now)
        if self.covered:
            self.adopt_if_held_before(self.watermark, leg, now)
        elif (joiner := self._joiners.get(leg)) and len(joiner.held) > MOST_HELD_WITHOUT_BOOKS and not joiner.openings:
            self._discard_old(joiner.held)
        return False

    def adopt_if_held_before(self, ms: int, leg: int, now: float) -> None:
        """Adopt a leg whose copy begins before this venue time, up to which the merged stream is whole."""
        if self.awaits(leg) and (held := self._joiners[leg].held) and held[0].ms < ms:
            self.adopt(leg, now)

    def adopt(self, leg: int, now: float) -> None:
        """Trust a leg that is known to have missed nothing since the watermark."""
        if leg in self.trusted or not self.covered:
            return
        if leg not in self._joiners:
            self.join(leg)
        joiner = self._joiners[leg]
        if joiner.ready_at is None:
            joiner.ms = min([self.watermark, *(event.ms for event in joiner.held[:1])])
            self._numberings[leg] = Numbering(
                [Event(OPENING, b"", token=each) for each in self._tokens], self._was_seen
            )
            self._now.admit(leg)
            self._trust(leg, joiner, joiner.ms - 1, now)

    def _is_too_old_to_open(self, book: Event) -> bool:
        """A book that nobody asked for can be older than changes that came before it, and that we no longer hold."""
        is_late = book.kind == BOOK and 0 < self.watermark - book.ms <= MAX_DISORDER_MS
        return not self.covered and (is_late or book.ms <= self._discarded_ms)

    def _discard_old(self, held: list[Event]) -> None:
        oldest_ms = held[-1].ms - MAX_DISORDER_MS
        if held[0].ms < oldest_ms - MAX_DISORDER_MS:
            self._discarded_ms = max(event.ms for event in held if event.ms < oldest_ms)
            held[:] = (event for event in held if event.ms >= oldest_ms)
