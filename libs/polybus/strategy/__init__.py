"""Strategies: books and a time go in, opportunities come out."""

from polybus.strategy.engine import Engine
from polybus.strategy.ladder import Ladder, best_size, best_subset
from polybus.strategy.strategies import Proposal, Strategy, StrategyKind, load_strategies

__all__ = ["Engine", "Ladder", "Proposal", "Strategy", "StrategyKind", "best_size", "best_subset", "load_strategies"]
