"""Makes recordings without a broker: a scripted worker, the real writer, and a clock that the test moves."""

import msgspec
import zstandard

from polybus.book import Book
from polybus.recorder.writer import LineBuffer, Writer
from polybus.recording import Recording
from polybus.recording.file import FileWriter, file_name
from polybus.recording.format import FORMAT, VERSION, Header, Line
from polybus.wire import subjects
from polybus.wire.books import Levels, Snapshot, Status, TradeMessage, Update
from polybus.wire.market import Lifecycle

START_US = 1_800_000_000_000_000
encode = msgspec.json.encode


class ManualClock:
    def __init__(self):
        self.us = START_US

    def now(self):
        return (self.us - START_US) / 1e6

    def wall_us(self):
        return self.us

    def advance(self, secs):
        self.us += round(secs * 1e6)


class ScriptedWorker:
    """Makes one market's messages, and remembers every state."""

    def __init__(self, record, clock, bids=(("0.4", "10"),), asks=(("0.6", "10"),)):
        self.record, self.clock = record, clock
        self.books = {record.tokens[0]: Book(bids, asks), record.tokens[1]: Book()}
        self.epoch, self.seq, self.state, self.event_ms = 1, 0, "live", 0
        self.states, self.trades = {}, 0

    def subject(self, message):
        kinds = {TradeMessage: subjects.trade, Lifecycle: subjects.lifecycle}
        return kinds.get(type(message), subjects.book)(self.record.group, self.record.market)

    def current(self):
        return Snapshot(*self._head(), [book.levels(token) for token, book in self.books.items()])

    def snapshot(self):
        self._step()
        return self.current()

    def update(self, bids=(), asks=(), outcome=0):
        levels = Levels(self.record.tokens[outcome], list(bids), list(asks))
        self.books[levels.token].apply(levels)
        self._step()
        return Update(*self._head(), [levels])

    def status(self, state=None):
        self.state = state or self.state
        return Status(*self._head())

    def fail_over(self):
        self.epoch, self.seq = self.epoch + 1, 0
        return self.status("stale")

    def trade(self, price="0.6", size="1"):
        self.trades += 1
        record, us = self.record, self.clock.us
        name = f"{record.slug}-{self.trades}"
        return TradeMessage("sim", name, record.market, record.tokens[0], "Yes", price, size, "BUY", us // 1000, us)

    def news(self, kind, changes=None, **fields):
        self.record = record = msgspec.structs.replace(self.record, **(changes or {}))
        return Lifecycle(type=kind, source="sim", market=record.market, sent_us=self.clock.us, record=record, **fields)

    def _step(self):
        self.seq, self.event_ms = self.seq + 1, self.clock.us // 1000
        self.states[self.epoch, self.seq] = self.current()

    def _head(self):
        return "sim", self.record.market, self.epoch, self.seq, self.state, self.event_ms, self.clock.us, self.clock.us


class RecorderHarness:
    def __init__(self, folder, groups=()):
        self.folder, self.clock, self.groups = folder, ManualClock(), groups
        self.workers, self.warnings, self.paths = {}, [], []
        self._runs = 0
        self.start()

    def start(self):
        self._runs, self._part = self._runs + 1, 0
        self.buffer = LineBuffer(self.clock)
        self.writer = Writer(self.buffer, self.clock, 5, self.groups)
        self._open()

    def add(self, record, **book):
        """A market is subscribed, and its first book published."""
        worker = self.workers[record.market] = ScriptedWorker(record, self.clock, **book)
        self.hear(worker.news("subscribed"), worker.snapshot())
        return worker

    def hear(self, *messages, after=0.01):
        writer = self.writer
        for message in messages:
            handler = {TradeMessage: writer.on_trade, Lifecycle: writer.on_lifecycle}.get(type(message), writer.on_book)
            handler(self.workers[message.market].subject(message), encode(message))
            self.clock.advance(after)

    def answer(self):
        """Answer the requests that are due."""
        for track in self.writer.joining():
            worker = self.workers[track.record.market]
            self.writer.take_record(worker.record)
            if worker.seq:
                self.reply(worker.current())

    def reply(self, snapshot):
        self.writer.tracks[snapshot.market].reply(snapshot, self.clock.now())

    def rotate(self):
        self.stop()
        self._open()

    def stop(self):
        self.buffer.write(Line(self.buffer.now_us(), end="stopped"))
        self._file.write(self.buffer.take(), last=True)

    def kill(self):
        self._file.write(self.buffer.take())
        self._file.abandon()

    def read(self, *paths, **options):
        return Recording(*(paths or [self.folder]), warn=self.warnings.append, **options)

    def messages(self, kind, **options):
        return [message for _, message in self.read().messages(**options) if isinstance(message, kind)]

    def _open(self):
        header = Header(format=FORMAT, version=VERSION, run=f"run{self._runs}", part=self._part, heartbeat_secs=5)
        self._part += 1
        self.paths.append(self.folder / file_name(self.writer.open_file(header), header))
        self._file = FileWriter(self.paths[-1])


def write_lines(path, *lines, version=VERSION):
    """A file of a header and these lines, which may be wrong."""
    header = Header(format=FORMAT, version=version, run="made", part=0, heartbeat_secs=5)
    texts = [line if isinstance(line, bytes) else encode(line) for line in (Line(START_US, header=header), *lines)]
    path.write_bytes(zstandard.compress(b"\n".join(texts) + b"\n"))
    return path
