"""One file of a recording: writing it so that a kill leaves it readable, and reading it within limits."""

import os
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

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
_CHUNK_BYTES = 512  # zstandard cannot limit its output, and this much input gives 16 MiB at most
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)
_FRAME = re.compile(re.escape(zstandard.FRAME_HEADER))
_HEADER = re.compile(rb'\{("at_us":\d+,)?"header":')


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
        """The `last` write closes the file."""
        for start in range(0, len(text), 2**20):
            if self._frame_bytes >= FRAME_BYTES:
                self._put(self._frame.flush())
                self._frame, self._frame_bytes = self._compressor.compressobj(), 0
            piece = text[start : start + 2**20]
            self._frame_bytes += len(piece)
            self._put(self._frame.compress(piece))
        self._put(self._frame.flush(zstandard.COMPRESSOBJ_FLUSH_FINISH if last else zstandard.COMPRESSOBJ_FLUSH_BLOCK))
        if last:
            os.fsync(self._file.fileno())
            self._file.close()

    def abandon(self) -> None:
        self._file.close()

    def _put(self, data: bytes) -> None:
        while data:
            written = self._file.write(data)
            self.size += written
            data = data[written:]


class FileReader:
    """Every method raises `RecordingError` for a file that is damaged, past a limit, or not a recording.

    It reads from the byte `offset` up to the byte `stop`, or to the end.
    """

    def __init__(self, path: Path, offset: int = 0, stop: int | None = None) -> None:
        self.path, self.offset, self.stop = path, offset, stop
        self.position = 0
        """Bytes read so far."""

    def split(self) -> list["FileReader"]:
        """A reader for each of the files that were joined into this one, as by `cat`.

        They are found without decompressing, because a file that was cut ends in the middle of a frame.
        """
        offsets, decompressor = [0], zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES)
        try:
            with self.path.open("rb") as file:
                offsets += [at for at in _frame_offsets(file) if at and _begins_with_header(file, at, decompressor)]
        except OSError as error:
            raise self._error(str(error.strerror)) from None
        return [FileReader(self.path, *span) for span in zip(offsets, [*offsets[1:], None], strict=True)]

    def start(self) -> tuple[int, Header] | None:
        """The time and the header of the first line; None if the file was cut before that."""
        with closing(self._texts(hold_bytes=0)) as texts:
            text = next((batch[0] for batch in texts if batch), None)
        if text is None:
            return None
        try:
            stamp = msgspec.json.decode(text, type=_FirstLine).header
        except _UNREADABLE:
            stamp = None
        if stamp is None or stamp.format != FORMAT:
            raise self._error("it is not a polybus recording")
        if stamp.version != VERSION:
            raise self._error(f"its format is version {stamp.version}, and this polybus reads {VERSION}: upgrade it")
        line = self._parse(text, 1)
        assert line.header
        return line.at_us, line.header

    def lines(self, containing: bytes = b"") -> Iterator[Line]:
        """Every whole line, up to the cut if there is one."""
        for number, text in enumerate(self.texts(), 1):
            if containing in text:
                yield self._parse(text, number)

    def texts(self) -> Iterator[bytes]:
        """The same lines as raw bytes, unchecked."""
        for batch in self._texts(hold_bytes=2 * FRAME_BYTES):
            yield from batch

    def _parse(self, text: bytes, number: int) -> Line:
        try:
            line = _decode(text)
            check(line)
        except _UNREADABLE as error:
            raise self._error(f"line {number} is not valid: {str(error)[:200]!a}") from None
        return line

    def _texts(self, hold_bytes: int) -> Generator[list[bytes], None, None]:
        begun = bytearray()
        for piece in self._verified(hold_bytes):
            for start in range(0, len(piece), 2**20):
                first, *others = piece[start : start + 2**20].split(b"\n")
                begun += first
                if len(begun) > MAX_LINE_BYTES:
                    raise self._error(f"it has a line longer than the limit of {MAX_LINE_BYTES} bytes")
                if others:
                    yield [bytes(begun), *others[:-1]]
                    begun = bytearray(others[-1])

    def _verified(self, hold_bytes: int) -> Iterator[bytes]:
        """Holds text back until its checksum has passed, unless the frame is cut or larger than ours are."""
        held: list[bytes] = []
        size = 0
        for text, frame_ended in self._inflate():
            held.append(text)
            size += len(text)
            if frame_ended or size > hold_bytes:
                yield from held
                held = []
            if frame_ended:
                size = 0
        yield from held

    def _inflate(self) -> Iterator[tuple[bytes, bool]]:
        decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES)
        frame = decompressor.decompressobj()
        self.position = inflated = 0
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                length = (self.stop or 2**63) - self.offset
                while chunk := file.read(min(_CHUNK_BYTES, length - self.position)):
                    self.position += len(chunk)
                    while chunk:
                        text, chunk = frame.decompress(chunk), b""
                        inflated += len(text)
                        if inflated > _FREE_EXPANSION_BYTES + MAX_EXPANSION * self.position:
                            raise self._error(f"it expands more than the limit of {MAX_EXPANSION} times")
                        if text or frame.eof:
                            yield text, frame.eof
                        if frame.eof:
                            chunk, frame = frame.unused_data, decompressor.decompressobj()
        except OSError as error:
            raise self._error(str(error.strerror)) from None
        except zstandard.ZstdError as error:
            where = self.offset + self.position
            raise self._error(f"it is damaged, or not zstd, before byte {where} ({error})") from None

    def _error(self, problem: str) -> RecordingError:
        return RecordingError(f"cannot read {shown(self.path)}: {problem}")


def _frame_offsets(file: BinaryIO) -> Iterator[int]:
    """Wherever the four bytes that begin a frame occur, by chance too."""
    for start in range(0, os.fstat(file.fileno()).st_size, 2**20):
        yield from (start + match.start() for match in _FRAME.finditer(os.pread(file.fileno(), 2**20 + 3, start)))


def _begins_with_header(file: BinaryIO, offset: int, decompressor: zstandard.ZstdDecompressor) -> bool:
    first_block = os.pread(file.fileno(), zstandard.BLOCKSIZE_MAX + 32, offset)
    try:
        return bool(_HEADER.match(decompressor.stream_reader(first_block).read(64)))
    except zstandard.ZstdError:
        return False


def file_name(at_us: int, header: Header) -> str:
    """The name that a recorder gives."""
    return f"polybus-{to_datetime(at_us):%Y%m%dT%H%M%S}Z-{header.run}-{header.part:05}{SUFFIX}"


def shown(path: Path) -> str:
    """A file's name is outside text too."""
    return str(path) if str(path).isprintable() else ascii(str(path))


_decode = msgspec.json.Decoder(Line).decode
