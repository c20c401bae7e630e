"""Runs each strategy for the group that changed, and only if its screen passes."""

from collections.abc import Callable, Iterable, Sequence

from polybus.book import MarketView
from polybus.runtime.config.trading import StrategySettings
from polybus.strategy.ladder import tradable
from polybus.strategy.protocol import StrategyKind
from polybus.strategy.watch import NEVER, Tally, Watch
from polybus.wire.arb import GONE, NOT_LIVE, REMOVED, Opportunity
from polybus.wire.market import Market


class _Group:
    """A neg-risk event, or one market."""

    def __init__(self) -> None:
        self.markets: set[str] = set()
        self.usable: dict[str, MarketView] = {}
        self.watches: list[Watch] = []


class _Seat:
    """A market's groups, and how it looked when their strategies last screened it."""

    __slots__ = ("groups", "prices", "record", "status", "usable", "view", "watches")

    def __init__(self, view: MarketView, groups: dict[tuple[str, str], _Group]) -> None:
        self.view, self.groups = view, groups
        self.watches = [watch for group in groups.values() for watch in group.watches]
        self.record, self.status, self.usable = view.record, "", False
        self.prices: list[str] = []


class Engine:
    """Call `changed` and `removed` as markets do, and `advance` at `due_us` or soon after. Results go to `emit`."""

    def __init__(
        self, kinds: Sequence[StrategyKind], settings: StrategySettings, emit: Callable[[Opportunity], None]
    ) -> None:
        self.tally = Tally()
        self.due_us = NEVER
        self._kinds, self._settings, self._emit = kinds, settings, emit
        self._seats: dict[str, _Seat] = {}
        self._groups: dict[tuple[str, str], _Group] = {}
        self._promising: dict[Watch, None] = {}

    @property
    def open(self) -> list[Opportunity]:
        return [watch.open for watch in self._promising if watch.open]

    def changed(self, views: Iterable[MarketView], now_us: int, recv_us: int) -> None:
        """The books, status or record of these markets changed."""
        screened: dict[Watch, bool] = {}
        for view in views:
            record = view.record
            seat = self._seats.get(record.market)
            if seat is None or seat.record is not record or seat.status != view.status:
                seat = self._reseat(view, now_us)
            prices: list[str] = []
            for book in view.books.values() if seat.usable else ():
                prices += book.best_bid, book.best_ask
            if prices != seat.prices:
                seat.prices = prices
                for watch in seat.watches:
                    if (passes := watch.strategy.screen(view, seat.usable)) or watch.promising or screened:
                        screened[watch] = passes
            elif self._promising:
                for watch in seat.watches:
                    if watch.promising:
                        screened.setdefault(watch, True)
        # Only now: within a batch, a sum is wrong until each of its changed members has been screened.
        if screened:
            for watch, passes in screened.items():
                self._follow_screen(watch, passes, now_us, recv_us)
        if now_us >= self.due_us:
            self.advance(now_us)

    def removed(self, view: MarketView, now_us: int) -> None:
        """The market is no longer ours."""
        market = view.record.market
        if (seat := self._seats.pop(market, None)) is None:
            return
        for name, group in seat.groups.items():
            group.markets.discard(market)
            group.usable.pop(market, None)
            if not group.markets:
                del self._groups[name]
            for watch in group.watches:
                if watch.has_leg(market):
                    watch.drop(REMOVED, now_us)
                passes = watch.strategy.screen(view, False) and bool(group.markets)
                self._follow_screen(watch, passes, now_us, now_us)

    def advance(self, now_us: int) -> None:
        """Do what has fallen due: walks, confirmations and repeats."""
        if now_us < self.due_us:
            return
        for watch in self._promising:
            if watch.due_us <= now_us:
                watch.due_us = NEVER
                watch.run(now_us)
        self.due_us = min((watch.due_us for watch in self._promising), default=NEVER)

    def _follow_screen(self, watch: Watch, passes: bool, now_us: int, recv_us: int) -> None:
        if passes:
            self._promising[watch] = None
            watch.touch(now_us, recv_us)
            self.due_us = min(self.due_us, watch.due_us)
        elif watch.promising:
            del self._promising[watch]
            watch.promising = False
            watch.drop(GONE, now_us)

    def _reseat(self, view: MarketView, now_us: int) -> _Seat:
        record = view.record
        seat = self._seats.get(record.market)
        if seat and (seat.view is not view or list(seat.groups) != _group_names(record)):
            self.removed(seat.view, now_us)
            seat = None
        if seat is None:
            seat = self._seats[record.market] = _Seat(view, {name: self._group(name) for name in _group_names(record)})
        seat.record, seat.usable = record, tradable(view)
        seat.status = view.status if view.books else ""  # so that the first books bring us here again
        seat.prices = ["unscreened"]
        for group in seat.groups.values():
            group.markets.add(record.market)
            if seat.usable:
                group.usable[record.market] = view
            elif group.usable.pop(record.market, None) is not None:
                for watch in group.watches:
                    if watch.has_leg(record.market):
                        watch.drop(NOT_LIVE, now_us)
        return seat

    def _group(self, name: tuple[str, str]) -> _Group:
        if (group := self._groups.get(name)) is None:
            group = self._groups[name] = _Group()
            group.watches = [
                Watch(kind, name[1], group.usable, self._settings, self.tally, self._emit)
                for kind in self._kinds
                if kind.scope == name[0]
            ]
        return group


def _group_names(record: Market) -> list[tuple[str, str]]:
    return [("market", record.market), *([("event", record.basket.id)] if record.basket else [])]
