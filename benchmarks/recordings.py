"""How quickly a recording is read: `book_at` at the end of a file, playback, and export to Parquet.

    python -m benchmarks.recordings --mb 128 --keep /tmp/recording

The simulator's frames go through the real recorder's writer and file, with venue events, at 2,000 events a second of
recorded time. Each measurement is a process of its own, and leaves out its imports. The file is in the page cache.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path

import msgspec
import pyarrow.parquet  # noqa: F401

from benchmarks import traffic
from polybus.polymarket.codec import PolymarketCodec
from polybus.recorder.writer import LineBuffer, Writer
from polybus.recording import Recording
from polybus.recording.export import export
from polybus.recording.file import FileWriter, file_name
from polybus.recording.format import FORMAT, VERSION, Header, Line, VenueEvent
from polybus.runtime.service.cgroup import usable_cores
from polybus.wire.books import Levels, Snapshot, Update
from tests.recording.harness import ManualClock

RATE = 2000
encode = msgspec.json.encode


def levels_of(raw: bytes) -> tuple[type[Snapshot | Update], list[Levels]]:
    event = msgspec.json.decode(raw)
    if "price_changes" not in event:
        book = PolymarketCodec().book(raw)
        return Snapshot, [Levels(event["asset_id"], sorted(book.bids.items(), reverse=True), sorted(book.asks.items()))]
    books: dict[str, Levels] = {}
    for change in event["price_changes"]:
        levels = books.setdefault(change["asset_id"], Levels(change["asset_id"], [], []))
        (levels.bids if change["side"] == "BUY" else levels.asks).append((change["price"], change["size"]))
    return Update, list(books.values())


def generate(folder: Path, markets: int, size_bytes: float) -> None:
    """Half a minute of traffic is repeated, further apart than the compression looks back."""
    sample, clock = traffic.simulated(markets, depth=30, secs=30), ManualClock()
    script = [(key, Snapshot, [levels_of(raw)[1][0] for raw in raws], b"") for key, raws in sample.openings.items()]
    changes = ((event.market, *levels_of(event.raw), event.raw) for event in sample.events)
    script += [change for change in changes if change[1] is Update]
    buffer = LineBuffer(clock)
    writer, header = (
        Writer(buffer, clock, 3600),
        Header(format=FORMAT, version=VERSION, run="0", part=0, heartbeat_secs=5),
    )
    file = FileWriter(folder / file_name(writer.open_file(header), header))
    for number, record in enumerate(sample.markets.values()):
        writer.take_record(msgspec.structs.replace(record, slug=f"market-{number}"), begin=True)
    seqs = dict.fromkeys(sample.markets, 0)
    for count, (market, kind, books, raw) in enumerate(cycle(script), 1):
        clock.us += 10**6 // RATE + count * count % 199 - 99
        seqs[market] += 1
        if raw:
            buffer.write(Line(clock.us, venue=VenueEvent(market, "change", clock.us - 310, raw.decode())))
        times = clock.us // 1000 - 40, clock.us - 310, clock.us - count % 97
        writer.on_book("", encode(kind("sim", market, 1, seqs[market], "live", *times, books, times[0])))
        if count % (RATE // 4) == 0:
            writer.tick()
            file.write(buffer.take())
            if file.size >= size_bytes:
                break
    buffer.write(Line(clock.us, end="stopped"))
    file.write(buffer.take(), last=True)


def play(folder: Path) -> tuple[int, int]:
    """The number of book lines, and the last one's time."""
    playback, lines = Recording(folder).seek(source="replay", venue_events=False)
    playback.tops, count = False, 0
    for line in lines:
        playback.apply(line)
        count += line.book is not None
    return count, playback.at_us


def book_at(folder: Path, at_us: int) -> None:
    assert Recording(folder).book_at("market-0", at_us).status == "live"


def to_parquet(folder: Path, end_us: int | None, cores: int) -> None:
    with tempfile.TemporaryDirectory() as out:
        export(Recording(folder), Path(out), end=end_us, cores=cores)


def _timed(work: Callable, *args: object) -> tuple[object, float, float, float]:
    began, before = time.perf_counter(), os.times()
    result = work(*args)
    secs, cpu = time.perf_counter() - began, sum(os.times()[:4]) - sum(before[:4])
    own_kb = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return result, secs, cpu, max(own_kb, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1000


def measure(work: Callable, *args: object) -> tuple:
    """Its result, seconds, CPU seconds and the peak memory of its largest process in MB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_timed, work, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mb", type=float, default=128, help="the size of the file")
    parser.add_argument("--markets", type=int, default=200)
    parser.add_argument("--keep", type=Path, help="a directory for the recording, which is used again if it is there")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = args.keep or Path(name)
        folder.mkdir(exist_ok=True)
        if not any(folder.iterdir()):
            generate(folder, args.markets, args.mb * 1e6)
        recording = Recording(folder)
        (events, end_us), secs, cpu, _ = measure(play, folder)
        print(f"{events:,} events in {recording.parts[0].size / 1e6:.0f} MB")
        print(f"playback: {1e6 * secs / events:.1f} µs an event ({1e6 * cpu / events:.1f} of CPU)")
        times = [measure(book_at, folder, end_us - back * 3_000_000)[1] for back in range(5)]
        print(f"book_at, at the end and at four times before it: {', '.join(f'{secs:.2f}' for secs in times)} s")
        for share, cores in (0.25, 1), (0.25, int(usable_cores())), (1, int(usable_cores())):
            until_us = recording.start_us + int(share * (end_us - recording.start_us))
            _, secs, cpu, peak = measure(to_parquet, folder, until_us if share < 1 else None, cores)
            rates = f"{share * events / secs:,.0f} events a second ({share * events / cpu:,.0f} a CPU second)"
            print(f"export of {share:.0%} to Parquet on {cores} of the cores: {rates}, largest process {peak:.0f} MB")


if __name__ == "__main__":
    main()
