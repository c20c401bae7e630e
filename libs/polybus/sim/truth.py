"""What really happened, for a test to compare a subscriber with."""

from bisect import bisect_left, bisect_right
from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from operator import attrgetter

from polybus.sim.book import ASK, BID, GONE, Book, Change, Depth, Levels, beyond, depth_of

STATES_KEPT = 100_000
TRADES_KEPT = 100_000
MARKETS_KEPT = 2000

_ms = attrgetter("ms")


@dataclass(slots=True)
class State:
    """A market's books by token. A `settled` state lasted to the end of its millisecond, or has lasted so far."""

    ms: int
    books: dict[str, Depth]
    settled: bool = True


@dataclass(frozen=True, slots=True)
class Trade:
    """A trade as it was announced. `side` is the taker's."""

    market: str
    token: str
    price: str
    size: str
    side: str
    ms: int
    tx: str


def state_of(book: Book) -> State:
    return State(book.changed_ms, {token: book.depth(outcome) for outcome, token in enumerate(book.market.tokens)})


class History:
    """Every state of each market, including those that a correct subscriber passes through inside a burst."""

    def __init__(self) -> None:
        self._states: dict[str, list[State]] = {}
        self._steps_back: dict[str, list[int]] = {}
        """The index of each state that is stamped earlier than the one before it."""
        self._sides: dict[str, tuple[Levels, Levels]] = {}
        self._ended: deque[str] = deque()

    def states(self, market: str) -> list[State]:
        """In the order in which they came about."""
        return self._states.get(market, [])

    def at(self, market: str, ms: int) -> list[State]:
        """The states stamped `ms`, or else the one in force then; for each time that the stamps passed `ms`."""
        states, found = self.states(market), []
        for low, high in pairwise([0, *self._steps_back.get(market, ()), len(states)]):
            if high == len(states) or ms <= states[high - 1].ms:
                start, end = bisect_left(states, ms, low, high, key=_ms), bisect_right(states, ms, low, high, key=_ms)
                found += states[start:end] or states[max(low, start - 1) : start]
        return found

    def record(self, book: Book) -> None:
        """Note the book as it stands."""
        self._add(book, state_of(book))
        self._sides[book.market.id] = dict(book.sides[BID]), dict(book.sides[ASK])

    def record_burst(self, book: Book, burst: list[list[Change]]) -> None:
        """Note the state after each event of a burst, without the levels that the burst's best prices exclude."""
        sides = self._sides[book.market.id]
        for changes in burst[:-1]:
            for change in changes:
                sides[change.side][change.price] = change.size
            for side in (BID, ASK):
                levels, best = sides[side], book.best(side)
                for price in [price for price, size in levels.items() if size == GONE or beyond(side, price, best)]:
                    del levels[price]
            books = {token: depth_of(sides, outcome) for outcome, token in enumerate(book.market.tokens)}
            self._add(book, State(book.changed_ms, books))
        self.record(book)

    def record_by_token(self, book: Book) -> None:
        """Note a change that is sent for the first token and then for the second."""
        first = {book.market.tokens[0]: book.depth(0)}
        self._add(book, State(book.changed_ms, self._states[book.market.id][-1].books | first))
        self.record(book)

    def end(self, market: str) -> None:
        """Keep an ended market's states only until enough others have ended."""
        self._sides.pop(market, None)
        self._ended.append(market)
        if len(self._ended) > MARKETS_KEPT:
            oldest = self._ended.popleft()
            self._states.pop(oldest, None)
            self._steps_back.pop(oldest, None)

    def _add(self, book: Book, state: State) -> None:
        market = book.market.id
        states = self._states.setdefault(market, [])
        if states and states[-1].ms == state.ms:
            states[-1].settled = False
        elif states and states[-1].ms > state.ms:
            self._steps_back.setdefault(market, []).append(len(states))
        states.append(state)
        if len(states) > 2 * STATES_KEPT:
            del states[:STATES_KEPT]
            self._steps_back[market] = [at - STATES_KEPT for at in self._steps_back.get(market, ()) if at > STATES_KEPT]
