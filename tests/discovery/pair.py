"""Discovery and the governor inside the test's loop, on real NATS and Redis and the simulator's Gamma."""

import contextlib
import json

import nats
import nats.errors

from polybus.discovery import service as discovery
from polybus.governor import service as governor
from polybus.registry import Registry, connect_redis
from polybus.runtime.messages.reports import NOTICES
from polybus.sim import SimSettings
from polybus.sim.server import serve
from tests.support.cluster import running
from tests.support.servers import nats_server, redis_server
from tests.support.settings import make_settings, venue_urls
from tests.support.waiting import until

BODIES = {"discovery": discovery.run, "governor": governor.run}


class Pair:
    """`announcements` holds every lifecycle message."""

    def __init__(self, stack, values, nats_options):
        self._stack, self._values = stack, values
        self._running = {name: [] for name in BODIES}
        self.nats, self.redis = stack.enter_context(nats_server(*nats_options)), stack.enter_context(redis_server())
        self.announcements, self.health = [], None

    async def open(self, sim):
        self.sim = await self._stack.enter_async_context(serve(SimSettings(rate=0, depth=2, **sim)))
        self.venue = self.sim.venue
        addresses = {"nats_url": self.nats.url, "redis_url": self.redis.url}
        self._values = {"profile": "production", **addresses, **venue_urls(f"127.0.0.1:{self.sim.port}")} | self._values
        self.client = await self._stack.enter_async_context(connect_redis(make_settings(self._values)))
        self.nc = await nats.connect(self.nats.url, reconnect_time_wait=0.05, max_reconnect_attempts=-1)
        self._stack.push_async_callback(self.nc.close)
        await self.nc.subscribe("pm.v1.market.>", cb=self._hear)
        await self.nc.subscribe("pm.v1.health", cb=self._hear)

    async def start(self, *names, values=None):
        for name in names:
            stack = await self._stack.enter_async_context(contextlib.AsyncExitStack())
            settings = make_settings(self._values | (values or {}))
            service = await stack.enter_async_context(running(name, settings, BODIES[name]))
            self._running[name].append(stack)
        return service

    async def stop(self, *names):
        """The oldest of each."""
        for name in names:
            await self._running[name].pop(0).aclose()

    async def ask(self, subject, body=None):
        """Asks again while nobody answers."""
        payload = body if isinstance(body, bytes) else json.dumps(body or {}).encode()

        async def attempt():
            with contextlib.suppress(nats.errors.Error):
                return json.loads((await self.nc.request(f"pm.v1.{subject}", payload, 1 if not body else 3)).data)

        return await until(attempt, what=f"an answer on {subject}")

    async def notify(self, kind, market, **fields):
        await self.nc.publish(NOTICES, json.dumps({"kind": kind, "market": market, **fields}).encode())

    async def plan(self):
        """As Redis has it."""
        table = Registry(self.client).plan
        await table.read()
        return {market: row for market, row in table.rows.items() if row.shard is not None}

    async def planned(self, condition):
        async def check():
            return condition(plan := await self.plan()) and plan

        return await until(check, what="the plan")

    def heard(self, kind, market=None):
        return [each for each in self.announcements if each["type"] == kind and market in (None, each["market"])]

    async def _hear(self, message):
        body = json.loads(message.data)
        if body["type"] == "health":
            self.health = body
        else:
            self.announcements.append(body | {"subject": message.subject})


@contextlib.asynccontextmanager
async def pair(sim, values=None, nats_options=()):
    async with contextlib.AsyncExitStack() as stack:
        made = Pair(stack, values or {}, nats_options)
        await made.open(sim)
        yield made
