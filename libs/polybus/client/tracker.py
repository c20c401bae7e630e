"""Keeps a replica of every market heard on some subjects, and fetches the snapshots and records that they need."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from polybus.client.replica import Replica
from polybus.client.requests import FAILURES, ask_once
from polybus.client.retries import RetryQueue
from polybus.client.snapshots import FETCH_SECS, as_snapshot, fetch_snapshot
from polybus.client.streams import Every, Streams
from polybus.client.timeline import ClientClock
from polybus.client.views import MarketBook, is_open
from polybus.runtime.bus.connection import Bus
from polybus.runtime.pacing import NEVER
from polybus.wire import subjects
from polybus.wire.books import CLOSED, LIVE, BookMessage, Top
from polybus.wire.catalogue import SUBSCRIBED, MarketReply, MarketRequest
from polybus.wire.errors import NOT_SUBSCRIBED, UNKNOWN_MARKET, RequestError
from polybus.wire.market import Market

FORGET_SECS = 60.0


@dataclass(eq=False)
class _Entry:
    book: MarketBook
    since: float
    needs_record: bool
    unwanted: bool = False
    """The cluster says that it does not carry the market."""
    refusal: str | None = None
    """Why the last request for its snapshot failed."""
    awaits_opening: bool = False
    """It is a window of a series, and was not open when last looked at."""


class Tracker:
    """Joins each market's books by a snapshot, and joins them again after a gap. `run` must be running.

    Give it either the `book` subjects in `receive` or, with `tops`, the `top` subjects in `receive_top`. A book that
    has changed goes to `streams`, or to `on_change` if that is given. A market that has ended, or that the cluster does
    not carry, is forgotten after `FORGET_SECS` unless it is `pinned`.
    """

    def __init__(
        self,
        bus: Bus,
        clock: ClientClock,
        heartbeat_secs: float,
        *,
        tops: bool,
        pinned: Callable[[str], bool],
        fetches_records: bool = True,
        on_change: Callable[[MarketBook], None] | None = None,
    ) -> None:
        self.streams = Streams[MarketBook]()
        self._on_change = on_change or self.streams.put
        self._bus, self._heartbeat_secs = bus, heartbeat_secs
        self._tops, self._pinned, self._fetches_records = tops, pinned, fetches_records
        self._clock, self._now, self._now_us = clock, clock.now, clock.now_us
        self._entries: dict[str, _Entry] = {}
        # Apart, so that a catalogue that does not answer never holds up a snapshot.
        self._snapshots = RetryQueue(self._fetch_snapshot, now=clock.now)
        self._records = RetryQueue(self._fetch_record, now=clock.now)
        self._current = True
        self._quiet_until_us = 0

    @property
    def books(self) -> dict[str, MarketBook]:
        """The markets of which there is something to show."""
        return {market: entry.book for market, entry in self._entries.items() if entry.book.replica.books}

    @property
    def joined(self) -> bool:
        """No first try at a snapshot or a record is under way."""
        return not self._snapshots.on_first_try and not self._records.on_first_try

    def book(self, market: str) -> MarketBook | None:
        """Even one with no levels yet."""
        return entry.book if (entry := self._entries.get(market)) else None

    def refusal(self, market: str) -> str | None:
        """Why the last request for the market's snapshot failed, if it did."""
        return entry.refusal if (entry := self._entries.get(market)) else None

    def answered(self, market: str) -> Replica | None:
        """None until the market's worker has given a book, or has failed to."""
        entry = self._entries.get(market)
        if entry is None or (not entry.book.replica.books and entry.refusal is None):
            return None
        return entry.book.replica

    def live_book(self, market: str) -> MarketBook | None:
        """One that is live and has its record, so that an update needs only to be applied and shown."""
        entry = self._entries.get(market)
        if entry is None or entry.unwanted or entry.needs_record:
            return None
        return entry.book if entry.book.replica.status == LIVE else None

    def join(self, market: str, record: Market | None = None) -> None:
        """Ask for a market's books without waiting to hear of it."""
        self._fetch_if_needed(self._entry(market, record), self._now())

    def forget(self, market: str) -> None:
        del self._entries[market]
        self._snapshots.reset(market)
        self._records.reset(market)

    def describe(self, record: Market) -> None:
        self._quiet_until_us = 0
        if entry := self._entries.get(record.market):
            entry.book.record, entry.needs_record = record.after(entry.book.record), False
            entry.book.stop_awaiting_record()
        elif record.state == SUBSCRIBED:
            self._entry(record.market, record)

    def doubt_records(self) -> None:
        """Lifecycle messages were missed, and one may have changed a tick size."""
        self._quiet_until_us = 0
        for entry in self._entries.values():
            entry.needs_record = True

    def receive_top(self, top: Top) -> None:
        self.receive(as_snapshot(top))

    def receive(self, body: BookMessage) -> None:
        entry, now = self._entries.get(body.market) or self._entry(body.market, None), self._now()
        if entry.unwanted:
            entry.unwanted = False
            self._snapshots.reset(body.market)
        replica = entry.book.replica
        if replica.receive(body, now) and replica.books:
            self._on_change(entry.book)
        if replica.status != LIVE or entry.needs_record:  # a live book is joined
            self._quiet_until_us = 0
            self._fetch_if_needed(entry, now)

    def on_loss(self, _reason: str) -> None:
        self._quiet_until_us = 0
        for market, entry in list(self._entries.items()):
            self._snapshots.reset(market)
            if entry.book.replica.lose():
                self._show(entry)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for queue in (self._snapshots, self._records):
                tasks.create_task(queue.run())
            while True:
                await self._clock.next_tick(self._tick_secs, lambda: self._now_us() >= self._quiet_until_us)
                self._tick(self._now())

    def _tick_secs(self) -> float:
        """Looking at every market costs more the more there are."""
        return self._clock.tick_secs + len(self._entries) / 50_000

    def _entry(self, market: str, record: Market | None) -> _Entry:
        if market not in self._entries:
            self._quiet_until_us = 0
            book = MarketBook(
                market, Replica(self._heartbeat_secs), lambda: self._bus.current, record, self._now_us, self._now
            )
            needs_record = record is None and self._fetches_records
            self._entries[market] = _Entry(book, self._now(), needs_record)
            if needs_record:
                book.await_record(FETCH_SECS)
        return self._entries[market]

    def _show(self, entry: _Entry) -> None:
        if entry.book.replica.books:
            self._on_change(entry.book)

    def _show_if_opened(self, entry: _Entry) -> None:
        """A reader that skips windows until they open must not wait for the next change. A replay's must be exact."""
        record, awaited = entry.book.record, entry.awaits_opening
        entry.awaits_opening = bool(record and record.series and not is_open(record, self._now_us()))
        if awaited and not entry.awaits_opening and entry.book.replica.books:
            for stream in self.streams:
                if not isinstance(stream, Every) and not self._clock.lossless:
                    stream.put(entry.book)

    def _tick(self, now: float) -> None:
        was_current, self._current = self._current, self._bus.current
        self._quiet_until_us = NEVER
        for market, entry in list(self._entries.items()):
            replica = entry.book.replica
            if replica.tick(now) or was_current != self._current:
                self._show(entry)
            self._show_if_opened(entry)
            self._quiet_until_us = min(self._quiet_until_us, self._needs_tick_us(entry))
            if self._is_to_be_forgotten(entry) and now - max(replica.heard, entry.since) > FORGET_SECS:
                self.forget(market)
            else:
                self._fetch_if_needed(entry, now)

    def _is_to_be_forgotten(self, entry: _Entry) -> bool:
        is_gone = entry.unwanted or entry.book.replica.status == CLOSED
        return is_gone and not self._pinned(entry.book.market)

    def _needs_tick_us(self, entry: _Entry) -> int:
        """When a tick will next have work for it, where no book can fall silent and no message comes meanwhile."""
        book, now_us = entry.book, self._now_us()
        if self._is_to_be_forgotten(entry) or entry.needs_record or book.replica.needs_snapshot:
            return now_us
        if book.record is None or not entry.awaits_opening:
            return NEVER
        opens_us = 1000 * (book.record.start_ms or 0)
        return opens_us if opens_us > now_us else NEVER

    def _fetch_if_needed(self, entry: _Entry, now: float) -> None:
        if entry.book.replica.needs_snapshot:
            self._snapshots.want(entry.book.market, now)
        if entry.needs_record:
            self._records.want(entry.book.market, now)

    async def _fetch_record(self, market: str) -> bool:
        if (entry := self._entries.get(market)) is None or not entry.needs_record:
            return True
        try:
            record = await ask_once(
                self._bus, subjects.GET_MARKET, MarketRequest(market=market), MarketReply, FETCH_SECS
            )
        except FAILURES:
            entry.book.stop_awaiting_record()
            return market not in self._entries
        if entry.needs_record:  # else a lifecycle message has brought one that is no older
            self.describe(record)
        return True

    async def _fetch_snapshot(self, market: str) -> bool:
        if (entry := self._entries.get(market)) is None or not entry.book.replica.needs_snapshot:
            return True
        try:
            snapshot = await fetch_snapshot(self._bus, market, tops=self._tops)
        except FAILURES as error:
            entry.refusal = str(error)
            entry.unwanted = isinstance(error, RequestError) and error.code in (NOT_SUBSCRIBED, UNKNOWN_MARKET)
        else:
            entry.refusal = None
            is_still_tracked = self._entries.get(market) is entry
            if is_still_tracked and entry.book.replica.reply(snapshot, self._now()):
                self._show(entry)
        return self._entries.get(market) is not entry or not entry.book.replica.needs_snapshot
