"""Scores a market on scales that suit Polymarket's sizes."""

from math import log, log1p

from polybus.exchange.catalogue import Listing, Observed
from polybus.runtime.config import Settings
from polybus.wire.catalogue import Factors

# A factor reaches 1 at these values. They are fixed, so a score never depends on what else has been scanned.
FULL_LIQUIDITY = 1_000_000
FULL_VOLUME = 1_000_000
FULL_EVENTS_PER_MINUTE = 600
FULL_OUTCOMES = 20
WORST_SPREAD = 0.10
NEUTRAL = 0.5
HALFWAY_OPPORTUNITIES = 3


def _logarithmic(value: float, full: float) -> float:
    """Sizes at the venue span six orders of magnitude."""
    return min(1.0, log1p(value) / log1p(full))


class PolymarketScorer:
    """The weighted mean of five factors, times a bonus for the number of outcomes."""

    def __init__(self, settings: Settings) -> None:
        scoring = settings.exchange_config.scoring
        total = sum(weight for _, weight in scoring.weights)
        self._weights: list[tuple[str, float]] = [(name, weight / total) for name, weight in scoring.weights]
        self._bonus = scoring.outcome_bonus

    def factors(self, listing: Listing, outcomes: int, observed: Observed) -> Factors:
        if observed.events_per_sec is None:
            activity = _logarithmic(listing.volume_24h, FULL_VOLUME)
        else:
            activity = _logarithmic(60 * observed.events_per_sec, FULL_EVENTS_PER_MINUTE)
        # Seeing no arbitrage costs nothing. If it did, every market would in time lose to one never watched.
        seen = observed.opportunities / (observed.opportunities + HALFWAY_OPPORTUNITIES)
        return Factors(
            liquidity=round(_logarithmic(listing.liquidity, FULL_LIQUIDITY), 4),
            spread=0.0 if listing.spread is None else round(max(0.0, 1 - listing.spread / WORST_SPREAD), 4),
            opportunity=round(NEUTRAL + (1 - NEUTRAL) * seen, 4),
            outcome_count=round(min(1.0, log(outcomes) / log(FULL_OUTCOMES)), 4),
            activity=round(activity, 4),
        )

    def score(self, factors: Factors, outcomes: int) -> float:
        bonus = self._bonus
        multiplier = bonus.binary if outcomes < 3 else bonus.three_to_five if outcomes < 6 else bonus.six_plus
        mean: float = sum(getattr(factors, name) * weight for name, weight in self._weights)
        return multiplier * mean
