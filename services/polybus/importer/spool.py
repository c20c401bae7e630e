"""Sequences that are written once and read later, kept in one temporary file so that memory stays flat."""

import os
from collections.abc import Iterator
from typing import Any, BinaryIO, Generic, TypeVar

import msgspec
import zstandard

BLOCK_BYTES = 2**18

Item = TypeVar("Item")

_encode = msgspec.msgpack.Encoder().encode


class Spool:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, 0
        self._compress = zstandard.ZstdCompressor(level=1).compress
        self._decompress = zstandard.ZstdDecompressor().decompress

    def put(self, data: bytes) -> tuple[int, int]:
        """Returns the offset and the length to `get` it by."""
        offset = self._size
        self._size += self._file.write(self._compress(data))
        return offset, self._size - offset

    def get(self, offset: int, length: int) -> bytes:
        self._file.flush()
        return self._decompress(os.pread(self._file.fileno(), length, offset))


class Spooled(Generic[Item]):
    """Call `flush` after the last `append`."""

    def __init__(self, spool: Spool, item_type: Any) -> None:
        self.length = 0
        self._spool, self._item_type = spool, item_type
        self._blocks: list[tuple[int, int]] = []
        self._items: list[Item] = []
        self._bytes = 0

    def append(self, item: Item, size: int) -> None:
        """`size` is roughly its number of bytes."""
        self._items.append(item)
        self.length += 1
        self._bytes += size
        if self._bytes >= BLOCK_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._items:
            self._blocks.append(self._spool.put(_encode(self._items)))
            self._items, self._bytes = [], 0

    def __iter__(self) -> Iterator[Item]:
        decode = msgspec.msgpack.Decoder(list[self._item_type]).decode  # type: ignore[name-defined]
        for block in self._blocks:
            yield from decode(self._spool.get(*block))
