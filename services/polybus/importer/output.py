"""The directory of an import. Its files appear together once all are whole, or not at all."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from polybus.exchange.archive import ArchiveError
from polybus.importer.clock import VirtualClock
from polybus.recorder.writer import LineBuffer, Writer
from polybus.recording.file import FileWriter, file_name
from polybus.recording.format import ALIVE_US, FORMAT, SUFFIX, VERSION, Header, Line

PART_US = 3_600_000_000
WRITE_BYTES = 2**20
HEARTBEAT_SECS = 5.0


@contextmanager
def staging(out: Path) -> Iterator[Path]:
    """A hidden directory in `out`. Its files move up if the block succeeds; otherwise `out` is left as it was."""
    if out.exists() and not out.is_dir():
        raise ArchiveError(f"{out} is not a directory")
    if any(out.glob(f"*{SUFFIX}")):
        raise ArchiveError(f"{out} has recordings (*{SUFFIX}) already: give --out a directory without any")
    created = [folder for folder in (out, *out.parents) if not folder.exists()]
    draft, names = out / f".import-{secrets.token_hex(4)}", []
    try:
        draft.mkdir(parents=True)
        yield draft
        names = sorted(path.name for path in draft.iterdir())
        for name in names:
            (draft / name).rename(out / name)
        draft.rmdir()
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            for name in names:
                (out / name).unlink(missing_ok=True)
            for folder in created:
                folder.rmdir()
        raise


class RecordingFiles:
    """Moves what `writer` is given into a file for each hour. Call `step` twice in each recorded second."""

    def __init__(self, folder: Path, clock: VirtualClock) -> None:
        self._folder, self._clock = folder, clock
        self._buffer = LineBuffer(clock, limit=2**62)
        self.writer = Writer(self._buffer, clock, heartbeat_secs=float("inf"))
        self.parts = 0
        self._run = secrets.token_hex(4)
        self._begin()

    def step(self) -> None:
        now_us = self._clock.at_us
        if now_us - self._begun_us >= PART_US:
            self.end("rotated")
            self._begin()
        elif len(self._buffer) >= WRITE_BYTES:
            self.writer.tick()  # writes a checkpoint if one is due
            self._write()
        elif now_us - self._buffer.written_us >= ALIVE_US:
            self._buffer.write(Line(now_us))

    def end(self, reason: str) -> None:
        self._buffer.write(Line(self._buffer.now_us(), end=reason))
        self._write(last=True)

    def close(self) -> None:
        self._file.abandon()

    def _begin(self) -> None:
        header = Header(
            format=FORMAT,
            version=VERSION,
            run=self._run,
            part=self.parts,
            heartbeat_secs=HEARTBEAT_SECS,
            venue_events=False,
            imported=True,
        )
        self._begun_us: int = self.writer.open_file(header)
        self._file: FileWriter = FileWriter(self._folder / file_name(self._begun_us, header))
        self.parts += 1

    def _write(self, *, last: bool = False) -> None:
        if self._buffer.overflowed:
            raise ArchiveError(f"cannot write the recording: {self._buffer.overflowed}")
        self._file.write(self._buffer.take(), last=last)
