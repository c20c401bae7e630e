"""The executor that fills on paper, against live or recorded books."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from heapq import heappop, heappush
from itertools import count
from typing import Final

from polybus.book import spell
from polybus.book.money import ZERO, Offer, exact, total
from polybus.exchange.executor import Matched, Reporter, Signed, StateChanged
from polybus.strategy.engine import NEVER
from polybus.trading.liquidity import Liquidity
from polybus.trading.manager import NOT_LIVE, TIMED_OUT, TradedBook, TradingContext
from polybus.trading.queue_position import QueuePosition
from polybus.trading.rules import GTD_EARLY_MS, IMMEDIATE, MIN_MARKETABLE_BUY, shares_for, taker_fee
from polybus.wire.accounts import Order, OrderState
from polybus.wire.books import LIVE, Trade
from polybus.wire.market import Market

NO_LIQUIDITY: Final = "no_liquidity"


@dataclass(eq=False)
class _PaperOrder:
    """In terms of a purchase: to sell one outcome at p is to buy the other at 1 - p."""

    order: Order
    record: Market
    filled: Decimal
    queue: QueuePosition | None = None
    resting: bool = False
    delayed: bool = False
    cancel_arrived: bool = False

    @property
    def limit(self) -> Decimal:
        return self.own_price(self.order.price)

    @property
    def remaining(self) -> Decimal:
        return self.order.size - self.filled

    def own_price(self, price: Decimal) -> Decimal:
        """Converts either way between the order's own terms and those of a purchase."""
        return price if self.order.side == "BUY" else 1 - price

    def bought(self, book: TradedBook) -> str:
        token = self.order.token
        return token if self.order.side == "BUY" else next((each for each in book.books if each != token), token)

    def asks(self, book: TradedBook) -> list[Offer]:
        """Those within its limit, best first."""
        levels, price = book.books[self.order.token], spell(self.order.price)
        if self.order.side == "BUY":
            within = [level for level in levels.ask_levels() if level[0] <= price] if levels.best_ask <= price else []
        else:
            within = [level for level in levels.bid_levels() if level[0] >= price] if levels.best_bid >= price else []
        return [(self.own_price(Decimal(each)), Decimal(size)) for each, size in within if "0" < each < "1"]

    def bids(self, book: TradedBook) -> tuple[Decimal, Decimal]:
        """The size on its own side at its price, and at better prices."""
        levels, price = book.books[self.order.token], spell(self.order.price)
        if self.order.side == "BUY":
            side = levels.bids
            better = [size for each, size in side.items() if each > price] if levels.best_bid > price else []
        else:
            side = levels.asks
            better = [size for each, size in side.items() if each < price] if levels.best_ask < price else []
        return Decimal(side.get(price, 0)), total(better)


class PaperExecutor:
    """Orders and cancels reach the book after `latency_ms`. Give it each change and trade of its `markets`."""

    def __init__(self, latency_ms: int, context: TradingContext, liquidity: Liquidity, report: Reporter) -> None:
        self._latency_us, self._context, self._liquidity, self._report = latency_ms * 1000, context, liquidity, report
        self.markets: dict[str, dict[str, _PaperOrder]] = {}
        """Its orders, by market and id."""
        self._steps: list[tuple[int, int, str, _PaperOrder]] = []
        self._numbers = count()

    @property
    def due_us(self) -> int:
        return self._steps[0][0] if self._steps else NEVER

    def refusal(self, record: Market, source: str) -> str | None:
        return None

    def prepare(self, order: Order, record: Market) -> bool:
        return True

    def submit(self, order: Order, record: Market, signed: Signed | None) -> None:
        self._schedule(self._context.now_us() + self._latency_us, "arrive", self._add(order, record))

    def cancel(self, orders: Sequence[Order]) -> None:
        for order in orders:
            if paper := self.markets.get(order.market, {}).get(order.id):
                self._schedule(self._context.now_us() + self._latency_us, "cancel", paper)

    def reconcile(self, orders: Sequence[tuple[Order, Market]]) -> None:
        """A resting order loses its place in the queue. One that was on its way never arrives."""
        for order, record in orders:
            if order.state == "sent":
                self._report(StateChanged(order.id, "rejected", TIMED_OUT))
            else:
                self._rest(self._add(order, record))

    @exact
    def advance(self) -> None:
        while self.due_us <= self._context.now_us():
            _, _, step, paper = heappop(self._steps)
            if paper.order.id not in self.markets.get(paper.order.market, ()):
                continue
            if step == "arrive":
                self._arrive(paper)
            elif step == "expire":
                self._end(paper, "expired")
            elif paper.resting:
                self._end(paper, "cancelled")
            else:
                paper.cancel_arrived = True

    @exact
    def observe(self, market: str, book: TradedBook) -> None:
        """A book that crosses a resting order fills it, by the crossing size and at the order's price."""
        self._liquidity.observe(market, book)
        for paper in self._resting(market, book):
            self._track(paper, book)
            if asks := paper.asks(book):
                taken = _walk(self._liquidity.left(market, paper.bought(book), asks), paper.remaining)
                self._liquidity.use(market, paper.bought(book), taken)
                self._fill_as_maker(paper, total(size for _, size in taken))

    @exact
    def traded(self, trade: Trade) -> None:
        book = self._context.book(trade.market)
        if book is None or trade.size is None or trade.side not in ("BUY", "SELL"):
            return
        price, size = Decimal(trade.price), Decimal(trade.size)
        for paper in self._resting(trade.market, book):
            same_token = trade.token == paper.bought(book)
            sold_to_it = same_token == (trade.side == "SELL") and (price if same_token else 1 - price) <= paper.limit
            if sold_to_it and paper.queue:
                shares = min(paper.remaining, paper.queue.reach(size, trade.event_ms, self._context.now_us()))
                self._fill_as_maker(paper, shares)
                size -= shares

    def _arrive(self, paper: _PaperOrder) -> None:
        order, book = paper.order, self._context.book(paper.order.market)
        if book is None or book.status != LIVE or order.token not in book.books:
            return self._end(paper, "rejected", NOT_LIVE)
        self._liquidity.observe(order.market, book)
        asks, own_ask = paper.asks(book), self._own_ask(paper, book)
        if asks or own_ask is not None:
            if order.post_only:
                return self._end(paper, "rejected", "crosses_book")
            if order.side == "BUY" and (order.amount or order.size * order.price) < MIN_MARKETABLE_BUY:
                return self._end(paper, "rejected", "min_amount")
            if paper.record.taker_delay_ms and not paper.delayed:
                paper.delayed = True
                return self._schedule(self._context.now_us() + paper.record.taker_delay_ms * 1000, "arrive", paper)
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
        self._rest(paper)
        self._track(paper, book)
        return self._report(StateChanged(order.id, "open"))

    def _take(self, paper: _PaperOrder, book: TradedBook, asks: Iterator[Offer]) -> bool:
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

    def _own_ask(self, paper: _PaperOrder, book: TradedBook) -> Decimal | None:
        """The best price within its limit at which it would meet an order of the same account."""
        others = (each for each in self._resting(paper.order.market, book) if each.order.account == paper.order.account)
        prices = (1 - each.limit for each in others if each.bought(book) != paper.bought(book))
        return min((price for price in prices if price <= paper.limit), default=None)

    def _resting(self, market: str, book: TradedBook) -> list[_PaperOrder]:
        """In order of price, then of arrival. None while the book is not live."""
        orders = self.markets.get(market, {}).values() if book.status == LIVE else ()
        resting = (paper for paper in orders if paper.resting and paper.order.token in book.books)
        return sorted(resting, key=lambda paper: -paper.limit)

    def _track(self, paper: _PaperOrder, book: TradedBook) -> None:
        if paper.queue:
            paper.queue.observe(*paper.bids(book), self._context.now_us())
        else:
            paper.queue = QueuePosition(*paper.bids(book), book.event_ms, self._context.now_us())

    def _rest(self, paper: _PaperOrder) -> None:
        paper.resting = True
        orders = self.markets[paper.order.market]
        orders[paper.order.id] = orders.pop(paper.order.id)
        if paper.order.expires_ms is not None:
            self._schedule((paper.order.expires_ms - GTD_EARLY_MS) * 1000, "expire", paper)

    def _fill_as_maker(self, paper: _PaperOrder, shares: Decimal) -> None:
        if shares:
            self._fill(paper, paper.order.price, shares, ZERO, maker=True)
            if not paper.remaining:
                self._end(paper, "filled")

    def _fill(self, paper: _PaperOrder, price: Decimal, size: Decimal, fee: Decimal, *, maker: bool) -> None:
        paper.filled += size
        self._report(Matched(paper.order.id, f"{paper.order.id}/{spell(paper.filled)}", price, size, fee, maker))

    def _add(self, order: Order, record: Market) -> _PaperOrder:
        paper = self.markets.setdefault(order.market, {})[order.id] = _PaperOrder(order, record, order.filled)
        return paper

    def _end(self, paper: _PaperOrder, state: OrderState, reason: str | None = None) -> None:
        orders = self.markets[paper.order.market]
        del orders[paper.order.id]
        if not orders:
            del self.markets[paper.order.market]
        self._report(StateChanged(paper.order.id, state, reason))

    def _schedule(self, at_us: int, step: str, paper: _PaperOrder) -> None:
        heappush(self._steps, (at_us, next(self._numbers), step, paper))


def _walk(asks: Iterator[Offer], shares: Decimal) -> list[Offer]:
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
            return [*taken, (price, last)] if last else taken, True
        taken.append((price, size))
        amount -= size * price
    return taken, False
