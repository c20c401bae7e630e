"""What waits for one receiver, and when it is sent. There is no I/O here, and no clock."""

from collections.abc import Iterable
from typing import Final, NamedTuple

from msgspec import Struct

MAX_LINES: Final = 500
MAX_BODY_LENGTH: Final = 1800
"""Discord takes 2,000 characters."""
FIRST_RETRY_SECS: Final = 2
LONGEST_RETRY_SECS: Final = 300


class Message(NamedTuple):
    body: str
    lines: int
    dropped: int


class Outbox(Struct):
    """A line leaves only once it has been delivered. Times are seconds since 1970, so that they outlast a restart."""

    lines: list[str] = []
    dropped: int = 0
    """Lines for which there was no room. The receiver is told their number."""
    failures: int = 0
    """In a row."""
    next_at: float = 0

    def add(self, lines: Iterable[str]) -> None:
        self.lines += lines
        self.dropped += len(self.lines[MAX_LINES:])
        del self.lines[MAX_LINES:]

    def due(self, now: float) -> Message | None:
        if now < self.next_at or not (self.lines or self.dropped):
            return None
        taken, length = [], 0
        for line in self.lines:
            length += len(line) + 1
            if length > MAX_BODY_LENGTH:
                break
            taken.append(line)
        notes = [f"{self.dropped} later events did not fit the queue. See polybus status"] if self.dropped else []
        return Message("\n".join(taken + notes), len(taken), self.dropped)

    def delivered(self, message: Message, now: float, min_interval_secs: float) -> None:
        del self.lines[: message.lines]
        self.dropped -= message.dropped
        self.failures, self.next_at = 0, now + min_interval_secs

    def failed(self, now: float) -> None:
        self.next_at = now + min(FIRST_RETRY_SECS * 2 ** min(self.failures, 10), LONGEST_RETRY_SECS)
        self.failures += 1
