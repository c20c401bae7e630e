"""One read of the wallet, beside what the ledger expected of it.

A read is never exact: a fill may be in it before it is confirmed, or not until some time after. So the ledger gives a
range, and only a figure outside that range is a difference. That works however busy the accounts are.
"""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Final, NamedTuple

from polybus.book.money import ZERO, plain, total
from polybus.exchange.executor import Balances
from polybus.trading.core.conversion_ledger import transfers_of
from polybus.trading.core.ledger import Ledger
from polybus.trading.core.positions import commitment_of
from polybus.trading.core.rules import commitment
from polybus.trading.core.state import OrderRecord, Transfer, WalletState
from polybus.wire.accounts import FillStatus

TOLERANCE: Final = Decimal("0.01")
"""For the venue's rounding."""
CASH: Final = "cash"


class Reading(NamedTuple):
    """One balance, with what the ledger expected of it."""

    found: Decimal
    expected: Decimal
    least: Decimal
    most: Decimal
    shift: Decimal = ZERO
    """What failed fills add to `least` and `most`, because they seem to have been confirmed after all."""
    recent_costs: Decimal = ZERO
    """The part of `most` that allows for confirmed costs which a read may not show yet."""

    @property
    def missing(self) -> Decimal:
        return self.least - self.found if self.least - self.found > TOLERANCE else ZERO

    @property
    def surplus(self) -> Decimal:
        return self.found - self.most if self.found - self.most > TOLERANCE else ZERO

    @property
    def may_lack(self) -> Decimal:
        """The most that can have been taken from it, if every doubt went the other way."""
        lack = self.most - min(self.shift, ZERO) - self.found
        return lack if lack > TOLERANCE else ZERO

    @property
    def may_exceed(self) -> Decimal:
        """The most that can have been added to it."""
        excess = self.found - self.least + max(self.shift, ZERO)
        return excess if excess > TOLERANCE else ZERO

    @property
    def corrected(self) -> Decimal:
        """The greatest expectation that is certain not to be too high."""
        return plain(self.expected + self.found - self.most)


class _Changes(NamedTuple):
    """What fills and conversions add to one balance."""

    recent: list[Decimal]
    """Confirmed, and perhaps not in a read yet."""
    matched: list[Decimal]
    """Not confirmed, and perhaps in a read already."""
    failed: list[Decimal]
    unread: list[Decimal]
    """The most that fills can add whose figures are not known."""

    def reading(self, found: Decimal, expected: Decimal) -> Reading:
        doubts = [*(-change for change in self.recent), *self.matched, *self.unread]
        least = expected + total(each for each in doubts if each < 0)
        most = expected + total(each for each in doubts if each > 0)
        # A fill that has failed seldom confirms after all, so it explains only a difference of its own amount.
        recent_costs = -total(change for change in self.recent if change < 0)
        shifts = ZERO, *self.failed, total(self.failed)
        readings = [Reading(found, expected, least + shift, most + shift, shift, recent_costs) for shift in shifts]
        return next((each for each in readings if not (each.missing or each.surplus)), readings[0])


class WalletRead:
    """Its readings follow the ledger, so they include whatever is booked while it is being compared."""

    def __init__(self, ledger: Ledger, wallet: WalletState, balances: Balances, now_us: int, lag_us: int) -> None:
        self._ledger, self._wallet, self._lag_us = ledger, wallet, lag_us
        self.started_us = now_us - balances.age_us
        self.found = {**balances.shares, **({} if balances.cash is None else {CASH: balances.cash})}
        """By token or `CASH`."""
        self._unread = [_most_of(kept) for kept in map(ledger.find, balances.in_doubt) if kept]

    def reading(self, asset: str, *, with_conversions: bool = True) -> Reading | None:
        """None if it was not read. Without conversions, the range is as if none that is open had been carried out."""
        if asset not in self.found:
            return None
        return self._changes(asset, with_conversions).reading(self.found[asset], self._expected(asset))

    def unconfirmed_costs(self) -> Decimal:
        """Of the purchases and splits that it may already include."""
        changes = self._changes(CASH, with_conversions=True)
        return -total(change for change in (*changes.matched, *changes.unread) if change < 0)

    def _expected(self, asset: str) -> Decimal:
        if asset == CASH:
            return self._wallet.cash or ZERO
        positions = (each for account in self._ledger.state.accounts.values() for each in account.events.values())
        return total(position.confirmed(asset).size for position in positions if asset in position.lots)

    def _changes(self, asset: str, with_conversions: bool) -> _Changes:
        def amounts(transfers: Iterable[Transfer]) -> list[Decimal]:
            return [each.cash if asset == CASH else each.shares for each in transfers if asset in (CASH, each.token)]

        recent = (each for each in self._wallet.recent if each.at_us > self.started_us - self._lag_us)
        matched = [*self._pending("matched"), *(self._converting() if with_conversions else ())]
        return _Changes(amounts(recent), amounts(matched), amounts(self._pending("failed")), amounts(self._unread))

    def _pending(self, status: FillStatus) -> Iterator[Transfer]:
        for trade in (commitment_of(fill) for fill in self._ledger.pending_fills() if fill.status == status):
            yield Transfer(0, trade.token, -trade.cost, trade.shares)

    def _converting(self) -> Iterator[Transfer]:
        for kept in self._ledger.state.conversions.values():
            if kept.transaction and kept.record:
                yield from transfers_of(kept.conversion, list(kept.record.tokens))


def _most_of(kept: OrderRecord) -> Transfer:
    """What is left of an order. A sale can get a better price than it asked, though never above 1."""
    left = commitment(kept.order, kept.fee, kept.fills.values())
    return Transfer(0, left.token, -left.cost if left.is_purchase else -left.shares, left.shares)
