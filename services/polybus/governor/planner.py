"""Turns discovery's candidates into the plan: a priority queue, cut off by the hard limits and a load budget."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from polybus.governor.shards import Shards
from polybus.registry.capacity import Capacity
from polybus.registry.records import LOAD, Assignment, Budget, Candidate, no_room, pinned, unit_of
from polybus.runtime.config import Settings
from polybus.wire.catalogue import LISTED, PENDING, SUBSCRIBED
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


def build_units(candidates: Mapping[str, Candidate], held: Mapping[str, Assignment], now_ms: float) -> list[Unit]:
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
        self._queue: list[Unit] = []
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
        self._queue = sorted(units, key=self._priority)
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


TOP_SHARE = 0.25
"""With the followed markets, this share of the others is the top tier."""
FOLLOWED = "it is followed"
RANKED = "it ranks within the limits"


class Planner:
    """`held` is what is subscribed, in order of priority."""

    def __init__(self, settings: Settings) -> None:
        capacity, governor = Capacity.of(settings), settings.governor
        self.selection = Selection(capacity, governor.planning.hysteresis, governor.scaling.min_tokens)
        self.shards = Shards(capacity, settings.connection_pool.num_shards, governor.planning)
        self.held: dict[str, Assignment] = {}
        self.followed: list[str] = []
        """Open followed markets, whether or not there is room for them."""
        self.moves = 0
        self._candidates: Mapping[str, Candidate] = {}
        self._ended: dict[str, Assignment] = {}
        self._made_from: dict[str, Market] = {}

    def restore(self, rows: Mapping[str, Assignment]) -> None:
        self.held = {market: row for market, row in rows.items() if row.shard is not None}
        self._ended = {market: row for market, row in rows.items() if row.shard is None}
        self._made_from = {}
        self.followed = [market for market, row in self.held.items() if row.followed]
        self.shards.restore((row.record, row.shard) for row in self.held.values() if row.shard is not None)

    def offer(self, candidates: Mapping[str, Candidate], now: float) -> None:
        self._candidates = candidates
        units = build_units(candidates, self.held, 1000 * now)
        self.followed = [unit.markets[0].market for unit in units if unit.followed]
        self.selection.offer(units)
        ended = ((market, candidates.get(market)) for market in (*self._ended, *self.held))
        self._ended = {
            market: Assignment(row.listing.record, None) for market, row in ended if row and row.listing.ended
        }
        self.apply_choice()

    def apply_choice(self) -> None:
        """After the selection has changed."""
        made_from, records, followed = {}, {}, set()
        for unit in self.selection.choice.units:
            for record in unit.markets:
                made_from[record.market], records[record.market] = record, self._subscribed(record, unit.followed)
            if unit.followed:
                followed.add(unit.markets[0].market)
        self._made_from = made_from
        self.shards.assign(records)
        self._hold(records, followed)

    def apply_moves(self) -> None:
        """After the shards have changed."""
        followed = {market for market, row in self.held.items() if row.followed}
        self._hold({market: row.record for market, row in self.held.items()}, followed)

    def rows(self) -> dict[str, Assignment]:
        return self._ended | self.held

    def budget(self, venue: str, changed_ms: int) -> Budget:
        selection = self.selection
        return Budget(venue, selection.choice.limited_by, selection.budget, frozenset(selection.shed), changed_ms)

    def top_tier(self) -> Iterator[Market]:
        scored = sum(not row.followed for row in self.held.values())
        tier = len(self.held) - scored + max(1, int(TOP_SHARE * scored))
        return (row.record for row in list(self.held.values())[:tier])

    def dropped(self, record: Market) -> Market:
        """The record of a market that has left the plan, though it has not ended."""
        row = self._candidates.get(record.market)
        if row and row.score is None and not row.followed:
            return replace(record, state=LISTED, reason=row.listing.record.reason)
        limit = LOAD if unit_of(record) in self.selection.shed else self.selection.choice.limited_by
        return replace(record, state=PENDING, reason=no_room(limit))

    def _subscribed(self, record: Market, followed: bool) -> Market:
        """Unchanged records stay the same objects, which makes comparing two plans cheap."""
        before = self.held.get(record.market)
        if before and before.followed == followed and self._made_from.get(record.market) is record:
            return before.record
        record = replace(record, state=SUBSCRIBED, reason=FOLLOWED if followed else RANKED)
        if before is None:
            return record
        record = pinned(record, before.record)
        return before.record if record == before.record else record

    def _hold(self, records: Mapping[str, Market], followed: set[str]) -> None:
        held = {}
        for market, record in records.items():
            row, shard = self.held.get(market), self.shards.shard_of[market]
            if row and row.shard != shard:
                self.moves += 1
            same = row and row.record is record and row.shard == shard and row.followed == (market in followed)
            held[market] = row if row and same else Assignment(record, shard, market in followed)
        self.held = held


Announcement = tuple[str, Market]


class Announcer:
    """Derives `subscribed`, `dropped` and `window_open` from each plan, once Redis has it and others can act on it."""

    def __init__(self) -> None:
        self._subscribed: dict[str, Market] = {}
        self._unopened: dict[str, Market] = {}
        self._opened_until_ms = 0.0

    @property
    def next_opening_ms(self) -> float:
        return min((record.start_ms or 0 for record in self._unopened.values()), default=math.inf)

    def restore(self, rows: Mapping[str, Assignment], opened_until_ms: float) -> None:
        """The previous leader has announced these, and the windows that opened before the given time."""
        self._opened_until_ms = opened_until_ms
        self._note(rows)

    def written(self, rows: Mapping[str, Assignment], dropped: Callable[[Market], Market]) -> Iterator[Announcement]:
        """Discovery announces those that ended."""
        before = self._subscribed
        self._note(rows)
        yield from (("dropped", dropped(record)) for market, record in before.items() if market not in rows)
        yield from ((SUBSCRIBED, record) for market, record in self._subscribed.items() if market not in before)

    def opened(self, now_ms: float) -> list[Announcement]:
        due = [record for record in self._unopened.values() if (record.start_ms or 0) <= now_ms]
        self._opened_until_ms = now_ms
        return [("window_open", self._unopened.pop(record.market)) for record in due]

    def _note(self, rows: Mapping[str, Assignment]) -> None:
        self._subscribed = {market: row.record for market, row in rows.items() if row.shard is not None}
        self._unopened = {
            market: record
            for market, record in self._subscribed.items()
            if record.series and (record.start_ms or 0) > self._opened_until_ms
        }
