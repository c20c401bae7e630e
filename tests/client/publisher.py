"""A stand-in for the cluster's side of the public subjects, so that a test can choose what goes wrong."""

import asyncio
import contextlib
import time

import msgspec
import nats

from polybus.book import Book
from polybus.wire import subjects
from polybus.wire.books import Levels, Quote, Snapshot, Status, Top, TradeMessage, Update
from polybus.wire.catalogue import Factors, Following, MarketPage, MarketReply, MarketRow, Unfollowed
from polybus.wire.errors import UNKNOWN_MARKET, Failure
from tests.support.markets import make_market


class Source:
    """One market's true books, and the messages that describe them."""

    def __init__(self, number=1, **fields):
        self.record = make_market(number, **fields)
        self.yes, self.no = self.record.tokens
        self.books = {self.yes: Book([("0.4", "10")], [("0.6", "20")]), self.no: Book([("0.4", "20")], [("0.6", "10")])}
        self.epoch, self.seq, self.state, self.clock = 7, 1, "live", 0

    def _head(self):
        self.clock += 1
        return "sim", self.record.market, self.epoch, self.seq, self.state, 1000 + self.seq, 0, self.clock

    def snapshot(self):
        return Snapshot(*self._head(), [book.levels(token) for token, book in self.books.items()])

    def update(self, bids=(), asks=()):
        self.seq += 1
        levels = Levels(self.yes, list(bids), list(asks))
        self.books[self.yes].apply(levels)
        return Update(*self._head(), [levels])

    def status(self, state=None):
        self.state = state or self.state
        return Status(*self._head())

    def top(self):
        record = self.record
        quotes = [Quote(o.token, o.name, self.books[o.token].bid, self.books[o.token].ask) for o in record.outcomes]
        return Top("sim", record.market, record.slug, None, None, *self._head()[2:7], "0.01", quotes)

    def trade(self, number):
        return TradeMessage("sim", str(number), self.record.market, self.yes, "Yes", "0.07", "2.01", "BUY", number, 0)

    def matches(self, books):
        return books.keys() == self.books.keys() and all(books[t].same_as(book) for t, book in self.books.items())


def windows(now_ms=None):
    """The ended, the open and the next window of the series `btc`, a minute after a rollover."""
    opened_ms = (now_ms or int(time.time() * 1000)) - 60_000
    starts = {number: opened_ms + (number - 2) * 300_000 for number in (1, 2, 3)}
    return [Source(n, group="btc", series="btc", start_ms=at, end_ms=at + 300_000) for n, at in starts.items()]


class Publisher:
    def __init__(self, nc, sources):
        self.nc, self.sources = nc, sources
        self.requests = []
        self.beating = True
        self.ignored = set()

    def asked(self, subject):
        return [body for name, body in self.requests if name.startswith(subject)]

    async def send(self, source, message):
        kind = {Top: subjects.top, TradeMessage: subjects.trade}.get(type(message), subjects.book)
        await self.nc.publish(kind(source.record.group, source.record.market), msgspec.json.encode(message))

    async def beat(self):
        while True:
            await asyncio.sleep(0.1)
            for source in self.sources if self.beating and self.nc.is_connected else ():
                await self.send(source, source.status())
                await self.send(source, source.top())

    async def answer(self, message):
        body = msgspec.json.decode(message.data or b"{}")
        self.requests.append((message.subject, body))
        if self.beating and message.subject not in self.ignored:
            await message.respond(msgspec.json.encode(self._reply(message.subject, body)))

    def _reply(self, subject, body):
        if subject == subjects.GET_MARKETS:
            rows = [MarketRow(record=s.record, score=0, factors=Factors(0, 0, 0, 0, 0)) for s in self.sources]
            at = body.get("offset", 0)
            return MarketPage(rows[at : at + 1], len(rows), at + 1 if at + 1 < len(rows) else None)
        name = body.get("market") or body.get("series") or subject.rpartition(".")[2]
        found = [s for s in self.sources if name in (s.record.market, s.record.slug, s.record.series)]
        if not found:
            return Failure(f"no market is called {name}", UNKNOWN_MARKET)
        source, kind = found[0], "series" if "series" in body else "market"
        if subject == subjects.FOLLOW:
            return Following(kind, name, source.record.group, body["owner"], None, [s.record for s in found])
        if subject == subjects.UNFOLLOW:
            return Unfollowed(kind, name, body["owner"], True, [])
        if subject == subjects.GET_MARKET:
            return MarketReply(**msgspec.structs.asdict(source.record))
        return source.top() if subject.startswith(subjects.GET_TOP) else source.snapshot()


@contextlib.asynccontextmanager
async def publishing(url, *sources, **options):
    nc = await nats.connect(url, reconnect_time_wait=0.05, max_reconnect_attempts=-1, **options)
    publisher = Publisher(nc, list(sources))
    for subject in ("pm.v1.get.>", "pm.v1.ctl.>"):
        await nc.subscribe(subject, cb=publisher.answer)
    await nc.flush()
    beat = asyncio.create_task(publisher.beat())
    try:
        yield publisher
    finally:
        beat.cancel()
        await nc.close()
