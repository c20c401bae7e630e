"""Estimates of what the venue pays makers: rebates on their fills, and rewards for orders near the midpoint."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Final, NamedTuple

from polybus.book.money import MICRO, ONE, ZERO, Offer, fee_per_share, round_down, total
from polybus.wire.market import Fee, Market

SAMPLES_A_DAY: Final = 1440
ONE_SIDED_FROM: Final = Decimal("0.1")
"""Orders on only one side score while the midpoint is at least this far from 0 and from 1."""


def rebate(fee: Fee | None, rebate_rate: str | None, price: Decimal, shares: Decimal) -> Decimal:
    """For a maker's fill."""
    if fee is None or rebate_rate is None:
        return ZERO
    return round_down(shares * fee_per_share(fee, price) * Decimal(rebate_rate), MICRO)


class RewardTerms(NamedTuple):
    min_size: Decimal
    max_spread: Decimal
    daily_pool: Decimal

    def order_score(self, midpoint: Decimal, price: Decimal, size: Decimal) -> Decimal:
        distance = abs(price - midpoint)
        if size < self.min_size or distance >= self.max_spread:
            return ZERO
        return size * ((self.max_spread - distance) / self.max_spread) ** 2

    def score(self, midpoint: Decimal, bids: Iterable[Offer], asks: Iterable[Offer]) -> Decimal:
        """Of one maker's orders, all given as bids and asks of the same outcome."""
        sides = [total(self.order_score(midpoint, *order) for order in side) for side in (bids, asks)]
        if ONE_SIDED_FROM <= midpoint <= ONE - ONE_SIDED_FROM:
            return max(min(sides), max(sides) / 3)
        return min(sides)


def reward_terms(record: Market | None) -> RewardTerms | None:
    """None for a market without a pool."""
    if record is None or not (record.reward_daily_rate and record.reward_max_spread):
        return None
    min_size, max_spread = Decimal(record.reward_min_size or 0), Decimal(record.reward_max_spread)
    terms = RewardTerms(min_size, max_spread, Decimal(record.reward_daily_rate))
    return terms if terms.daily_pool > 0 and terms.max_spread > 0 else None
