"""A set of markets, and the streams of their books, tops, trades and lifecycle."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self, TypeVar

import msgspec

from polybus.client.account import Account
from polybus.client.prices import PriceTracker
from polybus.client.requests import ask_once, typed_handler
from polybus.client.streams import MAX_QUEUED, BufferedStream, Events, Every, Latest, Messages, Streams
from polybus.client.timeline import ClientTimeline
from polybus.client.tracker import Tracker
from polybus.client.views import FeedEvent, Gap, MarketBook, MarketChange, Price, Timer, Trade, is_open
from polybus.runtime.bus.connection import Subscription, Unavailable
from polybus.runtime.ports import Handler
from polybus.wire import subjects
from polybus.wire.books import CLOSED, Top
from polybus.wire.catalogue import PENDING, SUBSCRIBED, EventReply, Found, MarketRequest, SeriesReply
from polybus.wire.errors import NOT_SUBSCRIBED, UNKNOWN_MARKET, RequestError
from polybus.wire.ids import canonical_id
from polybus.wire.market import Lifecycle, Market
from polybus.wire.prices import PriceMessage

LOOK_UP_SECS = 2.0

T = TypeVar("T")
Detail = Literal["books", "tops"]

_decode_trade = msgspec.json.Decoder(Trade).decode


def own_name(found: Found) -> str:
    """The condition id, event slug or series name."""
    if isinstance(found, EventReply):
        return found.event
    return found.series if isinstance(found, SeriesReply) else found.market


def _names_of(record: Market) -> tuple[str | None, ...]:
    return canonical_id(record.market), record.slug, record.series, record.event, record.parent_event, *record.tokens


@dataclass
class Scope:
    """The markets of a feed: some by id, and all those of some groups. The group `*` is everything."""

    markets: set[str] = field(default_factory=set)
    groups: set[str] = field(default_factory=set)
    records: dict[str, Market] = field(default_factory=dict)
    """Those known when the feed was opened."""
    names: dict[str, str] = field(default_factory=dict)
    """The names that the feed was opened with, and the `own_name` of each."""

    def add(self, group: str | None, records: Iterable[Market]) -> None:
        """Without a `group`, only these markets. With one, those of them that are in another group too."""
        added = {record.market: record for record in records}
        self.records |= added
        if group != "*":
            self.markets |= {market for market, record in added.items() if record.group != group}
        if group is not None:
            self.groups.add(group)

    def covers(self, found: Found) -> bool:
        if isinstance(found, EventReply):
            records = found.markets
        elif isinstance(found, SeriesReply):
            records = [window for window in (found.current, found.next) if window]
        else:
            records = [found]
        return any(
            record.market in self.markets
            or record.group in self.groups
            or ("*" in self.groups and record.state in (SUBSCRIBED, PENDING))
            for record in records
        )

    def subjects(self, subject: Callable[[str, str], str]) -> list[str]:
        """They do not overlap, so nothing is delivered twice."""
        alone = [market for market in self.markets if self.records[market].group not in self.groups]
        return [subject(group, "*") for group in self.groups] + [subject("*", market) for market in alone]


class Feed:
    """A set of markets and the streams of their news, made by `Client.follow` or `Client.subscribe`.

    A stream has one reader, collects from the moment it is made, and ends with its feed.
    """

    def __init__(self, bus: ClientTimeline, scope: Scope, heartbeat_secs: float, *, books: bool) -> None:
        self.refused: dict[str, RequestError] = {}
        """The names that `missing="skip"` left out, and why."""
        self.streams = Streams[Any]()
        self.on_close: list[Callable[[], Awaitable[None]]] = []
        self._bus, self._scope, self._heartbeat_secs = bus, scope, heartbeat_secs
        self._listeners: list[Subscription] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._trackers: dict[Detail, Tracker] = {}
        self._trades, self._lifecycle = Streams[Trade | Gap](), Streams[Lifecycle | Gap]()
        self._changes = Streams[MarketChange]()
        self._hears_trades = self._closed = False
        self._books_asked_for = False
        self._stop_books: list[Callable[[], object]] = []
        self._prices = PriceTracker(bus, heartbeat_secs, lambda symbol: symbol in self._underlyings)
        self._underlyings: set[str] = set()
        self._listen(subjects.lifecycle, typed_handler(Lifecycle, self._on_lifecycle), self._on_lifecycle_loss)
        for record in self.records:
            self._hear_prices_of(record)
        if books:
            self._start_tracker("books")

    @property
    def records(self) -> list[Market]:
        """The markets that the feed covered when it was opened."""
        return list(self._scope.records.values())

    @property
    def joined(self) -> bool:
        """No first try at a snapshot is under way."""
        return all(tracker.joined for tracker in self._trackers.values())

    @property
    def current(self) -> MarketBook | None:
        """The open window of the feed's series, in whatever status. None while the feed has no book of one.

        Raises `ValueError` if the feed has several series.
        """
        windows = [book for book in self.held().values() if book.record and book.record.series]
        series = sorted({book.record.series or "" for book in windows if book.record})
        if len(series) > 1:
            raise ValueError(f"the feed has the series {series}: name one in `await feed.book(name)`")
        return min(filter(self._is_open, windows), key=lambda book: book.seconds_left or 0, default=None)

    def has_token(self, token: str) -> bool:
        """Whether it is that of an outcome in one of the feed's markets."""
        books = (book for tracker in self._trackers.values() for book in tracker.books.values())
        return any(token in record.tokens for record in self.records) or any(
            outcome.token == token for book in books for outcome in book.outcomes
        )

    def is_current(self, item: MarketBook | Trade | Gap) -> bool:
        """False for what belongs to a series' ended or next window, unless that window was itself named."""
        if item.market is None or item.market in self._scope.markets:
            return True
        book = item if isinstance(item, MarketBook) else self._any_tracker().book(item.market)
        if book and book.record:
            return not book.record.series or self._is_open(book)
        # Without a record, a market that has just appeared beside windows is the next window.
        return "*" in self._scope.groups or not any(record.series for record in self._scope.records.values())

    def price(self, market: MarketBook, kind: Literal["spot", "twap"] = "twap") -> Price | None:
        """The latest of a window's underlying, in whatever status. None if it has none, or none has been heard.

        It is also None in place of a TWAP from a provider that the window does not resolve by. So is such a spot
        price, except in a window that resolves by Chainlink.
        """
        if kind not in ("spot", "twap"):
            raise ValueError(f'kind must be "spot" or "twap", not {kind!r}')
        if (record := market.record) is None or record.underlying is None:
            return None
        self._hear_prices_of(record)
        window_secs = (record.twap_secs or 0) if kind == "twap" else 0
        price = self._prices.latest((record.underlying, kind, window_secs))
        if price is None or price.value is None:
            return price
        if kind == "twap":
            return price if price.provider == record.price_provider else None
        return price if record.takes_prices_from(price.provider) else None

    def events(
        self, *accounts: Account, timer_secs: float | None = None, limit: int = MAX_QUEUED
    ) -> AsyncIterator[FeedEvent]:
        """Books, trades, reference prices, changes to markets, gaps, and the accounts' news, in the order of arrival.

            async for event in feed.events(account, timer_secs=1):
                match event:
                    case MarketBook() if event.live:
                        ...
                    case Fill():
                        ...

        With `timer_secs`, a `Timer` comes at each multiple of that on `Client.now_us`. A slow reader gets a book once,
        where it last changed. Past `limit` unread items a `Gap` stands for the excess, but an account's news is kept.
        """
        if timer_secs is not None and not timer_secs >= 0.001:
            raise ValueError(f"timer_secs must be at least 0.001, and is {timer_secs}")
        stream = Events(self._bus, limit)
        self._watch(stream, "books")
        self._hear_trades(stream)
        self._changes.add(stream)
        self._prices.streams.add(stream)
        for account in accounts:
            account.streams.add(stream)
        if timer_secs and not self._closed:
            self.spawn(self._keep_timer(weakref.ref(stream), round(timer_secs * 1e6)))
        return stream

    def books(self, *, every: bool = False, limit: int = MAX_QUEUED) -> AsyncIterator[MarketBook]:
        """Each market at full depth: as it is now, and again whenever its levels or its status change.

        A slow reader skips to the latest state. With `every` it gets a copy of each state instead, and `FellBehind`
        if more than `limit` are left unread.
        """
        return self._watch(Every(self._bus, limit) if every else Latest(self._bus), "books")

    def tops(self, *, every: bool = False, limit: int = MAX_QUEUED) -> AsyncIterator[MarketBook]:
        """Like `books`, with only the best level of each side and no `verified_ms`.

        In a feed without `books`, that is far less traffic.
        """
        self._stop_unwanted_books()
        return self._watch(Every(self._bus, limit) if every else Latest(self._bus), "tops")

    def trades(self, *, limit: int = MAX_QUEUED) -> AsyncIterator[Trade | Gap]:
        """Every trade from now on, and a `Gap` wherever some may be missing.

        If more than `limit` are left unread, one `Gap` stands for the excess.
        """
        self._stop_unwanted_books()
        self._hear_trades(stream := Messages[Trade](self._bus, limit))
        return self._register(stream)

    def lifecycle(self, *, limit: int = MAX_QUEUED) -> AsyncIterator[Lifecycle | Gap]:
        """Every message on `pm.v1.market` from now on, and a `Gap` wherever some may be missing."""
        self._lifecycle.add(stream := Messages[Lifecycle](self._bus, limit))
        return self._register(stream)

    def held(self) -> dict[str, MarketBook]:
        """The full-depth books so far, by condition id.

        The book of an ended or dropped market leaves after a minute, unless you named that market.
        """
        return self._tracker("books").books

    async def book(self, market: str | None = None, *, timeout: float = 10) -> MarketBook:
        """Wait until a market is live. A series means its open window, and an event or no name any of the markets.

        Takes any name that `Client.follow` does. Raises `RequestError` at once if that is not in the feed, and
        `TimeoutError` if it is not live within `timeout` seconds.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                name = None if market is None else await self._own_name(market)
                async for book in self.books():
                    if book.live and self._is_meant(book, name):
                        return book
        what = f"{market} was not" if market else "no market was"
        raise TimeoutError(f"{what} live within {timeout} s")

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` until the feed is closed."""
        self._tasks.append(asyncio.create_task(work))

    async def close(self) -> None:
        """End its streams, turn its books stale, and withdraw its follows."""
        self._closed = True
        for listener in self._listeners:
            self._bus.unsubscribe(listener)
        for stream in self.streams:
            stream.end()
        for tracker in self._trackers.values():
            tracker.on_loss("closed")
        self._prices.on_loss("closed")
        for task in self._tasks:
            task.cancel()
        steps, self.on_close = self.on_close, []
        await asyncio.gather(*self._tasks, *(step() for step in steps), return_exceptions=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc: object) -> None:
        await self.close()

    def _register(self, stream: BufferedStream[T]) -> BufferedStream[T]:
        self.streams.add(stream)
        if self._closed:
            stream.end()
        return stream

    async def _own_name(self, text: str) -> str:
        name = canonical_id(self._scope.names.get(text, text))
        records = [*self.records, *(book.record for book in self.held().values() if book.record)]
        if text in self._scope.names or name in self.held() or any(name in _names_of(each) for each in records):
            return name
        try:
            found = await ask_once(self._bus, subjects.GET_MARKET, MarketRequest(market=text), Found, LOOK_UP_SECS)
        except (Unavailable, PermissionError, RequestError) as error:
            if isinstance(error, RequestError) and error.code == UNKNOWN_MARKET:
                raise
            if self._scope.groups:  # it may be one of their later markets
                return name
        else:
            if self._scope.covers(found):
                return canonical_id(own_name(found))
        raise RequestError(NOT_SUBSCRIBED, f"{text[:200]!r} is not in this feed")

    def _is_meant(self, book: MarketBook, name: str | None) -> bool:
        record = book.record
        if name is None:
            return self.is_current(book)
        if record is None:
            return name == canonical_id(book.market)
        return self._is_open(book) if name == record.series else name in _names_of(record)

    def _is_open(self, book: MarketBook) -> bool:
        return book.record is not None and book.status != CLOSED and is_open(book.record, self._bus.now_us())

    def _listen(self, subject: Callable[[str, str], str], on_message: Handler, on_loss: Callable[[str], None]) -> None:
        names = () if self._closed else self._scope.subjects(subject)
        self._listeners += [self._bus.subscribe(name, on_message, on_loss) for name in names]

    def _tracker(self, detail: Detail) -> Tracker:
        if detail == "books":
            self._books_asked_for = True
        return self._trackers.get(detail) or self._start_tracker(detail)

    def _start_tracker(self, detail: Detail) -> Tracker:
        bus, tops = self._bus, detail == "tops"
        tracker = Tracker(bus, bus, self._heartbeat_secs, tops=tops, pinned=lambda name: name in self._scope.markets)
        self._trackers[detail] = tracker
        for record in self.records:
            tracker.join(record.market, record)
        if self._closed:
            return tracker
        self.spawn(tracker.run())
        if tops:
            self._listen(subjects.top, typed_handler(Top, tracker.receive_top), tracker.on_loss)
        else:
            names = self._scope.subjects(subjects.book)
            listeners = [bus.subscribe_books(name, tracker) for name in names]
            self._listeners += listeners
            self._stop_books = [self._tasks[-1].cancel, *(partial(bus.unsubscribe, each) for each in listeners)]
        return tracker

    def _any_tracker(self) -> Tracker:
        return next(iter(self._trackers.values()), None) or self._tracker("tops")

    def _stop_unwanted_books(self) -> None:
        """A reader of the whole cluster's tops or trades could not keep up with all of its books too."""
        if "*" in self._scope.groups and not self._books_asked_for and "books" in self._trackers:
            del self._trackers["books"]
            for stop in self._stop_books:
                stop()

    def _hear_trades(self, stream: BufferedStream[Any]) -> None:
        if not self._hears_trades:
            self._hears_trades = True
            self._listen(subjects.trade, self._on_trade, lambda reason: self._trades.put(Gap(reason)))
        self._trades.add(stream)

    def _hear_prices_of(self, record: Market) -> None:
        if record.underlying and not self._closed:
            if not self._underlyings:
                prices, receive = self._prices, typed_handler(PriceMessage, self._prices.receive)
                self._listeners.append(self._bus.subscribe(subjects.price(), receive, prices.on_loss))
                self.spawn(prices.run())
            self._underlyings.add(record.underlying)

    async def _keep_timer(self, events: weakref.ref[Events], step_us: int) -> None:
        at_us = 0
        while True:
            now_us = self._bus.now_us()
            woke_early = 0 < at_us - now_us < step_us
            after_us = at_us if woke_early else now_us
            at_us = (after_us // step_us + 1) * step_us
            await self._bus.sleep((at_us - now_us) / 1e6)
            if (stream := events()) is None or stream.ended or self._bus.replay_end:
                return
            if self._bus.now_us() > at_us - step_us:  # else a replay has set the clock back
                stream.put(Timer(at_us))
            del stream

    def _watch(self, stream: BufferedStream[Any], detail: Detail) -> BufferedStream[Any]:
        tracker = self._tracker(detail)
        tracker.streams.add(self._register(stream))
        for book in tracker.books.values():
            stream.put(book)
        return stream

    def _on_trade(self, subject: str, payload: bytes, reply: str) -> None:
        try:
            trade: Trade | Gap = _decode_trade(payload)
        except (ValueError, RecursionError):
            trade = Gap("unreadable", subject.rpartition(".")[2])
        self._trades.put(trade)

    def _on_lifecycle(self, news: Lifecycle) -> None:
        self._lifecycle.put(news)
        if news.type == "gap":
            self._trades.put(Gap(news.reason or "gap", news.market, news.from_ms, news.to_ms))
            return
        if news.market in self._scope.records:
            self._scope.records[news.market] = news.record
        for tracker in self._trackers.values():
            tracker.describe(news.record)
        self._hear_prices_of(news.record)
        self._changes.put(MarketChange.of(news))

    def _on_lifecycle_loss(self, reason: str) -> None:
        self._lifecycle.put(Gap(reason))
        for tracker in self._trackers.values():
            tracker.doubt_records()
