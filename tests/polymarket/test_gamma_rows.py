import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polybus.polymarket.gamma_rows import UNREADABLE, read_event, read_market
from polybus.wire import subjects
from polybus.wire.market import Basket, Fee, Outcome

ROW = {
    "conditionId": "0xabc",
    "slug": "will-it-rain",
    "question": "Will it rain?",
    "outcomes": '["Yes", "No"]',
    "outcomePrices": '["0.4", "0.6"]',
    "clobTokenIds": '["11", "22"]',
    "version": "v1",
    "endDate": "2026-07-04T16:00:00Z",
    "startDate": "2026-06-27T16:02:24.54092Z",
    "active": True,
    "closed": False,
    "negRisk": False,
    "orderPriceMinTickSize": 0.001,
    "orderMinSize": 5,
    "volume24hr": 1234.5,
    "liquidityNum": 99,
    "spread": 0.02,
    "feesEnabled": True,
    "feeSchedule": {"rate": 0.07, "exponent": 1},
    "events": [{"slug": "weather"}],
}


def read(**fields):
    return read_market(json.dumps(ROW | fields).encode())


def test_reads_a_row():
    listing = read()
    record = listing.record
    assert (record.market, record.group, record.event, record.source) == ("0xabc", "weather", "weather", "venue")
    assert (record.tick_size, record.min_order_size, record.fee) == ("0.001", "5", Fee("0.07", "1"))
    assert (record.start_ms, record.end_ms) == (1782576144541, 1783180800000)
    assert (listing.volume_24h, listing.liquidity, listing.spread, listing.obstacle) == (1234.5, 99, 0.02, None)
    assert read(events=None).record.group == "will-it-rain"
    assert read(simulated=True).record.source == "sim"


@pytest.mark.parametrize(
    ("fields", "clears_at_ms"),
    [
        ({"clearBookOnStart": True, "gameStartTime": "2026-07-04 16:00:00+00"}, 1783180800000),
        ({"clearBookOnStart": True, "gameStartTime": "2026-07-04T16:00:00Z"}, 1783180800000),
        ({"clearBookOnStart": True}, None),
        ({"clearBookOnStart": True, "eventStartTime": "2026-07-04T16:00:00Z"}, None),
        ({"clearBookOnStart": True, "gameStartTime": "soon"}, None),
        ({"clearBookOnStart": False, "gameStartTime": "2026-07-04 16:00:00+00"}, None),
        ({"gameStartTime": "2026-07-04 16:00:00+00"}, None),
    ],
)
def test_a_book_is_cleared_only_at_a_stated_game_start(fields, clears_at_ms):
    assert read(**fields).record.clears_at_ms == clears_at_ms


@pytest.mark.parametrize("names", [["No", "Yes"], ["Up", "Down"]])
def test_tokens_are_paired_with_their_labels(names):
    assert read(outcomes=json.dumps(names)).record.outcomes == (Outcome(names[0], "11"), Outcome(names[1], "22"))


@pytest.mark.parametrize(("version", "tokens"), [(None, ("11", "22")), ("v1", ("11", "22")), ("v2", ("33", "44"))])
def test_the_version_chooses_the_tokens(version, tokens):
    assert read(version=version, positionIds=["33", "44"]).record.tokens == tokens


@pytest.mark.parametrize(
    "fields",
    [
        {"clobTokenIds": "[]"},
        {"clobTokenIds": None},
        {"clobTokenIds": '["1", "2", "3"]', "outcomes": '["a", "b", "c"]'},
        {"clobTokenIds": '["1", "1"]'},
        {"clobTokenIds": '["1", "2.*"]'},
        {"clobTokenIds": "[" * 100_000},
        {"outcomes": "[1, 2]"},
        {"conditionId": ""},
        {"conditionId": "0xa.>"},
        {"version": "v2"},
        {"version": "v3"},
        {"negRisk": True, "negRiskMarketID": "a b"},
    ],
)
def test_refuses_a_row_that_cannot_be_subscribed(fields):
    with pytest.raises(UNREADABLE):
        read(**fields)


@pytest.mark.parametrize(
    ("written", "exact"), [("1e-4", "0.0001"), ("0.00250", "0.0025"), ('"0.005"', "0.005"), ("1e-999999", "0.01")]
)
def test_numbers_become_canonical_strings(written, exact):
    raw = json.dumps(ROW).replace("0.001", written)
    assert read_market(raw.encode()).record.tick_size == exact


@pytest.mark.parametrize(
    ("fields", "fee"),
    [
        ({"feesEnabled": False}, Fee("0", "1")),
        ({"feesEnabled": None}, None),
        ({"feeSchedule": None, "takerBaseFee": 1000}, None),
        ({"feeSchedule": {"rate": "NaN", "exponent": 1}}, None),
        ({"feeSchedule": {"rate": 0.25, "exponent": 2.0}}, Fee("0.25", "2")),
    ],
)
def test_an_unknown_fee_is_not_a_free_market(fields, fee):
    assert read(**fields).record.fee == fee


@pytest.mark.parametrize(
    ("prices", "winner"), [('["0", "1"]', "22"), ('["0.5", "0.5"]', None), ('["0.9995", "0.0005"]', None), ("[", None)]
)
def test_only_a_payout_of_one_names_a_winner(prices, winner):
    listing = read(closed=True, acceptingOrders=True, outcomePrices=prices)
    assert (listing.ended, listing.record.winner) == (True, winner)


V2 = {"version": "v2", "positionIds": ["11", "22"]}


@pytest.mark.parametrize(
    ("fields", "prices", "result"),
    [
        ({"umaResolutionStatus": "disputed"}, ["1", "0"], (None, ("1", "0"), False)),
        ({"umaResolutionStatus": "proposed"}, ["0.5", "0.5"], (None, ("0.5", "0.5"), False)),
        ({"umaResolutionStatus": "resolved"}, ["0", "1.0"], ("22", ("0", "1"), True)),
        ({"umaResolutionStatus": "settled"}, ["0.25", "0.75"], (None, ("0.25", "0.75"), True)),
        ({"umaResolutionStatus": "resolved"}, ["0.9995", "0.0005"], (None, None, False)),
        ({"umaResolutionStatus": "resolved"}, ["0", "0"], (None, None, False)),
        ({"umaResolutionStatus": ""}, ["1", "0"], ("11", ("1", "0"), True)),
        ({}, ["0.50", "0.5"], (None, ("0.5", "0.5"), True)),
        ({}, ["0.4", "0.6"], (None, None, False)),
        ({"closed": False}, ["0.5", "0.5"], (None, None, False)),
        (V2 | {"resolutionStatus": "active"}, ["1", "0"], (None, ("1", "0"), False)),
        (
            V2 | {"resolutionStatus": "resolved", "umaResolutionStatus": "proposed"},
            ["1", "0"],
            ("11", ("1", "0"), True),
        ),
    ],
)
def test_a_result_is_final_only_if_no_status_says_otherwise(fields, prices, result):
    record = read(**{"closed": True, "outcomePrices": json.dumps(prices)} | fields).record
    assert (record.winner, record.payouts, record.final) == result


@pytest.mark.parametrize(
    ("fields", "start", "basket"), [(V2, "0x04", None), (V2, "0x02", Basket("0xe")), ({}, "0x04", Basket("0xe"))]
)
def test_a_directional_market_is_in_no_basket(fields, start, basket):
    assert read(conditionId=start + "c" * 60, negRisk=True, negRiskMarketID="0xe", **fields).record.basket == basket


@pytest.mark.parametrize("flag", ["active", "enableOrderBook", "acceptingOrders"])
def test_flags_that_listings_ignore_are_checked(flag):
    assert read(**{flag: False}).obstacle


def test_a_window_belongs_to_its_series():
    record = read(slug="btc-updown-5m-1791124200", endDate=None).record
    assert (record.group, record.series) == ("btc-updown-5m", "btc-updown-5m")
    assert (record.start_ms, record.end_ms) == (1791124200000, 1791124500000)
    hourly = [{"slug": "bitcoin-3pm", "seriesSlug": "btc-up-or-down-hourly"}]
    assert read(events=hourly, eventStartTime="2026-07-04 15:00:00+00").record.group == "btc-updown-hourly"
    league = [{"slug": "a-game", "seriesSlug": "mlb"}]
    assert read(events=league, eventStartTime="2026-07-04T15:00:00Z").record.series is None


@pytest.mark.parametrize("text", ["a.b *>", "<script>x</script>", "\x1b[2J", "=1+1", "é"])
def test_outside_text_stays_text(text):
    record = read(slug=text, question=text, events=[{"slug": text}]).record
    assert (record.slug, record.question) == (text, text)
    assert subjects.is_part(record.group)


def event(*rows, **fields):
    member = ROW | {"negRisk": True, "negRiskMarketID": "0xb", "events": None}
    body = {"slug": "election", "negRiskAugmented": False, "markets": [member | row for row in rows]} | fields
    return read_event(json.dumps(body).encode())


def test_an_event_gives_its_members_and_counts_those_it_cannot_read():
    lost = {"closed": True, "outcomes": '["No", "Yes"]', "outcomePrices": '["1", "0"]'}
    found = event({}, lost, {"clobTokenIds": None})
    assert [(each.record.basket, each.record.group, each.lost) for each in found.listings] == [
        (Basket("0xb"), "election", False),
        (Basket("0xb"), "election", True),
    ]
    assert found.unreadable == 1


def test_an_event_is_exhaustive_only_if_it_says_that_it_is_not_augmented():
    assert event({}, {}).exhaustive
    assert not event({}, {}, negRiskAugmented=True).exhaustive
    assert not event({}, {}, negRiskAugmented=None).exhaustive
    assert not event({}).exhaustive


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["slug", "rate", "exponent"]), inner),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from([*ROW, "negRiskMarketID", "positionIds"]), ANYTHING, max_size=3))
def test_any_value_in_any_field_gives_a_usable_record_or_a_refusal(fields):
    with contextlib.suppress(*UNREADABLE):
        listing = read(**fields)
        assert all(map(subjects.is_part, (listing.record.market, listing.record.group, *listing.record.tokens)))
        assert 0 < float(listing.record.tick_size) < 1
        assert listing.volume_24h >= 0


def programme(rate, start="2020-05-14", end="2500-12-31"):
    return {"id": "348585", "rewardsAmount": 0, "rewardsDailyRate": rate, "startDate": start, "endDate": end}


@pytest.mark.parametrize(
    ("programmes", "pool"),
    [
        ([programme(1276), programme(0.001)], "1276.001"),
        ([programme(5), programme(7, end="2020-06-01"), programme(9, start="2499-01-01")], "5"),
        ([programme(5, start=None, end="soon"), programme(""), programme(-1), programme("NaN"), None], "5"),
        ([programme(0)], None),
        ("many", None),
        (None, None),
    ],
)
def test_the_daily_pool_is_the_sum_of_the_programmes_that_run_today(programmes, pool):
    assert read(clobRewards=programmes).record.reward_daily_rate == pool
