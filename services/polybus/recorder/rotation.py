"""Moves the buffer to the disk, off the event loop, and begins a new file when one is due or has failed."""

import asyncio
import secrets

from polybus.recorder.archive import Archive
from polybus.recorder.retention import Retention
from polybus.recorder.writer import LineBuffer, Writer
from polybus.recording.file import file_name
from polybus.recording.format import FORMAT, VERSION, Header, Line
from polybus.runtime.config import Settings
from polybus.runtime.log import Log
from polybus.runtime.ports import Clock

RETRY_SECS = 2.0

log = Log(__name__)


class Rotation:
    """Call `flush` a few times a second, and never twice at once. It does not raise for a failing disk."""

    def __init__(self, settings: Settings, archive: Archive, buffer: LineBuffer, writer: Writer, clock: Clock) -> None:
        self.failure: str | None = None
        """Why nothing is being recorded, if so."""
        self.errors = 0
        self.retention = Retention(settings.recorder, archive)
        self.pruning: asyncio.Task[None] | None = None
        """The latest application of the retention. Writing does not wait for it."""
        self._settings, self._clock = settings, clock
        self._archive, self._buffer, self._writer = archive, buffer, writer
        self._run, self._part = secrets.token_hex(4), 0
        self._begun = self._retry_at = 0.0
        self._opening_bytes = 0
        self._prune_due = False

    async def flush(self, *, last: bool = False) -> None:
        buffer, archive = self._buffer, self._archive
        try:
            if archive.current is None:
                if not last and self._clock.now() >= self._retry_at:
                    await self._begin(self._open_file())
            elif buffer.overflowed:
                await asyncio.to_thread(archive.write, buffer.take())
                archive.abandon()
                self._fail("overflow", buffer.overflowed)
            elif last or self._is_due():
                await self._close(rotate=not last)
            elif buffer:
                await asyncio.to_thread(archive.write, buffer.take())
        except OSError as error:
            self.errors += 1
            self._fail("disk", f"the recorder could not write: {error.strerror}")
        if self._prune_due and not last and (self.pruning is None or self.pruning.done()):
            self._prune_due = False
            self.pruning = asyncio.create_task(asyncio.to_thread(self.retention.apply))

    def _is_due(self) -> bool:
        """The opening does not count, or one that is larger than the limit would be all that is ever written."""
        limits, file = self._settings.recorder, self._archive.current
        assert file
        most_bytes = min(limits.rotate_mb * 1e6, limits.max_total_gb * 1e9 / 2 or float("inf"))
        return self._clock.now() - self._begun >= limits.rotate_secs or file.size - self._opening_bytes >= most_bytes

    async def _close(self, *, rotate: bool) -> None:
        self._buffer.write(Line(self._buffer.now_us(), end="rotated" if rotate else "stopped"))
        rest = self._buffer.take()
        # No message may come between the end of one file and the snapshots of the next.
        opening = self._open_file() if rotate else None
        await asyncio.to_thread(self._archive.write, rest, last=True)
        if opening:
            await self._begin(opening)

    def _open_file(self) -> tuple[str, bytes]:
        header = Header(
            format=FORMAT,
            version=VERSION,
            run=self._run,
            part=self._part,
            heartbeat_secs=self._settings.heartbeat_secs,
            groups=self._settings.recorder.groups,
            interrupted=self.failure,
            archive=self._archive.name,
            venue_events=self._settings.recorder.venue_events,
        )
        self._buffer.clear()
        return file_name(self._writer.open_file(header), header), self._buffer.take()

    async def _begin(self, opening: tuple[str, bytes]) -> None:
        self._prune_due = True
        await asyncio.to_thread(self._archive.begin, *opening)
        assert self._archive.current
        log.info("recording again" if self.failure else "began a file", file=opening[0])
        self._part += 1
        self._begun, self._opening_bytes, self.failure = self._clock.now(), self._archive.current.size, None

    def _fail(self, cause: str, reason: str) -> None:
        if self.failure is None:
            self._writer.losses[cause] += 1
            log.error("recording is interrupted", cause=reason)
        self.failure = self._buffer.overflowed = reason
        self._retry_at = self._clock.now() + RETRY_SECS
