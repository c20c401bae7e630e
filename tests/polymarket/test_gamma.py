import time

import pytest

from polybus.exchange.catalogue import CatalogueError, Name
from polybus.polymarket import gamma as module
from polybus.polymarket.gamma import Gamma
from polybus.runtime.service.http_client import http_session
from polybus.sim import SimSettings
from polybus.sim.server import serve
from tests.support.settings import make_settings, venue_urls


@pytest.fixture
async def sim():
    async with serve(SimSettings(markets=20, catalogue=230, rate=0, depth=2, v2_every=3)) as sim:
        yield sim


@pytest.fixture
async def http():
    async with http_session() as http:
        yield http


def connect(sim, http, rate=1000):
    return Gamma(make_settings(venue_urls(f"{sim.host}:{sim.port}") | {"discovery.requests_per_sec": rate}), http)


@pytest.fixture
def gamma(sim, http, monkeypatch):
    monkeypatch.setattr(module, "PAGE_BACKOFF", module.Backoff(0, 0))
    monkeypatch.setattr(module, "PAGE_RETRIES", 2)
    monkeypatch.setattr(module, "MAX_PAUSE_SECS", 0)
    return connect(sim, http)


async def scan(gamma, most_traded=False):
    return [listing async for page in gamma.scan(most_traded=most_traded) for listing in page]


def ids(listings):
    return {each.record.market for each in listings}


async def test_paging_goes_on_when_the_limit_is_clamped(sim, gamma, monkeypatch):
    monkeypatch.setattr(module, "_EVERY_VERSION", [*module._EVERY_VERSION[:2], ("limit", "500")])
    listings = await scan(gamma, most_traded=True)
    tokens = {each.record.market: each.record.tokens for each in listings}
    assert len(tokens) == len(listings) > 250
    assert all(tokens[market.id] == tuple(market.tokens) for market in sim.venue.markets.values())
    assert any(market.version == "v2" for market in sim.venue.markets.values())
    assert (volumes := [each.volume_24h for each in listings]) == sorted(volumes, reverse=True)


async def test_an_odd_row_does_not_cost_its_page(sim, gamma):
    whole = ids(await scan(gamma))
    sim.venue.inject("odd_rows")
    assert ids(await scan(gamma)) >= whole
    assert gamma.counts["skipped"] >= 9


@pytest.mark.parametrize("status", [403, 429, 500, 0])
async def test_a_bad_page_is_asked_for_again_and_a_lasting_failure_is_named(sim, gamma, status):
    whole = ids(await scan(gamma))
    sim.venue.inject("gamma_error", status=status, after=1, count=2)
    assert ids(await scan(gamma)) == whole
    sim.venue.inject("gamma_error", status=status, after=1)
    with pytest.raises(CatalogueError, match="cannot reach Gamma"):
        await scan(gamma)
    with pytest.raises(CatalogueError):
        await gamma.find(Name("slug", "anything"))


async def test_a_repeating_cursor_fails_the_scan(sim, gamma):
    sim.venue.inject("repeat_cursor")
    with pytest.raises(CatalogueError, match="cursor repeats"):
        await scan(gamma)


async def test_unrelated_rows_from_an_ignored_filter_are_left_out(sim, gamma):
    sim.venue.inject("ignore_filters")
    assert await gamma.find(Name("id", "0x" + "0" * 64)) is None
    assert await gamma.find(Name("token", "123")) is None
    wanted = {market.id: None for market in list(sim.venue.markets.values())[:6]}
    assert ids(await gamma.refresh(wanted)) <= wanted.keys()


@pytest.mark.parametrize("count", [2, 10])
async def test_a_refresh_finds_open_and_closed_markets(sim, gamma, count):
    markets = [market for market in sim.venue.markets.values() if not market.neg_risk][:count]
    sim.venue.inject("close_quietly", market=markets[0].id)
    found = await gamma.refresh({market.id: market.slug for market in markets} | {"0xnone": "none"})
    assert {each.record.market: each.ended for each in found} == {each.id: each is markets[0] for each in markets}


async def test_a_window_that_is_only_under_events_is_found(sim, gamma):
    sim.venue.inject("series_only_in_events")
    slug = gamma.window_slugs("btc-updown-5m", now := int(1000 * time.time()), now)[1]
    assert (await gamma.find(Name("slug", slug))).record.series == "btc-updown-5m"


async def test_an_event_has_the_members_that_listings_miss(sim, gamma):
    sim.venue.inject("thin_events")
    events = await gamma.events([*sim.venue.neg_risk_events, "no-such-event", "..", "a/../b?c"])
    assert [(len(each.listings), each.exhaustive) for each in events] == [(4, True), (6, False)]


async def test_requests_keep_to_the_pace(sim, http):
    gamma, started = connect(sim, http, rate=20), time.monotonic()  # events go at twice that
    await gamma.events([f"event-{number}" for number in range(50)])
    assert time.monotonic() - started >= (50 - 40) / 40
