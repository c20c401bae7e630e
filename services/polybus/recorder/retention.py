"""Keeps the recordings within their limits of age and size. Venue events are deleted before any book is."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import msgspec
from msgspec.structs import replace

from polybus.recorder.archive import Archive
from polybus.recording.file import FileReader, FileWriter, file_name
from polybus.recording.format import ALIVE_US, SUFFIX, Line, Loss, RecordingError
from polybus.runtime.config.recorder import RecorderSettings
from polybus.runtime.log import Log

WARNING_SHARE = 0.5
"""The warning begins when the books take this much of their room."""
DRAFT = ".retention.partial"

_NAME = re.compile(rf"polybus-\d{{8}}T\d{{6}}Z-\w+-\d+{re.escape(SUFFIX)}")
_LINE = re.compile(rb'\{"at_us":(\d+)(?:,"(\w+)":)?')

log = Log(__name__)


@dataclass
class Stored:
    path: Path
    size: int
    modified: float
    has_venue_events: bool


class Retention:
    """`apply` can take minutes, and runs in a thread of its own while the archive goes on writing."""

    def __init__(self, settings: RecorderSettings, archive: Archive) -> None:
        self.deleted = 0
        self._settings, self._archive = settings, archive
        self._files: list[Stored] = []  # oldest first, without the one being written
        self._written_bytes = 0  # of the archive, before the file that was being written when `_files` was listed
        self._stopped = False
        self._damaged: set[Path] = set()
        limit = settings.max_total_gb * 1e9
        self._room = limit - min(settings.rotate_mb * 1e6, limit / 2)  # the rest is for the file being written

    @property
    def stored_bytes(self) -> int:
        return self._closed_bytes() + self._archive.written_bytes - self._written_bytes

    def warning(self, book_share: float) -> str | None:
        """If the books will fill their room before they reach their age. `book_share` is that of a whole file."""
        settings, files = self._settings, self._files
        books_only = sum(file.size for file in files if not file.has_venue_events)
        filled = (books_only + book_share * (self.stored_bytes - books_only)) / (self._room or float("inf"))
        days = (time.time() - files[0].modified) / 86400 if files else 0
        if filled < WARNING_SHARE or (settings.max_age_days and days / filled >= settings.max_age_days):
            return None
        if settings.max_age_days:
            remedy = " before recorder.max_age_days: raise the limit, move files away, or lower the age"
        else:
            remedy = ": raise the limit, move files away, or set recorder.max_age_days"
        return (
            f"recorded books fill {min(filled, 1):.0%} of recorder.max_total_gb ({settings.max_total_gb:g} GB), and at"
            f" that limit the oldest are deleted{remedy}"
        )

    def apply(self) -> None:
        try:
            self._list()
            for file in self._files:
                if self._settings.max_age_days and time.time() - file.modified > self._settings.max_age_days * 86400:
                    self._delete(file, "age")
            for file in self._files:
                if file.has_venue_events and not self._stopped and (self._is_over() or self._is_disk_short()):
                    self._delete_venue_events(file)
        except OSError as error:  # no book may go while venue events could go in its place
            log.sparingly("cannot apply the retention of recordings", cause=error.strerror)
            return
        while self._is_over() and not self._stopped:
            self._delete(self._files[0], "size")

    def stop(self) -> None:
        """Makes an `apply` that is under way return soon."""
        self._stopped = True

    def _closed_bytes(self) -> int:
        return sum(file.size for file in self._files)

    def _is_over(self) -> bool:
        return 0 < self._room < self._closed_bytes()

    def _is_disk_short(self) -> bool:
        settings = self._settings
        return shutil.disk_usage(settings.directory).free < (settings.min_free_mb + 2 * settings.rotate_mb) * 1e6

    def _list(self) -> None:
        files = list(filter(None, map(_ours, sorted(self._settings.directory.iterdir()))))
        current = self._archive.current  # after the listing, so that every other file in it is complete
        self._written_bytes = self._archive.written_bytes - (current.size if current else 0)
        closed = (file for file in files if not current or file.path != current.path)
        self._files = sorted(closed, key=lambda file: file.modified)

    def _delete(self, file: Stored, cause: str) -> None:
        # One that we may not delete counts as gone, or newer history would be deleted in its place.
        self._files = [other for other in self._files if other is not file]
        try:
            file.path.unlink()
        except OSError as error:
            log.sparingly("cannot delete a recording", file=file.path.name, cause=error.strerror)
        else:
            self.deleted += 1
            log.info("deleted a recording", file=file.path.name, cause=cause)

    def _delete_venue_events(self, file: Stored) -> None:
        """A complete copy without them takes the file's place and its age."""
        if file.path in self._damaged:
            return
        draft = file.path.with_name(DRAFT)
        draft.unlink(missing_ok=True)
        writer = FileWriter(draft)
        try:
            text = bytearray()
            for line in _without_venue_events(FileReader(file.path)):
                text += line.removesuffix(b"\n") + b"\n"
                if len(text) >= 2**20:
                    writer.write(bytes(text))
                    text.clear()
                if self._stopped:
                    return
            writer.write(bytes(text), last=True)
            shutil.copystat(file.path, draft)
            os.replace(draft, file.path)
        except RecordingError as error:
            self._damaged.add(file.path)
            log.warning("cannot delete the venue events of a recording", cause=str(error))
        else:
            file.size, file.has_venue_events = writer.size, False
            log.info("deleted the venue events of a recording", file=file.path.name)
        finally:
            writer.abandon()
            draft.unlink(missing_ok=True)


def _without_venue_events(reader: FileReader) -> Iterator[bytes]:
    """The other lines stay as they are spelled. A `venue_loss` says what is gone."""
    since_us: int | None = None
    at_us = kept_us = 0

    def loss() -> Iterator[bytes]:
        if since_us is not None:
            yield msgspec.json.encode(Line(at_us, venue_loss=Loss(None, since_us, "retention deleted venue events")))

    start = reader.start()
    if start is None:
        raise RecordingError(f"{reader.path.name} has no header")
    yield msgspec.json.encode(Line(start[0], header=replace(start[1], venue_events=False)))
    for text in islice(reader.texts(), 1, None):
        match = _LINE.match(text)
        if match and match[2] in (b"end", b"header"):
            yield from loss()
            since_us = None
        at_us = max(at_us, int(match[1])) if match else at_us
        if match and match[2] == b"venue":
            since_us = at_us if since_us is None else since_us
            if at_us - kept_us < ALIVE_US:
                continue
            text = msgspec.json.encode(Line(at_us))  # it still shows that the recorder was listening
        kept_us = at_us
        yield text
    yield from loss()


def _ours(path: Path) -> Stored | None:
    """A recorder's file, under the name that the recorder gave it. So a renamed or imported file is kept."""
    if not _NAME.fullmatch(path.name) or path.is_symlink() or not path.is_file():
        return None
    try:
        start, stat = FileReader(path).start(), path.stat()
    except (RecordingError, OSError):
        return None
    if start is None or start[1].imported or file_name(*start) != path.name:
        return None
    return Stored(path, stat.st_size, stat.st_mtime, start[1].venue_events)
