"""A made-up recording of one market with mirrored books and trades, and a bot that notes all that it sees."""

import random
from decimal import Decimal

from polybus.book import spell
from polybus.client import MarketBook, RequestError
from polybus.wire import subjects
from polybus.wire.books import Levels, Snapshot, Update
from tests.recording.harness import RecorderHarness
from tests.support.markets import make_market


def mirror(levels):
    return [(spell(1 - Decimal(price)), size) for price, size in levels]


def change(worker, bids=(), asks=()):
    other = Levels(worker.record.tokens[1], mirror(asks), mirror(bids))
    worker.books[other.token].apply(other)
    update = worker.update(bids, asks)
    return Update(*worker._head(), [*update.books, other])


def begin(folder, **fields):
    folder.mkdir(exist_ok=True)
    harness = RecorderHarness(folder)
    worker = harness.add(make_market(1, **fields), bids=(), asks=())
    harness.hear(change(worker, [("0.4", "30")], [("0.6", "30")]))
    return harness, worker


def sale(worker, price, size):
    trade = worker.trade(price, size)
    trade.side = "SELL"
    return trade


def random_recording(folder, steps=600, future_seed=0, future_from=10**9):
    """Those made with another `future_seed` are the same up to step `future_from`. Also returns that step's time."""
    rng, (harness, worker), parting_us = random.Random(1), begin(folder), None
    for step in range(steps):
        if step == future_from:
            rng, parting_us = random.Random(future_seed), harness.clock.us
        after = rng.choice([0, 0.001, 0.05, 0.2])
        if rng.random() < 0.25:
            harness.hear(sale(worker, "0.4", str(rng.randint(20, 60))), after=after)
        else:
            harness.hear(change(worker, [("0.4", str(rng.randint(1, 40)))], [("0.6", str(step + 1))]), after=after)
    harness.hear(worker.news("resolved", {"state": "resolved", "winner": worker.record.tokens[future_seed % 2]}))
    harness.stop()
    return harness, parting_us


def described(item):
    return (item.seq, item.status, item["Yes"].best_bid) if isinstance(item, MarketBook) else item


async def observer(client, seen, trades=True):
    """Notes each item with the time, and now and then what requests answer. With `trades`, it also bids."""
    feed = await client.follow("market-1")
    accounts = [await client.account("bot")] if trades else []
    async for item in feed.events(*accounts, timer_secs=1):
        seen.append((client.now_us, described(item)))
        if isinstance(item, MarketBook) and item.live and item.seq % 7 == 0:
            reply = await client.request(f"{subjects.GET_BOOK}.{item.market}", None, Snapshot)
            seen.append((client.now_us, (reply.seq, (await client.find("market-1")).winner)))
        if isinstance(item, MarketBook) and item.live and accounts and not accounts[0].open_orders():
            try:
                await accounts[0].buy(item["Yes"], size=5, price="0.4")
            except RequestError as error:
                seen.append((client.now_us, error.code))
