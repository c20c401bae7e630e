"""What code that reacts to books may read of a market."""

from collections.abc import Mapping
from typing import Protocol

from polybus.book.levels import Book
from polybus.wire.market import Market


class BookState(Protocol):
    """A market's books, and whether they can be trusted. The client's `Replica` is one."""

    @property
    def status(self) -> str: ...
    @property
    def epoch(self) -> int: ...
    @property
    def seq(self) -> int: ...
    @property
    def books(self) -> Mapping[str, Book]:
        """By token; empty until the first snapshot."""


class MarketView(BookState, Protocol):
    """A market as last published. It changes in place: copy what you keep, and change nothing."""

    @property
    def record(self) -> Market: ...
    @property
    def event_ms(self) -> int: ...
    @property
    def tick_size(self) -> str: ...

    def verifies(self) -> bool:
        """Whether the books are live, and verified up to `event_ms` by trusted sequence numbers or by comparison."""
