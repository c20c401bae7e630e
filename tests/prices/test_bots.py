"""Prices as a bot gets them: from a cluster, a replay and a backtest."""

import asyncio
from decimal import Decimal

import pytest

from polybus.backtest import backtest
from polybus.client import MarketChange, Order, Price, PriceGap, connect
from polybus.client import prices as client_prices
from polybus.client.bot import load_bot
from polybus.recording import Recording
from polybus.replay.player import Player, ReplayPace
from polybus.wire import prices as wire
from polybus.wire import subjects
from polybus.wire.market import Outcome
from tests.backtest.recordings import begin, change
from tests.client.publisher import Source, publishing
from tests.recording.harness import START_US, encode
from tests.recording.test_golden import V2
from tests.support.cluster import ROOT
from tests.support.markets import make_price
from tests.support.settings import make_settings

BOT = ROOT / "examples/market_maker.py"


async def test_a_feed_gets_its_windows_prices_once_with_skips_and_silence(nats_url, monkeypatch):
    monkeypatch.setattr(client_prices, "SILENT_SECS", 1)
    source = Source(underlying="btcusd", twap_secs=60, price_to_beat="65000.5")
    async with publishing(nats_url, source) as publisher, connect(nats_url, heartbeat_secs=1) as client:
        feed = await client.follow("market-1")
        book, events = await feed.book(), feed.events()
        assert feed.price(book) is None and book.price_to_beat == Decimal("65000.5")
        for price in make_price(1, 1000), make_price(1, 1000), make_price(7, 0, symbol="ethusd"), make_price(3, 3000):
            await publisher.nc.publish(subjects.price(price.symbol), encode(price))
        seen = []
        async for event in events:
            if isinstance(event, Price):
                seen.append((event.value, event.status))
            elif isinstance(event, PriceGap):
                seen.append((event.from_ms, event.to_ms))
            if len(seen) == 4:
                break
        assert seen == [(65001, "live"), (1, 3), (65003, "live"), (65003, "stale")]
        assert not feed.price(book).live and feed.price(book, "spot") is None


BINANCE = {"resolution_source": "https://www.binance.com/en/trade/BTC_USDT"}
CHAINLINK = {"resolution_source": "https://data.chain.link/streams/btc-usd", "twap_secs": 60}


@pytest.mark.parametrize(
    ("window", "kind", "given"),
    [
        (BINANCE, "spot", {"binance"}),
        (BINANCE | {"twap_secs": 60}, "twap", {"binance"}),
        ({"resolution_source": "https://exchange.example/BTC-USD"}, "spot", set()),
        (CHAINLINK, "spot", {"chainlink", "pyth", "binance"}),
        (CHAINLINK, "twap", {"chainlink"}),
        ({}, "spot", {"chainlink", "pyth", "binance"}),
    ],
)
async def test_a_window_gets_no_price_that_could_be_taken_for_its_own(nats_url, window, kind, given):
    source = Source(underlying="btcusd", **window)
    async with publishing(nats_url, source) as publisher, connect(nats_url) as client:
        feed = await client.follow("market-1")
        book, events, seen = await feed.book(), feed.events(), set()
        await client.find("market-1")  # a round trip, after which the server has the subscription to prices
        for seq, provider in enumerate(("chainlink", "pyth", "binance"), 1):
            price = make_price(seq, 1000 * seq, kind=kind, window_secs=60 if kind == "twap" else 0, provider=provider)
            await publisher.nc.publish(subjects.price("btcusd"), encode(price))
            async for event in events:
                if isinstance(event, Price):
                    break
            if latest := feed.price(book, kind):
                seen.add(latest.provider)
        assert seen == given


async def note_prices(client, seen):
    feed = await client.subscribe("btc-updown-5m")
    async for event in feed.events():
        if isinstance(event, Price) and event.live:
            seen.append((client.now_us, event.kind, event.value))
        elif isinstance(event, PriceGap):
            seen.append((client.now_us, event.kind, event.from_ms))
        elif isinstance(event, MarketChange) and event.type == "price_to_beat":
            seen.append((client.now_us, event.slug, event.price_to_beat))


async def test_a_replay_and_a_backtest_give_the_recorded_prices_at_their_times(nats_url):
    recording, recorded, tested, replayed = Recording(V2), [], [], []
    for at_us, message in recording.messages("+5s"):
        if isinstance(message, wire.PriceUpdate) and message.status == "live":
            recorded.append((at_us, message.kind, Decimal(message.value)))
        elif isinstance(message, PriceGap):
            recorded.append((at_us, message.kind, message.from_ms))
        elif getattr(message, "type", None) == "price_to_beat":
            recorded.append((at_us, message.record.slug, Decimal(message.record.price_to_beat)))
    backtest(note_prices, V2, params={"seen": tested}, start="+5s", settings=make_settings())
    cursor, pace = recording.seek("+5s", source="replay"), ReplayPace(None, lossless=True, consumers=1)
    playing = asyncio.create_task(Player(make_settings({"nats_url": nats_url}), recording, cursor, pace).run(0.05))
    async with connect(nats_url) as client:
        await note_prices(client, replayed)
    await playing
    later = [
        [each for each in seen if each[0] > recording.start_us + 5 * 10**6] for seen in (recorded, tested, replayed)
    ]
    assert later[0] == later[1] == later[2] and len(later[0]) > 70


@pytest.mark.parametrize(
    ("fields", "bids"),
    [
        (None, {("Up", "0.4"), ("Down", "0.4")}),
        ({"value": "65000"}, {("Up", "0.4"), ("Down", "0.4")}),
        ({"value": "65080"}, {("Up", "0.4"), ("Down", "0.16")}),
        ({"value": "65080", "provider": "binance"}, {("Up", "0.4"), ("Down", "0.4")}),
        ({"value": "65080", "status": "stale"}, set()),
    ],
)
def test_the_example_never_bids_above_the_value_by_the_underlying(tmp_path, fields, bids):
    window = {"series": "btc-updown-5m", "group": "btc-updown-5m", "start_ms": START_US // 1000}
    window |= {"end_ms": START_US // 1000 + 300_000, "outcomes": (Outcome("Up", "101"), Outcome("Down", "102"))}
    harness, worker = begin(tmp_path, **window, underlying="btcusd", twap_secs=60, price_to_beat="65000")
    for seq in range(1, 7):
        for kind in ({"kind": "spot", "window_secs": 0}, {}) if fields else ():
            harness.writer.prices.on_price("", encode(make_price(seq, harness.clock.us, **kind, **fields)))
        harness.hear(change(worker, [("0.4", str(seq))]), after=0.5)
    harness.stop()
    placed = set()

    async def watched(client):
        async def note():
            async for event in feed.events(account):
                if isinstance(event, Order):
                    placed.add((event.outcome, f"{event.price.normalize()}"))

        feed, account = await client.follow("btc-updown-5m"), await client.account("maker")
        await asyncio.gather(note(), load_bot(BOT, {})(client))

    backtest(watched, tmp_path, start="+0.025s", settings=make_settings())
    assert placed == bids
