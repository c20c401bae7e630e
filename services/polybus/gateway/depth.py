"""The full depth of one market, kept only while a page shows it."""

import asyncio
import contextlib
import time

import msgspec
from msgspec import Struct
from nats.aio.msg import Msg

from polybus.client import MarketBook, Replica, RequestError, Unavailable
from polybus.client.asking import ask_once
from polybus.client.link import Link, Listener
from polybus.wire import subjects
from polybus.wire.books import LIVE, BookMessage, Level, Snapshot, Status
from polybus.wire.catalogue import MarketReply, MarketRequest
from polybus.wire.market import Market

MAX_LEVELS = 200
ASK_SECS = 2.0
JOIN_SECS = 0.25

_decode = msgspec.json.Decoder(BookMessage).decode


class Side(Struct):
    levels: list[Level]
    """The best `MAX_LEVELS`."""
    count: int


class Ladder(Struct):
    token: str
    bids: Side
    asks: Side


class Shown(Struct):
    market: str
    record: Market | None
    status: str
    reason: str | None
    epoch: int
    seq: int
    event_ms: int
    verified_ms: int | None
    books: list[Ladder]


def _side(levels: list[Level]) -> Side:
    return Side(levels[:MAX_LEVELS], len(levels))


class Depth:
    def __init__(self, link: Link, market: str, record: Market | None, heartbeat_secs: float) -> None:
        self._link, self._replica = link, Replica(heartbeat_secs)
        self.book = MarketBook(market, self._replica, lambda: link.current, record)
        self._reason: str | None = None
        self._verified_ms: int | None = None
        self._listener = Listener(subjects.book("*", market), self._receive, self._lose)
        link.add(self._listener)
        self._task = asyncio.create_task(self._keep())

    def close(self) -> None:
        self._task.cancel()
        self._link.remove(self._listener)

    def shown(self) -> Shown:
        book, status = self.book, self.book.status
        ladders = [Ladder(t, _side(b.bid_levels()), _side(b.ask_levels())) for t, b in self._replica.books.items()]
        head = book.market, book.record, status, None if status == LIVE else self._reason
        verified_ms = max(filter(None, (book.verified_ms, self._verified_ms)), default=None)
        return Shown(*head, book.epoch, book.seq, book.event_ms, verified_ms, ladders)

    def _receive(self, message: Msg) -> None:
        try:
            body = _decode(message.data)
        except (ValueError, RecursionError):
            return  # a type from a later version; if it took a `seq`, the replica sees the gap
        self._replica.receive(body, time.monotonic())
        if body.status == LIVE:
            self._reason = None
        elif isinstance(body, Status):
            self._reason = body.reason

    def _lose(self, _reason: str) -> None:
        self._replica.lose()

    async def _keep(self) -> None:
        """Even a joined book asks for a snapshot now and then: a busy one has no heartbeat to report an audit."""
        due = 0.0
        while True:
            self._replica.tick(now := time.monotonic())
            if now >= due:
                due = now + ASK_SECS
                await asyncio.gather(self._ask_book(), self._ask_record())
            elif self._replica.needs_snapshot:
                await self._ask_book()
            await asyncio.sleep(JOIN_SECS)

    async def _ask_book(self) -> None:
        try:
            snapshot = await ask_once(self._link, f"{subjects.GET_BOOK}.{self.book.market}", None, Snapshot, ASK_SECS)
        except (RequestError, PermissionError) as error:
            self._reason = str(error)
        except Unavailable:
            self._reason = "no worker answers for this market"
        else:
            self._replica.reply(snapshot, time.monotonic())
            self._verified_ms = snapshot.verified_ms  # the replica skips a reply that updates have overtaken
            if snapshot.status == LIVE:
                self._reason = None

    async def _ask_record(self) -> None:
        if self.book.record is None:
            with contextlib.suppress(Unavailable, RequestError, PermissionError):
                request = MarketRequest(market=self.book.market)
                self.book.record = await ask_once(self._link, subjects.GET_MARKET, request, MarketReply, ASK_SECS)
