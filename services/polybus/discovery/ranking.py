"""The units that pass the filters, best first. A unit is a market that stands alone, or a whole neg-risk event."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from sortedcontainers import SortedList

from polybus.discovery import filters
from polybus.discovery.baskets import Baskets
from polybus.discovery.index import Index
from polybus.discovery.observations import Observations
from polybus.exchange.catalogue import Listing, Scorer
from polybus.registry.records import unit_of
from polybus.runtime.config.selection import MarketFilter
from polybus.wire.catalogue import Factors


class Unit(NamedTuple):
    """Sorts best first."""

    negated_score: float
    key: str
    markets: tuple[str, ...]


class Ranking:
    """`mark` what has changed, then `settle`: the cost follows the change, not the size of the catalogue."""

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
        self._units: dict[str, Unit] = {}
        self._order: SortedList[Unit] = SortedList()
        self._marked: dict[str, None] = {}
        self._vouched: set[str] = set()

    def __iter__(self) -> Iterator[Unit]:
        return iter(self._order)

    def mark(self, key: str) -> None:
        self._marked[key] = None

    def vouch(self, key: str) -> None:
        """Our predecessor let this unit in, by the same filters."""
        self._vouched.add(key)

    def settle(self, now_ms: float) -> tuple[list[str], bool]:
        """Returns the markets of the marked units, and whether the order has changed."""
        markets, reordered = list[str](), False
        for key in self._marked:
            markets += self._members(key)
            old, new = self._units.get(key), self._judge(key, now_ms)
            if old != new:
                self._replace(old, new)
                reordered = True
        self._marked.clear()
        self._vouched.clear()
        return markets, reordered

    def unit(self, listing: Listing) -> Unit | None:
        unit = self._units.get(unit_of(listing.record))
        return unit if unit and listing.record.market in unit.markets else None

    def rank(self, unit: Unit) -> int:
        return self._order.index(unit) + 1

    def assess(self, listing: Listing) -> tuple[Factors, float]:
        """A market's own factors and score, eligible or not."""
        return self._assess(listing, len(self._usable(unit_of(listing.record))))

    def why_not(self, listing: Listing) -> str:
        """For an open market that has no `unit`."""
        if self._observations.is_set_aside(listing.record.market):
            return "the venue has no book for it"
        members = self._usable(unit_of(listing.record))
        if why := listing.obstacle or filters.why_not_kind(self._rules, len(members)):
            return why
        if all(filters.failed_threshold(self._rules, member) for member in members):
            why = filters.why_not_figures(self._rules, listing) or ""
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
            and not self._observations.is_set_aside(market)
        ]

    def _is_held(self, key: str, market: str) -> bool:
        """Subscribed on merit, rather than for a follow that may since have ended."""
        return market in self._subscribed and (key in self._units or key in self._vouched)

    def _passes(self, key: str, listing: Listing, now_ms: float) -> bool:
        if not self._is_held(key, listing.record.market):
            return not filters.failed_threshold(self._rules, listing)
        overdue = listing.record.end_ms is not None and listing.record.end_ms <= now_ms
        return overdue or not filters.failed_threshold(self._rules, listing, filters.SLACK)

    def _judge(self, key: str, now_ms: float) -> Unit | None:
        members = self._usable(key)
        if not any(self._passes(key, each, now_ms) for each in members):
            return None
        is_basket = members[0].record.basket is not None
        if filters.why_not_kind(self._rules, len(members)):
            # A lone member may be the first that the scan has met of many.
            if is_basket and len(members) == 1 and self._rules.include_multi_outcome:
                self._ask_for_members(key, members)
            return None
        if is_basket and self._ask_for_members(key, members):
            return None
        score = sum(self._assess(each, len(members))[1] for each in members) / len(members)
        return Unit(-round(score, 4), key, tuple(sorted(each.record.market for each in members)))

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

    def _replace(self, old: Unit | None, new: Unit | None) -> None:
        if old:
            self._order.remove(self._units.pop(old.key))
            self.eligible -= len(old.markets)
        if new:
            self._units[new.key] = new
            self._order.add(new)
            self.eligible += len(new.markets)
