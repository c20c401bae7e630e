"""A bot's account on the trader: placing and cancelling orders, and what has come of them."""

import asyncio
import contextlib
import logging
from decimal import Decimal, InvalidOperation
from itertools import count
from typing import Any, TypedDict, Unpack

import msgspec

from polybus.client.requests import FAILURES, ask, ask_once, typed_handler
from polybus.client.streams import Streams
from polybus.client.timeline import ClientTimeline
from polybus.client.views import Gap, MarketBook, OutcomeBook
from polybus.wire import accounts
from polybus.wire.accounts import (
    AccountReport,
    Accounts,
    AccountsRequest,
    AccountUpdate,
    Cancelling,
    CancelOrders,
    Mode,
    OpenAccount,
    Order,
    PlaceOrder,
    Side,
    TimeInForce,
)

SEND_WITHIN_US = 2_000_000
HEARTBEAT_SECS = 1.25

Number = Decimal | int | str | float
"""A float counts as the digits that it prints as."""

log = logging.getLogger("polybus.client")


class OrderOptions(TypedDict, total=False):
    time_in_force: TimeInForce
    post_only: bool
    expires_ms: int
    client_id: str


def as_decimal(name: str, value: Number | None) -> Decimal | None:
    try:
        return None if value is None else Decimal(str(value))
    except InvalidOperation:
        raise ValueError(f"{name} must be a number, not {value!r}") from None


class Account:
    """Made by `Client.account`. Its orders, positions and cash follow the trader's messages, between `await`s."""

    mode: Mode
    cash: Decimal
    realised: Decimal

    def __init__(self, timeline: ClientTimeline, opening: OpenAccount, timeout: float) -> None:
        self.name = opening.account
        self.streams = Streams[object]()
        """They get each `Order`, `Fill` and `Payout`, and a `Gap` where some may be missing."""
        self._timeline, self._opening, self._timeout = timeline, opening, timeout
        self._orders: dict[str, Order] = {}
        self._positions: dict[str, tuple[str, Decimal]] = {}  # market and size, by token
        self._seq = 0
        self._held: list[AccountUpdate] | None = []  # None while we have missed nothing
        self._unseen: set[str] = set()  # orders being placed, of which no message has come
        self._ids = (f"{began:x}-{number}" for began in [timeline.now_us()] for number in count(1))
        self._missed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def open_orders(self, of: MarketBook | OutcomeBook | None = None) -> list[Order]:
        """Those that may yet fill, oldest first: all, or those in one market or outcome."""
        if isinstance(of, OutcomeBook):
            return [order for order in self._orders.values() if order.token == of.token]
        return [order for order in self._orders.values() if of is None or order.market == of.market]

    def position(self, outcome: OutcomeBook | str) -> Decimal:
        """The shares held of an outcome or a token."""
        held = self._positions.get(outcome.token if isinstance(outcome, OutcomeBook) else outcome)
        return held[1] if held else Decimal(0)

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
        return await self._place(outcome, "BUY", price, size, amount, options)

    async def sell(
        self, outcome: OutcomeBook, *, price: Number, size: Number, **options: Unpack[OrderOptions]
    ) -> Order:
        """Like `buy`. Only shares that are held can be sold."""
        return await self._place(outcome, "SELL", price, size, None, options)

    async def cancel(self, order: Order | str) -> None:
        """It stays among the open orders, and can still fill, until the cancel has reached the book."""
        client_id = order.client_id if isinstance(order, Order) else order
        await self._ask(accounts.CANCEL, CancelOrders(account=self.name, client_id=client_id), Cancelling)

    async def cancel_all(self, market: MarketBook | None = None) -> None:
        request = CancelOrders(account=self.name, market=market.market if market else None)
        await self._ask(accounts.CANCEL, request, Cancelling)

    async def report(self, fills: int = 20) -> AccountReport:
        """Cash, profit, positions with their marks, open orders, and up to 200 of the latest fills."""
        found: Accounts = await self._ask(
            accounts.GET_ACCOUNTS, AccountsRequest(account=self.name, fills=fills), Accounts
        )
        return found.accounts[0]

    async def open(self) -> None:
        msgspec.convert(msgspec.to_builtins(self._opening), OpenAccount)  # the name is about to stand in a subject
        subject, receive = accounts.account_subject(self.name), typed_handler(AccountUpdate, self._take)
        self._subscription = self._timeline.subscribe(subject, receive, lambda reason: self._missed.set())
        try:
            self._adopt(await self._ask(accounts.OPEN_ACCOUNT, self._opening, AccountReport))
        except BaseException:
            self._timeline.unsubscribe(self._subscription)
            raise
        self._task = asyncio.create_task(self._keep_alive())

    async def close(self) -> None:
        """Cancel its resting orders, unless it was opened to keep them."""
        if task := self._task:
            self._task = None
            task.cancel()
            self._timeline.unsubscribe(self._subscription)
            if self._orders and self._opening.cancel_after_secs is not None:
                with contextlib.suppress(*FAILURES):  # the trader does so itself before long
                    await ask_once(self._timeline, accounts.CANCEL, CancelOrders(account=self.name), Cancelling, 1)

    async def _ask(self, subject: str, body: object, reply: Any) -> Any:
        return await ask(self._timeline, subject, body, reply, self._timeout)

    async def _place(
        self, outcome: OutcomeBook, side: Side, price: Number, size: Number | None, amount: Number | None, options: Any
    ) -> Order:
        book, numbers = outcome.market, {"price": price, "size": size, "amount": amount}
        fields = {name: as_decimal(name, value) for name, value in numbers.items()} | options
        fields |= {"client_id": options.get("client_id") or next(self._ids), "source": book.source or None}
        fields |= {"send_by_us": self._timeline.now_us() + SEND_WITHIN_US}
        request = PlaceOrder(account=self.name, market=book.market, token=outcome.token, side=side, **fields)
        self._unseen.add(request.client_id)
        try:
            order: Order = await self._ask(accounts.PLACE, request, Order)
            if order.client_id in self._unseen and order.is_open and order.client_id not in self._orders:
                self._orders[order.client_id] = order
                self._missed.set()
        finally:
            self._unseen.discard(request.client_id)
        return order

    def _take(self, update: AccountUpdate) -> None:
        if self._held is None and update.seq != self._seq + 1:
            self._held = []
            self._missed.set()
        if self._held is not None:
            return self._held.append(update)
        self._seq, self.cash, self.realised = update.seq, update.cash, update.realised
        if order := update.order:
            self._unseen.discard(order.client_id)
            self._orders[order.client_id] = order
            if not order.is_open:
                del self._orders[order.client_id]
        if position := update.position:
            self._positions[position.token] = position.market, position.size
        paid = update.payout and update.payout.market
        self._positions = {token: held for token, held in self._positions.items() if held[1] and held[0] != paid}
        for item in filter(None, (update.fill, update.order, update.payout)):
            self.streams.put(item)
        return None

    async def _keep_alive(self) -> None:
        """Each repeat of the opening is a heartbeat, and its reply shows whether a message was lost."""
        secs = min(HEARTBEAT_SECS, (self._opening.cancel_after_secs or 60) / 4)
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(secs):
                    await self._missed.wait()
            missed, before = self._missed.is_set() or self._held is not None, self._seq
            self._missed.clear()
            try:
                report = await ask_once(self._timeline, accounts.OPEN_ACCOUNT, self._opening, AccountReport, secs)
                if missed or not before <= report.seq <= self._seq:
                    self._held = self._held or []
                    self._adopt(await self.report(fills=200), self._seq)
            except FAILURES as error:
                log.debug("the trader does not answer for %s: %s", self.name, error)

    def _adopt(self, report: AccountReport, seen: int | None = None) -> None:
        """Take the account as it stands. After `seen`, say what the streams have missed as far as that is known."""
        held, self._held = self._held or [], None
        while seen is not None and held and held[0].seq <= seen + 1 <= report.seq:
            if (update := held.pop(0)).seq > seen:
                self._take(update)
                seen += 1
        if seen is not None and seen != report.seq:
            self.streams.put(Gap("account"))
            changed = [order for order in report.orders if order != self._orders.get(order.client_id)]
            for item in (*(fill for fill in reversed(report.fills) if fill.seq > seen), *changed):
                self.streams.put(item)
        self._seq, self.mode, self.cash, self.realised = report.seq, report.mode, report.cash, report.realised
        self._orders = {order.client_id: order for order in report.orders}
        self._positions = {each.token: (each.market, each.size) for each in report.positions}
        for update in held:
            if update.seq > report.seq:
                self._take(update)
