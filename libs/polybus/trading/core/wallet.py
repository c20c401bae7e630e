"""Compares the wallet's cash and shares with what the ledger's fills should have left there.

A read is never exact: a fill may be in it before it is confirmed, or not until some time after. So the ledger gives a
range, and only a figure outside that range is a difference. That works however busy the accounts are.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import Final, NamedTuple

from polybus.book import spell
from polybus.book.money import ZERO, exact, plain, total
from polybus.exchange.executor import Balances, Executor
from polybus.trading.core import entries
from polybus.trading.core.context import TradingContext
from polybus.trading.core.ledger import Ledger
from polybus.trading.core.positions import Lot, commitment_of
from polybus.trading.core.rules import commitment
from polybus.trading.core.state import OrderRecord, Transfer, WalletState
from polybus.trading.journal import Journal
from polybus.wire.accounts import FillStatus
from polybus.wire.books import LIVE
from polybus.wire.history import AdjustmentKind
from polybus.wire.live import Difference

TOLERANCE: Final = Decimal("0.01")
"""For the venue's rounding."""
TOKENS_PER_READ: Final = 5
CASH: Final = "cash"
OUTSIDE_PURCHASE_US: Final = 120_000_000
"""How long someone else's purchase may take to settle, after which it explains nothing."""


class _Reading(NamedTuple):
    """One balance, with what the ledger expected of it."""

    found: Decimal
    expected: Decimal
    least: Decimal
    most: Decimal

    @property
    def missing(self) -> Decimal:
        return self.least - self.found if self.least - self.found > TOLERANCE else ZERO

    @property
    def surplus(self) -> Decimal:
        return self.found - self.most if self.found - self.most > TOLERANCE else ZERO

    @property
    def corrected(self) -> Decimal:
        """The greatest expectation that is certain not to be too high."""
        return plain(self.expected + self.found - self.most)


class _Changes(NamedTuple):
    """What fills add to one balance."""

    recent: list[Decimal]
    """Confirmed, and perhaps not in a read yet."""
    matched: list[Decimal]
    """Not confirmed, and perhaps in a read already."""
    failed: list[Decimal]
    unread: list[Decimal]
    """The most that fills can add whose figures are not known."""

    def reading(self, found: Decimal, expected: Decimal) -> _Reading:
        doubts = [*(-change for change in self.recent), *self.matched, *self.unread]
        least = expected + total(each for each in doubts if each < 0)
        most = expected + total(each for each in doubts if each > 0)
        # A fill that has failed seldom confirms after all, so it explains only a difference of its own amount.
        shifts = ZERO, *self.failed, total(self.failed)
        readings = [_Reading(found, expected, least + shift, most + shift) for shift in shifts]
        return next((each for each in readings if not (each.missing or each.surplus)), readings[0])


def _most_of(kept: OrderRecord) -> Transfer:
    """What is left of an order. A sale can get a better price than it asked, though never above 1."""
    left = commitment(kept.order, kept.fee, kept.fills.values())
    return Transfer(0, left.token, -left.cost if left.is_purchase else -left.shares, left.shares)


class WalletCheck:
    """More cash than expected is a deposit. Less of anything, on two reads in a row, is a shortfall, which halts.

    Without a wallet in the ledger, it does nothing.
    """

    def __init__(self, journal: Journal[Ledger], context: TradingContext, executor: Executor, lag_secs: float) -> None:
        self._journal, self._ledger, self._context, self._executor = journal, journal.ledger, context, executor
        self._lag_us = int(lag_secs * 1e6)
        self._readings: dict[str, _Reading] = {}  # the latest, by token or CASH
        self._read_us: dict[str, int] = {}
        self._cash_not_shown: Decimal | None = None
        self._outside_purchases: list[tuple[int, Decimal]] = []
        self._next_read: tuple[list[str], bool] | None = None
        self.on_shortfall: Callable[[str], None] = lambda detail: None
        if self._ledger.state.wallet:
            self._plan_read(at_once=False)

    @property
    def is_read(self) -> bool:
        return self._cash_not_shown is not None

    def free(self) -> Decimal | None:
        """The cash that no order or unconfirmed purchase needs. It is 0 until the wallet has been read."""
        if (wallet := self._ledger.state.wallet) is None:
            return None
        if wallet.cash is None or self._cash_not_shown is None:
            return ZERO
        return plain(max(ZERO, wallet.cash - self._cash_not_shown - self._ledger.exposures.of_all().owed))

    def advance(self) -> None:
        if self._next_read:
            (tokens, at_once), self._next_read = self._next_read, None
            self._executor.read_wallet(tokens, at_once=at_once)

    def read_again(self) -> None:
        self._plan_read(at_once=True)

    def read_all(self, since_us: int) -> None:
        """Ask for every balance that has not been read since then."""
        self._next_read = [token for token in self._held() if self._read_us.get(token, 0) < since_us], True

    def is_read_since(self, since_us: int) -> bool:
        """Whether the cash and every token have been, by reads that began then or later."""
        return all(self._read_us.get(asset, 0) >= since_us for asset in (CASH, *self._held()))

    def note_outside_purchase(self, most_cost: Decimal) -> None:
        self._outside_purchases.append((self._context.now_us(), most_cost))

    def compare(self, balances: Balances) -> None:
        if (wallet := self._ledger.state.wallet) is None:
            return
        started_us, held = self._context.now_us() - balances.age_us, self._held()
        since_us = started_us - self._lag_us
        unread = [_most_of(kept) for kept in map(self._ledger.find, balances.in_doubt) if kept]
        is_unsure = False
        if balances.cash is None and wallet.cash is not None:  # the ledger's figure stands until it can be read
            self._cash_not_shown = self._cash_not_shown or ZERO
        if balances.cash is not None:
            is_unsure = self._compare_cash(wallet, balances.cash, self._changes(wallet, CASH, since_us, unread))
            self._read_us[CASH] = started_us
        for token in [token for token in balances.shares if token in held]:
            (lot, size), found = held[token], balances.shares[token]
            reading = self._changes(wallet, token, since_us, unread).reading(found, size)
            what = f"{spell(found)} shares of token {token} ({lot.outcome} in {lot.slug})"
            detail = f"the wallet has {what}, and the ledger {spell(size)}"
            is_unsure |= self._judge(wallet, token, reading, detail)
            self._read_us[token] = started_us
        self._forget_all_but(held)
        self._plan_read(at_once=is_unsure)

    def differences(self) -> list[Difference]:
        """By the latest reads."""
        return [difference for difference, _ in self._differences()]

    @exact
    def accept(self) -> None:
        """Book the wallet's figures, as the latest reads have them."""
        wallet, now_us = self._ledger.state.wallet, self._context.now_us()
        assert wallet
        for difference, reading in list(self._differences()):
            del self._readings[difference.token or CASH]
            if difference.token is None:
                self._set_cash(wallet, reading, "deposit" if reading.surplus else "withdrawal")
                continue
            self._write_off(difference.token, reading.missing)
            if reading.surplus != wallet.outside_shares.get(difference.token, ZERO):
                self._journal.append(entries.OutsideSharesSet(difference.token, plain(reading.surplus), now_us))
        for asset in list(wallet.shortfalls):
            self._journal.append(entries.ShortfallChanged(asset, None))

    def _differences(self) -> Iterator[tuple[Difference, _Reading]]:
        wallet, held = self._ledger.state.wallet, self._held()
        if (cash := self._readings.get(CASH)) and (cash.missing or cash.surplus):
            yield Difference(ledger=plain(cash.expected), wallet=plain(cash.found)), cash
        for token, (lot, _) in held.items():
            outside = wallet.outside_shares.get(token, ZERO) if wallet else ZERO
            if (reading := self._readings.get(token)) is None:
                continue
            with_outside = reading._replace(least=reading.least + outside, most=reading.most + outside)
            if with_outside.missing or with_outside.surplus:
                amounts = {"ledger": plain(reading.expected + outside), "wallet": plain(reading.found)}
                yield Difference(token=token, slug=lot.slug, outcome=lot.outcome, **amounts), reading

    def _changes(self, wallet: WalletState, asset: str, since_us: int, unread: list[Transfer]) -> _Changes:
        def amounts(transfers: Iterable[Transfer]) -> list[Decimal]:
            return [each.cash if asset == CASH else each.shares for each in transfers if asset in (CASH, each.token)]

        def pending(status: FillStatus) -> Iterator[Transfer]:
            for trade in (commitment_of(fill) for fill in self._ledger.pending_fills() if fill.status == status):
                yield Transfer(0, trade.token, -trade.cost, trade.shares)

        recent = (each for each in wallet.recent if each.at_us > since_us)
        return _Changes(amounts(recent), amounts(pending("matched")), amounts(pending("failed")), amounts(unread))

    def _compare_cash(self, wallet: WalletState, cash: Decimal, changes: _Changes) -> bool:
        """Returns whether another read is needed soon."""
        reading, before = changes.reading(cash, wallet.cash or ZERO), self._readings.get(CASH)
        if wallet.cash is None:
            self._journal.append(entries.WalletCashSet(reading.corrected, self._context.now_us()))
        elif reading.surplus and before and before.surplus:
            self._set_cash(wallet, reading, "deposit")
        elif reading.missing and before and before.missing and self._explain(reading.missing):
            self._set_cash(wallet, reading, "outside_trade")
        reading = changes.reading(cash, wallet.cash or ZERO)
        detail = f"the wallet has ${spell(cash)}, where our fills should have left ${spell(reading.expected)}"
        is_suspect = self._judge(wallet, CASH, reading, detail)
        unconfirmed_purchases = total(
            change for change in (*changes.matched, *changes.unread) if change < 0
        )  # they already count as owed
        self._cash_not_shown = max(ZERO, reading.expected + unconfirmed_purchases - cash)
        awaits_proceeds = self._cash_not_shown > TOLERANCE and not reading.missing
        return is_suspect or awaits_proceeds or bool(reading.surplus)

    def _judge(self, wallet: WalletState, asset: str, reading: _Reading, detail: str) -> bool:
        """Begin or end a shortfall. Returns whether something is missing for the first time."""
        before, self._readings[asset] = self._readings.get(asset), reading
        if asset in wallet.shortfalls:
            if not reading.missing:
                self._journal.append(entries.ShortfallChanged(asset, None))
        elif reading.missing and before and before.missing:
            self.on_shortfall(detail)
            self._journal.append(entries.ShortfallChanged(asset, detail))
        return bool(reading.missing) and asset not in wallet.shortfalls

    def _explain(self, missing: Decimal) -> bool:
        """Whether purchases that someone else made account for it. If so, that much of them is used up."""
        since_us = self._context.now_us() - OUTSIDE_PURCHASE_US - self._lag_us
        self._outside_purchases = [each for each in self._outside_purchases if each[0] > since_us]
        if (left := total(cost for _, cost in self._outside_purchases) - missing) < 0:
            return False
        self._outside_purchases = [(self._outside_purchases[-1][0], left)]
        return True

    def _set_cash(self, wallet: WalletState, reading: _Reading, kind: AdjustmentKind) -> None:
        assert wallet.cash is not None
        cash = plain(wallet.cash + reading.corrected - reading.expected)
        self._journal.append(entries.WalletCashSet(cash, self._context.now_us(), kind))
        self._cash_not_shown = ZERO

    def _write_off(self, token: str, size: Decimal) -> None:
        """From the accounts that hold the most."""
        holders = [
            (position.certain(token).size, name)
            for name, account in self._ledger.state.accounts.items()
            for position in account.events.values()
        ]
        for held, name in sorted(holders, reverse=True):
            if (taken := min(held, size)) > 0:
                self._journal.append(entries.SharesWrittenOff(name, token, plain(taken), self._context.now_us()))
                size -= taken

    def _held(self) -> dict[str, tuple[Lot, Decimal]]:
        """The confirmed shares of all accounts, by token. Those of a market that has ended may have been redeemed."""
        shortfalls = self._ledger.state.wallet.shortfalls if self._ledger.state.wallet else {}
        lots: dict[str, Lot] = {}
        sizes = defaultdict[str, Decimal](Decimal)
        for account in self._ledger.state.accounts.values():
            for position in account.events.values():
                for token, lot in position.lots.items():
                    if token in shortfalls or self._trades(lot):
                        lots[token] = lot
                        sizes[token] += position.confirmed(token).size
        return {token: (lot, sizes[token]) for token, lot in lots.items()}

    def _trades(self, lot: Lot) -> bool:
        book = self._context.book(lot.market)
        return not lot.ended and book is not None and book.status == LIVE

    def _forget_all_but(self, held: dict[str, tuple[Lot, Decimal]]) -> None:
        self._readings = {asset: each for asset, each in self._readings.items() if asset in held or asset == CASH}
        self._read_us = {asset: each for asset, each in self._read_us.items() if asset in held or asset == CASH}

    def _plan_read(self, *, at_once: bool) -> None:
        self._next_read = self._next_tokens(), at_once

    def _next_tokens(self) -> list[str]:
        """Those that were short, and a few of the others: whichever have waited longest."""
        held = self._held()
        short = [token for token in held if (reading := self._readings.get(token)) and reading.missing]
        in_turn = sorted(held, key=lambda token: self._read_us.get(token, 0))[:TOKENS_PER_READ]
        return list(dict.fromkeys([*short, *in_turn]))
