"""Keeps prepared files between runs. It is disposable: whatever is missing, stale or damaged is prepared again.

An entry is named after the identity, size and times of its file, so a file that has changed has none. It is written
under another name and then renamed, so runs at the same time never read half of one.
"""

import contextlib
import hashlib
import os
import struct
import tempfile
import time
import weakref
import zlib
from collections.abc import Generator, Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Final

import msgspec
from msgspec import Struct

from polybus.recording.file import FileReader, skipping
from polybus.recording.prepared import Block, Contents, prepare

FORM: Final = 1
"""Raise it with any change to what is prepared, or to the messages that it holds."""
SUFFIX: Final = ".prepared"
DRAFT_SUFFIX: Final = ".draft"
ABANDONED_SECS: Final = 3600
_SPAN = struct.Struct("<QQI")
"""An offset, a length and a checksum. One at the end of an entry locates its index."""

Span = tuple[int, int, int]


class _Index(Struct):
    blocks: list[Span]
    contents: Span | None
    """None if the run that prepared it stopped before the end of the file."""


class _Damaged(Exception):
    pass


class PreparedCache:
    def __init__(self, folder: Path | None = None, max_bytes: float = 0) -> None:
        """Without a folder or any room, it keeps nothing."""
        self._folder, self._max_bytes = folder if max_bytes else None, max_bytes
        self._preparing = weakref.WeakSet[Generator[Block, None, None]]()

    def __reduce__(self) -> tuple[type["PreparedCache"], tuple[Path | None, float]]:
        """Another process gets the same folder, and none of the work that is under way."""
        return PreparedCache, (self._folder, self._max_bytes)

    def contents(self, reader: FileReader) -> Contents | None:
        """Of a file that has been prepared to its end."""
        with contextlib.suppress(OSError, _Damaged, msgspec.DecodeError), self._path(reader).open("rb") as file:
            if span := _read_index(file).contents:
                return msgspec.json.decode(_read(file, span), type=Contents)
        return None

    def blocks(self, reader: FileReader) -> Iterator[Block]:
        """Of all lines but the first. It raises what the reader would."""
        given = 0
        with contextlib.suppress(OSError, _Damaged, msgspec.DecodeError), self._path(reader).open("rb") as file:
            index = _read_index(file)
            with contextlib.suppress(OSError):
                os.utime(file.fileno())
            for span in index.blocks:
                block = _decode_block(_read(file, span))
                reader.position = block.position
                yield block
                given += 1
            if index.contents:
                return
        self._preparing.add(preparing := self._prepare(reader))
        yield from islice(preparing, given, None)

    def close(self) -> None:
        """Keep what has been prepared of files that were not read to their end."""
        for preparing in list(self._preparing):
            preparing.close()

    def _path(self, reader: FileReader) -> Path:
        if self._folder is None:
            raise FileNotFoundError
        stat = reader.path.stat()
        identity = FORM, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        name = hashlib.sha256(repr((identity, reader.offset, reader.stop)).encode()).hexdigest()[:32]
        return self._folder / f"{name}{SUFFIX}"

    def _prepare(self, reader: FileReader) -> Generator[Block, None, None]:
        contents, draft = Contents(), None
        with contextlib.suppress(OSError):
            draft = _Draft(self._path(reader), self._max_bytes)
        lines, is_complete = islice(reader.lines(skip=skipping(venue_events=True)), 1, None), False
        try:
            for block, is_whole in prepare(lines, contents):
                block.position = reader.position
                if draft and is_whole:
                    draft.add(block)
                yield block
            is_complete = True
        finally:
            if draft:
                draft.finish(contents if is_complete else None)
                self._make_room()

    def _make_room(self) -> None:
        """The entries that were used longest ago go first."""
        assert self._folder
        entries = []
        for path in (*self._folder.glob(f"*{SUFFIX}"), *self._folder.glob(f"*{DRAFT_SUFFIX}")):
            with contextlib.suppress(OSError):
                stat = path.stat()
                if path.suffix == SUFFIX:
                    entries.append((stat.st_mtime_ns, stat.st_size, path))
                elif stat.st_mtime < time.time() - ABANDONED_SECS:
                    path.unlink()
        used = 0
        for _, size, path in sorted(entries, reverse=True):
            used += size
            if used > self._max_bytes:
                with contextlib.suppress(OSError):
                    path.unlink()


class _Draft:
    """An entry that is being written. One that meets an error, or outgrows the cache, is dropped."""

    def __init__(self, target: Path, max_bytes: float) -> None:
        target.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor, name = tempfile.mkstemp(DRAFT_SUFFIX, dir=target.parent)
        self._file, self._path, self._target = os.fdopen(descriptor, "wb"), Path(name), target
        self._max_bytes, self._blocks, self._is_good = max_bytes, list[Span](), True

    def add(self, block: Block) -> None:
        if not self._is_good:
            return
        try:
            self._blocks.append(self._write(msgspec.msgpack.encode(block)))
            self._is_good = self._file.tell() <= self._max_bytes
        except OSError:
            self._is_good = False

    def finish(self, contents: Contents | None) -> None:
        with contextlib.suppress(OSError), self._file:
            if self._is_good:
                index = _Index(self._blocks, self._write(msgspec.json.encode(contents)) if contents else None)
                self._file.write(_SPAN.pack(*self._write(msgspec.json.encode(index))))
                self._file.flush()
                self._path.replace(self._target)
        with contextlib.suppress(OSError):
            self._path.unlink()

    def _write(self, data: bytes) -> Span:
        offset = self._file.tell()
        self._file.write(data)
        return offset, len(data), zlib.crc32(data)


def _read_index(file: BinaryIO) -> _Index:
    file.seek(-_SPAN.size, os.SEEK_END)
    return msgspec.json.decode(_read(file, _SPAN.unpack(file.read())), type=_Index)


def _read(file: BinaryIO, span: Span) -> bytes:
    offset, length, checksum = span
    if offset + length > os.fstat(file.fileno()).st_size:
        raise _Damaged
    if zlib.crc32(data := os.pread(file.fileno(), length, offset)) != checksum:
        raise _Damaged
    return data


_decode_block = msgspec.msgpack.Decoder(Block).decode
