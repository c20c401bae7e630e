"""The positions in one event, and the least that they can pay."""

from collections import defaultdict
from collections.abc import Mapping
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
    """The market has ended, and its result is not final yet."""


class Settlement(Struct):
    """What a market's shares were paid, kept in case the venue corrects its result."""

    event: str
    group: str
    slug: str
    shares: dict[str, Decimal]
    """By token."""
    paid: Decimal = ZERO

    def worth(self, payouts: Mapping[str, str]) -> Decimal:
        return total(size * Decimal(payouts.get(token, 0)) for token, size in self.shares.items())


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

    def settle(self, record: Market, payouts: Mapping[str, str]) -> dict[str, Lot]:
        """Take out a resolved market, and return its lots by token."""
        lots = {token: self.lots.pop(token) for token, lot in list(self.lots.items()) if lot.market == record.market}
        yes = next((payouts.get(each.token, "0") for each in record.outcomes if each.name.lower() == "yes"), "0")
        if yes == "1":
            self.contenders = []
        elif yes != "0":  # after a split, no other member is certain to pay in full
            self.contenders = None
        elif self.contenders:
            self.contenders = [market for market in self.contenders if market != record.market]
        return lots
