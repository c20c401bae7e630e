"""Made-up catalogue listings and candidates."""

from polybus.exchange.catalogue import Listing
from polybus.registry.records import Candidate
from polybus.wire.market import Basket
from tests.support.markets import make_market


def make_listing(number=1, *, volume=50_000, liquidity=20_000, spread=0.01, obstacle=None, basket=None, **fields):
    """By default it passes the default filter. Members of one `basket` share an event of that name."""
    if basket:
        fields = {"basket": Basket(basket), "neg_risk": True, "event": basket, "group": basket} | fields
    record = make_market(number, **{"state": "listed"} | fields)
    return Listing(record, volume, liquidity, spread, obstacle, record.tokens[1] if basket else None)


def make_candidate(number=1, score=0.5, *, followed=False, **fields):
    return Candidate(make_listing(number, **{"state": "pending"} | fields), score, followed)


def market_id(number):
    return make_market(number).market


def by_id(candidates):
    return {candidate.listing.record.market: candidate for candidate in candidates}
