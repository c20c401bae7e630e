"""Runs a bot on recordings, in one process and in recorded time.

result = backtest("bot.py", "recordings/", params={"size": 20})
print(result.profit, len(result.fills))
"""

from polybus.backtest.result import BacktestResult, MarketResult, Markout, ProfitParts, Sample
from polybus.backtest.run import LimitWarning, backtest
from polybus.backtest.sweeps import RunFigures, SweepRun, sweep
from polybus.client.bot import BotError

__all__ = [
    "BacktestResult",
    "BotError",
    "LimitWarning",
    "MarketResult",
    "Markout",
    "ProfitParts",
    "RunFigures",
    "Sample",
    "SweepRun",
    "backtest",
    "sweep",
]
