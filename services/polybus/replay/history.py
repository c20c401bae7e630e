"""What a replay has lately published, so that a consumer that is behind it gets no answer from its future."""

import copy
from collections import deque
from collections.abc import Callable
from typing import Any, Final, Generic, TypeVar

import msgspec

from polybus.book import Book, BookState
from polybus.trading.journal import NamedEntry
from polybus.trading.ledgers import Ledgers, LedgersSnapshot
from polybus.wire.books import BookMessage
from polybus.wire.errors import NOT_READY, RequestError
from polybus.wire.health import Health
from polybus.wire.market import Market

MAX_CHANGES: Final = 50_000

Moment = tuple[int, int]
"""A time, and the number of lines played."""
S = TypeVar("S")
C = TypeVar("C")


class _Past(Generic[S, C]):
    """An earlier state, and the changes since."""

    def __init__(self, state: S, apply: Callable[[S, C], object], duplicate: Callable[[S], S] = copy.deepcopy) -> None:
        self.changes: deque[tuple[Moment, C]] = deque()
        self._state, self._apply, self._duplicate = state, apply, duplicate

    def forget_oldest(self) -> Moment:
        at, change = self.changes.popleft()
        self._apply(self._state, change)
        return at

    def at(self, at: Moment) -> S:
        state = self._duplicate(self._state)
        for changed, change in self.changes:
            if changed > at:
                break
            self._apply(state, change)
        return state


def _note_record(records: dict[str, Market], change: Market | str) -> None:
    if isinstance(change, str):
        records.pop(change, None)
    else:
        records[change.market] = change


class ReplayHistory:
    def __init__(self, keep: int) -> None:
        """`keep` is that of the ledger."""

        def duplicate(ledgers: Ledgers) -> Ledgers:
            return Ledgers(keep, msgspec.json.decode(msgspec.json.encode(ledgers.snapshot), type=LedgersSnapshot))

        self._books: dict[str, _Past[BookState[Book], BookMessage]] = {}
        self._records: _Past[dict[str, Market], Market | str] = _Past({}, _note_record, dict)
        self._health: _Past[deque[tuple[Health, int]], tuple[Health, int]] = _Past(deque(maxlen=1), deque.append)
        self._ledger: _Past[Ledgers, NamedEntry] = _Past(Ledgers(keep), Ledgers.apply, duplicate)
        self._order: deque[_Past[Any, Any]] = deque()
        self._from = 0, 0

    def add_book(self, message: BookMessage, at: Moment) -> None:
        if (past := self._books.get(message.market)) is None:
            past = self._books[message.market] = _Past(BookState[Book](market=message.market), BookState.apply)
        self._add(past, message, at)

    def add_record(self, record: Market | str, at: Moment) -> None:
        """A market's id alone means that it has left."""
        self._add(self._records, record, at)

    def add_health(self, health: Health, at: Moment) -> None:
        self._add(self._health, (health, at[0]), at)

    def add_entry(self, entry: NamedEntry, at: Moment) -> None:
        self._add(self._ledger, entry, at)

    def book(self, market: str, at: Moment) -> BookState[Book] | None:
        return self._at(self._books[market], at) if market in self._books else None

    def records(self, at: Moment) -> dict[str, Market]:
        return self._at(self._records, at)

    def health(self, at: Moment) -> tuple[Health, int] | None:
        """The last by then, and its time."""
        return next(iter(self._at(self._health, at)), None)

    def ledgers(self, at: Moment) -> Ledgers:
        return self._at(self._ledger, at)

    def _at(self, past: _Past[S, Any], at: Moment) -> S:
        if at < self._from:
            raise RequestError(NOT_READY, "the replay is too far ahead to answer for that time; use --lossless")
        return past.at(at)

    def _add(self, past: _Past[Any, C], change: C, at: Moment) -> None:
        past.changes.append((at, change))
        self._order.append(past)
        if len(self._order) > MAX_CHANGES:
            oldest = self._order.popleft()
            left = oldest.changes[0][1] if oldest is self._records else None
            self._from = oldest.forget_oldest()
            if isinstance(left, str) and left in self._books and not self._books[left].changes:
                del self._books[left]
