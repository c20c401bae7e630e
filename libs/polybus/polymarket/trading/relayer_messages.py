"""What is asked of the relayer, and what comes of it. Nothing here needs the SDK."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Final, Literal

from msgspec import Struct

VALID_SECS: Final = 600
"""A Deposit Wallet's transaction can never execute later than this after it was signed.

That of a Safe or a proxy wallet has no deadline, and is valid until another transaction has used its nonce.
"""

CallKind = Literal["merge", "split", "redeem"]
TransactionState = Literal["pending", "confirmed", "failed"]
NotSentReason = Literal[
    "unavailable",  # there is no relayer key, or the wallet would pay gas
    "invalid",  # the calls cannot be encoded, or the relayer says that the transaction is malformed
    "nothing_to_redeem",  # the wallet has no shares in these `v2` markets
    "withdrawn",  # `may_send` said no
    "unreachable",  # a read that comes before sending failed, or no connection could be made
    "unauthorized",
    "rate_limited",
    "busy",  # the wallet has a transaction in flight
    "stale_nonce",
]


class Call(Struct, frozen=True):
    kind: CallKind
    market: str
    """The condition id."""
    tokens: tuple[str, ...]
    neg_risk: bool
    size: Decimal = Decimal(0)
    """The pairs to merge or to split. It is 0 for a redemption, which takes the whole balance."""


class Submitted(Struct, frozen=True):
    """The relayer has accepted it. It may still fail."""

    transaction_id: str
    nonce: int | None = None
    deadline_s: int | None = None
    """The last Unix second in which it can execute. None for a Safe or a proxy wallet."""


class NotSent(Struct, frozen=True):
    """It is certain that nothing can execute."""

    reason: NotSentReason
    text: str
    retry_after_secs: float | None = None
    """Is set if the same calls may succeed later."""


class Unanswered(Struct, frozen=True):
    """It may have been accepted, and may execute until its deadline."""

    text: str
    nonce: int | None = None
    deadline_s: int | None = None


class Status(Struct, frozen=True):
    state: TransactionState | None
    """None if it cannot be read."""
    hash: str | None = None
    word: str = ""
    """The venue's own word for the state, such as `STATE_INVALID`."""
    error: str | None = None
    """Why the transaction failed, or why its state cannot be read."""


class Balances(Struct, frozen=True):
    """A wallet as it was in one block."""

    cash: Decimal
    shares: Mapping[str, Decimal]
    block_time_s: int
    """A node can be far behind, so these figures say nothing of any later time."""


class Activity(Struct, frozen=True):
    """A merge, a split or a redemption of the wallet, whoever sent it. A figure that cannot be read is None."""

    kind: CallKind
    market: str
    size: Decimal | None
    """For a merge or a split, the pairs. What it counts in a redemption is not documented."""
    cash: Decimal | None
    """The dollars that were paid or received. It is never negative."""
    time_s: int | None
    hash: str | None
