"""The recorder's directory: its lock, its files and their retention. Everything here may block."""

import errno
import fcntl
import re
import shutil
import time
from pathlib import Path

from polybus.recording.file import FileReader, FileWriter
from polybus.recording.format import SUFFIX, Header, RecordingError
from polybus.recording.times import to_datetime
from polybus.runtime.config import ConfigError
from polybus.runtime.config.recorder import RecorderSettings
from polybus.runtime.log import Log

LOCK = ".recorder.lock"
_NAME = re.compile(rf"polybus-\d{{8}}T\d{{6}}Z-\w+-\d+{re.escape(SUFFIX)}")

log = Log(__name__)


def file_name(at_us: int, header: Header) -> str:
    return f"polybus-{to_datetime(at_us):%Y%m%dT%H%M%S}Z-{header.run}-{header.part:05}{SUFFIX}"


class Archive:
    """Holds the directory from its creation to `release`."""

    def __init__(self, settings: RecorderSettings) -> None:
        self.files = self.deleted = self.written_bytes = self.stored_bytes = self.free_bytes = 0
        self.current: FileWriter | None = None
        self._settings, self._directory = settings, settings.directory
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._lock = (self._directory / LOCK).open("a")
        except OSError as error:
            raise ConfigError(f"recorder.directory: cannot write to {self._directory}: {error.strerror}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise ConfigError(f"recorder.directory: another recorder is writing to {self._directory}") from None

    def begin(self, name: str, text: bytes) -> None:
        """Raises `OSError` and leaves no file, if there is no room for one."""
        self._directory.mkdir(parents=True, exist_ok=True)
        self.prune()
        self._require_room()
        self.current = FileWriter(self._directory / name)
        try:
            self.write(text)
        except OSError:
            (self._directory / name).unlink(missing_ok=True)
            raise
        self.files += 1

    def write(self, text: bytes, *, last: bool = False) -> None:
        """After an `OSError` the file stays as it was cut, and there is no current one."""
        file = self.current
        assert file
        before = file.size
        try:
            file.write(text, last=last)
            if not file.path.exists():
                raise FileNotFoundError(errno.ENOENT, "the file being written was moved or deleted")
            self._require_room()
        except OSError:
            file.abandon()
            self.current = None
            raise
        finally:
            self.written_bytes += file.size - before
            self.stored_bytes += file.size - before
        if last:
            self.current = None

    def abandon(self) -> None:
        if self.current:
            self.current.abandon()
            self.current = None

    def release(self) -> None:
        self.abandon()
        self._lock.close()

    def prune(self) -> None:
        """Leaves room for one more file, if the limit is large enough to allow for that."""
        settings = self._settings
        ours = [(path, path.stat()) for path in sorted(self._directory.iterdir()) if _is_ours(path)]
        self.stored_bytes = sum(stat.st_size for _, stat in ours)
        limit = settings.max_total_gb * 1e9
        limit -= min(settings.rotate_mb * 1e6, limit / 2)
        for path, stat in sorted(ours, key=lambda each: each[1].st_mtime):
            too_old = settings.max_age_days and time.time() - stat.st_mtime > settings.max_age_days * 86400
            if too_old or (limit and self.stored_bytes > limit):
                self._delete(path, stat.st_size, "age" if too_old else "size")

    def _delete(self, path: Path, size: int, cause: str) -> None:
        # One that we may not delete counts as gone, or newer history would be deleted in its place.
        self.stored_bytes -= size
        try:
            path.unlink()
        except OSError as error:
            log.sparingly("cannot delete a recording", file=path.name, cause=error.strerror)
        else:
            self.deleted += 1
            log.info("deleted a recording", file=path.name, cause=cause)

    def _require_room(self) -> None:
        """Redis and the logs may share the disk, so we stop before it is full."""
        self.free_bytes = shutil.disk_usage(self._directory).free
        if self.free_bytes < self._settings.min_free_mb * 1e6:
            raise OSError(errno.ENOSPC, "the disk has less free than recorder.min_free_mb")


def _is_ours(path: Path) -> bool:
    """A recorder's file, under the name that the recorder gave it. So a renamed file is kept."""
    if not _NAME.fullmatch(path.name) or path.is_symlink() or not path.is_file():
        return False
    try:
        start = FileReader(path).start()
    except RecordingError:
        return False
    return start is not None and file_name(*start) == path.name
