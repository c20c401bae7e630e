"""Reads a file of secrets. No error here quotes it."""

import os
import stat
from pathlib import Path

from polybus.runtime.config import ConfigError

MAX_BYTES = 4096


def read_private(path: Path, setting: str) -> str:
    """The text, however an editor encoded it. A file that others could read is refused."""
    try:
        with path.expanduser().open("rb") as file:
            mode, raw = os.fstat(file.fileno()).st_mode, file.read(MAX_BYTES)
    except OSError as error:
        raise ConfigError(f"{setting}: cannot read {path}: {error.strerror}") from None
    if mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise ConfigError(f"{setting}: others can read or change {path}; run `chmod 600` on it")
    return raw.decode("utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig", errors="replace")
