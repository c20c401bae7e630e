"""Runs a bot on recordings, in one process and in recorded time.

result = backtest("bot.py", "recordings/", params={"size": 20})
print(result.profit, len(result.fills))
"""

from polybus.backtest.result import BacktestResult
from polybus.backtest.run import backtest
from polybus.client.bot import BotError

__all__ = ["BacktestResult", "BotError", "backtest"]
