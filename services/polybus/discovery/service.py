"""The discovery service: it ties the inventory to the catalogue, Redis and the bus."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable

import msgspec

from polybus.discovery.answers import Answers
from polybus.discovery.configured import ConfiguredFollows
from polybus.discovery.crawler import Crawler
from polybus.discovery.inventory import Inventory
from polybus.discovery.resolver import Resolver
from polybus.discovery.search import Search
from polybus.discovery.shortlist import Shortlist
from polybus.exchange.catalogue import Catalogue, CatalogueError, Scorer
from polybus.exchange.factory import load_exchange
from polybus.exchange.stream import Notice
from polybus.registry import Registry, connect_redis
from polybus.registry.duty import Duty, pause_secs
from polybus.runtime import reports
from polybus.runtime.requests import parse_request, serve
from polybus.runtime.service import Service
from polybus.runtime.web import http_session
from polybus.wire import subjects
from polybus.wire.arb import Opportunity
from polybus.wire.catalogue import KINDS, FollowRequest, MarketRequest, SearchRequest, UnfollowRequest
from polybus.wire.errors import NOT_READY, RequestError

STEP_SECS = 0.1
UPKEEP_SECS = 0.5
ANSWER_SECS = 4.5
SAVE_SECS = 2.0
MAX_ALERTS = 5
NOTICE_KINDS = ("listed", "resolved", "tick_size", "recheck")

_decode_report = msgspec.json.Decoder(reports.Report).decode


async def run(service: Service) -> None:
    settings, exchange = service.settings, load_exchange(service.settings.exchange)
    async with http_session() as http, connect_redis(settings) as redis:
        discovery = Discovery(service, exchange.catalogue(settings, http), exchange.scorer(settings), Registry(redis))
        await discovery.run()


class Discovery:
    """A standby only keeps copies of the tables. When it takes over, it starts from those and scans."""

    def __init__(self, service: Service, catalogue: Catalogue, scorer: Scorer, registry: Registry) -> None:
        settings = service.settings
        self._service, self._catalogue, self._registry = service, catalogue, registry
        self._duty = Duty(service, registry, [registry.candidates, registry.follows], self._take_over)
        self._inventory = inventory = Inventory(settings, scorer)
        self._shortlist = Shortlist(settings, inventory)
        self._crawler = Crawler(settings, catalogue, inventory)
        self._search = Search(catalogue, inventory, self._shortlist)
        resolver = Resolver(catalogue, inventory, self._crawler, self._search)
        self._answers = Answers(inventory, self._shortlist, resolver, self._save_follows)
        self._configured = ConfiguredFollows(settings.follow, inventory.follows, resolver, self._answers)
        self._notices = Counter(dict.fromkeys(NOTICE_KINDS, 0))
        self._writing = asyncio.Lock()
        self._unwritten = True
        self._saved_follows = -1
        self._vetted = "", 0
        self._next_listing = self._next_upkeep = 0.0
        self._listen()
        self._export()

    async def run(self) -> None:
        self._service.every(STEP_SECS, self._step)
        await self._duty.run(self._crawler.run(), self._crawler.repeat(self._configured.look_up, 1), self._watch_plan())

    async def _watch_plan(self) -> None:
        plan, was_ours = self._registry.plan, True
        async for changed in plan.watch(restore=True):
            is_ours = plan.header.venue == self._shortlist.venue
            if is_ours != was_ours:
                changed, was_ours = {*plan.rows, *self._inventory.subscribed}, is_ours
            self._shortlist.budget = plan.header
            self._inventory.adopt_plan(
                {each: plan.rows.get(each) if is_ours else None for each in changed}, time.time()
            )

    def _take_over(self, inherited: bool) -> None:
        if inherited:
            follows, candidates = self._inventory.follows, self._registry.candidates
            self._shortlist.restore(candidates.rows, candidates.header, time.time())
            for follow in list(follows.rows.values()):
                follows.remove(follow)
            for follow in filter(self._configured.still_asks_for, self._registry.follows.rows.values()):
                follows.add(follow)
            self._configured.start_over()
            announced = {market for market, row in candidates.rows.items() if row.listing.ended}
            news = [each for each in self._inventory.news if each[1] not in announced]
            self._inventory.news.clear()
            self._inventory.news.extend(news)
        self._unwritten, self._saved_follows = True, -1

    async def _step(self) -> None:
        inventory, working, now = self._inventory, self._crawler.working, time.monotonic()
        if self._duty.has_rival:
            working.clear()
            inventory.news.clear()
        else:
            working.set()
        if upkeep := now >= self._next_upkeep:
            self._next_upkeep = now + UPKEEP_SECS
            self._drop_foreign_follows()
            inventory.advance(time.time())
        if not self._duty.is_active:
            return
        inventory.settle(time.time())
        self._announce()
        if upkeep or inventory.follows_changed:
            await self._write()

    def _drop_foreign_follows(self) -> None:
        """Those made against a simulator mean nothing to the real venue, and the other way round."""
        follows, source = self._inventory.follows, self._inventory.source
        if source and self._vetted != (source, follows.revision):
            self._vetted = source, follows.revision
            for follow in [each for each in follows.rows.values() if each.source not in ("", source)]:
                follows.remove(follow)

    def _announce(self) -> None:
        inventory = self._inventory
        while inventory.news:
            kind, market = inventory.news.popleft()
            if listing := inventory.index.listings.get(market):
                self._duty.announce(kind, self._shortlist.record(listing))

    async def _write(self) -> bool:
        """Also when nothing has changed: that is how an emptied Redis gets refilled."""
        inventory, shortlist, registry = self._inventory, self._shortlist, self._registry
        async with self._writing:
            revision = inventory.follows.revision
            if not await registry.follows.write(None if revision == self._saved_follows else inventory.follows.rows):
                return False
            self._saved_follows = revision
            inventory.settle(time.time())
            if shortlist.awaiting_follows != bool(self._configured.untried):
                shortlist.awaiting_follows, self._unwritten = not shortlist.awaiting_follows, True
            due = shortlist.is_outdated and (inventory.follows_changed or time.monotonic() >= self._next_listing)
            rows, self._unwritten = None, self._unwritten or due
            if self._unwritten:
                rows = shortlist.candidates(time.time())
                self._next_listing = time.monotonic() + pause_secs(len(rows))
            survey = shortlist.survey([*self._configured.untried, *self._configured.refused])
            self._unwritten &= not await registry.candidates.write(rows, survey)
            return True

    async def _save_follows(self) -> bool:
        if not self._duty.is_active:
            return False
        try:
            # Shielded, since a request that gives up must not leave a write half done.
            return await asyncio.wait_for(asyncio.shield(self._write()), SAVE_SECS)
        except TimeoutError:
            return False

    def _listen(self) -> None:
        bus, answers = self._service.bus, self._answers
        bus.subscribe(reports.NOTICES, self._hear_notice)
        bus.subscribe(f"{reports.SUBJECT}.ingestor", self._hear_report)
        bus.subscribe(subjects.arb(), self._hear_opportunity)
        self._serve(subjects.GET_MARKET, lambda _, body: answers.market(parse_request(body, MarketRequest)))
        self._serve(
            f"{subjects.GET_SERIES}.*",
            lambda subject, _: answers.market(MarketRequest(series=subject.rpartition(".")[2])),
        )
        self._serve(
            subjects.GET_MARKETS, lambda _, body: self._search.page(parse_request(body, SearchRequest), bus.max_payload)
        )
        self._serve(subjects.FOLLOW, lambda _, body: answers.follow(parse_request(body, FollowRequest)))
        self._serve(subjects.UNFOLLOW, lambda _, body: answers.unfollow(parse_request(body, UnfollowRequest)))

    def _serve(self, subject: str, answer: Callable[[str, bytes], Awaitable[object]]) -> None:
        async def guarded(subject: str, payload: bytes) -> object:
            if not self._duty.should_answer():
                return None
            try:
                async with asyncio.timeout(ANSWER_SECS):
                    return await answer(subject, payload)
            except CatalogueError as error:
                raise RequestError(NOT_READY, str(error)) from None
            except TimeoutError:
                raise RequestError(NOT_READY, "the venue's catalogue is slow to answer; try again") from None

        serve(self._service.bus, subject, guarded)

    def _hear_notice(self, subject: str, payload: bytes, reply: str) -> None:
        notice = msgspec.json.decode(payload, type=Notice)
        if notice.kind in NOTICE_KINDS and not self._duty.has_rival:
            self._notices[notice.kind] += 1
            self._inventory.notice(notice, time.time())

    def _hear_report(self, subject: str, payload: bytes, reply: str) -> None:
        self._inventory.observations.hear(_decode_report(payload), time.time())

    def _hear_opportunity(self, subject: str, payload: bytes, reply: str) -> None:
        opportunity = msgspec.json.decode(payload, type=Opportunity)
        if opportunity.type == "opened" and opportunity.source == self._inventory.source:
            self._inventory.opportunity(leg.market for leg in opportunity.legs)

    def _alerts(self) -> list[str]:
        if self._duty.has_rival:
            return []
        refusals = (f"cannot follow {name[:200]!r}: {why}" for name, why in self._configured.refused.items())
        return [*list(self._crawler.troubles.values())[:1], *refusals][:MAX_ALERTS]

    def _not_ready(self) -> str | None:
        if why := self._duty.not_ready():
            return why
        if self._duty.has_rival or self._inventory.index.listings or self._crawler.progress["top"].results["ok"]:
            return None
        return next(iter(self._crawler.troubles.values()), "waiting for the first page of the catalogue")

    def _export(self) -> None:
        service, inventory, counts = self._service, self._inventory, self._catalogue.counts
        scans, gauge, counter = self._crawler.progress, self._duty.gauge, service.metrics.counter
        service.not_ready = self._not_ready
        service.extend_report = lambda report: report.alerts.extend(self._alerts())
        service.stats = lambda: {
            "active": self._duty.is_active,
            "markets": len(inventory.index.listings),
            "eligible": inventory.ranking.eligible,
            "candidates": len(inventory.tracked),
            "follows": len(inventory.follows.rows),
            "checks": len(inventory.checks),
            "scanned": inventory.scanned,
            "scans": {kind: {"rows": scan.rows, **scan.results} for kind, scan in scans.items()},
            "requests": dict(counts),
        }
        gauge("catalogue_markets", "Open markets known", lambda: self._registry.candidates.header.markets)
        gauge("candidate_markets", "Markets in the registry", lambda: len(inventory.tracked))
        gauge("follows", "Names followed", lambda: {kind: len(inventory.follows.names(kind)) for kind in KINDS}, "kind")
        gauge("scan_rows", "Rows of the latest scan", lambda: {kind: scans[kind].rows for kind in scans}, "scan")
        gauge(
            "scan_age_seconds",
            "Since the last complete scan",
            lambda: {kind: time.monotonic() - scan.completed_at for kind, scan in scans.items()},
            "scan",
        )
        counter(
            "scans",
            "Scans of the catalogue",
            lambda: {(kind, result): count for kind in scans for result, count in scans[kind].results.items()},
            "scan",
            "result",
        )
        counter(
            "catalogue_requests",
            "Requests to the catalogue",
            lambda: {result: counts.get(result, 0) for result in ("ok", "error")},
            "result",
        )
        counter("catalogue_skipped_rows", "Rows that could not be read", lambda: counts.get("skipped", 0))
        counter("notices", "News from the stream, repeats included", lambda: self._notices, "kind")
