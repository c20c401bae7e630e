"""Orders, risk, paper execution and the ledger. Nothing here does I/O or reads a clock of its own."""

from polybus.trading.backtest import Backtest

__all__ = ["Backtest"]
