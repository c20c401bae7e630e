"""The services, unchanged, carry an exchange that they have never heard of."""

import asyncio
from decimal import Decimal

from aiohttp import web
from yarl import URL

from polybus.client import Gap, connect
from tests.support.cluster import FEED, Cluster
from tests.support.waiting import until

COINS = ["penny", "nickel", "dime"]


class ToyVenue:
    def __init__(self):
        self.bids = {f"{coin}-{side}": {40: "1"} for coin in COINS for side in "ht"}
        self.ms = dict.fromkeys(COINS, 1)
        self.watchers = {}
        self.app = web.Application()
        self.app.add_routes([web.get("/gamma", self.catalogue), web.get("/ws/market", self.channel)])
        self.app.add_routes([web.post("/gamma", self.books)])

    async def catalogue(self, request):
        return web.Response(text=" ".join(COINS))

    async def books(self, request):
        tokens = (await request.text()).split()
        return web.Response(text="\n".join(self._line("open", each, self.bids[each]) for each in tokens))

    async def channel(self, request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        watched = self.watchers[socket] = set()
        async for message in socket:
            verb, *tokens = message.data.split()
            (watched.update if verb == "watch" else watched.difference_update)(tokens)
            if verb != "ignore":
                await socket.send_str("\n".join(self._line("open", each, self.bids[each]) for each in tokens) or "who")
        del self.watchers[socket]
        return socket

    def _line(self, kind, token, levels, tag=None):
        coin, pairs = token[:-2], " ".join(f"{cents}:{size}" for cents, size in levels.items())
        return f"{kind} {coin} {self.ms[coin]} {token} {tag} {pairs}"

    async def send(self, kind, token, cents, size, *, tag=None, silently=False):
        self.ms[token[:-2]] += 1
        if kind == "set":
            self.bids[token][cents] = size
        line = self._line(kind, token, {cents: size}, tag)
        for socket, watched in list(self.watchers.items()):
            if token in watched and not silently:
                await socket.send_str(line)


async def test_a_toy_exchange_runs_end_to_end(tmp_path):
    venue = ToyVenue()
    with Cluster(tmp_path, {"exchange": "tests.end_to_end.toy:Toy"}) as cluster:
        runner = web.AppRunner(venue.app, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", URL(cluster.sim_url).port).start()
        cluster.start(*FEED[1:])
        async with connect(cluster.nats.url, timeout=60) as client:
            feed = await client.follow("dime")
            trades = feed.trades()
            book = await feed.book("dime", timeout=60)
            await until(lambda: sum("dime-h" in watched for watched in venue.watchers.values()) == 2)
            assert book.verified_ms == 1 and all(len(watched) <= 4 for watched in venue.watchers.values())

            await venue.send("set", "dime-h", 55, "2.5")
            await until(lambda: book["Heads"].best_bid.price == Decimal("0.55"))

            await venue.send("set", "dime-t", 7, "3", silently=True)  # only the audit shows this
            await venue.send("set", "dime-t", 8, "4")
            await until(
                lambda: book.live and book.replica.books["dime-t"].bids == {"0.4": "1", "0.07": "3", "0.08": "4"}
            )

            await venue.send("deal", "dime-h", 55, "1", tag="first")
            await venue.send("deal", "dime-h", 55, "2", tag="second")
            heard = []
            async with asyncio.timeout(60):
                while len(heard) < 2:
                    if not isinstance(trade := await anext(trades), Gap):
                        heard.append((trade.id, trade.outcome, trade.size))
            assert heard == [("first", "Heads", 1), ("second", "Heads", 2)]
        await runner.cleanup()
