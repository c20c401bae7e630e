"""The true books, and their history for a test to compare a subscriber with."""

from bisect import bisect_left, bisect_right
from collections import deque
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from polybus.sim.catalogue import SimMarket

ONE = 10_000
"""Prices are whole numbers of the finest tick, 0.0001. Sizes stay the strings that go on the wire."""

CENT = 100
MILL = 10
BID, ASK = 0, 1
GONE = "0"
MIN_ORDER_SIZE = 5

PRICE_TEXT = ("0", *(f"0.{price:04d}".rstrip("0") for price in range(1, ONE)), "1")
_HEADS = tuple(f'{{"price":"{text}","size":"' for text in PRICE_TEXT)
_LEVEL_HEADS = (_HEADS, _HEADS[::-1])

Levels = dict[int, str]
Level = tuple[str, str]


class TrueDepth(NamedTuple):
    """A token's levels as (price, size) decimal strings, best first."""

    bids: tuple[Level, ...]
    asks: tuple[Level, ...]


class LevelChange(NamedTuple):
    """A level of the first outcome has a new size. `taken` says that a trade consumed it whole."""

    side: int
    price: int
    size: str
    taken: bool = False


class TrueBook:
    """One market's levels and unsent changes. Only the first outcome is kept; the second is its mirror image."""

    __slots__ = ("changed_ms", "hashes", "last_trade", "market", "published_top", "sides", "tick", "unsent")

    def __init__(self, market: SimMarket, tick: int, changed_ms: int) -> None:
        self.market = market
        self.tick = tick
        self.changed_ms = changed_ms
        self.hashes = ("", "")
        self.last_trade = ""
        self.sides: tuple[Levels, Levels] = ({}, {})
        self.published_top = (0, ONE)
        self.unsent: list[LevelChange] = []

    def best(self, side: int) -> int:
        """The best price, or the end of the price range for an empty side."""
        return max(self.sides[BID], default=0) if side == BID else min(self.sides[ASK], default=ONE)

    def top(self, outcome: int = 0) -> tuple[int, int]:
        bid, ask = self.best(BID), self.best(ASK)
        return (ONE - ask, ONE - bid) if outcome else (bid, ask)

    def place(self, side: int, price: int, size: str) -> None:
        """Rest an order. Whatever it crosses is consumed first, so the book is never crossed."""
        other = 1 - side
        while self.sides[other] and not beyond(other, price, crossed := self.best(other)):
            self.remove(other, crossed, taken=True)
        if self.sides[side].get(price) != size:
            self.sides[side][price] = size
            self.unsent.append(LevelChange(side, price, size))

    def remove(self, side: int, price: int, *, taken: bool = False) -> None:
        if self.sides[side].pop(price, None) is not None:
            self.unsent.append(LevelChange(side, price, GONE, taken))

    def cancel_beyond(self, side: int, limit: int) -> None:
        """Remove the levels that are better than `limit`."""
        for price in [price for price in self.sides[side] if beyond(side, price, limit)]:
            self.remove(side, price)

    def levels_json(self, outcome: int) -> str:
        """The `bids` and `asks` members as on the wire, best last."""
        heads = _LEVEL_HEADS[outcome]
        bids, asks = self.sides
        low = ",".join([f'{heads[price]}{bids[price]}"}}' for price in sorted(bids)])
        high = ",".join([f'{heads[price]}{asks[price]}"}}' for price in sorted(asks, reverse=True)])
        return f'"bids":[{high}],"asks":[{low}]' if outcome else f'"bids":[{low}],"asks":[{high}]'

    def summary(self, outcome: int, ms: int) -> str:
        """The ten fields that REST returns."""
        market = self.market
        return (
            f'{{"market":"{market.id}","asset_id":"{market.tokens[outcome]}","timestamp":"{ms}",'
            f'"hash":"{self.hashes[outcome]}",{self.levels_json(outcome)},"min_order_size":"{MIN_ORDER_SIZE}",'
            f'"tick_size":"{PRICE_TEXT[self.tick]}","neg_risk":{"true" if market.neg_risk else "false"},'
            f'"last_trade_price":"{self.last_trade}"}}'
        )


def beyond(side: int, price: int, limit: int) -> bool:
    """Whether `price` is a better quote than `limit` on this side."""
    return price > limit if side == BID else price < limit


def mirror(price: int, outcome: int) -> int:
    """A price of the first outcome as one of `outcome`, or the reverse."""
    return ONE - price if outcome else price


def depth_of(sides: tuple[Levels, Levels], outcome: int) -> TrueDepth:
    bids, asks = sorted(sides[BID].items(), reverse=True), sorted(sides[ASK].items())
    if outcome:
        bids, asks = asks, bids
    return TrueDepth(
        *(tuple([(PRICE_TEXT[mirror(price, outcome)], size) for price, size in side]) for side in (bids, asks))
    )


def parse_price(text: str) -> int:
    price = _decimal(text) * ONE
    if not 0 < price < ONE or price % 1:
        raise ValueError(f"a price is between 0 and 1 with at most four decimals, not {text!r}")
    return int(price)


def parse_size(text: str) -> str:
    size = _decimal(text)
    if not 0 <= size < 10**12 or size * 10**6 % 1:
        raise ValueError(f"a size is from 0 to 10^12 with at most six decimals, not {text!r}")
    return size_text(size)


def size_text(size: Decimal) -> str:
    return f"{size.normalize():f}"


def _decimal(text: str) -> Decimal:
    if not (text.isascii() and text.replace(".", "", 1).isdigit()):
        raise ValueError(f"{text!r} is not a plain decimal number")
    return Decimal(text)


STATES_KEPT = 100_000
TRADES_KEPT = 100_000
MARKETS_KEPT = 2000

_ms = attrgetter("ms")


@dataclass(slots=True)
class TrueState:
    """A market's books by token. A `settled` state lasted to the end of its millisecond, or has lasted so far."""

    ms: int
    books: dict[str, TrueDepth]
    settled: bool = True


@dataclass(frozen=True, slots=True)
class TrueTrade:
    """A trade as it was announced. `side` is the taker's."""

    market: str
    token: str
    price: str
    size: str
    side: str
    ms: int
    tx: str


def state_of(book: TrueBook, sides: tuple[Levels, Levels] | None = None) -> TrueState:
    """The book as it stands, or as it would with these `sides`."""
    depths = {token: depth_of(sides or book.sides, outcome) for outcome, token in enumerate(book.market.tokens)}
    return TrueState(book.changed_ms, depths)


class History:
    """Every state of each market, including those that a correct subscriber passes through inside a burst."""

    def __init__(self) -> None:
        self._states: dict[str, list[TrueState]] = {}
        self._steps_back: dict[str, list[int]] = {}
        """The index of each state that is stamped earlier than the one before it."""
        self._sides: dict[str, tuple[Levels, Levels]] = {}
        self._ended: deque[str] = deque()

    def states(self, market: str) -> list[TrueState]:
        """In the order in which they came about."""
        return self._states.get(market, [])

    def at(self, market: str, ms: int) -> list[TrueState]:
        """The states stamped `ms`, or else the one in force then; for each time that the stamps passed `ms`."""
        states, found = self.states(market), []
        for low, high in pairwise([0, *self._steps_back.get(market, ()), len(states)]):
            if high == len(states) or ms <= states[high - 1].ms:
                start, end = bisect_left(states, ms, low, high, key=_ms), bisect_right(states, ms, low, high, key=_ms)
                found += states[start:end] or states[max(low, start - 1) : start]
        return found

    def record(self, book: TrueBook) -> None:
        """Note the book as it stands."""
        self._add(book, state_of(book))
        self._sides[book.market.id] = dict(book.sides[BID]), dict(book.sides[ASK])

    def record_burst(self, book: TrueBook, burst: list[list[LevelChange]]) -> None:
        """Note the state after each event of a burst, without the levels that the burst's best prices exclude."""
        sides = self._sides[book.market.id]
        for changes in burst[:-1]:
            for change in changes:
                sides[change.side][change.price] = change.size
            for side in (BID, ASK):
                levels, best = sides[side], book.best(side)
                for price in [price for price, size in levels.items() if size == GONE or beyond(side, price, best)]:
                    del levels[price]
            self._add(book, state_of(book, sides))
        self.record(book)

    def end(self, market: str) -> None:
        """Keep an ended market's states only until enough others have ended."""
        self._sides.pop(market, None)
        self._ended.append(market)
        if len(self._ended) > MARKETS_KEPT:
            oldest = self._ended.popleft()
            self._states.pop(oldest, None)
            self._steps_back.pop(oldest, None)

    def _add(self, book: TrueBook, state: TrueState) -> None:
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
