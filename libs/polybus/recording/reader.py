"""A recording: any number of files, read as one stream."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import chain, islice, pairwise, takewhile
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from polybus.recording.cache import PreparedCache
from polybus.recording.file import FileReader, Skip, file_name, shown, skipping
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
from polybus.recording.prepared import Row, as_line
from polybus.recording.prepared_reading import PreparedReading
from polybus.recording.tables import Grid, require_tables
from polybus.wire.books import CLOSED, STALE, Snapshot
from polybus.wire.ids import canonical_id
from polybus.wire.market import Fee, Market

if TYPE_CHECKING:
    from polars import DataFrame

Names = str | Iterable[str]


class Part(NamedTuple):
    """A file as the recorder wrote it. One that was joined to others lies between `offset` and `stop` in `path`."""

    start_us: int
    header: Header
    path: Path
    size: int
    offset: int = 0
    stop: int | None = None

    def reader(self, checkpoint_us: int = 0) -> FileReader:
        """From the last checkpoint up to that time, or else from the start."""
        reader = FileReader(self.path, self.offset, self.stop)
        if checkpoint_us > self.start_us and self.header.version > 1:
            reader.skip_to(checkpoint_us)
        return reader


class Cursor(NamedTuple):
    """A playback that has been brought to a start, and the lines that it has yet to be given."""

    playback: Playback
    lines: Iterator[Line]


class Recording:
    """Reads files, and the recordings in directories, in order of time and in bounded memory.

        recording = Recording("recordings")
        trades = recording.trades("btc-updown-5m", start="+1h", end="+2h")

    In every method, `only` takes slugs, ids, events and series. A time is a `datetime`, microseconds since 1970, ISO
    8601 text, or a time after the recording's start such as `"+90s"`. The tables are Polars data frames, and need
    `polybus[research]`.

    Whatever is missing between files or after a cut shows as a `Gap`, and `warn` is told of each cut. A damaged file
    raises `RecordingError`, or with `skip_damaged` counts as cut there.
    """

    def __init__(
        self,
        *paths: str | PathLike[str],
        skip_damaged: bool = False,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        self._skip_damaged, self.warn = skip_damaged, warn
        files = sorted({file.absolute() for path in paths for file in _files(Path(path))})
        parts = (part for file in files for part in self._open(file))
        self.parts = sorted(parts, key=lambda part: (part.start_us, part.header.part))
        if not self.parts:
            raise RecordingError(f"there is no recording (*{SUFFIX}) in {', '.join(shown(Path(p)) for p in paths)}")
        self.start_us = self.parts[0].start_us
        self.progress: Callable[[], float] = lambda: 0
        """The share of its files that the latest reading has got through."""
        self.cache = PreparedCache()
        """Where `seek_prepared` keeps what it has prepared. By default, nowhere."""

    def messages(
        self, start: Instant | None = None, end: Instant | None = None, only: Names = (), *, venue_events: bool = True
    ) -> Iterator[tuple[int, Message]]:
        """Each message with its time, beginning with the state at `start`. `only` takes slugs, ids and groups.

        A message has its type from `polybus.wire`, such as `books.Update` or `books.TradeMessage`, and its prices and
        sizes are strings. It can also be a `VenueEvent` or a `Gap`.
        """
        return _messages(self.seek(start, end, only, venue_events=venue_events))

    def trades(self, only: Names = (), start: Instant | None = None, end: Instant | None = None) -> "DataFrame":
        """A row for each trade. Its `side` is the taker's."""
        return self.table("trades", only, start, end)

    def tops(self, only: Names = (), start: Instant | None = None, end: Instant | None = None) -> "DataFrame":
        """A row for each outcome whenever a market's best levels or status change. Prices are null unless `live`."""
        return self.table("tops", only, start, end)

    def markets(self, only: Names = (), start: Instant | None = None, end: Instant | None = None) -> "DataFrame":
        """A row for each market, as it was last recorded."""
        return self.table("markets", only, start, end)

    def prices(self, only: Names = (), start: Instant | None = None, end: Instant | None = None) -> "DataFrame":
        """Reference prices. `only` takes symbols too."""
        return self.table("prices", only, start, end)

    def candles(
        self,
        only: Names = (),
        start: Instant | None = None,
        end: Instant | None = None,
        *,
        every: str | timedelta = "1m",
    ) -> "DataFrame":
        """Both outcomes' trades, as prices of the first. A candle is null if its market stopped being live in it."""
        return self.table("candles", only, start, end, Grid(every))

    def depth(
        self,
        only: Names = (),
        start: Instant | None = None,
        end: Instant | None = None,
        *,
        every: str | timedelta = "1s",
        levels: int = 5,
    ) -> "DataFrame":
        """A row for each time, outcome and level. Prices and sizes are null where the book was not `live`."""
        return self.table("depth", only, start, end, Grid(every, levels))

    def table(
        self,
        name: str,
        only: Names = (),
        start: Instant | None = None,
        end: Instant | None = None,
        grid: Grid | None = None,
    ) -> "DataFrame":
        """Any table that `export` writes, as a Polars data frame."""
        from polybus.recording.frames import load

        require_tables([name])
        self.require(only := list(_listed(only)))
        cursor = self.seek(start, end, only, venue_events=False)
        cursor.playback.tops = name == "tops"
        return load(_messages(cursor), name, grid or Grid())

    def book_at(self, market: str, at: Instant) -> Snapshot:
        """What a subscriber had at that instant. It is `stale` wherever the recorder may have missed a change."""
        at_us = to_micros(at, self.start_us)
        if at_us < self.start_us:
            raise RecordingError(f"the recording begins later, at {format_time(self.start_us)}")
        for from_us in at_us, 0:  # a checkpoint does not hold the last book of a market that is in a gap
            skip = skipping(venue_events=True, other_markets_than=self._ids(market, at_us, from_us))
            playback, lines = self._seek(at_us, None, Playback([market]), skip, from_us)
            if len(playback.markets) > 1:
                raise RecordingError(f"{market!a} names {len(playback.markets)} markets: give a slug or an id")
            found = next(iter(playback.markets.values()), None)
            if found and found.books:
                break
        else:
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
                for record in self._records_in(part.reader()):
                    if record.outcomes and record.market not in seen:
                        seen.add(record.market)
                        yield record
            except RecordingError:
                if not self._skip_damaged:
                    raise

    def require(self, names: Names) -> None:
        """Raise `RecordingError` unless each is the name of a recorded market, event, group or underlying."""
        missing, records = set(map(canonical_id, _listed(names))), self.records()
        while missing:
            if (record := next(records, None)) is None:
                raise RecordingError(f"the recording has nothing named {min(missing)!a}")
            missing.difference_update(names_of(record), [record.underlying])

    def seek(
        self,
        start: Instant | None = None,
        end: Instant | None = None,
        only: Names = (),
        source: str | None = None,
        *,
        venue_events: bool = True,
    ) -> Cursor:
        """Reads from the last checkpoint or file that begins by `start`, so the cost does not grow with the recording.

        It is quicker without `venue_events`.
        """
        skip = skipping(venue_events=not venue_events)
        return self._seek(start, end, Playback(_listed(only), source), skip, self._time(start, 0))

    def seek_prepared(
        self,
        start: Instant | None = None,
        end: Instant | None = None,
        only: Names = (),
        source: str | None = None,
        assumed_fee: Fee | None = None,
    ) -> tuple[Playback, Iterator[Row]]:
        """Like `seek` without venue events, with the rows of the prepared form in place of lines."""
        asked_us, end_us, only = *self._span(start, end), list(_listed(only))
        playback, reading = Playback(only, source, assumed_fee), PreparedReading(self.cache, only, end_us)
        rows = reading.rows(self._lines(self._parts_between(asked_us, end_us), reading.lines, asked_us))
        ahead = self._bring_to_start(playback, map(as_line, rows), start, has_more=reading.has_passed_the_end)
        return playback, chain(ahead, rows)

    def checkpoints(self, start: Instant | None = None, end: Instant | None = None) -> list[int]:
        """The times between those from which `seek` reads nothing earlier. There are none if a clock was set back."""
        start_us, end_us = self._time(start, 0), self._time(end, 2**53)
        times, found = list[int](), []
        for part in self._parts_between(start_us, end_us):
            found += (ours := [each.at_us for each in part.reader().checkpoints()])
            times += part.start_us, *ours
        is_ordered = all(earlier < later for earlier, later in pairwise(times))
        return [at_us for at_us in found if is_ordered and start_us < at_us < end_us]

    def _ids(self, name: str, at_us: int, checkpoint_us: int) -> set[str]:
        """Of the markets that may have this name by that time, from their records alone."""
        ids, name = set(), canonical_id(name)
        parts = self._all_of(self._parts_between(at_us, at_us))
        for part in takewhile(lambda part: part.start_us <= at_us, parts):
            with suppress(RecordingError):  # the reading that follows meets the same damage
                for line in part.reader(checkpoint_us).lines(containing=b',"record":'):
                    if line.at_us > at_us:
                        break
                    if line.record and name in names_of(line.record):
                        ids.add(line.record.market)
        return ids

    def _seek(
        self, start: Instant | None, end: Instant | None, playback: Playback, skip: Skip | None, checkpoint_us: int
    ) -> Cursor:
        def read(reader: FileReader) -> Iterator[Line]:
            return islice(reader.lines(skip=skip), 1, None)

        asked_us, end_us = self._span(start, end)
        lines = self._lines(self._parts_between(asked_us, end_us), read, checkpoint_us)
        lines = chain(self._bring_to_start(playback, lines, start), lines)
        return Cursor(playback, lines if end is None else takewhile(lambda line: line.at_us <= end_us, lines))

    def _span(self, start: Instant | None, end: Instant | None) -> tuple[int, int]:
        asked_us, end_us = self._time(start, 0), self._time(end, 2**53)
        if end_us < max(asked_us, self.start_us):
            raise RecordingError("the end asked for is before the start, or before the recording begins")
        return asked_us, end_us

    def _bring_to_start(
        self, playback: Playback, lines: Iterator[Line], start: Instant | None, has_more: Callable[[], bool] = bool
    ) -> list[Line]:
        """Returns the line that it has read too far, if any. `has_more` says whether `lines` stop before the files."""
        start_us, ahead = max(self._time(start, 0), self.start_us), []
        for line in lines:
            if line.at_us > start_us or (start is None and not _may_open_a_file(line)):
                ahead.append(line)
                break
            playback.apply(line)
        if not (ahead or has_more()) and playback.at_us < start_us:
            raise RecordingError(f"the recording ends earlier, at {format_time(playback.at_us)}")
        playback.at_us = start_us
        return ahead

    def _records_in(self, reader: FileReader) -> Iterable[Market]:
        if contents := self.cache.contents(reader):
            return contents.records.values()
        return (line.record for line in reader.lines(containing=b'"record"') if line.record)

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
                    self.warn(f"{shown(path)} is empty, or was cut before its first line")
        return parts

    @contextmanager
    def _noting_damage(self) -> Iterator[None]:
        try:
            yield
        except RecordingError as error:
            if not self._skip_damaged:
                raise
            self.warn(f"{error}; the rest of that file is skipped")

    def _lines(
        self, parts: list[Part], read: Callable[[FileReader], Iterator[Line]], checkpoint_us: int
    ) -> Iterator[Line]:
        """Time never goes back in these, and a loss stands wherever a file does not continue the one before.

        `read` gives a file's lines after its first.
        """
        total, done = sum(part.size for part in parts), 0
        reader = parts[0].reader()
        self.progress = lambda: min((done + reader.position) / total, 1)
        previous: Part | None = None
        last = Line(0)
        for part in self._all_of(parts):
            reader = part.reader(0 if previous else checkpoint_us)
            # The header comes from `part`, so that it counts even if the first frame is damaged.
            if previous:
                for loss in self._between(previous, last, part):
                    yield (last := loss)
            previous = part
            yield (last := Line(max(part.start_us, last.at_us), header=part.header))
            overlap = None
            with self._noting_damage():
                for line in read(reader):
                    if line.header is not None:
                        following = part._replace(start_us=line.at_us, header=line.header)
                        try:
                            for loss in self._between(previous, last, following):
                                yield (last := loss)
                        except RecordingError as error:  # which is no damage to skip
                            overlap = error
                            break
                        previous = following
                    if line.at_us < last.at_us:
                        line.at_us = last.at_us
                    yield (last := line)
            if overlap:
                raise overlap
            done, reader.position = done + part.size, 0
        if previous and last.end is None:
            yield self._cut(previous, last.at_us, "the file is cut")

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
            self.warn(f"the recorder's clock was set back, so {names} overlap; time stands still until they do not")
        if reason := _interruption(before.header, after.header):
            yield _loss_after(last.at_us, reason)

    def _cut(self, part: Part, at_us: int, reason: str) -> Line:
        self.warn(f"{shown(part.path)} is cut at {format_time(at_us)}, or is still being written")
        return _loss_after(at_us, reason)


def _loss_after(at_us: int, reason: str) -> Line:
    """The state at the last line's own instant is still known."""
    return Line(at_us + 1, loss=Loss(None, at_us, reason))


def _listed(names: Names) -> Iterable[str]:
    return [names] if isinstance(names, str) else names


def _messages(cursor: Cursor) -> Iterator[tuple[int, Message]]:
    playback, apply = cursor.playback, cursor.playback.apply
    for message in playback.opening():
        yield playback.at_us, message
    for line in cursor.lines:
        for message in apply(line):
            yield line.at_us, message
    for message in playback.unrepaired():
        yield playback.at_us, message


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
