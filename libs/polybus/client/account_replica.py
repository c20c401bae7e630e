"""A bot's copy of its account, which follows the trader's numbered messages."""

from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal

from polybus.client.views import Gap
from polybus.wire.accounts import AccountPosition, AccountReport, AccountUpdate, Conversion, Fill, Order, Payout
from polybus.wire.history import ConversionRow, FillRow, PayoutRow, Row

Booking = Fill | Payout | Conversion
"""What the history keeps, and so what can be recovered after a gap."""
News = Order | Booking | Gap


def announced_in(rows: Iterable[Row]) -> list[Booking]:
    """The messages that these rows of the history were announced by, in their order."""
    found: list[Booking] = []
    for row in rows:
        if isinstance(row, FillRow):
            # A fill's messages alternate: it is booked, taken back, and booked again.
            for turn, seq in enumerate(row.seqs):
                found.append(row.as_fill(seq, row.at_us, reversed=turn % 2 == 1))
        elif isinstance(row, PayoutRow):
            found.append(row.as_payout())
        elif isinstance(row, ConversionRow):
            found.append(row.conversion)
    return sorted(found, key=lambda each: each.seq)


class AccountReplica:
    """It applies messages in the order of their `seq`. After a missed one, it holds the rest back until `adopt`."""

    def __init__(self, on_news: Callable[[News], None], on_missed: Callable[[], None]) -> None:
        self._on_news, self._on_missed = on_news, on_missed
        self.report: AccountReport
        """The latest that was taken. The attributes below are newer."""
        self.cash = self.realised = self.due = Decimal(0)
        self.seq = 0
        self.orders: dict[str, Order] = {}
        """The open ones, by `client_id`."""
        self._by_market: dict[str, list[Order]] | None = None
        self.may_fill: dict[str, Order] = {}
        """Those that have ended, of which a fill could still be reported."""
        self.conversions: dict[str, Conversion] = {}
        """The open ones, by `client_id`."""
        self.on_change: Callable[[], None] = lambda: None
        self.positions: dict[str, AccountPosition] = {}
        """By token."""
        self._held: list[AccountUpdate] | None = []  # None while we have missed nothing

    @property
    def is_behind(self) -> bool:
        return self._held is not None

    def orders_in(self, market: str) -> Sequence[Order]:
        """The open ones, oldest first."""
        if self._by_market is None:
            self._by_market = {}
            for order in self.orders.values():
                self._by_market.setdefault(order.market, []).append(order)
        return self._by_market.get(market, ())

    def note_order(self, order: Order) -> None:
        self.orders[order.client_id], self._by_market = order, None
        self.may_fill.pop(order.client_id, None)
        if not order.is_open:
            del self.orders[order.client_id]

    def hold(self) -> None:
        """Keep further messages back until `adopt`."""
        self._held = self._held or []

    def take(self, update: AccountUpdate) -> None:
        if self._held is None and update.seq != self.seq + 1:
            self.hold()
            self._on_missed()
        if self._held is not None:
            self._held.append(update)
            return
        self.seq, self.cash, self.realised, self.due = update.seq, update.cash, update.realised, update.due
        if order := update.order:
            self.note_order(order)
        if update.released:
            self.may_fill.pop(update.released, None)
        if update.may_fill:
            self.may_fill[update.may_fill.client_id] = update.may_fill
        if conversion := update.conversion:
            self.conversions[conversion.client_id] = conversion
            if not conversion.is_open:
                del self.conversions[conversion.client_id]
        if payout := update.payout:
            self.positions = {token: each for token, each in self.positions.items() if each.market != payout.market}
        for position in filter(None, (update.position, *update.unpaid, *update.converted)):
            self.positions[position.token] = position
            if not position.size:
                del self.positions[position.token]
        for item in update.fill, update.order, update.payout, update.conversion:
            if item is not None:
                self._on_news(item)
        self.on_change()

    def note(self, report: AccountReport) -> None:
        """A report that has nothing we missed. A change of the budget moves the cash without a message."""
        self.report = report
        if report.seq == self.seq:
            self.cash = report.cash

    def adopt(self, report: AccountReport, missed: Sequence[Booking] | None = None) -> None:
        """Take the account as it stands. After the first time, give what may be `missed`."""
        held, self._held = self._held or [], None
        if missed is not None:
            self._catch_up(report, held, missed)
        self.report, self.seq = report, report.seq
        self.cash, self.realised, self.due = report.cash, report.realised, report.due
        self.orders = {order.client_id: order for order in report.orders}
        self._by_market = None
        self.may_fill = {order.client_id: order for order in report.may_fill}
        self.conversions = {each.client_id: each for each in report.conversions}
        self.positions = {each.token: each for each in report.positions}
        for update in held:
            if update.seq > report.seq:
                self.take(update)
        self.on_change()

    def _catch_up(self, report: AccountReport, held: list[AccountUpdate], missed: Sequence[Booking]) -> None:
        """Pass on what happened between our `seq` and the report's."""
        for update in held:
            if update.seq == self.seq + 1 and update.seq <= report.seq:
                self.take(update)
        if self.seq == report.seq:
            return
        bookings = [each for each in missed if self.seq < each.seq <= report.seq]
        orders = [each for each in report.orders if each != self.orders.get(each.client_id)]
        conversions = [each for each in report.conversions if each != self.conversions.get(each.client_id)]
        for item in (Gap("account"), *bookings, *orders, *conversions):
            self._on_news(item)
