"""How quickly `polybus import` runs on one core, and whether its memory grows with the capture.

    python -m benchmarks.importing

The capture is simulated traffic of 10 markets with 30 levels a side, in gzip, with each frame as a string in a line of
JSON. About one frame in six is a `best_bid_ask`, which changes no book. Each run is a process of its own,
and the median is shown.
"""

import argparse
import gzip
import tempfile
from itertools import islice
from pathlib import Path
from statistics import median

from benchmarks.recordings import measure
from polybus.importer.run import ImportOptions, import_files
from polybus.sim import SimSettings, Venue
from tests.importer.captures import START_MS, listen, text_of
from tests.support.settings import make_settings

LEAST_RATE = 15_000
MOST_GROWTH = 1.2


def generate(path: Path, frames: int) -> None:
    venue = Venue(SimSettings(markets=10, depth=30, rate=120, series=(), neg_risk_events=0), START_MS)
    with gzip.open(path, "wb", compresslevel=1) as file:
        for frame in islice(listen(venue, secs=10**6, step_ms=10), frames):
            file.write(text_of([frame], "polydata"))


def run(path: Path) -> None:
    with tempfile.TemporaryDirectory() as out:
        report = import_files([path], Path(out), make_settings(), ImportOptions(offline=True))
    assert report.gaps.total() <= 1, "only the burst that the capture's end may cut can be a gap"


def compare(frames: int, runs: int) -> bool:
    """Whether a capture of ten times `frames` was imported quickly enough, in hardly more memory."""
    memory, rates = [], []
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            measure(generate, path := Path(folder) / "capture.jsonl.gz", times * frames)
            results = [measure(run, path) for _ in range(runs)]
        read = times * frames
        _, cpu_secs, peak = map(median, zip(*(result[1:] for result in results), strict=True))
        print(f"import of {read:>9,} frames: {read / cpu_secs:,.0f} a second of CPU, {peak:.0f} MB")
        memory.append(peak)
        rates.append(read / cpu_secs)
    return rates[1] >= LEAST_RATE and memory[1] <= MOST_GROWTH * memory[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frames", type=int, default=50_000, help="in the shorter capture")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    raise SystemExit(not compare(args.frames, args.runs))
