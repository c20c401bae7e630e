"""The lines that wait to be written."""

import msgspec

from polybus.recording.format import MAX_LINE_BYTES, Line
from polybus.runtime.ports import Clock

MAX_BUFFER_BYTES = 128 * 2**20

_encode = msgspec.json.Encoder().encode


class Page:
    """A bounded buffer. Once a line has been left out, so is every later one, until `clear`: a file has no holes."""

    def __init__(self, clock: Clock, limit: int = MAX_BUFFER_BYTES) -> None:
        self.lines = 0
        self._bytes = self._venue_bytes = 0
        self.torn: str | None = None
        """Why lines are being left out, if they are."""
        self.written_us = 0
        self._clock, self._limit = clock, limit
        self._text = bytearray()
        self._now_us = 0

    def __len__(self) -> int:
        return len(self._text)

    @property
    def book_share(self) -> float:
        """How much of the text so far was not venue events."""
        return 1 - self._venue_bytes / max(self._bytes, 1)

    def now_us(self) -> int:
        """It waits for a clock that was set back, because readers find their place by time."""
        self._now_us = max(self._now_us, self._clock.wall_us())
        return self._now_us

    def write(self, line: Line) -> None:
        """A line whose time was taken before that of the last line gets the later time."""
        if self.torn:
            return
        line.at_us = max(line.at_us, self.written_us)
        text = _encode(line)
        if len(text) > MAX_LINE_BYTES:
            self.torn = "a message was too large to record"
        elif len(self._text) + len(text) > self._limit:
            self.torn = "the disk did not keep up"
        else:
            self._text += text
            self._text += b"\n"
            self.lines += 1
            self._bytes += len(text)
            self._venue_bytes += len(text) if line.venue else 0
            self.written_us = line.at_us

    def take(self) -> bytes:
        text, self._text = bytes(self._text), bytearray()
        return text

    def clear(self) -> None:
        self._text, self.torn = bytearray(), None
