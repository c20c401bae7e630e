"""Accounts, orders and limits, on paper and live. Nothing here does I/O or reads a clock of its own.

`core` is the engine, of which `system` runs one for each mode. `paper` fills orders against books, and `baskets` trades
the built-in strategies' opportunities through accounts of their own. `requests` and `report` face the bots.
"""

from polybus.trading.backtest import Backtest

__all__ = ["Backtest"]
