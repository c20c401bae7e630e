"""Journals: each change takes effect in memory at once, and is announced only after it is stored."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

from msgspec import Struct


class JournalEntry(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Fold(Protocol):
    def apply(self, entry: Any) -> Sequence[object]:
        """Returns the messages that announce the entry."""


F = TypeVar("F", bound=Fold)
NamedEntry = tuple[str, JournalEntry]
"""With the name of its journal."""


class WriteQueue:
    """The entries of all journals that are not known to be stored. One write stores them, so they stay in step."""

    def __init__(self, announce: Callable[[Any], None], on_append: Callable[[], None] = lambda: None) -> None:
        self.announce, self._on_append = announce, on_append
        self.length = self.stored = 0
        """Entries since this object was made."""
        self._unstored: deque[tuple[NamedEntry, Sequence[object]]] = deque()

    @property
    def unstored(self) -> list[NamedEntry]:
        return [entry for entry, _ in self._unstored]

    def add(self, entry: NamedEntry, messages: Sequence[object], *, urgent: bool = True) -> None:
        self._unstored.append((entry, messages))
        self.length += 1
        if urgent:
            self._on_append()

    def mark_stored(self, length: int) -> None:
        while self.stored < length:
            self.stored += 1
            _, messages = self._unstored.popleft()
            for message in messages:
                self.announce(message)


class Journal(Generic[F]):
    """The only way to change a ledger."""

    def __init__(self, name: str, ledger: F, queue: WriteQueue) -> None:
        self.name, self.ledger, self.queue = name, ledger, queue

    def append(self, entry: JournalEntry, *, urgent: bool = True) -> Sequence[object]:
        """Returns the messages that will announce it. An entry that is not `urgent` waits for the next write."""
        messages = self.ledger.apply(entry)
        self.queue.add((self.name, entry), messages, urgent=urgent)
        return messages

    def append_and_announce(self, entry: JournalEntry) -> None:
        """For an entry that moves no money, and whose news must not wait for storage."""
        messages = self.ledger.apply(entry)
        self.queue.add((self.name, entry), ())
        for message in messages:
            self.queue.announce(message)
