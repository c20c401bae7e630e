"""The four ledgers that the trader stores, and their journals. They share no state."""

from collections.abc import Callable, Sequence
from typing import Any, Final

from msgspec import Struct, field

from polybus.trading.baskets.ledger import BasketEntry, BasketLedger, BasketState
from polybus.trading.core.engine import DAY_US
from polybus.trading.core.entries import DayBegun, Entry, HaltChanged
from polybus.trading.core.ledger import Ledger
from polybus.trading.core.state import LedgerState
from polybus.trading.journal import Fold, Journal, NamedEntry, WriteQueue
from polybus.trading.paper.liquidity import LiquidityLedger, LiquidityUsed
from polybus.wire.accounts import AccountUpdate, Mode
from polybus.wire.orders import OrderMessage

VERSION: Final = 3
MODES: Final[tuple[Mode, ...]] = ("live", "paper")
"""Live comes first wherever both have work to do."""

Announcement = AccountUpdate | OrderMessage
StoredEntry = tuple[str, Entry | BasketEntry | LiquidityUsed]


class LedgersSnapshot(Struct, kw_only=True):
    paper: LedgerState = field(default_factory=lambda: LedgerState(mode="paper"))
    live: LedgerState = field(default_factory=lambda: LedgerState(mode="live", archives_orders=True))
    liquidity: LiquidityLedger = field(default_factory=LiquidityLedger)
    baskets: BasketState = field(default_factory=BasketState)


class Ledgers:
    def __init__(self, keep: int, snapshot: LedgersSnapshot | None = None) -> None:
        """It keeps the last `keep` messages of `pm.v1.order`."""
        self.snapshot = snapshot = snapshot or LedgersSnapshot()
        """The present state of all of them."""
        self.of: dict[Mode, Ledger] = {"live": Ledger(snapshot.live), "paper": Ledger(snapshot.paper)}
        self.liquidity, self.baskets = snapshot.liquidity, BasketLedger(snapshot.baskets, keep)
        self._by_name: dict[str, Fold] = {"liquidity": self.liquidity, "baskets": self.baskets}
        self._by_name |= {mode: self.of[mode] for mode in MODES}

    def apply(self, named: NamedEntry) -> Sequence[object]:
        name, entry = named
        return self._by_name[name].apply(entry)

    def mode_of(self, account: str) -> Mode | None:
        return next((mode for mode in MODES if account in self.of[mode].state.accounts), None)

    def bring_to_day(self, now_us: int) -> None:
        """For a copy that no engine keeps."""
        for ledger in self.of.values():
            if now_us // DAY_US > ledger.state.day:
                ledger.apply(DayBegun(now_us // DAY_US))


class Journals:
    def __init__(
        self, ledgers: Ledgers, announce: Callable[[Any], None], on_append: Callable[[], None] = lambda: None
    ) -> None:
        self.ledgers, self.queue = ledgers, WriteQueue(announce, on_append)
        self.of = {mode: Journal(mode, ledgers.of[mode], self.queue) for mode in MODES}
        self.liquidity = Journal("liquidity", ledgers.liquidity, self.queue)
        self.baskets = Journal("baskets", ledgers.baskets, self.queue)

    def halt(self, reason: str, account: str | None = None) -> None:
        """One account, if there is such a one, or both modes."""
        for journal in self.of.values():
            if account is None or account in journal.ledger.state.accounts:
                journal.append(HaltChanged(reason, account))
