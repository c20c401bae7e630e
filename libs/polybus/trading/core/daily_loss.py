"""What one event adds to an account's loss today. docs/reference/orders.md#the-daily-loss works an example.

The figure is taken in the event's worst result, and has two parts:

- What today's trades lose in that result.
- What the shares that were carried over midnight have lost by being sold or paid. What they can still lose was counted
  on the day that they were bought. What they gain covers today's trades in the same event, and nothing else.
"""

from collections.abc import Sequence
from decimal import Decimal

from polybus.book.money import MICRO, ZERO, round_up, total
from polybus.trading.core.payoff import Commitment, Payoff, results_of
from polybus.trading.core.positions import EventPosition, Shares


class EventLoss:
    """Of a position as it stands. `commitments` are all trades that may yet happen, unconfirmed fills included."""

    def __init__(self, position: EventPosition) -> None:
        self._position = position
        self._confirmed = {token: position.confirmed(token).size for token in position.lots}
        self._today, self._carried = Payoff(position.exclusive), Payoff(position.exclusive)
        self._carried_cost = ZERO
        for token, lot in position.lots.items():
            self._today.add(lot.market, lot.outcome, self._confirmed[token] - lot.carried.size)
            if lot.carried.size:
                self._carried.add(lot.market, lot.outcome, lot.carried.size)
                self._carried_cost += lot.carried.cost

    def today(self, commitments: Sequence[Commitment]) -> Decimal:
        """Negative if today's trades are certain to gain."""
        position, uncertain = self._position, self._worst(commitments)
        if self._carried_cost:
            self._add_losing_sales(uncertain, commitments)
        alone, with_carried = [], []
        for result in results_of(position.exclusive, position.contenders, self._today, uncertain):
            profit = position.cash_today + self._today[result] + uncertain[result]
            unrealised = self._carried[result] - self._carried_cost
            counted_before = min(position.carried_risk, max(ZERO, -unrealised))
            alone.append(profit)
            with_carried.append(profit + position.carried_profit + unrealised + counted_before)
        own_gain = max(ZERO, min(alone))
        return -min(min(with_carried), own_gain)

    def only_closes(self, orders: Sequence[Commitment], others: Sequence[Commitment]) -> bool:
        """Whether the orders merely sell or pair shares that are held, and leave the worst case no worse."""
        everything = [*others, *orders]
        if not all(self._is_covered(order, everything) for order in orders):
            return False
        return self._least_worth(everything) >= self._least_worth(others)

    def _is_covered(self, order: Commitment, commitments: Sequence[Commitment]) -> bool:
        """Whether all trades in the order's direction together do no more than close its market."""

        def in_its_direction(token: str, shares: Decimal) -> Decimal:
            """Shares in the order's direction. A share of one outcome offsets a share of the other."""
            return shares if (token == order.token) == order.is_purchase else -shares

        lots = self._position.lots
        in_market = {token: size for token, size in self._confirmed.items() if lots[token].market == order.market}
        held = total(in_its_direction(token, size) for token, size in in_market.items())
        coming = (in_its_direction(each.token, each.shares) for each in commitments if each.market == order.market)
        return held + total(shares for shares in coming if shares > 0) <= 0

    def _least_worth(self, commitments: Sequence[Commitment]) -> Decimal:
        position, uncertain = self._position, self._worst(commitments)
        results = results_of(position.exclusive, position.contenders, self._today, uncertain)
        return min(self._today[result] + self._carried[result] + uncertain[result] for result in results)

    def _worst(self, commitments: Sequence[Commitment]) -> Payoff:
        payoff = Payoff(self._position.exclusive)
        payoff.add_worst(commitments)
        return payoff

    def _add_losing_sales(self, uncertain: Payoff, commitments: Sequence[Commitment]) -> None:
        """A sale of carried shares below their cost realises a loss even in the results in which they are worthless."""
        for token, lot in self._position.lots.items():
            sales = [each for each in commitments if each.token == token and not each.is_purchase]
            selling = Shares(-total(each.shares for each in sales), -total(each.cost for each in sales))
            bought_today = self._confirmed[token] - lot.carried.size
            if (carried_sold := min(selling.size - bought_today, lot.carried.size)) > 0:
                loss = lot.carried.cost_of(carried_sold) - selling.cost_of(carried_sold)
                uncertain.add(lot.market, lot.outcome, ZERO, -max(ZERO, round_up(loss, MICRO)))
