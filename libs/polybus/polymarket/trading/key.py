"""Reads the signing key. No error here quotes the file."""

import os
import re
import stat
from pathlib import Path

from polybus.runtime.config import ConfigError
from polybus.runtime.log import add_secret

CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141
MAX_BYTES = 1024


def read_key(path: Path | None) -> str:
    if path is None:
        raise ConfigError("live.key_file: is not set")
    try:
        with path.expanduser().open("rb") as file:
            mode, raw = os.fstat(file.fileno()).st_mode, file.read(MAX_BYTES)
    except OSError as error:
        raise ConfigError(f"live.key_file: cannot read {path}: {error.strerror}") from None
    if mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise ConfigError(f"live.key_file: others can read or change {path}; run `chmod 600` on it")
    text = raw.decode("utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig", errors="replace")
    found = re.fullmatch(r"(?:0x)?([0-9a-f]{64})", text.strip().strip("\"'").lower())
    if not found or not 0 < int(found[1], 16) < CURVE_ORDER:
        what = "a recovery phrase" if len(text.split()) >= 12 else "something else"
        raise ConfigError(f"live.key_file: {path} must hold a private key of 64 hex digits, and holds {what}")
    add_secret(found[1])
    return f"0x{found[1]}"
