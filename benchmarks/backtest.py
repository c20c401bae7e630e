"""How quickly a backtest runs with an idle bot, and whether its memory grows with the recording.

    python -m benchmarks.backtest

The bot reads `feed.events()` of 50 markets and does nothing. Each run is a process of its own, and the median is shown.
"""

import tempfile
from pathlib import Path
from statistics import median

from benchmarks.recordings import generate, measure
from polybus.backtest import backtest
from polybus.client import Client
from tests.support.settings import make_settings

LEAST_RATE = 50_000
MOST_GROWTH = 1.2
RUNS = 3


async def idle(client: Client) -> None:
    feed = await client.subscribe()
    async for _ in feed.events(await client.account("idle")):
        pass


def run(folder: Path) -> int:
    return backtest(idle, folder, settings=make_settings()).events


def compare(size: int = 6 * 2**20) -> bool:
    """Whether a recording of ten times `size` bytes ran quickly enough, in hardly more memory."""
    memory, rates = [], []
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            measure(generate, Path(folder), 50, times * size)
            runs = [measure(run, Path(folder)) for _ in range(RUNS)]
        events, _, secs, peak = map(median, zip(*runs, strict=True))
        print(f"backtest of {events:>9,} events: {events / secs:,.0f} a second, {peak:.0f} MB")
        memory.append(peak)
        rates.append(events / secs)
    return rates[1] >= LEAST_RATE and memory[1] <= MOST_GROWTH * memory[0]


if __name__ == "__main__":
    raise SystemExit(not compare())
