"""The prices service. It alone reads the credentials, and only its leader holds a socket."""

import asyncio
import random
from collections import Counter

import msgspec

from polybus.exchange.prices import NoCredentials, PriceExchange, PriceSource, Refused
from polybus.exchange.protocol import load_exchange
from polybus.prices.socket import listen
from polybus.prices.streams import OLD, WAITING, PriceStreams, keys_of
from polybus.registry import Registry, connect_redis
from polybus.runtime.cancellation import cancel_and_wait
from polybus.runtime.cluster.membership import Membership
from polybus.runtime.config import ConfigError
from polybus.runtime.log import Log
from polybus.runtime.messages.reports import Report
from polybus.runtime.pacing import Backoff
from polybus.runtime.service.runner import Service
from polybus.wire import subjects
from polybus.wire.books import LIVE, STALE
from polybus.wire.prices import PriceMessage, PriceUpdate

STEP_SECS = 0.25
BACKOFF = Backoff(0.5, 30)
STEADY_SECS = 30.0
"""A socket that lasted this long did not fail at once, so the next is dialled without a growing wait."""

log = Log(__name__)


async def run(service: Service) -> None:
    async with connect_redis(service.settings) as redis:
        await PriceService(service, Registry(redis)).run()


class PriceService:
    """Without usable credentials it still publishes each price, as `stale` with the reason."""

    def __init__(self, service: Service, registry: Registry) -> None:
        self._service, self._plan = service, registry.plan
        self._membership = Membership(service.name, service.member, service.bus, service.clock)
        self._streams = PriceStreams(self._publish, service.clock, service.settings.prices.max_silent_secs)
        self._keys, self._label = keys_of([]), ""
        self._source: PriceSource | None = None
        self._obstacle = ""  # why there is no source
        self._is_configured = False
        self._connection: asyncio.Task[None] | None = None
        self._serving: tuple[int, str] | None = None  # our term as leader, and the label of the venue
        self._dials = 0

    async def run(self) -> None:
        service = self._service
        self._export()
        watching = service.spawn(self._watch_plan())
        service.every(STEP_SECS, self._step)
        await service.stopping.wait()
        self._stop("the prices service has stopped")
        self._membership.sign_off()
        await cancel_and_wait([watching])

    async def _watch_plan(self) -> None:
        async for _ in self._plan.watch():
            windows = [
                row.record for row in self._plan.rows.values() if row.shard is not None and row.record.underlying
            ]
            self._keys, self._label = keys_of(windows), windows[0].source if windows else self._label

    def _step(self) -> None:
        self._membership.tick()
        term = None if self._service.stopping.is_set() else self._membership.term
        serving = (term, self._label) if term and self._keys else None
        if serving != self._serving:
            self._stop("no followed series needs it" if term else "the prices service has lost its lease")
            self._serving = serving
        if serving:
            self._streams.want(self._keys, self._label)
            self._connection = self._connection or self._service.spawn(self._keep_connected())
            for key in self._keys:
                if obstacle := self._source.obstacle(key) if self._source else self._obstacle:
                    self._streams.receive(Refused(key, obstacle))
            self._streams.tick()

    def _stop(self, reason: str) -> None:
        if self._connection:
            self._connection.cancel()
        self._connection = None
        self._streams.want([], self._label, reason)

    async def _keep_connected(self) -> None:
        """The file is read for each dial, so correcting it needs no restart."""
        clock, failures = self._service.clock, 0
        while True:
            began = clock.now()
            if source := self._load_source():
                self._dials += 1
                reason = await listen(source, self._streams)
                log.sparingly("the price socket has ended", cause=reason)
            failures = 1 if clock.now() - began > STEADY_SECS else failures + 1
            await asyncio.sleep(BACKOFF.wait(failures) * random.uniform(0.5, 1))

    def _load_source(self) -> PriceSource | None:
        settings = self._service.settings
        try:
            if not isinstance(exchange := load_exchange(settings.exchange), PriceExchange):
                raise NoCredentials(f"{settings.exchange} has no reference prices")
            self._source = exchange.price_source(settings, simulated=self._label == "sim")
            self._obstacle, self._is_configured = "", True
        except (NoCredentials, ConfigError) as error:
            self._is_configured = isinstance(error, ConfigError)
            if str(error) != self._obstacle:
                (log.error if self._is_configured else log.info)("there are no reference prices", cause=str(error))
            self._source, self._obstacle = None, str(error)
        return self._source

    def _publish(self, message: PriceMessage) -> None:
        self._service.bus.publish(subjects.price(message.symbol), msgspec.json.encode(message))

    def _expected(self) -> list[PriceUpdate]:
        """Those that the user's credentials should give."""
        source, prices = self._source, self._streams.prices.items()
        return [price for key, price in prices if self._is_configured and not (source and source.obstacle(key))]

    def _report(self, report: Report) -> None:
        faults = {price.reason for price in self._expected() if price.status != LIVE} - {WAITING, OLD}
        report.alerts = [f"reference prices are stale: {reason}" for reason in sorted(map(str, faults))[:2]]

    def _export(self) -> None:
        service, metrics, counts = self._service, self._service.metrics, self._streams.counts

        def statuses() -> dict[str, int]:
            found = Counter(price.status for price in self._expected())
            return {status: found[status] for status in (LIVE, STALE)}

        service.extend_report = self._report
        service.stats = lambda: {"active": self._membership.is_leader, "prices": list(self._streams.prices.values())}
        metrics.gauge("prices", "Reference prices that the credentials should give", statuses, "status")
        metrics.counter("price_ticks", "Ticks published", lambda: counts["ticks"])
        metrics.counter("price_gaps", "Gaps announced", lambda: counts["gaps"])
        metrics.counter("price_dials", "Dials of the price socket", lambda: self._dials)
