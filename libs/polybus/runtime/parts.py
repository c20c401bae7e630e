"""An internal message that is larger than the server's limit travels in parts."""

import re
from collections.abc import Iterator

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
