"""How quickly a backtest runs with an idle bot, and whether its memory grows with the recording.

    python -m benchmarks.backtest

The bot reads `feed.events()` of 50 markets and does nothing. Each run is a process of its own.
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.recordings import generate
from polybus.backtest import backtest
from polybus.client import Client
from tests.support.settings import make_settings

LEAST_RATE = 50_000
MOST_GROWTH = 1.2


async def idle(client: Client) -> None:
    feed = await client.subscribe()
    async for _ in feed.events(await client.account("idle")):
        pass


def measure(folder: Path) -> tuple[int, float, int]:
    """Book events, seconds of CPU, and the most memory in MB."""
    began = time.process_time()
    events = backtest(idle, folder, settings=make_settings()).events
    return events, time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def compare(size: int = 6 * 2**20) -> bool:
    """Whether a recording of ten times `size` bytes ran quickly enough, in hardly more memory."""
    memory, rates = [], []
    for times in (1, 10):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
        ):
            pool.submit(generate, Path(folder), 50, times * size).result()
            events, secs, peak = pool.submit(measure, Path(folder)).result()
        print(f"backtest of {events:>9,} events: {events / secs:,.0f} a second, {peak} MB")
        memory.append(peak)
        rates.append(events / secs)
    return rates[1] >= LEAST_RATE and memory[1] <= MOST_GROWTH * memory[0]


if __name__ == "__main__":
    raise SystemExit(not compare())
