"""Hands orders and cancels to the executor. An order is stored, checked again, and sent at most once."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final

from polybus.exchange.executor import Executor, Placement, Refusal, Signed, StateChanged
from polybus.runtime.pacing import NEVER
from polybus.trading.core import entries
from polybus.trading.core.blocks import SendingChecks
from polybus.trading.core.context import TradingContext
from polybus.trading.core.ledger import Ledger
from polybus.trading.core.order_states import state_after_report
from polybus.trading.core.state import OrderRecord
from polybus.trading.journal import Journal
from polybus.wire.accounts import Order

SEND_WITHIN_US: Final = 2_000_000
"""No order is sent later than this after it was placed."""
CANCEL_AGAIN_US: Final = 5_000_000
TIMED_OUT: Final = "timed_out"


@dataclass(eq=False)
class _Unsent:
    """Orders that are sent together or not at all."""

    orders: Sequence[OrderRecord]
    send_by_us: int
    length: int
    """Of the write queue, with all their entries."""
    unsigned: set[str]


class Sender:
    def __init__(
        self, journal: Journal[Ledger], context: TradingContext, checks: SendingChecks, executor: Executor
    ) -> None:
        self._journal, self._state = journal, journal.ledger.state
        self._context, self._checks, self._executor = context, checks, executor
        self._unsent: dict[str, _Unsent] = {}
        self._cancels: deque[tuple[int, str]] = deque()  # when each is sent again, earliest first
        self._cancels += ((0, name) for name, kept in self._state.open.items() if kept.order.cancel_requested)

    @property
    def due_us(self) -> int:
        deadline_us = min((each.send_by_us + 1 for each in self._unsent.values()), default=NEVER)
        return min(deadline_us, self._cancels[0][0]) if self._cancels else deadline_us

    @property
    def is_signing(self) -> bool:
        return any(each.unsigned for each in self._unsent.values())

    @property
    def has_signed_orders(self) -> bool:
        """That are not sent yet."""
        return any(each.orders[0].signed for each in self._unsent.values())

    def add(self, batch: Sequence[Placement], send_by_us: int) -> None:
        """They have just been appended to the journal."""
        names = [each.order.id for each in batch]
        unsent = _Unsent([self._state.open[name] for name in names], send_by_us, self._journal.queue.length, set(names))
        self._unsent |= dict.fromkeys(names, unsent)
        for order, record, _ in batch:
            if self._executor.prepare(order, record):
                unsent.unsigned.discard(order.id)

    def signed(self, signed: Signed) -> None:
        """An order that was sent is signed again only to store the id that the venue has given it."""
        unsent = self._unsent.get(signed.order)
        if signed.order in self._state.open and (unsent is None or signed.order in unsent.unsigned):
            self._journal.append(entries.OrderSigned(signed))
            if unsent:
                unsent.unsigned.discard(signed.order)
                unsent.length = self._journal.queue.length

    def change_state(self, kept: OrderRecord, change: StateChanged) -> None:
        order = kept.order
        state = state_after_report(order, change.state)
        is_reserved_again = change.may_fill and not kept.is_reserved and order.state != "filled"
        if state != order.state or is_reserved_again:
            reason = change.reason or (kept.cancel_reason if state == "cancelled" else None)
            now_us = self._context.now_us()
            self._journal.append(entries.OrderChanged(order.id, state, now_us, reason, change.detail, change.may_fill))
            if not kept.order.is_open:
                self._unsent.pop(order.id, None)

    def cancel(self, orders: Iterable[OrderRecord], reason: str) -> list[Order]:
        """It does not wait for storage. Returns those that were open."""
        chosen = [kept for kept in orders if kept.order.is_open]
        now_us, to_send = self._context.now_us(), []
        for kept in chosen:
            if kept.order.id in self._unsent:
                self.change_state(kept, StateChanged(kept.order.id, "cancelled", reason))
            elif not kept.order.cancel_requested:
                self._journal.append(entries.CancelRequested(kept.order.id, reason, now_us))
                to_send.append(kept.order)
        self._send_cancels(to_send)
        return [kept.order for kept in chosen]

    def advance(self) -> None:
        for unsent in dict.fromkeys(self._unsent.values()):
            self._send(unsent)
        now_us, again = self._context.now_us(), []
        while self._cancels:
            due_us, name = self._cancels[0]
            kept = self._state.open.get(name)
            if kept and due_us > now_us:
                break
            self._cancels.popleft()
            if kept:
                again.append(kept.order)
        self._send_cancels(again)

    def _send_cancels(self, orders: list[Order]) -> None:
        if orders:
            again_us = self._context.now_us() + CANCEL_AGAIN_US
            self._cancels += ((again_us, order.id) for order in orders)
            self._executor.cancel(orders)

    def _send(self, unsent: _Unsent) -> None:
        batch = [Placement(kept.order, kept.record, kept.signed) for kept in unsent.orders if kept.record]
        refusal: Refusal | None
        if ended := next((kept.order for kept in unsent.orders if not kept.order.is_open), None):
            refusal = Refusal(ended.reason or ended.state, f"{ended.client_id}, of the same batch, was {ended.state}")
        elif not (refusal := self._deadline_refusal(unsent.send_by_us)):
            if not self._is_ready(unsent):
                return
            refusal = self._checks.refusal(batch)
        for placement in batch:
            del self._unsent[placement.order.id]
        if refusal is None:
            self._executor.submit(batch, partial(self._last_check, unsent.send_by_us))
            return
        for kept in unsent.orders:
            self.change_state(kept, StateChanged(kept.order.id, "rejected", *refusal))

    def _is_ready(self, unsent: _Unsent) -> bool:
        return (
            not unsent.unsigned
            and self._journal.queue.stored >= unsent.length
            and self._context.leads()
            and all(self._context.book(kept.order.market) is not None for kept in unsent.orders)
        )

    def _deadline_refusal(self, send_by_us: int) -> Refusal | None:
        return Refusal(TIMED_OUT, "it was not sent in time") if self._context.now_us() > send_by_us else None

    def _last_check(self, send_by_us: int, order: Order) -> Refusal | None:
        if not self._context.leads():
            return Refusal(TIMED_OUT, "the trader lost the lead before it was sent")
        return self._deadline_refusal(send_by_us) or self._checks.halt_refusal(order.account)
