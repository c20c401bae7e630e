"""The order manager: every order is checked, stored, checked again, and sent at most once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Final, NamedTuple, Protocol

import msgspec
from msgspec.structs import replace

from polybus.book import BookView, spell
from polybus.book.money import exact, total
from polybus.exchange.executor import (
    Discrepancy,
    ExecutionReport,
    Executor,
    Matched,
    MatchFailed,
    SaleConfirmed,
    Signed,
    StateChanged,
)
from polybus.runtime.config.trading import TraderSettings
from polybus.strategy.engine import NEVER
from polybus.trading import entries
from polybus.trading.journal import Journal
from polybus.trading.ledger import digest
from polybus.trading.risk import Conditions, MoneyLimits, RiskLimits, RiskRefusal, feed_refusal
from polybus.trading.rules import commitment, in_range, make_order, plain
from polybus.trading.state import OrderRecord
from polybus.wire.accounts import Fill, Mode, Order, PlaceOrder
from polybus.wire.books import LIVE
from polybus.wire.catalogue import CLOSED, RESOLVED
from polybus.wire.errors import RequestError
from polybus.wire.market import Market

SEND_WITHIN_US: Final = 2_000_000
"""No order is sent later than this after it was placed."""
CANCEL_AGAIN_US: Final = 5_000_000
WATCH_US: Final = 3_600_000_000
MAX_OPEN_ORDERS: Final = 500
TIMED_OUT: Final = "timed_out"
NOT_LIVE: Final = "not_live"


class TradedBook(BookView, Protocol):
    @property
    def source(self) -> str: ...
    @property
    def event_ms(self) -> int: ...


class TradingContext(Protocol):
    """What trading needs from the cluster, or from a recording."""

    def now_us(self) -> int: ...
    def conditions(self) -> Conditions: ...
    def leads(self) -> bool:
        """Whether the journal is still ours to write."""

    def book(self, market: str) -> TradedBook | None:
        """None while it is on its way."""


class Route(NamedTuple):
    """Where the orders of one mode go, and under which limits."""

    executor: Executor
    limits: MoneyLimits


@dataclass(eq=False)
class _Unsent:
    """Orders that are sent together or not at all."""

    orders: list[OrderRecord]
    send_by_us: int
    length: int
    """Of the journal, with all their entries."""
    unsigned: set[str] = field(default_factory=set)


class OrderManager:
    """Call `advance` at `due_us`, and whenever entries have been stored, a report has come, or a book has arrived."""

    def __init__(
        self, journal: Journal, settings: TraderSettings, context: TradingContext, routes: Mapping[Mode, Route]
    ) -> None:
        self._journal, self._ledger, self._settings, self._context = journal, journal.ledger, settings, context
        self._executors = {mode: route.executor for mode, route in routes.items()}
        self.risk = {mode: RiskLimits(self._ledger, mode, route.limits) for mode, route in routes.items()}
        self._unsent: dict[str, _Unsent] = {}
        self._cancel_due_us: dict[str, int] = {}

    @property
    def due_us(self) -> int:
        return min([NEVER, *self._cancel_due_us.values(), *(each.send_by_us + 1 for each in self._unsent.values())])

    @property
    def is_signing(self) -> bool:
        return any(each.unsigned for each in self._unsent.values())

    @property
    def has_signed_orders(self) -> bool:
        """That are not sent yet."""
        return any(each.orders[0].signed for each in self._unsent.values())

    def take_over(self) -> None:
        """Hand the open orders of an earlier leader to the executors, and repeat its cancels."""
        inherited = list(self._ledger.state.open.values())
        orders = [(kept.order, kept.record) for kept in inherited if kept.record]
        # A settlement can fail, and a fill be reported, after a live order has ended.
        since_us = max((kept.order.updated_us for kept in self._ledger.state.closed.values()), default=0) - WATCH_US
        ended = (kept for kept in self._ledger.state.closed.values() if kept.order.venue_id)
        orders += [(kept.order, _ended_record(kept)) for kept in ended if kept.order.updated_us > since_us]
        for mode, executor in self._executors.items():
            executor.reconcile([(order, record) for order, record in orders if order.mode == mode])
        self._cancel_due_us = {kept.order.id: 0 for kept in inherited if kept.cancel_reason and kept.order.is_open}
        self.advance()

    @exact
    def repeat_of(self, request: PlaceOrder) -> Order | None:
        """The order that this request has already placed."""
        name = f"{request.account}/{request.client_id}"
        kept = self._ledger.find(name)
        if kept and kept.digest == _digest_of(request):
            return kept.order
        if kept or self._ledger.is_retired(name):
            raise RequestError("duplicate_id", f"the client_id {request.client_id} has been used for an earlier order")
        return None

    @exact
    def place(self, requests: Sequence[tuple[PlaceOrder, Market]], basket: str | None = None) -> list[Order]:
        """Place orders of one account in one event, all or none. Raises `RequestError`, and then changes nothing."""
        now_us, first = self._context.now_us(), requests[0][0]
        mode = self._ledger.state.accounts[first.account].mode
        orders = []
        for request, record in requests:
            book = self._context.book(record.market)
            orders.append(make_order(request, record, mode, request.source or (book.source if book else ""), now_us))
        placed = [(order, record) for order, (_, record) in zip(orders, requests, strict=True)]
        send_by_us = min(first.send_by_us or NEVER, now_us + SEND_WITHIN_US)
        if refusal := self._placing_refusal(placed, send_by_us, of_basket=basket is not None):
            raise RequestError(*refusal)
        self._begin_day()
        for order, (request, record) in zip(orders, requests, strict=True):
            self._journal.append(entries.OrderPlaced(order, record, _digest_of(request), basket))
        kept = [self._ledger.state.open[order.id] for order in orders]
        unsent = _Unsent(kept, send_by_us, self._journal.length, {order.id for order in orders})
        self._unsent |= dict.fromkeys(unsent.unsigned, unsent)
        for order, record in placed:
            if self._executors[mode].prepare(order, record):
                unsent.unsigned.discard(order.id)
        return orders

    def cancel(self, orders: Iterable[OrderRecord], reason: str) -> list[Order]:
        """It does not wait for storage. Returns those that were open."""
        cancelled = []
        for kept in [kept for kept in orders if kept.order.is_open]:
            cancelled.append(order := kept.order)
            if order.id in self._unsent:
                self._change(kept, StateChanged(order.id, "cancelled", reason))
            elif kept.cancel_reason is None:
                self._journal.append(entries.CancelRequested(order.id, reason))
                self._cancel_due_us[order.id] = 0
        self._send_cancels()
        return cancelled

    def halt(self, reason: str) -> list[Order]:
        """Returns the orders that are being cancelled."""
        self._journal.append(entries.HaltChanged(reason))
        return self.cancel(self._ledger.state.open.values(), "halted")

    def resume(self) -> None:
        self._journal.append(entries.HaltChanged(None))

    @exact
    def resolve(self, record: Market) -> None:
        """Settle a market's positions if its result is final, or correct their settlement if that has changed."""
        state, final = self._ledger.state, record.final_payouts() is not None
        if ended := final or record.state in (CLOSED, RESOLVED):
            self.cancel((kept for kept in state.open.values() if kept.order.market == record.market), "market_closed")
        lots = (lot for account in state.accounts.values() for lot in account.lots.values())
        if final and self._ledger.is_news(record):
            self._begin_day()
            self._journal.append(entries.MarketSettled(record, self._context.now_us()))
        elif any(lot.market == record.market and lot.ended != ended for lot in lots):
            self._journal.append(entries.MarketEnded(record.market, ended))

    @exact
    def report(self, report: ExecutionReport) -> None:
        """It never calls an executor, so one may report in the middle of a call. `advance` does what follows."""
        if isinstance(report, Discrepancy):
            self._halt_for(report.detail)
        elif (kept := self._ledger.find(report.order)) is None:
            if isinstance(report, Matched | MatchFailed):
                self._halt_for(f"the venue reports a fill of {report.order}, which is no longer in the journal")
        elif isinstance(report, Matched | MatchFailed):
            self._book(kept, report)
        elif isinstance(report, SaleConfirmed):
            position = self._ledger.state.accounts[kept.order.account].events.get(kept.event)
            if position and report.id in position.unconfirmed:
                self._journal.append(entries.FillConfirmed(report.order, report.id))
        elif isinstance(report, StateChanged):
            self._change(kept, report)
        elif (unsent := self._unsent.get(report.order)) and report.order in unsent.unsigned:
            self._sign(unsent, report)

    @exact
    def advance(self) -> None:
        for unsent in dict.fromkeys(self._unsent.values()):
            self._send(unsent)
        if self._ledger.state.halt_reason is not None:
            self.cancel(self._ledger.state.open.values(), "halted")
        self._send_cancels()

    def refusal(self, mode: Mode, event_ms: int = 0) -> RiskRefusal | None:
        """Why nothing may be sent now. `event_ms` is the time of the last change to the book in question."""
        conditions = self._context.conditions()
        if (reason := self._ledger.state.halt_reason) is not None:
            return RiskRefusal("halted", reason)
        if mode not in self._executors:
            return RiskRefusal("live_disabled", "live trading is not turned on")
        if not conditions.can_store:
            return RiskRefusal("ledger_unavailable", "the journal cannot be stored")
        return feed_refusal(conditions, self._settings, mode, self._context.now_us() // 1000 - event_ms)

    def _placing_refusal(
        self, placed: list[tuple[Order, Market]], send_by_us: int, of_basket: bool
    ) -> RiskRefusal | None:
        """A basket's books are checked when it is sent, since they are followed only from now on."""
        ledger, now_us, (first, record) = self._ledger, self._context.now_us(), placed[0]
        if now_us > send_by_us:
            return RiskRefusal(TIMED_OUT, f"send_by_us passed {(now_us - send_by_us) // 1000} ms ago")
        if refusal := self.refusal(first.mode) if of_basket else self._sending_refusal(first, record):
            return refusal
        if len(ledger.open_orders(first.account)) + len(placed) > MAX_OPEN_ORDERS:
            return RiskRefusal("too_many_orders", f"an account may have {MAX_OPEN_ORDERS} open orders")
        for order, each in placed:
            if order.side == "SELL" and order.size > (free := self._free_shares(order)):
                return RiskRefusal(
                    "not_enough_shares", f"the account has {spell(free)} shares that no order is selling"
                )
            if order.side == "BUY" and order.mode == "paper" and not of_basket:
                free = ledger.state.accounts[order.account].cash - ledger.exposure(order.account).reserved
                if (cost := commitment(order, each).cost) > free:
                    return RiskRefusal("not_enough_cash", f"it can cost {spell(cost)}, and {spell(free)} is available")
        new = [commitment(order, each) for order, each in placed]
        return self.risk[first.mode].refusal(first.account, ledger.event_of(first.account, record), new, now_us)

    def _free_shares(self, order: Order) -> Decimal:
        lot = self._ledger.state.accounts[order.account].lot(order.token)
        others = (kept.order for kept in self._ledger.open_orders(order.account))
        selling = total(each.remaining for each in others if each.side == "SELL" and each.token == order.token)
        return (lot.size if lot else 0) - selling

    def _sending_refusal(self, order: Order, record: Market) -> RiskRefusal | None:
        book = self._context.book(order.market)
        if refusal := self.refusal(order.mode, book.event_ms if book else 0):
            return refusal
        if book is None or book.status != LIVE or order.token not in book.books:
            return RiskRefusal(NOT_LIVE, f"the book of {order.slug} is {book.status if book else 'not known'}")
        if book.source != order.source:
            return RiskRefusal("wrong_source", f"the book's source is {book.source}, and the order's {order.source}")
        for other in (kept.order for kept in self._ledger.state.open.values()):
            if other.state == "unknown" and (other.market, other.mode) == (order.market, order.mode):
                return RiskRefusal("unknown_order", f"it is not known what became of {other.id}, in the same market")
        why = self._executors[order.mode].refusal(record, book.source)
        return None if why is None else RiskRefusal("venue_unavailable", why)

    def _send(self, unsent: _Unsent) -> None:
        orders = [(kept.order, kept.record, kept.signed) for kept in unsent.orders if kept.record]
        reason: str | None
        if len(orders) < len(unsent.orders):
            reason = next(kept.order.reason for kept in unsent.orders if not kept.record)
        elif self._context.now_us() > unsent.send_by_us:
            reason = TIMED_OUT
        elif (
            unsent.unsigned
            or self._journal.stored < unsent.length
            or not self._context.leads()
            or any(self._context.book(order.market) is None for order, _, _ in orders)
        ):
            return
        else:
            refusals = (self._sending_refusal(order, record) for order, record, _ in orders)
            if (reason := next((refusal.code for refusal in refusals if refusal), None)) is None:
                for order, record, signed in orders:
                    del self._unsent[order.id]
                    self._executors[order.mode].submit(order, record, signed)
                return
        for kept in unsent.orders:
            self._change(kept, StateChanged(kept.order.id, "rejected", reason))

    def _send_cancels(self) -> None:
        now_us = self._context.now_us()
        due = [self._ledger.state.open[name].order for name, at_us in self._cancel_due_us.items() if at_us <= now_us]
        self._cancel_due_us |= {order.id: now_us + CANCEL_AGAIN_US for order in due}
        for mode, executor in self._executors.items():
            if orders := [order for order in due if order.mode == mode]:
                executor.cancel(orders)

    def _sign(self, unsent: _Unsent, signed: Signed) -> None:
        self._journal.append(entries.OrderSigned(signed))
        unsent.unsigned.discard(signed.order)
        unsent.length = self._journal.length

    def _change(self, kept: OrderRecord, change: StateChanged) -> None:
        order = kept.order
        state = "partly_filled" if change.state == "open" and order.filled else change.state
        if order.is_open and state != order.state:
            reason = change.reason or (kept.cancel_reason if state == "cancelled" else None)
            self._journal.append(entries.OrderChanged(order.id, state, reason, self._context.now_us()))
            self._forget_if_closed(kept)

    def _book(self, kept: OrderRecord, report: Matched | MatchFailed) -> None:
        if isinstance(report, MatchFailed) and report.match and report.id not in kept.fills:
            self._book(kept, report.match)
        order, known, now_us = kept.order, kept.fills.get(report.id), self._context.now_us()
        if isinstance(report, MatchFailed) and known and not known.reversed:
            fill = replace(known, reversed=True, at_us=now_us)
        elif isinstance(report, Matched) and (known is None or known.reversed):
            fill = Fill(
                id=report.id,
                **{name: getattr(order, name) for name in _FROM_ORDER},
                price=plain(report.price),
                size=plain(report.size),
                fee=plain(report.fee),
                maker=report.maker,
                at_us=now_us,
            )
        else:
            return
        self._begin_day()
        self._journal.append(entries.OrderFilled(fill))
        self._forget_if_closed(kept)
        if known is None and order.state == "rejected":
            self._halt_for(f"{order.id} has filled, although it was taken for not placed")
        elif known is None and order.mode == "live" and not order.is_open:
            self._halt_for(f"{order.id} has filled after it was {order.state}")

    def _forget_if_closed(self, kept: OrderRecord) -> None:
        if not kept.order.is_open:
            self._unsent.pop(kept.order.id, None)
            self._cancel_due_us.pop(kept.order.id, None)

    def _halt_for(self, reason: str) -> None:
        if self._ledger.state.halt_reason != reason:
            self._journal.append(entries.HaltChanged(reason))

    def _begin_day(self) -> None:
        for mode, risk in self.risk.items():
            if (day := risk.today(self._context.now_us())) is not self._ledger.state.days[mode]:
                self._journal.append(entries.DayBegun(mode, day.number, day.start))


_FROM_ORDER: Final = ("account", "client_id", "mode", "market", "slug", "token", "outcome", "side")


def _ended_record(kept: OrderRecord) -> Market:
    """All that is left of an ended order's market is what a fill needs."""
    names = {"market": kept.order.market, "group": kept.group, "slug": kept.order.slug, "question": kept.order.slug}
    return Market(outcomes=(), tick_size="0", min_order_size="0", fee=kept.fee, **names)  # type: ignore[arg-type]


def _digest_of(request: PlaceOrder) -> str:
    """A retry may have a later `send_by_us`, and spell a number in another way."""
    numbers = {name: getattr(request, name) for name in ("price", "size", "amount")}
    spelled = {name: number.normalize() for name, number in numbers.items() if number and in_range(number)}
    return digest(msgspec.json.encode(replace(request, send_by_us=None, **spelled)))
