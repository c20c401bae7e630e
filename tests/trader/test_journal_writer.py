"""The journal across crashes, rivals and a Redis that forgets."""

from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from redis import ConnectionError as RedisConnectionError

from polybus.history.store import History
from polybus.registry import connect_redis
from polybus.runtime.config import ConfigError
from polybus.runtime.config.trading import TraderSettings
from polybus.trader import journal_writer
from polybus.trader.journal_writer import LOST
from polybus.trader.store import HISTORY_V1, JOURNAL, LEASE, LEDGER, Marker, Store
from polybus.trading.report import account_report, ledger_report
from polybus.trading.settings import TradingSettings
from polybus.wire.accounts import PlaceOrder
from polybus.wire.errors import RequestError
from polybus.wire.history import HistoryRequest
from polybus.wire.orders import Approved, Executed, LedgerRequest
from tests.support.arbitrage import event
from tests.support.markets import make_market
from tests.support.servers import redis_server
from tests.support.settings import make_settings
from tests.support.trading import FakeExecutor, Harness, live_settings

SAMPLES = Path(__file__).parent


class Unreliable(Store):
    """Can lose a write, or only the answer to it."""

    fault = None

    async def write(self, *args):
        if self.fault == "write":
            raise RedisConnectionError("lost")
        written = await super().write(*args)
        if self.fault == "answer":
            raise RedisConnectionError("lost")
        return written


class Member(Harness):
    def __init__(self, redis, data_dir, number, sent, leads):
        super().__init__(*(view for each in range(1, 5) for view in basket(each)), history=5)
        self.sent, self.stores, self.leading, self._term = sent, False, leads, 1 + number
        self.store, self.marker = Unreliable(redis, 5), Marker(data_dir)
        self.writer = journal_writer.JournalWriter(self.store, self.marker, f"trader-{number}", self, self, self)

    @property
    def term(self):
        return self._term if self.leading else None

    def supersede(self, term):
        self._term = term + 1

    def now(self):
        return 0

    def wall_us(self):
        return self.at_us

    def wake(self):
        pass

    def conditions(self):
        return self.health._replace(can_store=self.writer.can_store)

    async def sync(self):
        await self.writer.sync()
        self.ledgers = self.writer.journals.ledgers
        if self.writer.system:
            self.commit()

    async def trade(self, number):
        self.offer(basket(number))
        await self.sync()
        self.wait()
        await self.sync()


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
        members.append(Member(redis, tmp_path / host, len(members), sent, leads))
        await members[-1].sync()
        return members[-1]

    return start


@pytest.mark.parametrize("snapshot_entries", [5, 10_000])
async def test_a_restart_and_a_standby_find_everything(start, redis, monkeypatch, snapshot_entries):
    monkeypatch.setattr(journal_writer, "SNAPSHOT_ENTRIES", snapshot_entries)
    first, standby = await start(), await start(leads=False)
    assert first.writer.system and not first.report().halted
    for number in range(1, 5):
        await first.trade(number)
        await standby.sync()
    assert (await redis.llen(JOURNAL) > 20) == (snapshot_entries > 5)
    second = await start()
    assert second.ledgers.snapshot == standby.ledgers.snapshot == first.ledgers.snapshot
    assert (second.report().worst_case, len(second.report().orders)) == ("40", 5)


@pytest.mark.parametrize("fault", ["write", "answer"])
@pytest.mark.parametrize("stage", ["approval", "fill"])
@pytest.mark.parametrize("crash", [True, False])
async def test_nothing_is_counted_or_announced_twice(start, sent, fault, stage, crash):
    member = await start()
    member.offer(basket(1))
    if stage == "fill":
        await member.sync()
        member.wait()
    announced, member.store.fault = len(sent), fault
    await member.sync()
    assert len(sent) == announced and (stage == "fill" or not member.system.paper_executor.markets)
    member.store.fault = None
    member = await start() if crash else member
    await member.sync()
    member.wait()
    await member.sync()
    final = (await start()).report()
    filled = not crash or (fault, stage) == ("answer", "fill")
    lost = crash and (fault, stage) == ("write", "approval")
    assert (final.counts["filled"], final.open_cost) == ((1, "90") if filled else (0, "0"))
    assert [type(each) for each in final.orders] == ([] if lost else [Executed, Approved])
    assert len(sent) == len(set(map(type, sent)))


async def test_without_redis_opportunities_are_rejected_at_once(start, sent):
    member = await start()
    member.store.fault = "write"
    await member.sync()
    assert member.offer(basket(1)).reason == "ledger_unavailable"


async def test_an_approval_that_is_stored_late_is_neither_published_nor_executed(start, sent):
    member = await start()
    member.consider(member.found(basket(1)))
    member.at_us += 8_000_000
    for _ in range(2):
        await member.sync()
    assert [(each.result, each.fills[0].reason) for each in sent] == [("killed", "timed_out")]


async def test_a_deposed_leader_that_has_not_noticed_stores_sends_and_announces_nothing(start, sent, redis):
    old, new = await start(), await start()
    await new.trade(1)
    stored = await redis.dump(LEDGER), await redis.dump(JOURNAL)
    old.offer(basket(2))
    for _ in range(3):
        await old.sync()
    assert len(sent) == 2 and (await redis.dump(LEDGER), await redis.dump(JOURNAL)) == stored
    assert not old.writer.system and not old.system.paper_executor.markets


async def test_a_deposed_leader_goes_on_in_a_new_term_once_its_successor_has_stopped(start, redis):
    old, new = await start(), await start()
    await new.trade(1)
    await redis.delete(LEASE)
    for _ in range(2):
        await old.sync()
    assert old.writer.system and old.term > new.term and old.report().open_cost == "90"


async def test_the_leader_puts_a_lost_journal_back_and_halts(start, redis):
    member = await start()
    await member.trade(1)
    await redis.flushall()
    for _ in range(2):
        await member.sync()
    found = (await start(host="two")).report()
    assert (found.open_cost, found.halt_reason, len(found.orders)) == ("90", LOST, 2)


async def test_lost_state_means_halted(start, redis):
    await (await start()).trade(1)
    await redis.flushall()
    assert (await start()).report().halt_reason == LOST
    assert (await start()).report().halt_reason == LOST


async def test_redis_returning_with_an_older_journal_means_halted(start, redis):
    member = await start()
    old = await redis.dump(LEDGER)
    await member.trade(1)
    await redis.restore(LEDGER, 0, old, replace=True)
    await redis.delete(JOURNAL)
    assert (await start()).report().halt_reason == LOST


async def test_a_standby_puts_its_copy_back_and_halts(start, redis):
    leader, standby = await start(), await start(leads=False, host="two")
    await leader.trade(1)
    await standby.sync()
    assert not standby.writer.system
    await redis.flushall()
    standby.leading = True
    await standby.sync()
    found = (await start(host="three")).report()
    assert (found.open_cost, found.halt_reason) == ("90", LOST)


async def test_a_halt_left_in_redis_is_obeyed_once(start):
    member = await start()
    await member.store.request_halt("from afar")
    for _ in range(2):
        await member.sync()
    assert (await start(leads=False)).report().halt_reason == "from afar"
    member.system.resume()
    await member.sync()
    assert not (await start()).report().halted


async def test_a_halt_of_one_account_that_was_left_in_redis_is_obeyed_once(start):
    member = await start()
    member.open("bot").open("other")
    await member.store.request_halt("from afar", "bot")
    for _ in range(2):
        await member.sync()
    assert [member.account(name).halt_reason for name in ("bot", "other")] == ["from afar", None]
    member.system.resume("bot")
    await member.sync()
    assert (await start()).account().halt_reason is None


async def test_no_approval_is_published_and_no_leg_sent_after_a_halt(start, sent):
    member = await start()
    await member.store.request_halt("from afar")
    member.consider(member.found(basket(1)))
    await member.sync()
    assert sent == [] and not member.system.paper_executor.markets


@pytest.mark.parametrize(("field", "value"), [("version", "4"), ("state", "{"), ("revision", "x")])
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
    assert "data_dir" in member.marker.problem
    assert not member.report().halted


async def put_back(redis, sample):
    await redis.hset(LEDGER, mapping=sample["ledger"] | {"state": msgspec.json.encode(sample["ledger"]["state"])})
    for entry in sample.get("history", ()):
        await redis.zadd(HISTORY_V1, {msgspec.json.encode(entry): entry[0]})
    for entry in sample.get("journal", ()):
        await redis.rpush(JOURNAL, msgspec.json.encode(entry))


def sample(version):
    return msgspec.json.decode((SAMPLES / f"ledger-v{version}.json").read_bytes())


async def test_version_1_migrates(start, redis, tmp_path):
    await put_back(redis, sample(1))
    (tmp_path / "one").mkdir()
    (tmp_path / "one/trader-ledger-exists").write_text("1\n")
    before = (await start(leads=False)).report()
    assert (before.halt_reason, before.realised, before.open_cost, before.worst_case) == ("lunch", "-40", "50", "10")
    assert len(before.orders) == 5 and await redis.hget(LEDGER, "version") == b"1"
    await (await start()).sync()
    member = await start()
    after = member.report()
    assert (after.positions, after.orders[1:], after.halt_reason) == (before.positions, before.orders[:4], "lunch")
    assert (after.orders[0].result, after.counts["approved"], len(member.ledgers.liquidity.used)) == ("killed", 2, 1)
    assert await redis.hget(LEDGER, "version") == b"3" and not await redis.exists(HISTORY_V1)


async def test_version_2_is_read(start, redis):
    await put_back(redis, sample(2))
    member = await start(leads=False)
    account = (await start()).account()
    assert (account.cash, [order.filled for order in account.orders], member.report().open_cost) == (9960, [100], "180")


class MigratingMember(Member):
    """With the limits under which the sample with live accounts was made."""

    def __init__(self, redis, data_dir, number, leads):
        super().__init__(redis, data_dir, number, [], leads)
        expected = sample("2-live")["expected"]
        self.at_us, self.store, self.venue = expected["at_us"], Unreliable(redis, 1000), FakeExecutor()
        self.trader = TraderSettings(**expected["limits"]["paper"])
        names = [name for name, each in expected["accounts"].items() if each["mode"] == "live"]
        self.live = live_settings(names, ["no_basket"], **expected["limits"]["live"])
        self.writer = journal_writer.JournalWriter(self.store, self.marker, f"trader-{number}", self, self, self)


def as_released(report, released):
    """Only the fields that version 2 had, as JSON."""

    def cut(new, old):
        if isinstance(old, dict):
            return {name: cut(new[name], value) for name, value in old.items()}
        if isinstance(old, list):
            return [cut(*pair) for pair in zip(new, old, strict=True)]
        return new

    return cut(msgspec.json.decode(msgspec.json.encode(report)), released)


@pytest.mark.parametrize("killed", [None, "write", "answer"])
async def test_version_2_with_live_accounts_migrates_whole_even_if_the_trader_is_killed(redis, tmp_path, killed):
    await put_back(redis, stored := sample("2-live"))
    if killed:
        first = MigratingMember(redis, tmp_path, 1, leads=True)
        first.store.fault = killed
        await first.writer.sync()
        assert await redis.hget(LEDGER, "version") == (b"2" if killed == "write" else b"3")
    reader = MigratingMember(redis, tmp_path, 2, leads=False)
    await reader.writer.sync()
    ledgers = reader.writer.journals.ledgers
    settings = TradingSettings(reader.trader, reader.live)
    for mode, released in stored["expected"]["ledgers"].items():
        report = ledger_report(ledgers, settings, LedgerRequest(1000, mode=mode))
        same = {name: value for name, value in released.items() if name not in ("at_risk", "daily_loss")}
        assert as_released(report, same) == same
        assert Decimal(report.daily_loss) >= Decimal(released["daily_loss"])

    member = MigratingMember(redis, tmp_path, 3, leads=True)
    member.start_system = lambda journals: None  # to see the accounts before a leader has done anything
    await member.writer.sync()
    assert await redis.hget(LEDGER, "version") == b"3" and not await redis.exists(JOURNAL)
    ledgers = (await member.store.load()).ledgers
    for name, released in stored["expected"]["accounts"].items():
        ledger = ledgers.of[released["mode"]]
        engine = SimpleNamespace(ledger=ledger, limits=ledger.exposures, settings=settings.of[released["mode"]])
        report = account_report(engine, name, lambda market, token: None, 200)
        # The strategies get their budget from the first leader, and unconfirmed proceeds are no longer available.
        left_out = {"available", *(["cash"] if name.startswith("strategies") else [])}
        same = {field: value for field, value in released.items() if field not in left_out}
        assert as_released(report, same) == same


async def test_after_the_migration_retries_place_nothing_and_every_known_fill_goes_to_the_history(redis, tmp_path):
    await put_back(redis, stored := sample("2-live"))
    member = MigratingMember(redis, tmp_path, 1, leads=True)
    await member.sync()
    for kind, requests in stored["requests"].items():
        for request in requests:
            batch = msgspec.convert(request, PlaceOrder).as_batch()
            engine = member.system.engine_of(batch.account)
            if kind == "retired":
                with pytest.raises(RequestError, match="has been used"):
                    engine.repeat_of(batch)
            else:
                assert engine.repeat_of(batch)[0].client_id == request["client_id"]

    accounts = stored["expected"]["accounts"]
    history = History(None)
    history.write([row for ledger in member.ledgers.of.values() for row in ledger.state.unarchived])
    rows = history.page(HistoryRequest()).rows
    assert sorted(row.id for row in rows) == sorted(
        {fill["id"] for each in accounts.values() for fill in each["fills"]}
    )
    assert {row.status for row in rows} == {"matched", "confirmed", "failed"}

    live_open = {
        f"{name}/{order['client_id']}"
        for name, each in accounts.items()
        if each["mode"] == "live"
        for order in each["orders"]
    }
    assert {each.order.id for each in member.venue.inherited if each.order.is_open} == live_open
    assert member.venue.submitted == [] and len(member.ledgers.baskets.state.baskets) == 2
    assert min(member.account(name).cash for name in accounts) > 0


@pytest.mark.parametrize("digits", [62, 64])
async def test_a_stored_position_in_a_split_market_settles_under_either_spelling(redis, start, digits):
    stored, market = sample(1), "0x01" + "a" * 60 + "00"
    stored["ledger"]["state"]["holdings"]["race-1"]["lots"]["1102"] |= {"ended": True, "market": market[: 2 + digits]}
    await put_back(redis, stored)
    member = await start()
    member.settle(make_market(11, market=market).with_result(("0.5", "0.5"), final=True))
    found = member.report()
    assert (found.positions, found.realised, found.orders[0].cost, found.orders[0].payout) == ([], "-40", "50", "50")
