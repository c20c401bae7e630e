"""One market's true book. Only the first outcome's levels are kept; the second's are their mirror image."""

from decimal import Decimal
from typing import NamedTuple

from polybus.sim.listing import Market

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


class Depth(NamedTuple):
    """A token's levels as (price, size) decimal strings, best first."""

    bids: tuple[Level, ...]
    asks: tuple[Level, ...]


class Change(NamedTuple):
    """A level of the first outcome has a new size. `taken` says that a trade consumed it whole."""

    side: int
    price: int
    size: str
    taken: bool = False


class Book:
    """Levels, the other fields of a `book`, and the changes that have not been sent yet."""

    __slots__ = ("changed_ms", "hashes", "last_trade", "market", "sides", "tick", "told_top", "unsent")

    def __init__(self, market: Market, tick: int, changed_ms: int) -> None:
        self.market = market
        self.tick = tick
        self.changed_ms = changed_ms
        self.hashes = ("", "")
        self.last_trade = ""
        self.sides: tuple[Levels, Levels] = ({}, {})
        self.told_top = (0, ONE)
        self.unsent: list[Change] = []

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
            self.unsent.append(Change(side, price, size))

    def remove(self, side: int, price: int, *, taken: bool = False) -> None:
        if self.sides[side].pop(price, None) is not None:
            self.unsent.append(Change(side, price, GONE, taken))

    def cancel_beyond(self, side: int, limit: int) -> None:
        """Remove the levels that are better than `limit`."""
        for price in [price for price in self.sides[side] if beyond(side, price, limit)]:
            self.remove(side, price)

    def depth(self, outcome: int) -> Depth:
        return depth_of(self.sides, outcome)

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


def depth_of(sides: tuple[Levels, Levels], outcome: int) -> Depth:
    bids, asks = sorted(sides[BID].items(), reverse=True), sorted(sides[ASK].items())
    if outcome:
        return Depth(
            tuple([(PRICE_TEXT[ONE - price], size) for price, size in asks]),
            tuple([(PRICE_TEXT[ONE - price], size) for price, size in bids]),
        )
    return Depth(
        tuple([(PRICE_TEXT[price], size) for price, size in bids]),
        tuple([(PRICE_TEXT[price], size) for price, size in asks]),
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
