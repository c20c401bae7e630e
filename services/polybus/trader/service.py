"""The trader: connects the trading system to the bus, to Redis and to the clock."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

import msgspec
from redis.asyncio import Redis

from polybus.book import spell
from polybus.client import MarketBook, Replica
from polybus.history.store import FILE_NAME, History
from polybus.registry import connect_redis
from polybus.registry.applied import AppliedSettings
from polybus.runtime.bus.requests import serve
from polybus.runtime.cluster.membership import TICK_SECS, Membership
from polybus.runtime.config import Settings
from polybus.runtime.config.changes import applicable_values, by_key
from polybus.runtime.log import Log
from polybus.runtime.messages.reports import Report
from polybus.runtime.service.runner import Service
from polybus.trader.journal_writer import JournalWriter
from polybus.trader.live import LiveVenue
from polybus.trader.markets import KEEP_SECS, TradedMarkets
from polybus.trader.metrics import RefusalLogger, TraderMetrics
from polybus.trader.requests import TraderPort, TraderRequests
from polybus.trader.store import Marker, Store
from polybus.trading.alerts import alerts
from polybus.trading.baskets.ledger import STRATEGY_ACCOUNTS
from polybus.trading.core.context import Conditions
from polybus.trading.ledgers import Announcement, Journals
from polybus.trading.report import switch, totals
from polybus.trading.settings import TradingSettings
from polybus.trading.system import TradingSystem, subject_of
from polybus.wire import subjects
from polybus.wire.accounts import AccountUpdate
from polybus.wire.arb import Opportunity
from polybus.wire.books import TradeMessage
from polybus.wire.errors import RequestError
from polybus.wire.health import Health
from polybus.wire.market import Market
from polybus.wire.replay import SOURCE as REPLAY
from polybus.wire.settings import APPLY_LIMITS, GET_LIMITS, Applied, LimitsInForce

HEALTH_SECS = 5.0
SYNC_SECS = 1.0
SIGNING_SECS = 0.01
POSTING_SECS = 0.002
"""An order leaves for the venue first. Waking NATS and the bot in the middle of that would delay it."""
LOOKUP_PAUSE_SECS = 0.1  # each may cost discovery a request to Gamma
PAID_LOOKUPS = 5
LAST_SYNC_SECS = 2.0

_decode_opportunity = msgspec.json.Decoder(Opportunity).decode
log = Log(__name__)


class Trader:
    """Several may run. One acts, and the others stand by."""

    def __init__(self, service: Service, redis: Redis, store: Store, live: LiveVenue | None = None) -> None:
        self._service, self._bus, self._clock, self._live = service, service.bus, service.clock, live
        self._settings = TradingSettings(service.settings.trader, service.settings.live, service.settings.accounts)
        self._applied = AppliedSettings(service, redis, self._apply)
        self._has_applied_settings = False
        self._membership = Membership("trader", service.member, service.bus, service.clock)
        self._metrics = TraderMetrics()
        self._marker = Marker(service.settings.data_dir)
        self._writer = JournalWriter(store, self._marker, service.member, service.clock, self._membership, self)
        heartbeat_secs = service.settings.heartbeat_secs
        self._markets = TradedMarkets(
            self._bus, self._clock, heartbeat_secs, self._changed, self._traded, self._described, self._ended
        )
        self._port = TraderPort(self, self._markets, History(service.settings.data_dir / FILE_NAME))
        self._health: Health | None = None
        self._health_at = float("-inf")
        self._watched_until: dict[str, float] = {}  # markets with shares that baskets have used
        self._led = False
        self._timer: asyncio.TimerHandle | None = None
        self._wake, self._synced = asyncio.Event(), asyncio.Event()
        self.syncs = 0

    @property
    def system(self) -> TradingSystem | None:
        return None if self._service.stopping.is_set() else self._writer.system

    def start(self) -> None:
        service, books = self._service, self._markets.books
        service.spawn(books.tracker.run())
        self._bus.subscribe(subjects.arb(), self._on_opportunity)
        self._bus.subscribe(subjects.HEALTH, self._on_health)
        TraderRequests(self, self._port, self._live).serve(service.requests)
        serve(service.requests, APPLY_LIMITS, self._answer_apply)
        serve(service.requests, GET_LIMITS, self._answer_limits)
        service.not_ready = lambda: None if self._writer.can_store else "waiting for Redis"
        service.stats, service.extend_report = self._stats, self._add_alerts
        self._metrics.export(service, self._writer, lambda: len(books.markets))
        about = "Blank, new or unreadable things that the venue has sent"
        service.metrics.counter("trader_venue_oddities", about, self._oddities, "what")
        service.every(TICK_SECS, self._tick)
        service.spawn(self._keep_storing())
        service.spawn(self._keep_archiving())
        service.spawn(self._look_for_resolutions())

    async def stop(self) -> None:
        """Open orders stay in the journal for the next trader."""
        queue = self._writer.journals.queue
        await self.wait_until(lambda: queue.stored == queue.length or not self._writer.system, LAST_SYNC_SECS)
        if system := self._writer.system:
            await self._port.archiver.write_stored(system)
        self._membership.sign_off()

    def now_us(self) -> int:
        return self._clock.wall_us()

    def conditions(self) -> Conditions:
        if (health := self._health) is None or self._clock.now() >= self._health_at + HEALTH_SECS:
            return Conditions(None, self._writer.can_store)
        return Conditions(health.level, self._writer.can_store, health.venue_lag_ms, health.venue_silence_ms)

    def leads(self) -> bool:
        return self.system is not None

    def book(self, market: str) -> Replica | None:
        return self._markets.books.tracker.answered(market)

    def start_system(self, journals: Journals) -> TradingSystem:
        venue = partial(self._live.begin_term, journals.of["live"]) if self._live else None
        system = TradingSystem(journals, self._settings, self, venue)
        system.engines["live"].wallet.on_shortfall = self._note_shortfall
        system.refusals.on_refusal = RefusalLogger().write
        return system

    def announce(self, message: Announcement) -> None:
        """On the connection of the replies, so that a client has an order's messages before the reply about it."""
        if (system := self.system) and system.engines["live"].sender.has_signed_orders:
            self._service.requests.send_after(POSTING_SECS)
        self._service.requests.publish(subject_of(message), msgspec.json.encode(message))
        self._metrics.note(message)
        if system and isinstance(message, AccountUpdate):
            system.refusals.note_update(message)

    def wake(self) -> None:
        self._wake.set()

    async def wait_until(self, done: Callable[[], bool], secs: float) -> bool:
        """Wait for something that storing brings about."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(secs):
                while not done():
                    self._wake.set()
                    await self._synced.wait()
        return done()

    def _apply(self, settings: Settings) -> None:
        self._settings = TradingSettings(settings.trader, settings.live, settings.accounts)
        if system := self.system:
            system.apply_settings(self._settings)

    async def _answer_apply(self, subject: str, payload: bytes) -> Applied | None:
        return await self._applied.answer(payload) if self.system else None

    async def _answer_limits(self, subject: str, payload: bytes) -> LimitsInForce | None:
        if self.system is None:
            return None
        return LimitsInForce(values=by_key(applicable_values(self._applied.settings, "trader")))

    def _tick(self) -> None:
        self._membership.tick()
        if self._led != self._membership.is_leader:
            self._led = not self._led
            log.info("taking the lead" if self._led else "standing by")
            self._wake.set()
        if self._live and self.system is None:
            self._live.end_term()
        self._markets.follow(self._wanted())
        self._advance()

    def _advance(self) -> None:
        if system := self.system:
            system.advance()
            if self._timer:
                self._timer.cancel()
            if (secs := max(0, system.due_us - self.now_us()) / 1e6) < TICK_SECS:  # the loop counts whole milliseconds
                self._timer = asyncio.get_running_loop().call_later(secs + 0.001, self._advance)

    def _wanted(self) -> set[str]:
        """Those of orders and baskets, of positions to mark or reconcile, and where used shares may leave it."""
        if (system := self.system) is None:
            return set()
        ledgers, now = system.ledgers, self._clock.now()
        states = [ledger.state for ledger in ledgers.of.values()]
        legs = {leg.market for basket in ledgers.baskets.state.baskets.values() for leg in basket.decision.legs}
        self._watched_until |= dict.fromkeys(legs, now + KEEP_SECS)
        # A basket can fill and finish between two calls, so its markets are kept before any of their shares are used.
        needed = legs | ledgers.liquidity.used.keys()
        self._watched_until = {
            market: until for market, until in self._watched_until.items() if now < until and market in needed
        }
        bots = (each for state in states for name, each in state.accounts.items() if name != STRATEGY_ACCOUNTS["paper"])
        held = {lot.market for account in bots for lot in account.lots.values() if not lot.ended}
        ordered = {kept.order.market for state in states for kept in state.open.values()}
        return ordered | legs | held | self._watched_until.keys()

    async def _keep_archiving(self) -> None:
        while True:
            await self._synced.wait()
            system = self.system
            if system and any(ledger.state.unarchived for ledger in system.ledgers.of.values()):
                try:
                    await self._port.archiver.flush(system)
                except RequestError:  # the archiver has logged a failure of its own
                    await asyncio.sleep(SYNC_SECS)

    async def _keep_storing(self) -> None:
        while True:
            self._wake.clear()
            sender = self.system.engines["live"].sender if self.system else None
            if sender and sender.is_signing:  # an order and its signature then take one write
                await self._wait_for_work(SIGNING_SECS)
                self._wake.clear()
            if self.system is None or not self._has_applied_settings:
                self._has_applied_settings = await self._applied.catch_up()
            await self._writer.sync()
            is_posting = sender is not None and sender.has_signed_orders
            self._advance()
            if is_posting:  # the HTTP client yields several times before it writes, and replies would run in between
                await asyncio.sleep(POSTING_SECS)
            synced, self._synced = self._synced, asyncio.Event()
            self.syncs += 1
            synced.set()
            if not self._writer.can_store:
                await asyncio.sleep(TICK_SECS)
            await self._wait_for_work(SYNC_SECS)

    async def _wait_for_work(self, secs: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(secs):
                await self._wake.wait()

    def _changed(self, book: MarketBook) -> None:
        if system := self.system:
            system.paper_executor.observe(book.market, book.replica)
            for engine in system.engines.values():
                engine.advance()

    def _traded(self, trade: TradeMessage) -> None:
        if system := self.system:
            system.paper_executor.traded(trade)

    def _described(self, record: Market) -> None:
        if system := self.system:
            system.paper_executor.note_record(record)

    def _ended(self, record: Market) -> None:
        if system := self.system:
            system.resolve(record)

    def _oddities(self) -> dict[str, int]:
        """One series exists from the start, so that a dashboard can tell none from no data."""
        return {"trade: unreadable": 0, **(self._live.oddities if self._live else {})}

    def _note_shortfall(self, detail: str) -> None:
        self._metrics.shortfalls += 1
        log.error("halting live trading: something is missing from the wallet", detail=detail)

    def _on_opportunity(self, subject: str, payload: bytes, reply: str) -> None:
        opportunity = _decode_opportunity(payload)
        if (system := self.system) is None or opportunity.source == REPLAY:
            return
        baskets = system.ledgers.baskets.state.baskets
        before = len(baskets)
        system.baskets.consider(opportunity)
        self._watched_until |= {leg.market: self._clock.now() + KEEP_SECS for leg in opportunity.legs}
        if len(baskets) > before:
            self._markets.follow(self._wanted())

    def _on_health(self, subject: str, payload: bytes, reply: str) -> None:
        if (health := msgspec.json.decode(payload, type=Health)).source != REPLAY:
            self._health, self._health_at = health, self._clock.now()

    async def _look_for_resolutions(self) -> None:
        """A `resolved` message is sent once, and not at all for a market that has left the catalogue.

        A few that were paid out are asked about in each round too, in turn, in case a result has been corrected.
        """
        paid: list[str] = []
        while True:
            if (system := self.system) is None:
                await asyncio.sleep(SYNC_SECS)
                continue
            ledgers = system.ledgers.of.values()
            accounts = (account for ledger in ledgers for account in ledger.state.accounts.values())
            latest = (market for account in accounts for market in reversed(account.paid_markets))
            held = {market for ledger in ledgers for market in ledger.markets}
            paid = paid[PAID_LOOKUPS:] or list(dict.fromkeys(latest))
            for market in (*sorted(held), *paid[:PAID_LOOKUPS]):
                try:
                    record = await self._markets.look_up(market, 6)
                except RequestError as error:
                    log.sparingly("cannot learn whether a held market has resolved", market=market, cause=str(error))
                else:
                    self._described(record)
                    self._ended(record)
                await asyncio.sleep(LOOKUP_PAUSE_SECS)
            await asyncio.sleep(self._settings.trader.settle_check_secs)

    def _stats(self) -> dict[str, object]:
        stats: dict[str, object] = {"active": self.system is not None, "books": len(self._markets.books.markets)}
        if system := self.system:
            stats |= {"switch": switch(system.ledgers, system.settings), "counts": system.ledgers.baskets.state.counts}
            stats |= {name: spell(amount) for name, amount in totals(system.ledgers.of["paper"]).items()}
        return stats

    def _add_alerts(self, report: Report) -> None:
        report.alerts = [problem for problem in (self._marker.problem, self._port.archiver.problem) if problem]
        if system := self.system:
            report.alerts += alerts(system)


async def run(service: Service) -> None:
    # The journal keeps one connection: taking one from the pool for each write would delay every order.
    async with connect_redis(service.settings) as redis, contextlib.aclosing(redis.client()) as for_journal:
        live = LiveVenue(service, redis) if service.settings.live.enabled else None
        async with live.opened() if live else contextlib.nullcontext():
            trader = Trader(service, redis, Store(for_journal, service.settings.trader.history), live)
            trader.start()
            await service.stopping.wait()
            await trader.stop()
