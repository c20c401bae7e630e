import pytest

from polybus.trader.journal_writer import LOST
from polybus.trading.journal import Journal
from polybus.trading.manager import OrderManager
from polybus.trading.risk import RiskLimits
from tests.simulation.trading import TradingWorld


def test_no_order_is_sent_twice_or_lost_and_no_limit_is_passed():
    worlds = [TradingWorld(seed).run() for seed in range(25)]
    assert sum(len(world.venue.orders) for world in worlds) > 250
    assert {kind for world in worlds for _, kind in world.faults} >= {"crash", "pause", "split", "freeze", "fail"}


@pytest.mark.parametrize("seed", [214, 286, 302, 397])
def test_a_trader_halts_when_redis_loses_what_only_another_trader_saw(seed):
    world = TradingWorld(seed).run()
    assert world.rolled_back and world.redis.copy().ledger.state.halt_reason == LOST


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (OrderManager, "repeat_of", lambda self, request: None),
        (OrderManager, "take_over", lambda self: None),
        (RiskLimits, "refusal", lambda *args: None),
        (
            Journal,
            "append",
            lambda self, entry, append=Journal.append: (append(self, entry), self.mark_stored(self.length)),
        ),
    ],
)
def test_the_schedules_notice_a_missing_safeguard(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError):
        for seed in range(25):
            TradingWorld(seed).run()
