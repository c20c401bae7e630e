"""A set of markets, and the streams of their books, tops, trades and lifecycle."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar
from weakref import WeakSet

import msgspec
from nats.aio.msg import Msg

from polybus.client.link import Link, Listener
from polybus.client.streams import MAX_QUEUED, Every, Latest, Messages, Stream
from polybus.client.tracker import Tracker
from polybus.client.views import Gap, MarketBook, Trade
from polybus.wire import subjects
from polybus.wire.ids import canonical_id
from polybus.wire.market import Lifecycle, Market

T = TypeVar("T")

_decode_trade = msgspec.json.Decoder(Trade).decode
_decode_lifecycle = msgspec.json.Decoder(Lifecycle).decode


@dataclass
class Scope:
    """The markets of a feed: some by id, and all those of some groups. The group `*` is everything."""

    markets: set[str] = field(default_factory=set)
    groups: set[str] = field(default_factory=set)
    records: dict[str, Market] = field(default_factory=dict)
    """Those known when the feed was opened."""

    def add(self, group: str | None, records: Iterable[Market]) -> None:
        """Without a `group`, only these markets. With one, those of them that are in another group too."""
        added = {record.market: record for record in records}
        self.records |= added
        if group != "*":
            self.markets |= {market for market, record in added.items() if record.group != group}
        if group is not None:
            self.groups.add(group)

    def subjects(self, subject: Callable[[str, str], str]) -> list[str]:
        """They do not overlap, so nothing is delivered twice."""
        alone = [market for market in self.markets if self.records[market].group not in self.groups]
        return [subject(group, "*") for group in self.groups] + [subject("*", market) for market in alone]


class Feed:
    """Made by `Client.follow` or `Client.subscribe`. Each kind of message is subscribed to when first asked for."""

    def __init__(self, link: Link, scope: Scope, heartbeat_secs: float) -> None:
        self.streams: WeakSet[Stream[Any]] = WeakSet()
        self.on_close: list[Callable[[], Awaitable[None]]] = []
        self._link, self._scope, self._heartbeat_secs = link, scope, heartbeat_secs
        self._listeners: list[Listener] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._trackers: dict[bool, Tracker] = {}
        self._trades: WeakSet[Messages[Trade]] = WeakSet()
        self._lifecycle: WeakSet[Messages[Lifecycle]] = WeakSet()
        self._hears_trades = self._closed = False
        self._listen(subjects.lifecycle, self._on_lifecycle, self._on_lifecycle_loss)

    @property
    def records(self) -> list[Market]:
        """The markets that the feed covered when it was opened."""
        return list(self._scope.records.values())

    @property
    def joined(self) -> bool:
        """No first try at a snapshot is under way."""
        return all(tracker.joined for tracker in self._trackers.values())

    def books(self, *, every: bool = False, limit: int = MAX_QUEUED) -> AsyncIterator[MarketBook]:
        """Each market at full depth: as it is now, and again whenever its levels or its status change.

        A slow reader skips to the latest state. With `every` it gets a copy of each state instead, and `FellBehind`
        if more than `limit` are left unread.
        """
        return self._watch(Every(limit) if every else Latest(), tops=False)

    def tops(self, *, every: bool = False, limit: int = MAX_QUEUED) -> AsyncIterator[MarketBook]:
        """Like `books` with only the best level of each side, for far less traffic."""
        return self._watch(Every(limit) if every else Latest(), tops=True)

    def trades(self, *, limit: int = MAX_QUEUED) -> AsyncIterator[Trade | Gap]:
        """Every trade from now on, and a `Gap` wherever some may be missing."""
        if not self._hears_trades:
            self._hears_trades = True
            self._listen(subjects.trade, self._on_trade, lambda reason: _put(self._trades, Gap(reason)))
        self._trades.add(stream := Messages[Trade](limit))
        return self._register(stream)

    def lifecycle(self, *, limit: int = MAX_QUEUED) -> AsyncIterator[Lifecycle | Gap]:
        """Every message on `pm.v1.market` from now on, and a `Gap` wherever some may be missing."""
        self._lifecycle.add(stream := Messages[Lifecycle](limit))
        return self._register(stream)

    def held(self) -> dict[str, MarketBook]:
        """The full-depth books so far, by condition id. The first call starts to keep them."""
        return self._tracker(tops=False).books

    async def book(self, market: str | None = None, *, timeout: float = 10) -> MarketBook:
        """Wait until a market, named by id or slug, is live. Without a name, any market of the feed."""
        wanted = market and canonical_id(market)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                async for book in self.books():
                    if book.live and wanted in (None, canonical_id(book.market), book.slug):
                        return book
        raise TimeoutError(f"{market or 'no market'} {'was not' if market else 'was'} live within {timeout} s")

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` until the feed is closed."""
        self._tasks.append(asyncio.create_task(work))

    async def close(self) -> None:
        """End its streams, turn its books stale, and withdraw its follows."""
        self._closed = True
        for listener in self._listeners:
            self._link.remove(listener)
        for stream in self.streams:
            stream.end()
        for tracker in self._trackers.values():
            tracker.on_loss("closed")
        for task in self._tasks:
            task.cancel()
        steps, self.on_close = self.on_close, []
        await asyncio.gather(*self._tasks, *(step() for step in steps), return_exceptions=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc: object) -> None:
        await self.close()

    def _register(self, stream: Stream[T]) -> Stream[T]:
        self.streams.add(stream)
        if self._closed:
            stream.end()
        return stream

    def _listen(
        self, subject: Callable[[str, str], str], on_message: Callable[[Msg], None], on_loss: Callable[[str], None]
    ) -> None:
        for name in () if self._closed else self._scope.subjects(subject):
            self._listeners.append(listener := Listener(name, on_message, on_loss))
            self._link.add(listener)

    def _tracker(self, *, tops: bool) -> Tracker:
        if tops not in self._trackers:
            tracker = Tracker(self._link, self._heartbeat_secs, tops=tops, pinned=self._scope.markets.__contains__)
            self._trackers[tops] = tracker
            self._listen(subjects.top if tops else subjects.book, tracker.on_message, tracker.on_loss)
            for record in self.records:
                tracker.expect(record)
            if not self._closed:
                self.spawn(tracker.run())
        return self._trackers[tops]

    def _watch(self, stream: Stream[MarketBook], *, tops: bool) -> Stream[MarketBook]:
        tracker = self._tracker(tops=tops)
        tracker.streams.add(self._register(stream))
        for book in tracker.books.values():
            stream.put(book)
        return stream

    def _on_trade(self, message: Msg) -> None:
        try:
            trade: Trade | Gap = _decode_trade(message.data)
        except (ValueError, RecursionError):
            trade = Gap("unreadable", message.subject.rpartition(".")[2])
        _put(self._trades, trade)

    def _on_lifecycle(self, message: Msg) -> None:
        try:
            news = _decode_lifecycle(message.data)
        except (ValueError, RecursionError):
            return  # a type from a later version
        _put(self._lifecycle, news)
        if news.type == "gap":
            _put(self._trades, Gap(news.reason or "gap", news.market, news.from_ms, news.to_ms))
            return
        if news.market in self._scope.records:
            self._scope.records[news.market] = news.record
        for tracker in self._trackers.values():
            tracker.describe(news.record)

    def _on_lifecycle_loss(self, reason: str) -> None:
        _put(self._lifecycle, Gap(reason))
        for tracker in self._trackers.values():
            tracker.doubt_records()


def _put(streams: Iterable[Messages[T]], item: T | Gap) -> None:
    for stream in streams:
        stream.put(item)
