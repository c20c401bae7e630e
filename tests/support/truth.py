"""The simulator of a `Cluster`, and whether a client agrees with it."""

import asyncio
import contextlib
from collections import Counter

import aiohttp

from polybus.client import Gap, connect
from tests.support.waiting import until

VIEWS = ("markets", "books", "history", "trades", "planted", "sockets", "stats")


async def sim(cluster, route, **arguments):
    """Ask the simulator for `books`, `trades` and so on, or have it do `pause`, `inject` and so on."""
    return await ask(cluster.sim_url, route, **arguments)


async def ask(sim_url, route, **arguments):
    method = "GET" if route in VIEWS else "POST"
    body = None if method == "GET" else arguments
    async with aiohttp.request(method, f"{sim_url}/sim/{route}", json=body, raise_for_status=True) as response:
        return await response.json()


def shown_levels(book):
    """Of a client's book, in the form of `true_levels`."""
    return {token: (each.bids, each.asks) for token, each in book.replica.books.items()}


def true_levels(state):
    """Of a state in the simulator's `books` or `history`."""
    return {token: (dict(each["bids"]), dict(each["asks"])) for token, each in state["books"].items()}


def live_levels(feed):
    return {market: shown_levels(book) for market, book in feed.held().items() if book.live}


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
    await until_truth(cluster.sim_url, lambda truth: truth.items() <= live_levels(feed).items(), timeout)


async def until_truth(sim_url, agrees, timeout=60):
    """Hold the venue still until `agrees` takes its `true_levels` by market."""

    async def agreed():
        return agrees({market: true_levels(state) for market, state in (await ask(sim_url, "books")).items()})

    await ask(sim_url, "pause")
    await until(agreed, timeout, "the client's books to equal the simulator's")
    await ask(sim_url, "resume")
