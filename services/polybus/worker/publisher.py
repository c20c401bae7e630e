"""Publishes one market: its sequence of book messages, its top, its heartbeats and its gaps."""

import msgspec
from msgspec.structs import replace

from polybus.book import BookState
from polybus.wire import subjects
from polybus.wire.books import LIVE, BookMessage, Levels, Update
from polybus.wire.market import Lifecycle, Market
from polybus.worker.books import TokenBook
from polybus.worker.context import WorkerContext

encode = msgspec.json.Encoder().encode
Journal = list[tuple[int, list[Levels]]]
"""The venue time and the levels of each update."""


class BookPublisher(BookState[TokenBook]):
    """The state that subscribers see, and the messages that tell them of it. It is a `MarketView`."""

    __slots__ = (
        *("_book_subject", "_context", "_top_subject", "book_sent_at", "journal", "record", "removed", "tick_size"),
        "top_sent_at",
    )

    def __init__(self, record: Market, context: WorkerContext, epoch: int) -> None:
        super().__init__(record.source, record.market)
        self.record, self.tick_size, self.epoch = record, record.tick_size, epoch
        self.journal: Journal | None = None
        self.removed = False
        self.book_sent_at = self.top_sent_at = context.now
        self._context = context
        self._book_subject = subjects.book(record.group, record.market)
        self._top_subject = subjects.top(record.group, record.market)

    def verifies(self) -> bool:
        verified = self.status == LIVE and (self.verified_ms or 0) >= self.event_ms
        if not verified and self.market in self._context.unchecked:
            self._context.urgent[self.market] = None
        return verified

    def publish_changes(self) -> None:
        """Publish the levels changed since the last message, if any."""
        levels, top_moved = [], False
        for book in self.books.values():
            bids, asks = book.changed_bids, book.changed_asks
            if bids:
                levels.append(Levels(book.token, [*bids.items()], [*asks.items()] if asks else []))
                book.changed_bids = {}
            elif asks:
                levels.append(Levels(book.token, [], [*asks.items()]))
            if asks:
                book.changed_asks = {}
            if book.top_changed and book.show_top():
                top_moved = True
        if not levels:
            return
        self.seq = seq = self.seq + 1
        context, ms = self._context, self.event_ms
        self.book_sent_at = context.now
        update = Update(
            self.source,
            self.market,
            self.epoch,
            seq,
            self.status,
            ms,
            self.recv_us,
            context.wall_us(),
            levels,
            self.verified_ms,
        )
        context.publish(self._book_subject, encode(update))
        context.counts.updates += 1
        if context.observer.wants_messages:
            context.observer.published(self, update)
        if self.journal is not None:
            self.journal.append((ms, levels))
        if top_moved:
            self.publish_top()

    def publish_snapshot(self) -> None:
        for book in self.books.values():
            book.mark_published()
        self.seq += 1
        self._context.counts.snapshots += 1
        self._publish(self.snapshot(self._context.wall_us()))
        self.publish_top()

    def publish_status(self) -> None:
        self._publish(self.status_message(self._context.wall_us()))
        self.publish_top()

    def publish_top(self) -> None:
        context = self._context
        self.top_sent_at = context.now
        context.counts.tops += 1
        context.publish(self._top_subject, encode(self.top_message(self.record, self.tick_size)))

    def publish_heartbeats(self, silent_since: float) -> None:
        context = self._context
        if self.book_sent_at <= silent_since:
            self.book_sent_at = context.now
            context.publish(self._book_subject, encode(self.status_message(context.wall_us())))
        if self.top_sent_at <= silent_since:
            self.publish_top()

    def publish_gap(self, from_ms: int, to_ms: int, reason: str) -> None:
        context, record = self._context, replace(self.record, tick_size=self.tick_size)
        gap = Lifecycle(
            type="gap",
            source=self.source,
            market=self.market,
            sent_us=context.wall_us(),
            record=record,
            from_ms=from_ms,
            to_ms=to_ms,
            reason=reason,
        )
        context.counts.gaps += 1
        context.publish(subjects.lifecycle(record.group, self.market), encode(gap))

    def _publish(self, message: BookMessage) -> None:
        context = self._context
        self.book_sent_at = context.now
        context.publish(self._book_subject, encode(message))
        if context.observer.wants_messages:
            context.observer.published(self, message)
