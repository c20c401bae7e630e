"""Takes one capture's lines apart, and divides them into unbroken stretches. There is no I/O here."""

import msgspec

from polybus.exchange import stream
from polybus.exchange.archive import ArchiveError, ArchiveFormats
from polybus.exchange.stream import Codec, Event
from polybus.importer.layouts import EARLIEST_SECS, LATEST_SECS, UNREADABLE, CaptureLine, Layout, is_disconnection
from polybus.importer.report import ImportReport
from polybus.importer.survey import Stretch, Survey

MAX_STEP_BACK_US = 5_000_000
"""A time that goes back further begins another stretch, as where two files were joined. Less is only disorder."""
MAX_STEPS_BACK = 1000
MAX_SOCKETS = 1000
LEAST_SILENCE_US, MOST_SILENCE_US = 30_000_000, 1_800_000_000
SILENCE_LINES = 1000
"""Between those bounds, a silence is an interruption if this many lines would usually have come in it."""
LINES_TO_JUDGE = 1000
"""A file is of the wrong kind if this many lines have no event or price."""

DISCONNECTED = "the capture was disconnected"
SILENT = "the capture is silent"
UNREADABLE_LINE = "unreadable"
NOT_A_FRAME = "not a frame"
UNKNOWN_FRAME = "not an event or a price"


class CaptureReader:
    """Call `add` with each line, and then `finish`. Both raise `ArchiveError` for a file of the wrong kind."""

    def __init__(
        self, name: str, layout: Layout, survey: Survey, codec: Codec, formats: ArchiveFormats, report: ImportReport
    ) -> None:
        self.number = 0
        """Of the last line."""
        self._name, self._layout, self._survey = name, layout, survey
        self._codec, self._formats, self._report = codec, formats, report
        self._stretches: dict[bytes, Stretch] = {}  # by socket
        self._untimed: list[tuple[CaptureLine, list[Event]]] = []  # the first lines, until one has a time
        self._frames = self._unreadable = self._steps_back = 0
        self._first_problem = ""
        self._has_own_times = False

    def add(self, text: bytes) -> None:
        self.number += 1
        if self.number == LINES_TO_JUDGE and not self._frames:
            raise self._wrong_kind()
        if not text:
            return
        try:
            line = self._layout.read(text)
        except UNREADABLE as error:
            self._lose_line(text, error)
            return
        if line.frame is None:
            self._note_other(line.socket, is_disconnected=line.disconnected, cause=NOT_A_FRAME)
            return
        events = self._codec.split(line.frame)
        if len(events) == 1 and events[0].kind == stream.DELTA and line.at_us and not self._untimed:  # nearly all
            self._frames += 1
            self._has_own_times = True
            self._add_at(line.at_us, line, events)
            return
        if len(events) == 1 and events[0].kind == stream.JUNK:
            self._add_other_frame(line, line.frame)
            return
        if events[0].kind < stream.BROKEN:
            self._frames += 1
        if any(event.kind == stream.BROKEN for event in events):
            self._count_unreadable("an event is malformed")
        self._add_events(line, events)

    def finish(self) -> None:
        if not self._frames or self._unreadable > self._frames:
            raise self._wrong_kind()
        if self._untimed:
            self._add_untimed(max(_venue_us(events) for _, events in self._untimed))
        for stretch in self._stretches.values():
            stretch.flush()
        self._report.frames += self._frames
        if not self._has_own_times:
            self._report.warnings.append(f"{self._name} has no times of receipt (--time), so the venue's stand in")
        if self._steps_back:
            self._report.warnings.append(f"in {self._name}, time goes back in {self._steps_back} place(s)")

    def _add_events(self, line: CaptureLine, events: list[Event]) -> None:
        at_us = line.at_us
        if at_us is not None:
            self._has_own_times = True
        elif events[0].kind == stream.DELTA and not self._has_own_times:
            at_us = _venue_us(events) or None
        if at_us is None:  # a book is stamped with its last change, which can be days old
            if stretch := self._stretches.get(line.socket):
                at_us = max(stretch.end_us, 0 if self._has_own_times else _venue_us(events))
            elif len(self._untimed) < LINES_TO_JUDGE:
                self._untimed.append((line, events))
                return
            else:
                at_us = max(_venue_us(events) for _, events in self._untimed)
        if self._untimed:
            self._add_untimed(at_us)
        if at_us:
            self._add_at(at_us, line, events)

    def _add_untimed(self, at_us: int) -> None:
        untimed, self._untimed = self._untimed, []
        for line, events in untimed if at_us else ():
            self._add_at(at_us, line, events)

    def _add_at(self, at_us: int, line: CaptureLine, events: list[Event]) -> None:
        stretch = self._stretch_at(at_us, line.socket)
        self._survey.add_frame(stretch, stretch.end_us, line.frame or b"", events)

    def _add_other_frame(self, line: CaptureLine, frame: bytes) -> None:
        if ticks := self._formats.prices(frame):
            if line.at_us is None:
                raise ArchiveError("it has prices without times of receipt, and a bot would see them too early")
            self._frames += 1
            self._has_own_times = True
            stretch = self._stretch_at(line.at_us, line.socket)
            self._survey.add_prices(stretch, stretch.end_us, frame, ticks)
            return
        try:
            if b"{" in frame or b'"' in frame or frame.startswith(b"["):
                msgspec.json.decode(frame, type=msgspec.Raw)
        except UNREADABLE as error:
            self._lose_line(frame, error)
        else:
            self._note_other(line.socket, is_disconnected=bool(is_disconnection(frame)), cause=UNKNOWN_FRAME)

    def _note_other(self, socket: bytes, *, is_disconnected: bool, cause: str) -> None:
        if is_disconnected:
            self._end_stretch(socket, DISCONNECTED)
        else:
            self._report.skip(cause, f"{self._name}:{self.number}")

    def _lose_line(self, text: bytes, error: Exception) -> None:
        """It may have changed the markets that it names. If it names none, or is cut within a list, then any."""
        self._count_unreadable(str(error) if isinstance(error, ValueError) else "its time is not a number")
        plain = text.replace(b"\\", b"")
        is_list = b"[{" in plain.partition(b'"market"')[0]
        markets = [] if is_list else [event.market for event in self._codec.split(plain) if event.market]
        for stretch in self._stretches.values():
            self._survey.add_unreadable(stretch, markets)

    def _count_unreadable(self, problem: str) -> None:
        self._unreadable += 1
        self._first_problem = self._first_problem or f" (line {self.number}: {problem[:200]})"
        self._report.skip(UNREADABLE_LINE, f"{self._name}:{self.number}")

    def _stretch_at(self, at_us: int, socket: bytes) -> Stretch:
        """The stretch that a line of this time belongs to. Its `end_us` is then the line's time."""
        stretch = self._stretches.get(socket)
        if stretch and not -MAX_STEP_BACK_US <= at_us - stretch.end_us <= LEAST_SILENCE_US:
            self._check_step(stretch, at_us, socket)
            stretch = self._stretches.get(socket)
        if stretch is None:
            stretch = self._stretches[socket] = self._survey.begin_stretch(at_us)
            if len(self._stretches) > MAX_SOCKETS:
                raise ArchiveError(f"it has more than the limit of {MAX_SOCKETS} sockets")
        stretch.lines += 1
        if at_us > stretch.end_us:
            stretch.end_us = at_us
        return stretch

    def _check_step(self, stretch: Stretch, at_us: int, socket: bytes) -> None:
        step_us = at_us - stretch.end_us
        if step_us < 0:
            self._steps_back += 1
            if self._steps_back > MAX_STEPS_BACK:
                raise ArchiveError(f"its time goes back in more than {MAX_STEPS_BACK} places: sort it by time")
            self._end_stretch(socket, None)
        elif step_us > MOST_SILENCE_US or (
            stretch.lines >= SILENCE_LINES and step_us > SILENCE_LINES * stretch.mean_step_us
        ):
            self._end_stretch(socket, SILENT)

    def _end_stretch(self, socket: bytes, interruption: str | None) -> None:
        if stretch := self._stretches.pop(socket, None):
            stretch.interruption = interruption
            stretch.flush()

    def _wrong_kind(self) -> ArchiveError:
        if self._unreadable > self._frames:
            return ArchiveError(f"most of its lines cannot be read{self._first_problem}")
        return ArchiveError("its first lines have no event of the market channel and no reference price")


def _venue_us(events: list[Event]) -> int:
    """0 if they have no plausible time."""
    ms = max(event.ms for event in events)
    return 1000 * ms if EARLIEST_SECS <= ms // 1000 < LATEST_SECS else 0
