"""Each parser of outside bytes, with samples to mutate. A target raises only if something is wrong with polybus."""

import contextlib
import json
import tempfile
from pathlib import Path

import msgspec
import zstandard

from polybus.book import exact_price, exact_size
from polybus.polymarket import gamma_rows, names
from polybus.recording import Recording, RecordingError
from polybus.recording.tables import TABLES, Tabulator
from polybus.runtime.bus.requests import parse_request
from polybus.sim import SimSettings, Venue
from polybus.wire import subjects
from polybus.wire.catalogue import FollowRequest, MarketRequest, SearchRequest, UnfollowRequest
from polybus.wire.errors import RequestError
from polybus.wire.orders import HaltRequest, LedgerRequest
from polybus.wire.recycle import RecycleRequest
from tests.support import frames
from tests.support.frames import MARKET, NO, YES, entry
from tests.support.markets import make_market
from tests.support.pipeline import Pipeline

NEIGHBOUR = make_market(2, market="0xneighbour")
GOLDEN = Path(__file__).parents[1] / "recording" / "golden"


def two_markets():
    openings = [
        frames.opening(5, token, [("0.4", "1")], [("0.6", "1")]).replace(MARKET.market.encode(), record.market.encode())
        for record in (MARKET, NEIGHBOUR)
        for token in record.tokens
    ]
    return Pipeline([MARKET, NEIGHBOUR], openings)


def frame(data):
    pipeline = two_markets()
    neighbour = pipeline.worker.markets[NEIGHBOUR.market]
    before = neighbour.snapshot()
    for line in data.split(b"\n"):
        pipeline.give(line)
    assert before.status == "live" and (neighbour.snapshot() == before or b"neighbour" in data)
    market = pipeline.worker.markets[MARKET.market]
    assert not pipeline.worker.context.counts.feed_faults["error"]
    for levels in market.snapshot().books:
        assert all((exact_price(price), exact_size(size)) == (price, size) for price, size in levels.bids + levels.asks)
    assert all(0 <= message.get("event_ms", 0) < 2**53 for message in pipeline.published)


def frame_samples():
    stated = {"hash": "", "epoch": "e", "seq": 7, "best_bid": "0.41", "best_ask": "0.6"}
    events = [
        frames.delta(6, entry("BUY", "0.41", "2.5", **stated), entry("SELL", "0.59", "2.5", NO)),
        frames.delta(7, entry("BUY", "0.41", "0", NEIGHBOUR.tokens[0])),
        frames.book(8, bids=[("0.1", "3")], epoch="e", seq="8"),
        frames.opening(9, YES, [("0.3", "1")], epoch="f", seq=1) + b"\n" + frames.opening(9, NO),
        frames.event("price_change", 6, asset_id=YES, changes=[{"price": "0.4", "size": "7", "side": "BUY"}]),
        frames.event("last_trade_price", 6, asset_id=YES, price="0.6", size="1", side="BUY", transaction_hash="0x1"),
        frames.event("tick_size_change", 6, asset_id=YES, new_tick_size="0.001"),
        frames.event("market_resolved", 6, winning_asset_id=YES),
        frames.event("new_market", 6, condition_id="0x3", slug="new"),
    ]
    return [*events, b"[%s,%s]" % (events[0], events[5]), b"PONG", b"NO NEW ASSETS"]


def gamma(data):
    listings = []
    with contextlib.suppress(*gamma_rows.UNREADABLE):
        listings.append(gamma_rows.read_market(data))
    with contextlib.suppress(*gamma_rows.UNREADABLE):
        listings += gamma_rows.read_event(data).listings
    for listing in listings:
        record = listing.record
        assert subjects.is_part(record.market) and subjects.is_part(record.group)
        assert exact_price(record.tick_size) == record.tick_size
        assert all(abs(ms or 0) < 2**53 for ms in (record.start_ms, record.end_ms))
        assert msgspec.json.decode(msgspec.json.encode(listing), type=type(listing)) == listing


def gamma_samples():
    venue = Venue(SimSettings(markets=12, event_size=2, series_ahead=1), 1_800_000_000_000)
    pages = {kind: venue.gamma.get(f"/{kind}/keyset", "version=v1&version=v2").json() for kind in ("markets", "events")}
    return [json.dumps(row).encode() for kind, page in pages.items() for row in page[kind]]


def request(data):
    for shape in (
        MarketRequest,
        FollowRequest,
        UnfollowRequest,
        SearchRequest,
        RecycleRequest,
        HaltRequest,
        LedgerRequest,
    ):
        with contextlib.suppress(RequestError):
            parsed = parse_request(data, shape)
            for kind in ("market", "event", "series"):
                if text := getattr(parsed, kind, None):
                    names.meanings(text, kind)


def request_samples():
    bodies = [
        {"market": "https://polymarket.com/event/some-event/some-market?tid=1"},
        {"series": "btc-up-or-down-5m", "owner": "bot", "ttl_secs": 30},
        {"event": "btc-updown-5m-1800000000", "owner": "bot"},
        {"query": "rain", "state": "subscribed", "offset": 0, "limit": 10},
        {"market": "0x" + "ab" * 32, "shard": 1, "reason": "why not"},
    ]
    return [json.dumps(body).encode() for body in bodies]


def recording(data):
    """Text is compressed first, since the checksums would stop nearly every mutation of a whole file."""
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(RecordingError):
        path = Path(folder, "fuzzed.jsonl.zst")
        path.write_bytes(zstandard.compress(data) if data.startswith(b"{") else data)
        list(Tabulator(TABLES).batches(Recording(path, warn=lambda text: None).messages()))


def recording_samples():
    whole = min(GOLDEN.rglob("*.zst")).read_bytes()
    lines = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress(whole).splitlines(True)
    return [whole, b"".join(lines[:25]), b"".join(lines[:8] + lines[-8:])]


TARGETS = {
    "frame": (frame, frame_samples),
    "gamma": (gamma, gamma_samples),
    "request": (request, request_samples),
    "recording": (recording, recording_samples),
}
