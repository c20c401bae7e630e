"""Strategies and paper trading over recorded books, with the classes that the cluster runs."""

from collections.abc import Callable, Iterable, Mapping

from polybus.book import Book, BookState, MarketView
from polybus.runtime.config.trading import AccountSettings, StrategySettings, TraderSettings
from polybus.strategy import Engine, load_strategies
from polybus.trading.core.context import Conditions, TradedBook
from polybus.trading.journal import NamedEntry
from polybus.trading.ledgers import Announcement, Journals, Ledgers
from polybus.trading.report import ledger_report
from polybus.trading.settings import TradingSettings
from polybus.trading.system import TradingSystem, subject_of
from polybus.wire import subjects
from polybus.wire.accounts import AccountUpdate
from polybus.wire.arb import Opportunity
from polybus.wire.books import TradeMessage
from polybus.wire.health import HEALTHY
from polybus.wire.market import Market
from polybus.wire.orders import LedgerReport, LedgerRequest, OrderMessage

_ABSENT = BookState[Book]()


class _Recorded:
    """A view, with the source that its record names."""

    def __init__(self, view: MarketView) -> None:
        self.status, self.epoch, self.seq, self.books = view.status, view.epoch, view.seq, view.books
        self.source, self.event_ms = view.record.source, view.event_ms


class Backtest:
    """Call `advance` before applying each recorded event, and `changed` or `traded` after.

    Every timer fires at its own instant, so the result, ids included, depends on the recording and the settings alone.
    """

    def __init__(
        self,
        strategies: StrategySettings,
        trader: TraderSettings,
        emit: Callable[[str, Opportunity | OrderMessage], None],
        emit_update: Callable[[str, AccountUpdate], None] = lambda subject, update: None,
        accounts: Mapping[str, AccountSettings] | None = None,
    ) -> None:
        self.level = HEALTHY
        """The degradation level that the risk checks see."""
        self.venue_lag_ms: float | None = None
        self.venue_silence_ms: float | None = None
        self._emit, self._emit_update = emit, emit_update
        self._views: dict[str, MarketView] = {}
        self._now_us = 0
        self._strategies = Engine(load_strategies(strategies.enabled), strategies, self._found)
        self.has_strategies = bool(strategies.enabled)
        journals = Journals(Ledgers(trader.history), self._announce)
        self.system = TradingSystem(journals, TradingSettings(trader, accounts=accounts), self)
        """After a call of it, call `commit`."""
        self._queue, self._executor = journals.queue, self.system.paper_executor
        self._ordered, self._used = self._executor.markets, journals.ledgers.liquidity.used
        self.due_us = 0
        self.on_stored: Callable[[NamedEntry], None] = lambda entry: None

    def now_us(self) -> int:
        return self._now_us

    def conditions(self) -> Conditions:
        return Conditions(self.level, True, self.venue_lag_ms, self.venue_silence_ms)

    def leads(self) -> bool:
        return True

    def book(self, market: str) -> TradedBook:
        return _Recorded(view) if (view := self._views.get(market)) else _ABSENT

    def view(self, market: str) -> MarketView | None:
        return self._views.get(market)

    def advance(self, now_us: int) -> None:
        """Let time pass with the books as they are."""
        while self.due_us <= now_us:
            self._now_us = max(self._now_us, self.due_us) if self._now_us else now_us
            self._strategies.advance(self._now_us)
            self.commit()
        if now_us > self._now_us:
            self._now_us = now_us

    def commit(self) -> None:
        """Storage takes no time here."""
        self.system.advance()
        while self._queue.stored < self._queue.length:
            for entry in self._queue.unstored:
                self.on_stored(entry)
            self._queue.mark_stored(self._queue.length)
            self.system.advance()
        self.due_us = min(self._strategies.due_us, self.system.due_us)

    def changed(self, views: Iterable[MarketView], now_us: int) -> None:
        """The books, status or record of these markets changed."""
        if now_us > self._now_us:
            self._now_us = now_us
        views = tuple(views)
        for view in views:
            market = view.record.market
            self._views[market] = view
            if market in self._ordered or market in self._used:
                self._executor.note_record(view.record)
                self._executor.observe(market, _Recorded(view))
                self.due_us = min(self.due_us, self._executor.due_us)
        if self.has_strategies:
            self._strategies.changed(views, self._now_us, now_us)
            self.due_us = min(self.due_us, self._strategies.due_us)
        if self._queue.stored < self._queue.length:
            self.commit()

    def traded(self, trade: TradeMessage) -> None:
        if trade.market in self._executor.markets:
            self._executor.traded(trade)
            self.commit()

    def removed(self, view: MarketView, now_us: int) -> None:
        self._now_us = max(self._now_us, now_us)
        self._views.pop(view.record.market, None)
        self._strategies.removed(view, self._now_us)
        self.commit()

    def resolved(self, record: Market, now_us: int) -> None:
        """The market has ended. Its positions are paid out if the record has a final result."""
        self._now_us = max(self._now_us, now_us)
        self.system.resolve(record)
        self.commit()

    def report(self, request: LedgerRequest) -> LedgerReport:
        return ledger_report(self.system.ledgers, self.system.settings, request)

    def _found(self, opportunity: Opportunity) -> None:
        self._emit(subjects.arb(opportunity.group), opportunity)
        self.system.baskets.consider(opportunity)
        self.commit()

    def _announce(self, message: Announcement) -> None:
        if isinstance(message, AccountUpdate):
            self._emit_update(subject_of(message), message)
        else:
            self._emit(subject_of(message), message)
