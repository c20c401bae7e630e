"""Reads the signing key and the relayer key. No error here quotes a file."""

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


def read_relayer_key(path: Path) -> str:
    """It is sent with requests, so anything that could be a private key is refused."""
    key = read_private(path, "live.relayer_key_file").strip().strip("\"'")
    if re.search(r"[0-9a-fA-F]{64}", key):
        raise ConfigError(f"live.relayer_key_file: {path} must hold a relayer API key, and seems to hold a private key")
    if not re.fullmatch(r"[A-Za-z0-9_=+/.-]{16,200}", key):
        raise ConfigError(f"live.relayer_key_file: {path} must hold a relayer API key and nothing else")
    add_secret(key)
    return key
