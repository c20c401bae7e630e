"""Instants as people write them."""

import re
from datetime import UTC, datetime, timedelta

from polybus.recording.format import RecordingError

Instant = int | datetime | str
"""Microseconds since 1970, a datetime, ISO 8601 text (UTC unless it says otherwise), or an offset such as `+90s`."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_OFFSET = re.compile(r"\+([0-9]{1,9}(?:\.[0-9]{1,6})?)([smhd])")
_UNIT_SECS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def to_micros(instant: Instant, origin_us: int) -> int:
    """An offset counts from `origin_us`."""
    if isinstance(instant, int):
        return instant
    if isinstance(instant, str):
        if offset := _OFFSET.fullmatch(instant):
            return origin_us + round(float(offset[1]) * _UNIT_SECS[offset[2]] * 1e6)
        if re.fullmatch("[0-9]{16}", instant):
            return int(instant)
        instant = _parse(instant)
    return (instant.replace(tzinfo=instant.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def _parse(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        forms = "2026-07-04T21:30:00Z, microseconds since 1970, or an offset from the start such as +90s or +2h"
        raise RecordingError(f"{text[:60]!a} is not a time: give {forms}") from None


def to_datetime(at_us: int) -> datetime:
    return _EPOCH + timedelta(microseconds=at_us)


def spell_time(at_us: int) -> str:
    return to_datetime(at_us).isoformat(timespec="milliseconds").replace("+00:00", "Z")
