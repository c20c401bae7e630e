"""One file of a recording: writing it so that a kill leaves it readable, and reading it within limits."""

import io
import mmap
import os
import re
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import groupby
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import zstandard
from msgspec import Struct

from polybus.recording.format import (
    FORMAT,
    FRAME_BYTES,
    MAX_LINE_BYTES,
    SUFFIX,
    VERSION,
    Header,
    Line,
    RecordingError,
    check,
    to_datetime,
)

LEVEL = 6
WINDOW_LOG = 23  # long ids recur megabytes apart when there are many markets
MAX_WINDOW_BYTES = 64 * 2**20
MAX_EXPANSION = 1000
_FREE_EXPANSION_BYTES = 32 * 2**20
_CHUNK_BYTES = 512  # this much input gives 16 MiB at most
_MOST_FINAL_ZEROS = 6  # a whole frame can end in an empty block's header and a checksum of zero
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)
_FRAME = re.compile(re.escape(zstandard.FRAME_HEADER))
_ENTRY = re.compile(rb'\{(?:"at_us":(\d+),)?"(header|checkpoint)":')
_CHECKPOINT = b',"checkpoint":'

_CHECKPOINT_OF = attrgetter("checkpoint")
_BATCH_BYTES = 2**16
_KEY_AT = len(b'{"at_us":1234567890123456,')
_TENTHS = len(b'{"at_us":12345678901')

Skip = Callable[[list[bytes]], list[bytes]]


class _Stamp(Struct):
    format: str
    version: int


class _FirstLine(Struct):
    """What every version of the format begins with."""

    header: _Stamp


class FileWriter:
    """Whatever `write` has returned from can be read, even if the process is killed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self._file = path.open("xb", buffering=0)
        options = zstandard.ZstdCompressionParameters.from_level(LEVEL, window_log=WINDOW_LOG, write_checksum=1)
        self._compressor = zstandard.ZstdCompressor(compression_params=options)
        self._frame = self._compressor.compressobj()
        self._frame_bytes = 0

    def write(self, text: bytes, *, last: bool = False) -> None:
        """Takes whole lines. The `last` write closes the file."""
        done = found = 0
        while (found := text.find(_CHECKPOINT, found + 1)) > 0:
            if _ENTRY.match(text, start := text.rfind(b"\n", 0, found) + 1):
                self._compress(text[done:start])
                self._end_frame()
                done = start
        self._compress(text[done:])
        self._put(self._frame.flush(zstandard.COMPRESSOBJ_FLUSH_FINISH if last else zstandard.COMPRESSOBJ_FLUSH_BLOCK))
        if last:
            os.fsync(self._file.fileno())
            self._file.close()

    def abandon(self) -> None:
        self._file.close()

    def _compress(self, text: bytes) -> None:
        for start in range(0, len(text), 2**20):
            if self._frame_bytes >= FRAME_BYTES:
                self._end_frame()
            piece = text[start : start + 2**20]
            self._frame_bytes += len(piece)
            self._put(self._frame.compress(piece))

    def _end_frame(self) -> None:
        self._put(self._frame.flush())
        self._frame, self._frame_bytes = self._compressor.compressobj(), 0

    def _put(self, data: bytes) -> None:
        while data:
            written = self._file.write(data)
            self.size += written
            data = data[written:]


class _Source:
    """Part of a file. Reads begin small and double, so that `position` is never far beyond what has been used."""

    def __init__(self, file: BinaryIO, length: int) -> None:
        self.position = 0
        self._file, self._length = file, length

    def read(self, most: int) -> bytes:
        data = self._file.read(min(most, max(_CHUNK_BYTES, self.position), self._length - self.position))
        self.position += len(data)
        return data


def _end_of_data(file: BinaryIO, offset: int, stop: int | None) -> int:
    """After a power cut, a file can have its full length and zeros for what was not stored. It is cut there."""
    end = stop = stop or os.fstat(file.fileno()).st_size
    while end > offset:
        start = max(end - 2**16, offset)
        data = os.pread(file.fileno(), end - start, start).rstrip(b"\0")
        end = start + len(data)
        if data:
            break
    return end if stop - end > _MOST_FINAL_ZEROS else stop


class FileReader:
    """Every method raises `RecordingError` for a file that is damaged, past a limit, or not a recording.

    It reads from the byte `offset` up to the byte `stop`, or to the end.
    """

    def __init__(self, path: Path, offset: int = 0, stop: int | None = None) -> None:
        self.path, self.offset, self.stop = path, offset, stop
        self.position = 0
        """Bytes read so far."""

    def split(self) -> list["FileReader"]:
        """A reader for each of the files that were joined into this one, as by `cat`."""
        offsets = [0, *(entry.offset for entry in self._entries() if entry.offset and entry.is_header)]
        return [FileReader(self.path, *span) for span in zip(offsets, [*offsets[1:], None], strict=True)]

    def skip_to(self, at_us: int) -> None:
        """Begin at the last checkpoint up to that time, if there is one."""
        self.offset = max([self.offset, *(each.offset for each in self.checkpoints() if each.at_us <= at_us)])

    def checkpoints(self) -> list["_Entry"]:
        stop = self.stop or 2**63
        return [entry for entry in self._entries() if not entry.is_header and self.offset < entry.offset < stop]

    def _entries(self) -> list["_Entry"]:
        try:
            stat = self.path.stat()
            return _find_entries(self.path, stat.st_size, stat.st_mtime_ns)
        except OSError as error:
            raise self._error(str(error.strerror)) from None

    def start(self) -> tuple[int, Header] | None:
        """The time and the header of the first line; None if the file was cut before that."""
        if (text := self._first_text()) is None:
            return None
        try:
            stamp = msgspec.json.decode(text, type=_FirstLine).header
        except _UNREADABLE:
            stamp = None
        if stamp is None or stamp.format != FORMAT:
            raise self._error("it is not a polybus recording")
        if not 1 <= stamp.version <= VERSION:
            raise self._error(
                f"its format is version {stamp.version}, and this polybus reads up to {VERSION}: upgrade it"
            )
        line = self._parse(text, 1)
        assert line.header
        return line.at_us, line.header

    def lines(self, containing: bytes = b"", skip: Skip | None = None) -> Iterator[Line]:
        """Every whole line, up to the cut if there is one. A checkpoint is given only if the reading begins with it.

        Lines that `skip` leaves out are not parsed. A few stay as their time alone, so that no pause appears. Of those
        without `containing`, a few come too, so that the caller sees how far the reading has got.
        """
        restated = 0
        for first_number, batch in self._batches():
            wanted = [text for text in batch[:-1] if containing in text] + batch[-1:] if containing else batch
            lines = None if restated else _decode_all(skip(wanted) if skip else wanted)
            if lines is not None and (containing or not any(map(_CHECKPOINT_OF, lines))):
                yield from lines
                continue
            for number, text in enumerate(batch, first_number):
                if restated:
                    restated -= 1
                elif containing in text:
                    for kept in skip([text]) if skip else [text]:
                        line = self._parse(kept, number)
                        restated = line.checkpoint if line.checkpoint and number > 1 else 0
                        yield line

    def texts(self) -> Iterator[bytes]:
        """The same lines as raw bytes with their newlines, unchecked."""
        for _, batch in self._batches():
            yield from batch

    def _parse(self, text: bytes, number: int) -> Line:
        try:
            line = _decode(text)
            check(line)
        except _UNREADABLE as error:
            after = f" after byte {self.offset}" if self.offset else ""
            raise self._error(f"line {number}{after} is not valid: {str(error)[:200]!a}") from None
        return line

    def _batches(self) -> Iterator[tuple[int, list[bytes]]]:
        """Whole lines, few enough to stay in the processor's cache, after the number of the first."""
        begun, number = b"", 1
        for frame in self._frames():
            for start in range(0, len(frame), _BATCH_BYTES):
                batch = io.BytesIO(frame[start : start + _BATCH_BYTES]).readlines()
                batch[0] = begun + batch[0]
                self._require_short(batch[0])
                begun = b"" if batch[-1].endswith(b"\n") else batch.pop()
                yield number, batch
                number += len(batch)

    def _require_short(self, text: bytes) -> None:
        if len(text) - text.endswith(b"\n") > MAX_LINE_BYTES:
            raise self._error(f"it has a line longer than the limit of {MAX_LINE_BYTES} bytes")

    def _frames(self) -> Iterator[memoryview]:
        """A frame is given once its checksum has passed, unless it is cut or larger than ours are. It lasts until the
        next is asked for, which is decompressed in a thread meanwhile, except after the first: a seek may end there."""
        given, spare = (memoryview(mmap.mmap(-1, 2 * FRAME_BYTES, mmap.MAP_PRIVATE)) for _ in range(2))
        with self._opened() as file, ThreadPoolExecutor(1) as thread:
            source = _Source(file, _end_of_data(file, self.offset, self.stop) - self.offset)
            read = _decompressor().stream_reader(source, read_size=2**21, closefd=False).readinto  # type: ignore[arg-type]
            size, inflated = read(given), 0
            while size:
                self.position, inflated = source.position, inflated + size
                if inflated > _FREE_EXPANSION_BYTES + MAX_EXPANSION * self.position:
                    raise self._error(f"it expands more than the limit of {MAX_EXPANSION} times")
                ahead = thread.submit(read, spare) if inflated > size else None
                yield given[:size]
                size = ahead.result() if ahead else read(spare)
                given, spare = spare, given

    def _first_text(self) -> bytes | None:
        """It does not wait for a checksum, so that a file with a damaged frame still has its place in time."""
        text, chunk, frame = b"", b"", _decompressor().decompressobj()
        with self._opened() as file:
            source = _Source(file, _end_of_data(file, self.offset, self.stop) - self.offset)
            while b"\n" not in text and (chunk := chunk or source.read(_CHUNK_BYTES)):
                text, chunk = text + frame.decompress(chunk), b""
                if frame.eof:
                    chunk, frame = frame.unused_data, _decompressor().decompressobj()
                self._require_short(text.partition(b"\n")[0])
        return text.partition(b"\n")[0] if b"\n" in text else None

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        self.position = 0
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                try:
                    yield file
                except zstandard.ZstdError as error:
                    raise self._error(f"it is damaged, or not zstd, before byte {file.tell()} ({error})") from None
        except OSError as error:
            raise self._error(str(error.strerror)) from None

    def _error(self, problem: str) -> RecordingError:
        return RecordingError(f"cannot read {shown(self.path)}: {problem}")


class _Entry(NamedTuple):
    """A frame at which a reading can begin: with a header, or else with a checkpoint."""

    offset: int
    at_us: int
    is_header: bool


@lru_cache(maxsize=16)
def _find_entries(path: Path, size: int, modified_ns: int) -> list[_Entry]:
    """They are found without decompressing, because a file that was cut ends in the middle of a frame."""
    entries, decompressor = [], _decompressor()
    with path.open("rb") as file:
        for offset in _frame_offsets(file, size):
            first_block = os.pread(file.fileno(), zstandard.BLOCKSIZE_MAX + 32, offset)
            with suppress(zstandard.ZstdError):
                if match := _ENTRY.match(decompressor.stream_reader(first_block).read(64)):
                    entries.append(_Entry(offset, int(match[1] or 0), match[2] == b"header"))
    return entries


def _frame_offsets(file: BinaryIO, size: int) -> Iterator[int]:
    """Wherever the four bytes that begin a frame occur, by chance too."""
    for start in range(0, size, 2**20):
        yield from (start + match.start() for match in _FRAME.finditer(os.pread(file.fileno(), 2**20 + 3, start)))


def skipping(*, venue_events: bool, other_markets_than: Collection[str] | None = None) -> Skip:
    """Leaves out venue events, or other markets' books and trades too, if they are spelled as the recorder does."""
    ours = b"|".join(re.escape(market.encode()) + b'"' for market in other_markets_than or ()) or b"(?!)"
    is_other = re.compile(rb'"(?:book|trade)":\{(?:"\w++":"[^"\\]*+",)*?"market":"(?!%s)' % ours).match

    def leave_out(texts: list[bytes]) -> list[bytes]:
        kept = [text for text in texts if text[_KEY_AT : _KEY_AT + 7] != b'"venue"'] if venue_events else texts
        return kept if other_markets_than is None else [text for text in kept if not is_other(text, _KEY_AT)]

    def skip(texts: list[bytes]) -> list[bytes]:
        if not texts or texts[0][:_TENTHS] == texts[-1][:_TENTHS]:
            groups = [texts] if texts else []
        else:
            groups = [list(group) for _, group in groupby(texts, itemgetter(slice(_TENTHS)))]
        result = []
        for group in groups:
            result += (kept := leave_out(group))
            if not kept or kept[-1] is not group[-1]:
                result.append(group[-1][: _KEY_AT - 1] + b"}")
        return result

    return skip


def _decode_all(texts: list[bytes]) -> list[Line] | None:
    """None if one is wrong."""
    try:
        lines = list(map(_decode, texts))
        check(*lines)
    except _UNREADABLE:
        return None
    return lines


def _decompressor() -> zstandard.ZstdDecompressor:
    return zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES)


def file_name(at_us: int, header: Header) -> str:
    """The name that a recorder gives."""
    return f"polybus-{to_datetime(at_us):%Y%m%dT%H%M%S}Z-{header.run}-{header.part:05}{SUFFIX}"


def shown(path: Path) -> str:
    """A file's name is outside text too."""
    return str(path) if str(path).isprintable() else ascii(str(path))


_decode = msgspec.json.Decoder(Line).decode
