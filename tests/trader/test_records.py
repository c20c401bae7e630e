"""Paper accounts as a user meets them: budgets, the record of fills, and who may cancel what. A test plays the feed."""

import asyncio
import contextlib
import csv
import inspect
import io
import logging
from decimal import Decimal
from itertools import count

import msgspec
import nats
import pytest
from redis.asyncio import Redis

from polybus.client import Fill, Gap, Order, RequestError, connect
from polybus.wire import accounts, subjects
from polybus.wire.books import Snapshot
from polybus.wire.catalogue import MarketReply
from polybus.wire.errors import UNKNOWN_MARKET, Failure
from polybus.wire.health import Coverage, Health
from polybus.wire.orders import Switch
from tests.support.arbitrage import View
from tests.support.cluster import Cluster
from tests.support.waiting import until

encode = msgspec.json.encode
VIEW = View(1, yes={"0.45": "5000"}, no={"0.8": "5000"})
VALUES = {
    "heartbeat_secs": 60,
    "trader.fill_delay_ms": 0,
    "trader.max_daily_loss": 10_000,
    "trader.max_event_cost": 10_000,
}

_accounts = count(1)


async def play_feed(nc):
    """One market, whose book never changes."""
    record, levels = VIEW.record, [book.levels(token) for token, book in VIEW.books.items()]

    async def give_book(message):
        await message.respond(encode(Snapshot("sim", record.market, 7, 1, "live", 0, 0, 0, levels)))

    async def give_market(message):
        if msgspec.json.decode(message.data).get("market") in (record.market, record.slug, *record.tokens):
            await message.respond(encode(MarketReply(**msgspec.structs.asdict(record))))
        else:
            await message.respond(encode(Failure(code=UNKNOWN_MARKET, error="no market has that name")))

    await nc.subscribe(f"{subjects.GET_BOOK}.*", cb=give_book)
    await nc.subscribe(subjects.GET_MARKET, cb=give_market)
    while True:
        await nc.publish(subjects.HEALTH, encode(Health(source="sim", sent_us=0, level=0, coverage=Coverage())))
        await asyncio.sleep(0.1)


class Relay:
    """A way to NATS that can be cut and mended."""

    def __init__(self, port):
        self._port, self._writers, self._is_cut = port, [], False

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"nats://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exc):
        self._server.close()
        self.cut()

    def cut(self):
        self._is_cut = True
        while self._writers:
            self._writers.pop().close()

    def mend(self):
        self._is_cut = False

    async def _serve(self, reader, writer):
        if self._is_cut:
            writer.close()
            return
        from_nats, to_nats = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += writer, to_nats
        await asyncio.gather(self._copy(reader, to_nats), self._copy(from_nats, writer))

    async def _copy(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)


@contextlib.contextmanager
def cluster_with_trader(folder, values=None):
    with Cluster(folder, VALUES | {"data_dir": folder / "data"} | (values or {})) as cluster:
        cluster.start("trader")
        yield cluster


@contextlib.asynccontextmanager
async def trading_client(cluster):
    """Plays the feed for as long as the client is open."""
    async with await nats.connect(cluster.nats.url) as nc:
        feed = asyncio.create_task(play_feed(nc))
        try:
            async with bot(cluster.nats.url) as client:
                await until_orders_are_taken(client)
                yield client
        finally:
            feed.cancel()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A test that stops or halts the trader starts its own."""
    with cluster_with_trader(tmp_path_factory.mktemp("records")) as cluster:
        yield cluster


@pytest.fixture
async def client(cluster):
    async with trading_client(cluster) as client:
        yield client


@pytest.fixture
def name():
    """Of an account that no other test uses."""
    return f"bot-{next(_accounts)}"


def bot(url):
    return connect(url, heartbeat_secs=60, timeout=60)


async def book_of(client):
    return await (await client.subscribe("market-1")).book()


async def refusal(request):
    """The code with which it is refused, or None."""
    try:
        await request
    except RequestError as error:
        return error.code
    return None


async def until_orders_are_taken(client):
    """The trader must lead, and have heard of the cluster's health."""
    account, book = await client.account("probe"), await book_of(client)

    async def taken():
        return await refusal(account.buy(book["Yes"], size=10, price="0.1", time_in_force="FAK")) is None

    await until(taken)


async def rest(account, book):
    """Place an order that rests."""
    order = await account.buy(book["Yes"], size=10, price="0.4")
    await until(lambda: any(each.id == order.id and each.state == "open" for each in account.open_orders()))
    return order


async def fill(account, book, client_ids):
    """One fill for each id, in this order."""
    shares = account.position(book["Yes"]) + 5 * len(client_ids)
    for client_id in client_ids:
        await account.buy(book["Yes"], size=5, price="0.45", client_id=client_id)
    await until(lambda: account.position(book["Yes"]) == shares)


async def order_count(client, name):
    """The account's open orders, as the trader has them."""
    [report] = (await client.request(accounts.GET_ACCOUNTS, {"account": name}, accounts.Accounts)).accounts
    return len(report.orders)


async def until_no_orders(client, name, timeout=60):
    async def has_none():
        return await order_count(client, name) == 0

    await until(has_none, timeout, f"the orders of {name} to be cancelled")


async def until_a_silent_bot_is_noticed(client, cancel_after_secs):
    """Then the trader has also acted on any earlier and shorter silence, and any earlier cancel."""
    opening = {"account": "witness", "cancel_after_secs": cancel_after_secs}
    await client.request(accounts.OPEN_ACCOUNT, opening, accounts.AccountReport)
    order = {"account": "witness", "client_id": "1", "market": VIEW.record.market, "token": VIEW.record.tokens[0]}
    await client.request(accounts.PLACE, order | {"side": "BUY", "price": "0.4", "size": "10"}, Order)
    await until_no_orders(client, "witness")


async def test_orders_that_cannot_rest_may_be_smaller_than_the_minimum_size(client, name):
    account, book = await client.account(name), await book_of(client)
    await account.buy(book["Yes"], size=8, price="0.45")
    await until(lambda: account.position(book["Yes"]) == 8)
    await account.sell(book["Yes"], size=5, price="0.2")
    await until(lambda: account.position(book["Yes"]) == 3)

    purchase = await refusal(account.buy(book["No"], amount=2, price="0.8", time_in_force="FAK"))
    sale = await refusal(account.sell(book["Yes"], size=3, price="0.2", time_in_force="FAK"))

    assert (purchase, sale) == (None, None)
    await until(lambda: not account.open_orders())
    assert (account.position(book["No"]), account.position(book["Yes"])) == (Decimal("2.5"), 0)
    assert await refusal(account.buy(book["Yes"], size=3, price="0.4")) == "min_size"


async def test_opening_an_account_with_other_cash_changes_its_budget_and_warns(cluster, client, name, caplog):
    async with bot(cluster.nats.url) as earlier:
        await fill(await earlier.account(name, cash=100), await book_of(earlier), ["1", "2"])

    with caplog.at_level(logging.WARNING, "polybus.client"):
        caplog.clear()
        account = await client.account(name, cash=500)

    assert account.cash == (await account.report()).cash == Decimal("495.5")
    assert account.budget == 500
    assert ("polybus.client", logging.WARNING) in [(record.name, record.levelno) for record in caplog.records]


async def test_every_fill_is_listed_while_the_trader_runs_and_after_redis_is_emptied(tmp_path):
    async def listed():
        done = await cluster.command("fills", "--csv", "--account", "busy")
        assert done.returncode == 0, done.stderr
        return list(csv.reader(io.StringIO(done.stdout)))

    async def complete():
        rows = await listed()
        return len(rows) > 260 and rows

    with cluster_with_trader(tmp_path) as cluster:
        async with trading_client(cluster) as client:
            book = await book_of(client)
            await fill(await client.account("other"), book, ["1"])
            await fill(await client.account("busy"), book, [str(number) for number in range(260)])
        header, *rows = await until(complete, 20)
        assert [row[header.index("account")] for row in rows] == ["busy"] * 260
        assert {len(row) for row in rows} == {len(header)}

        [trader] = cluster.running["trader"]
        trader.terminate()
        assert await asyncio.to_thread(trader.wait, 60) == 0
        async with Redis.from_url(cluster.redis.url) as redis:
            await redis.flushall()
        assert await listed() == [header, *rows]


async def test_a_client_gets_every_fill_that_it_missed_once_and_in_order(cluster, client, name):
    heard, missed = [], [f"missed-{number}" for number in range(260)]

    async def read_until(events, client_id):
        async with asyncio.timeout(60):
            async for event in events:
                heard.append(event)
                if isinstance(event, Fill) and event.client_id == client_id:
                    return

    account, book = await client.account(name, cancel_after_secs=None), await book_of(client)
    async with Relay(cluster.nats.port) as relay, bot(relay.url) as distant:
        feed, watched = await distant.subscribe("market-1"), await distant.account(name, cancel_after_secs=None)
        events = feed.events(watched)
        await fill(account, book, ["before"])
        await read_until(events, "before")
        relay.cut()
        await fill(account, book, missed)
        relay.mend()
        await read_until(events, missed[-1])
        await fill(account, book, ["after"])
        await read_until(events, "after")

    assert any(isinstance(event, Gap) for event in heard)
    assert [event.client_id for event in heard if isinstance(event, Fill)] == ["before", *missed, "after"]


async def test_a_second_client_that_reads_and_closes_leaves_a_bot_s_orders(cluster, client, name):
    await rest(await client.account(name), await book_of(client))
    for cancel_after_secs in None, 60, 0.2:
        async with bot(cluster.nats.url) as notebook:
            report = await (await notebook.account(name, cancel_after_secs=cancel_after_secs)).report()
        assert len(report.orders) == 1, "an earlier reader has cancelled the order"
    await until_a_silent_bot_is_noticed(client, cancel_after_secs=1.5)
    assert await order_count(client, name) == 1


async def test_a_second_client_does_not_keep_a_silent_bot_s_orders_alive(cluster, client, name):
    async with Relay(cluster.nats.port) as relay, bot(relay.url) as distant:
        await rest(await distant.account(name, cancel_after_secs=1), await book_of(distant))
        relay.cut()
        await client.account(name, cancel_after_secs=None)
        await until_no_orders(client, name, 15)


async def test_a_bot_that_stops_reading_its_events_has_its_orders_cancelled(cluster, client):
    placed = []

    async def trade(name, cancel_after_secs, timer_secs, handle):
        async with bot(cluster.nats.url) as own:
            feed, account = (
                await own.subscribe("market-1"),
                await own.account(name, cancel_after_secs=cancel_after_secs),
            )
            book, events = await feed.book(), feed.events(account, timer_secs=timer_secs)
            await account.buy(book["Yes"], size=10, price="0.4")
            async for event in events:
                if isinstance(event, Order) and event.state == "open":
                    placed.append(name)
                if name in placed:
                    await handle()

    updates = client.listen(accounts.account_subject("hung"), accounts.AccountUpdate)
    bots = [
        asyncio.create_task(trade("reading", 1, 0.05, lambda: asyncio.sleep(0.02))),
        asyncio.create_task(trade("waiting", 1, None, lambda: asyncio.sleep(0))),
    ]
    try:
        await until(lambda: len(placed) == 2)
        bots.append(asyncio.create_task(trade("hung", 2, 0.05, asyncio.Event().wait)))
        await until(lambda: "hung" in placed)
        await until_no_orders(client, "hung", 15)
        assert [await order_count(client, name) for name in ("reading", "waiting")] == [1, 1]
    finally:
        for task in bots:
            task.cancel()
        await asyncio.wait(bots)
    ended = await anext(each.order async for each in updates if each.order and not each.order.is_open)
    assert (ended.state, ended.reason) == ("cancelled", "bot_silent")


MISTAKES = {
    "position of an outcome's name": lambda account, book: account.position("Yes"),
    "position of a whole market": lambda account, book: account.position(book),
    "open orders of an outcome's name": lambda account, book: account.open_orders("Yes"),
    "cancel of nothing": lambda account, book: account.cancel(None),
    "cancel all of a slug": lambda account, book: account.cancel_all("market-1"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
async def test_an_argument_that_an_account_does_not_understand_is_an_error(client, name, mistake):
    account, book = await client.account(name), await book_of(client)
    await fill(account, book, ["held"])
    await rest(account, book)
    with pytest.raises((TypeError, ValueError)):
        if inspect.isawaitable(answer := MISTAKES[mistake](account, book)):
            await answer
    assert await order_count(client, name) == 1


@pytest.mark.parametrize("market", ["no-such-market", f"0x{2:064x}"], ids=["slug", "id"])
async def test_a_cancel_that_names_an_unknown_market_is_an_error(client, name, market):
    await rest(await client.account(name), await book_of(client))
    with pytest.raises(RequestError):
        await client.request(accounts.CANCEL, {"account": name, "market": market}, accounts.Cancelling)
    assert await order_count(client, name) == 1


async def test_a_halt_cancels_five_full_ladders_without_costing_the_trader_its_lead(tmp_path):
    async def place_ladder(name):
        account = await client.account(name, cancel_after_secs=None)
        for number in range(480):
            await account.buy(book["Yes"], size=5, price=Decimal(1 + number % 40) / 100)
        await until(lambda: [order.state for order in account.open_orders()] == ["open"] * 480)
        return account

    def changes_of_lead():
        messages = (line["message"] for line in cluster.logs(cluster.running["trader"][0]))
        return [message for message in messages if message in ("taking the lead", "standing by")]

    with cluster_with_trader(tmp_path, {"trader.fill_delay_ms": 250}) as cluster:
        async with trading_client(cluster) as client:
            book = await book_of(client)
            ladders = await asyncio.gather(*(place_ladder(f"ladder-{number}") for number in range(5)))
            before = changes_of_lead()
            assert before[-1] == "taking the lead"
            assert (await client.request(subjects.HALT, None, Switch)).halted
            await until(lambda: not any(account.open_orders() for account in ladders))
            assert [await order_count(client, account.name) for account in ladders] == [0] * 5
        assert changes_of_lead() == before
