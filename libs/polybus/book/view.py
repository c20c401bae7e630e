"""What code that reacts to books may read of a market."""

from collections.abc import Mapping
from typing import Protocol

from polybus.book.levels import Book
from polybus.wire.market import Market


class MarketView(Protocol):
    """A market as last published. It changes in place: copy what you keep, and change nothing."""

    @property
    def record(self) -> Market: ...
    @property
    def status(self) -> str: ...
    @property
    def epoch(self) -> int: ...
    @property
    def seq(self) -> int: ...
    @property
    def event_ms(self) -> int: ...
    @property
    def tick_size(self) -> str: ...
    @property
    def books(self) -> Mapping[str, Book]:
        """By token; empty until the first snapshot."""

    def verifies(self) -> bool:
        """Whether every book matches the venue's hash right now. This costs about 100 µs a book."""
