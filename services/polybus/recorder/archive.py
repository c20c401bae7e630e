"""The recorder's directory: its lock and the file being written. Everything here may block."""

import contextlib
import errno
import fcntl
import secrets
import shutil

from polybus.recording.file import FileWriter
from polybus.runtime.config import ConfigError
from polybus.runtime.config.recorder import RecorderSettings

LOCK = ".recorder.lock"
"""It also holds the `archive` of the headers."""


class Archive:
    """Holds the directory from its creation to `release`."""

    def __init__(self, settings: RecorderSettings) -> None:
        self.files = self.written_bytes = self.free_bytes = 0
        self.current: FileWriter | None = None
        self._settings, self._directory = settings, settings.directory
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._lock = (self._directory / LOCK).open("a+b", buffering=0)
        except OSError as error:
            raise ConfigError(f"recorder.directory: cannot write to {self._directory}: {error.strerror}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise ConfigError(f"recorder.directory: another recorder is writing to {self._directory}") from None
        self._lock.seek(0)
        self.name = self._lock.read(8).hex()
        if not self.name:
            name = secrets.token_bytes(8)
            self.name = name.hex()
            with contextlib.suppress(OSError):  # a full disk is reported when a file is begun
                self._lock.write(name)

    def begin(self, name: str, text: bytes) -> None:
        """Raises `OSError` and leaves no file, if there is no room for one."""
        self._directory.mkdir(parents=True, exist_ok=True)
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
        if last:
            self.current = None

    def abandon(self) -> None:
        if self.current:
            self.current.abandon()
            self.current = None

    def release(self) -> None:
        self.abandon()
        self._lock.close()

    def _require_room(self) -> None:
        """Redis and the logs may share the disk, so we stop before it is full."""
        self.free_bytes = shutil.disk_usage(self._directory).free
        if self.free_bytes < self._settings.min_free_mb * 1e6:
            raise OSError(errno.ENOSPC, "the disk has less free than recorder.min_free_mb")
