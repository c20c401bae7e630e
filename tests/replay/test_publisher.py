import json

import pytest

from polybus.replay.publisher import ReplayPublisher
from polybus.wire.health import SURVIVAL, Coverage, Health
from polybus.wire.market import Basket, Outcome
from tests.recording.harness import RecorderHarness, encode
from tests.support.markets import make_market
from tests.support.settings import make_settings


def record_an_opportunity(folder, level=0, healthy_secs=0):
    """NO on both members costs 1.20, and for two seconds 0.90. It pays at least 1."""
    harness = RecorderHarness(folder)
    fields = {"group": "election", "event": "election", "neg_risk": True, "basket": Basket("basket", 2)}
    first, second = (harness.add(make_market(number, **fields), bids=(), asks=()) for number in (1, 2))
    harness.hear(*(worker.update(asks=[("0.6", "100")], outcome=1) for worker in (first, second)))
    harness.writer.on_health("", encode(Health(source="sim", sent_us=0, level=level, coverage=Coverage())))
    harness.clock.advance(healthy_secs)
    harness.hear(first.update(asks=[("0.3", "100")], outcome=1), after=2)
    harness.hear(first.update(asks=[("0.3", "0")], outcome=1))
    for worker, winner in (first, "101"), (second, "202"):
        harness.hear(worker.news("resolved", {"state": "resolved", "winner": winner}))
    harness.stop()
    return harness


def replay(harness):
    published, settings = [], make_settings()
    playback, lines = harness.read().seek(source="replay")
    publisher = ReplayPublisher(
        settings.strategies, settings.trader, playback, lambda subject, body: published.append((subject, encode(body)))
    )
    publisher.open()
    for line in lines:
        publisher.play(line)
    publisher.close("the end")
    return published


def trading(published):
    return [payload for subject, payload in published if subject in ("pm.v1.arb.election", "pm.v1.order.election")]


def test_strategies_and_paper_trading_depend_on_the_recording_alone(tmp_path):
    harness = record_an_opportunity(tmp_path)
    published = replay(harness)
    assert published == replay(harness)
    by_type = {body["type"]: body for body in map(json.loads, trading(published))}
    assert by_type.keys() >= {"opened", "approved", "executed", "closed", "settled"}
    assert (by_type["executed"]["result"], by_type["executed"]["profit"]) == ("filled", "10")
    assert {body["source"] for body in by_type.values()} == {"replay"}


@pytest.mark.parametrize("health", [{"level": SURVIVAL}, {"healthy_secs": 4}])
def test_nothing_is_executed_where_health_was_bad_or_silent(tmp_path, health):
    types = {json.loads(payload)["type"] for payload in trading(replay(record_an_opportunity(tmp_path, **health)))}
    assert "rejected" in types
    assert "executed" not in types


def test_a_record_that_does_not_fit_its_books_is_replayed_but_not_priced(tmp_path):
    harness = RecorderHarness(tmp_path)
    worker = harness.add(make_market(group="election"))
    harness.hear(worker.news("tick_size", {"outcomes": (Outcome("Yes", "101"), Outcome("No", "999"))}))
    harness.hear(worker.update(asks=[("0.1", "100")]), after=1)
    harness.stop()
    published = replay(harness)
    assert not trading(published)
    assert "update" in {json.loads(payload)["type"] for _, payload in published}
