"""The venue's book hash: SHA-1 of the book's REST form."""

import re
from collections.abc import Iterator
from decimal import Decimal
from hashlib import sha1

from polybus.book import Book
from polybus.wire.market import Market

TICKS = ("0.01", "0.001", "0.0001", "0.1", "0.005", "0.0025")
_TRADE_PRICES = [f"{Decimal(n).scaleb(-3):.3f}" for n in range(1001)] + [""]
_ENDINGS = [f'{price}"}}'.encode() for price in _TRADE_PRICES]
_is_sha1 = re.compile("[0-9a-f]{40}").fullmatch
_NEAR = sorted(range(-8, 9), key=abs)


def _side(levels: dict[str, str], *, descending: bool) -> str:
    if not levels:
        return ""
    prices = sorted(levels, reverse=descending)
    parts = ['"},{"price":"', "", '","size":"', ""] * len(prices)  # filling slices beats formatting each level
    parts[0], parts[1::4], parts[3::4] = '{"price":"', prices, map(levels.__getitem__, prices)
    return "".join(parts) + '"}'


class PolymarketHash:
    """The last trade price and the tick size go into the hash before they are announced, so they are searched for.

    They come after the levels, so a match found by searching still proves every level.
    """

    __slots__ = ("_ending", "_market", "_min_order_size", "_neg_risk", "_tick_size")

    def __init__(self, market: Market) -> None:
        self._market, self._min_order_size = market.market, market.min_order_size
        self._neg_risk, self._tick_size = market.neg_risk, market.tick_size
        self._ending = _ENDINGS[-1]

    def learn(self, tick_size: str | None, last_trade_price: str | None) -> None:
        if tick_size:
            self._tick_size = tick_size
        if last_trade_price is not None:
            self._ending = f'{last_trade_price}"}}'.encode()

    def matches(self, token: str, book: Book, ms: int, expected: str, effort: int) -> bool:
        if not _is_sha1(expected):
            return False
        digest = bytes.fromhex(expected)
        levels = sha1(
            f'{{"market":"{self._market}","asset_id":"{token}","timestamp":"{ms}","hash":"",'
            f'"bids":[{_side(book.bids, descending=False)}],"asks":[{_side(book.asks, descending=True)}],'
            f'"min_order_size":"{self._min_order_size}","tick_size":"'.encode(),
            usedforsecurity=False,
        )
        for tick_size, neg_risk, endings in self._guesses(book, effort):
            prefix = levels.copy()
            prefix.update(f'{tick_size}","neg_risk":{"true" if neg_risk else "false"},"last_trade_price":"'.encode())
            for ending in endings:
                whole = prefix.copy()
                whole.update(ending)
                if whole.digest() == digest:
                    self._tick_size, self._neg_risk, self._ending = tick_size, neg_risk, ending
                    return True
        return False

    def _guesses(self, book: Book, effort: int) -> Iterator[tuple[str, bool, list[bytes]]]:
        """The likeliest first."""
        tick_size, neg_risk, known = self._tick_size, self._neg_risk, [self._ending]
        yield tick_size, neg_risk, known
        if effort < 1:
            return
        near = known + _near_the_touch(book)
        yield tick_size, neg_risk, near
        others = [tick for tick in TICKS if tick != tick_size]
        for tick in others:
            yield tick, neg_risk, known
        yield tick_size, not neg_risk, known  # the catalogue's word for it may be out of date
        yield tick_size, neg_risk, _ENDINGS
        if effort > 1:
            for tick in others:
                yield tick, neg_risk, _ENDINGS


def _near_the_touch(book: Book) -> list[bytes]:
    """Trades happen near the best prices, and the last may have been in either outcome."""
    touches = [int(Decimal(level[0]).scaleb(3)) for level in (book.bid, book.ask) if level]
    prices = (touch + step for step in _NEAR for touch in touches)
    return [_ENDINGS[each] for price in prices if 0 <= price <= 1000 for each in (price, 1000 - price)]
