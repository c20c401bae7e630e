"""The units that pass the filters, best first. A unit is a market that stands alone, or a whole neg-risk event."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from sortedcontainers import SortedList

from polybus.discovery.index import Baskets, Index
from polybus.discovery.observations import Observations
from polybus.exchange.catalogue import Listing, Scorer
from polybus.registry.records import unit_of
from polybus.runtime.config.selection import MarketFilter
from polybus.wire.catalogue import Factors

SLACK = 2
"""A subscribed market may miss a threshold by this factor, so that one near it does not come and go."""


def why_not_kind(rules: MarketFilter, members: int) -> str | None:
    """`members` are the open markets of a neg-risk event, or 1."""
    if members < 2:
        return None if rules.include_binary else "include_binary is off"
    if not rules.include_multi_outcome:
        return "include_multi_outcome is off"
    if members > rules.max_outcomes:
        return f"its event has {members} open markets, over max_outcomes ({rules.max_outcomes})"
    return None


def why_not_figures(rules: MarketFilter, listing: Listing, slack: float = 1) -> str | None:
    """The first threshold that the market misses by more than the factor `slack`."""
    if listing.volume_24h * slack < rules.min_volume_24h:
        return f"its 24 h volume of {listing.volume_24h:,.0f} is under min_volume_24h ({rules.min_volume_24h:,.12g})"
    if listing.liquidity * slack < rules.min_liquidity:
        return f"its liquidity of {listing.liquidity:,.0f} is under min_liquidity ({rules.min_liquidity:,.12g})"
    if listing.spread is not None and listing.spread > rules.max_spread_pct * slack:
        return f"its spread of {listing.spread:g} is over max_spread_pct ({rules.max_spread_pct:g})"
    return None


class RankedUnit(NamedTuple):
    """Sorts best first."""

    negated_score: float
    key: str
    markets: tuple[str, ...]


class Ranking:
    """`mark` what has changed, then `recompute`: the cost follows the change, not the size of the catalogue."""

    def __init__(
        self,
        rules: MarketFilter,
        scorer: Scorer,
        index: Index,
        baskets: Baskets,
        observations: Observations,
        subscribed: Container[str],
    ) -> None:
        self.eligible = 0
        self._rules, self._scorer = rules, scorer
        self._index, self._baskets, self._observations, self._subscribed = index, baskets, observations, subscribed
        self._units: dict[str, RankedUnit] = {}
        self._order: SortedList[RankedUnit] = SortedList()
        self._marked: dict[str, None] = {}
        self._restored: set[str] = set()

    def __iter__(self) -> Iterator[RankedUnit]:
        return iter(self._order)

    def mark(self, key: str) -> None:
        self._marked[key] = None

    def restore(self, key: str) -> None:
        """The previous leader admitted this unit under the same filters."""
        self._restored.add(key)

    def recompute(self, now_ms: float) -> tuple[list[str], bool]:
        """Returns the markets of the marked units, and whether the order has changed."""
        markets, reordered = list[str](), False
        for key in self._marked:
            markets += self._members(key)
            old, new = self._units.get(key), self._build_unit(key, now_ms)
            if old == new:
                continue
            reordered = True
            if old:
                self._order.remove(self._units.pop(key))
                self.eligible -= len(old.markets)
            if new:
                self._units[key] = new
                self._order.add(new)
                self.eligible += len(new.markets)
        self._marked.clear()
        self._restored.clear()
        return markets, reordered

    def unit(self, listing: Listing) -> RankedUnit | None:
        unit = self._units.get(unit_of(listing.record))
        return unit if unit and listing.record.market in unit.markets else None

    def rank(self, unit: RankedUnit) -> int:
        return self._order.index(unit) + 1

    def assess(self, listing: Listing) -> tuple[Factors, float]:
        """A market's own factors and score, eligible or not."""
        return self._assess(listing, len(self._usable(unit_of(listing.record))))

    def why_not(self, listing: Listing) -> str:
        """For an open market that has no `unit`."""
        if self._observations.is_excluded(listing.record.market):
            return "the venue has no book for it"
        members = self._usable(unit_of(listing.record))
        if why := listing.obstacle or why_not_kind(self._rules, len(members)):
            return why
        if all(why_not_figures(self._rules, member) for member in members):
            why = why_not_figures(self._rules, listing) or ""
            return f"{why}, and no other market of its event passes" if len(members) > 1 else why
        return "waiting for the list of its event's markets"

    def _members(self, key: str) -> tuple[str, ...]:
        return self._index.baskets.get(key) or (key,)

    def _usable(self, key: str) -> list[Listing]:
        """A subscribed market that stops taking orders is usually about to close, so it stays until it does."""
        return [
            listing
            for market in self._members(key)
            if (listing := self._index.listings.get(market))
            and unit_of(listing.record) == key
            and not listing.ended
            and (listing.obstacle is None or self._is_held(key, market))
            and not self._observations.is_excluded(market)
        ]

    def _is_held(self, key: str, market: str) -> bool:
        """Subscribed for its score, rather than for a follow that may since have ended."""
        return market in self._subscribed and (key in self._units or key in self._restored)

    def _passes(self, key: str, listing: Listing, now_ms: float) -> bool:
        if not self._is_held(key, listing.record.market):
            return not why_not_figures(self._rules, listing)
        overdue = listing.record.end_ms is not None and listing.record.end_ms <= now_ms
        return overdue or not why_not_figures(self._rules, listing, SLACK)

    def _build_unit(self, key: str, now_ms: float) -> RankedUnit | None:
        members = self._usable(key)
        if not any(self._passes(key, each, now_ms) for each in members):
            return None
        is_basket = members[0].record.basket is not None
        if why_not_kind(self._rules, len(members)):
            # A lone member may be the first that the scan has met of many.
            if is_basket and len(members) == 1 and self._rules.include_multi_outcome:
                self._ask_for_members(key, members)
            return None
        if is_basket and self._ask_for_members(key, members):
            return None
        score = sum(self._assess(each, len(members))[1] for each in members) / len(members)
        return RankedUnit(-round(score, 4), key, tuple(sorted(each.record.market for each in members)))

    def _ask_for_members(self, key: str, members: list[Listing]) -> bool:
        if self._baskets.is_read(key):
            return False
        for member in members:
            self._baskets.want(member)
        return True

    def _assess(self, listing: Listing, members: int) -> tuple[Factors, float]:
        outcomes = max(2, members)
        factors = self._scorer.factors(listing, outcomes, self._observations.of(listing.record.market))
        return factors, self._scorer.score(factors, outcomes)
