"""Runs each strategy for the group that changed, and opens, repeats and closes its opportunities."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Final

from msgspec.structs import replace

from polybus.book import MarketView, spell
from polybus.book.money import MICRO, exact, round_down, total
from polybus.runtime.config.trading import StrategySettings
from polybus.runtime.pacing import NEVER
from polybus.strategy.ladder import crossed, tradable
from polybus.strategy.strategies import Proposal, StrategyKind
from polybus.wire.arb import GONE, NOT_LIVE, REMOVED, UNVERIFIED, Leg, Opportunity
from polybus.wire.market import Market

LEGS_PER_INTERVAL: Final = 6
"""Pricing costs time for each leg, so a larger open basket is brought up to date less often."""


@dataclass
class StrategyCounts:
    """Counts by strategy."""

    messages: Counter[tuple[str, str]] = field(default_factory=Counter)
    """And by type, with `repeated` for an unchanged one."""
    walks: Counter[str] = field(default_factory=Counter)
    bad_books: Counter[str] = field(default_factory=Counter)
    """Signals withheld because a book was crossed or not verified."""


class OpportunityTracker:
    """One strategy on one group, and its opportunity. Report changes with `touch` and `drop`; `run` at `due_us`."""

    def __init__(
        self,
        kind: StrategyKind,
        scope_id: str,
        views: dict[str, MarketView],
        settings: StrategySettings,
        counts: StrategyCounts,
        emit: Callable[[Opportunity], None],
    ) -> None:
        self.kind, self.strategy = kind, kind.make()
        self.passes_screen = False
        self.open: Opportunity | None = None
        self.due_us = NEVER
        self._key = f"{kind.name}:{scope_id}"
        self._views, self._settings, self._counts, self._emit = views, settings, counts, emit
        self._interval_us, self._repeat_us = settings.interval_ms * 1000, settings.ttl_ms * 1000 // 3
        self._recv_us = self._next_walk_us = 0
        self._counted_bad = False
        self._found_us: int | None = None
        self._unverified_since_us: int | None = None

    def touch(self, now_us: int, recv_us: int) -> None:
        """A book changed while the screen passes."""
        self.passes_screen = True
        self._recv_us = recv_us
        if self._found_us is None or self.open:  # else a walk is already set for when it has lasted
            self.due_us = min(self.due_us, max(now_us, self._next_walk_us))

    def has_leg(self, market: str) -> bool:
        return self.open is not None and any(leg.market == market for leg in self.open.legs)

    def drop(self, reason: str, now_us: int) -> None:
        """Close what is open, and forget what was about to be."""
        if self.open:
            self._send(replace(self.open, type="closed", reason=reason, sent_us=now_us, expires_us=now_us), "closed")
        self.open, self.due_us = None, NEVER
        self._found_us = self._unverified_since_us = None
        self._counted_bad = False
        self._next_walk_us = min(self._next_walk_us, now_us + self._interval_us)

    @exact
    def run(self, now_us: int) -> None:
        """Walk the depth. Even a repeat is computed afresh, so nothing is announced from memory."""
        self._next_walk_us = now_us + self._interval_us
        self._counts.walks[self.kind.name] += 1
        proposal = self.strategy.find(self._views)
        found = proposal and self._price(proposal, now_us)
        if not found:
            self.drop(GONE, now_us)
            return
        if self._found_us is None:
            self._found_us = now_us
        # The members of an event move one after another, and in between their prices need not add up.
        confirmed_us = self._found_us + self._settings.confirm_ms * 1000
        if now_us < confirmed_us:
            self.due_us = confirmed_us
        elif self._has_sound_books(found, now_us):
            same = self.open is not None and _figures(self.open) == _figures(found)
            self._announce(found, now_us, "repeated" if same else "changed" if self.open else "opened")

    def _price(self, proposal: Proposal, now_us: int) -> Opportunity | None:
        """None unless every leg can be ordered and the thresholds are met."""
        views = [ladder.view for ladder in proposal.ladders]
        legs = [leg for ladder in proposal.ladders if (leg := ladder.leg(proposal.size))]
        ours = all(self._views.get(view.record.market) is view and tradable(view) for view in views)
        if len(legs) < len(views) or not ours:
            return None
        cost, fees = total(leg.cost for leg in legs), total(leg.fee for leg in legs)
        payout = proposal.payout * proposal.size
        profit = payout - cost - fees
        edge = round_down(profit / (cost + fees), MICRO)
        if profit < self._settings.min_profit or edge < self._settings.min_edge:
            return None
        record = views[0].record
        return Opportunity(
            type="opened",
            source=record.source,
            id=_new_id(self._key, now_us, legs),
            key=self._key,
            revision=1,
            strategy=self.kind.name,
            group=record.group,
            basket=record.basket.id if record.basket else None,
            exhaustive=proposal.exhaustive,
            legs=legs,
            size=spell(proposal.size),
            cost=spell(cost),
            fees=spell(fees),
            payout=spell(payout),
            profit=spell(profit),
            edge=spell(edge),
            event_ms=max(view.event_ms for view in views),
            recv_us=self._recv_us,
            opened_us=now_us,
            sent_us=now_us,
            expires_us=now_us,
        )

    def _has_sound_books(self, found: Opportunity, now_us: int) -> bool:
        """A live book has passed every check so far. That is enough, unless the strategy needs it verified."""
        views = [self._views[leg.market] for leg in found.legs]
        unverified = [view for view in views if self.kind.needs_hash and not view.verifies()]
        if not unverified and not any(map(crossed, views)):
            self._unverified_since_us, self._counted_bad = None, False
            return True
        if self._unverified_since_us is None:
            self._unverified_since_us = now_us
        waited = now_us >= self._unverified_since_us + self._settings.unverified_ms * 1000
        if waited and self.open:
            self.drop(UNVERIFIED, now_us)
        if not self._counted_bad:
            self._counted_bad = True
            self._counts.bad_books[self.kind.name] += 1
        self.due_us = max(self._next_walk_us, now_us + self._repeat_us) if waited else self._next_walk_us
        return False

    def _announce(self, found: Opportunity, now_us: int, change: str) -> None:
        if last := self.open:
            revision = last.revision + (change == "changed")
            found = replace(
                found, type="changed", id=last.id, group=last.group, opened_us=last.opened_us, revision=revision
            )
        self.open = replace(found, sent_us=now_us, expires_us=now_us + self._settings.ttl_ms * 1000)
        if last and change == "repeated" and now_us < last.sent_us + self._repeat_us:
            self.open = replace(found, sent_us=last.sent_us, expires_us=last.expires_us)
        else:
            self._send(self.open, change)
        self.due_us = self.open.sent_us + self._repeat_us
        self._next_walk_us = now_us + self._interval_us * math.ceil(len(found.legs) / LEGS_PER_INTERVAL)

    def _send(self, message: Opportunity, change: str) -> None:
        self._counts.messages[self.kind.name, change] += 1
        self._emit(message)


def _figures(found: Opportunity) -> object:
    return found.payout, [(leg.token, leg.limit_price, leg.levels, leg.fee) for leg in found.legs]


def _new_id(key: str, now_us: int, legs: list[Leg]) -> str:
    """Nothing random goes in, so a replay gives the same ids each time."""
    text = f"{key} {now_us} {[(leg.token, leg.seq) for leg in legs]}"
    return hashlib.sha256(text.encode()).hexdigest()[:20]


class _Group:
    """A neg-risk event, or one market."""

    def __init__(self) -> None:
        self.markets: set[str] = set()
        self.usable: dict[str, MarketView] = {}
        self.trackers: list[OpportunityTracker] = []


class _MarketEntry:
    """A market's groups, and how it looked when their strategies last screened it."""

    __slots__ = ("groups", "prices", "record", "status", "trackers", "usable", "view")

    def __init__(self, view: MarketView, groups: dict[tuple[str, str], _Group]) -> None:
        self.view, self.groups = view, groups
        self.trackers = [tracker for group in groups.values() for tracker in group.trackers]
        self.record, self.status, self.usable = view.record, "", False
        self.prices: list[str] = []


class Engine:
    """Call `changed` and `removed` as markets do, and `advance` at `due_us` or soon after. Results go to `emit`."""

    def __init__(
        self, kinds: Sequence[StrategyKind], settings: StrategySettings, emit: Callable[[Opportunity], None]
    ) -> None:
        self.counts = StrategyCounts()
        self.due_us = NEVER
        self._kinds, self._settings, self._emit = kinds, settings, emit
        self._entries: dict[str, _MarketEntry] = {}
        self._groups: dict[tuple[str, str], _Group] = {}
        self._passing: dict[OpportunityTracker, None] = {}

    @property
    def open(self) -> list[Opportunity]:
        return [tracker.open for tracker in self._passing if tracker.open]

    def changed(self, views: Iterable[MarketView], now_us: int, recv_us: int) -> None:
        """The books, status or record of these markets changed."""
        screened: dict[OpportunityTracker, bool] = {}
        for view in views:
            record = view.record
            entry = self._entries.get(record.market)
            if entry is None or entry.record is not record or entry.status != view.status:
                entry = self._refresh_entry(view, now_us)
            prices: list[str] = []
            for book in view.books.values() if entry.usable else ():
                prices += book.best_bid, book.best_ask
            if prices != entry.prices:
                entry.prices = prices
                for tracker in entry.trackers:
                    if (passes := tracker.strategy.screen(view, entry.usable)) or tracker.passes_screen or screened:
                        screened[tracker] = passes
            elif self._passing:
                for tracker in entry.trackers:
                    if tracker.passes_screen:
                        screened.setdefault(tracker, True)
        # Only now: within a batch, a sum is wrong until each of its changed members has been screened.
        if screened:
            for tracker, passes in screened.items():
                self._apply_screen(tracker, passes, now_us, recv_us)
        if now_us >= self.due_us:
            self.advance(now_us)

    def removed(self, view: MarketView, now_us: int) -> None:
        """The market is no longer ours."""
        market = view.record.market
        if (entry := self._entries.pop(market, None)) is None:
            return
        for name, group in entry.groups.items():
            group.markets.discard(market)
            group.usable.pop(market, None)
            if not group.markets:
                del self._groups[name]
            for tracker in group.trackers:
                if tracker.has_leg(market):
                    tracker.drop(REMOVED, now_us)
                passes = tracker.strategy.screen(view, False) and bool(group.markets)
                self._apply_screen(tracker, passes, now_us, now_us)

    def advance(self, now_us: int) -> None:
        """Do what has fallen due: walks, confirmations and repeats."""
        if now_us < self.due_us:
            return
        for tracker in self._passing:
            if tracker.due_us <= now_us:
                tracker.due_us = NEVER
                tracker.run(now_us)
        self.due_us = min((tracker.due_us for tracker in self._passing), default=NEVER)

    def _apply_screen(self, tracker: OpportunityTracker, passes: bool, now_us: int, recv_us: int) -> None:
        if passes:
            self._passing[tracker] = None
            tracker.touch(now_us, recv_us)
            self.due_us = min(self.due_us, tracker.due_us)
        elif tracker.passes_screen:
            del self._passing[tracker]
            tracker.passes_screen = False
            tracker.drop(GONE, now_us)

    def _refresh_entry(self, view: MarketView, now_us: int) -> _MarketEntry:
        record = view.record
        entry = self._entries.get(record.market)
        if entry and (entry.view is not view or list(entry.groups) != _group_names(record)):
            self.removed(entry.view, now_us)
            entry = None
        if entry is None:
            entry = self._entries[record.market] = _MarketEntry(
                view, {name: self._group(name) for name in _group_names(record)}
            )
        entry.record, entry.usable = record, tradable(view)
        entry.status = view.status if view.books else ""  # so that the first books bring us here again
        entry.prices = ["unscreened"]
        for group in entry.groups.values():
            group.markets.add(record.market)
            if entry.usable:
                group.usable[record.market] = view
            elif group.usable.pop(record.market, None) is not None:
                for tracker in group.trackers:
                    if tracker.has_leg(record.market):
                        tracker.drop(NOT_LIVE, now_us)
        return entry

    def _group(self, name: tuple[str, str]) -> _Group:
        if (group := self._groups.get(name)) is None:
            group = self._groups[name] = _Group()
            group.trackers = [
                OpportunityTracker(kind, name[1], group.usable, self._settings, self.counts, self._emit)
                for kind in self._kinds
                if kind.scope == name[0]
            ]
        return group


def _group_names(record: Market) -> list[tuple[str, str]]:
    return [("market", record.market), *([("event", record.basket.id)] if record.basket else [])]
