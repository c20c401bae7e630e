"""Paper orders, and those of one market in order of priority."""

from dataclasses import dataclass
from decimal import Decimal

from sortedcontainers import SortedDict, SortedList

from polybus.book import spell
from polybus.book.money import Offer, total
from polybus.trading.core.context import TradedBook
from polybus.trading.paper.queue_position import QueuePosition
from polybus.wire.accounts import Order
from polybus.wire.books import LIVE
from polybus.wire.market import Market


@dataclass(eq=False)
class PaperOrder:
    """In terms of a purchase: to sell one outcome at p is to buy the other at 1 - p."""

    order: Order
    record: Market
    filled: Decimal
    queue: QueuePosition | None = None
    rank: tuple[Decimal, int] | None = None
    """While it rests: its place among its market's orders."""
    rests_since_us: int = 0
    scheduled_end: tuple[int, int] | None = None
    """The key of the step at which it expires or is cleared."""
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


class MarketOrders:
    """Adding or removing one costs about the same however many there are."""

    def __init__(self) -> None:
        self.by_id: dict[str, PaperOrder] = {}
        self.clears_at_ms: int | None = None
        self._resting: SortedDict[tuple[Decimal, int], PaperOrder] = SortedDict()
        self._limits: dict[tuple[str, str, str], SortedList[Decimal]] = {}  # by account, token and side

    def rest(self, paper: PaperOrder, arrival: int) -> None:
        paper.rank = -paper.limit, arrival
        self._resting[paper.rank] = paper
        self._limits.setdefault(_direction(paper), SortedList()).add(paper.limit)

    def remove(self, paper: PaperOrder) -> None:
        del self.by_id[paper.order.id]
        if paper.rank:
            del self._resting[paper.rank]
            self._limits[_direction(paper)].remove(paper.limit)

    def resting(self, book: TradedBook) -> list[PaperOrder]:
        """In order of price, then of arrival. None while the book is not live."""
        orders = self._resting.values() if book.status == LIVE else ()
        return [paper for paper in orders if paper.order.token in book.books]

    def own_ask(self, paper: PaperOrder, book: TradedBook) -> Decimal | None:
        """The best price within its limit at which it would meet an order of the same account."""
        account, bought = paper.order.account, paper.bought(book)
        opposite = ((account, token, "SELL" if token == bought else "BUY") for token in book.books)
        prices = (1 - limits[-1] for direction in opposite if (limits := self._limits.get(direction)))
        return min((price for price in prices if price <= paper.limit), default=None)


def _direction(paper: PaperOrder) -> tuple[str, str, str]:
    return paper.order.account, paper.order.token, paper.order.side
