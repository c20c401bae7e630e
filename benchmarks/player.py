"""A venue for benchmarks: it answers with rows and opening books, and then plays prepared frames at a steady rate."""

import asyncio
import contextlib
import json
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator

from aiohttp import web
from websockets.frames import Frame, Opcode

from benchmarks.traffic import Traffic
from polybus.polymarket.codec import PolymarketCodec


class Player:
    def __init__(self, sample: Traffic) -> None:
        self.sent_at: dict[tuple[str, int], float] = {}
        """When the first event of each market and venue millisecond was written."""
        self.late_subscriptions = 0
        self._sample = sample
        self._sockets: defaultdict[str, set[asyncio.Transport]] = defaultdict(set)
        self._market_of = {token: key for key, record in sample.markets.items() for token in record.tokens}
        self._played = 0
        self._codec = PolymarketCodec()
        self._true = {book.token: book for raws in sample.openings.values() for book in map(self._codec.book, raws)}
        self._unapplied: defaultdict[str, deque[int]] = defaultdict(deque)
        for index, event in enumerate(sample.events):
            self._unapplied[event.market].append(index)
        self._script = [(e.market, e.ms, Frame(Opcode.TEXT, e.raw).serialize(mask=False)) for e in sample.events]

    def has_sockets(self, each: int) -> bool:
        return all(len(self._sockets[market]) >= each for market in self._sample.markets)

    @contextlib.asynccontextmanager
    async def serving(self, port: int) -> AsyncIterator[None]:
        app = web.Application(handler_args={"max_line_size": 2**20})
        app.add_routes([web.get("/ws/market", self._channel), web.get("/gamma/markets{keyset:.*}", self._rows)])
        app.add_routes([web.post("/clob/books", self._books)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        try:
            yield
        finally:
            await runner.cleanup()

    async def play(self, secs: float) -> None:
        """What has fallen due is written once a millisecond."""
        started, played, rate = time.monotonic(), 0, len(self._script) / secs
        while played < len(self._script):
            now, writes = time.monotonic(), defaultdict(list)
            due = self._script[played : int((now - started) * rate) + 1]
            for market, ms, frame in due:
                self.sent_at.setdefault((market, ms), now)
                for socket in self._sockets[market]:
                    writes[socket].append(frame)
            for socket, frames in writes.items():
                socket.write(b"".join(frames))
            self._played = played = played + len(due)
            await asyncio.sleep(0.001)

    async def _rows(self, request: web.Request) -> web.Response:
        slugs = request.query.getall("slug", [])
        rows = [self._sample.rows[slug] for slug in slugs if slug in self._sample.rows]
        return web.json_response({"markets": rows} if request.match_info["keyset"] else rows)

    async def _books(self, request: web.Request) -> web.Response:
        return web.json_response([self._rest_book(each["token_id"]) for each in await request.json()])

    def _rest_book(self, token: str) -> dict:
        """A book is brought up to date only when it is asked for, so that playing stays cheap."""
        unapplied = self._unapplied[market := self._market_of[token]]
        while unapplied and unapplied[0] < self._played:
            event = self._sample.events[unapplied.popleft()]
            for changed, side, price, size, *_ in event.changes or ():
                book = self._true[changed]
                (book.bids if side == "BUY" else book.asks)[price], book.ms = size, event.ms
        book = self._true[token]
        bids, asks = ([{"price": p, "size": s} for p, s in side.items() if s != "0"] for side in (book.bids, book.asks))
        return {"market": market, "asset_id": token, "timestamp": str(book.ms), "bids": bids, "asks": asks}

    async def _channel(self, request: web.Request) -> web.WebSocketResponse:
        socket, transport = web.WebSocketResponse(compress=False), request.transport
        await socket.prepare(request)
        async for message in socket:
            if message.data == "PING":
                await socket.send_str("PONG")
            elif "unsubscribe" not in message.data:
                self.late_subscriptions += bool(self.sent_at)
                tokens = json.loads(message.data)["assets_ids"]
                books = [self._opening(token) for token in tokens]
                await socket.send_str(f"[{b','.join(books).decode()}]")
                for token in tokens:
                    self._sockets[self._market_of[token]].add(transport)
        for sockets in self._sockets.values():
            sockets.discard(transport)
        return socket

    def _opening(self, token: str) -> bytes:
        market = self._market_of[token]
        return self._sample.openings[market][self._sample.markets[market].tokens.index(token)]
