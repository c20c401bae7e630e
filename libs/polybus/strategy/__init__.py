"""Strategies, which find arbitrage opportunities in books. They do no I/O, and are given the time."""

from polybus.strategy.engine import Engine
from polybus.strategy.ladder import Ladder, best_size, best_subset
from polybus.strategy.strategies import Proposal, Strategy, StrategyKind, load_strategies

__all__ = ["Engine", "Ladder", "Proposal", "Strategy", "StrategyKind", "best_size", "best_subset", "load_strategies"]
