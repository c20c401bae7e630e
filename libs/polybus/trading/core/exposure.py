"""Running totals of what accounts hold and may yet spend. Their cost does not depend on the number of open orders."""

from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from operator import add, sub
from typing import NamedTuple

from polybus.book.money import ZERO, total
from polybus.trading.core.daily_loss import EventLoss
from polybus.trading.core.payoff import Commitment
from polybus.trading.core.positions import EventPosition, commitment_of
from polybus.trading.core.rules import commitment
from polybus.trading.core.state import LedgerState, OrderRecord


class Exposure(NamedTuple):
    """Of one account in one event, or a sum of such."""

    cost: Decimal = ZERO
    """Of the positions."""
    payout: Decimal = ZERO
    """The least that they pay."""
    owed: Decimal = ZERO
    """The most that reserved orders, open splits and unconfirmed purchases can cost."""
    committed: Decimal = ZERO
    """`owed`, plus the cost of the confirmed shares. The limits on cost apply to this."""
    unconfirmed_cash: Decimal = ZERO
    """What fills that are only matched have added to the account's cash."""
    loss: Decimal = ZERO
    """Today's, whichever way each unconfirmed fill ends."""
    at_risk: Decimal = ZERO
    """The most that reserved orders can add to that."""


NOTHING = Exposure()


def sum_of(exposures: Iterable[Exposure]) -> Exposure:
    return Exposure(*(sum(amounts, ZERO) for amounts in zip(*exposures, strict=True)))


class Exposures:
    """Derived from a ledger's state, and kept in step with it by the ledger."""

    def __init__(self, state: LedgerState) -> None:
        self._state = state
        self._reserved: dict[str, Commitment] = {}  # by order
        # The purchases of a token are added up, and so are its sales. Their worst case is the same as that of the sum.
        self._summed: dict[tuple[str, str], dict[tuple[str, bool], Commitment]] = {}
        self._in_event: dict[tuple[str, str], Exposure] = {}
        self._of_account: defaultdict[str, Exposure] = defaultdict(Exposure)
        for kept in (*state.open.values(), *state.watched.values()):
            self.reserve(kept)
        self.reassess_all()

    def of_account(self, account: str) -> Exposure:
        return self._of_account.get(account, NOTHING)

    def in_event(self, account: str, event: str) -> Exposure:
        return self._in_event.get((account, event), NOTHING)

    def of_all(self) -> Exposure:
        return sum_of(self._of_account.values())

    def loss(self, account: str) -> Decimal:
        """The account's loss today. It is never negative, so a gain gives no room to another account."""
        return max(ZERO, self._state.accounts[account].closed_loss + self.of_account(account).loss)

    def total_loss(self) -> Decimal:
        return self._state.unassigned_loss + total(map(self.loss, self._state.accounts))

    def available(self, account: str) -> Decimal:
        """The cash that is left if every purchase is carried out, and no sale, merge or redemption is."""
        exposure, own = self.of_account(account), self._state.accounts[account]
        return max(ZERO, own.cash - own.due - exposure.unconfirmed_cash - exposure.owed)

    def orders(self, account: str, event: str) -> list[Commitment]:
        """The reserved orders, added up by token and side."""
        return list(self._summed.get((account, event), {}).values())

    def commitments(self, account: str, event: str) -> list[Commitment]:
        """All trades that may yet happen."""
        position = self._state.accounts[account].events.get(event)
        return [*self.orders(account, event), *(_pending_trades(position) if position else ())]

    def reserve(self, kept: OrderRecord) -> None:
        """Take an order as it now stands. Call `reassess` afterwards."""
        name, key = kept.order.id, (kept.order.account, kept.event)
        if before := self._reserved.pop(name, None):
            self._add(key, before, -1)
        if kept.is_reserved and (left := commitment(kept.order, kept.fee, kept.fills.values())).shares:
            self._reserved[name] = left
            self._add(key, left, 1)

    def reassess(self, account: str, event: str) -> None:
        """After any change to the account's position or orders in the event."""
        position = self._state.accounts[account].events.get(event)
        old = self._in_event.pop((account, event), NOTHING)
        new = NOTHING
        if position:
            new = self._in_event[account, event] = _exposure(position, self.orders(account, event))
        without_old = map(sub, self._of_account[account], old)
        self._of_account[account] = Exposure(*map(add, without_old, new))

    def reassess_all(self) -> None:
        self._in_event.clear()
        self._of_account.clear()
        for name, account in self._state.accounts.items():
            for event in account.events:
                self.reassess(name, event)

    def _add(self, key: tuple[str, str], trade: Commitment, sign: int) -> None:
        summed, kind = self._summed.setdefault(key, {}), (trade.token, trade.is_purchase)
        if before := summed.pop(kind, None):
            trade = trade._replace(shares=before.shares + sign * trade.shares, cost=before.cost + sign * trade.cost)
        if trade.shares:
            summed[kind] = trade
        elif not summed:
            del self._summed[key]


def _pending_trades(position: EventPosition) -> list[Commitment]:
    return [commitment_of(each.fill) for each in position.pending.values()]


def _exposure(position: EventPosition, orders: list[Commitment]) -> Exposure:
    pending, event_loss = _pending_trades(position), EventLoss(position)
    commitments, cost, loss = [*pending, *orders], position.cost, event_loss.today(pending)
    owed = total(each.cost for each in commitments if each.is_purchase)
    owed += total(each.size for each in position.converting.values() if each.kind == "split")
    matched = list(position.matched())
    return Exposure(
        cost=cost,
        payout=position.least_payout(),
        owed=owed,
        committed=cost - total(each.basis for each in matched) + owed,
        unconfirmed_cash=-total(commitment_of(each.fill).cost for each in matched),
        loss=loss,
        at_risk=event_loss.today(commitments) - loss if orders else ZERO,
    )
