"""What a trading engine asks of whatever carries out merges, splits and redemptions, and what that reports back."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import NamedTuple, Protocol

from msgspec import Struct

from polybus.wire.accounts import ConversionKind, ConversionState
from polybus.wire.market import Market


class Step(NamedTuple):
    """A transaction's work in one market."""

    record: Market
    size: Decimal
    """Pairs. It is 0 for a redemption, which takes the wallet's whole balance."""


class Transaction(NamedTuple):
    """It is carried out whole or not at all."""

    id: str
    kind: ConversionKind
    steps: Sequence[Step]


class TransactionChanged(Struct, frozen=True, omit_defaults=True):
    id: str
    state: ConversionState
    """`failed` only if it is certain never to be carried out."""
    venue_id: str | None = None
    hash: str | None = None
    reason: str | None = None
    detail: str | None = None


class ListedSplit(NamedTuple):
    """One of the wallet's recent splits, whoever made it."""

    id: str
    market: str
    size: Decimal
    at_us: int


class SplitsRead(Struct, frozen=True):
    splits: Sequence[ListedSplit]


class TransactionSender(Protocol):
    """No call waits or raises. Whatever comes of one is reported, during the call or later."""

    @property
    def valid_secs(self) -> float:
        """How long after its sending a transaction can still be carried out."""

    def refusal(self, source: str | None = None) -> str | None:
        """Why none can be sent, with the remedy. `source` is that of the market's record."""

    def is_ready(self) -> bool:
        """Whether it can take another now."""

    def send(self, transaction: Transaction, may_send: Callable[[], bool]) -> None:
        """Send it at most once. It is stored. Ask `may_send` right before the write."""

    def adopt(self, transaction_id: str, venue_id: str | None) -> None:
        """An earlier leader may or may not have sent it. Never send it again."""

    def forget(self, transaction_id: str) -> None:
        """It has ended."""

    def read_splits(self) -> None:
        """Report `SplitsRead`. A sender without a wallet is never asked."""
