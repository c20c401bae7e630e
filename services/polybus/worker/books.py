"""Applies venue events to a market's books, noting which levels they change."""

from collections.abc import Callable, Iterable, Sequence

from polybus.book import Book, exact_price, exact_size
from polybus.book.numbers import are_canonical, is_canonical, usual_price
from polybus.exchange.stream import BadEvent, BookEvent, Change, VenueLevel
from polybus.wire.books import Level

MAX_LEVELS = 10_001
"""In one token's book: a level at every ten-thousandth. Two such books still fit in one NATS message."""
EMPTY_SIDE = ("0", "1")
"""The stated best price of a side without orders."""


class TooDeep(BadEvent):
    def __init__(self) -> None:
        super().__init__(f"a book of more than {MAX_LEVELS} levels")


class TokenBook(Book):
    """A book, with what the venue last stated of it and the changes not yet published."""

    __slots__ = (
        *("changed_asks", "changed_bids", "compared_ms", "ms", "replaced_ms", "shown", "stated", "token"),
        "top_changed",
    )

    def __init__(self, token: str, bids: dict[str, str], asks: dict[str, str], ms: int) -> None:
        super().__init__()
        self.take(bids, asks)
        self.token, self.ms = token, ms
        self.replaced_ms = self.compared_ms = ms
        """When the venue last sent it whole, and when it was last known to equal the venue's in full."""
        self.stated: Change | None = None
        """The latest delta's entry, with the best prices at the end of its burst."""
        self.changed_bids: dict[str, str] = {}
        self.changed_asks: dict[str, str] = {}
        self.top_changed = False
        """One of those changes may have been at the best bid or ask."""
        self.shown: tuple[Level | None, Level | None] = self.bid, self.ask
        """The best bid and ask of the last `top` message."""

    @classmethod
    def from_event(cls, event: BookEvent) -> "TokenBook":
        if len(event.bids) + len(event.asks) > MAX_LEVELS:
            raise TooDeep
        return cls(event.token, exact_levels(event.bids, {}), exact_levels(event.asks, {}), event.ms)

    def copy(self) -> "TokenBook":
        return TokenBook(self.token, self.bids.copy(), self.asks.copy(), self.ms)

    def replace(self, event: BookEvent) -> bool:
        """Become the whole book in `event`. Returns whether that differs from ours, which it nearly never does."""
        differs = (exact_levels(event.bids, self.bids), exact_levels(event.asks, self.asks)) != (self.bids, self.asks)
        if differs:
            new = self.from_event(event)
            self.changed_bids.update(_difference(self.bids, new.bids))
            self.changed_asks.update(_difference(self.asks, new.asks))
            self.take(new.bids, new.asks)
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

    def mark_published(self) -> None:
        self.changed_bids.clear()
        self.changed_asks.clear()
        self.show_top()

    def show_top(self) -> bool:
        """Returns whether it differs from the last one shown."""
        shown, self.shown, self.top_changed = self.shown, (self.bid, self.ask), False
        return shown != self.shown


def exact_levels(levels: Iterable[VenueLevel], known: dict[str, str]) -> dict[str, str]:
    """One side of a whole book. If its text equals the `known` levels, it needs no checking."""
    side = {level.price: level.size for level in levels}
    if side == known or are_canonical(side):
        return side
    exact = ((exact_price(price), exact_size(size)) for price, size in side.items())
    return {price: size for price, size in exact if size != "0"}


def _difference(old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    gone = {price: "0" for price in old if price not in new}
    return gone | {price: size for price, size in new.items() if old.get(price) != size}


def open_books(
    tokens: Sequence[str], openings: list[bytes], events: list[bytes], read: Callable[[bytes], BookEvent]
) -> tuple[dict[str, TokenBook], int, str | None]:
    """The books after `events`, the venue time of the opening ones, and their tick size."""
    opened, tick_size = {}, None
    for event in map(read, openings):
        opened[event.token] = TokenBook.from_event(event)
        tick_size = exact_price(event.tick_size) if event.tick_size else tick_size
    if opened.keys() != set(tokens):
        raise BadEvent("opening books of other tokens than the market's")
    books = {token: opened[token] for token in tokens}
    opened_ms = max(book.ms for book in books.values())
    for event in map(read, events):
        apply(books, event)
    for book in books.values():
        book.compared_ms = opened_ms
        book.mark_published()
    return books, opened_ms, tick_size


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
            if len(book.bids) + len(book.asks) > MAX_LEVELS:
                raise TooDeep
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
