import json

import pytest

from polybus.book import Book
from polybus.exchange import stream
from polybus.exchange.stream import BadEvent, Notice
from polybus.polymarket.codec import PolymarketCodec
from tests.support.frames import MARKET, NO, YES, book, delta, entry, event, opening

codec = PolymarketCodec()
ID = MARKET.market


def kinds(frame):
    return [each.kind for each in codec.split(frame)]


def trade(**fields):
    return event("last_trade_price", 5, **{"asset_id": YES, "price": "0.50", "size": "2.01", "side": "BUY"} | fields)


def test_every_subscription_asks_for_lifecycle_events():
    both = {"assets_ids": ["1"], "custom_feature_enabled": True}
    assert json.loads(codec.subscribe(["1"], first=True)) == {"type": "market", **both}
    assert json.loads(codec.subscribe(["1"], first=False)) == {"operation": "subscribe", **both}
    assert json.loads(codec.unsubscribe(["1"])) == {"operation": "unsubscribe", "assets_ids": ["1"]}


@pytest.mark.parametrize(
    ("frame", "kind"),
    [
        (b"", stream.JUNK),
        (b"[]", stream.IGNORED),
        (b"[]\n", stream.IGNORED),
        (b"PONG", stream.PONG),
        (b"NO NEW ASSETS", stream.ALREADY_SUBSCRIBED),
        (b"INVALID OPERATION", stream.JUNK),
        (b'{"event_type":', stream.JUNK),
        (b"\xff\xfe", stream.JUNK),
        pytest.param(b"[" * 100_000, stream.JUNK, id="nesting"),
        (event("rocket_launch", 1), stream.JUNK),
        (event("best_bid_ask", 1, asset_id=YES, best_bid="0.4", best_ask="", spread=None), stream.IGNORED),
        (book(1), stream.BOOK),
        (opening(1), stream.OPENING),
        (b" " + delta(1, entry("BUY", "0.4", "1")), stream.DELTA),
        (delta(1, entry("BUY", "0.4", "1"))[:-30], stream.BROKEN),
        (delta(1, entry("BUY", 0.4, "1")), stream.BROKEN),
        (delta("soon", entry("BUY", "0.4", "1")), stream.BROKEN),
        (delta(2**60, entry("BUY", "0.4", "1")), stream.BROKEN),
        (event("price_change", 1), stream.BROKEN),
    ],
)
def test_each_frame_is_of_one_kind(frame, kind):
    assert kinds(frame) == [kind]


def test_a_bad_event_names_its_market_and_spares_the_rest_of_its_frame():
    events = codec.split(b"[%s,%s,%s]" % (book(1), delta(2, {"price": None}), trade()))
    assert [(each.kind, each.market) for each in events] == [(stream.BOOK, ID), (stream.BROKEN, ID), (stream.TRADE, ID)]


def test_identity_is_the_whole_content_in_any_order():
    def identity(frame):
        return codec.split(frame)[0].identity

    yes, no = entry("SELL", "0.26", "10", hash="a"), entry("BUY", "0.74", "10", NO, hash="b")
    assert identity(delta(1, yes, no)) == identity(delta(1, no, yes))
    assert identity(delta(1, yes, no)) != identity(delta(2, yes, no))
    assert identity(delta(1, yes)) != identity(delta(1, entry("BUY", "0.22", "269.2", hash="a")))


def test_deltas_that_exchange_their_sizes_have_different_identities():
    def identity(first, second):
        return codec.split(delta(1, entry("BUY", "0.4", first), entry("BUY", "0.5", second)))[0].identity

    sizes = [(str(size), str(size + 1000)) for size in range(1000)]
    assert [pair for pair in sizes if identity(*pair) == identity(*reversed(pair))] == []


def test_sequence_numbers_are_no_part_of_an_identity():
    def identities(**numbers):
        frames = delta(1, entry("BUY", "0.4", "1", **numbers)), book(1, bids=[("0.4", "1")], **numbers)
        return [codec.split(frame)[0].identity for frame in frames]

    assert identities(epoch="a", seq=1) == identities(epoch="b", seq="9") == identities() == identities(seq=[])


@pytest.mark.parametrize(("seq", "read"), [(7, 7), ("7", 7), (str(2**63), 2**63), (None, None)])
def test_a_sequence_number_may_be_a_number_or_a_string(seq, read):
    for frame in delta(1, entry("BUY", "0.4", "1", epoch="e", seq=seq)), book(1, epoch="e", seq=seq):
        assert [(each.token, each.epoch, each.seq) for each in codec.split(frame)[0].numbers] == [(YES, "e", read)]


@pytest.mark.parametrize("key", ["epoch", "seq"])
@pytest.mark.parametrize("junk", ["[1]", '{"a":1}', "true", "1.5", "1e999"])
def test_malformed_sequence_numbers_never_cost_the_event(key, junk):
    numbers = {"epoch": "e", "seq": 1, key: "JUNK"}
    for frame, kind in (delta(1, entry("BUY", "0.4", "1", **numbers)), stream.DELTA), (book(1, **numbers), stream.BOOK):
        (read,) = codec.split(frame.replace(b'"JUNK"', junk.encode()))
        assert (read.kind, read.numbers[0].seq, read.ms) == (kind, None, 1)


@pytest.mark.parametrize(
    "bad",
    [
        *(entry("BUY", price, "1") for price in ("NaN", "-1", "1.5", "0.1234567", "")),
        entry("BUY", "0.4", "-3"),
        entry("HOLD", "0.4", "1"),
        entry("BUY", "0.4", "1", best_ask="Infinity"),
    ],
)
def test_a_delta_with_one_bad_entry_is_broken_as_a_whole(bad):
    assert kinds(delta(2, entry("BUY", "0.3", "1"), bad)) == [stream.BROKEN]


def test_a_deltas_numbers_are_made_canonical_and_its_sequence_numbers_kept():
    (read,) = codec.split(delta(2, entry("SELL", "0.0250", "3.50", best_bid="0.0025", best_ask="", epoch="e", seq="4")))
    assert read.changes == ((YES, "SELL", "0.025", "3.5", "0.0025", ""),) and read.numbers[0].seq == 4


def test_a_trade_has_exact_numbers_and_an_id_of_its_content():
    read = codec.trade(trade(transaction_hash="0xab"))
    assert (read.token, read.price, read.size, read.side, read.tx) == (YES, "0.5", "2.01", "BUY", "0xab")
    assert read.id == codec.trade(trade(transaction_hash="0xab").replace(b" ", b"")).id
    assert read.id != codec.trade(trade(transaction_hash="0xac")).id
    assert codec.trade(trade(size="", transaction_hash=None)).size is None
    with pytest.raises(BadEvent, match="NaN"):
        codec.trade(trade(price="NaN"))


@pytest.mark.parametrize(
    ("frame", "kind", "notice"),
    [
        (event("tick_size_change", 1, new_tick_size="0.0010"), stream.TICK, Notice("tick_size", ID, tick_size="0.001")),
        (
            event("market_resolved", 1, winning_asset_id=NO, event_message=None),
            stream.RESOLVED,
            Notice("resolved", ID, winner=NO),
        ),
        (
            event("new_market", 1, condition_id=ID, slug="new", tick_size=0.01),
            stream.LISTED,
            Notice("listed", ID, "new"),
        ),
    ],
)
def test_lifecycle_events_become_notices(frame, kind, notice):
    assert kinds(frame) == [kind]
    assert codec.notice(frame) == notice


@pytest.mark.parametrize("spelled", ["0x01" + "ab" * 30, "0x01" + "AB" * 30 + "00"])
def test_every_event_and_notice_has_the_canonical_id(spelled):
    codec, head = PolymarketCodec(), {"market": spelled, "timestamp": "1", "asset_id": "1", "new_tick_size": "0.01"}
    kinds = ("book", "price_change", "last_trade_price", "tick_size_change", "market_resolved", "new_market")
    frames = [json.dumps({"event_type": kind, "price_changes": []} | head).encode() for kind in kinds]
    events = [event for frame in (*frames, frames[0][:-5]) for event in codec.split(frame)]
    named = [each.market for each in (*events, *map(codec.notice, frames[3:]))]
    assert named == ["0x01" + "ab" * 30 + "00"] * 10


@pytest.mark.parametrize("comma", [",", ", "])
@pytest.mark.parametrize("asks", [[], [("0.7", "3"), ("0.65", "4.5")]])
def test_a_book_repeats_ours_only_if_every_level_is_the_same(comma, asks):
    def spelled(bids, asks, token=YES):
        return json.dumps(json.loads(book(5, token, bids, asks)), separators=(comma, ":")).encode()

    bids = [("0.1", "1"), ("0.25", "2")]
    ours = {YES: Book(reversed(bids), asks), NO: Book()}
    assert codec.repeats(spelled(bids, asks), ours) == YES
    assert codec.repeats(spelled([], [], NO), ours) == NO
    different = [
        spelled(bids[:1], asks),
        spelled([("0.1", "1"), ("0.25", "20")], asks),
        spelled(bids, [*asks, ("0.6", "1")]),
        spelled(asks, bids),
        spelled(bids, asks, NO),
        spelled(bids, asks, "7"),
        spelled(bids, asks).replace(b'"asks"', b'"offers"'),
        spelled(bids, asks)[:-1],
    ]
    assert [codec.repeats(raw, ours) for raw in different] == [None] * len(different)
