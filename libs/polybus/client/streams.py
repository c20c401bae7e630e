"""The iterators that users read. Each is bounded, and none drops anything silently."""

import asyncio
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar

from polybus.client.timeline import ClientTimeline
from polybus.client.views import FeedEvent, Gap, MarketBook
from polybus.wire.accounts import Conversion, Fill, Order, Payout

MAX_QUEUED = 10_000

T = TypeVar("T")


class FellBehind(Exception):
    """A stream of every state was not read fast enough."""


class BufferedStream(Generic[T]):
    """An asynchronous iterator that collects from the moment it is made, and ends when its feed is closed."""

    def __init__(self, timeline: ClientTimeline, limit: int = MAX_QUEUED) -> None:
        self._timeline, self._limit = timeline, limit
        self._items: OrderedDict[object, T] = OrderedDict()  # a book that is in it only once is its own key
        self._wake: asyncio.Future[None] | None = None
        self.ended = False
        self._error: Exception | None = None  # raised after the last item
        self.reader: asyncio.Task[Any] | None = None
        self.has_items: Callable[[], int] = self._items.__len__
        self.read_at: float | None = None
        """When an item was last taken, by the timeline's `now`."""

    @property
    def is_being_read(self) -> bool:
        """A task has begun to read it, and has not finished."""
        has_begun = self.read_at is not None or self.is_awaited
        return has_begun and not self.ended and not (self.reader and self.reader.done())

    @property
    def is_awaited(self) -> bool:
        return self._wake is not None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if not self._timeline.pull(self):
            await self._wait()
        item = self._items.popitem(last=False)[1]
        self.read_at = self._timeline.now()
        if isinstance(item, MarketBook) and item.record is None:
            await item.described()  # so that its outcomes have their names
        return item

    def end(self) -> None:
        """What is queued can still be read."""
        self.ended = True
        self._wake_reader()

    def put(self, item: T) -> None:
        self._put(object(), item)

    def _put(self, key: object, item: T) -> None:
        if not self.ended:
            self._items[key] = item
            if self._wake:
                self._wake_reader()

    async def _wait(self) -> None:
        self.reader = asyncio.current_task()
        if self._items or self.ended:  # a reader that never waits would otherwise keep the connection from being read
            await asyncio.sleep(0)
        while not self._items:
            if self.ended:
                raise self._error or StopAsyncIteration
            self._wake = self._wake or asyncio.get_running_loop().create_future()
            try:
                with self._timeline.parked():
                    await self._wake
            finally:
                self._wake = None

    def _wake_reader(self) -> None:
        if self._wake and not self._wake.done():
            self._wake.set_result(None)
            self._timeline.unpark(self.reader)


class Messages(BufferedStream[T | Gap]):
    """Every message in order. When it is full, one `Gap` stands for those that did not fit."""

    def put(self, item: T | Gap) -> None:
        if len(self._items) >= self._limit:
            item = Gap("overflow")
        repeats_a_gap = isinstance(item, Gap) and item == next(reversed(self._items.values()), None)
        if not repeats_a_gap:
            super().put(item)


class Events(Messages[FeedEvent]):
    """A book stands where it last changed. The account's own news is kept even when the stream is full."""

    def put(self, item: FeedEvent) -> None:
        if type(item) is MarketBook:
            if item in self._items:
                self._items.move_to_end(item)
            elif not self.ended:  # this is `_put`, without a call for each change of a book
                self._items[item] = item
                if self._wake:
                    self._wake_reader()
        elif isinstance(item, Order | Fill | Payout | Conversion):
            self._put(object(), item)
        else:
            super().put(item)


class Latest(BufferedStream[MarketBook]):
    """Markets that changed since they were last read. A slow reader skips states, and never gets an old one."""

    def put(self, item: MarketBook) -> None:
        if self._timeline.lossless and len(self._items) < self._limit:
            super().put(item.copy())
        else:
            self._put(item, item)


class Every(BufferedStream[MarketBook]):
    """A copy of each state. When it is full it stops, and raises `FellBehind` after the last state that fitted."""

    def put(self, item: MarketBook) -> None:
        if len(self._items) < self._limit:
            super().put(item.copy())
        else:
            self._error = FellBehind(f"more than {self._limit} states were left unread")
            self.end()


class Streams(Generic[T]):
    """Streams in the order in which they were made. One that the program has let go of leaves."""

    def __init__(self) -> None:
        self.references: tuple[weakref.ref[BufferedStream[Any]], ...] = ()

    def add(self, stream: BufferedStream[Any]) -> None:
        self.references = (*self.references, weakref.ref(stream, self._drop))

    def put(self, item: T) -> None:
        for reference in self.references:
            if (stream := reference()) is not None:
                stream.put(item)

    def __iter__(self) -> Iterator[BufferedStream[Any]]:
        return filter(None, [reference() for reference in self.references])

    def _drop(self, gone: weakref.ref[BufferedStream[Any]]) -> None:
        self.references = tuple(each for each in self.references if each is not gone)
