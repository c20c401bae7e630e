from collections import Counter
from itertools import islice

import pytest

from polybus.trader.journal_writer import LOST
from polybus.trading.core.engine import Engine
from polybus.trading.journal import WriteQueue
from tests.simulation.trading import TradingWorld
from tests.support.broken_limits import BROKEN_LIMITS


def test_no_order_is_sent_twice_or_lost_and_no_limit_is_passed():
    worlds = [TradingWorld(seed).run() for seed in range(25)]
    seen = sum((world.seen for world in worlds), Counter())
    hard = "bot", "other", "strategies-live", "failed", "sales of earlier shares", "near the loss limit"
    assert [name for name in hard if seen[name] < 5] == []
    assert {kind for world in worlds for _, kind in world.faults} >= {"crash", "pause", "split", "freeze", "fail"}


def test_a_trader_halts_when_redis_goes_back():
    worlds = (TradingWorld(seed).run() for seed in range(100, 200))
    for world in islice((world for world in worlds if world.rolled_back), 3):
        assert world.redis.copy().ledgers.snapshot.live.halt_reason == LOST


def store_at_once(self, entry, messages, urgent=True, add=WriteQueue.add):
    add(self, entry, messages)
    self.mark_stored(self.length)


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (Engine, "repeat_of", lambda self, request: None),
        (Engine, "_take_over", lambda self: None),
        (WriteQueue, "add", store_at_once),
    ],
)
def test_the_schedules_notice_a_missing_safeguard(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError):
        for seed in range(25):
            TradingWorld(seed).run()


@pytest.mark.parametrize("rule", BROKEN_LIMITS)
def test_the_wallet_shows_a_limit_whose_rule_is_taken_out(monkeypatch, rule):
    break_it, symptom = BROKEN_LIMITS[rule]
    break_it(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        for seed in range(200):
            TradingWorld(seed).run()
