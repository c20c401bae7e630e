"""Discovery and the governor against a Gamma whose rows each test writes."""

import contextlib
import json
import time
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from polybus.client import connect
from polybus.discovery import refresh
from polybus.registry import Registry
from polybus.registry.records import Assignment, Budget, CatalogueSummary, Follow
from tests.discovery.pair import pair
from tests.discovery.rig import Rig
from tests.support.listings import make_candidate
from tests.support.markets import make_market
from tests.support.waiting import until

SHORT = "0x01" + "ab" * 30
LONG = SHORT + "00"


def row(number, event=None, **fields):
    return {
        "conditionId": f"0x{number:064x}",
        "slug": f"market-{number}",
        "outcomes": '["Yes", "No"]',
        "clobTokenIds": json.dumps([f"{number}01", f"{number}02"]),
        "events": [{"slug": event or f"event-{number}"}],
    } | fields


def v2_row(number, market, **fields):
    return row(number, conditionId=market, version="v2", positionIds=[f"{number}11", f"{number}12"], **fields)


class Gamma:
    """Scans show nothing, so that every row has to be looked up. `refuses` gives a request's status, or None."""

    def __init__(self, markets, events):
        self.markets, self.events, self.refuses = markets, events, lambda request: None

    async def answer(self, request):
        if status := self.refuses(request):
            return web.Response(status=status)
        table, _, rest = request.path.strip("/").partition("/")
        if rest.startswith("slug/"):
            found = [each for each in getattr(self, table) if each["slug"] == rest.removeprefix("slug/")]
            return web.json_response(self._whole(found[0])) if found else web.Response(status=404)
        if table == "events":  # it ignores the filter, and leaves the markets out
            return web.json_response(self.events)
        ids, tokens = (set(request.query.getall(name, ())) for name in ("condition_ids", "position_ids"))
        named = (each for each in self.markets if each["conditionId"] in ids or tokens & {*each.get("positionIds", ())})
        closed = request.query["closed"] == "true"
        return web.json_response({"markets": [each for each in named if each.get("closed", False) == closed]})

    def _whole(self, found):
        return found | {"markets": [each for each in self.markets if each["events"][0]["slug"] == found["slug"]]}


@contextlib.asynccontextmanager
async def serving(markets, events=(), *, start=True):
    gamma, app = Gamma(markets, list(events)), web.Application()
    app.router.add_get("/{path:.*}", gamma.answer)
    async with TestServer(app) as server:
        values = {"discovery.top_interval_secs": 0.5, "discovery.requests_per_sec": 500}
        values["exchange_config.connections.gamma_url"] = gamma.url = str(server.make_url(""))
        async with pair({"markets": 1, "series": []}, values) as cluster:
            if start:
                await cluster.start("discovery", "governor")
            yield cluster, gamma


async def follow(cluster, name):
    async def taken():
        reply = await cluster.ask("ctl.follow", {"market": name, "owner": "me"})
        return reply.get("code") != "not_ready" and reply

    return await until(taken)


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr(refresh, "OVERDUE_SECS", (0.1, 0.1))
    monkeypatch.setattr(refresh, "_SLOT_SECS", 0.1)


@pytest.mark.parametrize(("served", "asked"), [(SHORT, LONG), (LONG, SHORT.upper()), (SHORT, "111")])
async def test_a_v2_market_is_one_market_under_either_spelling(served, asked):
    async with serving([v2_row(1, served)]) as (cluster, gamma):
        gamma.refuses = lambda request: 422 if {*request.query.getall("condition_ids", ())} - {served} else None
        assert (await follow(cluster, asked)).get("name") == LONG
        await cluster.planned(lambda plan: list(plan) == [LONG])
        for name in (SHORT, LONG, LONG.upper()):
            page = await cluster.ask("get.markets", {"query": name})
            assert [each["record"]["market"] for each in page["markets"]] == [LONG]
        assert (await cluster.ask("ctl.unfollow", {"market": SHORT, "owner": "me"}))["removed"]


async def test_a_registry_with_the_short_spelling_opens_and_is_rewritten():
    async with serving([v2_row(1, SHORT)], start=False) as (cluster, gamma):
        follow = Follow("market", SHORT, "me", "market-1", "venue")
        record = make_market(1, market=SHORT, source="venue")
        stored = {
            "follows": {follow.key: follow},
            "plan": {SHORT: Assignment(record, 0, followed=True)},
            "candidates": {SHORT: make_candidate(1, market=SHORT, followed=True)},
        }
        registry = Registry(cluster.client)
        venue = Rig({"exchange_config.connections.gamma_url": gamma.url}).candidate_list.venue
        for (name, rows), header in zip(stored.items(), (None, Budget(venue), CatalogueSummary(venue)), strict=True):
            await getattr(registry, name).write(rows, header)
        assert list(await cluster.plan()) == [LONG]
        assert (await registry.market(LONG)).market == (await registry.by_token("101")).record.market == LONG

        async def rewritten():
            tables = [await cluster.client.hgetall(getattr(registry, name).rows_key) for name in stored]
            return [[key.decode() for key in table] for table in tables] == [[f"market {LONG!r} me"], [LONG], [LONG]]

        await cluster.start("discovery", "governor")
        await until(rewritten)
        assert (await cluster.ask("ctl.unfollow", {"market": LONG, "owner": "me"}))["removed"]


async def test_a_four_hour_series_is_found_from_cold():
    now = datetime.now(ZoneInfo("America/New_York"))
    first = now.replace(hour=now.hour // 4 * 4, minute=0, second=0, microsecond=0)
    starts = [int((first + timedelta(hours=4 * index)).timestamp()) for index in range(3)]
    rows = [row(number, slug=f"abc-updown-4h-{start}") for number, start in enumerate(starts, 1)]
    async with serving(rows) as (cluster, _):
        assert (await follow(cluster, "abc-updown-4h")).get("kind") == "series"
        series = await cluster.ask("get.series.abc-updown-4h")
        assert series["current"]["start_ms"] <= 1000 * time.time()
        assert series["current"]["end_ms"] == series["next"]["start_ms"]


async def test_following_a_game_covers_its_child_events():
    markets = [row(1, "game"), row(2, "game"), row(3, "game-more"), row(4, "other")]
    events = [{"id": "7", "slug": "game"}, {"id": "8", "slug": "game-more", "parentEventId": 7}]
    async with serving(markets, [*events, {"id": "9", "slug": "other", "parentEventId": 70}]) as (cluster, gamma):
        reply = await follow(cluster, "https://polymarket.com/sports/mlb/game")
        assert sorted((each["slug"], each["group"]) for each in reply["markets"]) == [
            (f"market-{number}", reply["group"]) for number in (1, 2, 3)
        ]
        gamma.markets.append(row(5, "game-late"))
        gamma.events.append({"id": "10", "slug": "game-late", "parentEventId": 7})
        await cluster.planned(lambda plan: len(plan) == 4)

        await cluster.stop("discovery")
        await cluster.start("discovery")
        for each in markets[:2]:
            each["closed"] = True
        plan = await cluster.planned(lambda plan: len(plan) == 2)
        assert {each.record.group for each in plan.values()} == {"game"} and not cluster.heard("dropped")
        assert (await cluster.ask("ctl.unfollow", {"event": "game", "owner": "me"}))["removed"]


async def test_a_feed_of_a_game_has_a_child_that_was_subscribed_under_its_own_group():
    markets = [row(1, "game"), row(2, "game"), row(3, "game-more")]
    events = [{"id": "7", "slug": "game"}, {"id": "8", "slug": "game-more", "parentEventId": 7}]
    async with serving(markets, events) as (cluster, _), connect(cluster.nats.url) as client:
        await follow(cluster, "market-3")
        await until(lambda: cluster.heard("subscribed"))
        await until(lambda: is_subscribed(cluster, "market-3"))
        feed = await client.follow(event="game")
        announcements = feed.lifecycle()
        markets[2]["closed"] = True
        async for message in announcements:
            if message.type == "closed":
                break
        assert (len(feed.records), message.record.slug, message.record.group) == (3, "market-3", "game-more")


async def is_subscribed(cluster, name):
    return (await cluster.ask("get.market", {"market": name}))["state"] == "subscribed"


async def test_a_disputed_result_names_no_winner_until_it_is_resolved():
    async with serving([market := row(1)]) as (cluster, _):
        await follow(cluster, "market-1")
        market |= {"closed": True, "outcomePrices": '["1", "0"]', "umaResolutionStatus": "disputed"}
        [closed] = await until(lambda: cluster.heard("closed"))
        assert [closed["record"].get(name) for name in ("winner", "payouts", "final")] == [None, ["1", "0"], False]
        market |= {"outcomePrices": '["0", "1"]', "umaResolutionStatus": "resolved"}
        [resolved] = await until(lambda: cluster.heard("resolved"))
        assert [resolved["record"][name] for name in ("winner", "payouts", "final")] == ["102", ["0", "1"], True]


async def test_a_split_that_closed_before_the_start_is_found_with_its_payouts():
    split = row(1, closed=True, outcomePrices='["0.5", "0.5"]', umaResolutionStatus="resolved")
    async with serving([split]) as (cluster, _), connect(cluster.nats.url) as client:
        found = msgspec.to_builtins(await client.find(split["conditionId"]))
        assert (found["winner"], found.get("payouts"), found.get("final")) == (None, ("0.5", "0.5"), True)


@pytest.mark.parametrize(
    "refuses",
    [
        lambda request: 414 if len(request.query.getall("condition_ids", ())) > 6 else None,
        lambda request: 422 if f"0x{1:064x}" in request.query.getall("condition_ids", ()) else None,
        lambda request: 500 if f"0x{3:064x}" in str(request.url) or request.path.endswith("/market-3") else None,
    ],
    ids=["too many", "one id", "one market by any name"],
)
async def test_a_refused_look_up_holds_up_no_closure(refuses):
    markets = [row(number, "race") for number in range(1, 21)]
    async with serving(markets, [{"slug": "race"}]) as (cluster, gamma):
        await follow(cluster, "race")
        await cluster.planned(lambda plan: len(plan) == 20)
        gamma.refuses, gamma.events = refuses, []
        for each in markets[3:]:
            each["closed"] = True
        await cluster.planned(lambda plan: len(plan) == 3)


async def test_a_followed_event_that_is_refused_holds_up_no_other():
    markets = [row(number, f"race-{number // 2}") for number in range(2, 6)]
    async with serving(markets, [{"slug": "race-1"}, {"slug": "race-2"}]) as (cluster, gamma):
        for name in ("race-1", "race-2"):
            await follow(cluster, name)
        gamma.refuses = lambda request: 403 if request.path.endswith("race-1") else None
        markets.append(row(9, "race-2"))
        await cluster.planned(lambda plan: len(plan) == 5)
