"""The discovery service: connects the catalogue sync to the exchange, Redis and the bus."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable

import msgspec

from polybus.discovery.sync import CatalogueSync
from polybus.exchange.catalogue import Catalogue, CatalogueError, Scorer
from polybus.exchange.protocol import load_exchange
from polybus.exchange.stream import Notice
from polybus.registry import Registry, connect_redis
from polybus.registry.leadership import Leadership
from polybus.runtime.bus.requests import parse_request, serve
from polybus.runtime.messages import reports
from polybus.runtime.service.http_client import http_session
from polybus.runtime.service.runner import Service
from polybus.wire import subjects
from polybus.wire.catalogue import KINDS, FollowRequest, MarketRequest, SearchRequest, UnfollowRequest
from polybus.wire.errors import NOT_READY, RequestError
from polybus.wire.prices import PriceMessage, PriceUpdate

STEP_SECS = 0.25
ANSWER_SECS = 4.5
NOTICE_KINDS = ("listed", "resolved", "tick_size", "recheck")

_decode_price = msgspec.json.Decoder(PriceMessage).decode
_decode_report = msgspec.json.Decoder(reports.Report).decode


class _OpportunityLeg(msgspec.Struct):
    market: str


class _Opportunity(msgspec.Struct):
    """As much of a message on `pm.v1.arb` as a score needs. Unknown types must pass, and most messages are repeats."""

    type: str
    source: str
    legs: list[_OpportunityLeg] = []


async def run(service: Service) -> None:
    settings, exchange = service.settings, load_exchange(service.settings.exchange)
    async with http_session() as http, connect_redis(settings) as redis:
        await Discovery(service, exchange.catalogue(settings, http), exchange.scorer(settings), Registry(redis)).run()


class Discovery:
    """A standby holds only copies of the tables: what it had learnt itself would be out of date when it was needed."""

    def __init__(self, service: Service, catalogue: Catalogue, scorer: Scorer, registry: Registry) -> None:
        self._service, self._catalogue, self._scorer, self._registry = service, catalogue, scorer, registry
        self._leadership = Leadership(service, registry, [registry.candidates, registry.follows], self._take_over)
        self._sync = self._new_sync()
        self._crawling: asyncio.Task[None] | None = None
        self._has_led = False
        self._notices = Counter(dict.fromkeys(NOTICE_KINDS, 0))

    async def run(self) -> None:
        self._listen()
        self._export()
        try:
            await self._leadership.run([(STEP_SECS, self._step)], self._watch_plan())
        finally:
            if self._crawling:
                self._crawling.cancel()

    def _new_sync(self) -> CatalogueSync:
        return CatalogueSync(self._service.settings, self._catalogue, self._scorer, self._registry, self._leadership)

    async def _step(self) -> None:
        if not self._leadership.has_other_leader:
            self._crawling = self._crawling or self._service.spawn(self._sync.crawl())
            await self._sync.step()
        elif self._crawling:
            self._crawling.cancel()
            self._sync, self._crawling, self._has_led = self._new_sync(), None, False

    def _take_over(self, inherited: bool) -> None:
        if inherited or not self._has_led:
            self._sync.take_over()
        self._has_led = True

    async def _watch_plan(self) -> None:
        async for changed in self._registry.plan.watch(restore=True):
            self._sync.plan_changed(changed)

    def _listen(self) -> None:
        bus = self._service.bus
        bus.subscribe(reports.NOTICES, self._on_notice)
        bus.subscribe(f"{reports.SUBJECT}.ingestor", self._on_report)
        bus.subscribe(subjects.arb(), self._on_opportunity)
        bus.subscribe(subjects.price(), self._on_price)
        self._serve(subjects.GET_MARKET, lambda _, body: self._sync.requests.market(parse_request(body, MarketRequest)))
        self._serve(
            f"{subjects.GET_SERIES}.*",
            lambda subject, _: self._sync.requests.market(MarketRequest(series=subject.rpartition(".")[2])),
        )
        self._serve(
            subjects.GET_MARKETS,
            lambda _, body: self._sync.search.page(parse_request(body, SearchRequest), bus.max_payload),
        )
        self._serve(subjects.FOLLOW, lambda _, body: self._sync.requests.follow(parse_request(body, FollowRequest)))
        self._serve(
            subjects.UNFOLLOW, lambda _, body: self._sync.requests.unfollow(parse_request(body, UnfollowRequest))
        )

    def _serve(self, subject: str, answer: Callable[[str, bytes], Awaitable[object]]) -> None:
        async def guarded(subject: str, payload: bytes) -> object:
            if not self._leadership.should_answer():
                return None
            try:
                async with asyncio.timeout(ANSWER_SECS):
                    return await answer(subject, payload)
            except CatalogueError as error:
                raise RequestError(NOT_READY, str(error)) from None
            except TimeoutError:
                raise RequestError(NOT_READY, "the venue's catalogue is slow to answer; try again") from None

        serve(self._service.requests, subject, guarded)

    def _on_notice(self, subject: str, payload: bytes, reply: str) -> None:
        notice = msgspec.json.decode(payload, type=Notice)
        if self._crawling and notice.kind in NOTICE_KINDS:
            self._notices[notice.kind] += 1
            self._sync.inventory.notice(notice, time.time())

    def _on_report(self, subject: str, payload: bytes, reply: str) -> None:
        if self._crawling:
            self._sync.inventory.observations.add_report(_decode_report(payload), time.time())

    def _on_opportunity(self, subject: str, payload: bytes, reply: str) -> None:
        opportunity, inventory = msgspec.json.decode(payload, type=_Opportunity), self._sync.inventory
        if self._crawling and opportunity.type == "opened" and opportunity.source == inventory.source:
            inventory.opportunity(leg.market for leg in opportunity.legs)

    def _on_price(self, subject: str, payload: bytes, reply: str) -> None:
        if self._crawling and isinstance(price := _decode_price(payload), PriceUpdate):
            self._sync.inventory.price(price)

    def _stats(self) -> dict[str, object]:
        inventory = self._sync.inventory
        return {
            "active": self._leadership.is_active,
            "markets": len(inventory.index.listings),
            "eligible": inventory.ranking.eligible,
            "candidates": len(inventory.tracked),
            "follows": len(inventory.follows.rows),
            "checks": len(inventory.refreshes),
            "scanned": inventory.scanned,
            "scans": {kind: {"rows": scan.rows, **scan.results} for kind, scan in self._sync.crawler.progress.items()},
            "requests": dict(self._catalogue.counts),
        }

    def _export(self) -> None:
        service, gauge, counter = self._service, self._leadership.gauge, self._service.metrics.counter
        service.not_ready = lambda: self._leadership.not_ready() or (self._sync.not_ready() if self._crawling else None)
        service.extend_report = lambda report: report.alerts.extend(self._sync.alerts())
        service.stats = self._stats

        def follows() -> dict[str, int]:
            return {kind: len(self._sync.inventory.follows.names(kind)) for kind in KINDS}

        def scan_rows() -> dict[str, int]:
            return {kind: scan.rows for kind, scan in self._sync.crawler.progress.items()}

        def scan_ages() -> dict[str, float]:
            return {kind: time.monotonic() - scan.completed_at for kind, scan in self._sync.crawler.progress.items()}

        def scans() -> dict[tuple[str, str], int]:
            progress = self._sync.crawler.progress
            return {(kind, result): count for kind in progress for result, count in progress[kind].results.items()}

        def requests() -> dict[str, int]:
            return {result: self._catalogue.counts.get(result, 0) for result in ("ok", "error")}

        gauge("catalogue_markets", "Open markets known", lambda: self._registry.candidates.header.markets)
        gauge("candidate_markets", "Markets in the registry", lambda: len(self._registry.candidates.rows))
        gauge("follows", "Names followed", follows, "kind")
        gauge("scan_rows", "Rows of the scan under way, or of the last", scan_rows, "scan")
        gauge("scan_age_seconds", "Since the last complete scan, or since the start", scan_ages, "scan")
        counter("scans", "Scans of the catalogue", scans, "scan", "result")
        counter("catalogue_requests", "Requests to the catalogue", requests, "result")
        counter(
            "catalogue_skipped_rows", "Rows that could not be read", lambda: self._catalogue.counts.get("skipped", 0)
        )
        counter(
            "price_to_beat_checks",
            "Prices to beat from a tick that were compared with the catalogue's",
            lambda: self._sync.inventory.prices_to_beat.checks,
            "result",
        )
        counter("notices", "News from the stream, repeats included", lambda: self._notices, "kind")
