"""Tells from the wallet's balances that a merge, a split or a redemption has happened.

That decides a transaction of ours whose reply was lost, and books what the wallet's owner or the venue did. Shares of
one token are all alike, so it does no harm to take one of those for the other.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Final, Literal

from polybus.book.money import MICRO, ZERO, plain, round_down, total
from polybus.exchange.transactions import ListedSplit, TransactionChanged
from polybus.trading.core import entries
from polybus.trading.core.context import TradingContext, midpoint
from polybus.trading.core.converter import own_id
from polybus.trading.core.ledger import Ledger
from polybus.trading.core.readings import CASH, TOLERANCE, Reading, WalletRead
from polybus.trading.core.state import ConversionRecord, TransactionRecord, WalletState
from polybus.trading.journal import Journal
from polybus.wire.accounts import Conversion

UNDECIDED_US: Final = 600_000_000
"""An expired transaction that the balances neither show nor rule out for this long counts as failed."""
URGENT_US: Final = 30_000_000
"""The wallet is read every second for this long after a transaction has become unknown."""
CLOCK_US: Final = 30_000_000
"""How far the venue's time for a split can be from ours."""
HALF: Final = Decimal("0.5")


class ConversionRecognition:
    def __init__(self, journal: Journal[Ledger], context: TradingContext, lag_us: int) -> None:
        self._journal, self._ledger, self._state = journal, journal.ledger, journal.ledger.state
        self._context, self._lag_us = context, lag_us
        self._suspected_us: dict[str, int] = {}  # markets whose pairs or winning shares have gone, and since when
        self._undecided: set[str] = set()  # markets whose shares may have been turned into cash
        self._spent_outside = ZERO
        self.listed_splits: Sequence[ListedSplit] = ()
        self.awaits_second_read = False
        self.on_transaction: Callable[[TransactionChanged], None] = lambda change: None

    def candidates(self, trading: set[str]) -> dict[str, list[str]]:
        """The tokens, by market, that someone could turn into cash. `trading` are the markets that have not ended."""
        found = {
            market: list(tokens) for market, tokens in self._lots().items() if len(tokens) > 1 or market not in trading
        }
        return found | self._winning_tokens()

    def urgent_tokens(self) -> list[str]:
        """Those that every read must include."""
        unknown = (kept for kept in self._state.conversions.values() if kept.conversion.state == "unknown")
        tokens = [token for kept in unknown if kept.record for token in kept.record.tokens]
        held = self._lots() | self._winning_tokens()
        recent = filter(self.has_just_gone, self._suspected_us)
        return [*tokens, *(token for market in recent for token in held.get(market, ()))]

    @property
    def is_urgent(self) -> bool:
        since_us = self._context.now_us() - URGENT_US
        is_unknown = any(
            each.state == "unknown" and each.updated_us > since_us for each in self._ledger.conversions.open()
        )
        return is_unknown or self.awaits_second_read

    @property
    def may_explain_more_cash(self) -> bool:
        return self.awaits_second_read or bool(self._undecided)

    def has_just_gone(self, market: str) -> bool:
        """Whether its pairs or winning shares have gone so recently that their cash may not show yet."""
        return market in self._suspected_us and self._context.now_us() <= self._suspected_us[market] + self._lag_us

    def suspected_tokens(self) -> list[str]:
        """The winning tokens that the wallet no longer has."""
        winning = self._winning_tokens()
        return [token for market in self._suspected_us for token in winning.get(market, ())]

    def examine(self, read: WalletRead, trading: set[str], spent_outside: Decimal) -> None:
        """`spent_outside` is the most that other people's purchases can have taken from the cash."""
        self._spent_outside, self.awaits_second_read = spent_outside, False
        for name, transaction in list(self._state.transactions.items()):
            self._decide(name, transaction, read)
        for market, tokens in self._winning_tokens().items():
            self._examine_winnings(market, tokens, read)
        lots, winning = self._lots(), self._winning_tokens()
        for market, tokens in lots.items():
            if market in winning or not _readings(read, tokens):
                continue
            may_be_redeemed = market not in trading and _are_gone(read, tokens)
            if len(tokens) == 2 and not may_be_redeemed:
                self._examine_pairs(market, tokens, read)
            lacking = [each for each in _readings(read, tokens) if each.may_lack]
            may_lack_pairs = len(lacking) == 2
            self._undecided.discard(market)
            if may_lack_pairs or (lacking and market not in trading):
                self._undecided.add(market)
        known = lots.keys() | winning.keys()
        self._undecided &= known
        self._suspected_us = {market: at_us for market, at_us in self._suspected_us.items() if market in known}

    def accept(self) -> Decimal:
        """Book the winnings whose shares have gone as redeemed, though their cash is not there. Returns that cash."""
        gone = [market for market in self._winning_tokens() if market in self._suspected_us]
        return total(map(self._book_redemption, gone))

    def outside_splits(self, wallet: WalletState) -> list[ListedSplit]:
        """The listed ones that are neither ours nor booked."""
        others = (split for split, own in self._listed_with_own() if own is None)
        return [
            each
            for each in others
            if each.id not in wallet.outside_splits and each.at_us + CLOCK_US > wallet.accepted_us
        ]

    @property
    def has_unknown_split(self) -> bool:
        return any((each.kind, each.state) == ("split", "unknown") for each in self._ledger.conversions.open())

    def _listed_with_own(self) -> Iterator[tuple[ListedSplit, Conversion | None]]:
        known = (
            kept.conversion for kept in (*self._state.ended_conversions.values(), *self._state.conversions.values())
        )
        ours = [each for each in known if each.kind == "split" and each.state != "failed"]
        for split in sorted(self.listed_splits, key=lambda each: each.at_us):
            if own := next((each for each in ours if _could_be(each, split)), None):
                ours.remove(own)
            yield split, own

    # Our own transactions

    def _decide(self, name: str, transaction: TransactionRecord, read: WalletRead) -> None:
        members = [self._state.conversions[each] for each in transaction.conversions]
        if members[0].conversion.state != "unknown":
            return
        expired_us = read.started_us - transaction.expires_us - self._lag_us
        if all(self._is_shown(kept, read) for kept in members):
            self.on_transaction(TransactionChanged(name, "confirmed"))
        elif expired_us > UNDECIDED_US or (expired_us > 0 and any(_is_ruled_out(kept, read) for kept in members)):
            detail = "the wallet does not show it, and its signature has expired"
            self.on_transaction(TransactionChanged(name, "failed", reason="not_executed", detail=detail))

    def _is_shown(self, kept: ConversionRecord, read: WalletRead) -> bool:
        conversion, cash = kept.conversion, read.reading(CASH, with_conversions=False)
        if any(own is conversion for _, own in self._listed_with_own()):
            return True
        if kept.record is None or cash is None:
            return False
        if conversion.kind == "redeem":
            tokens = self._winning_tokens().get(conversion.market, [])
            return _are_gone(read, tokens) and self._includes(cash, conversion.cash)
        shares = _readings(read, kept.record.tokens, with_conversions=False)
        if not shares or _is_ruled_out(kept, read):
            return False
        shown = max(each.missing if conversion.kind == "merge" else each.surplus for each in shares)
        # A smaller change could be one made by hand. Once earlier changes have had time to show, that is ruled out.
        has_waited = read.started_us > conversion.updated_us + self._lag_us
        return shown > 0 and (shown >= conversion.size - TOLERANCE or has_waited)

    # Other people's

    def _examine_winnings(self, market: str, tokens: list[str], read: WalletRead) -> None:
        if not _readings(read, tokens) or any(each.market == market for each in self._ledger.conversions.open()):
            return
        winnings = [each.winnings[market] for each in self._state.accounts.values() if market in each.winnings]
        # Some may have been merged just before the result. Their cash is booked when the rest are redeemed.
        paid = total(size for each in winnings for size in each.shares.values())
        self._undecided.discard(market)
        if total(read.found[token] for token in tokens) < paid - TOLERANCE:
            self._undecided.add(market)
        due = total(each.cash for each in winnings)
        if self._is_certain(market, due if _are_gone(read, tokens) else ZERO, read):
            self._book_redemption(market)
            self._undecided.discard(market)

    def _examine_pairs(self, market: str, tokens: list[str], read: WalletRead) -> None:
        """Recent fills can hide a merge in one outcome's balance, so it is enough that the other shows it."""
        readings = _readings(read, tokens)
        size = min(max(each.missing for each in readings), *(each.may_lack for each in readings))
        # If the cash never shows, it is what is missing.
        is_overdue = size and market in self._suspected_us and not self.has_just_gone(market)
        if is_overdue or self._is_certain(market, size, read):
            self._book_merge(market, tokens, size)

    def _includes(self, cash: Reading, amount: Decimal) -> bool:
        return cash.found + self._spent_outside >= cash.least - max(cash.shift, ZERO) + amount - TOLERANCE

    def _is_certain(self, market: str, worth: Decimal, read: WalletRead) -> bool:
        """Whether shares of that worth have been gone for two reads, and the cash has them."""
        if not worth:
            self._suspected_us.pop(market, None)
            return False
        has_cash = (cash := read.reading(CASH)) is not None and self._includes(cash, worth)
        if market not in self._suspected_us:
            self._suspected_us[market] = self._context.now_us()
            self.awaits_second_read |= has_cash
            return False
        return has_cash

    def _book_redemption(self, market: str) -> Decimal:
        redeemed = ZERO
        for name, account in self._state.accounts.items():
            if winnings := account.winnings.get(market):
                redeemed += winnings.cash
                self._book(name, "redeem", market, winnings.record.slug, total(winnings.shares.values()), winnings.cash)
        del self._suspected_us[market]
        return redeemed

    def _book_merge(self, market: str, tokens: list[str], size: Decimal) -> None:
        """Accounts that hold pairs come first. A pair that two accounts hold is divided at the midpoint."""
        del self._suspected_us[market]
        slug = next(lot.slug for name in self._state.accounts for lot in self._ledger.lots_in(name, market).values())
        for name in self._state.accounts:
            if (taken := min(size, *(self._unmerged(name, market, token) for token in tokens))) > 0:
                self._book(name, "merge", market, slug, taken, taken)
                size -= taken
        held = {token: {name: self._unmerged(name, market, token) for name in self._state.accounts} for token in tokens}
        size = min(size, *(total(sizes.values()) for sizes in held.values()))
        price = midpoint(self._context.book(market), tokens[0]) or HALF
        first_cash = round_down(size * price, MICRO)
        for token, cash in zip(tokens, (first_cash, size - first_cash), strict=True):
            left = size
            for name, own in held[token].items():
                if (taken := min(left, own)) > 0:
                    part = round_down(cash * taken / left, MICRO)
                    self._book(name, "merge", market, slug, taken, part, token)
                    left, cash = left - taken, cash - part

    def _book(
        self,
        name: str,
        kind: Literal["merge", "redeem"],
        market: str,
        slug: str,
        size: Decimal,
        cash: Decimal,
        token: str | None = None,
    ) -> None:
        now_us = self._context.now_us()
        conversion = Conversion(
            account=name,
            client_id=own_id("outside", self._state.accounts[name].seq),
            mode=self._state.mode,
            source=self._state.sources[0],
            kind=kind,
            market=market,
            slug=slug,
            size=plain(size),
            cash=plain(cash),
            state="confirmed",
            outside=True,
            token=token,
            created_us=now_us,
            updated_us=now_us,
        )
        self._journal.append(entries.ConversionFound(conversion))

    def _unmerged(self, name: str, market: str, token: str) -> Decimal:
        """The certain shares, less those of merges that may have been sent. One that still waits will be withdrawn."""
        if token not in self._ledger.lots_in(name, market):
            return ZERO
        _, position = self._ledger.held_in(name, market)
        merges = (each for each in position.converting.values() if (each.kind, each.market) == ("merge", market))
        sent = total(each.size for each in merges if self._state.conversions[each.id].transaction)
        return max(ZERO, position.certain(token).size - sent)

    def _lots(self) -> dict[str, list[str]]:
        """The tokens that any account holds or has just sold, by market."""
        tokens = defaultdict[str, dict[str, None]](dict)
        for account in self._state.accounts.values():
            for position in account.events.values():
                for token, lot in position.lots.items():
                    tokens[lot.market][token] = None
        return {market: list(each) for market, each in tokens.items()}

    def _winning_tokens(self) -> dict[str, list[str]]:
        """Those that have been paid and not redeemed, by market."""
        accounts = self._state.accounts.values()
        return {market: list(each.shares) for account in accounts for market, each in account.winnings.items()}


def _readings(read: WalletRead, tokens: Sequence[str], *, with_conversions: bool = True) -> list[Reading]:
    """Of all of them, or else none."""
    if not all(token in read.found for token in tokens):
        return []
    return [each for token in tokens if (each := read.reading(token, with_conversions=with_conversions))]


def _are_gone(read: WalletRead, tokens: Sequence[str]) -> bool:
    return all(token in read.found and not read.found[token] for token in tokens)


def _is_ruled_out(kept: ConversionRecord, read: WalletRead) -> bool:
    """A redemption always is: it takes only what is there, so another attempt does no harm."""
    conversion, cash = kept.conversion, read.reading(CASH, with_conversions=False)
    if conversion.kind == "redeem" or kept.record is None:
        return True
    shares = _readings(read, kept.record.tokens, with_conversions=False)
    if conversion.kind == "merge":
        changes = [each.may_lack for each in shares]
    else:
        changes = [each.may_exceed for each in shares]
        if cash:
            changes.append(cash.may_lack)
    return any(change < conversion.size - TOLERANCE for change in changes)


def _could_be(own: Conversion, split: ListedSplit) -> bool:
    is_in_time = split.at_us > own.created_us - CLOCK_US and (own.is_open or split.at_us < own.updated_us + CLOCK_US)
    return (own.market, own.size) == (split.market, split.size) and is_in_time
