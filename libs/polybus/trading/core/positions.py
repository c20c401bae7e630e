"""An account's shares in one event: booking fills and payouts, and telling today's shares from earlier ones."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from msgspec import Struct

from polybus.book.money import MICRO, ZERO, round_down, total
from polybus.trading.core.payoff import Commitment, Payoff, results_of
from polybus.wire.accounts import Conversion
from polybus.wire.history import FillRow
from polybus.wire.market import Market


def _part_of(amount: Decimal, part: Decimal, whole: Decimal) -> Decimal:
    """That much of an amount of money as `part` is of `whole`, rounded down."""
    if whole <= 0:
        return ZERO
    return amount if part >= whole else round_down(amount * part / whole, MICRO)


class Shares(NamedTuple):
    size: Decimal
    cost: Decimal

    def cost_of(self, size: Decimal) -> Decimal:
        """Of some of them, at their average cost."""
        return _part_of(self.cost, size, self.size)


class Lot(Struct, omit_defaults=True):
    """All shares of one token, those of fills that are only matched included."""

    group: str
    market: str
    slug: str
    outcome: str
    size: Decimal = ZERO
    cost: Decimal = ZERO
    ended: bool = False
    """The market has ended, and the shares are not paid yet."""
    carried: Shares = Shares(ZERO, ZERO)
    """What is left of the confirmed shares that it had at midnight. A sale takes today's shares first."""


class PendingFill(Struct):
    """A fill that can still be confirmed or fail."""

    fill: FillRow
    basis: Decimal
    """While it is matched: what it has added to the cost of its lot. That of a sale is negative."""


class PaidMarket(Struct):
    """What a market's shares were paid, kept in case the venue corrects its result."""

    event: str
    group: str
    slug: str
    shares: dict[str, Decimal]
    """By token."""
    paid: Decimal = ZERO
    payouts: int = 0
    """How many have been made."""

    def worth(self, payouts: Mapping[str, str]) -> Decimal:
        return total(payout_of(size, payouts.get(token, "0")) for token, size in self.shares.items())


def payout_of(size: Decimal, per_share: str) -> Decimal:
    return round_down(size * Decimal(per_share), MICRO)


def commitment_of(fill: FillRow) -> Commitment:
    if fill.side == "BUY":
        return Commitment(fill.market, fill.token, fill.outcome, fill.size, fill.notional + fill.fee)
    return Commitment(fill.market, fill.token, fill.outcome, -fill.size, fill.fee - fill.notional)


class EventPosition(Struct, omit_defaults=True):
    """In a neg-risk event, or in a market that stands alone."""

    exclusive: bool
    """At most one of the markets resolves to Yes."""
    lots: dict[str, Lot] = {}
    """By token."""
    contenders: list[str] | None = None
    """The markets that can still resolve to Yes, if all are known. One will, unless the list is empty."""
    pending: dict[str, PendingFill] = {}
    """By the fill's id."""
    converting: dict[str, Conversion] = {}
    """The open merges and splits, by id."""
    cash_today: Decimal = ZERO
    """What the shares that were bought today have brought in, less what they cost. Only confirmed fills count."""
    carried_profit: Decimal = ZERO
    """What the carried shares that were sold or paid today have brought in, less what they had cost."""
    carried_risk: Decimal = ZERO
    """The most that the carried shares could lose at midnight."""

    @property
    def cost(self) -> Decimal:
        return total(lot.cost for lot in self.lots.values())

    def least_payout(self) -> Decimal:
        return self._least_payout({token: lot.size for token, lot in self.lots.items()})

    def matched(self) -> Iterator[PendingFill]:
        return (each for each in self.pending.values() if each.fill.status == "matched")

    def confirmed(self, token: str) -> Shares:
        """The shares if every fill that is only matched fails."""
        return self._without(token, ("BUY", "SELL"))

    def certain(self, token: str) -> Shares:
        """The shares if the matched purchases fail and the matched sales do not. Only these are sold or paid."""
        return self._without(token, ("BUY",))

    def unmerged(self, token: str) -> Decimal:
        """The certain shares that no open merge will take."""
        if (lot := self.lots.get(token)) is None:
            return ZERO
        merges = (each for each in self.converting.values() if each.kind == "merge" and each.market == lot.market)
        return self.certain(token).size - total(each.size for each in merges)

    def merge(self, tokens: Sequence[str], size: Decimal, proceeds: Decimal) -> Decimal:
        """Take out that many shares of each token, and return their cost. The proceeds are divided by cost."""
        costs = {token: self.certain(token).cost_of(size) for token in tokens}
        cost_left, proceeds_left = total(costs.values()), proceeds
        for token, cost in costs.items():
            part = proceeds_left if token == tokens[-1] else _part_of(proceeds_left, cost, cost_left)
            self.remove(token, Shares(size, cost), part)
            cost_left -= cost
            proceeds_left -= part
        return total(costs.values())

    def split(self, record: Market, size: Decimal) -> None:
        """Each share costs half a dollar."""
        for outcome in record.outcomes:
            lot = self.lots.setdefault(outcome.token, Lot(record.group, record.market, record.slug, outcome.name))
            lot.size += size
            lot.cost += size / 2
        self.cash_today -= size

    def book(self, fill: FillRow, group: str) -> Decimal:
        """Enter a fill as matched, and return the profit that this realises."""
        lot = self.lots.setdefault(fill.token, Lot(group, fill.market, fill.slug, fill.outcome))
        trade = commitment_of(fill)
        basis = trade.cost if trade.is_purchase else -self.certain(fill.token).cost_of(fill.size)
        self.pending[fill.id] = PendingFill(fill, basis)
        lot.size += trade.shares
        lot.cost += basis
        return basis - trade.cost

    def take_back(self, fill: FillRow) -> Decimal:
        """Undo `book` for a fill that has failed, and return the change in realised profit."""
        basis, lot, trade = self.pending[fill.id].basis, self.lots[fill.token], commitment_of(fill)
        self.pending[fill.id] = PendingFill(fill, ZERO)
        lot.size -= trade.shares
        lot.cost -= basis
        return trade.cost - basis + self._drop_if_empty(fill.token)

    def confirm(self, fill: FillRow) -> Decimal:
        """Make a matched fill final, and return the change in realised profit."""
        del self.pending[fill.id]
        trade = commitment_of(fill)
        if trade.is_purchase:
            self.cash_today -= trade.cost
        else:
            self._note_sale(fill.token, fill.size, -trade.cost)
        return self._drop_if_empty(fill.token)

    def pay(self, record: Market, payouts: Mapping[str, str]) -> dict[str, tuple[Lot, Shares]]:
        """Take out the certain shares of a resolved market. Returns them by token, each with its lot."""
        paid = {}
        for token, lot in [(token, lot) for token, lot in self.lots.items() if lot.market == record.market]:
            lot.ended = True
            if (shares := self.certain(token)).size:
                paid[token] = lot, shares
                self.remove(token, shares, payout_of(shares.size, payouts.get(token, "0")))
        if not any(each.fill.market == record.market for each in self.pending.values()):
            self._narrow_contenders(record, payouts)
        return paid

    def remove(self, token: str, shares: Shares, proceeds: Decimal) -> None:
        """Take out confirmed shares without a fill."""
        lot = self.lots[token]
        lot.size -= shares.size
        lot.cost -= shares.cost
        self._note_sale(token, shares.size, proceeds)
        self._drop_if_empty(token)

    def begin_day(self) -> None:
        for token, lot in self.lots.items():
            confirmed = self.confirmed(token)
            lot.carried = confirmed if confirmed.size > 0 else Shares(ZERO, ZERO)
        least = self._least_payout({token: lot.carried.size for token, lot in self.lots.items()})
        self.carried_risk = max(ZERO, total(lot.carried.cost for lot in self.lots.values()) - least)
        self.cash_today = self.carried_profit = ZERO

    def _least_payout(self, sizes: Mapping[str, Decimal]) -> Decimal:
        payout = Payoff(self.exclusive)
        for token, lot in self.lots.items():
            payout.add(lot.market, lot.outcome, sizes[token])
        return min(payout[result] for result in results_of(self.exclusive, self.contenders, payout))

    def _without(self, token: str, sides: tuple[str, ...]) -> Shares:
        if (lot := self.lots.get(token)) is None:
            return Shares(ZERO, ZERO)
        size, cost = lot.size, lot.cost
        for each in self.matched() if self.pending else ():
            if each.fill.token == token and each.fill.side in sides:
                size -= commitment_of(each.fill).shares
                cost -= each.basis
        return Shares(size, cost)

    def _note_sale(self, token: str, size: Decimal, proceeds: Decimal) -> None:
        """Divide the proceeds of shares that have just left between today's shares and the carried ones."""
        lot = self.lots[token]
        carried_sold = min(lot.carried.size - self.confirmed(token).size, lot.carried.size, size)
        if carried_sold > 0:
            cost = lot.carried.cost_of(carried_sold)
            their_part = _part_of(proceeds, carried_sold, size)
            lot.carried = Shares(lot.carried.size - carried_sold, lot.carried.cost - cost)
            self.carried_profit += their_part - cost
            proceeds -= their_part
        self.cash_today += proceeds

    def _drop_if_empty(self, token: str) -> Decimal:
        """Returns the profit that this realises. There is one only if more shares were sold than were held."""
        if self.lots[token].size or any(each.fill.token == token for each in self.matched()):
            return ZERO
        return -self.lots.pop(token).cost

    def _narrow_contenders(self, record: Market, payouts: Mapping[str, str]) -> None:
        if not self.exclusive:
            return
        yes = next((payouts.get(each.token, "0") for each in record.outcomes if each.name.lower() == "yes"), "0")
        if yes == "1":
            self.contenders = []
        elif yes != "0":  # after a split, no other member is certain to pay in full
            self.contenders = None
        elif self.contenders:
            self.contenders = [market for market in self.contenders if market != record.market]
