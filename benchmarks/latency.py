"""The time from the venue's send to a subscriber's receipt, through a real ingestor, NATS and a worker.

    python -m benchmarks.latency [--rates 1000 5000 20000] [--capture FILE] [--library websockets]

This process plays the frames on two sockets a shard, and is the subscriber too.
"""

import argparse
import asyncio
import contextlib
import gc
import json
import tempfile
import time
from collections import defaultdict
from itertools import pairwise

import psutil
import uvloop
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import Frame, Opcode

from benchmarks import traffic
from polybus.registry import Registry, connect_redis
from polybus.registry.records import Assignment
from polybus.runtime.bus.connection import Bus
from polybus.wire import subjects
from tests.support.cluster import Cluster
from tests.support.waiting import until

SHARDS = 3
SERVICES = {"ingestor": "ingest", "worker": "apply"}
"""And the name of the stage that each times."""


class Player:
    """A venue that answers subscriptions with the opening books, and then plays the rest at a steady rate."""

    def __init__(self, sample: traffic.Traffic) -> None:
        self.sockets: defaultdict[str, set[asyncio.Transport]] = defaultdict(set)
        self.sent_at: dict[tuple[str, int], float] = {}
        self._sample = sample
        self._script = [(each, Frame(Opcode.TEXT, each.raw).serialize(mask=False)) for each in sample.events]

    async def answer(self, socket: ServerConnection) -> None:
        with contextlib.suppress(ConnectionClosed):
            await self._answer(socket)
        for sockets in self.sockets.values():
            sockets.discard(socket.transport)

    async def _answer(self, socket: ServerConnection) -> None:
        async for command in socket:
            if command == "PING":
                await socket.send("PONG")
                continue
            if "unsubscribe" in command:
                continue
            if self.sent_at:
                raise SystemExit("benchmarks: the ingestor asked for books again, so something fell too far behind")
            asked = json.loads(command)["assets_ids"]
            markets = [key for key, record in self._sample.markets.items() if record.tokens[0] in asked]
            books = [book for market in markets for book in self._sample.openings[market]]
            await socket.send(b"[%b]" % b",".join(books), text=True)
            for market in markets:
                self.sockets[market].add(socket.transport)

    async def play(self, rate: float) -> None:
        started, played = time.monotonic(), 0
        while played < len(self._script):
            now, writes = time.monotonic(), defaultdict(list)
            due = self._script[played : int((now - started) * rate) + 1]
            for event, frame in due:
                self.sent_at.setdefault((event.market, event.ms), now)
                for socket in self.sockets[event.market]:
                    writes[socket].append(frame)
            for socket, frames in writes.items():
                socket.write(b"".join(frames))
            played += len(due)
            await asyncio.sleep(0.001)


async def stage_bound_ms(cluster: Cluster, name: str) -> float:
    """The bucket of the service's own histogram that holds its p99."""
    samples = await cluster.samples(cluster.running[name][0], "latency_seconds")
    buckets = [each for each in samples if each.labels["stage"] == SERVICES[name] and "le" in each.labels]
    return next(1000 * float(each.labels["le"]) for each in buckets if each.value >= 0.99 * buckets[-1].value)


def quantiles(values: list[float]) -> str:
    ordered = sorted(values)
    return f"p50 {ordered[len(ordered) // 2]:6.2f} ms   p99 {ordered[len(ordered) * 99 // 100]:6.2f} ms"


async def measure(cluster: Cluster, sample: traffic.Traffic, rate: float) -> None:
    player, bus, heard = Player(sample), Bus(cluster.settings.nats_options("benchmark")), []
    bus.subscribe(subjects.book(), lambda subject, payload, reply: heard.append((time.monotonic(), payload)))
    bus.subscribe(subjects.top(), lambda subject, payload, reply: None)
    listening = asyncio.create_task(bus.run())
    plan = {key: Assignment(record, index % SHARDS) for index, (key, record) in enumerate(sample.markets.items())}
    async with connect_redis(cluster.settings) as redis:
        await Registry(redis).plan.write(plan)

    def is_ready() -> bool:
        live = {message["market"] for _, payload in heard if (message := json.loads(payload))["status"] == "live"}
        return all(key in live and len(player.sockets[key]) == 2 for key in plan)

    async def stats() -> dict:
        return await cluster.stats(cluster.running["worker"][0])

    async with serve(player.answer, "127.0.0.1", cluster.values["sim.port"], compression=None, close_timeout=0):
        processes = [psutil.Process(cluster.start(name).pid) for name in SERVICES]
        await until(is_ready)
        await asyncio.sleep(2)
        heard.clear()
        cpu_before = [sum(each.cpu_times()[:2]) for each in processes]
        await player.play(rate)
        handled = None
        while handled != (handled := (await stats())["events"]):  # noqa: ASYNC110 - until the count stands still
            await asyncio.sleep(0.2)
        costs = [sum(each.cpu_times()[:2]) - before for each, before in zip(processes, cpu_before, strict=True)]
        reported = (await stats())["latency_ms"]
        stages = [await stage_bound_ms(cluster, name) for name in SERVICES]
        for process in processes:
            process.kill()
    listening.cancel()

    messages = [(at, json.loads(payload)) for at, payload in heard]
    updates = [(at, message) for at, message in messages if message["type"] == "update"]
    first_at = {(each["market"], each["event_ms"]): at for at, each in reversed(updates)}
    seqs = sorted((each["market"], each["seq"]) for _, each in updates)
    holes = sum(one[0] == other[0] and one[1] + 1 != other[1] for one, other in pairwise(seqs))
    not_live = sum(each["status"] != "live" for _, each in messages)
    print(f"\n{rate:,.0f} events a second: {len(updates)} updates, {holes} holes in `seq`, {not_live} not live")
    print(f"  venue to subscriber  {quantiles([1000 * (at - player.sent_at[key]) for key, at in first_at.items()])}")
    print(f"  receipt to publish   {quantiles([(each['sent_us'] - each['recv_us']) / 1000 for _, each in updates])}")
    print(f"  that, as reported    p50 {reported['p50']:6.2f} ms   p99 {reported['p99']:6.2f} ms")
    for name, cost, bound in zip(SERVICES, costs, stages, strict=True):
        print(f"  {name:9} {1e6 * cost / len(sample.events):5.0f} µs of CPU an event; batch p99 under {bound:g} ms")


def main() -> None:
    parser = argparse.ArgumentParser("latency", description=__doc__)
    traffic.add_option(parser)
    parser.add_argument("--rates", type=float, nargs="+", default=[1000, 5000, 20000])
    parser.add_argument("--library", choices=["picows", "websockets"], default="picows")
    args = parser.parse_args()
    sample = traffic.captured(args.capture) if args.capture else traffic.simulated()
    values = {"connection_pool.library": args.library, "connection_pool.audit_interval_secs": 3600}
    gc.disable()  # our own collections would count as the feed's latency
    for rate in args.rates:
        with tempfile.TemporaryDirectory() as folder, Cluster(folder, values) as cluster:
            uvloop.run(measure(cluster, sample, rate))


if __name__ == "__main__":
    main()
