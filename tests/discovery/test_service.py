import asyncio
import json

import pytest
import pytest_asyncio

from tests.discovery.pair import pair
from tests.discovery.rig import FILTER
from tests.support.waiting import until

SERIES = "btc-updown-5m"
shared = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tmp_path_factory):
    """Twenty markets pass the filter and 300 do not. NATS takes only small messages."""
    config = tmp_path_factory.mktemp("nats") / "nats.conf"
    config.write_text("max_payload: 32768")
    values = {FILTER + "max_markets": 26, "discovery.top_interval_secs": 1, "follow.markets": ["no-such-markt"]}
    async with pair(
        {"markets": 20, "catalogue": 300}, values | {"discovery.requests_per_sec": 200}, ("-c", config)
    ) as made:
        await made.start("discovery", "governor")
        await made.planned(lambda plan: len(plan) >= 20)
        await until(lambda: made.health and made.health["coverage"]["catalogue"] > 320)
        yield made


def singles(cluster):
    return [each for each in cluster.venue.markets.values() if not each.neg_risk and not each.event.series]


async def filtered_out(cluster):
    rows = (await cluster.ask("get.markets", {"state": "listed", "limit": 30}))["markets"]
    return [row["record"] for row in rows if not row["record"]["series"] and not row["record"]["basket"]]


@shared
async def test_a_market_is_found_by_any_of_its_names(cluster):
    market = singles(cluster)[0]
    page = f"https://polymarket.com/event/{market.event.slug}"
    for name in (market.slug, market.id, market.tokens[1], page, f"{page}/{market.slug}?tid=1"):
        found = await cluster.ask("get.market", {"market": name})
        assert (found["type"], found["market"], found["state"]) == ("market", market.id, "subscribed")
    [announced] = cluster.heard("subscribed", market.id)
    assert (announced["subject"], announced["source"]) == (f"pm.v1.market.{found['group']}.{market.id}", "sim")


@shared
async def test_events_and_series_are_found(cluster):
    replies = [await cluster.ask("get.market", {"market": slug}) for slug in cluster.venue.neg_risk_events]
    baskets = [reply["markets"][0]["basket"] for reply in replies]
    assert [(basket["size"], basket["complete"]) for basket in baskets] == [(4, True), (6, False)]
    series = await cluster.ask("get.series.btc-up-or-down-5m")
    assert (series["group"], series["current"]["end_ms"]) == (SERIES, series["next"]["start_ms"])


@shared
async def test_a_name_that_matches_nothing_gets_near_matches(cluster):
    slug = singles(cluster)[0].slug
    for subject, typo, meant in (("ctl.follow", slug[:3] + slug[4:], slug), ("get.market", "btc-updwn-5m", SERIES)):
        reply = await cluster.ask(subject, {"market": typo} | ({"owner": "me"} if subject == "ctl.follow" else {}))
        assert reply["code"] == "unknown_market"
        assert f"did you mean {meant!r}" in reply["error"]
    await until(lambda: any("cannot follow 'no-such-markt'" in reason for reason in cluster.health["reasons"]))
    assert "no-such-markt" in cluster.health["followed_not_live"]


@shared
async def test_near_matches_are_of_the_kind_asked_for(cluster):
    as_event = await cluster.ask("get.market", {"event": SERIES})
    assert as_event["code"] == "unknown_market" and repr(SERIES) not in as_event["error"].partition("did you mean")[2]
    as_series = await cluster.ask("get.market", {"series": "btc-updwn-5m"})
    assert as_series["error"].endswith(f"did you mean {SERIES!r}?")


@shared
@pytest.mark.parametrize(
    ("subject", "body"),
    [
        ("get.market", b"not json"),
        ("get.market", {"market": "a", "event": "b"}),
        ("get.market", {"market": " "}),
        ("get.markets", {"limit": 10**6}),
        ("ctl.follow", {"market": "a"}),
        ("ctl.follow", {"market": "a", "owner": "me", "ttl_secs": -1}),
        ("ctl.unfollow", {"market": "a", "owner": "config"}),
    ],
)
async def test_a_bad_request_is_refused(cluster, subject, body):
    assert (await cluster.ask(subject, body))["code"] == "bad_request"


@shared
async def test_a_search_is_paged_under_the_payload_limit(cluster):
    async def read_in_order_of_rank():
        """The first page fixes the order, but each row has its rank of the moment, which changes every second here."""
        rows, offset, pages = [], 0, 0
        while offset is not None:
            page = await cluster.ask("get.markets", {"offset": offset, "limit": 1000})
            rows, offset, pages = rows + page["markets"], page["next_offset"], pages + 1
        assert pages > 5
        assert len({row["record"]["market"] for row in rows}) == len(rows) == page["total"]
        ranks = [row["rank"] for row in rows if row["record"]["state"] == "subscribed"]
        return ranks == sorted(ranks) == [row["rank"] for row in rows[: len(ranks)]] and rows

    rows = await until(read_in_order_of_rank)
    assert all(row["record"]["reason"] for row in rows)

    market = singles(cluster)[0]
    for query in (market.question.upper(), market.tokens[0]):
        found = (await cluster.ask("get.markets", {"query": query, "state": "subscribed"}))["markets"]
        assert market.id in {row["record"]["market"] for row in found} and len(found) < 5


@shared
async def test_follows_have_owners_and_a_time_to_live(cluster):
    records = await filtered_out(cluster)
    first, slug = records[0]["market"], records[0]["slug"]
    await cluster.ask("ctl.follow", {"market": slug, "owner": "one"})
    assert (await cluster.ask("ctl.follow", {"market": first, "owner": "two", "ttl_secs": 60}))["expires_ms"]
    await cluster.planned(lambda plan: first in plan and plan[first].followed)
    reply = await cluster.ask("ctl.unfollow", {"market": first, "owner": "one"})
    assert (reply["removed"], reply["other_owners"]) == (True, ["two"])
    assert not (await cluster.ask("ctl.unfollow", {"market": slug, "owner": "one"}))["removed"]
    assert not cluster.heard("dropped", first)

    await cluster.ask("ctl.follow", {"market": first, "owner": "two", "ttl_secs": 0.1})
    [dropped] = await until(lambda: cluster.heard("dropped", first))
    assert "is under min_" in dropped["reason"]


@shared
async def test_news_from_the_stream_and_quiet_closures_are_announced_once(cluster):
    new, quiet = cluster.venue.open_market("a.b *> <script>\x1b[2J"), singles(cluster)[3]
    cluster.venue.inject("close_quietly", market=quiet.id)
    for _ in range(3):
        await cluster.notify("listed", new.id, slug=new.slug)
    [listed] = await until(lambda: cluster.heard("listed", new.id))
    assert (listed["record"]["slug"], listed["subject"].count(".")) == (new.slug, 4)
    await cluster.planned(lambda plan: new.id in plan)
    for _ in range(3):
        await cluster.notify("resolved", new.id, winner=new.tokens[1])
    await until(lambda: cluster.heard("resolved", new.id))
    await until(lambda: cluster.heard("closed", quiet.id))
    await cluster.planned(lambda plan: not {new.id, quiet.id} & plan.keys())
    assert [each["record"]["winner"] for each in cluster.heard("resolved")] == [new.tokens[1]]
    assert (len(cluster.heard("closed")), len(cluster.heard("listed", new.id))) == (1, 1)
    assert not cluster.heard("dropped", quiet.id)
    assert (await cluster.ask("ctl.follow", {"market": quiet.id, "owner": "me"}))["code"] == "bad_request"


@shared
async def test_only_opened_opportunities_count_for_the_score(cluster):
    counted, ignored = (market.id for market in singles(cluster)[5:7])

    async def factor(market):
        return (await cluster.ask("get.markets", {"query": market}))["markets"][0]["factors"]["opportunity"]

    async def has_risen():
        return await factor(counted) > 0.6

    for kind, market in (("changed", ignored), ("closed", ignored), ("opened", counted)):
        await cluster.nc.publish(
            "pm.v1.arb.group", json.dumps({"type": kind, "source": "sim", "legs": [{"market": market}]}).encode()
        )
    await until(has_risen)
    assert await factor(ignored) == 0.5


@shared
async def test_a_failing_gamma_is_reported_and_changes_nothing(cluster):
    def is_reported():
        return any(reason.startswith("cannot reach Gamma") for reason in cluster.health["reasons"])

    plan, fault = await cluster.plan(), cluster.venue.inject("gamma_error", status=403)
    await until(is_reported)
    assert (await cluster.ask("get.market", {"market": "unheard-of"}))["code"] == "not_ready"
    assert (await cluster.ask("get.market", {"market": next(iter(plan))}))["state"] == "subscribed"
    assert (await cluster.plan()).keys() == plan.keys()
    cluster.venue.heal(fault)
    await until(lambda: not is_reported())


async def test_failovers_restarts_and_lost_servers_unsubscribe_nothing():
    values = {"follow.series": ["btc-up-or-down-1h"], FILTER + "max_markets": 14}
    async with pair({"markets": 20, "catalogue": 30, "series": ("btc-updown-1h",)}, values) as cluster:
        await cluster.start("discovery", "governor")
        await until(lambda: cluster.health and cluster.health["coverage"]["catalogue"] > 50)
        standbys = [await cluster.start(name) for name in ("discovery", "governor")]
        followed = (await filtered_out(cluster))[0]["market"]
        await cluster.ask("ctl.follow", {"market": followed, "owner": "me"})
        plan = await cluster.planned(lambda plan: followed in plan and any(row.record.series for row in plan.values()))
        plan = {market: row for market, row in plan.items() if row.followed or row.record.basket}
        await until(lambda: cluster.heard("subscribed", followed))
        cluster.announcements.clear()

        async def is_unchanged():
            assert (await cluster.ask("get.markets", {"query": followed}))["markets"][0]["followed_by"] == ["me"]
            assert (await cluster.ask("get.status"))["health"]["coverage"]["subscribed"] >= len(plan)
            await cluster.planned(lambda now: now.items() >= plan.items())

        assert b"\npolybus_health_level " not in standbys[1].metrics.render()
        await until(lambda: not any(standby.not_ready() for standby in standbys))
        await cluster.stop("discovery", "governor")
        await until(lambda: all(standby.stats()["active"] for standby in standbys))
        await is_unchanged()
        assert b"\npolybus_health_level " in standbys[1].metrics.render()

        cluster.redis.kill()
        refused = await cluster.ask("ctl.follow", {"market": followed, "owner": "late"})
        assert (refused["code"], standbys[0].not_ready()) == ("not_ready", "waiting for Redis")
        # The worst case: discovery is lost with Redis, Gamma is away, and NATS restarts.
        await cluster.stop("discovery")
        cluster.venue.inject("gamma_error", status=500)
        cluster.nats.kill()
        successor = await cluster.start("discovery")
        await asyncio.to_thread(cluster.nats.start)
        await asyncio.to_thread(cluster.redis.start)
        await until(lambda: successor.stats()["active"] and standbys[1].stats()["active"])
        await is_unchanged()
        assert not [each for each in cluster.announcements if each["market"] in plan]
