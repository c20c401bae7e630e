"""One market's books as a subscriber must keep them. There is no I/O here, and no clock."""

from collections import deque
from collections.abc import Callable

from polybus.book import Book, BookState
from polybus.wire.books import CLOSED, LIVE, STALE, BookMessage, Snapshot, Status, Update
from polybus.wire.replay import SOURCE as REPLAY

HEARTBEAT_SECS = 5.0
MAX_HELD = 2000


class Replica(BookState[Book]):
    """Joins a market's book subject, and joins again after a gap, a new epoch or a silence.

    Give it every message of the subject. Whenever `needs_snapshot` is true, request `get.book` and give the reply to
    `reply`. Call `tick` a few times a second, and `lose` when the connection breaks. Each of these returns whether the
    books or the status changed. `on_accept` is given each message just after it has taken effect.
    """

    def __init__(
        self, heartbeat_secs: float = HEARTBEAT_SECS, on_accept: Callable[[BookMessage], None] | None = None
    ) -> None:
        self.heartbeat_secs, self._on_accept = heartbeat_secs, on_accept
        super().__init__()
        self.heard = self.changed = float("-inf")
        """When the publisher last spoke, and when the books last changed."""
        self.gaps = 0
        self._joined = False
        self._reply_us = 0
        self._newest_epoch = 0
        # If this overflows, what is left does not connect to the reply, and we ask again.
        self._held: deque[Update | Status] = deque(maxlen=MAX_HELD)

    @property
    def needs_snapshot(self) -> bool:
        """Whether `get.book` must be requested for the book to be live again."""
        return not self._joined and self.status != CLOSED

    def receive(self, message: BookMessage, now: float) -> bool:
        """Take a message from the subject."""
        comes_next = message.seq == self.seq + 1 and message.epoch == self.epoch == self._newest_epoch
        if comes_next and self._joined and type(message) is Update and message.source == self.source:
            self.apply_update(message)
            self.heard = self.changed = now
            self._reply_us = 0
            if self._on_accept:
                self._on_accept(message)
            return True
        before = self._mark()
        if not self._admit(message, now):
            return False
        if isinstance(message, Snapshot):
            self._take_snapshot(message, now)
        else:
            self._step(message, now)
        return self._mark() != before

    def reply(self, snapshot: Snapshot, now: float) -> bool:
        """Take the reply to `get.book`. It may have overtaken the subject, or been overtaken by it."""
        if not self.needs_snapshot or not self._admit(snapshot, now):
            return False
        before = self._mark()
        self._take_snapshot(snapshot, now, snapshot.sent_us)
        return self._mark() != before

    def tick(self, now: float) -> bool:
        """Turn the book stale if its subject has been silent for `heartbeat_secs`."""
        if now - self.heard <= self.heartbeat_secs:
            return False
        # The next replay may begin at an earlier time, and a cluster may start again with an earlier clock.
        self._newest_epoch = 0
        if self.source == REPLAY:
            self.epoch = 0
        return self.lose()

    def lose(self) -> bool:
        """Messages may have been missed."""
        before, self._joined = self.status, False
        self.status = CLOSED if before == CLOSED else STALE
        self._held.clear()
        return self.status != before

    def _mark(self) -> tuple[int, int, str, bool]:
        """It differs after any change that a subscriber must hear of."""
        return self.epoch, self.seq, self.status, bool(self.books)

    def _admit(self, message: BookMessage, now: float) -> bool:
        """Returns whether the message is from the publisher that we follow, and if so notes that it has spoken."""
        if message.epoch < self._newest_epoch:
            return False
        if message.source != self.source:
            if self.source and message.source == REPLAY:  # a bot that trades must never be handed the past as live
                return False
            self.lose()
        if message.epoch != self.epoch or message.seq >= self.seq:  # an older state does not vouch for ours
            self.heard = now
        self._newest_epoch, self.source, self.market = message.epoch, message.source, message.market
        return True

    def _take_snapshot(self, snapshot: Snapshot, now: float, reply_us: int = 0) -> None:
        is_known = snapshot.seq < self.seq or (snapshot.seq == self.seq and self._joined)
        if snapshot.epoch == self.epoch and is_known:
            self._repeat(snapshot)
            return
        self._joined = True
        self._advance(snapshot, now)
        self._reply_us = reply_us
        held = [message for message in self._held if message.epoch == self.epoch]
        self._held.clear()
        for message in held:
            self._step(message, now)

    def _step(self, message: Update | Status, now: float) -> None:
        if not self._joined or message.epoch != self.epoch:
            self._hold(message)
        elif message.seq <= self.seq:
            self._repeat(message)
        elif isinstance(message, Update) and message.seq == self.seq + 1:
            self._advance(message, now)
        else:
            self.gaps += 1
            self._hold(message)

    def _hold(self, message: Update | Status) -> None:
        """Keep a message that cannot be applied until a snapshot has come."""
        self._joined = False
        self.status = CLOSED if message.status == CLOSED else STALE
        self.reason = message.reason if isinstance(message, Status) else None
        self._held.append(message)

    def _advance(self, message: BookMessage, now: float) -> None:
        self.apply(message)
        self.changed, self._reply_us = now, 0
        if self._on_accept:
            self._on_accept(message)

    def _repeat(self, message: BookMessage) -> None:
        """The status can change without `seq`, so one sent before the reply must not bring a book back to life."""
        if isinstance(message, Update) or message.seq < self.seq or not self._joined:
            return
        if message.status != LIVE or message.sent_us >= self._reply_us:
            self.status, self.verified_ms = message.status, message.verified_ms
            self.reason = message.reason if isinstance(message, Status) else None
            if self._on_accept:
                self._on_accept(message)
