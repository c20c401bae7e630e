"""The prepared form of a recording's lines, from which backtests run. There is no I/O here.

Nearly every line sets one bid of one outcome, and the same level as an ask of the other. Those become columns, which
are many times quicker to read than JSON objects. A block keeps each market apart, so one market can be read alone.
"""

import struct
import sys
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from decimal import Decimal
from functools import lru_cache, partial
from itertools import chain, islice, repeat
from typing import Any, Final

import msgspec
import zstandard
from msgspec import Struct

from polybus.book import spell
from polybus.recording.format import Line
from polybus.recording.playback import names_of
from polybus.wire.books import Levels, Update
from polybus.wire.market import Market

FIRST_BLOCK_LINES: Final = 2**10
"""Blocks begin small and double, so that a run over a file's first moments prepares little more than those."""
BLOCK_LINES: Final = 2**15
NO_MARKET: Final = ""
_DETAILS: Final = struct.Struct("5q")


class ChangeKey(Struct, frozen=True, array_like=True, cache_hash=True, gc=False):
    """What long runs of one market's changes have in common."""

    source: str
    market: str
    epoch: int
    status: str
    bid_token: str
    ask_token: str
    is_verified: bool


Details = Callable[[int], tuple[int, ...]]
"""Gives a change's `seq`, `event_ms`, `recv_us`, `sent_us` and `verified_ms`, which are often not needed."""
Level = tuple[ChangeKey, str, str, Details]
"""With the bid's price and the ask's."""
Change = tuple[int, Level, str, int]
"""`at_us`, the level, its new size, and the argument for its details.

If a market's row before it is a change too, its `seq` is the next.
"""
Row = Change | Line


class _Chunk(Struct, array_like=True, gc=False):
    """One market's rows in a block. A place is a row's position among all of the block's."""

    keys: list[ChangeKey]
    levels: list[tuple[int, str]]
    """The position of a key above, and a bid's price."""
    numbers: bytes
    """Three columns of 64-bit integers: the place, `at_us`, and the position of the level above."""
    details: bytes
    sizes: list[str]
    line_places: list[int]
    lines: bytes
    """As JSON."""


class Block(Struct, array_like=True):
    length: int
    first_us: int
    last_us: int
    position: int
    """How many bytes of the file had been read."""
    chunks: dict[str, memoryview]
    """By market, compressed."""
    boundary: bytes | None
    """The header or the end of a file, as JSON, if one follows its rows."""

    def rows(self, markets: Collection[str] | None = None) -> Iterator[Row]:
        """In the file's order: all, or those of some markets and of none. A last line then has the block's time.

        Each place gets the iterator that its row comes from, so that no row is made before it is needed.
        """
        if markets is None:
            sources: list[Iterator[Row]] = [iter(())] * self.length
            for chunk in self.chunks.values():
                for places, source in _read(chunk):
                    deque(map(sources.__setitem__, places, repeat(source)), maxlen=0)
            return map(next, sources)
        by_place: dict[int, Iterator[Row]] = {}
        for name in self.chunks.keys() & {NO_MARKET, *markets}:
            for places, source in _read(self.chunks[name]):
                by_place |= dict.fromkeys(places, source)
        return chain(map(next, map(by_place.__getitem__, sorted(by_place))), [Line(self.last_us)])


class Contents(Struct):
    """What a file says of its markets."""

    names: dict[str, set[str | None]] = {}
    """All that has selected each at any time."""
    records: dict[str, Market] = {}
    """The first of each that has outcomes."""

    def note(self, line: Line) -> None:
        if record := line.record or (line.lifecycle and line.lifecycle.record):
            self.names.setdefault(_market_of(line), set()).update(names_of(record))
        if line.record and line.record.outcomes:
            self.records.setdefault(line.record.market, line.record)


def time_of(row: Row) -> int:
    return row.at_us if isinstance(row, Line) else row[0]


def as_line(row: Row) -> Line:
    if isinstance(row, Line):
        return row
    at_us, (key, bid, ask, details), size, number = row
    seq, event_ms, recv_us, sent_us, verified_ms = details(number)
    books = [Levels(key.bid_token, [(bid, size)], []), Levels(key.ask_token, [], [(ask, size)])]
    update = Update(key.source, key.market, key.epoch, seq, key.status, event_ms, recv_us, sent_us, books)
    update.verified_ms = verified_ms if key.is_verified else None
    return Line(at_us, book=update)


def not_before(row: Row, at_us: int) -> Row:
    if time_of(row) >= at_us:
        return row
    return msgspec.structs.replace(row, at_us=at_us) if isinstance(row, Line) else (at_us, *row[1:])


def prepare(lines: Iterable[Line], contents: Contents) -> Iterator[tuple[Block, bool]]:
    """Each block, and whether it is whole. If `lines` raises, those before that come first, in a block that is not."""
    remaining, length, last_us, last_updates = iter(lines), FIRST_BLOCK_LINES, 0, dict[str, tuple[int, bool]]()
    while True:
        builder = _BlockBuilder(last_us, last_updates, contents)
        try:
            builder.take(islice(remaining, length))
        except Exception:
            yield builder.block(), False
            raise
        if not (builder.length or builder.boundary):
            return
        yield builder.block(), True
        length, last_us = min(2 * length, BLOCK_LINES), builder.last_us


class _BlockBuilder:
    def __init__(self, last_us: int, last_updates: dict[str, tuple[int, bool]], contents: Contents) -> None:
        """`last_updates` has, by market, the last one's `seq` and whether it had `verified_ms`."""
        self.length, self._last_updates, self._contents = 0, last_updates, contents
        self.first_us = self.last_us = last_us
        self.boundary: Line | None = None
        self._changes = defaultdict[str, list[tuple[Any, ...]]](list)
        self._lines = defaultdict[str, dict[int, Line]](dict)

    def take(self, lines: Iterable[Line]) -> None:
        """Up to the first header or end. Time never goes back in the rows."""
        for line in lines:
            if line.header is not None or line.end is not None:
                self.boundary = line
                return
            self.last_us = line.at_us = max(line.at_us, self.last_us)
            if not self.length:
                self.first_us = line.at_us
            if type(update := line.book) is Update and (change := self._next_change(update)):
                self._changes[update.market].append((self.length, line.at_us, *change))
            else:
                self._contents.note(line)
                self._lines[_market_of(line)][self.length] = line
            self.length += 1

    def _next_change(self, update: Update) -> tuple[object, ...] | None:
        """None for one that skips a number, or is the first with or without `verified_ms`."""
        is_verified, last = update.verified_ms is not None, self._last_updates.get(update.market)
        self._last_updates[update.market] = update.seq, is_verified
        return _as_change(update) if last in (None, (update.seq - 1, is_verified)) else None

    def block(self) -> Block:
        compress = zstandard.ZstdCompressor(level=1).compress
        markets = dict.fromkeys([*self._changes, *self._lines])
        chunks = {market: memoryview(compress(msgspec.msgpack.encode(self._chunk(market)))) for market in markets}
        return Block(
            self.length, self.first_us, self.last_us, 0, chunks, _encode(self.boundary) if self.boundary else None
        )

    def _chunk(self, market: str) -> _Chunk:
        places, at_us, keys, prices, sizes, details = list(zip(*self._changes[market], strict=True)) or [()] * 6
        key_numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        levels = list(zip(map(key_numbers.__getitem__, keys), prices, strict=True))
        level_numbers = {level: number for number, level in enumerate(dict.fromkeys(levels))}
        numbers = array("q", chain(places, at_us, map(level_numbers.__getitem__, levels)))
        lines = self._lines[market]
        return _Chunk(
            [ChangeKey(*key) for key in key_numbers],
            list(level_numbers),
            numbers.tobytes(),
            b"".join(details),
            list(sizes),
            list(lines),
            _encode(list(lines.values())),
        )


def _as_change(update: Update) -> tuple[object, ...] | None:
    """None unless it is one level and its mirror image."""
    if len(update.books) != 2:
        return None
    bidding, asking = update.books if update.books[0].bids else reversed(update.books)
    if len(bidding.bids) != 1 or bidding.asks or asking.bids or bidding.token == asking.token:
        return None
    [(price, size)] = bidding.bids
    if asking.asks != [(_mirror(price), size)]:
        return None
    verified_ms = update.verified_ms or 0
    if not 0 <= update.epoch | update.seq | update.event_ms | update.recv_us | update.sent_us | verified_ms < 2**63:
        return None
    is_verified = update.verified_ms is not None
    key = update.source, update.market, update.epoch, update.status, bidding.token, asking.token, is_verified
    return key, price, size, _DETAILS.pack(update.seq, update.event_ms, update.recv_us, update.sent_us, verified_ms)


def _market_of(line: Line) -> str:
    about = line.book or line.trade or line.record or line.lifecycle or line.loss
    return (about.market if about else line.gone) or NO_MARKET


def _read(compressed: memoryview) -> list[tuple[Iterable[int], Iterator[Row]]]:
    """A chunk's changes and its other lines, each after their places."""
    chunk = _decode_chunk(zstandard.decompress(compressed))
    numbers, length = array("q", chunk.numbers), len(chunk.sizes)
    places, at_us, level_numbers = (numbers[column * length : (column + 1) * length] for column in range(3))
    # A dictionary finds a key or a price quickest if it is given the very object that it has.
    keys, details = list(map(_shared, chunk.keys)), partial(_DETAILS.unpack_from, chunk.details)
    levels = [(keys[key], sys.intern(bid), _mirror(bid), details) for key, bid in chunk.levels]
    offsets = range(0, len(chunk.details), _DETAILS.size)
    changes = zip(at_us, map(levels.__getitem__, level_numbers), chunk.sizes, offsets, strict=True)
    return [(places, changes), (chunk.line_places, iter(_decode_lines(chunk.lines)))]


@lru_cache(maxsize=2**14)
def _shared(key: ChangeKey) -> ChangeKey:
    return key


@lru_cache(maxsize=2**14)
def _mirror(price: str) -> str:
    return sys.intern(spell(1 - Decimal(price)))


_encode = msgspec.json.Encoder().encode
_decode_chunk = msgspec.msgpack.Decoder(_Chunk).decode
_decode_lines = msgspec.json.Decoder(list[Line]).decode
