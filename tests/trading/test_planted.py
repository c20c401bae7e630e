"""Minutes of the simulator's true books, in virtual time."""

from polybus.book import Book
from polybus.runtime.config.trading import StrategySettings, TraderSettings
from polybus.sim import SimSettings, Venue
from polybus.trading import Backtest
from polybus.wire.arb import Opportunity
from polybus.wire.market import Basket, Fee, Outcome
from polybus.wire.orders import LedgerRequest
from tests.support.arbitrage import START_US, View

STEP_MS = 200


def view_of(market):
    event = market.event
    return View(
        0,
        market=market.id,
        group=event.slug,
        outcomes=tuple(map(Outcome, market.outcomes, market.tokens)),
        basket=Basket(event.slug, len(event.markets), not event.augmented),
        fee=Fee(str(event.tag.fee_rate or 0), "1"),
    )


def test_every_plant_opens_fills_and_closes_and_nothing_else_does():
    start_ms, sent = START_US // 1000, []
    # Under this seed no plant rests on a level that an earlier paper order has taken.
    venue = Venue(SimSettings(seed=2, markets=12, neg_risk_events=3, series=(), rate=40, plant_every_secs=10), start_ms)
    limits = TraderSettings(max_event_cost=10**6, max_total_cost=10**6)
    backtest = Backtest(StrategySettings(), limits, lambda subject, message: sent.append(message))
    views = [view_of(market) for market in venue.markets.values()]
    for now_ms in range(start_ms, start_ms + 178_000, STEP_MS):
        backtest.advance(now_ms * 1000)
        venue.advance(now_ms)
        for view in views:
            view.books = {token: Book(*depth) for token, depth in venue.truth(view.record.market).books.items()}
            view.seq += 1
        backtest.changed(views, now_ms * 1000)
    opened, closed = (
        [each for each in sent if isinstance(each, Opportunity) and each.type == kind] for kind in ("opened", "closed")
    )
    assert len(venue.planted) > 15
    for plant, first, last in zip(venue.planted, opened, closed, strict=True):
        assert (first.strategy, first.group, last.id, last.reason) == (plant.kind, plant.event, first.id, "gone")
        assert {leg.token: leg.levels[0][0] for leg in first.legs} == plant.legs
        assert 0 <= first.sent_us // 1000 - plant.start_ms <= 2 * STEP_MS
        assert 0 <= last.sent_us // 1000 - plant.end_ms <= 2 * STEP_MS
    ledger = backtest.report(LedgerRequest())
    assert ledger.counts["filled"] == len(opened)
    assert ledger.exposure == "0"
