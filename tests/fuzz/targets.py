"""Each parser of outside bytes, with samples to mutate. A target raises only if something is wrong with polybus."""

import contextlib
import json
import tempfile
from pathlib import Path
from random import Random

import msgspec
import zstandard

from polybus.book import exact_price, exact_size
from polybus.exchange.sequence import SequenceRule
from polybus.ingestor.intake import Intake
from polybus.ingestor.leg import MEMBER
from polybus.ingestor.outlet import Outlet
from polybus.ingestor.pool import Pool
from polybus.ingestor.stream import Requests, Stream
from polybus.ingestor.trades import Memory
from polybus.polymarket import gamma_rows, names
from polybus.recording import Recording, RecordingError
from polybus.recording.tables import TABLES, Tabulator
from polybus.runtime.bus.requests import parse_request
from polybus.runtime.messages import feed
from polybus.sim import SimSettings, Venue
from polybus.wire import subjects
from polybus.wire.catalogue import FollowRequest, MarketRequest, SearchRequest, UnfollowRequest
from polybus.wire.errors import RequestError
from polybus.wire.orders import HaltRequest, LedgerRequest
from polybus.wire.recycle import RecycleRequest
from polybus.worker.desk import Desk
from polybus.worker.market import MarketState
from polybus.worker.partition import Partition
from tests.simulation.network import Clock, Time
from tests.simulation.world import EXCHANGE, NoObserver
from tests.support import frames
from tests.support.frames import MARKET, NO, YES, entry
from tests.support.markets import make_market
from tests.support.settings import make_settings

SETTINGS = make_settings()
NEIGHBOUR = make_market(2, market="0xneighbour")
GOLDEN = Path(__file__).parents[1] / "recording" / "golden"


class Pipeline:
    """An ingestor's intake joined to a worker's partition, with two live markets."""

    def __init__(self):
        clock, self.published = Clock(Time()), []
        rule = SequenceRule()
        self.outlet = Outlet("ingestor", self, rule)
        pool = Pool(SETTINGS, EXCHANGE, self, self.outlet, rule, Random(0))
        self.intake = Intake(pool, Memory(SETTINGS.exchange_config.dedup), clock)
        desk = Desk(EXCHANGE, self.publish, clock, NoObserver(), lambda after: after + 1)
        self.partition = Partition(0, desk, lambda record: self.partition.markets[record.market])
        self.partition.begin(None)
        self.leg = pool.dial(0, MEMBER, 0)
        for record in (MARKET, NEIGHBOUR):
            self.partition.markets[record.market] = MarketState(record, desk)
            stream = Stream(record, 0, self.outlet, Requests(), rule, pool.counts, dedup=True)
            stream.partition = 0
            stream.arbiter.resume(None, [], 0)
            self.leg.enqueue(stream)
            self.leg.subscribe([stream], 0, 0, 0)
            for token in record.tokens:
                opening = frames.opening(5, token, [("0.4", "1")], [("0.6", "1")])
                self.give(opening.replace(MARKET.market.encode(), record.market.encode()))

    def give(self, frame):
        self.intake.frames(self.leg, [frame], 0)
        self.outlet.flush(0)

    def publish(self, subject, payload):
        if subject.startswith(feed.SUBJECT):
            self.partition.receive(feed.decode(payload), False)
        else:
            self.published.append(json.loads(payload))

    def dial(self, leg): ...
    def send(self, leg, text): ...


def frame(data):
    pipeline = Pipeline()
    neighbour = pipeline.partition.markets[NEIGHBOUR.market]
    before = neighbour.snapshot()
    for line in data.split(b"\n"):
        pipeline.give(line)
    assert before.status == "live" and (neighbour.snapshot() == before or b"neighbour" in data)
    market = pipeline.partition.markets[MARKET.market]
    assert not market._desk.counts.feed_faults["error"]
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
        tabulator = Tabulator(frozenset(TABLES))
        for at_us, message in Recording(path, warn=lambda text: None).messages():
            tabulator.rows(at_us, message)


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
