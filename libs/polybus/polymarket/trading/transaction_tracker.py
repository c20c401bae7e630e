"""Follows the wallet's one transaction at the relayer, without I/O or a clock. It never has one posted twice.

The relayer has no idempotency key. So a transaction fails only on the relayer's word, and is otherwise `unknown` until
the engine finds it in the balances, or its signature expires.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from polybus.exchange.executor import Reporter
from polybus.exchange.transactions import ListedSplit, SplitsRead, Transaction, TransactionChanged
from polybus.polymarket.trading.messages import Failed
from polybus.polymarket.trading.relayer_messages import (
    VALID_SECS,
    Activity,
    Call,
    NotSent,
    Status,
    Submitted,
    Unanswered,
)

BETWEEN_SECS: Final = 2.5
"""The relayer takes 25 submissions a minute."""
MAX_PAUSE_SECS: Final = 3600
CLOCK_SECS: Final = 30
"""The chain judges a deadline by its own clock."""
POLL_SECS: Final = 0.5
SLOW_POLL_SECS: Final = 5
PATIENCE_SECS: Final = 60
"""A transaction is usually mined within seconds. After this long it is `unknown`."""
BAD_KEY_SECS: Final = 60
ACTIVITY_SECS: Final = 3600
BETWEEN_ACTIVITY_SECS: Final = 1
BAD_KEY: Final = "the relayer does not accept live.relayer_key_file (`polybus doctor --trading` checks it)"


class Submit(NamedTuple):
    id: str
    calls: Sequence[Call]
    may_send: Callable[[], bool]


class ReadStatus(NamedTuple):
    id: str
    venue_id: str


class ReadActivity(NamedTuple):
    since_s: int


RelayerRequest = Submit | ReadStatus | ReadActivity


@dataclass
class _Followed:
    since: float
    venue_id: str | None = None
    read_at: float | None = None
    """None while it has no id, or a read is under way."""


class TransactionTracker:
    """The live engine's `TransactionSender`. Carry out what `due` returns, and pass each result back."""

    def __init__(self, report: Reporter, now: Callable[[], float], source: str, unavailable: str | None) -> None:
        """`source` is that of the venue's own markets, and `unavailable` why this wallet can send nothing."""
        self._report, self._now, self._source, self._unavailable = report, now, source, unavailable
        self.valid_secs = VALID_SECS + CLOCK_SECS
        self._followed: dict[str, _Followed] = {}
        self._to_submit: list[Submit] = []
        self._not_before = now() + BETWEEN_SECS  # an earlier leader may have sent one just now
        self._bad_key_until = self._activity_not_before = 0.0
        self._wants_activity = self._is_reading_activity = False

    def refusal(self, source: str | None = None) -> str | None:
        if source not in (None, self._source):
            return f"the market has the source {source!r}, and live trading needs {self._source!r}"
        return self._unavailable or (BAD_KEY if self._now() < self._bad_key_until else None)

    def is_ready(self) -> bool:
        return not self._followed and self._now() >= self._not_before

    def send(self, transaction: Transaction, may_send: Callable[[], bool]) -> None:
        self._followed[transaction.id] = _Followed(self._now())
        self._not_before = self._now() + BETWEEN_SECS
        calls = [
            Call(transaction.kind, record.market, record.tokens, record.neg_risk, size)
            for record, size in transaction.steps
        ]
        self._to_submit.append(Submit(transaction.id, calls, may_send))

    def adopt(self, transaction_id: str, venue_id: str | None) -> None:
        self._followed[transaction_id] = _Followed(self._now(), venue_id, self._now() if venue_id else None)
        if venue_id is None:
            self._lose(transaction_id, "the trader stopped while it was being sent")

    def forget(self, transaction_id: str) -> None:
        self._followed.pop(transaction_id, None)

    def read_splits(self) -> None:
        self._wants_activity = True

    def due(self) -> Iterator[RelayerRequest]:
        now = self._now()
        while self._to_submit:
            yield self._to_submit.pop()
        for name, followed in list(self._followed.items()):
            if followed.venue_id and followed.read_at is not None and now >= followed.read_at:
                followed.read_at = None
                yield ReadStatus(name, followed.venue_id)
        if self._wants_activity and not self._is_reading_activity and now >= self._activity_not_before:
            self._wants_activity, self._is_reading_activity = False, True
            yield ReadActivity(int(now - ACTIVITY_SECS))

    def submitted(self, request: Submit, reply: Submitted | NotSent | Unanswered | Failed, now: float) -> None:
        self._not_before = max(self._not_before, now + BETWEEN_SECS)
        if (followed := self._followed.get(request.id)) is None:
            return
        if isinstance(reply, Submitted):
            followed.venue_id, followed.read_at = reply.transaction_id, now + POLL_SECS
            self._report(TransactionChanged(request.id, "sent", reply.transaction_id))
        elif isinstance(reply, NotSent):
            self._not_before = max(self._not_before, now + min(reply.retry_after_secs or 0, MAX_PAUSE_SECS))
            if reply.reason == "unauthorized":
                self._bad_key_until = now + BAD_KEY_SECS
            self._report(TransactionChanged(request.id, "failed", reason="not_sent", detail=reply.text))
        else:
            self._lose(request.id, reply.text)

    def status_read(self, request: ReadStatus, status: Status | Failed, now: float) -> None:
        if (followed := self._followed.get(request.id)) is None:
            return
        if isinstance(status, Status) and status.state == "confirmed":
            self._report(TransactionChanged(request.id, "confirmed", hash=status.hash))
        elif isinstance(status, Status) and status.state == "failed":
            detail = status.error or status.word
            self._report(TransactionChanged(request.id, "failed", hash=status.hash, reason="reverted", detail=detail))
        elif now < followed.since + PATIENCE_SECS:
            followed.read_at = now + POLL_SECS
        else:
            followed.read_at = now + SLOW_POLL_SECS
            self._lose(request.id, f"the relayer has not said within {PATIENCE_SECS} s how it ended")

    def activity_read(self, rows: Sequence[Activity] | Failed | None, now: float) -> None:
        self._is_reading_activity, self._activity_not_before = False, now + BETWEEN_ACTIVITY_SECS
        if rows is None or isinstance(rows, Failed):
            return
        splits = [
            ListedSplit(f"{row.hash or row.time_s}/{row.market}", row.market, size, row.time_s * 1_000_000)
            for row in rows
            if row.kind == "split" and row.time_s and (size := row.cash or row.size)
        ]
        self._report(SplitsRead(splits))

    def _lose(self, name: str, detail: str) -> None:
        self._report(TransactionChanged(name, "unknown", reason="no_reply", detail=detail))
