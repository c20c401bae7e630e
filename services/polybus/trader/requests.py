"""Answers the trader's requests. A standby leaves them to the one that acts."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Protocol

import msgspec
from msgspec.structs import replace

from polybus.book.money import plain
from polybus.history.store import History, HistoryError
from polybus.runtime.bus.connection import Bus
from polybus.runtime.bus.requests import parse_request, serve
from polybus.runtime.log import Log
from polybus.trader.archive import Archiver
from polybus.trader.live import LiveVenue
from polybus.trader.markets import TradedMarkets
from polybus.trading.alerts import low_wallet
from polybus.trading.core.context import TradedBook, TradingContext
from polybus.trading.limit_use import limit_use
from polybus.trading.no_venue import LIVE_DISABLED
from polybus.trading.refusals import MAX_LATEST
from polybus.trading.report import ledger_report, switch, totals
from polybus.trading.requests import AccountRequests, Answer
from polybus.trading.system import TradingSystem
from polybus.wire import subjects
from polybus.wire.accounts import DELETE_ACCOUNT, AccountReport, DeleteAccount, Order
from polybus.wire.errors import NOT_READY, RequestError
from polybus.wire.history import HistoryPage, HistoryRequest
from polybus.wire.live import (
    GET_WALLET,
    RECONCILE,
    REDEEM,
    SETTLE,
    ReconcileRequest,
    Reconciliation,
    Redemptions,
    SettleOrder,
    Wallet,
)
from polybus.wire.market import Market
from polybus.wire.orders import GET_LEDGER, MAX_PAGE, HaltRequest, LedgerReport, LedgerRequest, ResumeRequest, Switch

MAX_REFUSAL_COUNTS = 200
STORE_SECS = 3.0
HALT_STORE_SECS = 0.2
HALT_CONFIRM_SECS = 0.8
"""How long the reply to `halt` waits for the venue. The cancels are repeated after that too."""
WALLET_SECS = 20
REDEEM_SECS = 60
POLL_SECS = 0.01

log = Log(__name__)


class ActingTrader(TradingContext, Protocol):
    syncs: int

    @property
    def system(self) -> TradingSystem | None: ...
    async def wait_until(self, done: Callable[[], bool], secs: float) -> bool: ...


class TraderPort:
    """What the bots' requests need of the trader."""

    def __init__(self, trader: ActingTrader, markets: TradedMarkets, history: History) -> None:
        self._trader, self._markets, self._history = trader, markets, history
        self.archiver = Archiver(history, self.store)

    def book(self, market: str) -> TradedBook | None:
        return self._trader.book(market)

    async def join(self, system: TradingSystem, market: str) -> Market:
        record = await self._markets.join(market)
        self.require_acting(system)
        return record

    async def look_up(self, system: TradingSystem, market: str) -> Market:
        record = self._markets.known(market) or await self._markets.look_up(market)
        self.require_acting(system)
        return record

    async def store(self, system: TradingSystem) -> None:
        if not await self.is_stored(system, STORE_SECS):
            raise RequestError(NOT_READY, "the journal could not be stored; repeat the request")

    async def is_stored(self, system: TradingSystem, secs: float) -> bool:
        queue, length = system.queue, system.queue.length
        await self._trader.wait_until(lambda: queue.stored >= length or self._trader.system is not system, secs)
        return queue.stored >= length

    async def wait_for(self, system: TradingSystem, done: Callable[[], bool], secs: float) -> None:
        """For something that the venue brings about."""
        now = asyncio.get_running_loop().time
        deadline = now() + secs
        while not done() and now() < deadline:  # noqa: ASYNC110 (it is brief)
            await asyncio.sleep(POLL_SECS)
        self.require_acting(system)

    async def read_history(self, system: TradingSystem, request: HistoryRequest) -> HistoryPage:
        await self.archiver.flush(system)
        try:
            return await asyncio.to_thread(self._history.page, request)
        except HistoryError as error:
            raise RequestError(NOT_READY, str(error)) from None

    async def history_has(self, account: str) -> bool:
        return await asyncio.to_thread(self._history.has_account, account)

    def require_acting(self, system: TradingSystem) -> None:
        if self._trader.system is not system:
            raise RequestError(NOT_READY, "another trader is taking over")


class TraderRequests:
    """The operators' requests are answered here, and the bots' by `AccountRequests`."""

    def __init__(self, trader: ActingTrader, port: TraderPort, live: LiveVenue | None) -> None:
        self._trader, self._port, self._live, self._accounts = trader, port, live, AccountRequests(port)
        self._halts = 0

    def serve(self, bus: Bus) -> None:
        answers: dict[str, Answer] = {
            **self._accounts.answers,
            subjects.HALT: self._halt,
            subjects.RESUME: self._resume,
            DELETE_ACCOUNT: self._delete,
            GET_WALLET: self._wallet,
            SETTLE: self._settle,
            RECONCILE: self._reconcile,
            REDEEM: self._redeem,
            GET_LEDGER: partial(self._ledger, bus),
        }

        async def answer(subject: str, payload: bytes) -> object:
            system = self._trader.system
            return system and await answers[subject](system, payload)

        for subject in answers:
            serve(bus, subject, answer)

    async def _ledger(self, bus: Bus, system: TradingSystem, payload: bytes) -> LedgerReport:
        request = parse_request(payload, LedgerRequest)
        counts = system.refusals.counts(request.account)[:MAX_REFUSAL_COUNTS]
        refused = (each for name in {count.account for count in counts} for each in system.refusals.latest(name))
        latest = sorted(refused, key=lambda each: -each.at_us)[:MAX_LATEST]
        room = bus.max_payload - len(msgspec.json.encode([counts, latest]))
        report = ledger_report(system.ledgers, system.settings, request, room, system.venue_blocks())
        engine = system.engines[report.mode]
        own_use = limit_use(engine, request.account) if request.account else []
        return replace(
            report,
            limit_use=own_use + limit_use(engine),
            refusals=counts,
            latest_refusals=latest,
            low_wallet=next(low_wallet(system.engines["live"], system.context.now_us()), None),
        )

    async def _halt(self, system: TradingSystem, payload: bytes) -> Switch:
        request = parse_request(payload, HaltRequest)
        live_orders = system.ledgers.of["live"].state.open.values()
        live = [kept for kept in live_orders if request.account in (None, kept.order.account)]
        system.halt(request.reason, request.account)
        log.warning("halted", reason=request.reason, account=request.account)
        self._halts += 1
        stored = await self._port.is_stored(system, HALT_STORE_SECS)

        def is_done() -> bool:
            return not system.engines["paper"].is_cancelling_all and not any(kept.order.is_open for kept in live)

        await self._port.wait_for(system, is_done, HALT_CONFIRM_SECS)
        orders = sorted((kept.order for kept in live), key=lambda order: not order.is_open)
        return replace(_switch(system, request.account), stored=stored, live_orders=orders[:MAX_PAGE])

    async def _resume(self, system: TradingSystem, payload: bytes) -> Switch:
        account = parse_request(payload, ResumeRequest).account
        trader, halts, syncs = self._trader, self._halts, self._trader.syncs
        # A halt that was left in Redis came first, and must not undo this.
        in_step = await trader.wait_until(lambda: trader.syncs >= syncs + 2, STORE_SECS)
        if trader.system is not system or not in_step or not trader.conditions().can_store:
            raise RequestError(NOT_READY, "not resumed: Redis is not taking the journal")
        if self._halts == halts:  # else the later request stands
            system.resume(account)
            log.warning("resumed", account=account)
        reply = _switch(system, account)
        await self._port.store(system)
        return reply

    async def _delete(self, system: TradingSystem, payload: bytes) -> AccountReport:
        account = parse_request(payload, DeleteAccount).account
        last = self._accounts.report(system, account)
        system.delete_account(account)
        log.warning("deleted a paper account", account=account)
        await self._port.store(system)
        return last

    async def _wallet(self, system: TradingSystem, payload: bytes) -> Wallet:
        engine = system.engines["live"]
        unknown = [kept.order for kept in engine.ledger.unknown.values()]
        wallet, refusal = self._live_venue().wallet(), engine.converter.refusal()
        return replace(
            wallet,
            unknown=unknown[:MAX_PAGE],
            free=engine.wallet.free(),
            due=plain(totals(engine.ledger)["due"]),
            conversions=engine.ledger.conversions.open()[:MAX_PAGE],
            conversion_refusal=refusal.detail if refusal else None,
        )

    async def _redeem(self, system: TradingSystem, payload: bytes) -> Redemptions:
        self._live_venue()
        engine, asked_us = system.engines["live"], self._trader.now_us()
        converter, state = engine.converter, engine.ledger.state
        if refusal := converter.refusal():
            raise refusal.error()
        converter.redemption.ask(asked_us)
        system.advance()

        def is_done() -> bool:
            is_under_way = any(each.kind == "redeem" for each in engine.ledger.conversions.open())
            return converter.refusal() is not None or not (is_under_way or converter.redemption.is_asked)

        await self._port.wait_for(system, is_done, REDEEM_SECS)
        known = (kept.conversion for kept in (*state.ended_conversions.values(), *state.conversions.values()))
        redemptions = [
            each for each in known if each.kind == "redeem" and (each.is_open or each.updated_us >= asked_us)
        ]
        reply = Redemptions(conversions=redemptions[:MAX_PAGE], due=plain(totals(engine.ledger)["due"]))
        await self._port.store(system)
        return reply

    async def _settle(self, system: TradingSystem, payload: bytes) -> Order:
        request, live = parse_request(payload, SettleOrder), self._live_venue()
        if (kept := system.ledgers.of["live"].find(f"{request.account}/{request.client_id}")) is None:
            raise RequestError("no_such_order", f"{request.account} has no live order {request.client_id}")
        if kept.order.state == "unknown":
            log.warning("an operator settled an unknown order", order=kept.order.id)
            live.end_unknown(kept.order)
        elif kept.order.is_open:
            raise RequestError("not_unknown", f"{kept.order.id} is {kept.order.state}; cancel it instead")
        await self._port.store(system)
        return kept.order

    async def _reconcile(self, system: TradingSystem, payload: bytes) -> Reconciliation:
        request, wallet, since_us = (
            parse_request(payload, ReconcileRequest),
            system.engines["live"].wallet,
            self._trader.now_us(),
        )
        self._live_venue()
        for _ in range(WALLET_SECS):
            wallet.read_all(since_us)
            await self._port.wait_for(system, partial(wallet.is_read_since, since_us), 1)
            if wallet.is_read_since(since_us):
                break
        else:
            raise RequestError("venue_unavailable", f"the wallet could not be read within {WALLET_SECS} s")
        differences = wallet.differences()
        if request.accept:
            log.warning("an operator accepted the wallet's figures", differences=differences)
            wallet.accept()
        blocks = [block for block in _switch(system).blocks if block.mode == "live"]
        await self._port.store(system)
        return Reconciliation(differences=differences, accepted=request.accept, blocks=blocks)

    def _live_venue(self) -> LiveVenue:
        if self._live is None:
            raise LIVE_DISABLED.error()
        return self._live


def _switch(system: TradingSystem, account: str | None = None) -> Switch:
    return switch(system.ledgers, system.settings, account, system.venue_blocks())
