"""Planted opportunities, through real processes, into the ledger."""

import asyncio
import json
import sys
from decimal import Decimal

import aiohttp
import nats

from tests.support.cluster import FEED, ROOT, Cluster
from tests.support.waiting import until

VALUES = {
    "sim.markets": 14,
    "sim.neg_risk_events": 3,
    "sim.rate": 100,
    "sim.series": [],
    "sim.close_delay_secs": 0,
    "connection_pool.num_shards": 1,
    "trader.max_trade_cost": 2000,
    "trader.fill_delay_ms": 50,
    "trader.settle_check_secs": 0.2,
    "strategies.ttl_ms": 30_000,
    "handlers.classes": "examples.large_trades:LargeTrades",
}


class Story:
    """All that a subscriber heard, and the simulator's controls."""

    def __init__(self, cluster, http):
        self.cluster, self.http = cluster, http
        self.messages, self.health = [], {}

    async def hear(self, message):
        body = json.loads(message.data)
        if message.subject == "pm.v1.health":
            self.health = body
        else:
            self.messages.append({"type": "mine"} | body)

    def of(self, kind):
        return [message for message in self.messages if message["type"] == kind]

    async def sim(self, action, **body):
        async with self.http.post(f"{self.cluster.sim_url}/sim/{action}", json=body, raise_for_status=True) as reply:
            return await reply.json()

    async def ledger(self):
        done = await self.cluster.command("ledger", "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    async def trader_acts(self, nc):
        try:
            return json.loads((await nc.request("pm.v1.get.ledger", timeout=0.3)).data)
        except (TimeoutError, nats.errors.NoRespondersError):
            return None


async def test_planted_opportunities_are_found_traded_and_settled(tmp_path):
    with Cluster(tmp_path, VALUES) as cluster:
        cluster.start(*FEED, "trader", "trader")
        argv = [sys.executable, ROOT / "examples/own_executor.py", cluster.nats.url, "sim"]
        executor = await asyncio.create_subprocess_exec(*argv, stdout=asyncio.subprocess.PIPE)
        try:
            async with await nats.connect(cluster.nats.url) as nc, aiohttp.ClientSession() as http:
                story = Story(cluster, http)
                for subject in ("pm.v1.arb.*", "pm.v1.order.*", "pm.v1.health", "mine.>"):
                    await nc.subscribe(subject, cb=story.hear)
                await until(lambda: story.health.get("coverage", {}).get("live") == 14 and story.health["level"] < 3)
                await until(lambda: story.trader_acts(nc))
                await find_and_fill(story)
                first_leg = story.of("approved")[0]["legs"][0]
                assert f"BUY {first_leg['size']} of {first_leg['token']}".encode() in await executor.stdout.readline()
                await crash_and_settle(story, nc)
                await until(lambda: story.of("mine"))
        finally:
            executor.kill()
            await executor.wait()


async def find_and_fill(story):
    plants = [await story.sim("plant", kind=kind, secs=600) for kind in ("decoy", "yes_basket", "no_basket")]
    await until(lambda: len(story.of("executed")) == 2)
    opened = {each["strategy"]: each for each in story.of("opened")}
    for plant in plants[1:]:
        found = opened[plant["kind"]]
        assert {leg["token"]: leg["levels"][0][0] for leg in found["legs"]} == plant["legs"]
        assert (found["group"], found["source"]) == (plant["event"], "sim")
        assert Decimal(found["profit"]) >= Decimal(plant["shares"]) * Decimal("0.0299")
    promised = {each["id"]: Decimal(each["profit"]) for each in story.of("approved")}
    for each in story.of("executed"):  # the venue rounds each fill's fee down
        assert each["result"] == "filled" and 0 <= Decimal(each["profit"]) - promised[each["id"]] < Decimal("0.0001")


async def crash_and_settle(story, nc):
    cluster, orders = story.cluster, story.of("approved")
    assert (await cluster.command("halt", "lunch [/] \x1b[2J")).returncode == 0
    await story.sim("resolve", market=orders[0]["legs"][0]["market"])
    await until(lambda: len(story.of("settled")) == 4)
    for trader in cluster.running["trader"]:
        trader.kill()
    await story.sim("resolve", market=orders[1]["legs"][0]["market"])  # while no trader is there to hear of it
    await until(lambda: len(story.of("closed")) == 2)
    shown = await cluster.command("ledger")
    assert "Redis was used directly" in shown.stderr
    assert "halted: lunch [/]" in shown.stdout and "\x1b" not in shown.stdout and "Positions" in shown.stdout
    cluster.start("trader")
    await until(lambda: len(story.of("settled")) == 8)
    ledger = await story.ledger()
    assert Decimal(ledger["realised"]) == sum(Decimal(order["profit"]) for order in story.of("executed"))
    assert (ledger["halted"], ledger["positions"], ledger["counts"]["filled"]) == (True, [], 2)
    assert json.loads((await cluster.command("resume", "--json")).stdout)["halted"] is False
    assert [len(story.of(kind)) for kind in ("opened", "approved", "rejected")] == [2, 2, 0]
