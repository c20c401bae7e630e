"""A market's books at one point of its stream, and the messages that state them."""

from collections.abc import Mapping
from typing import Generic, Protocol, TypeVar

from polybus.book.levels import Book
from polybus.wire.books import STALE, BookMessage, Quote, Snapshot, Status, Top, Update
from polybus.wire.market import Market

AnyBook = TypeVar("AnyBook", bound=Book)
_EMPTY = Book()


class BookState(Generic[AnyBook]):
    """Workers publish it, and the client and the recording's reader rebuild it with `apply`."""

    __slots__ = ("books", "epoch", "event_ms", "market", "reason", "recv_us", "seq", "source", "status", "verified_ms")

    def __init__(self, source: str = "", market: str = "") -> None:
        self.source, self.market = source, market
        self.books: dict[str, AnyBook] = {}
        """By token. Empty until the first snapshot."""
        self.epoch = self.seq = self.event_ms = self.recv_us = 0
        self.status: str = STALE
        self.reason: str | None = None
        self.verified_ms: int | None = None

    def apply(self: "BookState[Book]", message: BookMessage) -> None:
        """Take on a message that follows this state."""
        if isinstance(message, Update):
            self.apply_update(message)
            return
        if isinstance(message, Snapshot):
            self.books = {levels.token: Book(levels.bids, levels.asks) for levels in message.books}
        elif (message.epoch, message.seq) != (self.epoch, self.seq):
            self.books = {}
        self.verified_ms = message.verified_ms
        self.reason = message.reason if isinstance(message, Status) else None
        self.source, self.epoch, self.seq, self.status = message.source, message.epoch, message.seq, message.status
        self.event_ms, self.recv_us = message.event_ms, message.recv_us

    def apply_update(self: "BookState[Book]", update: Update) -> bool:
        """Returns whether it touched a best level or the status. Most changes are further in, and take no call."""
        at_top = update.status != self.status
        for levels in update.books:
            book = self.books.get(levels.token) or self.books.setdefault(levels.token, Book())
            for price, size in levels.bids:
                if price >= book.best_bid:
                    at_top = True
                    book.set_bid(price, size)
                elif size == "0":
                    book.bids.pop(price, None)
                else:
                    book.bids[price] = size
            for price, size in levels.asks:
                if price <= book.best_ask:
                    at_top = True
                    book.set_ask(price, size)
                elif size == "0":
                    book.asks.pop(price, None)
                else:
                    book.asks[price] = size
        if update.verified_ms is not None:
            self.verified_ms = update.verified_ms
        self.source, self.epoch, self.seq = update.source, update.epoch, update.seq
        self.event_ms, self.recv_us, self.status = update.event_ms, update.recv_us, update.status
        self.reason = None
        return at_top

    def snapshot(self, sent_us: int = 0) -> Snapshot:
        books = [book.levels(token) for token, book in self.books.items()]
        return Snapshot(*self._head(), sent_us, books, self.verified_ms)

    def status_message(self, sent_us: int) -> Status:
        return Status(*self._head(), sent_us, self.verified_ms, self.reason)

    def top_message(self, record: Market, tick_size: str) -> Top:
        names = {outcome.token: outcome.name for outcome in record.outcomes}
        books: Mapping[str, Book] = self.books or dict.fromkeys(names, _EMPTY)
        quotes = [Quote(token, names.get(token, ""), book.bid, book.ask) for token, book in books.items()]
        about = self.source, self.market, record.slug, record.start_ms, record.end_ms
        return Top(*about, self.epoch, self.seq, self.status, self.event_ms, self.recv_us, tick_size, quotes)

    def _head(self) -> tuple[str, str, int, int, str, int, int]:
        return self.source, self.market, self.epoch, self.seq, self.status, self.event_ms, self.recv_us


class BookView(Protocol):
    """A market's books, and whether they can be trusted. The client's `Replica` is one."""

    @property
    def status(self) -> str: ...
    @property
    def epoch(self) -> int: ...
    @property
    def seq(self) -> int: ...
    @property
    def books(self) -> Mapping[str, Book]:
        """By token; empty until the first snapshot."""


class MarketView(BookView, Protocol):
    """A market as last published. It changes in place: copy what you keep, and change nothing."""

    @property
    def record(self) -> Market: ...
    @property
    def event_ms(self) -> int: ...
    @property
    def tick_size(self) -> str: ...

    def verifies(self) -> bool:
        """Whether the books are live, and verified up to `event_ms` by trusted sequence numbers or by comparison."""
