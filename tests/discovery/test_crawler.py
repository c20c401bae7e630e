import asyncio
from collections import Counter

import pytest

from polybus.discovery import crawler as module
from polybus.discovery.crawler import Crawler
from polybus.exchange.catalogue import CatalogueError, EventListing
from tests.discovery.rig import FILTER, Rig
from tests.support.listings import make_listing
from tests.support.waiting import until


class FakeCatalogue:
    """A catalogue with ten rows a page. Events in `broken` cannot be read, and a full scan stops at `gate`."""

    def __init__(self, listings):
        self.listings, self.broken = listings, set()
        self.pages, self.gate = Counter(), asyncio.Event()

    async def scan(self, *, most_traded):
        for start in range(0, len(self.listings), 10):
            if start and not most_traded:
                await self.gate.wait()
            self.pages["top" if most_traded else "full"] += 1
            yield self.listings[start : start + 10]

    async def events(self, slugs):
        if self.broken.intersection(slugs):
            raise CatalogueError("cannot reach it")
        return [EventListing(slug, [each for each in self.listings if each.record.event == slug]) for slug in slugs]

    async def refresh(self, markets):
        return []


@pytest.fixture
async def crawl(monkeypatch):
    monkeypatch.setattr(module, "BACKOFF", module.Backoff(0.01, 0.01))
    tasks = []

    def start(rig, catalogue):
        crawler = Crawler(rig.settings, catalogue, rig.inventory)
        tasks.append(asyncio.create_task(crawler.run()))
        return crawler

    yield start
    assert all(task.cancel() for task in tasks)


async def test_the_most_traded_are_ranked_and_refreshed_while_the_full_scan_goes_on(crawl):
    rig = Rig({FILTER + "max_markets": 10, "discovery.top_markets": 20, "discovery.top_interval_secs": 0.05})
    catalogue = FakeCatalogue([make_listing(number) for number in range(200)])
    crawler = crawl(rig, catalogue)
    await until(lambda: crawler.progress["top"].results["ok"] > 2)
    assert (rig.inventory.ranking.eligible, crawler.progress["top"].rows, rig.inventory.scanned) == (40, 20, False)
    catalogue.gate.set()
    await until(lambda: rig.inventory.scanned)
    assert (rig.inventory.ranking.eligible, catalogue.pages["full"]) == (200, 20)


async def test_the_full_scan_is_repeated_and_forgets_what_has_gone(crawl):
    rig, catalogue = (
        Rig({"discovery.full_interval_secs": 0.05}),
        FakeCatalogue([make_listing(1), make_listing(2, volume=0)]),
    )
    crawl(rig, catalogue)
    await until(lambda: rig.inventory.scanned)
    catalogue.listings.pop()
    await until(lambda: len(rig.inventory.index.listings) == 1)


async def test_a_failing_job_waits_longer_each_time_and_starts_over_after_a_success(monkeypatch):
    outcomes, waits = iter([False, False, False, True, False]), []

    async def job():
        if not next(outcomes):
            raise CatalogueError("cannot reach it")

    async def sleep(secs):
        waits.append(secs)
        if len(waits) == 5:
            raise TimeoutError

    rig = Rig()
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(asyncio, "sleep", sleep)
        await Crawler(rig.settings, FakeCatalogue([]), rig.inventory)._repeat(job, 0)
    assert waits == [0.5, 1, 2, 0, 0.5]


async def test_an_event_that_always_fails_holds_up_no_other(crawl):
    rig, catalogue = Rig(), FakeCatalogue([make_listing(number, basket=f"event-{number // 2}") for number in range(8)])
    catalogue.broken.add("event-0")
    crawler = crawl(rig, catalogue)
    await until(lambda: list(rig.inventory.baskets.wanted(9)) == ["event-0"])
    assert list(crawler.errors.values()) == ["cannot reach it"]
    catalogue.broken.clear()
    await until(lambda: not crawler.errors and not rig.inventory.baskets.wanted(9))
