import asyncio

from polybus.registry import Registry, connect_redis
from polybus.registry.leadership import Leadership
from tests.support.cluster import running
from tests.support.servers import redis_server
from tests.support.settings import make_settings


async def test_a_job_that_loses_its_cancellation_still_ends_before_redis_is_closed():
    started, order = asyncio.Event(), []

    async def job():
        try:
            started.set()
            await asyncio.Future()
        except asyncio.CancelledError:
            await asyncio.Future()
        finally:
            order.append("job")

    async def body(service):
        async with connect_redis(service.settings) as redis:
            await Leadership(service, Registry(redis), [], lambda inherited: None).run([], job())
            order.append("leadership")

    with redis_server() as server:
        async with running("governor", make_settings({"redis_url": server.url}), body, bus=False):
            await started.wait()
    assert order == ["job", "leadership"]
