"""Version 2 of the format, and its times: JSON lines in zstd frames, each with `at_us` and at most one other key."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Final

from msgspec import Meta, Struct

from polybus.book import USUAL_PRICES, exact_price, exact_size, is_canonical
from polybus.wire.books import BookMessage, Status, TradeMessage
from polybus.wire.health import Health
from polybus.wire.market import Lifecycle, Market
from polybus.wire.prices import PriceMessage, PriceUpdate, is_amount
from polybus.wire.subjects import is_part

FORMAT: Final = "polybus-recording"
VERSION: Final = 2
"""Version 1 is the same without checkpoints and prices."""
SUFFIX: Final = ".jsonl.zst"

MAX_LINE_BYTES: Final = 8 * 2**20
FRAME_BYTES: Final = 16 * 2**20
"""A frame, and with it a checksum, ends after about this much text."""

ALIVE_US: Final = 500_000
"""A recorder with nothing to write writes an empty line this often."""

ENDINGS: Final = ("dropped", "closed", "resolved")
"""Lifecycle messages after which nothing more of a market is expected."""

_USUAL_PRICES = frozenset(USUAL_PRICES)

Micros = Annotated[int, Meta(ge=0, lt=2**53)]


class RecordingError(Exception):
    """A recording cannot be read or exported as asked. The text says why, for the person who asked."""


class Header(Struct, kw_only=True):
    """The first line. The record and the book of every market follow it, so that a file stands alone."""

    format: str
    version: int
    run: str
    """Differs for each start of a recorder."""
    part: int
    """Counts the files of a run."""
    heartbeat_secs: float
    groups: tuple[str, ...] = ()
    interrupted: str | None = None
    """Why something is missing between the previous part and this one, if so."""
    archive: str | None = None
    """The same for every run in one directory. Such runs cannot have been simultaneous, whatever their times say."""
    venue_events: bool = True
    """False if none were recorded, or retention has deleted them."""
    imported: bool = False
    """It was made by `polybus import`, so retention leaves it alone."""


class Loss(Struct):
    """The recorder missed something after `since_us`. A book is unknown from here to its next snapshot."""

    market: str | None
    """Null is every market."""
    since_us: Micros
    reason: str


class VenueEvent(Struct, gc=False):
    """The first copy of a book event, exactly as the venue spelled it."""

    market: str
    kind: str
    """`change`; or after a subscription `opening` (a book) and `catch_up` (a change that may repeat an earlier one)."""
    recv_us: int
    raw: str


class Line(Struct, omit_defaults=True, gc=False):
    """One with nothing but its time shows that the recorder was still listening."""

    at_us: Micros
    """When the recorder received it. The reader takes a time that goes back for that of the line before."""
    book: BookMessage | None = None
    venue: VenueEvent | None = None
    trade: TradeMessage | None = None
    lifecycle: Lifecycle | None = None
    health: Health | None = None
    record: Market | None = None
    """Precedes a market's books and trades. It has no outcomes while the catalogue has not answered."""
    gone: str | None = None
    """This market is no longer published."""
    loss: Loss | None = None
    venue_loss: Loss | None = None
    """Only venue events are missing, up to this line."""
    header: Header | None = None
    end: str | None = None
    """Why the file was closed. A file without this line was cut."""
    price: PriceMessage | None = None
    checkpoint: Annotated[int, Meta(ge=0)] | None = None
    """This many lines follow that only restate what is known. It begins a frame, so a reader can start here."""


def check(*lines: Line) -> None:
    """Raise `ValueError` for what types alone let through: numbers that are not exact, and names unfit for subjects."""
    checked = "0"  # a change of one outcome comes with its mirror image, of the same size
    for line in lines:
        if (book := line.book) is not None:
            if not isinstance(book, Status):
                for levels in book.books:
                    for price, size in levels.bids + levels.asks:
                        if price not in _USUAL_PRICES or (size != checked and not is_canonical(size)):
                            _check_level(price, size)
                        checked = size
        elif line.trade is not None:
            _check_level(line.trade.price, line.trade.size or "0")
        elif line.price is not None:
            _check_price(line.price)
        elif record := line.record or (line.lifecycle and line.lifecycle.record):
            _check_record(record)


def _check_price(message: PriceMessage) -> None:
    if not is_part(message.symbol):
        raise ValueError("a price's symbol cannot stand in a subject")
    if isinstance(message, PriceUpdate) and message.value is not None and not is_amount(message.value):
        raise ValueError("a price is not a plain decimal")


def _check_record(record: Market) -> None:
    if not is_part(record.market) or not is_part(record.group):
        raise ValueError("a market's id or group cannot stand in a subject")
    if record.outcomes and exact_price(record.tick_size) == "0":
        raise ValueError("a market's tick size is 0")
    amounts = [record.min_order_size] if record.outcomes else []
    amounts += [record.fee.rate, record.fee.exponent] if record.fee else []
    amounts += filter(None, (record.price_to_beat, record.rebate_rate))
    amounts += filter(None, (record.reward_min_size, record.reward_max_spread, record.reward_daily_rate))
    if not all(map(is_amount, amounts)):
        raise ValueError("a market's least order, fee, reward or price to beat is not a plain decimal")


def _check_level(price: str, size: str) -> None:
    if exact_price(price) != price or exact_size(size) != size:
        raise ValueError(f"{price!r} or {size!r} has needless zeros")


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


def to_duration_us(duration: str | timedelta) -> int:
    """Text is like `0.5s`, `1m`, `4h` or `1d`."""
    if isinstance(duration, timedelta):
        length_us = duration // timedelta(microseconds=1)
    else:
        length_us = to_micros(f"+{duration}", 0) if _OFFSET.fullmatch(f"+{duration}") else 0
    if not 1000 <= length_us < 2**53:
        raise RecordingError(f"{str(duration)[:60]!a} is not a step of 0.001s or more: give one such as 5s, 1m or 4h")
    return length_us


def _parse(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        forms = "2026-07-04T21:30:00Z, microseconds since 1970, or an offset from the start such as +90s or +2h"
        raise RecordingError(f"{text[:60]!a} is not a time: give {forms}") from None


def to_datetime(at_us: int) -> datetime:
    return _EPOCH + timedelta(microseconds=at_us)


def format_time(at_us: int) -> str:
    return to_datetime(at_us).isoformat(timespec="milliseconds").replace("+00:00", "Z")
