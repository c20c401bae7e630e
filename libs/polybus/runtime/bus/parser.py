"""Reads our subscriptions' messages off a NATS connection, and leaves the rest of the protocol to the library.

The library passes each message through two tasks and a queue, which costs more than applying an event to its book.
An internal message that is larger than the server's limit travels in parts.
"""

import asyncio
import re
from collections.abc import Callable, Iterator

OURS = b"p"
"""Begins the ids of our subscriptions. The library numbers its own."""
BACKLOG_BYTES = 200_000
"""A read this large is followed by more, and timers get their turn first."""

Message = tuple[bytes, bytes, bytes, bytes, bytes]
"""The subscription's id, the subject, the reply subject, the headers and the payload."""


class Parser:
    """Cuts what a server sends, in reads of any size, into our messages and everything else."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> tuple[list[Message], bytes]:
        data = self._rest + data
        ours: list[Message] = []
        others, at, size = b"", 0, len(data)
        while start := data.find(b"\n", at) + 1:
            words = data[at : start - 2].split(b" ")  # a subject may hold other white space
            end = start
            if (verb := words[0]) == b"MSG" or verb == b"HMSG":
                end += int(words.pop()) + 2
                if end > size:
                    break
                if words[2][:1] == OURS:
                    body = start if verb == b"MSG" else start + int(words.pop())
                    reply = words[3] if len(words) > 3 else b""
                    ours.append((words[2], words[1], reply, data[start:body], data[body : end - 2]))
                    at = end
                    continue
            others += data[at:end]
            at = end
        self._rest = data[at:]
        return ours, others


class ParserProtocol(asyncio.Protocol):
    """Puts itself between a connected socket and the library's protocol."""

    def __init__(self, socket: asyncio.Transport, deliver: Callable[[list[Message]], None]) -> None:
        library = socket.get_protocol()
        assert isinstance(library, asyncio.Protocol)
        self._socket, self._library, self._deliver = socket, library, deliver
        self._split = Parser().feed
        socket.set_protocol(self)

    def data_received(self, data: bytes) -> None:
        ours, others = self._split(data)
        if ours:
            self._deliver(ours)
        if others:
            self._library.data_received(others)
        if len(data) > BACKLOG_BYTES and not self._socket.is_closing():
            self._socket.pause_reading()
            asyncio.get_running_loop().call_soon(self._resume)

    def eof_received(self) -> bool | None:
        return self._library.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._library.connection_lost(exc)

    def pause_writing(self) -> None:
        self._library.pause_writing()

    def resume_writing(self) -> None:
        self._library.resume_writing()

    def _resume(self) -> None:
        if not self._socket.is_closing():
            self._socket.resume_reading()


_HEADERS = re.compile(rb"NATS/1\.0\r\nPolybus-Part: (\S+) (\d+) (\d+)\r\n\r\n")


def cut(sender: str, payload: bytes, size: int) -> Iterator[tuple[bytes, bytes]]:
    """The headers and the payload of each part."""
    starts = range(0, len(payload), size)
    for index, start in enumerate(starts):
        yield (
            f"NATS/1.0\r\nPolybus-Part: {sender} {index} {len(starts)}\r\n\r\n".encode(),
            payload[start : start + size],
        )


class Parts:
    def __init__(self) -> None:
        self._begun: dict[tuple[bytes, bytes], list[bytes]] = {}

    def add(self, subscription: bytes, headers: bytes, payload: bytes) -> bytes | None:
        """Returns the whole message, once there is one."""
        if (match := _HEADERS.fullmatch(headers)) is None:
            return payload
        key, index, count = (subscription, match[1]), int(match[2]), int(match[3])
        earlier = self._begun.pop(key, [])
        parts = [*earlier, payload] if index else [payload]
        if len(parts) != index + 1:  # an earlier part was lost, and with it the message
            return None
        if len(parts) == count:
            return b"".join(parts)
        self._begun[key] = parts
        return None
