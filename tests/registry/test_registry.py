import asyncio
import json
import random
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from polybus.exchange.catalogue import Observed
from polybus.registry import Registry, connect_redis, table
from polybus.registry.plan import revised
from polybus.registry.records import Assignment, Budget, Candidate, CatalogueSummary, Follow
from polybus.runtime.messages.plan import Plan
from tests.support.listings import by_id, make_candidate, make_listing, market_id
from tests.support.markets import make_market
from tests.support.servers import redis_server
from tests.support.settings import make_settings
from tests.support.waiting import until


@pytest.fixture
def server():
    with redis_server() as server:
        yield server


@pytest.fixture
async def redis(server):
    async with connect_redis(make_settings({"redis_url": server.url})) as redis:
        yield redis


@pytest.fixture
async def plans(redis):
    """Every plan that a watcher has been given."""
    seen = []

    async def watch():
        stored = Registry(redis).plan
        async for changed in stored.watch(restore=True):
            if changed or not seen:
                seen.append(revised(seen[-1] if seen else Plan(), stored, changed))

    task = asyncio.create_task(watch())
    yield seen
    assert not task.done()
    task.cancel()


def plan_of(shards, **fields):
    return {market_id(number): Assignment(make_market(number), shard, **fields) for number, shard in shards.items()}


def ids(found):
    return [each.record.market for each in found]


async def test_looks_up_by_token_market_event_shard_status_and_end_date(redis):
    registry = Registry(redis)
    candidates = [
        make_candidate(1, event="a b", end_ms=3000),
        make_candidate(2, event="a b", end_ms=1000),
        make_candidate(3, event="a", end_ms=20_000),
        make_candidate(4, None, state="closed"),
        make_candidate(5, None, state="listed"),
    ]
    await registry.candidates.write(by_id(candidates))
    await registry.plan.write(plan_of({1: 1, 3: 10, 4: None}))

    assert await registry.by_token("102") == (make_market(1), 1)
    assert await registry.by_token("10") is None
    assert (await registry.market(market_id(1))).state == "subscribed"
    assert (await registry.market(market_id(4))).state == "closed"
    assert await registry.market("0xnone") is None
    assert ids(await registry.by_event("a b")) == [market_id(1), market_id(2)]
    assert ids(await registry.by_event("a")) == [market_id(3)]
    assert ids(await registry.by_shard(1)) == [market_id(1)]
    assert ids(await registry.by_status("subscribed")) == [market_id(1), market_id(3)]
    assert ids(await registry.by_status("pending")) == [market_id(2)]
    assert ids(await registry.by_status("closed")) == [market_id(4)]
    assert ids(await registry.ending(1000, 3000)) == [market_id(2), market_id(1)]


async def test_indexes_agree_for_100_readers_while_10_000_markets_are_reassigned(redis):
    registry, rng, count, shards = Registry(redis), random.Random(1), 10_000, 100
    rows = plan_of({number: number % shards for number in range(count)})
    assert await registry.candidates.write(by_id(make_candidate(number) for number in range(count)))
    assert await registry.plan.write(rows)

    async def swap_forever():
        while True:
            for _ in range(20):
                one, other = (market_id(rng.randrange(count)) for _ in range(2))
                first, second = rows[one], rows[other]
                rows[one], rows[other] = replace(first, shard=second.shard), replace(second, shard=first.shard)
            assert await registry.plan.write(rows)

    async def read(number):
        versions = set()
        while len(versions) < 3:
            versions.add(registry.plan.version)
            found = await registry.by_shard(number)
            assert len(found) == count // shards  # half a swap would show as one too many or too few
            assert {each.shard for each in found} == {number}
            assert (await registry.by_token(f"{number}01")).record.market == market_id(number)

    writer = asyncio.create_task(swap_forever())
    await asyncio.gather(*map(read, range(100)))
    assert not writer.done()
    writer.cancel()
    assert len(set(ids(await registry.by_status("subscribed")))) == count


async def test_a_watcher_gets_each_change_and_keeps_unchanged_records(redis, plans):
    writer = Registry(redis).plan
    await writer.write(plan_of({1: 0, 2: 0, 3: 0}))
    await until(lambda: plans)
    await redis.config_resetstat()
    await writer.write(header=Budget(limited_by="load"))
    await writer.write(plan_of({1: 1, 2: None}) | plan_of({4: 0}, followed=True))
    await until(lambda: len(plans) > 1)

    first, second = plans
    assert second.shard_of == {market_id(1): 1, market_id(4): 0}
    assert (second.followed, second.closed) == ({market_id(4)}, {market_id(2)})
    assert second.markets[market_id(1)] is first.markets[market_id(1)]
    assert second.version > first.version
    assert len(first.markets) == 3
    assert "cmdstat_hgetall" not in await redis.info("commandstats")


async def test_a_reader_that_missed_more_than_the_log_holds_reads_everything(redis):
    writer, reader = Registry(redis).plan, Registry(redis).plan
    await writer.write(plan_of({0: 0}))
    await reader.read()
    for number in range(1, table.LOG_ENTRIES + 5):
        await writer.write(plan_of(dict.fromkeys(range(1, number + 1), 0)))
    assert market_id(0) in await reader.read()
    assert reader.rows == writer.rows


async def test_an_emptied_redis_is_refilled_by_a_reader_and_changes_no_plan(server, redis, plans):
    writer = Registry(redis).plan
    await writer.write(rows := plan_of({1: 0, 2: 1}))
    await until(lambda: plans)
    server.kill()
    assert not await writer.write(plan_of({1: 0}))
    assert writer.rows == rows
    server.start()

    newcomer = Registry(redis)
    await until(newcomer.plan.read)
    assert newcomer.plan.rows == rows
    assert ids(await newcomer.by_shard(1)) == [market_id(2)]
    assert len(plans) == 1
    assert await writer.write(plan_of({1: 0}))
    await until(lambda: len(plans[-1].markets) == 1)


async def test_a_redis_restored_from_an_old_copy_takes_no_reader_back(redis, monkeypatch):
    writer, reader = Registry(redis).plan, Registry(redis).plan
    await writer.write(plan_of({1: 0}))
    saved = {key: await redis.dump(key) for key in await redis.keys()}
    await writer.write(plan_of({1: 0, 2: 0}))
    await reader.read()

    async def roll_back():
        await redis.flushall()
        for key, value in saved.items():
            await redis.restore(key, 0, value)

    await roll_back()
    assert await reader.read() is None
    assert await writer.write()
    assert await reader.read() == set()
    assert len(await Registry(redis).by_shard(0)) == 2

    await roll_back()  # with no writer to mend it, all must in the end agree on what Redis has
    monkeypatch.setattr(table, "OLDER_SECS", -1)
    assert await reader.read() == {market_id(2)}


async def test_an_unreadable_table_is_ignored_and_overwritten(redis):
    await Registry(redis).plan.write(plan_of({1: 0}))
    successor = Registry(redis).plan
    await redis.hset(successor.rows_key, market_id(1), "{broken")
    assert await successor.read() is None
    assert await successor.write(plan_of({2: 0}))
    assert ids(await Registry(redis).by_status("subscribed")) == [market_id(2)]


async def test_nothing_is_left_behind_as_markets_come_and_go(redis):
    candidates = Registry(redis).candidates
    for start in range(0, 500, 5):
        await candidates.write(by_id(make_candidate(n, end_ms=start) for n in range(start, start + 10)))
    assert await redis.hlen(candidates.rows_key) == 10
    assert await redis.zcard(candidates.index_key) == 10 * 5  # two tokens, event, end date and status
    await candidates.write({})
    assert [await redis.xlen(key) for key in sorted(await redis.keys())] == [1, table.LOG_ENTRIES]


async def test_a_watcher_outlasts_the_time_out_of_an_idle_connection(server, monkeypatch, caplog):
    monkeypatch.setattr(table, "BLOCK_MS", 10)
    async with connect_redis(make_settings({"redis_url": server.url})) as redis:
        watching = asyncio.ensure_future(anext(Registry(redis).plan.watch()))

        async def waited_often():
            return (await redis.info("commandstats")).get("cmdstat_xread", {}).get("calls", 0) > 5

        await until(waited_often)
        assert not watching.done()
        await Registry(redis).plan.write(plan_of({1: 0}))
        assert await watching == {market_id(1)}
    assert "waiting for Redis" not in caplog.text


async def test_a_second_outage_after_a_long_one_is_logged(server, redis, caplog):
    stored = Registry(redis).plan
    server.kill()
    for _ in range(40):
        await stored.read()
    server.start()
    await until(stored.write)
    caplog.clear()
    server.kill()
    await stored.read()
    assert caplog.messages == ["waiting for Redis"]


async def test_a_connection_that_drops_after_watch_is_an_outage_and_no_contention(server, redis, monkeypatch):
    stored = Registry(redis).plan
    assert await stored.write(plan_of({1: 0}))
    put = stored._put
    monkeypatch.setattr(stored, "_put", lambda *args: server.kill() or put(*args))
    assert not await stored.write(plan_of({2: 0})) and stored.reachable_since is None


SAMPLES = {
    "candidate": Candidate(make_listing(1, basket="0xb"), 0.5, True, Observed(2.5, 1), 7, True),
    "survey": CatalogueSummary("v", "f", "sim", 10, 5, ("btc-updown-5m",)),
    "follow": Follow("series", "btc-updown-5m", "bot", "btc-up-or-down-5m", "sim", 9),
    "assignment": Assignment(make_market(1), 2, True),
    "budget": Budget("v", "load", 100, frozenset({"0xb"}), 5),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_reads_format_1(name):
    stored = json.loads(Path(__file__).with_name("format-1.json").read_text())
    assert msgspec.convert(stored[name], type(SAMPLES[name])) == SAMPLES[name]
