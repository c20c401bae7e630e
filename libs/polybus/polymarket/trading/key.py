"""Reads the signing key. No error here quotes the file."""

import re
from pathlib import Path

from polybus.polymarket.secrets import read_private
from polybus.runtime.config import ConfigError
from polybus.runtime.log import add_secret

CURVE_ORDER = 0xFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFFEBAAEDCE6AF48A03BBFD25E8CD0364141


def read_key(path: Path | None) -> str:
    if path is None:
        raise ConfigError("live.key_file: is not set")
    text = read_private(path, "live.key_file")
    found = re.fullmatch(r"(?:0x)?([0-9a-f]{64})", text.strip().strip("\"'").lower())
    if not found or not 0 < int(found[1], 16) < CURVE_ORDER:
        what = "a recovery phrase" if len(text.split()) >= 12 else "something else"
        raise ConfigError(f"live.key_file: {path} must hold a private key of 64 hex digits, and holds {what}")
    add_secret(found[1])
    return f"0x{found[1]}"
