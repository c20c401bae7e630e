"""Answers what bots ask about their accounts. The trader and a backtest differ only in their `RequestPort`."""

from collections.abc import Awaitable, Callable
from decimal import Decimal
from functools import partial
from typing import Any, Literal, Protocol

from msgspec.structs import replace

from polybus.runtime.bus.requests import parse_request
from polybus.trading.core.context import TradedBook, midpoint
from polybus.trading.core.limits import ROOM_CODES
from polybus.trading.limit_use import limit_use
from polybus.trading.refusals import MAX_LATEST
from polybus.trading.report import account_report
from polybus.trading.system import TradingSystem
from polybus.wire import accounts
from polybus.wire.accounts import (
    UNKNOWN_ACCOUNT,
    AccountReport,
    Accounts,
    AccountsRequest,
    Cancelling,
    CancelOrders,
    Conversion,
    Convert,
    OpenAccount,
    Order,
    PlaceBatch,
    Placed,
    PlaceOrder,
)
from polybus.wire.errors import RequestError
from polybus.wire.history import GET_HISTORY, HistoryPage, HistoryRequest
from polybus.wire.market import Market

RELEASE_SECS = 1.5
"""How long an order waits for the room that a cancelled one is about to give back."""

Answer = Callable[[TradingSystem, bytes], Awaitable[Any]]


class RequestPort(Protocol):
    """Each call raises `RequestError` if it cannot be done, or if `system` no longer acts by its end."""

    def book(self, market: str) -> TradedBook | None: ...
    async def join(self, system: TradingSystem, market: str) -> Market:
        """The record of a market, once its book has come or has failed to."""

    async def look_up(self, system: TradingSystem, market: str) -> Market: ...
    async def store(self, system: TradingSystem) -> None:
        """Wait until all that has been appended is stored."""

    async def wait_for(self, system: TradingSystem, done: Callable[[], bool], secs: float) -> None: ...
    async def read_history(self, system: TradingSystem, request: HistoryRequest) -> HistoryPage:
        """It includes all that has been announced."""

    async def history_has(self, account: str) -> bool: ...


class AccountRequests:
    def __init__(self, port: RequestPort) -> None:
        self._port = port
        self.answers: dict[str, Answer] = {
            accounts.OPEN_ACCOUNT: self._open,
            accounts.PLACE: self._place_one,
            accounts.PLACE_BATCH: self._place_batch,
            accounts.CANCEL: self._cancel,
            accounts.MERGE: partial(self._convert, "merge"),
            accounts.SPLIT: partial(self._convert, "split"),
            accounts.GET_ACCOUNTS: self._accounts,
            GET_HISTORY: self._history,
        }

    def report(self, system: TradingSystem, account: str, fills: int = 0) -> AccountReport:
        return account_report(system.engine_of(account), account, self._mark, fills)

    async def _open(self, system: TradingSystem, payload: bytes) -> AccountReport:
        request = parse_request(payload, OpenAccount)
        note = system.open_account(request)
        report = replace(self.report(system, request.account), note=note)
        await self._port.store(system)
        return report

    async def _place_one(self, system: TradingSystem, payload: bytes) -> Order:
        [order] = await self._place(system, parse_request(payload, PlaceOrder).as_batch())
        return order

    async def _place_batch(self, system: TradingSystem, payload: bytes) -> Placed:
        return Placed(await self._place(system, parse_request(payload, PlaceBatch)))

    async def _place(self, system: TradingSystem, batch: PlaceBatch) -> list[Order]:
        try:
            if (orders := system.bots_engine(batch.account).repeat_of(batch)) is None:
                names = dict.fromkeys(terms.market for terms in batch.orders)
                by_name = {name: await self._port.join(system, name) for name in names}
                records = [by_name[terms.market] for terms in batch.orders]
                orders = await self._place_when_room(system, batch, records)
        except RequestError as error:
            _note_refusal(system, batch.account, "order" if len(batch.orders) == 1 else "batch", error)
            raise
        await self._port.store(system)
        return orders

    async def _place_when_room(self, system: TradingSystem, batch: PlaceBatch, records: list[Market]) -> list[Order]:
        engine = system.bots_engine(batch.account)
        try:
            return engine.place(batch, records)
        except RequestError as refusal:
            releasing = engine.about_to_be_released() if refusal.code in ROOM_CODES else []
            if not releasing:
                raise
        await self._port.wait_for(system, lambda: not any(kept.is_reserved for kept in releasing), RELEASE_SECS)
        return engine.place(batch, records)

    async def _cancel(self, system: TradingSystem, payload: bytes) -> Cancelling:
        """It does not wait for storage, nor for the catalogue if the market is given by an order's own id for it."""
        request = parse_request(payload, CancelOrders)
        engine = system.bots_engine(request.account, to_cancel=True)
        orders = engine.ledger.open_orders(request.account).values()
        if request.market and not any(kept.order.market == request.market for kept in orders):
            request = replace(request, market=(await self._port.look_up(system, request.market)).market)
        cancelled = system.bots_engine(request.account, to_cancel=True).cancel(request)
        return Cancelling([order.client_id for order in cancelled])

    async def _convert(self, kind: Literal["merge", "split"], system: TradingSystem, payload: bytes) -> Conversion:
        request = parse_request(payload, Convert)
        try:
            if (conversion := system.bots_engine(request.account).converter.repeat_of(kind, request)) is None:
                record = await self._port.look_up(system, request.market)
                conversion = system.bots_engine(request.account).convert(kind, request, record)
        except RequestError as error:
            _note_refusal(system, request.account, kind, error)
            raise
        await self._port.store(system)
        return conversion

    async def _accounts(self, system: TradingSystem, payload: bytes) -> Accounts:
        request = parse_request(payload, AccountsRequest)
        everyone = (name for ledger in system.ledgers.of.values() for name in ledger.state.accounts)
        names = [request.account] if request.account else everyone
        reply = Accounts([self.report(system, name, request.fills) for name in names])
        modes = {report.mode for report in reply.accounts}
        of_mode = {mode: limit_use(system.engines[mode]) for mode in modes}
        for report in reply.accounts:
            report.limit_use = limit_use(system.engines[report.mode], report.account) + of_mode[report.mode]
            report.refusals = system.refusals.counts(report.account)
            report.latest_refusals = system.refusals.latest(report.account, MAX_LATEST if request.account else 1)
        await self._port.store(system)
        return reply

    async def _history(self, system: TradingSystem, payload: bytes) -> HistoryPage:
        request = parse_request(payload, HistoryRequest)
        name = request.account
        mode = system.ledgers.mode_of(name) if name else None
        if name and mode and request.after_seq is not None:  # an earlier account of that name had the same numbers
            opened_us = system.ledgers.of[mode].state.accounts[name].opened_us
            request = replace(request, from_us=max(request.from_us or 0, opened_us))
        page = await self._port.read_history(system, request)
        if name and not (mode or page.rows or await self._port.history_has(name)):
            raise RequestError(UNKNOWN_ACCOUNT, f"there is no account {name}, and the history has none")
        return page

    def _mark(self, market: str, token: str) -> Decimal | None:
        return midpoint(self._port.book(market), token)


def _note_refusal(system: TradingSystem, account: str, request: str, error: RequestError) -> None:
    if system.ledgers.mode_of(account) is not None:
        system.refusals.note(account, "refused", request, error.code, str(error), system.context.now_us())
