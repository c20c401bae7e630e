"""`epoch` and `seq` under each rule, and the faults that touch them."""

import uuid

import pytest

from tests.sim.subscriber import Subscriber, make_venue, run

RISING = ["token", "market", "entry", "burst", "socket", "sparse"]


def start(numbering, **settings):
    venue = make_venue(rate=0, quirks=False, numbering=numbering, **settings)
    return venue, next(iter(venue.markets.values())), Subscriber(venue, custom=False)


def parts(events):
    """Every book and every entry of a `price_change`."""
    of_books = [event for event in events if event["event_type"] in ("book", "price_change")]
    return [part for event in of_books for part in event.get("price_changes", [event])]


def seqs(events):
    return [part["seq"] for part in parts(events)]


def epochs(events):
    return {part["epoch"] for part in parts(events)}


def change(venue, market, size="7"):
    run(venue, 1)
    venue.set_levels(market.id, bids={"0.01": size})


@pytest.mark.parametrize(
    ("numbering", "opening", "burst", "elsewhere", "later", "second_socket"),
    [
        ("token", 0, [1, 1, 2, 2], [1, 1], [3, 3], 3),
        ("market", 0, [1, 1, 2, 2], [1, 1], [3, 3], 3),
        ("entry", 0, [1, 2, 3, 4], [1, 2], [5, 6], 6),
        ("burst", 0, [1, 1, 1, 1], [1, 1], [2, 2], 2),
        ("socket", 1, [2, 2, 3, 3], [2, 2], [4, 4], 1),
        ("sparse", 0, [1, 2, 3, 4], [5, 6], [7, 8], 8),
        ("constant", 0, [0, 0, 0, 0], [0, 0], [0, 0], 0),
    ],
)
def test_what_each_rule_counts(numbering, opening, burst, elsewhere, later, second_socket):
    venue, market, subscriber = start(numbering)
    books = subscriber.read()
    assert seqs(books) == [opening] * 8
    assert len(set(map(uuid.UUID, epochs(books)))) == (8 if numbering == "socket" else 1)
    venue.set_levels(market.id, bids={"0.01": "1", "0.02": "2"})
    assert seqs(subscriber.read()) == burst
    change(venue, list(venue.markets.values())[1])
    assert seqs(subscriber.read()) == elsewhere
    change(venue, market)
    changes = subscriber.read()
    assert seqs(changes) == later
    assert {tuple(part)[-2:] for part in parts(books + changes)} == {("epoch", "seq")}
    others = Subscriber(venue, market.tokens).read()
    assert seqs(others) == [second_socket] * 2
    assert epochs(others).isdisjoint(epochs(books)) == (numbering == "socket")


@pytest.mark.parametrize(("numbering", "expected"), [("token", [1, 1, 1, 1]), ("socket", [2, 2, 3, 3])])
def test_a_book_takes_a_number_only_when_each_subscription_counts(numbering, expected):
    venue, market, subscriber = start(numbering, depth=1)
    subscriber.read()
    bids, asks = venue.truth(market.id).books[market.tokens[0]]
    venue.set_levels(market.id, {bids[0][0]: "1"}, dict(asks), replace=True)
    assert seqs(subscriber.read()) == expected


def test_a_new_subscription_counts_from_the_start():
    _, market, subscriber = start("socket")
    old = subscriber.read()
    subscriber.resubscribe(market.tokens)
    new = subscriber.read()
    assert seqs(new) == [1, 1]
    assert epochs(new).isdisjoint(epochs(old))


def test_numbers_can_be_text_or_absent():
    assert seqs(start("token", seq_as_text=True)[2].read()) == ["0"] * 8
    venue, market, subscriber = start("none")
    change(venue, market)
    assert [part.keys() & {"epoch", "seq"} for part in parts(subscriber.read())] == [set()] * 10


def test_numbers_rise_while_nobody_listens():
    venue, market, subscriber = start("token")
    subscriber.socket.close()
    change(venue, market)
    assert seqs(Subscriber(venue, market.tokens).read()) == [1, 1]


@pytest.mark.parametrize("numbering", ["token", "market", "burst", "socket"])
def test_in_ordinary_traffic_only_repeats_and_late_books_have_old_numbers(numbering):
    venue = make_venue(rate=1000, numbering=numbering)
    last, seen, old = {}, set(), set()
    for event in Subscriber(venue).read(4000):
        for part in parts([event]):
            token, seq = part["asset_id"], part["seq"]
            identity = (event["timestamp"], str(part))
            if identity in seen or seq < last.get(token, 0):
                old.add("repeat" if identity in seen else event["event_type"])
            else:
                assert seq - last.get(token, seq) in ((1, 0) if token in last else (0,))
                last[token] = seq
            seen.add(identity)
    assert old == ({"repeat"} if numbering == "socket" else {"repeat", "book"})


@pytest.mark.parametrize("numbering", RISING)
@pytest.mark.parametrize("kind", ["lose", "freeze", "silence", "corrupt", "bad_numbers"])
def test_an_event_that_a_fault_takes_uses_up_its_number(numbering, kind):
    venue, market, harmed = start(numbering)
    spared = Subscriber(venue, custom=False)
    venue.inject(kind, socket=harmed.socket.id)
    change(venue, market)
    venue.heal()
    change(venue, market, "8")
    assert seqs(harmed.read()[-1:]) == seqs(spared.read()[-1:])


@pytest.mark.parametrize("numbering", RISING)
def test_a_new_epoch_restarts_the_counters_and_sends_nothing(numbering):
    venue, market, subscriber = start(numbering)
    change(venue, market)
    old = subscriber.read()
    venue.inject("new_epoch")
    assert subscriber.read() == []
    change(venue, market, "8")
    new = subscriber.read()
    assert seqs(new)[0] == 1
    assert epochs(new).isdisjoint(epochs(old))


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("variant", "numbers"), [("missing", (None, None)), ("empty", ("", "")), ("malformed", ({"id": 7}, "next"))]
)
def test_bad_numbers_leave_the_rest_of_an_event_alone(variant, numbers, as_text):
    venue, market, _ = start("token", seq_as_text=as_text)
    venue.inject("bad_numbers", variant=variant)
    subscriber = Subscriber(venue, market.tokens)
    change(venue, market)
    assert [(part.get("epoch"), part.get("seq")) for part in parts(subscriber.follow(0))] == [numbers] * 4
    assert subscriber.is_right(market)


@pytest.mark.parametrize("numbering", ["token", "market", "burst", "socket"])
def test_sparse_numbers_jump_until_healed(numbering):
    venue, market, subscriber = start(numbering)
    opening = seqs(subscriber.read())[0]
    venue.inject("sparse_numbers")
    change(venue, market)
    venue.heal()
    change(venue, market, "8")
    jumped, _, following, _ = seqs(subscriber.read())
    assert jumped > opening + 1
    assert following == jumped + 1


@pytest.mark.parametrize(("numbering", "expected"), [("token", [0, 0]), ("socket", [1, 1])])
def test_a_stale_opening_book_has_its_old_number(numbering, expected):
    venue, market, _ = start(numbering)
    venue.inject("stale_book")
    change(venue, market)
    assert seqs(Subscriber(venue, market.tokens).read()) == expected
