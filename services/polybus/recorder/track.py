"""What is written of one market. There is no I/O here."""

from collections import Counter

from polybus.client import Replica
from polybus.recorder.page import Page
from polybus.recording.format import Line, Loss, check
from polybus.wire.books import CLOSED, STALE, BookMessage, Snapshot, Status
from polybus.wire.market import Market


class Track:
    """Writes only what follows on from the last book written, and otherwise a loss and then a snapshot."""

    def __init__(self, record: Market, page: Page, losses: Counter[str], now: float) -> None:
        self.record = record
        self.wants_record = not record.outcomes
        self.ended = False
        """It was dropped or has closed, so its silence is to be expected."""
        self.heard = now
        self._page, self._losses = page, losses
        self._replica = Replica(on_accept=self._accept)
        self._last: BookMessage | None = None  # written last, unless something has been missed since
        self._bookless = False
        self._verified_ms: int | None = None
        self._sure_us = page.now_us()  # nothing is missing up to this time
        self.restate(self._sure_us)

    @property
    def in_step(self) -> bool:
        return self._last is not None

    @property
    def needs_snapshot(self) -> bool:
        return self._last is None

    def receive(self, message: BookMessage, now: float) -> None:
        replica = self._replica
        replica.receive(message, now)
        if message.epoch < max(replica.epoch, self._last.epoch if self._last else 0):  # from a former owner
            return
        self.heard = now
        if self.in_step and not self._bookless and (message.epoch, message.seq) <= (replica.epoch, replica.seq):
            return
        if isinstance(message, Status) and _needs_no_book(message, replica.epoch):
            self._without_book(message)
        else:
            self._skipped()

    def reply(self, snapshot: Snapshot, now: float) -> bool:
        check(Line(0, snapshot))
        return bool(snapshot.books) and self.needs_snapshot and self._replica.reply(snapshot, now)

    def describe(self, record: Market) -> None:
        self.wants_record = False
        if record != self.record:
            self.record = record
            self._page.write(Line(self._page.now_us(), record=record))

    def restate(self, at_us: int) -> None:
        self._page.write(Line(at_us, record=self.record))
        if last := self._last:
            self._page.write(Line(at_us, book=last if self._bookless else self._replica.snapshot(last.sent_us)))

    def lose(self) -> None:
        """The caller writes the loss."""
        self._replica.lose()
        self._start_joining()

    def miss(self, cause: str, reason: str) -> None:
        self._write_loss(cause, reason)
        self.lose()

    def fall_silent(self) -> None:
        status = self._last and self._last.status
        if status != CLOSED and not (self.ended and status == STALE):
            self._write_loss("silence", "the recorder heard nothing of the market")
        self._page.write(Line(self._page.now_us(), gone=self.record.market))

    def _accept(self, message: BookMessage) -> None:
        last = self._last
        if isinstance(message, Snapshot) and last and message.epoch == last.epoch and message.seq > last.seq + 1:
            self._skipped()
        self._write(message, bookless=False)

    def _without_book(self, status: Status) -> None:
        last = self._last
        if last and last.epoch == status.epoch and last.seq != status.seq:
            self._skipped()
        self._write(status, bookless=True)

    def _write(self, message: BookMessage, *, bookless: bool) -> None:
        self._sure_us = self._page.now_us()
        last, verified_ms = self._last, self._replica.verified_ms
        if last and isinstance(message, Status) and verified_ms == self._verified_ms and _repeats(message, last):
            return
        self._page.write(Line(self._sure_us, book=message))
        self._last, self._bookless, self._verified_ms = message, bookless, verified_ms

    def _skipped(self) -> None:
        if self.in_step:
            self._write_loss("sequence", "the recorder missed a message")
            self._start_joining()

    def _start_joining(self) -> None:
        self._last = None

    def _write_loss(self, cause: str, reason: str) -> None:
        self._losses[cause] += 1
        self._page.write(Line(self._page.now_us(), loss=Loss(self.record.market, self._sure_us, reason)))


def _repeats(status: Status, last: BookMessage) -> bool:
    """Whether it is a heartbeat."""
    reason = last.reason if isinstance(last, Status) else status.reason
    return (status.epoch, status.seq, status.status, status.reason) == (last.epoch, last.seq, last.status, reason)


def _needs_no_book(status: Status, held_epoch: int) -> bool:
    """A closed market, or a new owner that has no book yet: there is no snapshot to ask for."""
    return status.status == CLOSED or (status.status == STALE and status.seq == 0 and status.epoch != held_epoch)
