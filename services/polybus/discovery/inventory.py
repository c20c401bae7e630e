"""All that discovery knows, without I/O: rows, notices and the time go in; lifecycle messages come out."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping
from itertools import takewhile

from msgspec.structs import replace

from polybus.book.numbers import BadNumber, exact_price
from polybus.discovery.follows import Follows
from polybus.discovery.index import Baskets, Index
from polybus.discovery.observations import Observations, StreamedTick
from polybus.discovery.price_to_beat import PricesToBeat, is_unchecked, with_price_of
from polybus.discovery.ranking import Ranking
from polybus.discovery.refresh import RefreshSchedule
from polybus.exchange.catalogue import Authority, EventListing, Listing, Scorer
from polybus.exchange.stream import Notice
from polybus.registry.capacity import Capacity
from polybus.registry.records import Assignment, unit_of
from polybus.runtime.config import Settings
from polybus.wire.catalogue import CLOSED, LISTED, RESOLVED
from polybus.wire.market import Basket, Market
from polybus.wire.prices import PriceUpdate
from polybus.wire.subjects import group_name, is_part

MAX_ANNOUNCEMENTS = 50_000
AVERAGING_SECS = 60


class Inventory:
    """`now` is Unix time in seconds. Call `recompute` before reading the ranking or the follows."""

    def __init__(self, settings: Settings, scorer: Scorer) -> None:
        self.index, self.observations = Index(), Observations()
        self.ticks: dict[str, StreamedTick] = {}
        self.subscribed: dict[str, Assignment] = {}
        self.baskets = Baskets(self.index)
        rules = settings.exchange_config.market_filter
        self.ranking = Ranking(rules, scorer, self.index, self.baskets, self.observations, self.subscribed)
        self.follows = Follows(self.index, Capacity.of(settings), settings.discovery.series_lead_secs, self.subscribed)
        self.prices_to_beat = PricesToBeat()
        self.refreshes = RefreshSchedule(settings.discovery.top_interval_secs)
        self.tracked: set[str] = set()
        """Markets in the registry. Only they are checked between scans."""
        self.ended: dict[str, float] = {}
        """When each ended, the earliest first."""
        self.unlisted: set[str] = set()
        """Markets known only from the plan, whose figures are not to be judged."""
        self.announcements: deque[tuple[str, str]] = deque(maxlen=MAX_ANNOUNCEMENTS)
        """Lifecycle messages to send, as their type and market."""
        self.source: str | None = None
        self.scanned = False
        self.touched: set[str] = set()
        """Tracked markets whose entry in the registry may be out of date."""
        self.reordered = self.follows_changed = False
        self._keep_closed_secs = settings.discovery.keep_closed_secs
        self._unseen: set[str] = set()
        self._announced: dict[str, None] = {}
        self._next_averaging = 0.0

    def learn(self, listings: Iterable[Listing], now: float) -> None:
        """Take in rows of the catalogue. Closure is final, and a closed market that we never knew is no news."""
        for listing in listings:
            market = listing.record.market
            self._unseen.discard(market)
            self.source = listing.record.source
            old = self.index.listings.get(market)
            if listing.record.series or (old and old.record.twap_secs):
                before = old.record if old else None
                listing = replace(listing, record=self.prices_to_beat.complete(listing.record, before))
                old = old and self._set_price_to_beat(old, listing.record)
            if old is None and listing.ended and market not in self.subscribed:
                self.refreshes.forget(market)
                self.follows.remove_target(("market", market))
            elif old is None:
                self._add(listing, now)
            elif not old.ended:
                self._update(old, listing, now)
            elif listing.ended:
                self._revise_result(old, listing, now)

    def price(self, price: PriceUpdate) -> None:
        for market in self.prices_to_beat.tick(price) if price.source == self.source else ():
            if listing := self.index.listings.get(market):
                self._set_price_to_beat(listing, self.prices_to_beat.complete(listing.record, None))

    def learn_event(self, event: EventListing, now: float) -> None:
        self.learn(event.listings, now)
        for basket in {each.record.basket.id for each in event.listings if each.record.basket}:
            self.learn_basket(basket, event, now)
        ended = event.listings and all(each.ended for each in event.listings)
        if ended and not any(each.record.parent_event for each in self.index.open_in(self.index.events, event.slug)):
            self.follows.remove_target(("event", event.slug))

    def learn_child(self, child: EventListing, parent: str, now: float) -> None:
        """Its markets join the parent's group, so that one subject has all that a follow of the parent covers."""
        group = group_name(parent)
        listings = [
            replace(each, record=replace(each.record, parent_event=parent, group=group)) for each in child.listings
        ]
        self.learn_event(replace(child, listings=listings), now)

    def learn_basket(self, basket: str, event: EventListing | None, now: float) -> None:
        self.baskets.read(basket, event, now)
        self.ranking.mark(basket)

    def begin_full_scan(self) -> None:
        self._unseen = set(self.index.listings)

    def end_full_scan(self, rows: int) -> None:
        """Forget what a complete scan did not show, unless someone depends on it. That announces no closure."""
        unseen, self._unseen, self.scanned = self._unseen, set(), True
        for market in unseen if rows else ():
            listing = self.index.listings.get(market)
            if listing and not listing.ended and not self._is_needed(listing.record):
                self._remove(market)

    def due(self, now: float) -> dict[str, str | None]:
        """Markets to ask about, with their slugs."""
        listings, awaiting_row = self.index.listings, self.refreshes.awaiting_row
        return {
            market: listings[market].record.slug if market in listings else awaiting_row[market][0]
            for market in self.refreshes.due(now)
        }

    def refreshed(self, asked: Collection[str], found: list[Listing], now: float) -> None:
        self.refreshes.answered(asked)
        self.learn(found, now)
        for market in filter(self.ended.__contains__, asked):
            self.schedule_refresh(market, now)
        for market in set(asked).difference(each.record.market for each in found):
            if market in self.subscribed and self.observations.is_bookless(market):
                self._give_up_on(market, now)
            if market in self.refreshes.awaiting_row:
                self.refreshes.still_missing(market, now)
            else:
                self.schedule_refresh(market, now)

    def notice(self, notice: Notice, now: float) -> None:
        """Notices repeat, since every socket gets its own."""
        if not is_part(notice.market):
            return
        listing = self._known(notice.market, now)
        if listing is None:
            self.refreshes.expect(notice.market, notice.slug, now)
        elif notice.kind == "resolved":
            self._resolve(listing, notice.winner, now)
        elif listing.ended:
            return
        elif notice.kind == "listed":
            self._announce(notice.market)
        elif notice.kind == "tick_size":
            self._change_tick(listing, notice.tick_size or "", now)
        elif notice.kind == "recheck":
            self.refreshes.soon(notice.market, now)

    def apply_plan(self, changed: Mapping[str, Assignment | None], now: float) -> None:
        for market, assignment in changed.items():
            was = self.subscribed.pop(market, None)
            if assignment and assignment.shard is not None:
                self.subscribed[market] = assignment
            if (was is None) == (market not in self.subscribed):
                continue
            if listing := self.index.listings.get(market):
                self._touch(listing.record)
                self.reordered = True
                self.schedule_refresh(market, now)
            elif was is None and assignment:
                self.refreshes.expect(market, assignment.record.slug, now)
            else:
                self.refreshes.forget(market)

    def opportunity(self, markets: Iterable[str]) -> None:
        """It counts from the next `update_averages`, so a burst of them costs one new ranking."""
        self.observations.opportunity({market for market in markets if market in self.subscribed})

    def advance(self, now: float) -> None:
        """Call about once a second."""
        self.follows.advance(1000 * now)
        for market in list(takewhile(lambda each: now - self.ended[each] >= self._keep_closed_secs, self.ended)):
            self._remove(market)
        changed = self.observations.review_bookless(now)
        if now >= self._next_averaging:
            self._next_averaging = now + AVERAGING_SECS
            changed += self.observations.update_averages(self.subscribed, now)
            self._review_subscribed(now)
        for market in changed:
            if listing := self.index.listings.get(market):
                self.ranking.mark(unit_of(listing.record))

    def recompute(self, now: float) -> None:
        markets, reordered = self.ranking.recompute(1000 * now)
        followed = self.follows.recompute(1000 * now)
        self.touched |= self.tracked.intersection([*markets, *followed])
        self.reordered |= reordered or any(each in self.subscribed and each not in self.tracked for each in markets)
        self.follows_changed |= bool(followed)

    def schedule_refresh(self, market: str, now: float) -> None:
        listing = self.index.listings.get(market)
        if listing is None or not (market in self.tracked or market in self.subscribed):
            self.refreshes.cancel(market)
        elif not listing.ended:
            self.refreshes.plan(listing.record, now, len(self.subscribed) if market in self.subscribed else 0)
        elif listing.authority < Authority.CONFIRMED or is_unchecked(listing.record):
            self.refreshes.await_result(market, self.ended.get(market, now), now)
        else:
            self.refreshes.cancel(market)

    def put(self, listing: Listing) -> None:
        self.index.put(listing)
        self.prices_to_beat.watch(listing.record)
        self.refreshes.awaiting_row.pop(listing.record.market, None)
        self._touch(listing.record)

    def _add(self, listing: Listing, now: float) -> None:
        market = listing.record.market
        is_new = market not in self.subscribed and (self.scanned or market in self.refreshes.awaiting_row)
        self.put(listing)
        self.schedule_refresh(market, now)
        if listing.ended:
            self._end(listing, now)
        elif is_new:
            self._announce(market)
        self.baskets.reread(listing)

    def _update(self, old: Listing, listing: Listing, now: float) -> None:
        before, record = old.record, listing.record
        if record.market in self.unlisted:
            self.unlisted.remove(record.market)
            self._touch(before)
        if record.event is None and before.event:  # not every route says which event a market is in
            record = replace(record, event=before.event, group=before.group, series=before.series)
        if record.parent_event is None and before.parent_event:  # only the parent's own look-up says so
            record = replace(record, parent_event=before.parent_event, group=before.group)
        if (streamed := self.ticks.get(record.market)) and streamed.outranks(record.tick_size, now):
            record = replace(record, tick_size=streamed.tick)
        elif streamed:
            del self.ticks[record.market]
        if (listing := replace(listing, record=before if record == before else record)) != old:
            self.put(listing)
            self._touch(before)
        if listing.ended:
            self._end(listing, now)
        elif record.market in self.subscribed:
            if record.tick_size != before.tick_size:
                self.announcements.append(("tick_size", record.market))
            if record.clears_at_ms != before.clears_at_ms:
                self.announcements.append(("clears_at", record.market))
        self.schedule_refresh(record.market, now)

    def _set_price_to_beat(self, listing: Listing, source: Market) -> Listing:
        if (record := with_price_of(listing.record, source)) != listing.record:
            self.put(listing := replace(listing, record=record))
            if record.market in self.subscribed or record.market in self.tracked:
                self.announcements.append(("price_to_beat", record.market))
        return listing

    def _resolve(self, listing: Listing, winner: str | None, now: float) -> None:
        record = listing.record
        if winner and winner in record.tokens and listing.authority < Authority.STREAM:
            listing = replace(listing, record=record.won_by(winner), authority=Authority.STREAM)
        elif record.state == RESOLVED:
            return
        self.put(listing := replace(listing, record=replace(listing.record, state=RESOLVED)))
        if listing.record != record:
            self._end(listing, now)

    def _revise_result(self, old: Listing, row: Listing, now: float) -> None:
        """A result that has become final, or has been corrected, is announced as `resolved`."""
        before, record, paid = old.record, row.record, row.record.final_payouts()
        if row.authority >= old.authority and (row.authority or paid):
            record = before.with_result(tuple(paid.values()) if paid else record.payouts, final=paid is not None)
            is_news = paid is not None and paid != before.final_payouts()
            record = replace(record, state=RESOLVED) if is_news else record
            if (listing := replace(old, record=record, authority=row.authority)) != old:
                self.put(listing)
            if is_news:
                self._end(listing, now)

    def _end(self, listing: Listing, now: float) -> None:
        market = listing.record.market
        self.ended.setdefault(market, now)
        self.schedule_refresh(market, now)
        self.announcements.append((RESOLVED if listing.record.state == RESOLVED else CLOSED, market))
        self.baskets.reread(listing)

    def _change_tick(self, listing: Listing, text: str, now: float) -> None:
        record = listing.record
        try:
            tick = exact_price(text)
        except BadNumber:
            return
        if tick not in (record.tick_size, "0", "1"):
            self.ticks[record.market] = StreamedTick(tick, record.tick_size, now)
            self.put(replace(listing, record=replace(record, tick_size=tick)))
            self.announcements.append(("tick_size", record.market))

    def _announce(self, market: str) -> None:
        if market not in self._announced:
            self._announced[market] = None
            self.announcements.append((LISTED, market))
            if len(self._announced) > MAX_ANNOUNCEMENTS:
                del self._announced[next(iter(self._announced))]

    def _known(self, market: str, now: float) -> Listing | None:
        """A subscribed market that the catalogue has not shown us yet is known by its record in the plan."""
        if market not in self.index.listings and market in self.subscribed:
            record = self.subscribed[market].record
            basket = record.basket and Basket(record.basket.id)
            self.put(Listing(replace(record, state=LISTED, reason=None, basket=basket)))
            self.unlisted.add(market)
            self.refreshes.soon(market, now)
        return self.index.listings.get(market)

    def _give_up_on(self, market: str, now: float) -> None:
        """It has neither a book nor a row, as after a change of simulator."""
        if listing := self._known(market, now):
            self.observations.exclude(market, now)
            self.unlisted.discard(market)
            self._touch(listing.record)

    def _review_subscribed(self, now: float) -> None:
        for market in (*self.subscribed, *self.follows.names("market")):
            if (listing := self.index.listings.get(market)) is None:
                self.refreshes.expect(market, None, now)
            elif listing.record.basket:
                self.baskets.want_if_old(listing, now)

    def _is_needed(self, record: Market) -> bool:
        members = self.index.baskets[record.basket.id] if record.basket else (record.market,)
        return any(market in self.subscribed or market in self.follows.markets for market in members)

    def _remove(self, market: str) -> None:
        listing = self.index.listings[market]
        if listing.ended:
            self.baskets.retire(listing)
        self.index.remove(market)
        self.prices_to_beat.forget(listing.record)
        self._touch(listing.record)
        self.refreshes.cancel(market)
        self.ticks.pop(market, None)
        self.unlisted.discard(market)
        if self.ended.pop(market, None) is not None:
            self.follows.remove_target(("market", market))

    def _touch(self, record: Market) -> None:
        self.ranking.mark(unit_of(record))
        self.follows.mark(record)
        if record.basket:
            self.baskets.changed(record.basket.id)
        if record.market in self.tracked:
            self.touched.add(record.market)
