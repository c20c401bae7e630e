"""Turns discovery's candidates into the plan."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from polybus.governor.selection import Selection, gather
from polybus.governor.shards import Shards
from polybus.registry.capacity import Capacity
from polybus.registry.records import LOAD, Assignment, Budget, Candidate, no_room, pinned, unit_of
from polybus.runtime.config import Settings
from polybus.wire.catalogue import LISTED, PENDING, SUBSCRIBED
from polybus.wire.market import Market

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
        units = gather(candidates, self.held, 1000 * now)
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
