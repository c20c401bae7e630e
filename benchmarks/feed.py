"""From the venue's send to a subscriber, for ten seconds of simulated traffic, beside NautilusTrader 2.

    python -m benchmarks.feed [--markets 50 2000] [--rate 20000] [--rounds 3] [--peer-python python3.12]

polybus reads two sockets a shard, merges and checks them, and publishes JSON through an ingestor, NATS and a worker.
NautilusTrader reads one socket and calls Python in its own process. This process is the venue, and our subscriber.
"""

import argparse
import asyncio
import gc
import json
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import uvloop

from benchmarks import traffic
from benchmarks.player import Player
from polybus.registry import Registry, connect_redis
from polybus.registry.records import Assignment
from polybus.runtime.bus.connection import Bus
from polybus.wire import subjects
from tests.support.cluster import Cluster
from tests.support.servers import free_port
from tests.support.waiting import until

SECS = 10
PEER = "nautilus_trader==2.0.0rc6"
MARKETS_A_SHARD = 200
COLUMNS = ("CPU µs an event", "of it NATS", "p50 ms", "p99 ms", "heard %")

Figures = tuple[float, float, float, float, float]


class FailedRound(Exception):
    """One side did not keep up, so its figures would mean nothing."""


def cpu_secs(processes: list[psutil.Process]) -> list[float]:
    return [sum(each.cpu_times()[:2]) for each in processes]


async def idle(processes: list[psutil.Process]) -> list[float]:
    """Wait until they use little CPU. Returns the seconds that each had used before then."""
    while True:
        before = cpu_secs(processes)
        await asyncio.sleep(0.25)
        if sum(cpu_secs(processes)) - sum(before) <= 0.1:
            return before


async def play(player: Player, processes: list[psutil.Process]) -> list[float]:
    """The CPU seconds of each process. Work that is left from its start would otherwise count as latency."""
    await idle(processes)
    await asyncio.sleep(2)
    before = cpu_secs(processes)
    await player.play(SECS)
    after = await idle(processes)
    if player.late_subscriptions:
        raise FailedRound("it fell so far behind that it asked for books again")
    return [end - start for start, end in zip(before, after, strict=True)]


def latencies(player: Player, heard: Iterable[tuple[float, str, int]]) -> tuple[float, float, float]:
    """p50 and p99 in ms, and the percentage of the sent states that came. One that changes nothing is not published."""
    first = {(market, ms): at for at, market, ms in sorted(heard, reverse=True)}
    waits = sorted(1000 * (first[key] - sent) for key, sent in player.sent_at.items() if key in first)
    return waits[len(waits) // 2], waits[len(waits) * 99 // 100], 100 * len(waits) / len(player.sent_at)


async def ours(sample: traffic.Traffic, folder: Path) -> Figures:
    player, heard, shards = Player(sample), [], max(3, -(-len(sample.markets) // MARKETS_A_SHARD))
    values = {"exchange_config.connections.max_connections": 4 * shards}
    with Cluster(folder, values) as cluster:
        bus = Bus(cluster.settings.nats_options("benchmark"))
        bus.subscribe(subjects.book(), lambda subject, payload, reply: heard.append((time.monotonic(), payload)))
        listening = asyncio.create_task(bus.run())
        plan = {key: Assignment(record, index % shards) for index, (key, record) in enumerate(sample.markets.items())}
        async with connect_redis(cluster.settings) as redis:
            await Registry(redis).plan.write(plan)

        async def is_ready() -> bool:
            books = (await cluster.stats(cluster.running["worker"][0])).get("books", {})
            return books.get("live") == len(plan) and player.has_sockets(2)

        async with player.serving(cluster.values["sim.port"]):
            started = [cluster.nats.process, cluster.start("ingestor"), cluster.start("worker")]
            await until(is_ready)
            heard.clear()
            costs = await play(player, [psutil.Process(each.pid) for each in started])
            for process in started[1:]:
                process.kill()
        listening.cancel()
    messages, seqs = [(at, json.loads(payload)) for at, payload in heard], {}
    for _, each in messages:
        expected = seqs.get(each["market"], each["seq"] - (each["type"] != "status")) + (each["type"] != "status")
        if each["status"] != "live" or each["seq"] != expected:
            raise FailedRound(f"a book was {each['status']}, or a message was lost: {each.get('reason')}")
        seqs[each["market"]] = each["seq"]
    changes = ((at, each["market"], each["event_ms"]) for at, each in messages if each["type"] != "status")
    per_event = 1e6 / len(sample.events)
    return sum(costs) * per_event, costs[0] * per_event, *latencies(player, changes)


async def peers(sample: traffic.Traffic, folder: Path, python: Path) -> Figures:
    player, port, rows, notes = Player(sample), free_port(), folder / "rows.json", folder / "notes.json"
    rows.write_text(json.dumps(list(sample.rows.values())))
    argv = [python, Path(__file__).with_name("nautilus.py"), f"127.0.0.1:{port}", rows, notes]
    async with player.serving(port):
        with (folder / "log").open("wb") as log:
            node = await asyncio.create_subprocess_exec(*argv, stdout=log, stderr=log)
        try:
            await until(lambda: player.has_sockets(1) or node.returncode is not None, 120)
            [cost] = await play(player, [psutil.Process(node.pid)])
            node.send_signal(signal.SIGUSR1)
            await node.wait()
        except BaseException:
            print(
                *re.findall(r".*(?:WARN|ERROR|Error).*", (folder / "log").read_text())[:10], sep="\n", file=sys.stderr
            )
            raise
        finally:
            if node.returncode is None:
                node.kill()
    return 1e6 * cost / len(sample.events), 0, *latencies(player, map(tuple, json.loads(notes.read_text())))


def install_peer(python: str) -> Path:
    home = Path.home() / ".cache/polybus" / PEER.replace("==", "-")
    if not (home / "installed").exists():
        print(f"installing {PEER} in {home}", flush=True)
        subprocess.run([python, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/python", "-m", "pip", "install", "--quiet", PEER], check=True)
        (home / "installed").touch()
    return home / "bin/python"


def find_peer_python() -> str | None:
    return sys.executable if sys.version_info >= (3, 12) else shutil.which("python3.13") or shutil.which("python3.12")


def main() -> tuple[bool, Path | None]:
    """Whether every round succeeded, and the peer's Python."""
    found = find_peer_python()
    parser = argparse.ArgumentParser("feed", description=__doc__)
    parser.add_argument("--markets", type=int, nargs="+", default=[50, 2000])
    parser.add_argument("--rate", type=float, default=20_000, help="book events a second")
    parser.add_argument("--rounds", type=int, default=3, help="each runs both sides in turn; the median is shown")
    parser.add_argument("--peer-python", default=found, help="Python 3.12 or newer, which NautilusTrader 2 needs")
    args = parser.parse_args()
    python = install_peer(args.peer_python) if args.peer_python else None
    if python is None:
        print("NautilusTrader is left out: it needs Python 3.12 or newer, given as --peer-python.")
    gc.disable()  # our own collections would count as latency
    succeeded = True
    for markets in args.markets:
        sample, results = traffic.simulated(markets, depth=30, secs=SECS, rate=args.rate), defaultdict(list)
        sides = {"polybus": ours} | ({"NautilusTrader": partial(peers, python=python)} if python else {})
        for name, side in [*sides.items()] * args.rounds:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    results[name].append(uvloop.run(side(sample, Path(folder))))
                except FailedRound as error:
                    print(f"{name} failed a round with {markets} markets: {error}", flush=True)
                    succeeded = False
            gc.collect()
        title = f"{markets} markets, {len(sample.events) / SECS:,.0f} events a second"
        print(f"\n{title:40}", *(f"{name:>15}" for name in COLUMNS))
        for name, runs in results.items():
            medians = (f"{median(column):15.1f}" for column in zip(*runs, strict=True))
            print(f"{f'{name}, {len(runs)} of {args.rounds} rounds':40}", *medians, flush=True)
    return succeeded, python


if __name__ == "__main__":
    raise SystemExit(not main()[0])
