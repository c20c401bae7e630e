"""The lines of a capture in gzip, zstd or plain text, within limits."""

import gzip
import zlib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterator
from io import BufferedReader

import zstandard

from polybus.exchange.archive import ArchiveError

MAX_LINE_BYTES = 32 * 2**20
MAX_EXPANSION = 200
FREE_EXPANSION_BYTES = 64 * 2**20
MAX_WINDOW_BYTES = 128 * 2**20
READ_BYTES = 2**18

GZIP = b"\x1f\x8b"
ZSTD = zstandard.FRAME_HEADER, b"\x50\x2a\x4d\x18"  # pzstd begins with a frame that readers skip
OTHER_KINDS = {
    b"PK\x03\x04": "a zip file: unpack it",
    b"\xfd7zXZ": "an xz file: unpack it",
    b"BZh": "a bzip2 file: unpack it",
    BOM_UTF16_LE: "UTF-16 text: save it as UTF-8",
    BOM_UTF16_BE: "UTF-16 text: save it as UTF-8",
}


class DamagedTail(Exception):
    """The rest of a compressed file cannot be read."""


def line_batches(file: BufferedReader) -> Iterator[list[bytes]]:
    """Lines without their endings. The last one may be cut."""
    read, begun, inflated = _reader(file), b"", 0
    try:
        while chunk := read(READ_BYTES):
            inflated += len(chunk)
            if inflated > FREE_EXPANSION_BYTES + MAX_EXPANSION * file.tell():
                raise ArchiveError(f"it expands more than the limit of {MAX_EXPANSION} times")
            if not chunk.strip(b"\0"):  # as after a power cut
                continue
            ended, newline, rest = chunk.rpartition(b"\n")
            if len(begun) + (chunk.index(b"\n") if newline else len(chunk)) > MAX_LINE_BYTES:
                raise ArchiveError(f"it has a line longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
            if newline:
                yield (begun + ended + newline).splitlines()
            begun = rest if newline else begun + rest
    except EOFError:
        pass
    except (zlib.error, gzip.BadGzipFile, zstandard.ZstdError) as error:
        if "CRC" in str(error) or "checksum" in str(error):
            raise ArchiveError("it is damaged: its checksum fails, so no line of it can be trusted") from None
        raise DamagedTail(str(error)) from None
    if begun := begun.rstrip(b"\0"):
        yield begun.splitlines()


def _reader(file: BufferedReader) -> Callable[[int], bytes]:
    start = file.peek(8)
    for magic, kind in OTHER_KINDS.items():
        if start.startswith(magic):
            raise ArchiveError(f"it is {kind}")
    if start.startswith(GZIP):
        return gzip.GzipFile(fileobj=file).read1
    if start.startswith(ZSTD):
        decompressor = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES)
        return decompressor.stream_reader(file, read_across_frames=True, closefd=False).read1
    return file.read
