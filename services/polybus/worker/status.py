"""The state machine of a market's status, and the gaps that follow from it. The architecture page has its table."""

from enum import Enum

from msgspec import Struct

from polybus.wire.books import CLOSED, LIVE, STALE, SUSPECT
from polybus.worker.books import MAX_LEVELS

MARGIN_MS = 1000
"""A gap is widened by this on both sides, because trades are not stamped in step with the book."""


class Cause(Enum):
    """Why a market has its status. The value is the `reason` that subscribers see, unless the ingestor gives one."""

    FRESH_BOOKS = "opening books came"
    BOOKS_REPLACED = "the stream sent every token's book"

    BOOK_DIFFERS = "the venue sent a book that differs from ours"
    BEST_PRICE_MISSING = "the venue stated a best price that we lack"
    CHANGE_MISSED = "the ingestor missed a change"

    NO_BOOKS_YET = "waiting for the opening books"
    STREAM_LOST = "the ingestor lost the stream"
    BOOKS_OLDER = "the opening books are older than ours"
    EVENT_REFUSED = "an event was refused"
    TOO_DEEP = f"a book has more than {MAX_LEVELS} levels"
    BATCH_LOST = "a part of the feed was lost"
    BATCH_LATE = "the worker cannot keep up"
    BATCH_FAILED = "the worker failed to apply a change"
    INGESTOR_SILENT = "its ingestor is silent"
    INGESTOR_CHANGED = "its ingestor changed"
    NOT_TAKEN_OVER = "its new ingestor did not take over"
    WORKER_STOPPED = "the worker stopped"
    DROPPED = "dropped"

    ENDED = "the market has ended"


_LIVE = frozenset({Cause.FRESH_BOOKS, Cause.BOOKS_REPLACED})
_OPEN = frozenset(Cause) - {Cause.ENDED}
TRANSITIONS: dict[Cause, tuple[str, frozenset[Cause]]] = dict.fromkeys(Cause, (STALE, _OPEN)) | {
    Cause.FRESH_BOOKS: (LIVE, _OPEN),
    Cause.BOOKS_REPLACED: (LIVE, frozenset({Cause.BOOK_DIFFERS})),
    Cause.BOOK_DIFFERS: (SUSPECT, _LIVE),
    Cause.BEST_PRICE_MISSING: (SUSPECT, _LIVE | {Cause.BOOK_DIFFERS}),
    Cause.CHANGE_MISSED: (SUSPECT, _LIVE | {Cause.BOOK_DIFFERS}),
    Cause.ENDED: (CLOSED, _OPEN),
}
"""The status that each cause leads to, and the causes that it can follow."""


class Outage(Struct, gc=False):
    """A time in which changes may have been missed. It is announced as a `gap` when it ends."""

    from_ms: int | None
    """None if we never had the market."""
    reason: str
    from_us: int = 0
    """On our clock: when it was `from_ms` at the venue, or when the last owner failed. 0 if not known."""
    sure_ms: int | None = None
    """The books are known to have been right only up to this earlier venue time."""

    def reach_back(self, ms: int | None) -> None:
        if ms is not None:
            self.sure_ms = ms if self.sure_ms is None else min(self.sure_ms, ms)

    def widen(self, secs: float) -> None:
        """Let it begin that much earlier."""
        self.from_ms = self.from_ms and self.from_ms - int(secs * 1000)
        self.from_us = self.from_us and self.from_us - int(secs * 1e6)

    def span(self, event_ms: int, now_us: int, progress: list[tuple[int, int]] | None) -> tuple[int, int]:
        """`progress` is that of `feed.Books`. Only durations are taken from our clock: the venue's may be far off."""
        lasted_us = max(now_us - self.from_us, 0) if self.from_us else 0
        if self.from_ms is not None:
            from_ms, to_ms = min(self.from_ms, event_ms), max(event_ms, self.from_ms + lasted_us // 1000)
        else:  # without a sample, the last owner may have failed in the middle of an outage of its own
            before = (ms for age_us, ms in reversed(progress or ()) if self.from_us and age_us >= lasted_us)
            from_ms, to_ms = min(next(before, 0), event_ms), event_ms
        if self.sure_ms is not None:
            from_ms = min(from_ms, self.sure_ms)
        return max(from_ms - MARGIN_MS, 0), to_ms + MARGIN_MS


class BookStatus(Struct, gc=False):
    """Only `enter` changes the status."""

    cause: Cause = Cause.NO_BOOKS_YET
    detail: str | None = None
    ingestor: str | None = None
    """The one whose changes are applied. None while the books are stale, or between two ingestors."""
    next_ingestor: str | None = None
    """The one that the stream was handed to, until it resumes."""
    outage: Outage | None = None

    @property
    def status(self) -> str:
        return TRANSITIONS[self.cause][0]

    @property
    def reason(self) -> str | None:
        return (self.detail or self.cause.value) if self.status in (SUSPECT, STALE) else None

    def enter(self, cause: Cause, detail: str | None = None) -> bool:
        """Returns whether subscribers must be told."""
        status, follows = TRANSITIONS[cause]
        if self.cause not in follows:
            return False
        before = self.status, self.reason
        self.cause, self.detail = cause, detail
        if status in (STALE, CLOSED):
            self.ingestor = self.next_ingestor = None
        return before != (self.status, self.reason)
