"""The ledger across crashes, rivals and a Redis that forgets."""

from pathlib import Path

import msgspec
import pytest
from redis import ConnectionError as RedisConnectionError

from polybus.registry import connect_redis
from polybus.runtime.config import ConfigError
from polybus.runtime.ports import SystemClock
from polybus.trader.ledger_writer import LOST, LedgerWriter
from polybus.trader.store import HISTORY, LEASE, LEDGER, Store
from polybus.trading import Conditions
from polybus.trading.report import report
from polybus.wire.orders import Approved, Executed, LedgerRequest
from tests.support.arbitrage import START_US, event, opportunity
from tests.support.markets import make_market
from tests.support.servers import redis_server
from tests.support.settings import make_settings

GOLDEN = Path(__file__).with_name("ledger-v1.json")


class Unreliable(Store):
    """Can lose a write, or only the answer to it."""

    fault = None

    async def save(self, *args):
        if self.fault == "write":
            raise RedisConnectionError("lost")
        saved = await super().save(*args)
        if self.fault == "answer":
            raise RedisConnectionError("lost")
        return saved


class Member:
    def __init__(self, redis, data_dir, name, sent, leads):
        self.settings = make_settings({"data_dir": data_dir, "trader.history": 5})
        self._term = 1 + int(name.rpartition("-")[2])
        self.store, self.leads = Unreliable(redis, 5), leads
        self.writer = LedgerWriter(self.settings, self.store, name, SystemClock(), self, sent.append)
        self.sync = self.writer.sync

    @property
    def term(self):
        return self._term if self.leads else None

    def supersede(self, term):
        self._term = term + 1

    def offer(self, number):
        conditions = Conditions(0, self.writer.can_store)
        self.writer.desk.consider(opportunity(basket(number)), conditions, START_US)

    def fill(self, number):
        self.writer.desk.advance({view.record.market: view for view in basket(number)}.get, START_US + 250_000)

    async def trade(self, number):
        self.offer(number)
        self.fill(number)
        await self.sync()

    @property
    def report(self):
        return report(self.writer.desk.ledger, self.settings.trader, LedgerRequest(), START_US)


def basket(number):
    return event("no", "0.4", "0.5", name=f"race-{number}", first=10 * number)


@pytest.fixture(scope="module")
def server():
    with redis_server() as server:
        yield server


@pytest.fixture
async def redis(server):
    async with connect_redis(make_settings({"redis_url": server.url})) as redis:
        await redis.flushall()
        yield redis


@pytest.fixture
def sent():
    return []


@pytest.fixture
def start(redis, tmp_path, sent):
    members = []

    async def start(leads=True, host="one"):
        members.append(Member(redis, tmp_path / host, f"trader-{len(members)}", sent, leads))
        await members[-1].sync()
        return members[-1]

    return start


async def test_a_first_start_is_not_halted_and_a_restart_finds_everything(start):
    first = await start()
    assert first.writer.active and not first.report.halted
    for number in range(1, 5):
        await first.trade(number)
    second = await start()
    assert second.report == first.report
    assert (second.report.worst_case, len(second.report.orders)) == ("40", 5)


@pytest.mark.parametrize("fault", ["write", "answer"])
@pytest.mark.parametrize("stage", ["approval", "fill"])
@pytest.mark.parametrize("crash", [True, False])
async def test_nothing_is_counted_or_announced_twice(start, sent, fault, stage, crash):
    member = await start()
    member.offer(1)
    if stage == "fill":
        await member.sync()
        member.fill(1)
    announced = len(sent)
    member.store.fault = fault
    await member.sync()
    assert len(sent) == announced
    member.store.fault = None
    member = await start() if crash else member
    await member.sync()
    await member.trade(1)
    final = (await start()).report
    assert (final.counts["approved"], final.counts["filled"], final.open_cost) == (1, 1, "90")
    assert [type(each) for each in final.orders] == [Executed, Approved]
    assert len(sent) == len(set(map(type, sent))) == 2 - (crash and fault == "answer")


async def test_without_redis_opportunities_are_rejected_at_once(start, sent):
    member = await start()
    member.store.fault = "write"
    member.writer.desk.resume()
    await member.sync()
    member.offer(1)
    assert [each.reason for each in sent] == ["ledger_unavailable"]


async def test_a_deposed_leader_that_has_not_noticed_stores_and_announces_nothing(start, sent, redis):
    old, new = await start(), await start()
    await new.trade(1)
    stored = await redis.hgetall(LEDGER)
    for number in (2, 3):
        await old.trade(number)
    assert len(sent) == 2 and await redis.hgetall(LEDGER) == stored and not old.writer.active


async def test_a_deposed_leader_goes_on_in_a_new_term_once_its_successor_has_stopped(start, redis):
    old, new = await start(), await start()
    await new.trade(1)
    await redis.delete(LEASE)
    await old.sync()
    assert old.writer.active and old.term > new.term and old.report.open_cost == "90"


async def test_a_write_over_a_ledger_that_has_moved_on_is_refused(start):
    member = await start()
    head, ledger = await member.store.load()
    await member.trade(1)
    assert not await member.store.save(ledger, head, head._replace(writer="late"), 0)


async def test_the_leader_puts_a_lost_ledger_back(start, redis):
    member = await start()
    await member.trade(1)
    await redis.flushall()
    await member.sync()
    assert (await start()).report == member.report
    assert (member.report.halted, len(member.report.orders)) == (False, 2)


async def test_lost_state_means_halted(start, redis):
    await (await start()).trade(1)
    await redis.flushall()
    assert (await start()).report.halt_reason == LOST
    assert (await start()).report.halt_reason == LOST


async def test_redis_returning_with_an_old_ledger_means_halted(start, redis):
    member = await start()
    old = await redis.dump(LEDGER)
    await member.trade(1)
    await redis.restore(LEDGER, 0, old, replace=True)
    assert (await start()).report.halt_reason == LOST


async def test_a_standby_puts_its_copy_back_and_halts(start, redis):
    leader, standby = await start(), await start(leads=False, host="two")
    await leader.trade(1)
    await standby.sync()
    assert not standby.writer.active
    await redis.flushall()
    standby.leads = True
    await standby.sync()
    found = (await start(host="three")).report
    assert (found.open_cost, found.halt_reason) == ("90", LOST)


async def test_a_halt_left_in_redis_is_obeyed_once(start):
    member = await start()
    await member.store.request_halt("from afar")
    await member.sync()
    assert (await start(leads=False)).report.halt_reason == "from afar"
    member.writer.desk.resume()
    await member.sync()
    assert not (await start()).report.halted


async def test_no_approval_is_published_after_a_halt(start, sent):
    member = await start()
    await member.store.request_halt("from afar")
    member.offer(1)
    await member.sync()
    assert sent == []


@pytest.mark.parametrize(("field", "value"), [("version", "2"), ("state", "{"), ("revision", "x")])
async def test_a_ledger_that_cannot_be_read_stops_the_start_and_is_left_alone(start, redis, field, value):
    await start()
    await redis.hset(LEDGER, field, value)
    before = await redis.hgetall(LEDGER)
    with pytest.raises(ConfigError, match="cannot read the ledger"):
        await start()
    assert await redis.hgetall(LEDGER) == before


async def test_a_data_dir_that_cannot_be_written_is_an_alert(start, tmp_path):
    (tmp_path / "one").write_text("a file")
    member = await start()
    assert "data_dir" in member.writer.marker.problem
    assert not member.report.halted


async def test_version_1_is_still_read(start, redis):
    golden = msgspec.json.decode(GOLDEN.read_bytes())
    await redis.hset(LEDGER, mapping=golden["ledger"] | {"state": msgspec.json.encode(golden["ledger"]["state"])})
    await redis.zadd(HISTORY, {msgspec.json.encode(entry): entry[0] for entry in golden["history"]})
    member = await start()
    member.fill(2)
    found = member.report
    assert (found.halt_reason, found.realised, found.open_cost, found.worst_case) == ("lunch", "-40", "140", "20")
    assert len(found.orders) == 5


@pytest.mark.parametrize("digits", [62, 64])
async def test_a_stored_position_in_a_split_market_settles_under_either_spelling(redis, start, digits):
    golden, market = msgspec.json.decode(GOLDEN.read_bytes())["ledger"], "0x01" + "a" * 60 + "00"
    golden["state"]["holdings"]["race-1"]["lots"]["1102"] |= {"ended": True, "market": market[: 2 + digits]}
    await redis.hset(LEDGER, mapping=golden | {"state": msgspec.json.encode(golden["state"])})
    member = await start()
    member.writer.desk.resolve(make_market(11, market=market).with_result(("0.5", "0.5"), final=True), START_US)
    assert (member.report.positions, member.report.realised) == ([], "-40")
    assert [(each.cost, each.payout) for each in member.report.orders] == [("50", "50")]
