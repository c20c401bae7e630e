"""Risk checks, paper execution and the ledger. Nothing here does I/O or reads a clock."""

from polybus.trading.backtest import Backtest
from polybus.trading.desk import Desk
from polybus.trading.ledger import Ledger
from polybus.trading.paper import Executor, PaperExecutor
from polybus.trading.risk import Conditions

__all__ = ["Backtest", "Conditions", "Desk", "Executor", "Ledger", "PaperExecutor"]
