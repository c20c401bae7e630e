"""Speed and memory of the feed's code, beside other libraries' in the same run.

    make bench ARGS="--capture frames.tsv.gz"

The other modules here measure whole processes; docs/performance.md says how to run each.
"""

import argparse
import logging
import platform
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

from benchmarks import hot_path, rivals, traffic


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks", description=__doc__)
    parser.add_argument("--capture", type=Path, help="frames, one a line after the last tab; default: simulated")
    parser.add_argument("--rival-python", default=sys.executable, help="from 3.12, a newer NautilusTrader is run")
    parser.add_argument("--no-rivals", action="store_true")
    args = parser.parse_args()
    if args.capture and not args.capture.is_file():
        parser.error(f"there is no file {args.capture}")
    logging.disable()
    sample = traffic.captured(args.capture) if args.capture else traffic.simulated()
    count = len(sample.frames)
    print(f"{count} book frames of {len(sample.markets)} markets, {args.capture or 'simulated'}")
    print(f"Python {platform.python_version()}; CPU time on one core, the best of several passes\n")

    def row(name: str, secs: float, note: str = "") -> None:
        print(f"{name:58} {1e6 * secs / count:7.2f} µs {count / secs:12,.0f} frames/s  {note}", flush=True)

    row("polybus: decode", hot_path.decoding(sample))
    ours, books = hot_path.frame_to_book(sample)
    row("polybus: frame to updated book", ours)
    row("polybus: frame to encoded update and top", hot_path.frame_to_messages(sample))
    row("polybus: ingestor, two copies to one encoded batch", hot_path.merging(sample))
    if not args.no_rivals:
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(b"\n".join(sample.frames))
            version, result = rivals.run("nautilus", args.rival_python, Path(file.name))
            same = sum(
                Decimal(bid.replace("None", "0")) == Decimal(books[token].best_bid or 0)
                for token, bid in result["bids"].items()
            )
            note = f"{result['secs'] / ours:.1f}x ours; the same best bid in {same} of {len(books)} books"
            row(f"NautilusTrader {version}: frame to updated book", result["secs"], note)
            version, result = rivals.run("official", args.rival_python, Path(file.name))
            row(
                f"polymarket-client {version}: decode",
                result["secs"],
                f"{result['secs'] / ours:.1f}x our frame to book",
            )
    print(f"\n{'level updates a second':58} {hot_path.level_updates(sample):10,.0f}")
    print(f"{'bytes for one entry of a parsed delta':58} {hot_path.delta_bytes(sample):10,.0f}")
    print(f"{'bytes for a book of 100 levels a side':58} {hot_path.book_bytes():10,.0f}")


main()
