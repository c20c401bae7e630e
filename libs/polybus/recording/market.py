"""One market at a point in a recording."""

from polybus.book import Book, BookState
from polybus.wire.books import LIVE, BookMessage, Snapshot, Status, Top
from polybus.wire.ids import canonical_id
from polybus.wire.market import Market


class RecordedMarket(BookState[Book]):
    """It is a `MarketView`, and can restate itself as any of the messages about books."""

    def __init__(self, record: Market) -> None:
        super().__init__(record.source, record.market)
        self.record, self.sent_us = record, 0
        self._stated_ms: int | None = None
        self._last_top: object = None

    @property
    def tick_size(self) -> str:
        return self.record.tick_size

    def verifies(self) -> bool:
        """As in the recorded run. Where a recording does not say, a live book counts as verified."""
        return self.status == LIVE and (self._stated_ms is None or self._stated_ms >= self.event_ms)

    def apply(self, message: BookMessage) -> None:
        super().apply(message)
        self._stated_ms, self.sent_us = message.verified_ms, message.sent_us

    def as_snapshot(self) -> Snapshot:
        return self.snapshot(self.sent_us)

    def as_status(self) -> Status:
        return self.status_message(self.sent_us)

    def as_top(self) -> Top:
        return self.top_message(self.record, self.tick_size)

    def new_top(self) -> Top | None:
        """The top, if it differs from the last one that this returned."""
        top = self.epoch, self.status, self.tick_size, [(book.bid, book.ask) for book in self.books.values()]
        if top == self._last_top or not self.epoch:
            return None
        self._last_top = top
        return self.as_top()


def names_of(record: Market) -> tuple[str | None, ...]:
    """All that selects a market: its own names, and those of its event, series and group. Ids are canonical."""
    shared = record.group, record.event, record.parent_event, record.series
    return canonical_id(record.market), record.slug, *shared, *record.tokens
