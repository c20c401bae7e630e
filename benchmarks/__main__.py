"""Speed and memory of the feed's code, beside other libraries' in the same run.

    make bench ARGS="--capture frames.tsv.gz"

The other modules here measure whole processes; docs/reference/performance.md says how to run each.
"""

import argparse
import logging
import platform
import sys
import tempfile
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

from benchmarks import hot_path, rivals, traffic
from benchmarks.timing import least_secs

OURS = {
    "decode": hot_path.decoding,
    "frame to updated book": hot_path.frame_to_book,
    "frame to encoded update and top": hot_path.frame_to_messages,
    "ingestor, two copies to one encoded batch": hot_path.merging,
}


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks", description=__doc__)
    traffic.add_option(parser)
    parser.add_argument("--rounds", type=int, default=7, help="each runs every library once, in turn")
    parser.add_argument("--rival-python", default=sys.executable, help="from 3.12, a newer NautilusTrader is run")
    parser.add_argument("--no-rivals", action="store_true")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    logging.disable()
    sample = traffic.captured(args.capture) if args.capture else traffic.simulated()
    frames = sample.frames
    print(f"{len(frames)} book frames of {len(sample.markets)} markets, {args.capture or 'simulated'}")
    print(f"Python {platform.python_version()}; CPU time on one core, the best of {args.rounds} rounds\n", flush=True)

    passes, results = defaultdict(list), {}
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(b"\n".join(frames))
        for _ in range(args.rounds):
            for name, measure in (OURS | {"levels": hot_path.level_updates}).items():
                passes[name].append(measure(sample))
            for name in () if args.no_rivals else ("nautilus", "official"):
                results[name] = rivals.run(name, args.rival_python, Path(file.name))
                passes[name].append(results[name]["secs"])
    secs = {name: least_secs(each) for name, each in passes.items()}

    def row(label: str, name: str, note: str = "") -> None:
        print(f"{label:54} {1e6 * secs[name] / len(frames):7.2f} µs {len(frames) / secs[name]:10,.0f} frames/s  {note}")

    def ratio(name: str) -> str:
        return f"{secs[name] / secs['frame to updated book']:.1f}x our frame to book"

    for name in OURS:
        row(f"polybus: {name}", name)
    if results:
        bids = hot_path.best_bids(sample)
        same = sum(Decimal(bid) == Decimal(bids[token]) for token, bid in results["nautilus"]["bids"].items())
        note = f"{ratio('nautilus')}; the same best bid in {same} of {len(bids)} books"
        row(f"NautilusTrader {results['nautilus']['version']}: frame to updated book", "nautilus", note)
        row(f"polymarket-client {results['official']['version']}: decode", "official", ratio("official"))
    print(f"\n{'level updates a second':54} {hot_path.levels_in(sample) / secs['levels']:10,.0f}")
    for label, size in zip(("a parsed delta", "one level of it"), hot_path.delta_bytes(sample), strict=True):
        print(f"{f'bytes for {label}':54} {size:10,.0f}")
    print(f"{'bytes for a book of 100 levels a side':54} {hot_path.book_bytes():10,.0f}")


main()
