"""Decides which winnings to redeem now. A relayer's daily quota may be 100 transactions, and a day has 288 windows."""

from collections.abc import Callable
from decimal import Decimal
from typing import Final

from polybus.trading.core.ledger import Ledger
from polybus.trading.core.state import Winnings

LOOK_US: Final = 250_000
FIRST_RETRY_US: Final = 5_000_000
"""The chain can learn of a result a little after the catalogue does."""
LONGEST_RETRY_US: Final = 3_600_000_000


class RedemptionPolicy:
    """All winnings are redeemed together: once the oldest has waited, or as soon as an account needs the cash."""

    def __init__(self, ledger: Ledger, available: Callable[[str], Decimal], wait_secs: float) -> None:
        self._ledger, self._available, self._wait_us = ledger, available, int(wait_secs * 1e6)
        self._asked_us = self._look_us = 0
        self._is_needed = False

    def ask(self, now_us: int) -> None:
        """An operator wants all that is due now redeemed."""
        self._asked_us, self._look_us = now_us, 0

    def note_refusal(self) -> None:
        """An order was refused for want of cash."""
        self._is_needed = any(account.due for account in self._ledger.state.accounts.values())

    @property
    def is_asked(self) -> bool:
        """Whether something that the operator asked for has not been tried yet."""
        return any(map(self._was_asked_for, self._redeemable()))

    def markets(self, now_us: int, *, is_halted: bool) -> list[str]:
        """Those for the next transaction. One that has failed twice goes alone, or it could make others fail."""
        if now_us < self._look_us:
            return []
        self._look_us = now_us + LOOK_US
        redeemable = self._redeemable()
        chosen = [each for each in redeemable if self._was_asked_for(each)]
        if not chosen and not is_halted:
            chosen = [each for each in redeemable if each.failures and now_us >= _retry_us(each)]
            fresh = [each for each in redeemable if not each.failures]
            if fresh and self._is_time(fresh, now_us):
                chosen, self._is_needed = fresh, False
        together = [each for each in chosen if each.failures < 2]
        return list(dict.fromkeys(each.record.market for each in together or chosen[:1]))

    def _is_time(self, fresh: list[Winnings], now_us: int) -> bool:
        accounts = self._ledger.state.accounts.items()
        is_short = any(2 * account.due > self._available(name) for name, account in accounts)
        return self._is_needed or is_short or now_us >= min(each.since_us for each in fresh) + self._wait_us

    def _was_asked_for(self, winnings: Winnings) -> bool:
        return winnings.since_us <= self._asked_us and winnings.failed_us < self._asked_us

    def _redeemable(self) -> list[Winnings]:
        """A redemption takes the wallet's whole balance, so it waits for fills that may change that."""
        winnings = [each for account in self._ledger.state.accounts.values() for each in account.winnings.values()]
        if not winnings:
            return []
        busy = {fill.market for fill in self._ledger.pending_fills() if fill.status == "matched"}
        busy |= self._ledger.markets_that_may_fill()
        busy |= {conversion.market for conversion in self._ledger.conversions.open()}
        return [each for each in winnings if each.record.market not in busy]


def _retry_us(winnings: Winnings) -> int:
    return winnings.failed_us + min(FIRST_RETRY_US << min(2 * (winnings.failures - 1), 20), LONGEST_RETRY_US)
