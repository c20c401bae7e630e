"""Merges and splits on paper. Each is confirmed after a fixed time."""

from collections.abc import Callable

from polybus.exchange.executor import Reporter
from polybus.exchange.transactions import Transaction, TransactionChanged
from polybus.runtime.pacing import NEVER
from polybus.trading.core.context import TradingContext


class PaperTransactions:
    def __init__(self, delay_ms: int, context: TradingContext, report: Reporter) -> None:
        self.valid_secs = delay_ms / 1000
        self._delay_us, self._context, self._report = delay_ms * 1000, context, report
        self._confirm_us: dict[str, int] = {}  # earliest first

    @property
    def due_us(self) -> int:
        return next(iter(self._confirm_us.values()), NEVER)

    def advance(self) -> None:
        while self.due_us <= self._context.now_us():
            del self._confirm_us[name := next(iter(self._confirm_us))]
            self._report(TransactionChanged(name, "confirmed"))

    def refusal(self, source: str | None = None) -> str | None:
        return None

    def is_ready(self) -> bool:
        return True

    def send(self, transaction: Transaction, may_send: Callable[[], bool]) -> None:
        self.adopt(transaction.id, None)

    def adopt(self, transaction_id: str, venue_id: str | None) -> None:
        self._confirm_us[transaction_id] = self._context.now_us() + self._delay_us

    def forget(self, transaction_id: str) -> None:
        self._confirm_us.pop(transaction_id, None)

    def read_splits(self) -> None:
        raise NotImplementedError("paper accounts have no wallet")
