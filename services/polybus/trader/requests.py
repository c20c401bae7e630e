"""Answers the trader's requests. A standby leaves them to the one that acts."""

from collections.abc import Awaitable, Callable
from decimal import Decimal
from functools import partial
from typing import Protocol, TypeVar

from msgspec.structs import replace

from polybus.runtime.bus.connection import Bus
from polybus.runtime.bus.requests import parse_request, serve
from polybus.runtime.log import Log
from polybus.trader.live import LiveVenue
from polybus.trader.markets import TradedMarkets
from polybus.trading.engine import TradingEngine
from polybus.trading.manager import TradingContext
from polybus.trading.report import account_report, accounts_report, ledger_report, midpoint
from polybus.wire import accounts, subjects
from polybus.wire.accounts import AccountsRequest, CancelOrders, OpenAccount, PlaceOrder
from polybus.wire.errors import NOT_READY, RequestError
from polybus.wire.live import GET_WALLET, SETTLE, SettleOrder
from polybus.wire.orders import GET_LEDGER, MAX_PAGE, HaltRequest, LedgerRequest

STORE_SECS = 3.0
HALT_STORE_SECS = 0.2
HALT_CONFIRM_SECS = 0.8
"""How long the reply to `halt` waits for the venue. The cancels are repeated after that too."""

T = TypeVar("T")
log = Log(__name__)


class ActingTrader(TradingContext, Protocol):
    syncs: int

    @property
    def engine(self) -> TradingEngine | None: ...
    async def wait_until(self, done: Callable[[], bool], secs: float) -> bool: ...


class TraderRequests:
    def __init__(self, trader: ActingTrader, markets: TradedMarkets, live: LiveVenue | None) -> None:
        self._trader, self._markets, self._live = trader, markets, live
        self._halts = 0

    def serve(self, bus: Bus) -> None:
        answers: dict[str, Callable[[TradingEngine, bytes], Awaitable[object]]] = {
            accounts.OPEN_ACCOUNT: self._open,
            accounts.PLACE: self._place,
            accounts.CANCEL: self._cancel,
            accounts.GET_ACCOUNTS: self._accounts,
            subjects.HALT: self._halt,
            subjects.RESUME: self._resume,
            GET_WALLET: self._wallet,
            SETTLE: self._settle,
            GET_LEDGER: partial(self._ledger, bus),
        }

        async def answer(subject: str, payload: bytes) -> object:
            engine = self._trader.engine
            return engine and await answers[subject](engine, payload)

        for subject in answers:
            serve(bus, subject, answer)

    async def _open(self, engine: TradingEngine, payload: bytes) -> object:
        request = parse_request(payload, OpenAccount)
        engine.open_account(request)
        return await self._once_stored(engine, account_report(engine.ledger, request.account, self._mark))

    async def _place(self, engine: TradingEngine, payload: bytes) -> object:
        request = parse_request(payload, PlaceOrder)
        if (order := engine.repeat_of(request)) is None:
            record = await self._markets.join(request.market)
            if self._trader.engine is not engine:
                raise RequestError(NOT_READY, "another trader is taking over")
            order = engine.place(request, record)
        return await self._once_stored(engine, order)

    async def _cancel(self, engine: TradingEngine, payload: bytes) -> object:
        return engine.cancel(parse_request(payload, CancelOrders))

    async def _accounts(self, engine: TradingEngine, payload: bytes) -> object:
        request = parse_request(payload, AccountsRequest)
        return await self._once_stored(engine, accounts_report(engine.ledger, request, self._mark))

    async def _ledger(self, bus: Bus, engine: TradingEngine, payload: bytes) -> object:
        request = parse_request(payload, LedgerRequest)
        if (risk := engine.manager.risk.get(request.mode)) is None:
            raise RequestError("live_disabled", "live trading is not turned on")
        return ledger_report(engine.ledger, risk, request, self._trader.now_us(), bus.max_payload)

    async def _halt(self, engine: TradingEngine, payload: bytes) -> object:
        reason = parse_request(payload, HaltRequest).reason
        log.warning("halted", reason=reason)
        self._halts += 1
        live = [kept for kept in engine.ledger.state.open.values() if kept.order.mode == "live"]
        engine.manager.halt(reason)
        stored = await self._is_stored(engine, HALT_STORE_SECS)
        await self._trader.wait_until(lambda: not any(kept.order.is_open for kept in live), HALT_CONFIRM_SECS)
        orders = sorted((kept.order for kept in live), key=lambda order: not order.is_open)
        return replace(engine.switch(), stored=stored, live_orders=orders[:MAX_PAGE])

    async def _wallet(self, engine: TradingEngine, payload: bytes) -> object:
        return replace(self._live_venue().wallet(), unknown=engine.ledger.unknown_orders[:MAX_PAGE])

    async def _settle(self, engine: TradingEngine, payload: bytes) -> object:
        request, live = parse_request(payload, SettleOrder), self._live_venue()
        if (kept := engine.ledger.find(f"{request.account}/{request.client_id}")) is None:
            raise RequestError("no_such_order", f"{request.account} has no order {request.client_id}")
        if kept.order.state == "unknown":
            log.warning("an operator settled an unknown order", order=kept.order.id)
            live.settle(kept.order)
        elif kept.order.is_open:
            raise RequestError("not_unknown", f"{kept.order.id} is {kept.order.state}; cancel it instead")
        return await self._once_stored(engine, kept.order)

    def _live_venue(self) -> LiveVenue:
        if self._live is None:
            raise RequestError("live_disabled", "live trading is not turned on")
        return self._live

    async def _resume(self, engine: TradingEngine, payload: bytes) -> object:
        trader, halts, syncs = self._trader, self._halts, self._trader.syncs
        # A halt that was left in Redis came first, and must not undo this.
        in_step = await trader.wait_until(lambda: trader.syncs >= syncs + 2, STORE_SECS)
        if trader.engine is not engine or not in_step or not trader.conditions().can_store:
            raise RequestError(NOT_READY, "not resumed: Redis is not taking the journal")
        if self._halts == halts:  # else the later request stands
            log.warning("resumed")
            engine.manager.resume()
        return await self._once_stored(engine, engine.switch())

    async def _once_stored(self, engine: TradingEngine, reply: T) -> T:
        if not await self._is_stored(engine, STORE_SECS):
            raise RequestError(NOT_READY, "the journal could not be stored; repeat the request")
        return reply

    async def _is_stored(self, engine: TradingEngine, secs: float) -> bool:
        journal, length = engine.journal, engine.journal.length
        await self._trader.wait_until(lambda: journal.stored >= length or self._trader.engine is not engine, secs)
        return journal.stored >= length

    def _mark(self, market: str, token: str) -> Decimal | None:
        return midpoint(self._trader.book(market), token)
