import random

from msgspec.structs import replace

from polybus.runtime.config.trading import StrategySettings, TraderSettings
from polybus.trading import Backtest
from polybus.wire.orders import LedgerRequest
from tests.support.arbitrage import START_US, event


def run(extra_steps):
    rng, sent, now_us = random.Random(1), [], START_US
    backtest = Backtest(StrategySettings(), TraderSettings(), lambda *message: sent.append(message))
    views = event("no", "0.7", "0.7", "0.7", source="replay")
    backtest.changed(views, now_us)
    for _ in range(300):
        gap_us = rng.randint(0, 400_000)
        for step in range(extra_steps):
            backtest.advance(now_us + gap_us * step // extra_steps)
        now_us += gap_us
        backtest.advance(now_us)
        view = rng.choice(views).quote(no={f"0.6{rng.randint(3, 9)}": str(rng.randint(20, 40))})
        backtest.changed([view], now_us)
    for view in views:
        backtest.removed(view, now_us)
    backtest.advance(now_us + 10**6)
    for index, view in enumerate(views):
        backtest.resolved(replace(view.record, winner=view.record.tokens[index > 0]), now_us)
    return sent, backtest.report(LedgerRequest())


def test_the_result_does_not_depend_on_how_time_is_stepped():
    sent, ledger = run(0)
    assert (sent, ledger) == run(7)
    assert {(subject, message.source) for subject, message in sent} == {
        ("pm.v1.arb.race", "replay"),
        ("pm.v1.order.race", "replay"),
    }
    counts = ledger.counts
    assert min(counts["filled"], counts["partial"], counts["settled"]) > 0
    assert counts["approved"] == counts["filled"] + counts["partial"] + counts["killed"]
    assert (ledger.positions, ledger.realised) == ([], ledger.worst_case)
