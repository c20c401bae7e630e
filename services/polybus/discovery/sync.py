"""The catalogue sync: reads the exchange's catalogue, and writes candidates and follows to the registry."""

import asyncio
import time
from collections.abc import Iterable

from polybus.discovery.candidates import CandidateList
from polybus.discovery.configured import ConfiguredFollows
from polybus.discovery.crawler import Crawler
from polybus.discovery.inventory import Inventory
from polybus.discovery.requests import CONFIG_OWNER, MarketRequests, Resolver
from polybus.discovery.search import Search
from polybus.exchange.catalogue import Catalogue, Scorer
from polybus.registry import Registry
from polybus.registry.leadership import Leadership, pause_secs
from polybus.runtime.config import Settings

UPKEEP_SECS = 1.0
SAVE_SECS = 2.0
MAX_ALERTS = 5


class CatalogueSync:
    """It scans from the start, so that a cold start is quick, and writes only while this instance is active."""

    def __init__(
        self, settings: Settings, catalogue: Catalogue, scorer: Scorer, registry: Registry, leadership: Leadership
    ):
        self.inventory = inventory = Inventory(settings, scorer)
        self.crawler = Crawler(settings, catalogue, inventory)
        self._candidate_list = CandidateList(settings, inventory)
        self.search = Search(catalogue, inventory, self._candidate_list)
        resolver = Resolver(catalogue, inventory, self.crawler, self.search)
        self.requests = MarketRequests(inventory, self._candidate_list, resolver, self._save_follows)
        self._configured = ConfiguredFollows(settings.follow, inventory, resolver, self.requests)
        self._registry, self._leadership = registry, leadership
        self._writing = asyncio.Lock()
        self._unwritten = True
        self._saved_follows = -1
        self._plan_is_ours = False
        self._next_listing = self._next_upkeep = 0.0
        self.plan_changed(())

    async def crawl(self) -> None:
        await self.crawler.run((self._configured.look_up, 1))

    def plan_changed(self, changed: Iterable[str]) -> None:
        plan = self._registry.plan
        is_ours = plan.header.venue == self._candidate_list.venue
        if is_ours != self._plan_is_ours:
            changed, self._plan_is_ours = {*plan.rows, *self.inventory.subscribed}, is_ours
        self._candidate_list.budget = plan.header
        self.inventory.apply_plan({each: plan.rows.get(each) if is_ours else None for each in changed}, time.time())

    def take_over(self) -> None:
        """Carry on from the registry's tables."""
        follows, candidates = self.inventory.follows, self._registry.candidates
        self._candidate_list.restore(candidates.rows, candidates.header, time.time())
        for follow in [each for each in follows.rows.values() if each.owner != CONFIG_OWNER]:
            follows.remove(follow)
        for follow in filter(self._configured.still_asks_for, self._registry.follows.rows.values()):
            follows.add(follow)
        self._unwritten = True

    async def step(self) -> None:
        inventory, now = self.inventory, time.monotonic()
        if upkeep := now >= self._next_upkeep:
            self._next_upkeep = now + UPKEEP_SECS
            self._drop_foreign_follows()
            inventory.advance(time.time())
        if not self._leadership.is_active:
            return
        inventory.recompute(time.time())
        while inventory.announcements:
            kind, market = inventory.announcements.popleft()
            if listing := inventory.index.listings.get(market):
                self._leadership.announce(kind, self._candidate_list.record(listing))
        if upkeep or self._unwritten or self._is_due():
            await self._write()

    def alerts(self) -> list[str]:
        return [*list(self.crawler.errors.values())[:1], *self._configured.alerts()][:MAX_ALERTS]

    def not_ready(self) -> str | None:
        if self.inventory.index.listings or self.crawler.progress["top"].results["ok"]:
            return None
        return next(iter(self.crawler.errors.values()), "waiting for the first page of the catalogue")

    def _drop_foreign_follows(self) -> None:
        """Those made against a simulator mean nothing to the real venue, and the other way round."""
        follows, source = self.inventory.follows, self.inventory.source
        if source:
            for follow in [each for each in follows.rows.values() if each.source not in ("", source)]:
                follows.remove(follow)

    def _is_due(self) -> bool:
        is_time = time.monotonic() >= self._next_listing
        return self.inventory.follows_changed or (is_time and self._candidate_list.is_outdated)

    async def _write(self) -> bool:
        """Says whether the follows are stored. Writing what has not changed is how an emptied Redis is refilled."""
        follows, registry = self.inventory.follows, self._registry
        async with self._writing:
            revision, unsaved = follows.revision, follows.revision != self._saved_follows
            if not self._leadership.is_active or not await registry.follows.write(follows.rows if unsaved else None):
                return False
            self._saved_follows = revision
            if self._leadership.is_active:
                await self._write_candidates()
            return True

    async def _write_candidates(self) -> None:
        inventory, candidate_list, configured, rows = self.inventory, self._candidate_list, self._configured, None
        inventory.recompute(time.time())
        if candidate_list.awaiting_follows != bool(configured.untried):
            candidate_list.awaiting_follows, self._unwritten = bool(configured.untried), True
        if self._unwritten or self._is_due():
            rows, self._unwritten = candidate_list.candidates(time.time()), True
            self._next_listing = time.monotonic() + pause_secs(len(rows))
        if await self._registry.candidates.write(
            rows, candidate_list.summary([*configured.untried, *configured.refused])
        ):
            self._unwritten = False

    async def _save_follows(self) -> bool:
        try:
            async with asyncio.timeout(SAVE_SECS):
                return await asyncio.shield(self._write())
        except TimeoutError:
            return False
