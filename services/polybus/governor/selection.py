"""Which markets are subscribed: a priority queue, cut off by the hard limits and by a budget that follows load."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

from sortedcontainers import SortedKeyList

from polybus.registry.capacity import Capacity
from polybus.registry.records import LOAD, Assignment, Candidate, unit_of
from polybus.wire.market import Market


@dataclass(slots=True)
class Unit:
    """Markets that enter and leave together."""

    key: str
    score: float
    followed: bool = False
    held: bool = False
    """Some of them are subscribed now."""
    overdue: bool = False
    markets: list[Market] = field(default_factory=list)
    tokens: int = 0


def gather(candidates: Mapping[str, Candidate], held: Mapping[str, Assignment], now_ms: float) -> list[Unit]:
    """A followed market is a unit by itself, since its event may be far too large to take whole."""
    units: dict[str, Unit] = {}

    def add(record: Market, score: float, followed: bool) -> None:
        key = f"followed {record.market}" if followed else unit_of(record)
        unit = units.get(key) or units.setdefault(key, Unit(key, score, followed))
        unit.markets.append(record)
        unit.tokens += len(record.outcomes)
        unit.held |= record.market in held
        unit.overdue = followed and record.series is not None and (record.end_ms or math.inf) <= now_ms

    for row in candidates.values():
        if (row.followed or row.score is not None) and not row.listing.ended:
            add(row.listing.record, row.score or 0.0, row.followed)
    for market, assignment in held.items():
        if market not in candidates:  # discovery has not got to it yet, which is no reason to drop it
            add(assignment.record, math.inf, assignment.followed)
    return list(units.values())


@dataclass(frozen=True)
class Choice:
    units: list[Unit] = field(default_factory=list)
    """The highest priority first."""
    markets: int = 0
    tokens: int = 0
    limited_by: str | None = None


class Selection:
    """Followed units come first, and only the hard limits can keep one out."""

    def __init__(self, capacity: Capacity, hysteresis: float, min_tokens: int) -> None:
        self.budget: int | None = None
        """In tokens; None while load restricts nothing."""
        self.shed: set[str] = set()
        self.choice = self._unrestricted = Choice()
        self._capacity, self._hysteresis, self._min_tokens = capacity, hysteresis, min_tokens
        self._queue = SortedKeyList[Unit, tuple[bool, bool, float, str]](key=self._priority)
        self._widths: Collection[int] = ()

    @property
    def limit_tokens(self) -> int:
        capacity, widths = self._capacity, self._widths or (2,)
        return min(capacity.subscriptions, capacity.socket_tokens(widths), capacity.markets * max(widths))

    @property
    def budget_tokens(self) -> int:
        return self.limit_tokens if self.budget is None else min(self.budget, self.limit_tokens)

    @property
    def shed_markets(self) -> int:
        return max(0, self._unrestricted.markets - self.choice.markets)

    def offer(self, units: Collection[Unit]) -> None:
        self._queue.clear()
        self._queue.update(units)
        self._widths = {len(market.outcomes) for unit in units for market in unit.markets}
        self.shed.intersection_update(unit.key for unit in units)
        self._choose()

    def contract(self, step: int, concerns: Callable[[Market], bool]) -> int:
        """Shed about `step` tokens from the bottom of the queue, among the markets concerned. Returns how many."""
        freed = 0
        for unit in reversed(self._sheddable()):
            if freed < step and any(map(concerns, unit.markets)):
                self.shed.add(unit.key)
                freed += unit.tokens
        if freed:
            self.budget = self.choice.tokens - freed
            self._choose()
        return freed

    def expand(self, step: int) -> None:
        if self.budget is None:
            return
        self.budget += step
        room = self.budget - self.choice.tokens
        for unit in self._queue:
            if unit.key in self.shed and room > 0:
                self.shed.remove(unit.key)
                room -= unit.tokens
        if self.budget >= self._unrestricted.tokens:
            self.budget, self.shed = None, set()
        self._choose()

    def _priority(self, unit: Unit) -> tuple[bool, bool, float, str]:
        if unit.followed:  # a window that has ended gives way to one that is about to open
            return False, unit.overdue, -unit.held, unit.key
        return True, False, -unit.score * (1 + self._hysteresis * unit.held), unit.key

    def _sheddable(self) -> list[Unit]:
        scored, kept = [unit for unit in self.choice.units if not unit.followed], 0
        for position, unit in enumerate(scored):
            if kept >= self._min_tokens:
                return scored[position:]
            kept += unit.tokens
        return []

    def _choose(self) -> None:
        self.choice = self._unrestricted = self._fill(self._queue, math.inf)
        if self.budget is not None:
            choice = self._fill((unit for unit in self._queue if unit.key not in self.shed), self.budget)
            limited_by = LOAD if choice.markets < self._unrestricted.markets else self._unrestricted.limited_by
            self.choice = Choice(choice.units, choice.markets, choice.tokens, limited_by)

    def _fill(self, queue: Iterable[Unit], budget: float) -> Choice:
        """A unit that does not fit is passed over, so a large event does not block the smaller ones behind it."""
        chosen, markets, tokens, scored, limited_by = [], 0, 0, 0, None
        for unit in queue:
            more_markets, more_tokens = markets + len(unit.markets), tokens + unit.tokens
            if limit := self._capacity.exceeded(more_markets, more_tokens, self._widths):
                limited_by = limited_by or limit
            elif unit.followed or more_tokens <= budget or scored < self._min_tokens:
                chosen.append(unit)
                markets, tokens, scored = more_markets, more_tokens, scored + (0 if unit.followed else unit.tokens)
        return Choice(chosen, markets, tokens, limited_by)
