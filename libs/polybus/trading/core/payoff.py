"""What shares and possible trades are worth in each way that an event can resolve."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

from polybus.book.money import ZERO

Result = str | None
"""The market that wins a neg-risk event, or the outcome that wins a market that stands alone. None is any other."""


class Commitment(NamedTuple):
    """A trade that may yet happen, in whole, in part or not at all. A purchase has positive `shares` and `cost`."""

    market: str
    token: str
    outcome: str
    shares: Decimal
    cost: Decimal
    """With fees, at the worst price."""

    @property
    def is_purchase(self) -> bool:
        return self.shares > 0


class Payoff:
    """An amount of money in each result of one event."""

    __slots__ = ("_base", "_exclusive", "differences")

    def __init__(self, exclusive: bool) -> None:
        """`exclusive` is for a neg-risk event, where at most one market resolves to Yes."""
        self._exclusive, self._base = exclusive, ZERO
        self.differences: dict[Result, Decimal] = {}
        """From the amount in any other result."""

    def __getitem__(self, result: Result) -> Decimal:
        return self._base + self.differences.get(result, ZERO)

    def add(self, market: str, outcome: str, if_wins: Decimal, if_loses: Decimal = ZERO) -> None:
        """Add one amount to the results in which the outcome wins, and another to the rest."""
        outcome = outcome.lower()
        if not self._exclusive:
            self._add(outcome, if_wins, if_loses)
        elif outcome == "yes":
            self._add(market, if_wins, if_loses)
        elif outcome == "no":
            self._add(market, if_loses, if_wins)
        else:  # it is not known in which results such an outcome wins
            self._base += min(if_wins, if_loses)

    def add_worst(self, commitments: Iterable[Commitment]) -> None:
        """Each counts in the results in which it loses money, and in no other."""
        for market, _, outcome, shares, cost in commitments:
            self.add(market, outcome, min(ZERO, shares - cost), min(ZERO, -cost))

    def _add(self, result: Result, in_result: Decimal, otherwise: Decimal) -> None:
        self._base += otherwise
        self.differences[result] = self.differences.get(result, ZERO) + in_result - otherwise


def results_of(exclusive: bool, contenders: Sequence[str] | None, *payoffs: Payoff) -> Sequence[Result]:
    """The results that must be considered. `contenders` are the only markets that can still win, if that is known."""
    if contenders is not None:
        return contenders or [None]
    named = list({result for payoff in payoffs for result in payoff.differences})
    both_outcomes_named = not exclusive and len(named) >= 2
    return named if both_outcomes_named else [*named, None]
