"""Three NATS servers, of which one is lost."""

import contextlib

import aiohttp

from tests.deploy.witness import witnessing
from tests.support.cluster import FEED, Cluster
from tests.support.servers import free_port, nats_server
from tests.support.waiting import until

SETTINGS = {"sim.markets": 6, "sim.rate": 200, "sim.depth": 4, "sim.series": [], "sim.history": True}


async def monitor(port, page):
    async with aiohttp.request("GET", f"http://127.0.0.1:{port}/{page}") as response:
        return await response.json()


async def test_the_feed_outlives_the_node_that_a_worker_is_on(tmp_path):
    routes = [f"nats://127.0.0.1:{free_port()}" for _ in range(3)]
    with contextlib.ExitStack() as stack:
        nodes = {}
        for route in routes:
            joined = "--cluster_name", "polybus", "--cluster", route, "--routes", ",".join(routes)
            port = free_port()
            nodes[port] = stack.enter_context(nats_server("-m", str(port), *joined))
        urls = [node.url for node in nodes.values()]
        cluster = stack.enter_context(Cluster(tmp_path, SETTINGS | {"nats_url": ",".join(urls)}))
        cluster.start(*FEED, "worker")

        async def clients():
            """The roles on each node that is left."""
            pages = {port: await monitor(port, "connz") for port in nodes}
            return {
                port: [each["name"].partition("-")[0] for each in page["connections"] if "name" in each]
                for port, page in pages.items()
            }

        async def all_connected():
            return sum(map(len, (await clients()).values())) == 10  # each service has one for requests too

        await until(all_connected)
        await until(lambda: cluster.http_url(cluster.running["sim"][0]))
        async with witnessing(cluster.sim_url, urls) as witness:
            lost = next(port for port, roles in (await clients()).items() if "worker" in roles)
            nodes.pop(lost).kill()
            await until(all_connected)
            await witness.agrees()
            assert (await witness.client.status()).health.coverage.subscribed == 6
        assert all(process.poll() is None for processes in cluster.running.values() for process in processes)
