"""Finds markets that have gone silent on every socket while the venue's books move on."""

from collections.abc import Iterable, Mapping

from polybus.ingestor.counts import Counts
from polybus.ingestor.stream import Stream

CATCH_UP_SECS = 3.0
"""REST can lead the stream by a second."""


class Audit:
    """Takes the quiet markets in turn, those asked about longest ago first."""

    def __init__(self, max_tokens: int, counts: Counts) -> None:
        self._max_tokens, self._counts = max_tokens, counts
        self._watermarks: dict[Stream, int] = {}
        self._asked_in: dict[Stream, int] = {}
        self._round = 0
        self._ahead: list[tuple[float, Stream, int]] = []
        self._claimed_ms: dict[Stream, int] = {}

    def choose(self, streams: Iterable[Stream]) -> list[Stream]:
        """Those with no change since the last call."""
        self._round += 1
        before = self._watermarks
        self._watermarks = {stream: stream.arbiter.watermark for stream in streams if stream.arbiter.covered}
        self._asked_in = {stream: at for stream, at in self._asked_in.items() if stream in self._watermarks}
        self._claimed_ms = {stream: ms for stream, ms in self._claimed_ms.items() if stream in self._watermarks}
        quiet = (stream for stream, watermark in self._watermarks.items() if before.get(stream) == watermark)
        chosen, room = [], self._max_tokens
        for stream in sorted(quiet, key=lambda stream: self._asked_in.get(stream, 0)):
            if (room := room - len(stream.tokens)) < 0:
                break
            chosen.append(stream)
            self._asked_in[stream] = self._round
        return chosen

    def compare(self, streams: Iterable[Stream], times: Mapping[str, int], now: float) -> None:
        for stream in streams:
            ms = max(times.get(token, -1) for token in stream.tokens)
            if ms > stream.arbiter.watermark and ms != self._claimed_ms.get(stream):  # one resync for each claim
                self._ahead.append((now + CATCH_UP_SECS, stream, ms))
            else:
                self._counts.audits["level"] += 1

    def behind(self, now: float) -> list[Stream]:
        """The markets whose stream has not caught up in time."""
        found = []
        while self._ahead and self._ahead[0][0] <= now:
            _, stream, ms = self._ahead.pop(0)
            late = stream.arbiter.covered and stream.arbiter.watermark < ms
            self._counts.audits["behind" if late else "level"] += 1
            if late:
                self._claimed_ms[stream] = ms
                found.append(stream)
        return found
