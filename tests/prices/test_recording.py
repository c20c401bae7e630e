from decimal import Decimal

import pytest
from msgspec.structs import replace

from polybus.wire.prices import PriceGap, PriceUpdate
from tests.recording.harness import RecorderHarness, encode
from tests.support.markets import make_market, make_price


@pytest.fixture
def harness(tmp_path):
    harness = RecorderHarness(tmp_path)
    harness.add(make_market(underlying="btcusd"))
    harness.add(make_market(2))
    return harness


def tick(harness, seq, **fields):
    """And its heartbeat."""
    price = make_price(seq, harness.clock.us, **fields)
    for message in price, replace(price, sent_us=price.sent_us + 1):
        harness.writer.prices.on_price("", encode(message))
    harness.clock.advance(1)


def test_prices_come_with_their_markets_and_every_file_has_the_last(harness):
    tick(harness, 1)
    tick(harness, 1, symbol="ethusd")
    harness.rotate()
    tick(harness, 2, value="65000.123456789012345678")
    harness.stop()
    recording = harness.read()
    assert [len(recording.prices(only)) for only in ((), "market-1", "btcusd", "market-2")] == [3, 2, 2, 0]
    assert recording.prices()["value"][-1] == Decimal("65000.123456789012345678")
    playback = harness.read(harness.paths[1]).seek("+0s", only="market-1", source="replay").playback
    assert [(each.symbol, each.source) for each in playback.opening() if isinstance(each, PriceUpdate)] == [
        ("btcusd", "replay")
    ]


@pytest.mark.parametrize("trouble", ["skip", "silence", "bus", "restart"])
def test_what_the_recorder_missed_is_a_gap(harness, trouble):
    tick(harness, 1)
    if trouble == "silence":
        harness.clock.advance(5)
        harness.writer.tick()
    elif trouble == "bus":
        harness.writer.lose_all("bus", "away")
    elif trouble == "restart":
        harness.kill()
        harness.start()
    tick(harness, 5)
    harness.stop()
    (first, *_, last), [gap] = harness.messages(PriceUpdate), harness.messages(PriceGap)
    assert (gap.from_ms, gap.to_ms) == (first.event_ms, last.event_ms)
    assert harness.read().prices()["value"].null_count() == (trouble != "skip")
    assert len(harness.read().table("price_gaps")) == 1


def test_a_result_that_comes_after_the_market_has_gone_is_in_its_row(harness):
    worker = harness.workers[make_market().market]
    harness.hear(worker.status("closed"), after=6)
    harness.writer.tick()
    harness.hear(worker.news("resolved", {"winner": "101", "price_to_beat": "65000.5"}))
    harness.stop()
    assert harness.read().markets("market-1").select("winner_name", "price_to_beat").rows() == [
        ("Yes", Decimal("65000.5"))
    ]
