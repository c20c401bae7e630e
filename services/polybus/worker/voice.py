"""Publishes one market: its sequence of book messages, its top and its heartbeats."""

from abc import ABC, abstractmethod

import msgspec

from polybus.wire import subjects
from polybus.wire.books import STALE, BookMessage, Levels, Quote, Snapshot, Status, Top, Update
from polybus.wire.market import Market
from polybus.worker.books import TokenBook
from polybus.worker.desk import Desk

encode = msgspec.json.Encoder().encode
Journal = list[tuple[int, list[Levels]]]
"""The venue time and the levels of each update."""


class Voice(ABC):
    """The state that subscribers see, and the messages that tell them of it."""

    __slots__ = (
        *("_book_subject", "_desk", "_top_subject", "book_said_at", "books", "epoch", "event_ms", "id", "reason"),
        *("journal", "record", "recv_us", "seq", "status", "tick_size", "top_said_at", "verified_ms"),
    )

    def __init__(self, record: Market, desk: Desk, epoch: int) -> None:
        self.record, self.id, self.tick_size = record, record.market, record.tick_size
        self.books: dict[str, TokenBook] = {}
        self.epoch, self.seq = epoch, 0
        self.status: str = STALE
        self.reason: str | None = "waiting for the opening books"
        self.event_ms = self.recv_us = 0
        self.verified_ms: int | None = None
        self.journal: Journal | None = None
        self.book_said_at = self.top_said_at = desk.now
        self._desk = desk
        self._book_subject = subjects.book(record.group, record.market)
        self._top_subject = subjects.top(record.group, record.market)

    @abstractmethod
    def verifies(self) -> bool: ...

    def snapshot(self) -> Snapshot:
        books = [book.levels(token) for token, book in self.books.items()]
        return Snapshot(*self._head(), books, self.verified_ms)

    def top(self) -> Top:
        record, quotes = self.record, []
        for outcome in record.outcomes:
            book = self.books.get(outcome.token)
            bid, ask = book.shown if book else (None, None)
            quotes.append(Quote(outcome.token, outcome.name, bid, ask))
        return Top(
            record.source,
            self.id,
            record.slug,
            record.start_ms,
            record.end_ms,
            self.epoch,
            self.seq,
            self.status,
            self.event_ms,
            self.recv_us,
            self.tick_size,
            quotes,
        )

    def say_changes(self) -> None:
        """Publish the levels changed since the last message, if any."""
        levels, top_moved = [], False
        for book in self.books.values():
            bids, asks = book.changed_bids, book.changed_asks
            if bids or asks:
                levels.append(Levels(book.token, [*bids.items()] if bids else [], [*asks.items()] if asks else []))
                bids.clear()
                asks.clear()
                if book.top_changed and book.show_top():
                    top_moved = True
        if not levels:
            return
        self.seq += 1
        desk, recv_us, source = self._desk, self.recv_us, self.record.source
        sent_us = desk.wall_us()
        ms = self.event_ms
        self._say(
            Update(source, self.id, self.epoch, self.seq, self.status, ms, recv_us, sent_us, levels, self.verified_ms)
        )
        if self.journal is not None:
            self.journal.append((ms, levels))
        desk.counts.updates += 1
        desk.counts.total.add(sent_us - recv_us)
        if top_moved:
            self.say_top()

    def say_snapshot(self) -> None:
        for book in self.books.values():
            book.changed_bids.clear()
            book.changed_asks.clear()
            book.show_top()
        self.seq += 1
        self._desk.counts.snapshots += 1
        self._say(self.snapshot())
        self.say_top()

    def say_status(self) -> None:
        self._say(Status(*self._head(), self.verified_ms, self.reason))
        self.say_top()

    def say_top(self) -> None:
        desk = self._desk
        self.top_said_at = desk.now
        desk.counts.tops += 1
        desk.publish(self._top_subject, encode(self.top()))

    def repeat(self, said_before: float) -> None:
        """Send the heartbeat of each subject that has been silent since then."""
        if self.book_said_at <= said_before:
            self.book_said_at = self._desk.now
            self._desk.publish(self._book_subject, encode(Status(*self._head(), self.verified_ms, self.reason)))
        if self.top_said_at <= said_before:
            self.say_top()

    def _say(self, message: BookMessage) -> None:
        desk = self._desk
        self.book_said_at = desk.now
        desk.publish(self._book_subject, encode(message))
        if desk.observer.wants_messages:
            desk.observer.published(self, message)

    def _head(self) -> tuple[str, str, int, int, str, int, int, int]:
        sent_us = self._desk.wall_us()
        return self.record.source, self.id, self.epoch, self.seq, self.status, self.event_ms, self.recv_us, sent_us
