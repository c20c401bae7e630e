from polybus.replay import requests
from polybus.replay.player import Schedule
from polybus.wire.catalogue import FollowRequest, MarketRequest, SearchRequest
from tests.support.markets import make_market

SERIES = {"series": "btc-updown-5m", "group": "btc-updown-5m"}
WINDOWS = [make_market(n, **SERIES, start_ms=n * 100, end_ms=n * 100 + 100) for n in (3, 1, 2)]
MEMBERS = [make_market(n, event="cup", group="cup", state=state) for n, state in ((4, "subscribed"), (5, "closed"))]
RECORDS = WINDOWS + MEMBERS


def follow(now_ms=150, **name):
    request = FollowRequest(owner="bot", **name)
    reply = requests.following(request, requests.find(request, RECORDS, now_ms))
    return reply.kind, reply.group, [record.slug for record in reply.markets]


def test_a_series_rolls_with_the_replays_clock():
    assert follow(market="btc-updown-5m") == ("series", "btc-updown-5m", ["market-1", "market-2"])
    assert follow(200, series="btc-updown-5m")[2] == ["market-2", "market-3"]
    early = requests.find(MarketRequest(series="btc-updown-5m"), RECORDS, 0)
    assert (early.current, early.next.slug) == (None, "market-1")


def test_events_and_markets():
    assert follow(market="https://polymarket.com/event/cup/") == ("event", "cup", ["market-4"])
    assert follow(event="event-2") == ("market", "btc-updown-5m", ["market-2"])
    assert follow(market="502") == ("market", "cup", ["market-5"])
    assert requests.find(MarketRequest(event="market-4"), RECORDS, 0) is None


def test_search_pages_and_filters():
    page = requests.search(SearchRequest(query="MARKET", state="subscribed", offset=1, limit=2), RECORDS)
    assert ([row.record.slug for row in page.markets], page.total, page.next_offset) == (["market-1", "market-2"], 4, 3)


def test_an_outage_of_the_recorder_is_not_sat_out():
    schedule = Schedule(speed=2, at_us=0, now=100)
    assert [schedule.due(at_us) for at_us in (1_000_000, 3_600_000_000)] == [100.5, 103]
