"""What the market channel answers to each request."""

import pytest

from tests.sim.subscriber import Subscriber, make_venue, run


@pytest.fixture
def venue():
    return make_venue(rate=0, quirks=False, catalogue=1000)


@pytest.fixture
def market(venue):
    return next(iter(venue.markets.values()))


def test_an_opening_book_is_best_last_and_stamped_with_its_last_change(venue, market):
    venue.set_levels(market.id, {"0.4": "1", "0.41": "2"}, {"0.5": "3", "0.6": "4"}, replace=True)
    changed_ms = venue.now_ms
    run(venue, 5000)
    (book,) = Subscriber(venue, [market.tokens[1], "404"]).read()
    assert book["bids"] == [{"price": "0.4", "size": "4"}, {"price": "0.5", "size": "3"}]
    assert book["asks"] == [{"price": "0.6", "size": "1"}, {"price": "0.59", "size": "2"}]
    assert (book["timestamp"], book["tick_size"], book["last_trade_price"]) == (str(changed_ms), "0.01", "")
    assert book["hash"] == ""


def test_one_outcome_gets_both_entries_until_it_is_unsubscribed(venue, market):
    subscriber = Subscriber(venue, market.tokens[:1])
    venue.step(market.id)
    assert len(subscriber.read(0, "price_change")[0]["price_changes"]) == 2
    subscriber.send(operation="unsubscribe", assets_ids=market.tokens[:1])
    venue.step(market.id)
    assert subscriber.read() == []


def test_a_held_token_gets_no_new_book_until_it_is_resubscribed(venue, market):
    subscriber = Subscriber(venue, market.tokens)
    subscriber.read()
    subscriber.send(operation="subscribe", assets_ids=market.tokens)
    assert subscriber.socket.due() == ["NO NEW ASSETS"]
    subscriber.resubscribe(market.tokens)
    assert len(subscriber.read(0, "book")) == 2


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("PING", "PONG"),
        ('{"type":"market","assets_ids":[]}', "INVALID OPERATION"),
        ('{"operation":"dance","assets_ids":[]}', "INVALID MESSAGE"),
        ('{"assets_ids":[]}', "INVALID MESSAGE"),
        ('{"x":' + "[" * 50_000, "INVALID MESSAGE"),
        ("", "INVALID MESSAGE"),
    ],
    ids=["ping", "second_first", "unknown", "bare", "nested", "empty"],
)
def test_text_answers_queue_behind_data(venue, text, answer):
    socket = Subscriber(venue, []).socket
    socket.receive(text)
    assert socket.due() == ["[]\n", answer]
    assert socket.close_code is None


@pytest.mark.parametrize(
    ("text", "code", "name"), [("PING", 1008, "early_ping"), ("x" * 70_000, 1009, "huge_frame")], ids=["ping", "huge"]
)
def test_some_first_frames_close_the_socket(venue, text, code, name):
    socket = venue.connect()
    socket.receive(text)
    assert (socket.close_code, venue.provocations, venue.connections) == (code, {name: 1}, {})


def test_a_socket_goes_silent_above_500_tokens(venue, market):
    subscriber = Subscriber(venue, [*market.tokens, *map(str, range(498))])
    assert len(subscriber.read()) == 2
    subscriber.send(operation="subscribe", assets_ids=["999"])
    venue.step(market.id)
    subscriber.socket.receive("PING")
    assert subscriber.socket.due() == ["PONG"]
    assert venue.provocations == {"too_many_tokens": 1}


def test_the_latest_subscribe_decides_the_custom_events(venue, market):
    subscriber = Subscriber(venue, market.tokens[:1])
    venue.set_levels(market.id, {"0.4": "1"}, {"0.5": "1"}, replace=True)
    subscriber.read()
    venue.set_levels(market.id, {"0.45": "1"})
    venue.set_levels(market.id, {"0.45": "2"})
    (top,) = subscriber.read(0, "best_bid_ask")
    assert (top["best_bid"], top["best_ask"], top["spread"]) == ("0.45", "0.5", "0.05")
    subscriber.send(operation="subscribe", assets_ids=market.tokens[1:])
    venue.set_levels(market.id, {"0.46": "1"})
    venue.open_market()
    assert {event["event_type"] for event in subscriber.read()} == {"book", "price_change"}


def test_an_empty_side_has_the_best_price_0_or_1(venue, market):
    venue.set_levels(market.id, asks={"0.5": "1"}, replace=True)
    subscriber = Subscriber(venue, market.tokens)
    venue.set_levels(market.id, asks={"0.5": "0"})
    entries = subscriber.read(0, "price_change")[0]["price_changes"]
    assert [(entry["best_bid"], entry["best_ask"]) for entry in entries] == [("0", "1")] * 2


def test_a_socket_closes_when_all_it_holds_has_resolved(venue):
    first, second, *_ = venue.markets.values()
    subscriber = Subscriber(venue, first.tokens + second.tokens)
    venue.resolve(first.id, winner=1)
    assert subscriber.read(0, "market_resolved")[0]["winning_asset_id"] == first.tokens[1]
    assert subscriber.socket.close_code is None
    venue.resolve(second.id)
    assert len(subscriber.read(0, "market_resolved")) == 1
    assert (subscriber.socket.close_code, subscriber.socket.close_reason) == (1000, "all subscribed assets resolved")
    assert not venue.provocations

    again = Subscriber(venue, first.tokens)
    assert (again.read(), again.socket.close_code, venue.provocations) == ([], 1000, {"resolved_set": 1})


def test_an_idle_socket_is_cut(venue):
    idle, pinging = Subscriber(venue, []).socket, Subscriber(venue, []).socket
    for _ in range(13):
        pinging.receive("PING")
        run(venue, 10_000)
    assert (idle.close_code, pinging.close_code) == (1006, None)


def test_a_reader_that_stops_is_closed_as_a_slow_consumer(venue, monkeypatch):
    monkeypatch.setattr("polybus.sim.connection.MAX_BACKLOG", 50)
    socket = Subscriber(venue).socket
    venue.set_rate(1000)
    run(venue, 200)
    assert (socket.close_code, socket.backlog) == (1013, 0)


def test_a_market_of_the_tail_can_be_subscribed(venue):
    row = venue.gamma.get("/markets/keyset", "order=liquidityNum&limit=1").json()["markets"][0]
    books = Subscriber(venue, venue.market(row["conditionId"]).tokens).read()
    assert [(book["bids"], book["asks"]) for book in books] == [([], [])] * 2
