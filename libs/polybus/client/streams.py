"""The iterators that users read. Each is bounded, and none drops anything silently."""

import asyncio
from collections import deque
from typing import Generic, Self, TypeVar

from polybus.client.views import Gap, MarketBook

MAX_QUEUED = 10_000

T = TypeVar("T")


class FellBehind(Exception):
    """A stream of every state was not read fast enough."""


class Stream(Generic[T]):
    """An asynchronous iterator that collects from the moment it is made, and ends when its feed is closed."""

    def __init__(self, limit: int = MAX_QUEUED) -> None:
        self._limit = limit
        self._items: deque[T] = deque()
        self._wake = asyncio.Event()
        self.ended = False
        self.waiting = False
        """Its reader has dealt with everything, and asks for more."""
        self.paced = False
        """A replay waits for its reader."""

    @property
    def unread(self) -> int:
        return len(self._items)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        # A reader that never waits would otherwise keep the connection from being read.
        await asyncio.sleep(0)
        while not self._items:
            if self.ended:
                raise self._ending()
            self._wake.clear()
            self.waiting = True
            try:
                await self._wake.wait()
            finally:
                self.waiting = False
        if isinstance(first := self._items[0], MarketBook):
            await first.described()  # so that its outcomes have their names
        return self._take()

    def end(self) -> None:
        """What is queued can still be read."""
        self.ended = True
        self._wake.set()

    def put(self, item: T) -> None:
        if not self.ended:
            self._items.append(item)
            self.waiting = False
            self._wake.set()

    def _take(self) -> T:
        return self._items.popleft()

    def _ending(self) -> Exception:
        return StopAsyncIteration()


class Messages(Stream[T | Gap]):
    """Every message in order. When it is full, one `Gap` stands for those that did not fit."""

    def put(self, item: T | Gap) -> None:
        if len(self._items) >= self._limit:
            item = Gap("overflow")
        if not (isinstance(item, Gap) and self._items and self._items[-1] == item):
            super().put(item)


class Latest(Stream[MarketBook]):
    """Markets that changed since they were last read. A slow reader skips states, and never gets an old one."""

    def __init__(self) -> None:
        super().__init__()
        self._queued: set[MarketBook] = set()

    def put(self, item: MarketBook) -> None:
        if self.paced and len(self._items) < self._limit:  # skipping would make each run of a backtest differ
            super().put(item.copy())
        elif item not in self._queued:
            self._queued.add(item)
            super().put(item)

    def _take(self) -> MarketBook:
        self._queued.discard(item := super()._take())
        return item


class Every(Stream[MarketBook]):
    """A copy of each state. When it is full it stops, and raises `FellBehind` after the last state that fitted."""

    _overflowed = False

    def put(self, item: MarketBook) -> None:
        if len(self._items) < self._limit:
            super().put(item.copy())
        else:
            self._overflowed = True
            self.end()

    def _ending(self) -> Exception:
        return FellBehind(f"more than {self._limit} states were left unread") if self._overflowed else super()._ending()
