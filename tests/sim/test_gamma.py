"""Gamma's listings and rows, and the REST books."""

import json
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest

from polybus.sim import SimSettings, Venue
from tests.sim.subscriber import START_MS, Subscriber, make_venue, run

BOTH = {"version": ["v1", "v2"]}


@pytest.fixture
def venue():
    return make_venue(markets=30, catalogue=200, rate=0, quirks=False)


def page(venue, table="markets", **query):
    return venue.gamma.get(f"/{table}/keyset", urlencode(query, doseq=True)).json()


def scan(venue, table="markets", **query):
    rows, query = [], {"limit": 37, **query}
    while True:
        answer = page(venue, table, **query)
        rows += answer[table]
        if "next_cursor" not in answer:
            return rows
        query["after_cursor"] = answer["next_cursor"]


def ids(rows):
    return [row["id"] for row in rows]


def tokens(row):
    return tuple(row["positionIds"] if row.get("version") == "v2" else json.loads(row["clobTokenIds"]))


@pytest.mark.parametrize("ascending", [True, False])
@pytest.mark.parametrize("order", ["id", "volume24hr", "liquidityNum", "endDate"])
def test_paging_gives_each_market_once_and_in_order(venue, order, ascending):
    rows = scan(venue, order=order, ascending=ascending, **BOTH)
    assert len(rows) == len(set(ids(rows))) == 30 + 2 + 200
    values = [int(row["id"]) if order == "id" else row.get(order, 0) for row in rows]
    assert values == sorted(values, reverse=not ascending)
    assert all(row["simulated"] is True for row in rows)


def day(days):
    return f"{datetime.fromtimestamp(START_MS / 1000 + days * 86400, UTC):%Y-%m-%dT%H:%M:%SZ}"


@pytest.mark.parametrize(
    ("query", "keeps"),
    [
        ({"liquidity_num_min": 300}, lambda row: row["liquidityNum"] >= 300),
        ({"volume_num_min": 9000}, lambda row: row.get("volumeNum", 0) >= 9000),
        ({"end_date_min": day(50), "end_date_max": day(150)}, lambda row: day(50) <= row["endDate"] <= day(150)),
        ({"tag_id": 1}, lambda row: row["events"][0]["tags"][0]["id"] == "1"),
        ({"active": "false", "archived": "true", "acceptingOrders": "false", "colour": "red"}, lambda row: True),
    ],
)
def test_filters_agree_with_the_rows(venue, query, keeps):
    order = {"order": "volume24hr", "ascending": False}
    expected = [row for row in scan(venue, **order) if keeps(row)]
    assert len(expected) > 20
    assert scan(venue, **order, **query) == expected


def test_a_big_catalogue_is_made_on_demand():
    venue = make_venue(catalogue=5_000_000)
    answer = page(venue, limit=500, order="liquidityNum", ascending=True)
    assert len(answer["markets"]) == 100
    assert "next_cursor" in answer
    assert not any("volume24hr" in row for row in answer["markets"])
    assert page(venue, end_date_min=day(400)) == {"markets": []}


def test_markets_are_found_by_each_of_their_names(venue):
    rows = scan(venue, **BOTH)[::40]
    for name, values in {
        "id": ids(rows),
        "slug": [row["slug"] for row in rows],
        "condition_ids": [row["conditionId"] for row in rows],
        "clob_token_ids": [token for row in rows for token in tokens(row)],
    }.items():
        assert scan(venue, **{name: [*values, "0"]}, **BOTH) == rows
    for row in rows:
        event = row["events"][0]
        assert venue.gamma.get(f"/markets/slug/{row['slug']}").json() == row
        assert venue.gamma.get(f"/markets/{row['id']}").json() == row
        assert row["id"] in ids(venue.gamma.get(f"/events/slug/{event['slug']}").json()["markets"])
        assert venue.gamma.get(f"/events/{event['id']}").json()["slug"] == event["slug"]


@pytest.mark.parametrize(
    ("path", "query", "status"),
    [
        ("/markets/slug/another-question-100000001", "", 404),
        ("/markets/slug/100000001", "", 404),
        ("/teams", "", 404),
        ("/markets/keyset", "after_cursor=x", 422),
        ("/markets/keyset", "limit=many", 422),
        ("/markets/keyset", "end_date_min=soon", 422),
        ("/markets", "offset=5000", 422),
    ],
)
def test_bad_requests(venue, path, query, status):
    answer = venue.gamma.get(path, query)
    assert (answer.status, list(answer.json())) == (status, ["error"])


def test_the_version_decides_which_tokens_have_books(venue):
    assert {row.get("version") for row in scan(venue)} == {None, "v1"}
    rows = [row for row in scan(venue, **BOTH) if "positionIds" in row and row["active"]]
    assert {row["version"] for row in rows} == {"v1", "v2"}
    for row in rows:
        listed = [*row["positionIds"], *json.loads(row["clobTokenIds"])]
        assert {book["asset_id"] for book in venue.clob.books(listed).json()} == set(tokens(row))


def test_event_rows_list_all_members(venue):
    events = scan(venue, "events", **BOTH)
    assert sorted(ids(row for event in events for row in event["markets"])) == sorted(ids(scan(venue, **BOTH)))
    contests = [event for event in events if event["negRisk"]]
    shapes = [(event["negRiskAugmented"], [row["active"] for row in event["markets"]]) for event in contests]
    assert shapes == [(False, [True] * 4), (True, [True] * 4 + [False] * 2), (False, [True] * 4)]
    for event in contests:
        assert {row["negRiskMarketID"] for row in event["markets"]} == {event["negRiskMarketID"]}
        assert all(row["feesEnabled"] and row["feeSchedule"]["rate"] == 0.03 for row in event["markets"])


def test_ordinary_markets_keep_passing_the_default_filter():
    venue = Venue(SimSettings(series=()), START_MS)
    for _ in range(10):
        run(venue, 4000)
        rows = [row for row in scan(venue, **BOTH) if row["active"]]
        assert len(rows) == 40
        assert all(row["volume24hr"] >= 1000 and row["liquidityNum"] >= 500 and row["spread"] <= 0.1 for row in rows)
    assert {row["outcomes"] for row in rows} == {'["Yes", "No"]', '["No", "Yes"]'}


def test_failures_come_after_the_requests_that_are_let_pass(venue):
    venue.inject("gamma_error", status=403, after=1, count=1)
    answers = [venue.gamma.get("/markets/keyset") for _ in range(3)]
    assert [answer.status for answer in answers] == [200, 403, 200]
    assert answers[1].content_type == "text/html"


def test_a_repeated_cursor(venue):
    cursor = page(venue)["next_cursor"]
    venue.inject("repeat_cursor")
    assert page(venue, after_cursor=cursor)["next_cursor"] == cursor


def test_ignored_filters_odd_rows_and_thin_events(venue):
    venue.inject("ignore_filters", count=1)
    assert len(page(venue, slug="nothing")["markets"]) == 20
    venue.inject("odd_rows")
    assert [len(tokens(row)) for row in page(venue)["markets"][:4]] == [2, 0, 3, 5]
    venue.inject("thin_events")
    assert len(page(venue, "events", slug="airship-cup-winner")["events"][0]["markets"]) == 3


def test_stale_rows_hide_a_new_tick_and_a_closure(venue):
    first, second, *_ = venue.markets.values()
    before = scan(venue)
    venue.inject("stale_rows")
    venue.change_tick(first.id)
    venue.inject("close_quietly", market=second.id)
    assert scan(venue) == before
    venue.heal()
    assert scan(venue)[0]["orderPriceMinTickSize"] == 0.001
    assert [row["conditionId"] for row in scan(venue, closed=True)] == [second.id]


def test_a_quiet_closure_is_not_on_the_stream(venue):
    market = next(iter(venue.markets.values()))
    subscriber = Subscriber(venue, market.tokens)
    subscriber.read()
    venue.inject("close_quietly", market=market.id)
    assert (subscriber.read(1000), subscriber.socket.close_code) == ([], None)
    assert venue.gamma.get(f"/markets/slug/{market.slug}").json()["closed"] is True
    assert venue.clob.book(market.tokens[0]).status == 404


def test_rest_books_are_the_true_ones(venue):
    market = next(market for market in venue.markets.values() if market.neg_risk)
    venue.trade(market.id)
    state, books = venue.truth(market.id), venue.clob.books([*market.tokens, "1"]).json()
    assert len(books) == 2
    for book in books:
        token, last_trade = book["asset_id"], book["last_trade_price"]
        assert (len(book), len(last_trade), book["neg_risk"]) == (10, 5, True)
        assert (book["hash"], book["timestamp"]) == ("", str(state.ms))
        assert tuple((level["price"], level["size"]) for level in book["asks"][::-1]) == state.books[token].asks
    assert venue.clob.books(["1"] * 501).status == 400
    venue.inject("rest_error", status=503)
    assert venue.clob.book(market.tokens[0]).status == 503


def test_requests_over_the_limit_are_counted(venue):
    for _ in range(2):
        for _ in range(301):
            venue.gamma.get("/markets/1")
        run(venue, 10_000)
    assert (venue.requests, venue.provocations) == ({"markets": 602}, {"markets_rate": 2})
