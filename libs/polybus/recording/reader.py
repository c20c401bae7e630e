"""A recording: any number of files, read as one stream."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, takewhile
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from polybus.recording.file import FileReader, shown
from polybus.recording.format import ALIVE_US, SUFFIX, Header, Line, Loss, RecordingError
from polybus.recording.market import names_of
from polybus.recording.playback import Message, Playback
from polybus.recording.times import Instant, spell_time, to_micros
from polybus.wire.books import CLOSED, STALE, Snapshot
from polybus.wire.ids import canonical_id
from polybus.wire.market import Market


class Part(NamedTuple):
    start_us: int
    header: Header
    path: Path
    size: int


class Cursor(NamedTuple):
    """A playback that has been brought to a start, and the lines that it has yet to be given."""

    playback: Playback
    lines: Iterator[Line]


class Recording:
    """Reads files, and the recordings in directories, in order of time and in bounded memory.

    Whatever is missing between files or after a cut shows as a `Gap`, and `warn` is told of each cut. A damaged file
    raises `RecordingError`, or with `skip_damaged` counts as cut there.
    """

    def __init__(
        self,
        *paths: str | PathLike[str],
        skip_damaged: bool = False,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        self._skip_damaged, self._warn = skip_damaged, warn
        files = sorted({file.absolute() for path in paths for file in _files(Path(path))})
        self.parts = sorted(filter(None, map(self._open, files)), key=lambda part: (part.start_us, part.header.part))
        if not self.parts:
            raise RecordingError(f"there is no recording (*{SUFFIX}) in {', '.join(shown(Path(p)) for p in paths)}")
        self.start_us = self.parts[0].start_us
        self.progress: Callable[[], float] = lambda: 0
        """The share of its files that the latest reading has got through."""

    def messages(
        self, start: Instant | None = None, end: Instant | None = None, only: Iterable[str] = ()
    ) -> Iterator[tuple[int, Message]]:
        """Each message with its time, beginning with the state at `start`. `only` takes slugs, ids and groups."""
        playback, lines = self.seek(start, end, only)
        for message in playback.opening():
            yield playback.at_us, message
        for line in lines:
            for message in playback.apply(line):
                yield line.at_us, message
        for message in playback.unrepaired():
            yield playback.at_us, message

    def book_at(self, market: str, at: Instant) -> Snapshot:
        """What a subscriber had at that instant. It is `stale` wherever the recorder may have missed a change."""
        at_us = to_micros(at, self.start_us)
        if at_us < self.start_us:
            raise RecordingError(f"the recording begins later, at {spell_time(self.start_us)}")
        playback, lines = self.seek(at_us, only=[market])
        if len(playback.markets) > 1:
            raise RecordingError(f"{market!a} names {len(playback.markets)} markets: give a slug or an id")
        found = next(iter(playback.markets.values()), None)
        if found is None or not found.books:
            raise RecordingError(f"the recording has no book of {market!a} at {spell_time(at_us)}")
        snapshot = found.as_snapshot()
        # A loss is noticed only after it has begun: at the latest when a heartbeat fails to come.
        horizon_us = 2e6 * max(part.header.heartbeat_secs for part in self.parts)
        for line in _while_listening(lines, at_us, horizon_us):
            if line.book and line.book.market == snapshot.market:
                break
            lost = line.loss and line.loss.market in (None, snapshot.market) and line.loss.since_us < at_us
            if lost and snapshot.status != CLOSED:
                snapshot.status = STALE
        return snapshot

    def records(self, start: Instant | None = None) -> Iterator[Market]:
        """The first record of each market, from the file that holds `start` on. This reads no books."""
        seen = set()
        for part in self._parts_between(self._time(start, 0), 2**53):
            try:
                for line in FileReader(part.path).lines(containing=b'"record"'):
                    if line.record and line.record.outcomes and line.record.market not in seen:
                        seen.add(line.record.market)
                        yield line.record
            except RecordingError:
                if not self._skip_damaged:
                    raise

    def require(self, names: Iterable[str]) -> None:
        """Raise `RecordingError` unless each is the name of a recorded market, event or group."""
        missing, records = set(map(canonical_id, names)), self.records()
        while missing:
            if (record := next(records, None)) is None:
                raise RecordingError(f"the recording has nothing named {min(missing)!a}")
            missing.difference_update(names_of(record))

    def seek(
        self,
        start: Instant | None = None,
        end: Instant | None = None,
        only: Iterable[str] = (),
        source: str | None = None,
    ) -> Cursor:
        """Reads from the last file that begins by `start`, so the cost does not grow with the recording."""
        asked_us, end_us = self._time(start, 0), self._time(end, 2**53)
        start_us = max(asked_us, self.start_us)
        if end_us < start_us:
            raise RecordingError("the end asked for is before the start, or before the recording begins")
        playback, lines = Playback(only, source), self._lines(self._parts_between(asked_us, end_us))
        ahead: list[Line] = []
        for line in lines:
            if line.at_us > start_us or (start is None and not _may_open_a_file(line)):
                ahead.append(line)
                break
            playback.apply(line)
        if not ahead and playback.at_us < start_us:
            raise RecordingError(f"the recording ends earlier, at {spell_time(playback.at_us)}")
        playback.at_us = start_us
        return Cursor(playback, takewhile(lambda line: line.at_us <= end_us, chain(ahead, lines)))

    def _time(self, instant: Instant | None, default_us: int) -> int:
        return default_us if instant is None else to_micros(instant, self.start_us)

    def _parts_between(self, start_us: int, end_us: int) -> list[Part]:
        """With one more, whose header tells whether anything is missing before it."""
        first = max(sum(part.start_us <= start_us for part in self.parts) - 1, 0)
        return self.parts[first : sum(part.start_us <= end_us for part in self.parts) + 1]

    def _open(self, path: Path) -> Part | None:
        try:
            start = FileReader(path).start()
        except RecordingError as error:
            self._damaged(error)
            return None
        if start is None:
            self._warn(f"{shown(path)} is empty, or was cut before its first line")
            return None
        return Part(*start, path, path.stat().st_size)

    def _damaged(self, error: RecordingError) -> None:
        if not self._skip_damaged:
            raise error
        self._warn(f"{error}; the rest of that file is skipped")

    def _lines(self, parts: list[Part]) -> Iterator[Line]:
        total, done, last_us = sum(part.size for part in parts), 0, 0
        reader = FileReader(parts[0].path)
        self.progress = lambda: min((done + reader.position) / total, 1)
        for previous, part in zip([None, *parts], parts, strict=False):
            if previous:
                if part.start_us < last_us:
                    raise RecordingError(f"{shown(previous.path)} and {shown(part.path)} overlap: read them separately")
                if reason := _interruption(previous.header, part.header):
                    yield Line(last_us, loss=Loss(None, last_us, reason))
                done, reader = done + previous.size, FileReader(part.path)
            line, last_us = Line(part.start_us), part.start_us
            try:
                for line in reader.lines():
                    yield line
            except RecordingError as error:
                self._damaged(error)
            last_us = line.at_us
            if line.end is None:
                self._warn(f"{shown(part.path)} is cut at {spell_time(last_us)}, or is still being written")
                yield Line(last_us, loss=Loss(None, last_us, _cause_of_cut(part, parts)))


def _files(path: Path) -> Iterable[Path]:
    if path.is_dir():
        return (file for file in path.glob(f"*{SUFFIX}") if file.is_file())
    if not path.is_file():
        raise RecordingError(f"{shown(path)} is not a file or a directory")
    return [path]


def _while_listening(lines: Iterable[Line], from_us: int, length_us: float) -> Iterator[Line]:
    """A recorder that runs writes twice a second. A longer pause does not count, for it could notice nothing then."""
    for line in lines:
        step_us, from_us = line.at_us - from_us, line.at_us
        length_us -= step_us if step_us <= 2 * ALIVE_US else 0
        if length_us < 0:
            return
        yield line


def _may_open_a_file(line: Line) -> bool:
    return bool(line.header or line.record or isinstance(line.book, Snapshot))


def _interruption(before: Header, after: Header) -> str | None:
    if before.run != after.run:
        return "the recorder was not running"
    return after.interrupted or (None if after.part == before.part + 1 else "a file of the recording is missing")


def _cause_of_cut(part: Part, parts: list[Part]) -> str:
    """The run's next file knows, if the recorder lived."""
    later = (other.header for other in parts if other.header.run == part.header.run)
    following = next((header for header in later if header.part > part.header.part), None)
    return (following and following.interrupted) or "the file is cut"
