"""The stream tells the truth, in the venue's own awkward way."""

import itertools
from collections import Counter
from decimal import Decimal

import pytest

from tests.sim.subscriber import Subscriber, make_venue, run


@pytest.fixture(scope="module")
def recorded():
    venue = make_venue(markets=10, rate=1000, hashes=True)
    return venue, Subscriber(venue).read(6000)


def of_kind(events, kind):
    return [event for event in events if event["event_type"] == kind]


@pytest.mark.parametrize(("seed", "depth"), [(1, 1), (2, 3), (3, 12)])
def test_a_subscriber_passes_through_true_states_and_misses_no_settled_one(seed, depth):
    venue = make_venue(seed=seed, markets=10, depth=depth, rate=2000, plant_every_secs=0.5, plant_secs=0.2)
    subscriber = Subscriber(venue)
    for event in subscriber.read(25):
        subscriber.apply(event)
    joined_ms, seen = venue.now_ms, {}
    for event in subscriber.read(2000):
        if subscriber.apply(event):
            market, ms = venue.markets[event["market"]], int(event["timestamp"])
            seen[market.id, ms] = subscriber.books(market)
            assert seen[market.id, ms] in [state.books for state in venue.history.at(market.id, ms)]
    states = [(market, state) for market in venue.markets for state in venue.history.states(market)]
    settled = {(market, state.ms): state.books for market, state in states if state.settled and state.ms >= joined_ms}
    assert len(settled) > 1000
    assert seen == settled
    assert all(map(subscriber.is_right, venue.markets.values()))


def test_entries_are_mirrored_in_either_order(recorded):
    venue, events = recorded
    firsts = Counter()
    for event in of_kind(events, "price_change"):
        one, other = event["price_changes"]
        assert Decimal(one["price"]) + Decimal(other["price"]) == 1
        assert (one["size"], {one["side"], other["side"]}) == (other["size"], {"BUY", "SELL"})
        firsts[venue.markets[event["market"]].tokens.index(one["asset_id"])] += 1
    assert min(firsts[0], firsts[1]) > 1000


def test_bursts_share_a_hash_and_some_are_repeated_with_swapped_entries(recorded):
    pairs = list(itertools.pairwise(event["price_changes"] for event in of_kind(recorded[1], "price_change")))
    assert any(a == b[::-1] for a, b in pairs)
    assert any(a[0]["hash"] == b[0]["hash"] and a[0]["price"] != b[0]["price"] for a, b in pairs)
    stamps = {(each["price_changes"][0]["hash"], each["timestamp"]) for each in of_kind(recorded[1], "price_change")}
    assert len(stamps) == len(dict(stamps)) > 1000


def test_only_opening_books_carry_the_tick_and_some_unprompted_ones_are_late(recorded):
    venue, events = recorded
    books = of_kind(events, "book")
    assert sum("tick_size" in book for book in books) == sum("last_trade_price" in book for book in books) == 20
    assert len(books) > 100
    assert events[0]["event_type"] == "price_change", "deltas precede the opening books"
    newest, late = dict.fromkeys(venue.markets, 0), Counter()
    for event in events:
        if event["event_type"] in ("book", "price_change"):
            late[event["event_type"]] += int(event["timestamp"]) < newest[event["market"]]
            newest[event["market"]] = max(newest[event["market"]], int(event["timestamp"]))
    assert late["book"] > 0
    assert late["price_change"] == 0


def test_every_trade_is_recorded_as_it_was_sent(recorded):
    venue, events = recorded
    fields = ("market", "asset_id", "price", "size", "side", "timestamp", "transaction_hash")
    sent = [tuple(event[name] for name in fields) for event in of_kind(events, "last_trade_price")]
    assert len(sent) > 100
    assert sent == [(t.market, t.token, t.price, t.size, t.side, str(t.ms), t.tx) for t in venue.trades]


@pytest.mark.parametrize("quirks", [True, False])
def test_a_consumed_level_shows_only_in_the_best_prices(quirks):
    venue = make_venue(markets=1, rate=0, quirks=quirks)
    (market,) = venue.markets.values()
    venue.set_levels(market.id, {"0.52": "10"}, {"0.53": "20", "0.54": "30"}, replace=True)
    subscriber = Subscriber(venue)
    subscriber.follow(25)
    venue.set_levels(market.slug, bids={"0.530": "5.50"})
    subscriber.follow(0, prune=False)
    assert venue.truth(market.id).books[market.tokens[0]] == ((("0.53", "5.5"), ("0.52", "10")), (("0.54", "30"),))
    assert subscriber.is_right(market) != quirks


def test_the_tick_is_in_rest_before_it_is_announced():
    venue = make_venue(markets=1, rate=0, quirks=False)
    (market,) = venue.markets.values()
    subscriber = Subscriber(venue)
    venue.change_tick(market.id)
    assert subscriber.read(0, "tick_size_change") == []
    assert venue.clob.book(market.tokens[0]).json()["tick_size"] == "0.001"
    changes = subscriber.read(50, "tick_size_change")
    assert [(each["old_tick_size"], each["new_tick_size"]) for each in changes] == [("0.01", "0.001")] * 2


def test_a_seed_gives_the_same_books_however_time_is_cut_and_whoever_listens():
    one, same, other = make_venue(), make_venue(), make_venue(seed=2)
    Subscriber(same)
    run(one, 3000)
    for _ in range(1000):
        run(same, 3)
    assert [one.history.states(market) for market in one.markets] == list(map(same.history.states, same.markets))
    assert one.markets.keys().isdisjoint(other.markets)


def test_rates_and_pausing():
    venue = make_venue(rate=500)
    first, second, *_ = venue.markets
    run(venue, 6000)
    assert venue.events == pytest.approx(3000, rel=0.1)

    def changes_in(ms):
        before = {market: len(venue.history.states(market)) for market in venue.markets}
        run(venue, ms)
        return {market: len(venue.history.states(market)) - count for market, count in before.items()}

    venue.set_rate(0, first)
    venue.set_rate(2000, second)
    changes = changes_in(1000)
    assert changes[first] == 0
    assert changes[second] > 1500
    venue.pause()
    assert not any(changes_in(1000).values())
    venue.resume()
    venue.set_rate(None, first)
    assert changes_in(1000)[first] > 0


def test_a_vanishing_rate_is_as_good_as_none():
    venue = make_venue(rate=5e-324)
    run(venue, 1000)
    assert venue.events == 0


def test_a_caller_that_fell_behind_can_skip_the_traffic_it_missed():
    venue = make_venue(rate=1000)
    venue.advance(venue.now_ms + 3_600_000, skip_to_ms=venue.now_ms + 3_599_000)
    assert venue.events == pytest.approx(1000, rel=0.2)


@pytest.mark.parametrize("depth", [1, 4])
def test_a_later_book_never_says_anything_new(depth):
    venue = make_venue(markets=10, depth=depth, rate=1000, plant_every_secs=0.5, plant_secs=0.2)
    market = next(market for market in venue.markets.values() if not market.neg_risk)
    subscriber = Subscriber(venue)
    subscriber.follow(25)
    run(venue, 3000)
    venue.set_levels(market.id, {"0.4": "1"}, {"0.6": "1"}, replace=True)
    venue.inject("huge_book", market=market.id, levels=600)
    compared = 0
    for event in subscriber.read():
        before = subscriber.book(event["asset_id"]) if event["event_type"] == "book" else None
        if subscriber.apply(event) and before is not None:
            assert subscriber.book(event["asset_id"]) == before
            compared += 1
    assert compared > 100
    assert len(subscriber.book(market.tokens[0])[0]) == 600
    assert subscriber.is_right(market)


def test_opening_books_can_look_like_any_other():
    books = Subscriber(make_venue(rate=0, opening_tick_size=False)).read(25)
    assert len(books) == 8
    assert not any("tick_size" in book or "last_trade_price" in book for book in books)


@pytest.mark.parametrize("with_hash", [True, False])
def test_fills_differ_only_in_their_transaction_hash(with_hash):
    venue = make_venue(markets=1, rate=0, transaction_hashes=with_hash)
    (market,) = venue.markets
    subscriber = Subscriber(venue)
    venue.trade(market, fills=3)
    trades = subscriber.read(50, "last_trade_price")
    assert len({trade.tx for trade in venue.trades}) == 3
    assert [each.pop("transaction_hash", None) for each in trades] == [
        t.tx if with_hash else None for t in venue.trades
    ]
    assert trades == trades[:1] * 3
    with pytest.raises(ValueError, match="fills"):
        venue.trade(market, fills=0)


@pytest.mark.parametrize(("meaning", "later_ms"), [("change", 0), ("reply", 700)])
def test_what_the_timestamp_of_a_rest_book_means(meaning, later_ms):
    venue = make_venue(markets=1, rate=0, rest_timestamp=meaning)
    (market,) = venue.markets.values()
    venue.step(market.id)
    run(venue, 700)
    assert int(venue.clob.book(market.tokens[0]).json()["timestamp"]) == venue.truth(market.id).ms + later_ms
