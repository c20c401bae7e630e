"""One handler, one client or an absent Redis must not take everyone's books down."""

import asyncio
import signal

from tests.end_to_end.test_cluster import stop
from tests.support.cluster import FEED, Cluster
from tests.support.truth import until_exact, watching
from tests.support.waiting import until

VALUES = {"sim.markets": 6, "sim.rate": 60, "sim.series": []}
STUBBORN = "tests.end_to_end.stubborn:Stubborn"


async def test_a_handler_that_swallows_its_interruption_is_left_out_by_every_worker(tmp_path):
    with Cluster(tmp_path, VALUES | {"handlers.classes": [STUBBORN]}) as cluster:
        cluster.start(*FEED, "worker")
        async with watching(cluster, 6) as (feed, _):
            (tmp_path / "hang").touch()
            for worker in cluster.running["worker"]:
                await until(lambda w=worker: any("hung a worker" in line["message"] for line in cluster.logs(w)))
            await until_exact(cluster, feed)
        assert [await stop(worker) for worker in cluster.running["worker"]] == [0, 0]


async def test_sigterm_ends_a_worker_that_is_stuck_in_a_handler(tmp_path):
    with Cluster(tmp_path, VALUES | {"handlers.classes": [STUBBORN], "handlers.interrupt_ms": 8000}) as cluster:
        cluster.start(*FEED)
        async with watching(cluster, 6) as (feed, _):
            (tmp_path / "hang").touch()
            await until(lambda: not any(book.live for book in feed.held().values()))
            assert await stop(cluster.running["worker"][0], signal.SIGTERM) is not None


async def test_a_flood_of_requests_costs_no_member_its_place_and_no_book_a_gap(tmp_path):
    with Cluster(tmp_path, VALUES | {"sim.depth": 100}) as cluster:
        cluster.start(*FEED)
        worker, ingestor = cluster.running["worker"][0], cluster.running["ingestor"][0]
        async with watching(cluster, 6) as (feed, _):
            gaps = (await cluster.stats(worker))["gaps"]
            _, writer = await asyncio.open_connection("127.0.0.1", cluster.nats.port)
            writer.write(b'CONNECT {"verbose":false}\r\n')
            requests = f"PUB pm.v1.get.book.{next(iter(feed.held()))} nobody 0\r\n\r\n" * 9
            requests += "PUB pm.v1.ctl.recycle nobody 1\r\n?\r\n"
            for _ in range(40):
                writer.write(requests.encode() * 1000)
                await writer.drain()
                await asyncio.sleep(0.05)
            writer.close()
            await until_exact(cluster, feed)
            assert (await cluster.stats(worker))["gaps"] == gaps
        assert any(each.value for each in await cluster.samples(worker, "worker_requests"))
        assert [(await cluster.samples(each, "lapses"))[0].value for each in (worker, ingestor)] == [0, 0]


async def test_members_that_start_while_redis_is_away_get_the_plan_from_the_governor(tmp_path):
    with Cluster(tmp_path, VALUES) as cluster:
        cluster.start(*FEED)
        async with watching(cluster, 6) as (feed, _):
            cluster.redis.kill()
            for role in ("worker", "ingestor"):
                await stop(cluster.running[role][0])
            await until(lambda: not any(book.live for book in feed.held().values()))
            cluster.start("worker", "ingestor")
            await until_exact(cluster, feed)
