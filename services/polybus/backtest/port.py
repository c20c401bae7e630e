"""What the trader's dispatch of requests needs, in a backtest: nothing waits, and the history is in memory."""

from collections.abc import Callable

from polybus.history.store import History
from polybus.trading import Backtest
from polybus.trading.core.entries import RowsArchived
from polybus.trading.system import TradingSystem
from polybus.wire.history import HistoryPage, HistoryRequest
from polybus.wire.market import Market


class BacktestPort:
    def __init__(self, backtest: Backtest, record_of: Callable[[str], Market]) -> None:
        self._backtest, self._record_of, self._history = backtest, record_of, History(None)
        self.book = backtest.book

    async def join(self, system: TradingSystem, market: str) -> Market:
        return self._record_of(market)

    async def look_up(self, system: TradingSystem, market: str) -> Market:
        return self._record_of(market)

    async def store(self, system: TradingSystem) -> None:
        self._backtest.commit()

    async def wait_for(self, system: TradingSystem, done: Callable[[], bool], secs: float) -> None:
        self._backtest.commit()

    async def read_history(self, system: TradingSystem, request: HistoryRequest) -> HistoryPage:
        journal = system.journals.of["paper"]
        if rows := journal.ledger.state.unarchived:
            self._history.write(rows)
            journal.append(RowsArchived(len(rows)))
        return self._history.page(request)

    async def history_has(self, account: str) -> bool:
        return self._history.has_account(account)
