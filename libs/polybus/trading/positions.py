"""An account's shares in one event, and the least that they can pay."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import NamedTuple

from msgspec import Struct

from polybus.book.money import MICRO, ZERO, round_down, total
from polybus.wire.accounts import Fill
from polybus.wire.market import Market


class Commitment(NamedTuple):
    """A trade that may yet happen, in whole, in part or not at all. A purchase has positive `shares` and `cost`."""

    market: str
    outcome: str
    shares: Decimal
    cost: Decimal
    """With fees, at the worst price."""


def commitment_of(fill: Fill) -> Commitment:
    shares = fill.size if fill.side == "BUY" else -fill.size
    return Commitment(fill.market, fill.outcome, shares, shares * fill.price + fill.fee)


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


class EventPosition(Struct):
    """In a neg-risk event, or in a market that stands alone."""

    exclusive: bool
    """At most one of the markets resolves to Yes."""
    lots: dict[str, Lot] = {}
    """By token."""
    contenders: list[str] | None = None
    """The markets that can still resolve to Yes, if all are known. One will, unless the list is empty."""
    failed: dict[str, Fill] = {}
    """Fills whose settlement failed, by id. Each can still be confirmed."""
    unconfirmed: dict[str, tuple[str, Decimal]] = {}
    """Live sales that can still fail, by id: the market, and the cost that each took out of its lot."""

    @property
    def cost(self) -> Decimal:
        return total(lot.cost for lot in self.lots.values())

    def least_payout(self, commitments: Iterable[Commitment] = ()) -> Decimal:
        """Over all results. Each commitment counts in the results in which it loses money, and in no other."""
        claims: dict[str, list[tuple[str, Decimal, Decimal]]] = defaultdict(list)  # outcome, if it wins, if it loses
        for lot in self.lots.values():
            claims[lot.market].append((lot.outcome.lower(), lot.size, ZERO))
        for market, outcome, shares, cost in commitments:
            claims[market].append((outcome.lower(), min(ZERO, shares - cost), min(ZERO, -cost)))
        if_none_wins, swings = ZERO, {}
        for market, held in claims.items():
            outcomes = {outcome for outcome, _, _ in held}
            if self.exclusive and outcomes <= {"yes", "no"}:
                if_none_wins += _worth(held, "no")
                swings[market] = _worth(held, "yes") - _worth(held, "no")
            else:
                if_none_wins += min(_worth(held, winner) for winner in [*outcomes, None][: max(2, len(outcomes))])
        if self.contenders is None:
            return if_none_wins + min([ZERO, *swings.values()])
        return if_none_wins + min((swings.get(market, ZERO) for market in self.contenders), default=ZERO)

    def book(self, fill: Fill, group: str) -> Decimal:
        """Enter a fill or its reversal, and return the profit that this realises, by average cost."""
        lot = self.lots.setdefault(fill.token, Lot(group, fill.market, fill.slug, fill.outcome))
        _, _, shares, cost = commitment_of(fill)
        realised = ZERO
        if fill.reversed:
            shares, cost = -shares, -cost
            if sale := self.unconfirmed.pop(fill.id, None):
                realised = sale[1] - cost
        elif shares < 0 < lot.size:
            realised = -cost - round_down(lot.cost * min(fill.size, lot.size) / lot.size, MICRO)
            if fill.mode == "live":
                self.unconfirmed[fill.id] = fill.market, lot.cost if fill.size == lot.size else -cost - realised
        lot.size += shares
        lot.cost += cost + realised
        if not lot.size:
            realised -= self.lots.pop(fill.token).cost
        return realised

    def settle(self, record: Market, payouts: Mapping[str, str]) -> dict[str, Lot]:
        """Take out a resolved market, and return its lots by token."""
        lots = {token: self.lots.pop(token) for token, lot in list(self.lots.items()) if lot.market == record.market}
        self.failed = {name: fill for name, fill in self.failed.items() if fill.market != record.market}
        self.unconfirmed = {name: sale for name, sale in self.unconfirmed.items() if sale[0] != record.market}
        yes = next((payouts.get(each.token, "0") for each in record.outcomes if each.name.lower() == "yes"), "0")
        if yes == "1":
            self.contenders = []
        elif yes != "0":  # after a split, no other member is certain to pay in full
            self.contenders = None
        elif self.contenders:
            self.contenders = [market for market in self.contenders if market != record.market]
        return lots


def _worth(claims: list[tuple[str, Decimal, Decimal]], winner: str | None) -> Decimal:
    return total(won if outcome == winner else lost for outcome, won, lost in claims)
