"""Compares the wallet's cash and shares with what our fills should have left there."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal

ZERO = Decimal(0)
TOLERANCE = Decimal("0.01")
"""For the venue's rounding."""
TOKENS_PER_READ = 5
CASH = "cash"


@dataclass(slots=True)
class Transfer:
    """What a fill adds to the wallet."""

    token: str
    cash: Decimal
    shares: Decimal
    status: str = ""
    """`MATCHED`, `FAILED` or `CONFIRMED`."""
    changed_at: float = 0


class BalanceCheck:
    """More than expected is a deposit or a redemption. Less, on two reads in a row, is a discrepancy."""

    def __init__(self, lag_secs: float) -> None:
        self._lag_secs = lag_secs
        self.cash: Decimal | None = None
        self._booked = ZERO
        self._opening: Decimal | None = None
        """The cash that the wallet would have without our fills."""
        self._pending: dict[int, Transfer] = {}
        self._short: dict[str, int] = {}
        self._turn = 0
        self._foreign_until = 0.0

    def record(self, transfer: Transfer, status: str, now: float) -> None:
        was_booked = transfer.status not in ("", "FAILED")
        self._booked += transfer.cash * ((status != "FAILED") - was_booked)
        transfer.status, transfer.changed_at = status, now
        self._pending[id(transfer)] = transfer

    def foreign_trade(self, now: float) -> None:
        """Someone else trades with the wallet, which explains any change in its cash for a while."""
        self._opening, self._foreign_until = None, now + self._lag_secs

    def next_tokens(self, held: Iterable[str]) -> list[str]:
        """Those that were short, and then a few of the others in turn."""
        tokens = sorted(held)
        self._turn = (self._turn + TOKENS_PER_READ) % max(len(tokens), 1)
        suspects = [token for token in tokens if self._short.get(token) == 1]
        return list(dict.fromkeys([*suspects, *tokens[self._turn :], *tokens]))[:TOKENS_PER_READ]

    def compare(
        self, cash: Decimal, shares: Mapping[str, Decimal], held: Mapping[str, Decimal], started: float
    ) -> list[str]:
        """The discrepancies that a read which began at `started` shows. Each is reported once."""
        self.cash = cash
        self._pending = {
            key: each
            for key, each in self._pending.items()
            if each.status == "MATCHED" or each.changed_at > started - self._lag_secs
        }
        found = []
        for token in shares.keys() & held.keys():
            unsure = sum(abs(each.shares) for each in self._pending.values() if each.token == token)
            if self._is_short(token, held[token] - unsure - shares[token]):
                found.append(
                    f"the wallet has {shares[token]:f} shares of token {token}, and the journal {held[token]:f}"
                )
        if self._opening is not None:
            expected = self._opening + self._booked
            if self._is_short(CASH, expected - sum(abs(each.cash) for each in self._pending.values()) - cash):
                found.append(f"the wallet has ${cash:f}, where our fills should have left ${expected:f}")
                self._opening = None
                del self._short[CASH]
        if not self._pending and CASH not in self._short and started >= self._foreign_until:
            self._opening = cash - self._booked
        return sorted(found)

    def _is_short(self, asset: str, missing: Decimal) -> bool:
        if missing <= TOLERANCE:
            self._short.pop(asset, None)
            return False
        self._short[asset] = self._short.get(asset, 0) + 1
        return self._short[asset] == 2
