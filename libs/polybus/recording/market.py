"""One market at a point in a recording."""

from polybus.book import Book
from polybus.wire.books import LIVE, STALE, BookMessage, Quote, Snapshot, Status, Top, Update
from polybus.wire.ids import canonical_id
from polybus.wire.market import Market


class RecordedMarket:
    """It is a `MarketView`, and can restate itself as any of the messages about books."""

    def __init__(self, record: Market) -> None:
        self.record = record
        self.books: dict[str, Book] = {}
        self.source = record.source
        self.status: str = STALE
        self.reason: str | None = None
        self.epoch = self.seq = self.event_ms = self.recv_us = self.sent_us = 0
        self.verified_ms: int | None = None
        self._stated_ms: int | None = None
        self._last_top: object = None

    @property
    def tick_size(self) -> str:
        return self.record.tick_size

    def verifies(self) -> bool:
        """As in the recorded run. Where a recording does not say, a live book counts as verified."""
        return self.status == LIVE and (self._stated_ms is None or self._stated_ms >= self.event_ms)

    def apply(self, message: BookMessage) -> None:
        self._stated_ms = message.verified_ms
        if isinstance(message, Update):
            self.verified_ms = message.verified_ms or self.verified_ms
            for levels in message.books:
                self.books[levels.token].apply(levels)
        else:
            self.verified_ms = message.verified_ms
            if isinstance(message, Snapshot):
                self.books = {levels.token: Book(levels.bids, levels.asks) for levels in message.books}
            elif (message.epoch, message.seq) != (self.epoch, self.seq):
                self.books = {}
        self.reason = message.reason if isinstance(message, Status) else None
        self.source, self.epoch, self.seq, self.status = message.source, message.epoch, message.seq, message.status
        self.event_ms, self.recv_us, self.sent_us = message.event_ms, message.recv_us, message.sent_us

    def as_snapshot(self) -> Snapshot:
        return Snapshot(*self._head(), [book.levels(token) for token, book in self.books.items()], self.verified_ms)

    def as_status(self) -> Status:
        return Status(*self._head(), self.verified_ms, self.reason)

    def as_top(self) -> Top:
        record = self.record
        names = {outcome.token: outcome.name for outcome in record.outcomes}
        books = self.books or dict.fromkeys(names, Book())
        return Top(
            source=self.source,
            market=record.market,
            slug=record.slug,
            start_ms=record.start_ms,
            end_ms=record.end_ms,
            epoch=self.epoch,
            seq=self.seq,
            status=self.status,
            event_ms=self.event_ms,
            recv_us=self.recv_us,
            tick_size=self.tick_size,
            books=[Quote(token, names.get(token, ""), book.bid, book.ask) for token, book in books.items()],
        )

    def new_top(self) -> Top | None:
        """The top, if it differs from the last one that this returned."""
        top = self.epoch, self.status, self.tick_size, [(book.bid, book.ask) for book in self.books.values()]
        if top == self._last_top or not self.epoch:
            return None
        self._last_top = top
        return self.as_top()

    def _head(self) -> tuple[str, str, int, int, str, int, int, int]:
        market = self.record.market
        return self.source, market, self.epoch, self.seq, self.status, self.event_ms, self.recv_us, self.sent_us


def names_of(record: Market) -> tuple[str | None, ...]:
    """All that selects a market: its own names, and those of its event, series and group. Ids are canonical."""
    shared = record.group, record.event, record.parent_event, record.series
    return canonical_id(record.market), record.slug, *shared, *record.tokens
