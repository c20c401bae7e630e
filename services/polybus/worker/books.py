"""Applies venue events to a market's books, noting which levels they change."""

from collections.abc import Iterable

from polybus.book import Book, exact_price, exact_size
from polybus.book.numbers import is_canonical, usual_price
from polybus.exchange.stream import BadEvent, BookEvent, Change, VenueLevel
from polybus.wire.books import Level

MAX_LEVELS = 10_001
"""In one token's book: a level at every ten-thousandth. Two such books still fit in one NATS message."""
EMPTY_SIDE = ("0", "1")
"""The stated best price of a side without orders."""


class TokenBook(Book):
    """A book, with what the venue last stated of it and the changes not yet published."""

    __slots__ = (
        *("changed_asks", "changed_bids", "compared_ms", "ms", "replaced_ms", "shown", "stated", "token"),
        "top_changed",
    )

    def __init__(self, token: str, bids: Iterable[Level], asks: Iterable[Level], ms: int) -> None:
        super().__init__(bids, asks)
        self.token, self.ms = token, ms
        self.replaced_ms = self.compared_ms = ms
        """When the venue last sent it whole, and when it was last known to equal the venue's in full."""
        self.stated: Change | None = None
        """The latest delta's entry, with the best prices at the end of its burst."""
        self.changed_bids: dict[str, str] = {}
        self.changed_asks: dict[str, str] = {}
        self.top_changed = False
        """One of those changes may have been at the best bid or ask."""
        self.shown: tuple[Level | None, Level | None] = None, None
        """The best bid and ask of the last `top` message."""

    @classmethod
    def from_event(cls, event: BookEvent) -> "TokenBook":
        if len(event.bids) + len(event.asks) > MAX_LEVELS:
            raise BadEvent(f"a book of more than {MAX_LEVELS} levels")
        return cls(event.token, exact_levels(event.bids, {}).items(), exact_levels(event.asks, {}).items(), event.ms)

    def copy(self) -> "TokenBook":
        return TokenBook(self.token, self.bids.items(), self.asks.items(), self.ms)

    def replace(self, event: BookEvent) -> bool:
        """Become the whole book in `event`. Returns whether that differs from ours, which it nearly never does."""
        differs = (exact_levels(event.bids, self.bids), exact_levels(event.asks, self.asks)) != (self.bids, self.asks)
        if differs:
            new = self.from_event(event)
            self.changed_bids.update(_difference(self.bids, new.bids))
            self.changed_asks.update(_difference(self.asks, new.asks))
            self.bids, self.asks, self.best_bid, self.best_ask = new.bids, new.asks, new.best_bid, new.best_ask
            self.top_changed = True
        self.ms = self.replaced_ms = self.compared_ms = event.ms
        self.stated = None
        return differs

    def lacks_best(self) -> bool:
        """Whether the venue has stated a best price that is better than ours."""
        if self.stated is None:
            return False
        bid, ask = exact_price(self.stated.best_bid or "0"), exact_price(self.stated.best_ask or "1")
        return (bid not in EMPTY_SIDE and bid > self.best_bid) or (ask not in EMPTY_SIDE and ask < self.best_ask)

    def prune_bids(self, best: str) -> None:
        while self.best_bid > best:
            self.changed_bids[self.best_bid] = "0"
            self.set_bid(self.best_bid, "0")
            self.top_changed = True

    def prune_asks(self, best: str) -> None:
        while self.best_ask < best:
            self.changed_asks[self.best_ask] = "0"
            self.set_ask(self.best_ask, "0")
            self.top_changed = True

    def show_top(self) -> bool:
        """Returns whether it differs from the last one shown."""
        shown, self.shown, self.top_changed = self.shown, (self.bid, self.ask), False
        return shown != self.shown


def exact_levels(levels: Iterable[VenueLevel], known: dict[str, str]) -> dict[str, str]:
    """One side of a whole book. If its text equals the `known` levels, it needs no checking."""
    side = {level.price: level.size for level in levels}
    if side == known:
        return side
    unknown = [(price, side.pop(price)) for price, _ in side.items() - known.items()]
    for price, size in sorted(unknown):
        if (size := exact_size(size)) != "0":
            side[exact_price(price)] = size
    return side


def _difference(old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    gone = {price: "0" for price in old if price not in new}
    return gone | {price: size for price, size in new.items() if old.get(price) != size}


def apply(books: dict[str, TokenBook], event: BookEvent) -> bool:
    """Returns whether a book may now lack a stated best price.

    Raises `BadEvent` or `BadNumber`, perhaps with a part of the event applied.
    """
    changes, ms, lacking = event.changes, event.ms, False
    try:
        if changes is None:
            if ms >= books[event.token].ms:
                books[event.token].replace(event)
            return False
        size = "0"
        for change in changes:
            book = books[change.token]
            if ms < book.ms:  # this token's opening book is newer than the other's, and has the change already
                continue
            price, side = usual_price(change.price) or exact_price(change.price), change.side
            if (text := change.size) != size:  # mirrored entries share one size, checked once
                size = text if is_canonical(text) else exact_size(text)
            # Most changes are behind the best price, and those are made here without the cost of a call.
            if side == "BUY":
                if book.bids.get(price, "0") != size:
                    book.changed_bids[price] = size
                    if price >= book.best_bid:
                        book.set_bid(price, size)
                        book.top_changed = True
                    elif size == "0":
                        del book.bids[price]
                    else:
                        book.bids[price] = size
            elif side != "SELL":
                raise BadEvent(f"side {side[:20]!r} is neither BUY nor SELL")
            elif book.asks.get(price, "0") != size:
                book.changed_asks[price] = size
                if price <= book.best_ask:
                    book.set_ask(price, size)
                    book.top_changed = True
                elif size == "0":
                    del book.asks[price]
                else:
                    book.asks[price] = size
            book.ms = ms
            book.stated = change
            # A level that a trade consumed whole may get no delta of its own, but the stated best prices exclude it.
            if (best := change.best_bid) != book.best_bid and best:
                book.prune_bids(exact_price(best))
                lacking = lacking or book.lacks_best()
            if (best := change.best_ask) != book.best_ask and best:
                book.prune_asks(exact_price(best))
                lacking = lacking or book.lacks_best()
    except KeyError:
        raise BadEvent("an event of a token that is not the market's") from None
    return lacking
