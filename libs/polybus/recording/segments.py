"""Makes a long recording's tables in several processes, each reading from one checkpoint to a later one.

A process stops only where the next one begins in the very state that it has reached, and otherwise reads on. So the
rows are those of one reading from the start, but for what a checkpoint does not hold: the names of a market that has
come back before its record, and rows that repeat that a book is not live.
"""

import copy
import gc
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Collection, Generator, Iterator, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from polybus.recording.arrow import ArrowSink
from polybus.recording.collection import NEW_OBJECTS_BETWEEN_COLLECTIONS
from polybus.recording.format import Instant, RecordingError
from polybus.recording.playback import Message, Playback, Unrepaired
from polybus.recording.reader import Recording
from polybus.recording.tables import TABLES, Tabulator
from polybus.wire.market import Lifecycle, Market

CHECKPOINTS_PER_SEGMENT = 8
MAX_PROCESSES = 8
OF_RECORDS = ("markets", "market_versions")
"""These tables remember markets that have left the recording, so they are made in one process."""


class Segment:
    """One process's work. It is sent there, and comes back with its results."""

    def __init__(self, recording: Recording, start: Instant | None, end: Instant | None, stops_us: list[int]) -> None:
        self._recording, self._start, self._end, self._stops_us = copy.copy(recording), start, end, stops_us
        self.warnings: list[str] = []
        self._recording.warn, self._recording.progress = self.warnings.append, float  # lambdas cannot be sent
        self.records: list[tuple[int, Message]] = []
        self.stop: tuple[int, Unrepaired] | None = None
        """None if it read to the end."""

    def run(self, tables: Collection[str], folder: Path, inherited: Unrepaired | None) -> "Segment":
        """Write each table in `folder`. The first segment inherits nothing."""
        folder.mkdir()
        tabulator = Tabulator(tables)
        with ExitStack() as files:
            sinks = {name: files.enter_context(closing(ArrowSink.ipc(folder / name, TABLES[name]))) for name in tables}
            for table, cells in tabulator.batches(self._messages(tabulator, inherited)):
                sinks[table].write(cells)
        del self._recording
        return self

    def _messages(self, tabulator: Tabulator, inherited: Unrepaired | None) -> Iterator[tuple[int, Message]]:
        playback, lines = self._recording.seek(self._start, self._end, venue_events=False)
        opening = [(playback.at_us, message) for message in playback.opening()]
        if inherited is None:
            self.records += (each for each in opening if isinstance(each[1], Market))
            yield from opening
        else:
            playback.inherit(inherited)
            tabulator.pass_over(opening)
        apply, stop_us = playback.apply, 0
        for line in lines:
            at_us = line.at_us
            if stop_us and at_us > stop_us:
                if not tabulator.awaits_names and self._is_restated(playback, stop_us):
                    self.stop = stop_us, playback.losses()
                    return
                stop_us = 0
            if line.checkpoint is not None and at_us in self._stops_us:
                stop_us = at_us
            for message in apply(line):
                if line.book is None and isinstance(message, Market | Lifecycle):
                    self.records.append((at_us, message))
                yield at_us, message
        for message in playback.unrepaired():
            yield playback.at_us, message

    def _is_restated(self, playback: Playback, at_us: int) -> bool:
        successor = self._recording.seek(at_us, venue_events=False).playback
        successor.inherit(playback.losses())
        return successor.state() == playback.state()


class Segments:
    def __init__(self, recording: Recording, start: Instant | None, end: Instant | None, cores: int) -> None:
        self._recording, self._start, self._end = recording, start, end
        self._stops_us = recording.checkpoints(start, end)[CHECKPOINTS_PER_SEGMENT - 1 :: CHECKPOINTS_PER_SEGMENT]
        self.processes = min(cores, len(self._stops_us), MAX_PROCESSES)

    def read(self, sinks: Mapping[str, ArrowSink], directory: Path) -> Generator[tuple[int, Message], None, None]:
        """Fill the sinks in order, and yield the messages from which the tables `OF_RECORDS` are made."""
        recording, starts = self._recording, [self._start, *self._stops_us]
        index, inherited = 0, Unrepaired({}, {})
        begun: dict[int, tuple[Path, Future[Segment]]] = {}
        warned: list[str] = []  # a segment can meet the cut that ends the one before
        recording.progress = lambda: index / len(starts)
        with tempfile.TemporaryDirectory(".partial", ".", directory) as scratch, _pool(self.processes) as pool:
            while True:
                for each in range(index, min(index + self.processes + 1, len(starts))):
                    if each not in begun:
                        segment = Segment(recording, starts[each], self._end, self._stops_us[each:])
                        folder = Path(scratch, f"{index}-{each}")
                        begun[each] = folder, pool.submit(segment.run, [*sinks], folder, inherited if each else None)
                folder, future = begun.pop(index)
                done = future.result()
                for text in dict.fromkeys(done.warnings):
                    if text not in warned:
                        recording.warn(text)
                warned = done.warnings
                for table, sink in sinks.items():
                    sink.copy(folder / table)
                shutil.rmtree(folder)
                yield from done.records
                if done.stop is None:
                    return
                stop_us, losses = done.stop
                index = 1 + self._stops_us.index(stop_us)
                for each in [each for each in begun if each < index or losses != inherited]:
                    _discard(*begun.pop(each))
                inherited = losses


def _discard(folder: Path, future: Future[Segment]) -> None:
    future.cancel()
    future.add_done_callback(lambda _: shutil.rmtree(folder, ignore_errors=True))


@contextmanager
def _pool(processes: int) -> Iterator[ProcessPoolExecutor]:
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _prepare_process)
    try:
        yield pool
    except BrokenProcessPool:
        raise RecordingError("a process of the export was killed, perhaps for lack of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare_process() -> None:
    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    gc.set_threshold(NEW_OBJECTS_BETWEEN_COLLECTIONS)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=end_with_parent, daemon=True).start()
