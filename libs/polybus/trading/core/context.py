"""What an engine is given: its settings, and a view of the cluster or of a recording."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple, Protocol

from polybus.book import BookView
from polybus.book.money import exact, plain
from polybus.wire.accounts import Limits
from polybus.wire.books import LIVE

NO_LIMITS = Limits()


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    limits: Limits
    """Over all accounts."""
    default_budget: Decimal
    budgets: Mapping[str, Decimal] = field(default_factory=dict)
    """By account. Its bot cannot raise it."""
    account_limits: Mapping[str, Limits] = field(default_factory=dict)
    max_silence_ms: int
    max_venue_lag_ms: int
    other_clock_ms: float = float("inf")
    """A greater lag than this is taken for old traffic that is played again, and stops nothing."""
    balance_lag_secs: float = 0
    """How long a confirmed fill may take to show in the wallet's balance."""
    redeem_wait_secs: float = 0

    def limits_of(self, account: str) -> Limits:
        return self.account_limits.get(account, NO_LIMITS)


class Conditions(NamedTuple):
    level: int | None
    """The cluster's degradation level, or None if it is not known."""
    can_store: bool = True
    venue_lag_ms: float | None = None
    venue_silence_ms: float | None = None


class TradedBook(BookView, Protocol):
    @property
    def source(self) -> str: ...
    @property
    def event_ms(self) -> int: ...


class TradingContext(Protocol):
    def now_us(self) -> int: ...
    def conditions(self) -> Conditions: ...
    def leads(self) -> bool:
        """Whether the journal is still ours to write."""

    def book(self, market: str) -> TradedBook | None:
        """None while it is on its way."""


def midpoint(book: BookView | None, token: str) -> Decimal | None:
    """Of a live book. An empty side counts as a bid of 0 or an ask of 1."""
    levels = book.books.get(token) if book and book.status == LIVE else None
    if levels is None or not (levels.bids or levels.asks):
        return None
    return _between(levels.best_bid if levels.bids else "0", levels.best_ask if levels.asks else "1")


@lru_cache(maxsize=4096)
@exact
def _between(bid: str, ask: str) -> Decimal:
    return plain((Decimal(bid) + Decimal(ask)) / 2)
