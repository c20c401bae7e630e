"""The positions in one event, and the least that they can pay."""

from collections import defaultdict
from decimal import Decimal

from msgspec import Struct

from polybus.strategy.money import ZERO, total
from polybus.wire.market import Market
from polybus.wire.orders import Approved, Fill


class Lot(Struct):
    """All shares of one token."""

    group: str
    market: str
    slug: str
    outcome: str
    size: Decimal = ZERO
    cost: Decimal = ZERO
    ended: bool = False
    """The market has ended, and no winner is known."""


class Holding(Struct):
    """Of a neg-risk event, or of a market that stands alone."""

    exclusive: bool
    """At most one of the markets resolves to Yes."""
    lots: dict[str, Lot] = {}
    """By token."""
    contenders: list[str] | None = None
    """The markets that can still resolve to Yes, if all are known. One will, unless the list is empty."""

    @property
    def cost(self) -> Decimal:
        return total(lot.cost for lot in self.lots.values())

    @property
    def least_payout(self) -> Decimal:
        shares: dict[str, dict[str, Decimal]] = defaultdict(dict)
        for lot in self.lots.values():
            shares[lot.market][lot.outcome.lower()] = lot.size
        if_none_wins, swings = ZERO, {}
        for market, held in shares.items():
            if self.exclusive and held.keys() <= {"yes", "no"}:
                if_none_wins += held.get("no", ZERO)
                swings[market] = held.get("yes", ZERO) - held.get("no", ZERO)
            elif len(held) == 2:
                if_none_wins += min(held.values())
        if self.contenders is None:
            return if_none_wins + min([ZERO, *swings.values()])
        return if_none_wins + min((swings.get(market, ZERO) for market in self.contenders), default=ZERO)

    def add(self, order: Approved, fills: list[Fill]) -> None:
        if order.exhaustive and self.contenders is None:
            self.contenders = [leg.market for leg in order.legs]
        for fill in fills:
            if fill.reason is None:
                lot = self.lots.setdefault(fill.token, Lot(order.group, fill.market, fill.slug, fill.outcome))
                lot.size += Decimal(fill.size)
                lot.cost += Decimal(fill.cost) + Decimal(fill.fee)

    def settle(self, record: Market) -> tuple[Decimal, Decimal]:
        """Take out a resolved market. Returns what its shares cost, and what they pay."""
        lots = {token: self.lots.pop(token) for token, lot in list(self.lots.items()) if lot.market == record.market}
        if any(outcome.token == record.winner and outcome.name.lower() == "yes" for outcome in record.outcomes):
            self.contenders = []
        elif self.contenders:
            self.contenders = [market for market in self.contenders if market != record.market]
        won = total(lot.size for token, lot in lots.items() if token == record.winner)
        return total(lot.cost for lot in lots.values()), won
