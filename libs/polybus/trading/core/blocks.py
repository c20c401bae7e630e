"""Everything besides money that refuses an order: halts, the state of the feed, and orders whose fate is unknown."""

from collections.abc import Iterator, Sequence
from typing import Final

from polybus.exchange.executor import Executor, Placement, Refusal
from polybus.trading.core.context import EngineSettings, TradingContext
from polybus.trading.core.ledger import Ledger
from polybus.trading.core.state import LedgerState
from polybus.wire.accounts import Block, Mode, Order
from polybus.wire.books import LIVE
from polybus.wire.health import SURVIVAL

HALTED: Final = "halted"
NOT_LIVE: Final = "not_live"
ACCEPT: Final = "check `polybus reconcile`; `polybus reconcile --accept` books the wallet's figures and ends it"


def halts(state: LedgerState, account: str | None = None) -> Iterator[Block]:
    """Those of the whole mode, and then that of the account."""
    if state.halt_reason is not None:
        yield Block(mode=state.mode, code=HALTED, cause=state.halt_reason, remedy="`polybus resume` ends it")
    for shortfall in state.wallet.shortfalls.values() if state.wallet else ():
        yield Block(mode=state.mode, code=HALTED, cause=shortfall, remedy=ACCEPT)
    if account is not None and (block := account_halt(state, account)):
        yield block


def account_halt(state: LedgerState, account: str) -> Block | None:
    if (reason := state.accounts[account].halt_reason) is None:
        return None
    remedy = f"`polybus resume --account {account}` ends it"
    return Block(mode=state.mode, code=HALTED, cause=reason, remedy=remedy, account=account)


def halt_reason(state: LedgerState, account: str | None = None) -> str | None:
    """An operator's reason is given in their own words."""
    for block in halts(state, account):
        return str(block) if block.remedy == ACCEPT else block.cause
    return None


def unknown_order_block(mode: Mode, order: Order) -> Block:
    return Block(
        mode=mode,
        code="unknown_order",
        cause=f"it is not known what became of {order.id}, in {order.slug}",
        remedy=f"it ends once the venue shows that, or with `polybus settle {order.account} {order.client_id}`",
        market=order.market,
    )


class SendingChecks:
    """They are made when an order is placed, and again when it is sent."""

    def __init__(self, ledger: Ledger, settings: EngineSettings, context: TradingContext, executor: Executor) -> None:
        self._ledger, self.settings, self._context, self._executor = ledger, settings, context, executor

    def halt_refusal(self, account: str) -> Refusal | None:
        block = next(halts(self._ledger.state, account), None)
        return Refusal(HALTED, str(block)) if block else None

    def account_refusal(self, account: str, event_ms: int = 0) -> Refusal | None:
        """Why the account may send nothing now. `event_ms` is the time of the last change to the book in question."""
        return self.halt_refusal(account) or self._feed_refusal(self._context.now_us() // 1000 - event_ms)

    def size_refusal(self, orders: int) -> Refusal | None:
        if (most := self._executor.max_batch) is not None and orders > most:
            return Refusal("batch_too_large", f"the venue's rate limit admits {most} orders at once, and not {orders}")
        return None

    def refusal(self, batch: Sequence[Placement], *, needs_books: bool = True) -> Refusal | None:
        """Without `needs_books`, a book that is still on its way is left to the checks at sending."""
        if refusal := self.size_refusal(len(batch)):
            return refusal
        one_for_each_book = {(each.order.token, each.order.source): each.order for each in batch}
        for order in one_for_each_book.values():
            if refusal := self._market_refusal(order, needs_books):
                return refusal
        return self._executor.refusal(batch)

    def _market_refusal(self, order: Order, needs_book: bool) -> Refusal | None:
        book = self._context.book(order.market) if needs_book else None
        if refusal := self.account_refusal(order.account, book.event_ms if book else 0):
            return refusal
        if needs_book and (book is None or book.status != LIVE or order.token not in book.books):
            return Refusal(NOT_LIVE, f"the book of {order.slug} is {book.status if book else 'not known'}")
        if book and book.source != order.source:
            return Refusal("wrong_source", f"the book's source is {book.source}, and the order's {order.source}")
        for kept in self._ledger.unknown.values():
            if kept.order.market == order.market:
                block = unknown_order_block(order.mode, kept.order)
                return Refusal(block.code, str(block))
        return None

    def _feed_refusal(self, age_ms: int) -> Refusal | None:
        """`age_ms` is the time since the venue stamped the book's last change. A recent one is current on any shard."""
        conditions, settings = self._context.conditions(), self.settings
        if not conditions.can_store:
            return Refusal("ledger_unavailable", "the journal cannot be stored")
        if conditions.level is None:
            return Refusal("health_unknown", "nothing has been heard on pm.v1.health")
        if conditions.level >= SURVIVAL:
            return Refusal("degraded", f"the cluster is at degradation level {conditions.level}")
        silence_ms, lag_ms = conditions.venue_silence_ms or 0, conditions.venue_lag_ms or 0
        if min(age_ms, silence_ms) > settings.max_silence_ms:
            return Refusal("venue_silent", f"a shard has had nothing from the venue for {silence_ms:.0f} ms")
        if min(age_ms, lag_ms) > settings.max_venue_lag_ms and lag_ms < settings.other_clock_ms:
            return Refusal("venue_lag", f"the venue's messages arrive {lag_ms:.0f} ms after their timestamps")
        return None
