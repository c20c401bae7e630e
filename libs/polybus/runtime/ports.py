"""The bus and the clock as the logic sees them, so that a simulation can stand in for both."""

import time
from collections.abc import Callable
from typing import Protocol

Handler = Callable[[str, bytes, str], None]
"""Takes a message's subject, payload and reply subject."""


class Port(Protocol):
    @property
    def connection(self) -> int:
        """Changes with every new connection; 0 while there is none."""

    def publish(self, subject: str, payload: bytes) -> None: ...
    def subscribe(self, subject: str, handler: Handler) -> object: ...
    def reconnect(self) -> None:
        """Start a new connection, discarding whatever is queued in either direction."""


class Clock(Protocol):
    def now(self) -> float:
        """Seconds that never go back."""

    def wall_us(self) -> int: ...


class SystemClock:
    now = staticmethod(time.monotonic)

    @staticmethod
    def wall_us() -> int:
        return time.time_ns() // 1000
