"""What paper fills have used up. The venue knows nothing of them, so its books go on showing those shares."""

from collections.abc import Iterable, Iterator
from decimal import Decimal

from polybus.book import BookView
from polybus.strategy.money import ZERO, Offer
from polybus.wire.books import LIVE, Level

Taken = dict[str, dict[str, dict[str, Decimal]]]
"""Shares by market, token and price."""


class Liquidity:
    """Shares count as used until their level is seen to be smaller than that."""

    def __init__(self, taken: Taken) -> None:
        self._taken = taken

    def left(self, market: str, token: str, levels: Iterable[Level], claimed: Iterable[Level] = ()) -> Iterator[Offer]:
        """`levels` without what was taken, and without what orders under way have `claimed`."""
        gone = dict(self._taken.get(market, {}).get(token, {}))
        for price, size in claimed:
            gone[price] = gone.get(price, ZERO) + Decimal(size)
        for price, size in levels:
            if (left := Decimal(size) - gone.get(price, ZERO)) > 0:
                yield Decimal(price), left

    def take(self, market: str, token: str, levels: Iterable[Level]) -> None:
        taken = self._taken.setdefault(market, {}).setdefault(token, {})
        for price, size in levels:
            taken[price] = taken.get(price, ZERO) + Decimal(size)

    def observe(self, market: str, state: BookView) -> bool:
        """Forget what has since left the book. Returns whether there was any."""
        tokens = self._taken.get(market)
        if not tokens or state.status != LIVE:
            return False
        shrunk = [
            (token, price, shown)
            for token, taken in tokens.items()
            if token in state.books
            for price, size in taken.items()
            if (shown := Decimal(state.books[token].asks.get(price, "0"))) < size
        ]
        for token, price, shown in shrunk:
            if shown:
                tokens[token][price] = shown
            else:
                del tokens[token][price]
        if not any(tokens.values()):
            del self._taken[market]
        return bool(shrunk)
