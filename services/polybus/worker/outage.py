"""Works out the span of a `gap` in venue time."""

from msgspec import Struct

from polybus.runtime.messages import feed

MARGIN_MS = 1000
"""A gap is widened by this on both sides, because trades are not stamped in step with the book."""


class Outage(Struct):
    """A time in which changes may have been missed. It is announced when it ends."""

    from_ms: int | None
    """None if we never had the market."""
    reason: str
    from_us: int = 0
    """On our clock: when it was `from_ms` at the venue, or when the last holder failed. 0 if not known."""
    sure_ms: int | None = None
    """The books are known to have been right only up to this earlier venue time."""

    def reach_back(self, ms: int | None) -> None:
        if ms is not None:
            self.sure_ms = ms if self.sure_ms is None else min(self.sure_ms, ms)

    def widen(self, secs: float) -> None:
        """Let it begin that much earlier."""
        self.from_ms = self.from_ms and self.from_ms - int(secs * 1000)
        self.from_us = self.from_us and self.from_us - int(secs * 1e6)

    def span(self, event_ms: int, now_us: int, fresh: feed.Books | None) -> tuple[int, int]:
        """Only a duration is taken from our clock, never a time: the venue's may be far from it."""
        lasted_ms = max(now_us - self.from_us, 0) // 1000 if self.from_us else None
        to_ms = event_ms
        if self.from_ms is not None:
            from_ms, to_ms = min(self.from_ms, event_ms), max(event_ms, self.from_ms + (lasted_ms or 0))
        else:  # without a sample, the last holder may have failed in the middle of an outage of its own
            progress = fresh.progress if fresh and lasted_ms is not None else None
            before = (ms for age_us, ms in reversed(progress or ()) if age_us // 1000 >= (lasted_ms or 0))
            from_ms = min(next(before, 0), event_ms)
        if self.sure_ms is not None:
            from_ms = min(from_ms, self.sure_ms)
        return max(from_ms - MARGIN_MS, 0), to_ms + MARGIN_MS
