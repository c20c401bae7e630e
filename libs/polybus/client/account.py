"""A bot's account on the trader: placing and cancelling orders, and what has come of them."""

import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from itertools import count
from typing import Unpack

from msgspec.structs import asdict

from polybus.client.account_link import AccountLink
from polybus.client.orders import Ask, Bid, NewOrder, Number, OrderOptions
from polybus.client.timeline import ClientTimeline
from polybus.client.views import MarketBook, OutcomeBook
from polybus.wire import accounts
from polybus.wire.accounts import (
    AccountReport,
    Accounts,
    AccountsRequest,
    Cancelling,
    CancelOrders,
    Mode,
    Order,
    PlaceBatch,
    Placed,
    PlaceOrder,
    Session,
)
from polybus.wire.errors import RequestError

SEND_WITHIN_US = 2_000_000

_TOKEN = re.compile(r"[0-9]{40,78}")


class Account:
    """Made by `Client.account`. Its orders, positions and cash follow the trader's messages, between `await`s."""

    def __init__(self, timeline: ClientTimeline, link: AccountLink, is_followed: Callable[[str], bool]) -> None:
        """`is_followed` says whether a token belongs to a market of one of the client's feeds."""
        self.name = link.name
        self.streams = link.streams
        """They get each `Order`, `Fill` and `Payout`, and a `Gap` where some may be missing."""
        self._timeline, self._link, self._state, self._is_followed = timeline, link, link.state, is_followed
        self._ids = (f"{began:x}-{number}" for began in [timeline.now_us()] for number in count(1))

    @property
    def mode(self) -> Mode:
        """`paper` or `live`."""
        return self._state.report.mode

    @property
    def budget(self) -> Decimal:
        """The money that the account was given."""
        return self._state.report.budget

    @property
    def cash(self) -> Decimal:
        """The budget, plus what the account has received, less what it has paid."""
        return self._state.cash

    @property
    def realised(self) -> Decimal:
        """The profit on shares that were sold or paid, after fees."""
        return self._state.realised

    def open_orders(self, of: MarketBook | OutcomeBook | None = None) -> list[Order]:
        """Those that may yet fill, oldest first: all, or those in one market or outcome."""
        orders = self._state.orders.values()
        if isinstance(of, OutcomeBook):
            return [order for order in orders if order.token == of.token]
        if isinstance(of, MarketBook):
            return [order for order in orders if order.market == of.market]
        if of is not None:
            raise TypeError(f'open_orders takes a book or an outcome, such as book["Yes"], and not {of!r:.80}')
        return list(orders)

    def position(self, outcome: OutcomeBook | str) -> Decimal:
        """The shares held of an outcome, such as `book["Yes"]`, or of a token. Anything else is an error."""
        token = outcome.token if isinstance(outcome, OutcomeBook) else outcome
        remedy = 'position takes an outcome, such as book["Yes"], or a token'
        if not isinstance(token, str):
            raise TypeError(f"{remedy}, and not {outcome!r:.80}")
        if held := self._state.positions.get(token):
            return held.size
        if isinstance(outcome, str) and not (_TOKEN.fullmatch(token) or self._is_followed(token)):
            raise ValueError(f"{remedy}, and {token!r:.80} is no token of a market that is followed")
        return Decimal(0)

    async def buy(
        self,
        outcome: OutcomeBook,
        *,
        price: Number,
        size: Number | None = None,
        amount: Number | None = None,
        **options: Unpack[OrderOptions],
    ) -> Order:
        """Returns once the order is stored. Raises `RequestError` if it is refused, with the cause as `code`."""
        [order] = await self.place([Bid(outcome, price, size, amount=amount, **options)])
        return order

    async def sell(
        self, outcome: OutcomeBook, *, price: Number, size: Number, **options: Unpack[OrderOptions]
    ) -> Order:
        """Like `buy`. Only shares that are held can be sold, and live ones only once their purchase is confirmed."""
        [order] = await self.place([Ask(outcome, price, size, **options)])
        return order

    async def place(self, orders: Iterable[NewOrder]) -> list[Order]:
        """Place up to 40 orders, in any markets. They pass the checks together, or `RequestError` refuses them all.

            await account.place([Bid(book["Yes"], "0.44", 20), Bid(book["No"], "0.54", 20)])

        Each order then meets the book by itself, so one can fill and another be rejected.
        """
        session = self._session()
        terms = [order.terms(order.client_id or next(self._ids)) for order in orders]
        if not terms:
            return []
        send_by_us, names = self._timeline.now_us() + SEND_WITHIN_US, {each.client_id for each in terms}
        self._link.placing |= names
        try:
            if len(terms) == 1:
                request = PlaceOrder(account=self.name, session=session, send_by_us=send_by_us, **asdict(terms[0]))
                placed: list[Order] = [await self._link.ask(accounts.PLACE, request, Order)]
            else:
                batch = PlaceBatch(account=self.name, orders=terms, session=session, send_by_us=send_by_us)
                placed = (await self._link.ask(accounts.PLACE_BATCH, batch, Placed)).orders
            for order in placed:  # its message comes before the reply, unless it was lost
                if (
                    order.client_id in self._link.placing
                    and order.is_open
                    and order.client_id not in self._state.orders
                ):
                    self._state.orders[order.client_id] = order
                    self._link.check()
        finally:
            self._link.placing -= names
        return placed

    async def cancel(self, order: Order | str) -> None:
        """It stays among the open orders, with `cancel_requested`, and can fill until the cancel reaches the book."""
        if not isinstance(order, Order | str):
            raise TypeError(f"cancel takes an order or its client_id, and not {order!r:.80}")
        if isinstance(order, Order) and order.account != self.name:
            raise ValueError(f"{order.id} is not an order of {self.name}")
        client_id = order.client_id if isinstance(order, Order) else order
        await self._cancel(CancelOrders(account=self.name, client_id=client_id, session=self._session()))

    async def cancel_all(self, market: MarketBook | None = None) -> None:
        """Cancel the account's orders in one market or in all, whichever program placed them."""
        if not isinstance(market, MarketBook | None):
            raise TypeError(f"cancel_all takes a market's book, and not {market!r:.80}")
        name = market.market if market else None
        await self._cancel(CancelOrders(account=self.name, market=name, session=self._session()))

    async def report(self, fills: int = 20) -> AccountReport:
        """Cash, profit, limits, positions with their marks, open orders, and up to 200 of the latest fills."""
        request = AccountsRequest(account=self.name, fills=fills)
        found: Accounts = await self._link.ask(accounts.GET_ACCOUNTS, request, Accounts)
        return found.accounts[0]

    async def _cancel(self, request: CancelOrders) -> None:
        await self._link.ask(accounts.CANCEL, request, Cancelling)

    def _session(self) -> Session:
        if self._link.session is None:
            raise RequestError("read_only", f"{self.name} was opened with read_only=True")
        return self._link.session
