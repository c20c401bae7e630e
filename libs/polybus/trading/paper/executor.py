"""The executor that fills on paper, against live or recorded books."""

from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import count
from typing import Final, Literal

from sortedcontainers import SortedDict

from polybus.book import spell
from polybus.book.money import ZERO, Offer, exact, total
from polybus.exchange.executor import (
    FillReport,
    InheritedOrder,
    LastCheck,
    Placement,
    Refusal,
    Reporter,
    StateChanged,
)
from polybus.runtime.config.trading import TraderSettings
from polybus.runtime.pacing import NEVER
from polybus.trading.core.blocks import NOT_LIVE
from polybus.trading.core.context import TradedBook, TradingContext
from polybus.trading.core.rules import GTD_EARLY_MS, IMMEDIATE, MIN_MARKETABLE_BUY, shares_for, taker_fee
from polybus.trading.core.sending import TIMED_OUT
from polybus.trading.paper.liquidity import Liquidity
from polybus.trading.paper.orders import MarketOrders, PaperOrder
from polybus.trading.paper.queue_position import QueuePosition
from polybus.trading.paper.transactions import PaperTransactions
from polybus.wire.accounts import Block, Order, OrderState
from polybus.wire.books import LIVE, TradeMessage
from polybus.wire.market import Market

NO_LIQUIDITY: Final = "no_liquidity"
BOOK_CLEARED: Final = "book_cleared"
STEPS_PER_CALL: Final = 100
"""So that cancelling thousands of orders does not hold up everything else."""

_Step = Literal["arrive", "cancel", "expire", "clear"]


class PaperExecutor:
    """Orders and cancels reach the book after `fill_delay_ms`. Give it each change and trade of its `markets`."""

    max_batch: int | None = None
    shows_in_book = False

    def __init__(
        self, settings: TraderSettings, context: TradingContext, liquidity: Liquidity, report: Reporter
    ) -> None:
        self._latency_us = settings.fill_delay_ms * 1000
        self._context, self._liquidity, self._report = context, liquidity, report
        self.transactions = PaperTransactions(settings.conversion_delay_ms, context, report)
        self.markets: dict[str, MarketOrders] = {}
        self._steps: SortedDict[tuple[int, int], tuple[_Step, PaperOrder]] = SortedDict()  # by time, then by number
        self._numbers = count()
        self.due_us = NEVER
        self.on_orders_changed: Callable[[str], None] = lambda market: None
        """Is told of a market in which an order has come to rest, or has ended."""

    def refusal(self, batch: Sequence[Placement]) -> Refusal | None:
        return None

    def blocks(self) -> list[Block]:
        return []

    def prepare(self, order: Order, record: Market) -> bool:
        return True

    def submit(self, batch: Sequence[Placement], last_check: LastCheck) -> None:
        for order, record, _ in batch:
            self._schedule(self._context.now_us() + self._latency_us, "arrive", self._add(order, record))

    def cancel(self, orders: Sequence[Order]) -> None:
        for order in orders:
            if paper := self._find(order):
                self._schedule(self._context.now_us() + self._latency_us, "cancel", paper)

    def adopt(self, orders: Sequence[InheritedOrder]) -> None:
        """A resting order loses its place in the queue. One that was on its way never arrives."""
        for order, record, *_ in orders:
            if order.state == "sent":
                self._report(StateChanged(order.id, "rejected", TIMED_OUT))
            elif record:
                self._rest(self._add(order, record), order.created_us)

    def read_wallet(self, tokens: Sequence[str], *, at_once: bool) -> None:
        raise NotImplementedError("paper accounts have no wallet")

    @exact
    def advance(self) -> None:
        for _ in range(STEPS_PER_CALL):
            if self.due_us > self._context.now_us():
                return
            _, (step, paper) = self._steps.popitem(0)
            self._find_due()
            if self._find(paper.order) is not paper:
                continue
            if step == "arrive":
                self._arrive(paper)
            elif step == "expire":
                self._end(paper, "expired")
            elif step == "clear":
                self._end(paper, "cancelled", BOOK_CLEARED)
            elif paper.rank:
                self._end(paper, "cancelled")
            else:
                paper.cancel_arrived = True

    def note_record(self, record: Market) -> None:
        """A game can be moved while orders rest."""
        orders = self.markets.get(record.market)
        if orders and orders.clears_at_ms != record.clears_at_ms:
            orders.clears_at_ms = record.clears_at_ms
            for paper in orders.by_id.values():
                if paper.rank:
                    self._schedule_end(paper)

    @exact
    def lowest_relevant_bid(self, market: str, token: str) -> Decimal | None:
        """A lower bid for the token, and its mirror image, need not be observed. With None, no bid need be."""
        papers = self.markets[market].by_id.values() if market in self.markets else ()
        orders = (paper.order for paper in papers if paper.rank)
        prices = [order.price if order.token == token else 1 - order.price for order in orders]
        for used_token, asks in self._liquidity.used.get(market, {}).items():
            prices += [1 - Decimal(price) for price in asks if used_token != token]
        return min(prices, default=None)

    @exact
    def observe(self, market: str, book: TradedBook) -> None:
        """A book that crosses a resting order fills it, by the crossing size and at the order's price."""
        self._liquidity.observe(market, book)
        levels: dict[tuple[str, str, Decimal], tuple[tuple[Decimal, Decimal], list[Offer]]] = {}
        for paper in self._resting(market, book):
            key = paper.order.token, paper.order.side, paper.order.price
            if key not in levels:
                levels[key] = paper.bids(book), paper.asks(book)
            bids, asks = levels[key]
            self._track(paper, bids, book)
            if asks:
                taken = _walk(self._liquidity.left(market, paper.bought(book), asks), paper.remaining)
                self._liquidity.use(market, paper.bought(book), taken)
                self._fill_as_maker(paper, total(size for _, size in taken))

    @exact
    def traded(self, trade: TradeMessage) -> None:
        book = self._context.book(trade.market)
        if book is None or trade.size is None or trade.side not in ("BUY", "SELL"):
            return
        price, size = Decimal(trade.price), Decimal(trade.size)
        for paper in self._resting(trade.market, book):
            # A purchase of the other outcome is a sale of the one that the order buys, at the mirrored price.
            if trade.token == paper.bought(book):
                sold_to_it = trade.side == "SELL" and price <= paper.limit
            else:
                sold_to_it = trade.side == "BUY" and 1 - price <= paper.limit
            if sold_to_it and paper.queue:
                shares = min(paper.remaining, paper.queue.reach(size, trade.event_ms, self._context.now_us()))
                self._fill_as_maker(paper, shares)
                size -= shares

    def _arrive(self, paper: PaperOrder) -> None:
        order, book = paper.order, self._context.book(paper.order.market)
        if book is None or book.status != LIVE or order.token not in book.books:
            return self._end(paper, "rejected", NOT_LIVE)
        self._liquidity.observe(order.market, book)
        asks, own_ask = paper.asks(book), self.markets[order.market].own_ask(paper, book)
        if asks or own_ask is not None:
            if order.post_only:
                return self._end(paper, "rejected", "crosses_book")
            if order.side == "BUY" and (order.amount or order.size * order.price) < MIN_MARKETABLE_BUY:
                return self._end(paper, "rejected", "min_amount")
            if paper.record.taker_delay_ms and not paper.delayed:
                paper.delayed = True
                self._schedule(self._context.now_us() + paper.record.taker_delay_ms * 1000, "arrive", paper)
                return None
        reachable = [ask for ask in asks if own_ask is None or ask[0] < own_ask]
        is_done = self._take(paper, book, self._liquidity.left(order.market, paper.bought(book), reachable))
        if is_done:
            return self._end(paper, "filled")
        if own_ask is not None:
            return self._end(paper, "cancelled", "self_trade")
        if order.time_in_force in IMMEDIATE:
            return self._end(paper, "cancelled", NO_LIQUIDITY)
        if paper.cancel_arrived:
            return self._end(paper, "cancelled")
        self._rest(paper, self._context.now_us())
        self._track(paper, paper.bids(book), book)
        return self._report(StateChanged(order.id, "open"))

    def _take(self, paper: PaperOrder, book: TradedBook, asks: Iterator[Offer]) -> bool:
        """Returns whether that was the whole order."""
        order, record = paper.order, paper.record
        if order.amount is None:
            taken = _walk(asks, order.size)
            is_done = total(size for _, size in taken) == order.size
        else:
            taken, is_done = _spend(asks, order.amount, Decimal(record.tick_size))
        if order.time_in_force == "FOK" and not is_done:
            return False
        self._liquidity.use(order.market, paper.bought(book), taken)
        for ask, size in taken:
            price = paper.own_price(ask)
            self._fill(paper, price, size, taker_fee(record.fee, price, size) if record.fee else ZERO, maker=False)
        return is_done

    def _resting(self, market: str, book: TradedBook) -> list[PaperOrder]:
        return orders.resting(book) if (orders := self.markets.get(market)) else []

    def _track(self, paper: PaperOrder, bids: tuple[Decimal, Decimal], book: TradedBook) -> None:
        if paper.queue:
            paper.queue.observe(*bids, self._context.now_us())
        else:
            paper.queue = QueuePosition(*bids, book.event_ms, self._context.now_us())

    def _rest(self, paper: PaperOrder, since_us: int) -> None:
        self.markets[paper.order.market].rest(paper, next(self._numbers))
        paper.rests_since_us = since_us
        self.on_orders_changed(paper.order.market)
        self._schedule_end(paper)

    def _schedule_end(self, paper: PaperOrder) -> None:
        """At its expiry, or when the venue clears the book, as it does at the start of a game."""
        self._unschedule_end(paper)
        ends: list[tuple[int, _Step]] = []
        if paper.order.expires_ms is not None:
            ends.append(((paper.order.expires_ms - GTD_EARLY_MS) * 1000, "expire"))
        clears_at_ms = self.markets[paper.order.market].clears_at_ms
        if clears_at_ms is not None and clears_at_ms * 1000 > paper.rests_since_us:
            ends.append((clears_at_ms * 1000, "clear"))
        if ends:
            paper.scheduled_end = self._schedule(*min(ends), paper)

    def _unschedule_end(self, paper: PaperOrder) -> None:
        if paper.scheduled_end and self._steps.pop(paper.scheduled_end, None):
            self._find_due()

    def _fill_as_maker(self, paper: PaperOrder, shares: Decimal) -> None:
        if shares:
            self._fill(paper, paper.order.price, shares, ZERO, maker=True)
            if not paper.remaining:
                self._end(paper, "filled")

    def _fill(self, paper: PaperOrder, price: Decimal, size: Decimal, fee: Decimal, *, maker: bool) -> None:
        paper.filled += size
        name = f"{paper.order.id}/{spell(paper.filled)}"
        self._report(FillReport(paper.order.id, name, "confirmed", price, size, fee, maker))

    def _find(self, order: Order) -> PaperOrder | None:
        return orders.by_id.get(order.id) if (orders := self.markets.get(order.market)) else None

    def _add(self, order: Order, record: Market) -> PaperOrder:
        if order.market not in self.markets:
            self.markets[order.market] = MarketOrders()
        if record.clears_at_ms is not None:  # a basket's record of its market does not say
            self.note_record(record)
        paper = self.markets[order.market].by_id[order.id] = PaperOrder(order, record, order.filled)
        return paper

    def _end(self, paper: PaperOrder, state: OrderState, reason: str | None = None) -> None:
        orders = self.markets[paper.order.market]
        orders.remove(paper)
        if not orders.by_id:
            del self.markets[paper.order.market]
        self._unschedule_end(paper)
        self.on_orders_changed(paper.order.market)
        self._report(StateChanged(paper.order.id, state, reason))

    def _schedule(self, at_us: int, step: _Step, paper: PaperOrder) -> tuple[int, int]:
        key = at_us, next(self._numbers)
        self._steps[key] = step, paper
        self.due_us = min(self.due_us, at_us)
        return key

    def _find_due(self) -> None:
        self.due_us = self._steps.peekitem(0)[0][0] if self._steps else NEVER


def _walk(asks: Iterator[Offer], shares: Decimal) -> list[Offer]:
    """What buying that many shares takes from each level, best first."""
    taken = []
    for price, size in asks:
        if shares:
            taken.append((price, min(size, shares)))
            shares -= taken[-1][1]
    return taken


def _spend(asks: Iterator[Offer], amount: Decimal, tick: Decimal) -> tuple[list[Offer], bool]:
    """What the amount buys, and whether the asks were enough for it."""
    taken: list[Offer] = []
    for price, size in asks:
        if size * price >= amount:
            last = shares_for(amount, price, tick)
            if last:
                taken.append((price, last))
            return taken, True
        taken.append((price, size))
        amount -= size * price
    return taken, False
