"""The simulator of a `Cluster`, and whether a client agrees with it."""

import asyncio
import contextlib
from collections import Counter

import aiohttp

from polybus.client import Gap, connect
from tests.support.waiting import until


async def sim(cluster, route, **arguments):
    """Ask the simulator for `books`, `trades` and so on, or have it do `pause`, `inject` and so on."""
    method = "GET" if route in ("markets", "books", "trades", "stats", "sockets") else "POST"
    body = None if method == "GET" else arguments
    async with aiohttp.request(method, f"{cluster.sim_url}/sim/{route}", json=body, raise_for_status=True) as response:
        return await response.json()


def differences(feed, truth):
    """The markets of `truth` that the client does not hold live and exact."""
    held = feed.held()

    def agrees(market, state):
        books = held[market].replica.books
        return all(
            (books[token].bids, books[token].asks) == (dict(depth["bids"]), dict(depth["asks"]))
            for token, depth in state["books"].items()
        )

    return [key for key, state in truth.items() if key not in held or not held[key].live or not agrees(key, state)]


@contextlib.asynccontextmanager
async def watching(cluster, markets):
    """A feed of every book, once that many are live, and how often it has heard each trade."""

    async def read_books():
        async for _ in feed.books():
            pass

    async def read_trades():
        async for trade in feed.trades():
            if not isinstance(trade, Gap):
                trades[trade.tx] += 1

    trades = Counter()
    async with connect(cluster.nats.url, timeout=60) as client:
        feed = await client.subscribe()
        tasks = [asyncio.create_task(read_books()), asyncio.create_task(read_trades())]
        await until(lambda: sum(book.live for book in feed.held().values()) >= markets)
        yield feed, trades
        for task in tasks:
            task.cancel()


async def until_exact(cluster, feed, timeout=60):
    """Hold the venue still until the client has every true book."""

    async def exact():
        return not differences(feed, await sim(cluster, "books"))

    await sim(cluster, "pause")
    await until(exact, timeout, "the client's books to equal the simulator's")
    await sim(cluster, "resume")
