"""Writes frames in each layout that `polybus import` reads, imports them, and reads the recording back."""

import gzip
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from polybus.book import Book, BookState
from polybus.importer.layouts import Keys
from polybus.importer.run import ImportOptions, import_files
from polybus.recording import Gap, Recording
from polybus.sim import SimSettings, Venue
from polybus.wire.books import BookMessage
from tests.support.settings import make_settings

START_MS = 1_800_000_000_000
LAG_US = 20_000


def iso(at_us):
    return (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=at_us)).isoformat()


def parsed(frame):
    return frame if frame == "PONG" else json.loads(frame)


LINES = {
    "tabs": lambda us, frame: f"{us * 1000}\tpolymarket\t{frame}",
    "polydata": lambda us, frame: f'{{"recv_ts": {Decimal(us) / 10**6}, "raw": {json.dumps(frame)}}}',
    "ingestor": lambda us, frame: json.dumps({"timestamp": iso(us), "message_type": "feed_message", "content": frame}),
    "doctor": lambda us, frame: json.dumps({"socket": 1, "received_us": us, "frame": frame}),
    "nested": lambda us, frame: json.dumps({"t": us, "data": {"message": parsed(frame)}}, sort_keys=True),
    "bare": lambda us, frame: frame,
}
KEYS = {"nested": Keys("data.message", "t")}
LAYOUTS = [*LINES, "pmxt"]
PACKERS = {".gz": gzip.compress, ".zst": zstandard.compress}

_TIME, _PRICE = pa.timestamp("ms", "UTC"), pa.decimal128(9, 4)
PMXT = pa.schema(
    {"timestamp_received": _TIME, "timestamp": _TIME, "market": pa.binary(66)}
    | dict.fromkeys(("event_type", "asset_id", "bids", "asks", "side", "transaction_hash"), pa.string())
    | dict.fromkeys(("price", "best_bid", "best_ask", "old_tick_size", "new_tick_size"), _PRICE)
    | {"size": pa.decimal128(18, 6), "fee_rate_bps": pa.uint16()}
)


def events_of(frame):
    return [] if frame == "PONG" else found if isinstance(found := json.loads(frame), list) else [found]


def text_of(frames, layout="tabs"):
    return "".join(LINES[layout](at_us, frame) + "\n" for at_us, frame in frames).encode()


def write(path, frames, layout="tabs"):
    """`frames` are times and texts. The path's suffix chooses the compression."""
    if layout == "pmxt":
        return write_rows(path, [row for at_us, frame in frames for row in pmxt_rows(at_us, frame)])
    path.write_bytes(PACKERS.get(path.suffix, bytes)(text_of(frames, layout)))
    return path


def pmxt_rows(at_us, frame):
    for event in events_of(frame):
        if event["event_type"] in ("book", "price_change", "last_trade_price", "tick_size_change"):
            for entry in event.get("price_changes", [{}]):
                row = event | entry | {"timestamp_received": at_us // 1000, "timestamp": int(event["timestamp"])}
                for side in ("bids", "asks") if "bids" in row else ():
                    row[side] = json.dumps([[level["price"], level["size"]] for level in row[side]])
                yield row | {"fee_rate_bps": 0}


def write_rows(path, rows, **options):
    rows = sorted(rows, key=lambda row: (row["market"], row["asset_id"], row["timestamp_received"]))
    decimals = [field.name for field in PMXT if pa.types.is_decimal(field.type)]
    rows = [row | {name: Decimal(row[name]) for name in decimals if row.get(name)} for row in rows]
    pq.write_table(pa.Table.from_pylist(rows, PMXT), path, **options)
    return path


def simulate(seed=1, secs=10, **settings):
    """The venue, and the frames of one socket with their times."""
    usual = {"markets": 3, "rate": 40, "depth": 4, "series": (), "neg_risk_events": 0, "history": True}
    venue = Venue(SimSettings(seed=seed, **usual | settings), START_MS)
    return venue, list(listen(venue, secs))


def listen(venue, secs, step_ms=5):
    socket = venue.connect()
    tokens = [token for market in venue.markets.values() for token in market.tokens]
    socket.receive(json.dumps({"type": "market", "assets_ids": tokens, "custom_feature_enabled": True}))
    start_ms = int(venue.now_ms)
    for ms in range(start_ms, start_ms + 1000 * secs, step_ms):
        venue.advance(ms)
        yield from ((1000 * ms + LAG_US, frame) for frame in socket.due())


class Imported:
    """Imports the files, by default offline, and keeps what a subscriber of the recording would see."""

    def __init__(self, out, *paths, settings=None, offline=True, **options):
        self.out = out
        settings = make_settings({"data_dir": out.parent / "data"} | (settings or {}))
        self.report = import_files(paths, out, settings, ImportOptions(offline=offline, **options))
        self.warnings = []
        self.messages = list(Recording(out, warn=self.warnings.append).messages())
        self.gaps = [gap for _, gap in self.of(Gap)]
        assert not self.warnings and all(gap.origin == "feed" for gap in self.gaps)
        assert len(self.gaps) == self.report.gaps.total()

    def of(self, kind):
        return [(at_us, message) for at_us, message in self.messages if isinstance(message, kind)]

    def states(self):
        """The time, the message and each token's bids and asks after it."""
        books = {}
        for at_us, message in self.of(BookMessage):
            state = books.setdefault(message.market, BookState[Book]())
            state.apply(message)
            yield at_us, message, {token: (dict(book.bids), dict(book.asks)) for token, book in state.books.items()}

    def statuses(self, market=None):
        """Each change of status, with its time in milliseconds from `START_MS`."""
        changes = []
        for at_us, message in self.of(BookMessage):
            if market in (None, message.market) and (not changes or changes[-1][1] != message.status):
                changes.append((at_us // 1000 - START_MS, message.status))
        return changes
