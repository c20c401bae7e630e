"""A recording: any number of files, read as one stream."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, takewhile
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from polybus.recording.file import FileReader, file_name, shown
from polybus.recording.format import (
    ALIVE_US,
    SUFFIX,
    Header,
    Instant,
    Line,
    Loss,
    RecordingError,
    format_time,
    to_micros,
)
from polybus.recording.playback import Message, Playback, names_of
from polybus.wire.books import CLOSED, STALE, Snapshot
from polybus.wire.ids import canonical_id
from polybus.wire.market import Market


class Part(NamedTuple):
    """A file as the recorder wrote it. One that was joined to others lies between `offset` and `stop` in `path`."""

    start_us: int
    header: Header
    path: Path
    size: int
    offset: int = 0
    stop: int | None = None

    def reader(self) -> FileReader:
        return FileReader(self.path, self.offset, self.stop)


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
        parts = (part for file in files for part in self._open(file))
        self.parts = sorted(parts, key=lambda part: (part.start_us, part.header.part))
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
            raise RecordingError(f"the recording begins later, at {format_time(self.start_us)}")
        playback, lines = self.seek(at_us, only=[market])
        if len(playback.markets) > 1:
            raise RecordingError(f"{market!a} names {len(playback.markets)} markets: give a slug or an id")
        found = next(iter(playback.markets.values()), None)
        if found is None or not found.books:
            raise RecordingError(f"the recording has no book of {market!a} at {format_time(at_us)}")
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
        for part in self._all_of(self._parts_between(self._time(start, 0), 2**53)):
            try:
                for line in part.reader().lines(containing=b'"record"'):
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
            raise RecordingError(f"the recording ends earlier, at {format_time(playback.at_us)}")
        playback.at_us = start_us
        return Cursor(playback, takewhile(lambda line: line.at_us <= end_us, chain(ahead, lines)))

    def _time(self, instant: Instant | None, default_us: int) -> int:
        return default_us if instant is None else to_micros(instant, self.start_us)

    def _parts_between(self, start_us: int, end_us: int) -> list[Part]:
        """With one more, whose header tells whether anything is missing before it."""
        first = max(sum(part.start_us <= start_us for part in self.parts) - 1, 0)
        return self.parts[first : sum(part.start_us <= end_us for part in self.parts) + 1]

    def _open(self, path: Path) -> list[Part]:
        """A file with a recorder's name is searched for others only when it is read, so that opening stays quick."""
        try:
            start = FileReader(path).start()
        except RecordingError:
            start = None
        if start and file_name(*start) == path.name:
            return [Part(*start, path, path.stat().st_size)]
        return self._split(path)

    def _all_of(self, parts: list[Part]) -> Iterator[Part]:
        for part in parts:
            is_split = part.offset or part.stop or file_name(part.start_us, part.header) != part.path.name
            yield from [part] if is_split else self._split(part.path)

    def _split(self, path: Path) -> list[Part]:
        parts, readers = [], []
        with self._noting_damage():
            readers = FileReader(path).split()
        for reader in readers:
            with self._noting_damage():
                if start := reader.start():
                    size = (reader.stop or path.stat().st_size) - reader.offset
                    parts.append(Part(*start, path, size, reader.offset, reader.stop))
                else:
                    self._warn(f"{shown(path)} is empty, or was cut before its first line")
        return parts

    @contextmanager
    def _noting_damage(self) -> Iterator[None]:
        try:
            yield
        except RecordingError as error:
            if not self._skip_damaged:
                raise
            self._warn(f"{error}; the rest of that file is skipped")

    def _lines(self, parts: list[Part]) -> Iterator[Line]:
        """Time never goes back in these, and a loss stands wherever a file does not continue the one before."""
        total, done = sum(part.size for part in parts), 0
        reader = parts[0].reader()
        self.progress = lambda: min((done + reader.position) / total, 1)
        previous: Part | None = None
        last = Line(0)
        for part in self._all_of(parts):
            reader = part.reader()
            # The header comes from `part`, so that it counts even if the first frame is damaged.
            for line in chain([Line(part.start_us, header=part.header)], islice(self._intact(reader), 1, None)):
                if line.header:
                    following = part._replace(start_us=line.at_us, header=line.header)
                    if previous:
                        yield from self._between(previous, last, following)
                    previous = following
                line.at_us = max(line.at_us, last.at_us)
                yield (last := line)
            done, reader.position = done + part.size, 0
        if previous and last.end is None:
            yield self._cut(previous, last.at_us, "the file is cut")

    def _intact(self, reader: FileReader) -> Iterator[Line]:
        with self._noting_damage():
            yield from reader.lines()

    def _between(self, before: Part, last: Line, after: Part) -> Iterator[Line]:
        """`last` is the last line of `before`."""
        same_run = before.header.run == after.header.run
        if last.end is None:  # the run's next file knows why, if the recorder lived
            yield self._cut(before, last.at_us, (same_run and after.header.interrupted) or "the file is cut")
        if after.start_us < last.at_us:
            names = f"{shown(before.path)} and {shown(after.path)}"
            repeats = same_run and after.header.part <= before.header.part
            if repeats or not after.header.archive or after.header.archive != before.header.archive:
                raise RecordingError(f"{names} overlap: read them separately")
            self._warn(f"the recorder's clock was set back, so {names} overlap; time stands still until they do not")
        if reason := _interruption(before.header, after.header):
            yield Line(last.at_us, loss=Loss(None, last.at_us, reason))

    def _cut(self, part: Part, at_us: int, reason: str) -> Line:
        self._warn(f"{shown(part.path)} is cut at {format_time(at_us)}, or is still being written")
        return Line(at_us, loss=Loss(None, at_us, reason))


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
