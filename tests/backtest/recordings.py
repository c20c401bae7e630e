"""A made-up recording of one market with mirrored books and trades, and a bot that notes all that it sees."""

import random
from decimal import Decimal

from polybus.book import spell
from polybus.client import MarketBook, RequestError
from polybus.wire import subjects
from polybus.wire.books import Levels, Snapshot, Update
from polybus.wire.market import Fee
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


def busy_recording(folder, seed=0, steps=1500):
    """Three markets whose levels come and go around 0.5, with trades, gaps, changes of several levels, and results."""
    folder.mkdir()
    rng, harness = random.Random(seed), RecorderHarness(folder)
    workers = [harness.add(make_market(number, fee=Fee("0.07", "1")), bids=(), asks=()) for number in (1, 2, 3)]
    for step in range(steps):
        worker, action, after = rng.choice(workers), rng.random(), rng.choice([0, 0.001, 0.02, 0.15])
        if step == steps * 4 // 5:
            worker = workers.pop(0)
            harness.hear(worker.news("resolved", {"state": "resolved", "winner": rng.choice(worker.record.tokens)}))
            harness.hear(worker.status("closed"))
        elif action < 0.005:
            harness.hear(worker.status("stale"), after=1)
            worker.state = "live"
            harness.hear(worker.snapshot(), after=after)
        elif action < 0.1:
            trade = worker.trade(rng.choice(["0.45", "0.5", "0.55"]), str(rng.randint(5, 90)))
            trade.side = rng.choice(["BUY", "SELL"])
            harness.hear(trade, after=after)
        else:
            harness.hear(_random_change(rng, worker, levels=2 if action < 0.15 else 1), after=after)
    harness.stop()


def _random_change(rng, worker, levels):
    is_bid, book = rng.random() < 0.5, worker.books[worker.record.tokens[0]]
    prices = [spell(Decimal(cents) / 100) for cents in (range(40, 54) if is_bid else range(47, 61))]
    uncrossed = [price for price in prices if (price < book.best_ask if is_bid else price > book.best_bid)]
    side = [(price, rng.choice(["0", "0", "7.5", "30", "55"])) for price in rng.sample(uncrossed, levels)]
    update = change(worker, *((side, ()) if is_bid else ((), side)))
    update.verified_ms = update.event_ms if rng.random() < 0.9 else None
    return update
