"""Strategies and paper trading over recorded books, with the classes that the cluster runs."""

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType

from polybus.book import Book, BookView, MarketView
from polybus.runtime.config.trading import StrategySettings, TraderSettings
from polybus.strategy import Engine, load_strategies
from polybus.trading.desk import Desk
from polybus.trading.ledger import Ledger
from polybus.trading.report import report
from polybus.trading.risk import Conditions
from polybus.wire import subjects
from polybus.wire.arb import Opportunity
from polybus.wire.books import STALE
from polybus.wire.health import HEALTHY
from polybus.wire.market import Market
from polybus.wire.orders import LedgerReport, LedgerRequest, OrderMessage


class _Absent:
    status, epoch, seq = STALE, 0, 0
    books: Mapping[str, Book] = MappingProxyType({})


class Backtest:
    """Call `advance` before applying each recorded event, and `changed` after.

    Every timer fires at its own instant, so the result, ids included, depends on the recording and the settings alone.
    """

    def __init__(
        self,
        strategies: StrategySettings,
        trader: TraderSettings,
        emit: Callable[[str, Opportunity | OrderMessage], None],
    ) -> None:
        self.level = HEALTHY
        """The degradation level that the risk manager sees."""
        self._settings, self._emit = trader, emit
        self._engine = Engine(load_strategies(strategies.enabled), strategies, self._found)
        self._desk = Desk(trader, Ledger(trader.history), lambda message: emit(subjects.order(message.group), message))
        self._views: dict[str, BookView] = {}
        self._now_us = 0

    def advance(self, now_us: int) -> None:
        """Let time pass with the books as they are."""
        while (due_us := min(self._engine.due_us, self._desk.due_us)) <= now_us:
            self._now_us = max(self._now_us, due_us)
            self._engine.advance(self._now_us)
            self._desk.advance(lambda market: self._views.get(market, _Absent()), self._now_us)
        self._now_us = max(self._now_us, now_us)

    def changed(self, views: Iterable[MarketView], now_us: int) -> None:
        """The books, status or record of these markets changed."""
        self._now_us = max(self._now_us, now_us)
        views = list(views)
        for view in views:
            self._views[view.record.market] = view
            self._desk.observe(view.record.market, view)
        self._engine.changed(views, self._now_us, now_us)

    def removed(self, view: MarketView, now_us: int) -> None:
        self._now_us = max(self._now_us, now_us)
        self._views.pop(view.record.market, None)
        self._engine.removed(view, self._now_us)

    def resolved(self, record: Market, now_us: int) -> None:
        self._now_us = max(self._now_us, now_us)
        self._desk.resolve(record, self._now_us)

    def report(self, request: LedgerRequest) -> LedgerReport:
        return report(self._desk.ledger, self._settings, request, self._now_us)

    def _found(self, opportunity: Opportunity) -> None:
        self._emit(subjects.arb(opportunity.group), opportunity)
        self._desk.consider(opportunity, Conditions(self.level), self._now_us)
