"""One file of a recording: writing it so that a kill leaves it readable, and reading it within limits."""

import os
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

import msgspec
import zstandard
from msgspec import Struct

from polybus.recording.format import FORMAT, FRAME_BYTES, MAX_LINE_BYTES, VERSION, Header, Line, RecordingError, check

LEVEL = 6
WINDOW_LOG = 23  # long ids recur megabytes apart when there are many markets
MAX_WINDOW_BYTES = 64 * 2**20
MAX_EXPANSION = 1000
_FREE_EXPANSION_BYTES = 32 * 2**20
_SIP_BYTES = 512  # zstandard cannot limit its output, and this much input gives 16 MiB at most
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)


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
    """Every method raises `RecordingError` for a file that is damaged, past a limit, or not a recording."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.position = 0
        """Bytes of the file read so far."""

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
        number = last_us = 0
        for batch in self._texts(hold_bytes=2 * FRAME_BYTES):
            for text in batch:
                number += 1
                if containing in text:
                    line = self._parse(text, number)
                    if line.at_us < last_us:
                        raise self._error(f"time goes back on line {number}")
                    last_us = line.at_us
                    yield line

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
                while sip := file.read(_SIP_BYTES):
                    self.position += len(sip)
                    while sip:
                        text, sip = frame.decompress(sip), b""
                        inflated += len(text)
                        if inflated > _FREE_EXPANSION_BYTES + MAX_EXPANSION * self.position:
                            raise self._error(f"it expands more than the limit of {MAX_EXPANSION} times")
                        if text or frame.eof:
                            yield text, frame.eof
                        if frame.eof:
                            sip, frame = frame.unused_data, decompressor.decompressobj()
        except OSError as error:
            raise self._error(str(error.strerror)) from None
        except zstandard.ZstdError as error:
            raise self._error(f"it is damaged, or not zstd, before byte {self.position} ({error})") from None

    def _error(self, problem: str) -> RecordingError:
        return RecordingError(f"cannot read {shown(self.path)}: {problem}")


def shown(path: Path) -> str:
    """A file's name is outside text too."""
    return str(path) if str(path).isprintable() else ascii(str(path))


_decode = msgspec.json.Decoder(Line).decode
