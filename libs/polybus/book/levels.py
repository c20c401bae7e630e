"""One token's order book."""

from collections.abc import Iterable
from operator import itemgetter
from typing import Final

from polybus.wire.books import Level, Levels

# These sort below and above every price, so an empty side needs no special case.
NO_BID: Final = ""
NO_ASK: Final = "~"
_price = itemgetter(0)


class Book:
    """Price to size for each side, as canonical strings, with the best prices kept current.

    Plain dictionaries beat sorted ones here: nearly every change is away from the best price, and order is needed
    only for snapshots.
    """

    __slots__ = ("asks", "best_ask", "best_bid", "bids")

    def __init__(self, bids: Iterable[Level] = (), asks: Iterable[Level] = ()) -> None:
        self.take(*({price: size for price, size in side if size != "0"} for side in (bids, asks)))

    def take(self, bids: dict[str, str], asks: dict[str, str]) -> None:
        """Become these sides, without copying them."""
        self.bids, self.asks = bids, asks
        self.best_bid, self.best_ask = max(bids, default=NO_BID), min(asks, default=NO_ASK)

    def set_bid(self, price: str, size: str) -> bool:
        """Set a level, or delete it with size "0". Returns whether that changed the book."""
        bids = self.bids
        if size == "0":
            if bids.pop(price, None) is None:
                return False
            if price == self.best_bid:
                self.best_bid = max(bids, default=NO_BID)
        elif bids.get(price) == size:
            return False
        else:
            bids[price] = size
            if price > self.best_bid:
                self.best_bid = price
        return True

    def set_ask(self, price: str, size: str) -> bool:
        asks = self.asks
        if size == "0":
            if asks.pop(price, None) is None:
                return False
            if price == self.best_ask:
                self.best_ask = min(asks, default=NO_ASK)
        elif asks.get(price) == size:
            return False
        else:
            asks[price] = size
            if price < self.best_ask:
                self.best_ask = price
        return True

    def apply(self, levels: Levels) -> None:
        """Apply one token's part of an `update`."""
        for price, size in levels.bids:
            self.set_bid(price, size)
        for price, size in levels.asks:
            self.set_ask(price, size)

    @property
    def bid(self) -> Level | None:
        return (self.best_bid, self.bids[self.best_bid]) if self.bids else None

    @property
    def ask(self) -> Level | None:
        return (self.best_ask, self.asks[self.best_ask]) if self.asks else None

    def bid_levels(self) -> list[Level]:
        """Best first."""
        return sorted(self.bids.items(), key=_price, reverse=True)

    def ask_levels(self) -> list[Level]:
        """Best first."""
        return sorted(self.asks.items(), key=_price)

    def levels(self, token: str) -> Levels:
        """This token's part of a `snapshot`."""
        return Levels(token, self.bid_levels(), self.ask_levels())

    def same_as(self, other: "Book") -> bool:
        return self.bids == other.bids and self.asks == other.asks
