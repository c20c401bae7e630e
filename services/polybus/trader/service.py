"""The trader: connects the desk to the bus, to Redis and to the clock."""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from polybus.book import spell
from polybus.client import Replica
from polybus.client.follower import BookFollower
from polybus.client.requests import FAILURES, ask_once
from polybus.registry import connect_redis
from polybus.runtime.bus.requests import parse_request, serve
from polybus.runtime.cluster.membership import TICK_SECS, Membership
from polybus.runtime.log import Log
from polybus.runtime.messages.reports import Report
from polybus.runtime.service.runner import Service
from polybus.trader.ledger_writer import LedgerWriter
from polybus.trader.meters import Meters
from polybus.trader.store import Store
from polybus.trading import Conditions, Desk
from polybus.trading.report import report, totals
from polybus.wire import subjects
from polybus.wire.arb import Opportunity
from polybus.wire.catalogue import Found, MarketReply, MarketRequest
from polybus.wire.errors import NOT_READY, RequestError
from polybus.wire.health import Health
from polybus.wire.market import Lifecycle
from polybus.wire.orders import GET_LEDGER, HaltRequest, LedgerReport, LedgerRequest, OrderMessage, Switch

HEALTH_SECS = 5.0
SYNC_SECS = 1.0
LOOKUP_PAUSE_SECS = 0.1  # each may cost discovery a request to Gamma
SETTLED_LOOKUPS = 5
LAST_SYNC_SECS = 2.0

_decode_opportunity = msgspec.json.Decoder(Opportunity).decode
log = Log(__name__)


class Trader:
    """Several may run. One acts, and the others stand by."""

    def __init__(self, service: Service, store: Store) -> None:
        self._service, self._bus, self._clock = service, service.bus, service.clock
        self._settings = service.settings.trader
        self._membership = Membership("trader", service.member, service.bus, service.clock)
        self._meters = Meters()
        self._writer = LedgerWriter(
            service.settings, store, service.member, service.clock, self._membership, self._announce
        )
        self._books = BookFollower(service.bus, service.settings.heartbeat_secs, self._observe)
        self._level, self._level_heard = 0, float("-inf")
        self._led = False
        self._halts = 0

    def start(self) -> None:
        service, bus = self._service, self._bus
        service.spawn(self._books.run())
        bus.subscribe(subjects.arb(), self._on_opportunity)
        bus.subscribe(subjects.HEALTH, self._on_health)
        bus.subscribe(subjects.lifecycle(), self._on_lifecycle)
        serve(self._service.requests, subjects.HALT, self._halt)
        serve(self._service.requests, subjects.RESUME, self._resume)
        serve(self._service.requests, GET_LEDGER, self._ledger)
        service.not_ready = lambda: None if self._writer.can_store else "waiting for Redis"
        service.stats, service.extend_report = self._stats, self._add_alerts
        self._meters.export(service, self._writer, self._books.replicas.__len__)
        service.every(TICK_SECS, self._tick)
        service.every(0, self._sync)
        service.spawn(self._look_for_resolutions())

    async def stop(self) -> None:
        """Orders under way stay in the ledger for the next trader."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._writer.sync(), LAST_SYNC_SECS)
        self._membership.sign_off()

    def _leads(self) -> bool:
        return self._membership.is_leader

    def _tick(self) -> None:
        self._membership.tick()
        if self._led != self._leads():
            self._led = not self._led
            log.info("taking the lead" if self._led else "standing by")
            self._writer.wake.set()
        self._work()

    def _work(self) -> None:
        desk, now_us = self._writer.desk, self._clock.wall_us()
        active = self._writer.active and not self._service.stopping.is_set()
        self._books.follow(desk.wanted(now_us) if active else set())
        if active and now_us >= desk.due_us:
            desk.advance(self._books.answered, now_us)

    async def _sync(self) -> None:
        await self._writer.sync()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._writer.wake.wait(), SYNC_SECS)

    def _announce(self, message: OrderMessage) -> None:
        self._bus.publish(subjects.order(message.group), msgspec.json.encode(message))
        self._meters.note(message)

    def _observe(self, market: str, replica: Replica) -> None:
        if self._writer.active and not replica.needs_snapshot:
            self._writer.desk.observe(market, replica)

    def _on_opportunity(self, subject: str, payload: bytes, reply: str) -> None:
        opportunity, desk = _decode_opportunity(payload), self._writer.desk
        if not self._writer.active or self._service.stopping.is_set() or opportunity.source == "replay":
            return
        level = self._level if self._clock.now() < self._level_heard + HEALTH_SECS else None
        pending = len(desk.ledger.state.pending)
        desk.consider(opportunity, Conditions(level, self._writer.can_store), self._clock.wall_us())
        if len(desk.ledger.state.pending) > pending:
            self._work()
            # The tick would do, but up to 50 ms late. The loop's timers count whole milliseconds.
            asyncio.get_running_loop().call_later((self._settings.fill_delay_ms + 1) / 1000, self._work)

    def _on_health(self, subject: str, payload: bytes, reply: str) -> None:
        self._level, self._level_heard = msgspec.json.decode(payload, type=Health).level, self._clock.now()

    def _on_lifecycle(self, subject: str, payload: bytes, reply: str) -> None:
        if (b'"resolved"' in payload or b'"closed"' in payload) and self._writer.active:
            message = msgspec.json.decode(payload, type=Lifecycle)
            if message.source != "replay":
                self._writer.desk.resolve(message.record, self._clock.wall_us())

    async def _look_for_resolutions(self) -> None:
        """A `resolved` message is sent once, and not at all for a market that has left the catalogue.

        A few settled markets are asked about in each round too, in turn, in case a result has been corrected.
        """
        settled: list[str] = []
        while True:
            if not self._writer.active:
                await asyncio.sleep(SYNC_SECS)
                continue
            ledger = self._writer.desk.ledger
            settled = settled[SETTLED_LOOKUPS:] or list(reversed(ledger.state.settlements))
            for market in (*sorted(ledger.markets), *settled[:SETTLED_LOOKUPS]):
                await self._look_up(market)
                await asyncio.sleep(LOOKUP_PAUSE_SECS)
            await asyncio.sleep(self._settings.settle_check_secs)

    async def _look_up(self, market: str) -> None:
        try:
            found = await ask_once(self._bus, subjects.GET_MARKET, MarketRequest(market=market), Found, 6)
        except FAILURES as error:
            log.sparingly("cannot learn whether a held market has resolved", market=market, cause=str(error))
            return
        if isinstance(found, MarketReply) and found.source != "replay" and self._writer.active:
            self._writer.desk.resolve(found, self._clock.wall_us())

    async def _halt(self, subject: str, payload: bytes) -> Switch | None:
        if not self._writer.active:
            return None
        reason = parse_request(payload, HaltRequest).reason
        log.warning("halted", reason=reason)
        self._halts += 1
        return await self._flip(lambda desk: desk.halt(reason), "halted, but a restart would forget it")

    async def _resume(self, subject: str, payload: bytes) -> Switch | None:
        halts = self._halts
        await self._writer.sync()  # a halt left in Redis came first, and must not undo this
        if not self._writer.active:
            return None
        if self._halts != halts:  # the later request stands; a client would repeat this one if it were `not_ready`
            return self._writer.desk.switch(self._clock.wall_us())
        if not self._writer.can_store:
            raise RequestError(NOT_READY, "not resumed: Redis is not taking the ledger")
        log.warning("resumed")
        return await self._flip(Desk.resume, "resumed, but a restart would forget it")

    async def _flip(self, change: Callable[[Desk], None], unstored: str) -> Switch:
        desk = self._writer.desk
        change(desk)
        changes = desk.changes
        await self._writer.sync()
        if not self._writer.has_stored(desk, changes):
            raise RequestError(NOT_READY, f"{unstored}: Redis is not taking the ledger")
        return desk.switch(self._clock.wall_us())

    async def _ledger(self, subject: str, payload: bytes) -> LedgerReport | None:
        if not self._writer.active:
            return None
        request = parse_request(payload, LedgerRequest)
        return report(self._writer.desk.ledger, self._settings, request, self._clock.wall_us(), self._bus.max_payload)

    def _stats(self) -> dict[str, object]:
        desk, now_us = self._writer.desk, self._clock.wall_us()
        figures = {name: spell(amount) for name, amount in totals(desk.ledger, now_us).items()}
        own = {"active": self._writer.active, "books": len(self._books.replicas), "switch": desk.switch(now_us)}
        return own | {"counts": desk.ledger.state.counts} | figures

    def _add_alerts(self, report: Report) -> None:
        switch = self._writer.desk.switch(self._clock.wall_us())
        alerts = [self._writer.marker.problem]
        if self._writer.active:
            alerts.append(f"trading is halted: {switch.reason}" if switch.halted else None)
            alerts.append("the daily loss breaker has stopped trading" if switch.breaker_tripped else None)
        report.alerts = [alert for alert in alerts if alert]


async def run(service: Service) -> None:
    async with connect_redis(service.settings) as redis:
        trader = Trader(service, Store(redis, service.settings.trader.history))
        trader.start()
        await service.stopping.wait()
        await trader.stop()
