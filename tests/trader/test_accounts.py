"""The client's accounts against a trader, on real NATS and Redis. The test plays the feed."""

import asyncio
import signal
import time
from decimal import Decimal

import msgspec
import pytest

from polybus.client import Fill, Gap, Order, RequestError, connect
from polybus.trader.service import run
from polybus.wire import accounts, subjects
from polybus.wire.books import Snapshot, TradeMessage
from polybus.wire.catalogue import MarketReply
from polybus.wire.health import Coverage, Health
from polybus.wire.orders import Switch
from tests.support.arbitrage import View
from tests.support.cluster import running
from tests.support.servers import redis_server
from tests.support.settings import make_settings
from tests.support.waiting import until

encode = msgspec.json.encode
VIEW = View(1, yes={"0.45": "100"}, no={"0.57": "60"})


async def play_feed(nc):
    levels = [book.levels(token) for token, book in VIEW.books.items()]
    replies = {
        f"{subjects.GET_BOOK}.*": Snapshot("sim", VIEW.record.market, 7, 1, "live", 0, 0, 0, levels),
        subjects.GET_MARKET: MarketReply(**msgspec.structs.asdict(VIEW.record)),
    }
    for subject, reply in replies.items():

        async def answer(message, reply=reply):
            await message.respond(encode(reply))

        await nc.subscribe(subject, cb=answer)
    while True:
        await nc.publish(subjects.HEALTH, encode(Health(source="sim", sent_us=0, level=0, coverage=Coverage())))
        await asyncio.sleep(0.1)


@pytest.fixture
def redis():
    with redis_server() as server:
        yield server


@pytest.fixture
async def trader(nats_url, nc, redis, tmp_path):
    values = {"nats_url": nats_url, "redis_url": redis.url, "data_dir": tmp_path, "heartbeat_secs": 60}
    feed = asyncio.create_task(play_feed(nc))
    async with running("trader", make_settings(values | {"trader.fill_delay_ms": 0}), run) as service:
        await until(lambda: service.stats().get("active"))
        yield service
    feed.cancel()


@pytest.fixture
async def client(nats_url, trader):
    async with connect(nats_url, heartbeat_secs=60, timeout=30) as client:
        yield client


async def next_of(events, kind, **fields):
    async for event in events:
        if isinstance(event, kind) and all(getattr(event, name) == value for name, value in fields.items()):
            return event
    raise AssertionError("the stream has ended")


async def test_an_order_s_life(client, nc):
    feed, account = await client.subscribe("market-1"), await client.account("bot", cash=100)
    events, book = feed.events(account), await feed.book()
    order = await account.buy(book["Yes"], size=110, price="0.45", client_id="first")
    assert account.open_orders(book) and not account.open_orders(book["No"])
    assert (await account.buy(book["Yes"], size=110, price="0.45", client_id="first")).id == order.id
    assert (await next_of(events, Fill)).size == account.position(book["Yes"]) == 100

    async def sell_until_filled():
        trade = TradeMessage(
            "sim", "id", book.market, book["No"].token, "No", "0.55", "4", "BUY", time.time_ns() // 10**6, 0
        )
        await nc.publish(subjects.trade(book.record.group, book.market), encode(trade))
        return not account.open_orders()

    await until(sell_until_filled)
    with pytest.raises(RequestError) as refused:
        await account.sell(book["Yes"], size=111, price="0.6")
    await account.cancel(await account.sell(book["Yes"], size=110, price="0.6"))
    await next_of(events, Order, state="cancelled")
    report = await account.report()
    assert (refused.value.code, account.cash, report.marked) == ("not_enough_shares", Decimal("50.5"), Decimal("-1.1"))
    with pytest.raises(ValueError, match="account"):
        await client.account("no.dots")


async def test_orders_are_cancelled_when_their_bot_closes_or_goes_silent_but_not_while_it_lives(client, nats_url):
    book, watcher = (
        await (await client.subscribe("market-1")).book(),
        await client.account("patient", cancel_after_secs=1),
    )
    await watcher.buy(book["Yes"], size=10, price="0.4")
    async with connect(nats_url) as other:
        await (await other.account("closing")).buy(book["Yes"], size=10, price="0.4")
    opening = accounts.OpenAccount(account="silent", cancel_after_secs=2)
    await client.request(accounts.OPEN_ACCOUNT, opening, accounts.AccountReport)
    body = {"account": "silent", "client_id": "1", "market": "market-1", "token": book["Yes"].token}
    await client.request(accounts.PLACE, body | {"side": "BUY", "price": "0.4", "size": 10}, Order)

    async def only_the_living_has_orders():
        found = await client.request(accounts.GET_ACCOUNTS, None, accounts.Accounts)
        return [each.account for each in found.accounts if each.orders] == ["patient"]

    await until(only_the_living_has_orders)


async def test_lost_messages_are_announced_and_their_fills_delivered(client, trader, monkeypatch):
    feed, account = await client.subscribe("market-1"), await client.account("bot")
    events, book, publish = feed.events(account), await feed.book(), trader.requests.publish
    monkeypatch.setattr(
        trader.requests, "publish", lambda subject, body: "account" in subject or publish(subject, body)
    )
    await account.buy(book["Yes"], size=10, price="0.45")
    assert (await next_of(events, Gap)).reason == "account"
    assert (await next_of(events, Fill)).size == 10
    assert (account.position(book["Yes"]), account.open_orders()) == (10, [])


async def test_while_redis_is_frozen_nothing_is_executed_and_halt_answers(client, redis, nc):
    feed, account = await client.subscribe("market-1"), await client.account("bot", cancel_after_secs=None)
    events, book = feed.events(account), await feed.book()
    resting = await account.buy(book["Yes"], size=10, price="0.4")
    await next_of(events, Order, state="open")
    redis.process.send_signal(signal.SIGSTOP)
    try:
        body = {"account": "bot", "client_id": "late", "market": book.market, "token": book["Yes"].token}
        reply = await nc.request(accounts.PLACE, encode(body | {"side": "BUY", "price": "0.45", "size": 10}), 30)
        assert b"could not be stored" in reply.data
        switch = await client.request(subjects.HALT, None, Switch)
    finally:
        redis.process.send_signal(signal.SIGCONT)
    assert (switch.halted, switch.stored) == (True, False)
    assert (await next_of(events, Order, client_id="late", state="rejected")).reason == "timed_out"
    assert (await next_of(events, Order, client_id=resting.client_id, state="cancelled")).reason == "halted"
    assert (await account.report()).fills == []
