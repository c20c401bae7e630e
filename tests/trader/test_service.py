"""The trader on a real bus, with the test playing the worker and the governor."""

import asyncio
import time
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from polybus.cli.ledger import _all_pages
from polybus.cli.main import app
from polybus.cli.terminal import CommandError
from polybus.client import RequestError, connect
from polybus.runtime.cluster.membership import TICK_SECS
from polybus.trader.markets import KEEP_SECS
from polybus.trader.service import run
from polybus.wire import subjects
from polybus.wire.books import Levels, Snapshot, Update
from polybus.wire.errors import Failure
from polybus.wire.health import Coverage, Health
from polybus.wire.market import Lifecycle
from polybus.wire.orders import GET_LEDGER, LedgerReport, LedgerRequest, OrderMessage, Switch
from tests.support.arbitrage import event, opportunity
from tests.support.cluster import running
from tests.support.servers import redis_server
from tests.support.settings import environment, make_settings
from tests.support.trading import Harness
from tests.support.waiting import until

encode = msgspec.json.encode


class Stage:
    def __init__(self, nc, service):
        self.nc, self.service, self.heard, self.views = nc, service, [], {}
        self.most_books = 0

    async def open(self):
        await self.nc.subscribe(subjects.order(), cb=self.hear)
        await self.nc.subscribe(f"{subjects.GET_BOOK}.*", cb=self.answer)
        return self

    async def hear(self, message):
        self.heard.append(msgspec.json.decode(message.data, type=OrderMessage))

    async def answer(self, message):
        self.most_books = max(self.most_books, self.service.stats()["books"])
        if view := self.views.get(message.subject.rpartition(".")[2]):
            levels = [book.levels(token) for token, book in view.books.items()]
            await message.respond(encode(Snapshot("sim", view.record.market, 7, view.seq, "live", 0, 0, 0, levels)))
        else:
            await message.respond(encode(Failure("dropped", "not_subscribed")))

    async def offer(self, number, level=0, served=2, messages=1):
        """Returns what the trader says to it."""
        views, before = event("no", "0.4", "0.5", name=f"race-{number}", first=10 * number), len(self.heard)
        self.views |= {view.record.market: view for view in views[:served]}
        if level is not None:
            await self.nc.publish(
                subjects.HEALTH, encode(Health(source="sim", sent_us=0, level=level, coverage=Coverage()))
            )
        found = opportunity(views, time.time_ns() // 1000, ttl_ms=60_000)
        for payload in (b"{", encode(replace(found, id="replayed", source="replay")), encode(found), encode(found)):
            await self.nc.publish(subjects.arb(found.group), payload)
        await until(lambda: len(self.heard) >= before + messages)
        return self.heard[-1]

    async def empty_books(self):
        for market, view in self.views.items():
            gone = [
                Levels(token, [(price, "0") for price in book.bids], [(price, "0") for price in book.asks])
                for token, book in view.books.items()
            ]
            update = Update("sim", market, 7, view.seq + 1, "live", 0, 0, 0, gone)
            await self.nc.publish(subjects.book(view.record.group, market), encode(update))


async def test_the_trader_on_the_bus(nats_url, nc, tmp_path):
    with redis_server() as redis:
        values = {"nats_url": nats_url, "redis_url": redis.url, "data_dir": tmp_path, "heartbeat_secs": 60}
        # The trader reviews its markets while each basket is under way, and must keep them once it has filled.
        settings = make_settings(values | {"trader.fill_delay_ms": int(2000 * TICK_SECS)})
        async with running("trader", settings, run) as service, connect(nats_url, timeout=30) as client:
            stage = await Stage(nc, service).open()
            assert not (await client.request(GET_LEDGER, None, LedgerReport)).halted
            assert (await stage.offer(1, level=None)).reason == "health_unknown"
            assert (await stage.offer(2, level=3)).reason == "degraded"
            assert service.stats()["books"] == 0

            assert (await stage.offer(3, messages=2)).result == "filled"
            assert [fill.reason for fill in (await stage.offer(4, served=1, messages=2)).fills] == ["not_live"] * 2
            assert stage.most_books == 4, "the markets of the basket that filled are still watched"
            await until(lambda: service.stats()["books"] == 2)
            await stage.empty_books()
            await until(lambda: service.stats()["books"] == 0, KEEP_SECS / 2)
            assert b'polybus_trader_dollars{kind="open_cost"} 90.0' in service.metrics.render()

            split = replace(stage.views[stage.heard[-3].fills[0].market].record, state="resolved")
            news = Lifecycle(type="resolved", source="sim", market=split.market, sent_us=0, record=split)
            await nc.publish(subjects.lifecycle(split.group, split.market), encode(news))
            await nc.flush()
            shown = await asyncio.to_thread(CliRunner().invoke, app, ["ledger"], env=environment(values))
            assert shown.stdout.count("ended, not final") == 1 and "result is final" in shown.stdout

            for subject, body in ((subjects.HALT, {"reason": "x" * 201}), (GET_LEDGER, {"orders": -1})):
                with pytest.raises(RequestError, match="cannot read the request"):
                    await client.request(subject, body, Switch)

            redis.kill()
            await until(service.not_ready)
            assert (await stage.offer(5)).reason == "ledger_unavailable"
            halted = await client.request(subjects.HALT, None, Switch)
            assert (halted.halted, halted.reason, halted.stored) == (True, "halted by request", False)
            assert b"not resumed" in (await nc.request(subjects.RESUME, timeout=30)).data
            redis.start()
            await until(lambda: not service.not_ready())
            assert (await stage.offer(6)).reason == "halted"
            assert not (await client.request(subjects.RESUME, None, Switch)).halted
            assert (await stage.offer(7, messages=2)).result == "filled"
            assert len(stage.heard) == 10

            # Cut off, it forgets the books whose changes it misses, and fills against fresh ones when it is back.
            await until(lambda: service.stats()["books"] == 2)
            service.bus.reconnect()
            await until(lambda: (service.stats()["active"], service.stats()["books"]) == (False, 0))
            await until(lambda: service.stats()["active"])
            assert (await stage.offer(8, messages=2)).result == "filled"

            # A resume waits for Redis, and must not undo a halt that came after it.
            await asyncio.gather(*(client.request(each, None, Switch) for each in (subjects.RESUME, subjects.HALT)))
            assert service.stats()["switch"].halted


async def test_the_commands_work_from_redis_when_nats_is_down(redis_url, monkeypatch):
    def invoke(*args, url=redis_url):
        return CliRunner().invoke(app, args, env=environment({"redis_url": url}))

    monkeypatch.setattr("polybus.cli.stored.ASK_SECS", 0.1)
    assert "Trading is halted: lunch" in (await asyncio.to_thread(invoke, "halt", "lunch")).stdout
    shown = await asyncio.to_thread(invoke, "ledger", "--json")
    assert msgspec.json.decode(shown.stdout, type=LedgerReport).halt_reason == "lunch"
    failed = await asyncio.to_thread(invoke, "halt", url="redis://127.0.0.1:9")
    assert isinstance(failed.exception, CommandError) and "Redis failed too" in str(failed.exception)


@pytest.mark.parametrize("orders", [0, 7, 5000])
async def test_the_ledger_command_gathers_every_page(orders):
    trader = Harness(history=100)
    for number in range(1, 21):
        trader.trade(event("no", "0.4", "0.5", name=f"race-{number}", first=10 * number))

    async def request(subject, body, reply):
        return trader.report(9000, **msgspec.structs.asdict(body))

    whole, expected = (
        await _all_pages(SimpleNamespace(request=request), LedgerRequest(orders)),
        trader.report(orders=orders),
    )
    assert (whole.orders, whole.positions) == (expected.orders, expected.positions)
