"""What an adapter adds to `Exchange` if captures and archives of its feed can be imported."""

from collections.abc import Callable, Iterator, Mapping, Set
from pathlib import Path
from typing import Protocol, runtime_checkable

from polybus.exchange.catalogue import Listing
from polybus.exchange.prices import Ticks
from polybus.exchange.protocol import Exchange


class ArchiveError(Exception):
    """An import cannot be done as asked. The text says why, for the person who asked."""


class ArchiveTable(Protocol):
    """A Parquet file of events. Each row describes one outcome, and the other outcome is its mirror."""

    @property
    def rows(self) -> int: ...
    @property
    def span_us(self) -> tuple[int, int]:
        """When its first and its last row were received."""

    @property
    def tokens(self) -> Mapping[str, Set[str]]:
        """Of each market that `groups` has given so far. Its frames may name only one."""

    def groups(self, markets: Set[str] | None, on_rows: Callable[[int], None]) -> Iterator[Iterator[tuple[int, bytes]]]:
        """Frames with their times, for a group of markets at a time. Each group is in order of time.

        `on_rows` is told how many rows have been passed.
        """


class ArchiveFormats(Protocol):
    def table(self, path: Path) -> ArchiveTable:
        """Raises `ArchiveError`."""

    def mirror(self, book: bytes, token: str) -> bytes:
        """The `BOOK` event of the other outcome, whose token this is. Raises `BadEvent`."""

    def prices(self, frame: bytes) -> Ticks | None:
        """None unless it is a frame of reference prices."""

    def listings(self, text: bytes) -> list[Listing]:
        """The markets in a JSON document that was saved from the catalogue. Raises `ValueError`."""


@runtime_checkable
class ArchiveExchange(Exchange, Protocol):
    def archive_formats(self) -> ArchiveFormats: ...
