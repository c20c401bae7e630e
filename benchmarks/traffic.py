"""The frames that benchmarks run on: book events, one to a frame, from the simulator or from a capture."""

import argparse
import gzip
import json
from dataclasses import dataclass
from pathlib import Path

from polybus.exchange import stream
from polybus.polymarket.codec import PolymarketCodec
from polybus.sim import SimSettings, Venue
from polybus.wire.market import Market, Outcome

START_MS = 1_800_000_000_000


@dataclass
class Traffic:
    markets: dict[str, Market]
    openings: dict[str, list[bytes]]
    events: list[stream.Event]

    @property
    def frames(self) -> list[bytes]:
        return [raw for raws in self.openings.values() for raw in raws] + [event.raw for event in self.events]


def add_option(parser: argparse.ArgumentParser) -> None:
    def file(name: str) -> Path:
        if not Path(name).is_file():
            raise argparse.ArgumentTypeError(f"there is no file {name}")
        return Path(name)

    parser.add_argument("--capture", type=file, help="frames, one a line after the last tab; default: simulated")


def simulated(markets: int = 20, depth: int = 100, secs: int = 15) -> Traffic:
    venue = Venue(SimSettings(markets=markets, depth=depth, rate=2000, series=(), quirks=False), START_MS)
    tokens = [token for market in venue.markets.values() for token in market.tokens]
    sockets = [venue.connect() for _ in range(0, len(tokens), 500)]
    for index, socket in enumerate(sockets):
        socket.receive(json.dumps({"type": "market", "assets_ids": tokens[500 * index : 500 * (index + 1)]}))
    frames = []
    for step in range(secs * 10 + 1):
        venue.advance(START_MS + 100 * step)
        frames += [frame.encode() for socket in sockets for frame in socket.due()]
    return _sort_out(frames)


def captured(path: Path) -> Traffic:
    """Each line ends, after its last tab if it has any, in one frame as received. The file may be gzipped."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as lines:
        return _sort_out([line.rstrip().rpartition(b"\t")[2] for line in lines])


def _sort_out(frames: list[bytes]) -> Traffic:
    codec = PolymarketCodec()
    openings: dict[str, dict[str, bytes]] = {}
    events = []
    for event in (event for frame in frames for event in codec.split(frame) if event.kind <= stream.OPENING):
        if event.kind == stream.OPENING and event.token not in openings.get(event.market, ()):
            openings.setdefault(event.market, {})[event.token] = event.raw
        elif books := openings.get(event.market):
            events.append(event)
            for token, *_ in event.changes or ():
                if token not in books:  # a capture may have subscribed to one outcome only
                    empty = json.loads(next(iter(books.values()))) | {"asset_id": token, "bids": [], "asks": []}
                    books[token] = json.dumps(empty).encode()
    if not events:
        raise SystemExit("benchmarks: there are no book events after an opening book")
    markets = {key: _record(key, list(books)) for key, books in openings.items()}
    return Traffic(markets, {key: list(books.values()) for key, books in openings.items()}, events)


def _record(key: str, tokens: list[str]) -> Market:
    outcomes = tuple(map(Outcome, ("Yes", "No"), tokens))
    return Market(
        market=key, group="g", slug="s", question="?", outcomes=outcomes, tick_size="0.01", min_order_size="5"
    )
