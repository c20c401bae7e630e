"""Applies venue events to a market's books, noting which levels they change."""

from collections.abc import Callable, Sequence

from polybus.book import Book, exact_side
from polybus.exchange.stream import BadEvent, Change, VenueBook
from polybus.runtime.messages import feed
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
    def from_venue(cls, book: VenueBook) -> "TokenBook":
        if len(book.bids) + len(book.asks) > MAX_LEVELS:
            raise TooDeep
        return cls(book.token, exact_side(book.bids), exact_side(book.asks), book.ms)

    def copy(self) -> "TokenBook":
        return TokenBook(self.token, self.bids.copy(), self.asks.copy(), self.ms)

    def replace(self, book: VenueBook) -> bool:
        """Become the venue's book. Returns whether that differs from ours, which it nearly never does."""
        # Tuples compare their items by identity first, so a book made of our own sides is not walked.
        new = self if (book.bids, book.asks) == (self.bids, self.asks) else self.from_venue(book)
        if differs := new is not self and not new.same_as(self):
            self.changed_bids.update(_difference(self.bids, new.bids))
            self.changed_asks.update(_difference(self.asks, new.asks))
            self.take(new.bids, new.asks)
            self.top_changed = True
        self.ms = self.replaced_ms = self.compared_ms = book.ms
        self.stated = None
        return differs

    def lacks_best(self) -> bool:
        """Whether the venue has stated a best price that is better than ours."""
        if self.stated is None:
            return False
        bid, ask = self.stated[4] or "0", self.stated[5] or "1"
        return (bid not in EMPTY_SIDE and bid > self.best_bid) or (ask not in EMPTY_SIDE and ask < self.best_ask)

    def prune(self, best_bid: str | None, best_ask: str | None) -> None:
        """A level that a trade consumed whole may get no delta of its own, but the stated best prices exclude it."""
        while best_bid and self.best_bid > best_bid:
            self.changed_bids[self.best_bid], self.top_changed = "0", True
            self.set_bid(self.best_bid, "0")
        while best_ask and self.best_ask < best_ask:
            self.changed_asks[self.best_ask], self.top_changed = "0", True
            self.set_ask(self.best_ask, "0")

    def mark_published(self) -> None:
        self.changed_bids.clear()
        self.changed_asks.clear()
        self.show_top()

    def show_top(self) -> bool:
        """Returns whether it differs from the last one shown."""
        shown, self.shown, self.top_changed = self.shown, (self.bid, self.ask), False
        return shown != self.shown


def _difference(old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    gone = {price: "0" for price in old if price not in new}
    return gone | {price: size for price, size in new.items() if old.get(price) != size}


def open_books(
    tokens: Sequence[str], fresh: feed.Books, read: Callable[[bytes], VenueBook]
) -> tuple[dict[str, TokenBook], int, str | None]:
    """The books after their catch-up events, the venue time of the opening ones, and their tick size."""
    opened = {book.token: book for book in map(read, fresh.openings)}
    if opened.keys() != set(tokens):
        raise BadEvent("opening books of other tokens than the market's")
    books = {token: TokenBook.from_venue(opened[token]) for token in tokens}
    opened_ms = max(book.ms for book in books.values())
    for event in fresh.events:
        if event.levels is not None:
            apply(books, event.ms, event.levels)
        elif (later := read(event.raw)).token in books and later.ms >= books[later.token].ms:
            books[later.token].replace(later)
    for book in books.values():
        book.compared_ms = opened_ms
        book.mark_published()
    return books, opened_ms, next((book.tick_size for book in opened.values() if book.tick_size), None)


def apply(books: dict[str, TokenBook], ms: int, changes: Sequence[Change]) -> bool:
    """Returns whether a book may now lack a stated best price. Raises `BadEvent`, perhaps with a part applied."""
    lacking = False
    for change in changes:
        token, side, price, size, best_bid, best_ask = change
        if (book := books.get(token)) is None:
            raise BadEvent("an event of a token that is not the market's")
        if ms < book.ms:  # this token's opening book is newer than the other's, and has the change already
            continue
        if side == "BUY":
            levels, changed, at_best = book.bids, book.changed_bids, price >= book.best_bid
        else:
            levels, changed, at_best = book.asks, book.changed_asks, price <= book.best_ask
        if (before := levels.get(price, "0")) != size:
            changed[price] = size
            # Most changes are behind the best price, and those are made here without the cost of a call.
            if at_best:
                (book.set_bid if side == "BUY" else book.set_ask)(price, size)
                book.top_changed = True
            elif size == "0":
                del levels[price]
            else:
                levels[price] = size
            if before == "0" and len(book.bids) + len(book.asks) > MAX_LEVELS:
                raise TooDeep
        book.ms, book.stated = ms, change
        if best_bid != book.best_bid or best_ask != book.best_ask:
            book.prune(best_bid, best_ask)
            lacking = lacking or book.lacks_best()
    return lacking
