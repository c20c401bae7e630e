"""Compares the wallet's cash and shares with what the ledger should have left there."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Final

from polybus.book import spell
from polybus.book.money import ZERO, exact, plain, total
from polybus.exchange.executor import Balances, Executor
from polybus.runtime.pacing import NEVER
from polybus.trading.core import entries
from polybus.trading.core.context import TradingContext
from polybus.trading.core.ledger import Ledger
from polybus.trading.core.positions import Lot
from polybus.trading.core.readings import CASH, TOLERANCE, Reading, WalletRead
from polybus.trading.core.recognition import ConversionRecognition
from polybus.trading.core.state import WalletState
from polybus.trading.journal import Journal
from polybus.wire.books import LIVE
from polybus.wire.history import AdjustmentKind
from polybus.wire.live import Difference

TOKENS_PER_READ: Final = 5
CANDIDATES_PER_READ: Final = 10
"""Markets whose shares are read to explain more cash than was expected."""
LISTING_US: Final = 5_000_000
"""How long missing cash waits for the venue to list a split that explains it."""
OUTSIDE_PURCHASE_US: Final = 120_000_000
"""How long someone else's purchase may take to be confirmed, after which it explains nothing."""


class WalletCheck:
    """More cash than expected is a deposit. Less of anything, on two reads in a row, is a shortfall, which halts.

    Neither is believed while a merge, a split or a redemption could explain it.

    Without a wallet in the ledger, it does nothing.
    """

    def __init__(self, journal: Journal[Ledger], context: TradingContext, executor: Executor, lag_secs: float) -> None:
        self._journal, self._ledger, self._context, self._executor = journal, journal.ledger, context, executor
        self._lag_us = int(lag_secs * 1e6)
        self._readings: dict[str, Reading] = {}  # the latest, by token or CASH
        self._read_us: dict[str, int] = {}
        self._cash_not_shown: Decimal | None = None
        self._outside_purchases: list[tuple[int, Decimal]] = []
        self._cash_differs_us: int | None = None
        self._wants_splits = False
        self.recognition = ConversionRecognition(journal, context, self._lag_us)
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
            tokens, at_once = self._next_read
            self._next_read = None
            self._executor.read_wallet(tokens, at_once=at_once)
        if self._wants_splits:
            self._wants_splits = False
            self._executor.transactions.read_splits()

    def expect(self, cash: Decimal) -> None:
        """A conversion has ended, and moved that much. Cash that has come in is free only once a read shows it."""
        self._outside_purchases = [(self._context.now_us(), cost) for _, cost in self._outside_purchases]
        if self._cash_not_shown is not None:
            self._cash_not_shown += max(ZERO, cash)
            self.read_again()

    def read_again(self) -> None:
        self._plan_read(at_once=True)

    def read_all(self, since_us: int) -> None:
        """Ask for every balance that has not been read since then."""
        tokens = [*self._held(), *(token for each in self._candidates().values() for token in each)]
        unread = [token for token in tokens if self._read_us.get(token, 0) < since_us]
        self._next_read = list(dict.fromkeys([*unread, *self.recognition.urgent_tokens()])), True

    def is_read_since(self, since_us: int) -> bool:
        """Whether the cash and every token have been, by reads that began then or later."""
        is_read = all(self._read_us.get(asset, 0) >= since_us for asset in (CASH, *self._held()))
        return is_read and not self.recognition.awaits_second_read

    def note_outside_purchase(self, most_cost: Decimal) -> None:
        self._outside_purchases.append((self._context.now_us(), most_cost))

    def compare(self, balances: Balances) -> None:
        if (wallet := self._ledger.state.wallet) is None:
            return
        read = WalletRead(self._ledger, wallet, balances, self._context.now_us(), self._lag_us)
        self._read_us |= dict.fromkeys(read.found, read.started_us)
        # The venue may not answer for a market that has closed, and that must not hold up a deposit for ever.
        self._read_us |= dict.fromkeys({*balances.unreadable} - self._held().keys(), read.started_us)
        if wallet.cash is not None:
            self.recognition.examine(read, self._trading(), self._spent_outside())
        if balances.cash is None and wallet.cash is not None:  # the ledger's figure stands until it can be read
            self._cash_not_shown = self._cash_not_shown or ZERO
        is_unsure, held = self._compare_cash(wallet, read), self._held()
        for token, (lot, size) in held.items():
            if reading := read.reading(token):
                what = f"{spell(reading.found)} shares of token {token} ({lot.outcome} in {lot.slug})"
                detail = f"the wallet has {what}, and the ledger {spell(size)}"
                is_unsure |= self._judge(
                    wallet, token, reading, detail, waits=self.recognition.has_just_gone(lot.market)
                )
        self._forget_all_but(held)
        self._wants_splits |= self.recognition.has_unknown_split
        self._plan_read(at_once=is_unsure or self.recognition.is_urgent)

    def differences(self) -> list[Difference]:
        """By the latest reads."""
        gone = self.recognition.suspected_tokens()
        winnings = (each for account in self._ledger.state.accounts.values() for each in account.winnings.values())
        unredeemed = [
            Difference(token=token, slug=each.record.slug, outcome=name, ledger=plain(each.shares[token]), wallet=ZERO)
            for each in winnings
            for name, token in ((outcome.name, outcome.token) for outcome in each.record.outcomes)
            if token in gone and token in each.shares
        ]
        return [*(difference for difference, _ in self._differences()), *unredeemed]

    @exact
    def accept(self) -> None:
        """Book the wallet's figures, as the latest reads have them."""
        wallet, now_us = self._ledger.state.wallet, self._context.now_us()
        assert wallet
        for difference, reading in list(self._differences()):
            del self._readings[difference.token or CASH]
            if difference.token is None:
                # The operator vouches for this read, so it is taken to show every confirmed cost.
                current = reading._replace(most=reading.most - reading.recent_costs)
                self._set_cash(wallet, current, "deposit" if reading.surplus else "withdrawal")
                continue
            self._write_off(difference.token, reading.missing)
            if reading.surplus != wallet.outside_shares.get(difference.token, ZERO):
                self._journal.append(entries.OutsideSharesSet(difference.token, plain(reading.surplus), now_us))
        if (spent := self.recognition.accept()) and wallet.cash is not None:
            self._journal.append(entries.WalletCashSet(plain(wallet.cash - spent), now_us + 1, "withdrawal"))
        for asset in list(wallet.shortfalls):
            self._journal.append(entries.ShortfallChanged(asset, None))

    def _differences(self) -> Iterator[tuple[Difference, Reading]]:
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

    def _compare_cash(self, wallet: WalletState, read: WalletRead) -> bool:
        """Returns whether another read is needed soon."""
        if (reading := read.reading(CASH)) is None:
            return False
        if wallet.cash is not None and (reading.missing or reading.surplus):
            self._book_outside_splits(wallet, reading)
            reading = read.reading(CASH) or reading
        before, now_us = self._readings.get(CASH), self._context.now_us()
        differs_as_before = before and ((reading.surplus and before.surplus) or (reading.missing and before.missing))
        if not differs_as_before:
            self._cash_differs_us = None
        if wallet.cash is None:
            self._journal.append(entries.WalletCashSet(reading.corrected, now_us))
        elif reading.missing and self._cash_differs_us is not None and self._explain(reading.missing):
            self._set_cash(wallet, reading, "outside_trade")
        elif reading.surplus and self._is_deposit():
            self._set_cash(wallet, reading, "deposit")
        reading = read.reading(CASH) or reading
        differs_us = self._cash_differs_us or read.started_us
        self._cash_differs_us = differs_us if reading.missing or reading.surplus else None
        detail = f"the wallet has ${spell(reading.found)}, where our fills should have left ${spell(reading.expected)}"
        waits = now_us < differs_us + min(LISTING_US, self._lag_us)
        is_suspect = self._judge(wallet, CASH, reading, detail, waits=waits)
        # Unconfirmed costs already count as owed.
        self._cash_not_shown = max(ZERO, reading.expected - read.unconfirmed_costs() - reading.found)
        awaits_proceeds = self._cash_not_shown > TOLERANCE and not reading.missing
        is_new_surplus = bool(reading.surplus) and (differs_us == read.started_us or bool(self._unread(differs_us)))
        return is_suspect or awaits_proceeds or is_new_surplus

    def _is_deposit(self) -> bool:
        """Whether more cash has been there for two reads, and no shares have been turned into it."""
        if self._cash_differs_us is None or self.recognition.may_explain_more_cash:
            return False
        return not self._unread(self._cash_differs_us + self._lag_us)

    def _book_outside_splits(self, wallet: WalletState, reading: Reading) -> None:
        """A deposit can hide a split's cost, so the venue's list is asked for after any difference."""
        self._wants_splits = True
        for split in self.recognition.outside_splits(wallet):
            if reading.missing or split.at_us > wallet.accepted_us:
                self._journal.append(entries.OutsideSplitFound(split, self._context.now_us()))

    def _judge(self, wallet: WalletState, asset: str, reading: Reading, detail: str, *, waits: bool) -> bool:
        """Begin or end a shortfall. Returns whether something is missing that is no shortfall yet."""
        before, self._readings[asset] = self._readings.get(asset), reading
        if asset in wallet.shortfalls:
            if not reading.missing:
                self._journal.append(entries.ShortfallChanged(asset, None))
        elif reading.missing and before and before.missing and not waits:
            self.on_shortfall(detail)
            self._journal.append(entries.ShortfallChanged(asset, detail))
        return bool(reading.missing) and asset not in wallet.shortfalls

    def _explain(self, missing: Decimal) -> bool:
        """Whether purchases that someone else made account for it. If so, that much of them is used up."""
        if (left := self._spent_outside() - missing) < 0:
            return False
        self._outside_purchases = [(self._outside_purchases[-1][0], left)]
        return True

    def _spent_outside(self) -> Decimal:
        """The most that others' recent purchases can cost. None expires while an open transaction can hide it."""
        if not self._ledger.state.transactions:
            since_us = self._context.now_us() - OUTSIDE_PURCHASE_US - self._lag_us
            self._outside_purchases = [each for each in self._outside_purchases if each[0] > since_us]
        return total(cost for _, cost in self._outside_purchases)

    def _set_cash(self, wallet: WalletState, reading: Reading, kind: AdjustmentKind) -> None:
        assert wallet.cash is not None
        cash = plain(wallet.cash + reading.corrected - reading.expected)
        self._journal.append(entries.WalletCashSet(cash, self._context.now_us(), kind))
        self._cash_not_shown = ZERO

    def _write_off(self, token: str, size: Decimal) -> None:
        """From the accounts that hold the most."""
        holders = [
            (position.unmerged(token), name)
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

    def _trading(self) -> set[str]:
        lots = (lot for account in self._ledger.state.accounts.values() for lot in account.lots.values())
        return {lot.market for lot in lots if self._trades(lot)}

    def _candidates(self) -> dict[str, list[str]]:
        return self.recognition.candidates(self._trading())

    def _unread(self, since_us: int) -> list[list[str]]:
        """The tokens of each market that could explain more cash, and that has not been asked for since then."""
        return [tokens for tokens in self._candidates().values() if self._oldest_read_us(tokens) < since_us]

    def _oldest_read_us(self, tokens: list[str]) -> int:
        return min((self._read_us.get(token, 0) for token in tokens), default=NEVER)

    def _forget_all_but(self, held: dict[str, tuple[Lot, Decimal]]) -> None:
        self._readings = {asset: each for asset, each in self._readings.items() if asset in held or asset == CASH}
        kept = {CASH, *held, *(token for tokens in self._candidates().values() for token in tokens)}
        self._read_us = {asset: each for asset, each in self._read_us.items() if asset in kept}

    def _plan_read(self, *, at_once: bool) -> None:
        self._next_read = self._next_tokens(), at_once

    def _next_tokens(self) -> list[str]:
        """Those that need attention, and a few others: whichever have waited longest. Pairs are read together."""
        held, candidates = self._held(), self._candidates()
        short = [token for token in held if (reading := self._readings.get(token)) and reading.missing]
        in_turn = sorted(held, key=lambda token: self._read_us.get(token, 0))[:TOKENS_PER_READ]
        tokens = [each for token in (*short, *in_turn) for each in candidates.get(held[token][0].market, [])]
        if (cash := self._readings.get(CASH)) and cash.surplus:
            longest_unread = sorted(candidates.values(), key=self._oldest_read_us)[:CANDIDATES_PER_READ]
            tokens += [token for each in longest_unread for token in each]
        return list(dict.fromkeys([*short, *in_turn, *tokens, *self.recognition.urgent_tokens()]))
