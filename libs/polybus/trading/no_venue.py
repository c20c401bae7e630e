"""The live engine's executor while live trading is off.

Orders and transactions that are open stay so in the ledger, until a live trader learns what became of them.
"""

from collections.abc import Callable, Sequence

from polybus.exchange.executor import InheritedOrder, LastCheck, Placement, Refusal
from polybus.exchange.transactions import Transaction
from polybus.wire.accounts import Block, Order
from polybus.wire.market import Market

LIVE_DISABLED = Refusal("live_disabled", "live trading is not turned on")


class _NoTransactions:
    valid_secs = 0.0

    def refusal(self, source: str | None = None) -> str:
        return LIVE_DISABLED.detail

    def is_ready(self) -> bool:
        return False

    def send(self, transaction: Transaction, may_send: Callable[[], bool]) -> None:
        raise AssertionError("every conversion is refused")

    def adopt(self, transaction_id: str, venue_id: str | None) -> None:
        pass

    def forget(self, transaction_id: str) -> None:
        pass

    def read_splits(self) -> None:
        pass


class NoVenue:
    max_batch: int | None = None
    shows_in_book = True
    transactions = _NoTransactions()

    def refusal(self, batch: Sequence[Placement]) -> Refusal:
        return LIVE_DISABLED

    def blocks(self) -> list[Block]:
        return []

    def prepare(self, order: Order, record: Market) -> bool:
        raise AssertionError("every order is refused")

    def submit(self, batch: Sequence[Placement], last_check: LastCheck) -> None:
        raise AssertionError("every order is refused")

    def cancel(self, orders: Sequence[Order]) -> None:
        pass

    def adopt(self, orders: Sequence[InheritedOrder]) -> None:
        pass

    def read_wallet(self, tokens: Sequence[str], *, at_once: bool) -> None:
        pass
