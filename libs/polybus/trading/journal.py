"""The journal's end: entries that have taken effect in memory, and are not yet known to be stored."""

from collections import deque
from collections.abc import Callable

from polybus.trading.entries import Entry
from polybus.trading.ledger import Announcement, Ledger


class Journal:
    """An entry counts against every limit at once, and is announced only once it is stored."""

    def __init__(
        self, ledger: Ledger, announce: Callable[[Announcement], None], on_append: Callable[[], None] = lambda: None
    ) -> None:
        self.ledger, self._announce, self._on_append = ledger, announce, on_append
        self.length = self.stored = 0
        """Entries since this object was made."""
        self._unstored: deque[tuple[Entry, list[Announcement]]] = deque()

    @property
    def unstored(self) -> list[Entry]:
        return [entry for entry, _ in self._unstored]

    def append(self, entry: Entry, *, announce_now: bool = False) -> None:
        """`announce_now` is for an entry that moves no money."""
        messages = self.ledger.apply(entry)
        self._unstored.append((entry, [] if announce_now else messages))
        self.length += 1
        for message in messages if announce_now else ():
            self._announce(message)
        self._on_append()

    def mark_stored(self, length: int) -> None:
        while self.stored < length:
            self.stored += 1
            for message in self._unstored.popleft()[1]:
                self._announce(message)
