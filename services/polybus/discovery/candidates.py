"""The part of the inventory that goes into the registry, and each market as users see it."""

from collections import defaultdict, deque
from collections.abc import Mapping
from hashlib import blake2b

from msgspec.structs import replace

from polybus.discovery.inventory import Inventory
from polybus.discovery.observations import StreamedTick
from polybus.exchange.catalogue import Authority, Listing
from polybus.registry.records import LOAD, Budget, Candidate, CatalogueSummary, no_room, pinned, unit_of
from polybus.runtime.config import Settings
from polybus.wire.catalogue import LISTED, PENDING, RESOLVED, SUBSCRIBED, MarketRow
from polybus.wire.market import Basket, Market

RESERVE = 200
"""Candidates beyond twice the limit. The governor needs some in reserve, and not the whole catalogue."""


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()


class CandidateList:
    """A subscribed market is left out while nothing can be said of it: the governor keeps what it is not told about."""

    def __init__(self, settings: Settings, inventory: Inventory) -> None:
        config = settings.exchange_config
        self.venue = _digest(f"{settings.exchange} {config.connections.gamma_url}")
        self.budget = Budget()
        self.awaiting_follows = False
        """Some of the configuration's names are not looked up yet, so a market may only seem to be unfollowed."""
        self._inventory = inventory
        self._filters = _digest(config.market_filter.model_dump_json(exclude={"max_markets", "max_subscriptions"}))
        self._most = min(config.market_filter.max_markets, config.market_filter.max_subscriptions)
        self._rows: dict[str, Candidate] = {}

    @property
    def is_outdated(self) -> bool:
        inventory = self._inventory
        return bool(inventory.touched) or inventory.reordered or inventory.follows_changed

    def candidates(self, now: float) -> dict[str, Candidate]:
        inventory, old = self._inventory, self._rows
        inventory.recompute(now)
        self._rows = rows = {}
        for market in self._chosen():
            if market in old and market not in inventory.touched:
                rows[market] = old[market]
            elif (listing := inventory.index.listings.get(market)) and (row := self._candidate(listing)):
                rows[market] = row
        moved, inventory.tracked = inventory.tracked.symmetric_difference(rows), set(rows)
        for market in moved:
            if market not in inventory.refreshes.awaiting_row and (
                market not in rows or market not in inventory.refreshes
            ):
                inventory.schedule_refresh(market, now)
        inventory.touched.clear()
        inventory.reordered = inventory.follows_changed = False
        return rows

    def summary(self, unresolved: list[str]) -> CatalogueSummary:
        inventory = self._inventory
        followed = (inventory.index.listings[market] for market in inventory.follows.markets)
        return CatalogueSummary(
            venue=self.venue,
            filters=self._filters,
            source=inventory.source,
            markets=len(inventory.index.listings) - len(inventory.ended),
            eligible=inventory.ranking.eligible + sum(not inventory.ranking.unit(each) for each in followed),
            unmet=(*unresolved, *inventory.follows.unmet()),
        )

    def restore(self, rows: Mapping[str, Candidate], summary: CatalogueSummary, now: float) -> None:
        """Continue from what the previous leader wrote, so that a restart changes no subscription."""
        if summary.venue != self.venue:
            return
        inventory, baskets = self._inventory, defaultdict[Basket, list[Listing]](list)
        inventory.source = inventory.source or summary.source
        for market, row in sorted(rows.items(), key=lambda item: item[1].ended_ms or 0):
            self._restore_market(row, now)
            if row.score is not None and summary.filters == self._filters:
                inventory.ranking.restore(unit_of(row.listing.record))
            if basket := row.listing.record.basket:
                baskets[basket].append(inventory.index.listings[market])
        for basket, members in baskets.items():
            if not inventory.baskets.is_read(basket.id):
                inventory.baskets.restore(basket, members)
        announced = {market for market, row in rows.items() if row.listing.ended}
        inventory.announcements = deque(
            (each for each in inventory.announcements if each[1] not in announced), inventory.announcements.maxlen
        )
        inventory.tracked.update(rows)
        inventory.touched.update(rows)
        for market in rows:
            inventory.schedule_refresh(market, now)

    def record(self, listing: Listing) -> Market:
        """With its present state, and the reason for it."""
        record = self._with_eligibility(listing)
        if assignment := self._inventory.subscribed.get(record.market):
            record = pinned(record, assignment.record)
            return record if listing.ended else replace(record, state=SUBSCRIBED, reason=assignment.record.reason)
        if record.state == PENDING:
            limit = LOAD if unit_of(record) in self.budget.shed else self.budget.limited_by
            return replace(record, reason=no_room(limit))
        return record

    def row(self, listing: Listing) -> MarketRow:
        inventory, record = self._inventory, listing.record
        unit, assignment = inventory.ranking.unit(listing), inventory.subscribed.get(record.market)
        factors, score = inventory.ranking.assess(listing)
        return MarketRow(
            record=self.record(listing),
            score=-unit.negated_score if unit else round(score, 4),
            factors=factors,
            rank=inventory.ranking.rank(unit) if unit else None,
            shard=assignment.shard if assignment else None,
            followed_by=inventory.follows.owners_of(record),
            volume_24h=listing.volume_24h,
            liquidity=listing.liquidity,
            spread=listing.spread,
        )

    def _chosen(self) -> set[str]:
        inventory, chosen = self._inventory, set[str]()
        for unit in inventory.ranking:
            if len(chosen) >= 2 * self._most + RESERVE:
                break
            if len(unit.markets) <= self._most:
                chosen.update(unit.markets)
        for market in inventory.subscribed.keys() - chosen:
            listing = inventory.index.listings.get(market)
            held = inventory.ranking.unit(listing) if listing else None
            chosen.update(held.markets if held else [market])
        return chosen.union(inventory.follows.markets, inventory.tracked.intersection(inventory.ended))

    def _candidate(self, listing: Listing) -> Candidate | None:
        inventory, market = self._inventory, listing.record.market
        unit, followed = inventory.ranking.unit(listing), market in inventory.follows.markets
        if not (unit or followed or listing.ended) and self._is_undecided(listing.record):
            return None
        ended = inventory.ended.get(market)
        return Candidate(
            replace(listing, record=self._with_eligibility(listing)),
            score=-unit.negated_score if unit else None,
            followed=followed,
            observed=inventory.observations.of(market),
            ended_ms=None if ended is None else int(1000 * ended),
            streamed_tick=market in inventory.ticks,
        )

    def _is_undecided(self, record: Market) -> bool:
        inventory = self._inventory
        if (assignment := inventory.subscribed.get(record.market)) is None:
            return False
        if record.basket and not inventory.baskets.is_read(record.basket.id):
            inventory.baskets.want(inventory.index.listings[record.market])
            return True
        return record.market in inventory.unlisted or (assignment.followed and self.awaiting_follows)

    def _with_eligibility(self, listing: Listing) -> Market:
        """The record as discovery alone sees it."""
        inventory, record = self._inventory, listing.record
        basket = record.basket and inventory.baskets.facts(record.basket.id)
        if listing.ended:
            reason = "the venue has resolved it" if record.state == RESOLVED else "the venue has closed it"
            return replace(record, basket=basket, reason=reason)
        if inventory.ranking.unit(listing) or record.market in inventory.follows.markets:
            return replace(record, basket=basket, state=PENDING)
        return replace(record, basket=basket, reason=inventory.ranking.why_not(listing))

    def _restore_market(self, row: Candidate, now: float) -> None:
        """A row that we have read ourselves is newer, except in what only the stream or a parent event tells."""
        inventory, stored = self._inventory, row.listing.record
        known = inventory.index.listings.get(stored.market)
        if known is None or row.listing.ended or stored.market in inventory.unlisted:
            basket = stored.basket and Basket(stored.basket.id)
            state = stored.state if row.listing.ended else LISTED
            known = replace(row.listing, record=replace(stored, basket=basket, state=state, reason=None))
            inventory.unlisted.discard(stored.market)
            if stored.winner and not stored.final and state == RESOLVED:
                known = replace(known, record=known.record.won_by(stored.winner), authority=Authority.STREAM)
            elif stored.winner and not stored.final:  # it may be from a disputed row, so it is asked for again
                known = replace(known, record=known.record.with_result(None, final=False))
        if stored.parent_event and not known.record.parent_event:
            known = replace(known, record=replace(known.record, parent_event=stored.parent_event, group=stored.group))
        if stored.price_to_beat and not known.record.price_to_beat:
            known = replace(known, record=inventory.prices_to_beat.complete(known.record, stored))
        inventory.observations.restore(stored.market, row.observed, now)
        if row.streamed_tick:
            inventory.ticks[stored.market] = StreamedTick(stored.tick_size, None, now)
            known = replace(known, record=replace(known.record, tick_size=stored.tick_size))
        if row.ended_ms is not None:
            inventory.ended.setdefault(stored.market, row.ended_ms / 1000)
        inventory.put(known)
