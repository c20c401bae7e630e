"""Bytes per event of a recording, and what reading it costs.

    python -m benchmarks.recording_size --markets 200 --rate 1000 --secs 60

It runs a cluster on the simulator with two recorders, one of which leaves the venue's bytes out.
"""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

import psutil

from polybus.client import connect
from polybus.recording import Recording, VenueEvent
from polybus.recording.export import export
from tests.support.cluster import FEED, Cluster
from tests.support.waiting import until


def count_events(folder: Path) -> int:
    return sum(isinstance(message, VenueEvent) for _, message in Recording(folder).messages())


async def record(folder: Path, markets: int, rate: float, secs: float) -> dict[Path, float]:
    """Each recording's directory, and the CPU seconds that its recorder took."""

    def start(name: str, venue_events: bool) -> psutil.Process:
        values = {"recorder.directory": folder / name, "recorder.venue_events": venue_events}
        return psutil.Process(cluster.start("recorder", values=values).pid)

    values = {"sim.markets": markets, "sim.rate": rate, "exchange_config.market_filter.max_markets": 10 * markets}
    with Cluster(folder, values | {"exchange_config.market_filter.max_subscriptions": 20 * markets}) as cluster:
        cluster.start(*FEED)
        async with connect(cluster.nats.url) as client:
            feed = await client.subscribe()
            await until(lambda: sum(book.live for book in feed.held().values()) >= markets, timeout=300)
        recorders = {folder / name: start(name, name == "full") for name in ("full", "lean")}
        await until(lambda: all(any(path.glob("*.zst")) for path in recorders))
        before = {path: sum(process.cpu_times()[:2]) for path, process in recorders.items()}
        await asyncio.sleep(secs)
        spent = {path: sum(process.cpu_times()[:2]) - before[path] for path, process in recorders.items()}
        for process in cluster.running["recorder"]:
            process.terminate()
        for process in cluster.running["recorder"]:
            process.wait()
    return spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--markets", type=int, default=200)
    parser.add_argument("--rate", type=float, default=1000, help="events a second")
    parser.add_argument("--secs", type=float, default=60)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        spent = asyncio.run(record(folder, args.markets, args.rate, args.secs))
        events = count_events(folder / "full")
        print(f"{events:,} venue book events")
        for path, cpu_secs in spent.items():
            size = sum(part.size for part in Recording(path).parts)
            began = time.process_time()
            files = export(Recording(path), folder / "tables", overwrite=True)
            export_secs = time.process_time() - began
            parquet = sum(file.stat().st_size for file in files)
            print(
                f"{path.name}: {size / events:.1f} bytes and {1e6 * cpu_secs / events:.0f} µs of CPU an event;"
                f" as Parquet {parquet / events:.1f} bytes and {1e6 * export_secs / events:.0f} µs"
            )


if __name__ == "__main__":
    main()
