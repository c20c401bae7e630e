"""Each fault of the stream does what it says, and only where and while it is asked to."""

import json

import pytest

from polybus.sim import Refusal
from polybus.sim.faults import JUNK
from tests.sim.subscriber import Subscriber, make_venue, run


@pytest.fixture
def venue():
    return make_venue(rate=0, quirks=False)


@pytest.fixture
def market(venue):
    return next(iter(venue.markets.values()))


@pytest.fixture
def pair(venue):
    subscribers = Subscriber(venue, custom=False), Subscriber(venue, custom=False)
    for subscriber in subscribers:
        subscriber.follow(0)
    return subscribers


def change(venue, market, size="7"):
    venue.set_levels(market.id, bids={"0.01": size})


@pytest.mark.parametrize(("kind", "code"), [("cut", 1006), ("slow_consumer", 1013)])
def test_closing_loses_what_was_queued(venue, market, pair, kind, code):
    change(venue, market)
    venue.inject(kind, socket=pair[0].socket.id)
    assert [(len(each.read()), each.socket.close_code) for each in pair] == [(0, code), (1, None)]
    assert [close.code for close in venue.closes] == [code]


@pytest.mark.parametrize(("fields", "delay"), [({"ms": 300}, 300), ({"ms": 100, "growth": 50}, 200)])
def test_lag_holds_back_data_and_pong(venue, market, pair, fields, delay):
    slow = pair[0].socket
    venue.inject("lag", socket=slow.id, **fields)
    run(venue, 2000)
    change(venue, market)
    venue.heal()
    slow.receive("PING")
    assert len(pair[1].read()) == 1
    run(venue, delay - 1)
    assert slow.due() == []
    run(venue, 1)
    assert [text[:4] for text in slow.due()] == ['{"ma', "PONG"]


@pytest.mark.parametrize(("kind", "answers"), [("freeze", ["PONG"]), ("blackhole", [])])
def test_a_dead_socket_sends_no_books_until_the_fault_expires(venue, market, pair, kind, answers):
    venue.inject(kind, socket="open", secs=1)
    change(venue, market)
    pair[0].resubscribe(market.tokens)
    pair[0].socket.receive("PING")
    assert pair[0].socket.due() == answers
    assert len(Subscriber(venue, market.tokens).read()) == 2
    run(venue, 1000)
    change(venue, market, "8")
    assert len(pair[0].read()) == 1


def test_one_market_can_freeze_alone(venue, market, pair):
    venue.inject("freeze", token=market.tokens[1])
    for each in venue.markets.values():
        change(venue, each)
    assert {event["market"] for event in pair[0].read()} == venue.markets.keys() - {market.id}


def test_a_silent_market_changes_in_rest_and_returns_when_resubscribed(venue, market, pair):
    venue.inject("silence", market=market.slug)
    change(venue, market)
    assert pair[0].read() == []
    assert venue.clob.book(market.tokens[0]).json()["bids"][0] == {"price": "0.01", "size": "7"}
    pair[0].resubscribe(market.tokens)
    change(venue, market, "8")
    assert [len(each.read()) for each in pair] == [3, 0]


def test_a_loss_takes_the_same_event_from_every_socket(venue, market, pair):
    fault = venue.inject("lose", after=1, count=2)
    for size in "1234":
        change(venue, market, size)
    assert [[event["price_changes"][0]["size"] for event in each.read()] for each in pair] == [["1", "4"]] * 2
    assert (fault.hits, list(venue.faults)) == (2, [])


def test_a_loss_can_take_one_type_of_event_from_one_socket(venue, market, pair):
    venue.inject("lose", socket=pair[0].socket.id, variant="last_trade_price")
    venue.trade(market.id)
    trades = [[event for event in each.follow(50) if "transaction_hash" in event] for each in pair]
    assert list(map(len, trades)) == [0, 1]
    assert pair[0].is_right(market)


@pytest.mark.parametrize(
    ("variant", "price"),
    [("nan", "NaN"), ("negative", "-1"), ("above_one", "1.5"), ("seven_decimals", "0.1234567")],
)
def test_one_corrupt_event_can_share_a_frame_with_good_ones(venue, market, pair, variant, price):
    venue.inject("corrupt", variant=variant)
    venue.inject("batch")
    change(venue, market)
    change(venue, market, "8")
    ((bad, good),) = map(json.loads, pair[0].socket.due())
    assert bad["price_changes"][0]["price"] == price
    assert {entry["price"] for entry in good["price_changes"]} == {"0.01", "0.99"}


def test_a_timestamp_can_be_years_ahead(venue, market, pair):
    venue.inject("corrupt", variant="far_future")
    change(venue, market)
    assert int(pair[0].read()[0]["timestamp"]) > venue.now_ms + 3e11


def test_junk(venue, pair):
    venue.inject("junk")
    assert pair[0].socket.due() == list(JUNK.values())


def test_refused_dials(venue):
    venue.inject("refuse", status=503, count=2)
    assert [venue.connect(), venue.connect()] == [Refusal(503)] * 2
    assert venue.connect().close_code is None
    assert [dial.status for dial in venue.dials] == [503, 503, 101]


def test_a_withheld_opening_book(venue, market):
    venue.inject("withhold_book", token=market.tokens[0], count=1)
    subscriber = Subscriber(venue, market.tokens)
    assert [book["asset_id"] for book in subscriber.read()] == [market.tokens[1]]
    subscriber.resubscribe(market.tokens)
    assert len(subscriber.read()) == 2


def test_stale_opening_and_rest_books(venue, market):
    old = venue.clob.book(market.tokens[0]).json()
    faults = [venue.inject(kind, market=market.id) for kind in ("stale_book", "stale_rest")]
    change(venue, market)
    assert Subscriber(venue, market.tokens).read()[0]["bids"] == old["bids"]
    assert venue.clob.book(market.tokens[0]).json() == old
    venue.heal(faults[0].id)
    assert Subscriber(venue, market.tokens).read()[0]["bids"] != old["bids"]
    assert list(venue.faults) == faults[1:]


def test_an_opening_book_can_overtake_an_older_delta(venue, market, pair):
    venue.inject("lag", ms=5)
    venue.inject("eager_book")
    change(venue, market)
    run(venue, 1)
    change(venue, market, "8")
    pair[0].resubscribe(market.tokens[:1])
    book, delta, _ = pair[0].read(5)
    assert (book["event_type"], int(book["timestamp"]) - int(delta["timestamp"])) == ("book", 1)


def test_an_ignored_unsubscribe(venue, market, pair):
    venue.inject("ignore_unsubscribe")
    pair[0].send(operation="unsubscribe", assets_ids=market.tokens)
    change(venue, market)
    assert len(pair[0].read()) == 1


def test_a_loss_inside_a_burst_spares_its_last_change_and_lone_changes(venue, market, pair):
    fault = venue.inject("lose_in_burst", socket=pair[0].socket.id, count=1)
    change(venue, market)
    for sizes in ("12", "34"):
        venue.set_levels(market.id, bids=dict(zip(("0.01", "0.02"), sizes, strict=True)))
    sizes = ["".join(event["price_changes"][0]["size"] for event in each.read()) for each in pair]
    assert (sizes, fault.hits) == (["7234", "71234"], 1)


def test_slow_books_queue_across_sockets_while_data_and_pong_flow(venue, market):
    venue.inject("slow_books", ms=100)
    gone, waiting = Subscriber(venue), Subscriber(venue, market.tokens)
    gone.send(operation="unsubscribe", assets_ids=list(gone.socket.tokens))
    change(venue, market)
    waiting.socket.receive("PING")
    assert [text[:4] for text in waiting.socket.due()] == ['{"ma', "PONG"]
    assert venue.opening_books == 10
    assert waiting.read(999) == []
    assert len(waiting.follow(1)) == 2
    assert waiting.is_right(market)


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("earlier_ms", [0, 40])
def test_an_unannounced_change_shows_only_in_a_fresh_book(earlier_ms, depth):
    venue = make_venue(markets=1, rate=0, quirks=False, depth=depth)
    (market,) = venue.markets.values()
    subscriber, token = Subscriber(venue), market.tokens[0]
    venue.step(market.id)
    subscriber.follow(100)
    seq = Subscriber(venue).read()[0]["seq"]
    before = venue.truth(market.id)
    venue.inject("unannounced_change", market=market.id, ms=earlier_ms)
    after = venue.truth(market.id)
    assert subscriber.read() == []
    assert not subscriber.is_right(market)
    assert [side[0] for side in after.books[token]] == [side[0] for side in before.books[token]]
    fresh = Subscriber(venue).read()[0]
    assert (int(fresh["timestamp"]), fresh["seq"]) == (before.ms - earlier_ms, seq)
    venue.step(market.id)
    for state in (before, after, venue.truth(market.id)):
        assert state.books in [each.books for each in venue.history.at(market.id, state.ms)]
    assert before.books not in [each.books for each in venue.history.at(market.id, before.ms + 1)]


def test_the_clock_can_go_back_while_time_goes_on():
    venue = make_venue(rate=500, quirks=False)
    subscriber = Subscriber(venue)
    subscriber.follow(1000)
    venue.inject("clock_back", ms=600)
    venue.open_market()
    subscriber.ms = dict.fromkeys(subscriber.ms, 0)
    kinds = set()
    for _ in range(1000):
        for event in subscriber.read(1):
            ms = int(event["timestamp"])
            kinds.add(event["event_type"])
            assert venue.now_ms - 601 <= ms <= venue.now_ms - 600
            if subscriber.apply(event):
                market = venue.markets[event["market"]]
                assert subscriber.books(market) in [state.books for state in venue.history.at(market.id, ms)]
    assert kinds >= {"book", "price_change", "last_trade_price", "best_bid_ask", "new_market"}


def test_huge_books_open_with_over_5_mib():
    venue = make_venue(markets=12, rate=0, quirks=False, history=False)
    venue.inject("huge_book")
    (frame,) = Subscriber(venue).socket.due()
    assert len(frame) > 5 << 20


def test_random_faults_all_pass_by_themselves():
    venue = make_venue(rate=1, faults_per_min=10, history=False)
    for _ in range(1200):
        if not venue.connections and not isinstance(socket := venue.connect(), Refusal):
            socket.receive(json.dumps({"type": "market", "assets_ids": next(iter(venue.markets.values())).tokens}))
        run(venue, 1000)
        for socket in list(venue.connections.values()):
            socket.due()
    assert len(venue.faults.injected) >= 12
    venue.pause()
    run(venue, 20_000)
    assert list(venue.faults) == []


@pytest.mark.parametrize(
    ("kind", "fields", "named"),
    [
        ("meteor", {}, "meteor"),
        ("lag", {"millis": 5}, "millis"),
        ("lag", {"ms": -5}, "ms"),
        ("junk", {"variant": "spam"}, "spam"),
        ("freeze", {"market": "nowhere"}, "nowhere"),
        ("cut", {"socket": 9}, "socket 9"),
        ("close_quietly", {}, "needs a market"),
        ("unannounced_change", {}, "needs a market"),
        ("clock_back", {"ms": 1e300}, "ten years"),
    ],
)
def test_a_bad_fault_is_refused_by_name(venue, kind, fields, named):
    with pytest.raises(ValueError, match=named):
        venue.inject(kind, **fields)
    assert not venue.faults.injected
