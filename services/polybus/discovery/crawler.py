"""Asks the exchange's catalogue for what the inventory needs."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from polybus.discovery.inventory import Inventory
from polybus.exchange.catalogue import Catalogue, CatalogueError, Name
from polybus.runtime.config import Settings
from polybus.runtime.log import Log
from polybus.runtime.pacing import Backoff

EVENTS_AT_ONCE = 5
POLL_SECS = 0.5
WINDOW_POLL_SECS = 1
WINDOW_RETRY_SECS = 5
MISSING_WINDOWS = 3
BACKOFF = Backoff(0.5, 30)
MAX_FAILURES = 8
"""In a row. Up to then a job takes it that only some requests are refused, and goes on with the others."""
FIRST_DEPTH = 4
"""Volume is only part of a score, so the first refresh reads this many rows for each market that can be subscribed."""

Job = Callable[[], Awaitable[None]]

log = Log(__name__)


@dataclass
class Progress:
    rows: int = 0
    completed_at: float = field(default_factory=time.monotonic)
    results: Counter[str] = field(default_factory=lambda: Counter(ok=0, failed=0))


class Crawler:
    """Each job runs on its own, so that a scan of several minutes delays no check."""

    def __init__(self, settings: Settings, catalogue: Catalogue, inventory: Inventory) -> None:
        self.progress = {"top": Progress(), "full": Progress()}
        self.errors: dict[Job, str] = {}
        """The last error of each job that has not succeeded since."""
        self._settings, self._catalogue, self._inventory = settings, catalogue, inventory
        self._has_top = asyncio.Event()
        self._retry_at: dict[str, float] = {}

    async def run(self, *others: tuple[Job, float]) -> None:
        """`others` are further jobs that ask the catalogue, with their intervals."""
        timing = self._settings.discovery
        async with asyncio.TaskGroup() as jobs:
            for job, secs in others:
                jobs.create_task(self._repeat(job, secs))
            jobs.create_task(self._repeat(self._scan_top, timing.top_interval_secs))
            jobs.create_task(self._repeat(self._scan_all, timing.full_interval_secs))
            jobs.create_task(self._repeat(self._read_followed_events, timing.top_interval_secs))
            jobs.create_task(self._repeat(self._read_baskets, POLL_SECS))
            jobs.create_task(self._repeat(self._refresh, POLL_SECS))
            jobs.create_task(self._repeat(self._read_followed_series, WINDOW_POLL_SECS))

    async def _repeat(self, job: Job, secs: float) -> None:
        failures = 0
        while True:
            started = time.monotonic()
            try:
                await job()
            except CatalogueError as error:
                log.sparingly("cannot read the catalogue; keeping what is known", cause=str(error))
                self.errors[job] = str(error)
                failures += 1
                wait = BACKOFF.wait(failures)
            else:
                self.errors.pop(job, None)
                wait, failures = max(secs - (time.monotonic() - started), secs / 10), 0
            await asyncio.sleep(wait)

    async def read_events(self, slugs: list[str]) -> set[str]:
        """With their child events. Returns those that exist."""
        found = set()
        for start in range(0, len(slugs), EVENTS_AT_ONCE):
            for event in await self._catalogue.events(slugs[start : start + EVENTS_AT_ONCE]):
                try:  # the children first, so that an event with an open child does not pass for ended
                    for child in await self._catalogue.children(event) if event.id else ():
                        self._inventory.learn_child(child, event.slug, time.time())
                finally:
                    self._inventory.learn_event(event, time.time())
                found.add(event.slug)
        return found

    async def read_windows(self, series: str, ahead_secs: float, most: int | None = None) -> None:
        """Fetch the windows that are missing, by their slugs: listings leave some out, and show new ones late."""
        now_ms, missing = int(1000 * time.time()), 0
        for slug in self._catalogue.window_slugs(series, now_ms, now_ms + int(1000 * ahead_secs))[:most]:
            missing = 0 if await self._read_window(slug) else missing + 1
            if missing == MISSING_WINDOWS:  # the rest are not listed yet either
                return

    async def _read_window(self, slug: str) -> bool:
        if self._inventory.index.find(Name("slug", slug)):
            return True
        if time.monotonic() < self._retry_at.get(slug, 0):
            return False
        listing = await self._catalogue.find(Name("slug", slug))
        if listing is None or listing.ended:
            self._retry_at[slug] = time.monotonic() + WINDOW_RETRY_SECS
            return False
        self._inventory.learn([listing], time.time())
        return True

    async def _scan_top(self) -> None:
        depth = self._settings.discovery.top_markets
        if not self._has_top.is_set():
            depth = max(depth, FIRST_DEPTH * self._settings.exchange_config.market_filter.max_markets)
        await self._scan("top", depth)
        self._has_top.set()

    async def _scan_all(self) -> None:
        await self._has_top.wait()
        self._inventory.begin_full_scan()
        self._inventory.end_full_scan(await self._scan("full", None))
        log.info("scanned the whole catalogue", markets=len(self._inventory.index.listings))

    async def _scan(self, kind: str, depth: int | None) -> int:
        progress = self.progress[kind]
        progress.rows = 0
        pages = self._catalogue.scan(most_traded=depth is not None)
        try:
            async with contextlib.aclosing(pages):
                async for page in pages:
                    self._inventory.learn(page, time.time())
                    self._inventory.recompute(time.time())
                    progress.rows += len(page)
                    self.errors.pop(self._scan_all if depth is None else self._scan_top, None)
                    if depth is not None and progress.rows >= depth:
                        break
                    await asyncio.sleep(0)  # a catalogue need not wait between pages
        except CatalogueError:
            progress.results["failed"] += 1
            raise
        progress.results["ok"] += 1
        progress.completed_at = time.monotonic()
        return progress.rows

    async def _read_baskets(self) -> None:
        inventory = self._inventory
        # One event that always fails must not hold up the others: after a failure each is asked for alone, and in turn.
        while wanted := inventory.baskets.wanted(1 if self._read_baskets in self.errors else EVENTS_AT_ONCE):
            inventory.baskets.requeue(wanted)
            slugs = [slug for slug in dict.fromkeys(wanted.values()) if slug]
            events = {event.slug: event for event in await self._catalogue.events(slugs)}
            for event in events.values():
                inventory.learn_event(event, time.time())
            for basket, slug in wanted.items():
                inventory.learn_basket(basket, events.get(slug or ""), time.time())
            await asyncio.sleep(0)

    async def _refresh(self) -> None:
        failures = 0
        while due := self._inventory.due(time.time()):
            try:
                self._inventory.refreshed(due, await self._catalogue.refresh(due), time.time())
                failures = 0
            except CatalogueError as error:
                self._inventory.refreshes.failed(due, time.time())
                if (failures := failures + 1) == MAX_FAILURES:
                    raise
                log.sparingly("a look-up of markets failed", markets=len(due), cause=str(error))
            await asyncio.sleep(0)

    async def _read_followed_events(self) -> None:
        await _each(self._inventory.follows.names("event"), lambda slug: self.read_events([slug]))

    async def _read_followed_series(self) -> None:
        self._retry_at = {slug: at for slug, at in self._retry_at.items() if at > time.monotonic()}
        lead_secs = self._settings.discovery.series_lead_secs
        await _each(self._inventory.follows.names("series"), lambda series: self.read_windows(series, lead_secs))


async def _each(names: list[str], read: Callable[[str], Awaitable[object]]) -> None:
    """A name that is refused holds up no other. Its error is raised at the end."""
    last, failures = None, 0
    for start in range(0, len(names), EVENTS_AT_ONCE):
        reads = map(read, names[start : start + EVENTS_AT_ONCE])
        for result in await asyncio.gather(*reads, return_exceptions=True):
            if isinstance(result, CatalogueError):
                last, failures = result, failures + 1
            elif isinstance(result, BaseException):
                raise result
            else:
                failures = 0
        if failures >= MAX_FAILURES:
            break
    if last:
        raise last
