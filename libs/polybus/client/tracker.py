"""Keeps a replica of every market heard on some subjects, and fetches the snapshots and records that they need."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakSet

import msgspec
from nats.aio.msg import Msg

from polybus.client.asking import ask_once
from polybus.client.link import Link, Unavailable
from polybus.client.replica import Replica
from polybus.client.streams import Stream
from polybus.client.views import MarketBook
from polybus.wire import subjects
from polybus.wire.books import CLOSED, BookMessage, Levels, Snapshot, Top
from polybus.wire.catalogue import MarketReply, MarketRequest
from polybus.wire.errors import NOT_SUBSCRIBED, UNKNOWN_MARKET, RequestError
from polybus.wire.market import Market

TICK_SECS = 0.1
FETCH_SECS = 2.0
FORGET_SECS = 60.0
FETCHERS = 16

_decode_book = msgspec.json.Decoder(BookMessage).decode
_decode_top = msgspec.json.Decoder(Top).decode


def as_snapshot(top: Top) -> Snapshot:
    """A top stands alone, so it is a snapshot of one level a side."""
    books = [Levels(each.token, [each.bid] if each.bid else [], [each.ask] if each.ask else []) for each in top.books]
    return Snapshot(top.source, top.market, top.epoch, top.seq, top.status, top.event_ms, top.recv_us, 0, books)


@dataclass(eq=False)
class _Entry:
    book: MarketBook
    since: float
    described: bool
    """Its record has come, or the first request for it has failed."""
    needs_record: bool
    fetching: bool = False
    failures: int = 0
    next_try: float = 0
    unwanted: bool = False
    """The cluster says that it does not carry the market."""


class Tracker:
    """Follows either the `book` subjects or, with `tops`, the `top` subjects."""

    def __init__(self, link: Link, heartbeat_secs: float, *, tops: bool, pinned: Callable[[str], bool]) -> None:
        self.streams: WeakSet[Stream[MarketBook]] = WeakSet()
        self._link, self._heartbeat_secs, self._tops, self._pinned = link, heartbeat_secs, tops, pinned
        self._entries: dict[str, _Entry] = {}
        self._due: asyncio.Queue[_Entry] = asyncio.Queue()  # an entry is in it at most once
        self._current = True

    @property
    def books(self) -> dict[str, MarketBook]:
        """The markets of which there is something to show."""
        return {market: entry.book for market, entry in self._entries.items() if entry.book.replica.books}

    @property
    def joined(self) -> bool:
        """No first try at a snapshot or a record is under way."""
        return not any(entry.fetching and not entry.failures for entry in self._entries.values())

    def expect(self, record: Market) -> None:
        """Join a market without waiting to hear of it."""
        self._fetch_if_needed(self._entry(record.market, record), time.monotonic())

    def describe(self, record: Market) -> None:
        if entry := self._entries.get(record.market):
            entry.book.record = record
        elif record.state == "subscribed":
            self._entry(record.market, record)

    def doubt_records(self) -> None:
        """Lifecycle messages were missed, and one may have changed a tick size."""
        for entry in self._entries.values():
            entry.needs_record = True

    def on_message(self, message: Msg) -> None:
        try:
            body = as_snapshot(_decode_top(message.data)) if self._tops else _decode_book(message.data)
        except (ValueError, RecursionError):
            return  # a type from a later version; if it took a `seq`, the replica sees the gap
        entry, now = self._entries.get(body.market) or self._entry(body.market, None), time.monotonic()
        if entry.unwanted:
            entry.unwanted, entry.next_try = False, 0
        if entry.book.replica.receive(body, now):
            self._show(entry)
        self._fetch_if_needed(entry, now)

    def on_loss(self, _reason: str) -> None:
        for entry in self._entries.values():
            entry.failures, entry.next_try = 0, 0
            if entry.book.replica.lose():
                self._show(entry)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(FETCHERS):
                tasks.create_task(self._fetch_forever())
            while True:
                # Looking at every market costs more the more there are.
                await asyncio.sleep(TICK_SECS + len(self._entries) / 50_000)
                self._tick(time.monotonic())

    def _entry(self, market: str, record: Market | None) -> _Entry:
        if market not in self._entries:
            book = MarketBook(market, Replica(self._heartbeat_secs), lambda: self._link.current, record)
            self._entries[market] = _Entry(book, time.monotonic(), record is not None, needs_record=record is None)
        return self._entries[market]

    def _show(self, entry: _Entry) -> None:
        if entry.book.replica.books:
            for stream in self.streams:
                if entry.described or not stream.skips:
                    stream.put(entry.book)

    def _tick(self, now: float) -> None:
        was_current, self._current = self._current, self._link.current
        for market, entry in list(self._entries.items()):
            replica = entry.book.replica
            if replica.tick(now) or was_current != self._current:
                self._show(entry)
            gone = entry.unwanted or replica.status == CLOSED
            if gone and now - max(replica.heard, entry.since) > FORGET_SECS and not self._pinned(market):
                del self._entries[market]
            else:
                self._fetch_if_needed(entry, now)

    def _fetch_if_needed(self, entry: _Entry, now: float) -> None:
        if (entry.book.replica.needs_snapshot or entry.needs_record) and not entry.fetching and now >= entry.next_try:
            entry.fetching = True
            self._due.put_nowait(entry)

    async def _fetch_forever(self) -> None:
        while True:
            entry = await self._due.get()
            await asyncio.gather(self._fetch_record(entry), self._fetch_snapshot(entry))
            done = not entry.needs_record and not entry.book.replica.needs_snapshot
            entry.failures = 0 if done else min(entry.failures + 1, 5)
            entry.fetching, entry.next_try = False, 0 if done else time.monotonic() + 0.05 * 2**entry.failures

    async def _fetch_record(self, entry: _Entry) -> None:
        if entry.needs_record:
            with contextlib.suppress(Unavailable, RequestError, PermissionError):
                request = MarketRequest(market=entry.book.market)
                entry.book.record = await ask_once(self._link, subjects.GET_MARKET, request, MarketReply, FETCH_SECS)
                entry.needs_record = False
        if not entry.described:
            entry.described = True
            for stream in self.streams:
                if stream.skips and entry.book.replica.books:
                    stream.put(entry.book)

    async def _fetch_snapshot(self, entry: _Entry) -> None:
        replica, market = entry.book.replica, entry.book.market
        if not replica.needs_snapshot or not subjects.is_part(market):
            return
        subject, shape = (subjects.GET_TOP, Top) if self._tops else (subjects.GET_BOOK, Snapshot)
        try:
            reply = await ask_once(self._link, f"{subject}.{market}", None, shape, FETCH_SECS)
        except RequestError as error:
            entry.unwanted = error.code in (NOT_SUBSCRIBED, UNKNOWN_MARKET)
        except (Unavailable, PermissionError):
            return
        else:
            if replica.reply(as_snapshot(reply) if self._tops else reply, time.monotonic()):
                self._show(entry)
