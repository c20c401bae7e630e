"""How a capture's lines hold their frame and their time. There is no I/O here."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple, Protocol

import msgspec
from msgspec import Raw, Struct

from polybus.exchange.archive import ArchiveError
from polybus.recording.format import to_micros

EARLIEST_SECS, LATEST_SECS = 1_500_000_000, 4_000_000_000
"""The years 2017 to 2096. Within them, the size of a number shows its unit."""
UNREADABLE = (ValueError, ArithmeticError, RecursionError)
FRAME_KEYS = {"event_type", "topic"}
"""An object with one of these is a frame itself."""
MAX_KEYS_SHOWN = 20

is_disconnection = re.compile(rb'"?(?:\w+_)?(?:disconnect|reconnect|shutdown|close)\w{0,20}"?', re.IGNORECASE).fullmatch

_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_text = msgspec.json.Decoder(str).decode


class CaptureLine(Struct, gc=False):
    at_us: int | None
    """None if the line has no time."""
    frame: bytes | None
    """None if the line is something else, such as a note of the recorder's."""
    socket: bytes = b""
    disconnected: bool = False


class Layout(Protocol):
    def read(self, line: bytes) -> CaptureLine:
        """Raises one of `UNREADABLE`."""


class Keys(NamedTuple):
    """The names that the user gave. A dot leads into a nested object."""

    frame: str | None = None
    time: str | None = None


class KeyedLayout(NamedTuple):
    """A JSON object that holds the frame, as a string or as JSON."""

    frame: str
    time: str | None
    socket: str = ""
    kind: tuple[str, bytes] | None = None
    """A key, and the value that it has on the lines with frames."""

    def read(self, line: bytes) -> CaptureLine:
        fields = _decode_object(line)
        frame, socket = _field(fields, self.frame), bytes(fields.get(self.socket, b""))
        if frame is None or (self.kind and _field(fields, self.kind[0]) != self.kind[1]):
            return CaptureLine(None, None, socket, any(is_disconnection(bytes(each)) for each in fields.values()))
        if frame.startswith(b'"'):
            frame = _decode_text(frame).encode()
        return CaptureLine(read_time(_field(fields, self.time) or b"") if self.time else None, frame, socket)

    def fits(self, line: bytes) -> bool:
        fields = _decode_object(line)
        return all(_field(fields, key) for key in (self.frame, self.time, self.kind and self.kind[0]) if key)


class BareLayout(NamedTuple):
    """The line is the frame. The recorder may have added its time to it."""

    time: str | None

    def read(self, line: bytes) -> CaptureLine:
        if line.startswith(b'"'):
            line = _decode_text(line).encode()
        if self.time is None or not line.startswith((b"{", b"[")):
            return CaptureLine(None, line)
        time = _field(_first_object(line), self.time)
        return CaptureLine(read_time(time) if time else None, line)

    def fits(self, line: bytes) -> bool:
        fields = _first_object(_decode_text(line).encode() if line.startswith(b'"') else line)
        return not FRAME_KEYS.isdisjoint(fields) and (self.time is None or _field(fields, self.time) is not None)


class TabLayout:
    """The time, any other columns, and the frame."""

    def read(self, line: bytes) -> CaptureLine:
        time, tab, rest = line.partition(b"\t")
        if line == b'"':  # ends a quoted frame that ended in a newline, as opening books can
            return CaptureLine(None, None)
        if not tab:
            raise ValueError("the line has no tab")
        frame = rest.rpartition(b"\t")[2]
        if frame.startswith(b'"'):  # as a CSV writer quotes it
            frame = frame[1:].removesuffix(b'"').replace(b'""', b'"')
        return CaptureLine(read_time(time), frame)

    def fits(self, line: bytes) -> bool:
        return (self.read(line).frame or b"").startswith((b"{", b"["))


KNOWN = (
    KeyedLayout("raw", "recv_ts"),  # polydata5/polymarket-updown-5m-ws
    KeyedLayout("content", "timestamp", kind=("message_type", b'"feed_message"')),  # polymarket-data-ingestor
    KeyedLayout("frame", "received_us", socket="socket"),  # polybus doctor --save
)


def find_layout(lines: Sequence[bytes], keys: Keys) -> Layout:
    """By the first lines of a file. The user's keys come first, so that files of known layouts can go with theirs."""
    candidates: list[KeyedLayout | BareLayout | TabLayout] = [KeyedLayout(keys.frame, keys.time)] if keys.frame else []
    candidates += [*KNOWN, TabLayout()]
    candidates += [] if keys.frame else [BareLayout(keys.time)]
    for layout in candidates:
        for line in lines:
            with suppress(*UNREADABLE):
                if layout.fits(line):
                    return layout
    raise ArchiveError(_unknown_layout(lines, keys))


def read_time(text: bytes) -> int:
    """Microseconds, from ISO 8601 text or from a number of seconds, milliseconds, microseconds or nanoseconds."""
    text = text.strip(b'" ')
    if len(text) > 40:
        raise ValueError("the time is too long")
    if b":" in text:
        at_us = to_micros(datetime.fromisoformat(text.decode()), 0)
    else:
        at_us = int(text) * 10**6 if text.isdigit() else _millionths(text)
        for _ in ("milliseconds", "microseconds", "nanoseconds"):
            if at_us < LATEST_SECS * 10**6:
                break
            at_us //= 1000
    if not EARLIEST_SECS * 10**6 <= at_us < LATEST_SECS * 10**6:
        raise ValueError("the time is not between 2017 and 2096")
    return at_us


def _millionths(text: bytes) -> int:
    number = Decimal(text.decode())
    if not 0 < number < 10**20:
        raise ValueError("the time is not between 2017 and 2096")
    return int(number * 10**6)


def _field(fields: dict[str, Raw], key: str) -> bytes | None:
    if (raw := fields.get(key)) is not None:
        value = bytes(raw)
        return None if value == b"null" else value
    outer, dot, inner = key.partition(".")
    if dot and (nested := _field(fields, outer)) and nested.startswith(b"{"):
        return _field(_decode_object(nested), inner)
    return None


def _first_object(line: bytes) -> dict[str, Raw]:
    if not line.startswith(b"["):
        return _decode_object(line)
    items = msgspec.json.decode(line, type=list[Raw])
    return _decode_object(items[0]) if items else {}


def _unknown_layout(lines: Sequence[bytes], keys: Keys) -> str:
    found: dict[str, None] = {}
    for line in lines:
        with suppress(*UNREADABLE):
            found |= dict.fromkeys(_first_object(line))
    if not found:
        return "it is not a capture: that has a line for each frame, as JSON or after a time and a tab"
    if "header" in found and "at_us" in found:
        return "it is a polybus recording already"
    shown = ", ".join(key[:40] for key in list(found)[:MAX_KEYS_SHOWN])
    if given := [key for key in keys if key]:
        return f"none of its first lines has {' and '.join(given)}. Its keys are: {shown}"
    return f"its layout is not known: name its fields with --frame KEY and --time KEY. Its keys are: {shown}"
