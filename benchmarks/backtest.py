"""Backtests beside NautilusTrader's, their memory, the cost of one market among many, and a sweep.

    python -m benchmarks.backtest --peer-python python3.12
    python -m benchmarks.backtest --recording imported/     # real books in place of simulated ones

Our figures are of a repeated run, reading included. The peer's is of an idle bot whose data is already in memory. The
sides take turns, each of our runs is a process of its own, and medians are shown.
"""

import argparse
import contextlib
import os
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from benchmarks.feed import find_peer_python, install_peer
from benchmarks.recordings import generate, measure
from polybus.backtest import backtest, sweep
from polybus.client import Client, MarketBook, RequestError
from polybus.recording import Recording
from polybus.recording.export import export
from polybus.runtime.config import Settings
from tests.support.settings import make_settings

ROUNDS = 5
SIZE_BYTES = 10 * 2**20
MOST_GROWTH = 1.2
MOST_SWEEP_SHARE = 0.6


async def idle(client: Client, unused: int = 0) -> None:
    feed = await client.subscribe()
    async for _ in feed.events(await client.account("idle")):
        pass


async def at_the_best_bid(client: Client) -> None:
    feed, account = await client.subscribe(), await client.account("maker")
    async for book in feed.events(account):
        if not (isinstance(book, MarketBook) and book.live and (best := book[0].best_bid)):
            continue
        orders = account.open_orders(book)
        with contextlib.suppress(RequestError):
            if not orders:
                await account.buy(book[0], price=best.price, size=book.min_order_size, post_only=True)
            elif orders[0].price != best.price and not orders[0].cancel_requested:
                await account.cancel(orders[0])


async def once_a_second(client: Client) -> None:
    async with await client.subscribe():
        await client.account("timer")
        while True:
            await client.sleep(1)


LEAST_RATIOS = {idle: 1, at_the_best_bid: 0.3, once_a_second: 2}


def settings_with(cache: Path) -> Settings:
    no_limits = {"trader.max_daily_loss": 10**6, "trader.max_total_cost": 10**6, "trader.paper_cash": 10**6}
    return make_settings({"backtest.cache_dir": cache, **no_limits})


def run(bot: Callable, folder: Path, cache: Path, only: tuple[str, ...] = ()) -> int:
    return backtest(bot, folder, only=only, settings=settings_with(cache)).events


@contextlib.contextmanager
def peer_runs(python: Path, folder: Path, scratch: Path) -> Iterator[Callable[[], float]]:
    """Each call runs the peer once, and returns its seconds of CPU. Its log, which it always prints, is dropped."""
    export(Recording(folder), scratch / "export", "csv", ["levels"])
    os.mkfifo(answers := scratch / "answers")
    argv = [python, Path(__file__).with_name("backtest_peer.py"), scratch / "export/levels.csv", answers]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as peer, answers.open() as secs:

        def run_once() -> float:
            peer.stdin.write(b"\n")
            peer.stdin.flush()
            return float(secs.readline())

        yield run_once


def compare_speed(folder: Path, scratch: Path, peer_python: Path | None) -> bool:
    events, _, first_secs, _ = measure(run, idle, folder, scratch / "cache")
    secs = defaultdict(list)
    with peer_runs(peer_python, folder, scratch) if peer_python else contextlib.nullcontext() as run_peer:
        for _ in range(ROUNDS):
            secs["peer"] += [run_peer()] if run_peer else []
            for bot in LEAST_RATIOS:
                secs[bot].append(measure(run, bot, folder, scratch / "cache")[2])
    print(f"{events:,} events. In events a second of CPU:")
    print(f"  {'idle, first run':<18} {events / first_secs:>9,.0f}")
    if not peer_python:
        for bot in LEAST_RATIOS:
            print(f"  {bot.__name__:<18} {events / median(secs[bot]):>9,.0f}")
        return True
    print(f"  {'NautilusTrader':<18} {events / median(secs['peer']):>9,.0f}")
    ratios = {bot: median(secs["peer"]) / median(secs[bot]) for bot in LEAST_RATIOS}
    for bot, ratio in ratios.items():
        print(f"  {bot.__name__:<18} {events / median(secs[bot]):>9,.0f}  {ratio:.2f} times the peer")
    return all(ratios[bot] >= least for bot, least in LEAST_RATIOS.items())


def sweep_share(folder: Path, settings: Settings) -> float:
    """The time of a sweep of eight on two cores, as a share of that of eight single runs."""
    began = time.monotonic()
    for _ in range(8):
        backtest(idle, folder, settings=settings)
    one_by_one, began = time.monotonic() - began, time.monotonic()
    sweep(idle, folder, grid={"unused": range(8)}, jobs=2, settings=settings)
    return (time.monotonic() - began) / one_by_one


def compare_sweep(folder: Path, scratch: Path) -> bool:
    shares = [sweep_share(folder, settings_with(scratch / "cache")) for _ in range(ROUNDS)]
    spread = f"{min(shares):.0%} to {max(shares):.0%}"
    print(f"A sweep of eight on two cores takes {median(shares):.0%} of the time of eight runs ({spread})")
    return median(shares) <= MOST_SWEEP_SHARE


def compare_memory(scratch: Path) -> bool:
    peaks = []
    for times in (1, 10):
        (folder := scratch / f"length-{times}").mkdir()
        measure(generate, folder, 50, times * SIZE_BYTES / 2)
        first, again = (measure(run, idle, folder, scratch / "cache") for _ in range(2))
        print(f"{first[0]:>9,} events take {first[3]:.0f} MB on the first run, and {again[3]:.0f} MB on the next")
        peaks.append(max(first[3], again[3]))
    return peaks[1] <= MOST_GROWTH * peaks[0]


def show_one_market(scratch: Path) -> None:
    (folder := scratch / "many").mkdir()
    measure(generate, folder, 2000, 4 * SIZE_BYTES)
    measure(run, idle, folder, scratch / "cache")
    for name, only in ("All of 2,000 markets", ()), ("One of them", ("market-7",)):
        events, _, secs, _ = measure(run, idle, folder, scratch / "cache", only)
        print(f"{name}: {events:,} events in {secs:.3f} s")


def compare(peer_python: Path | None, recording: Path | None = None) -> bool:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if recording is None:
            (recording := scratch / "recording").mkdir()
            measure(generate, recording, 50, SIZE_BYTES)
        passed = [compare_speed(recording, scratch, peer_python), compare_sweep(recording, scratch)]
        passed.append(compare_memory(scratch))
        show_one_market(scratch)
    return all(passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("backtest", description=__doc__)
    parser.add_argument("--peer-python", default=find_peer_python(), help="Python 3.12 or newer, for NautilusTrader 2")
    parser.add_argument("--recording", type=Path)
    args = parser.parse_args()
    raise SystemExit(not compare(args.peer_python and install_peer(args.peer_python), args.recording))
