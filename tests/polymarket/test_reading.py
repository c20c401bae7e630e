"""Reading the venue's replies and events about orders, whatever they leave out or add."""

from decimal import Decimal

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polybus.polymarket.trading.messages import Accepted, Failed, Unreadable
from polybus.polymarket.trading.reading import VenueReader

D = Decimal
HASH = "0x" + "ab" * 32
PART = {"order_id": HASH, "asset_id": "101", "price": "0.4", "matched_amount": "10", "side": "BUY"}
TRADE = {"event_type": "trade", "id": "t1", "taker_order_id": "0xcd", "status": "MATCHED", "price": "0.4", "size": "10"}
TRADE |= {"fee_rate_bps": "0", "maker_orders": [PART]}
ORDER = {"event_type": "order", "id": HASH, "type": "UPDATE", "status": "LIVE", "size_matched": "4"}
ABSENT = object()


def changed(row, **fields):
    return {name: value for name, value in (row | fields).items() if value is not ABSENT}


@pytest.mark.parametrize("blank", ["", None, ABSENT, "NaN", "-1", [], True])
def test_a_number_that_is_blank_or_no_number_costs_only_itself_and_is_counted(blank):
    firsts = []
    reader = VenueReader(lambda what, sample: firsts.append((what, sample)))
    for _ in range(2):
        trade = reader.trade(changed(TRADE, fee_rate_bps=blank, size=blank))
    assert (trade.status, trade.size, trade.makers[0].size, trade.makers[0].price) == ("matched", None, 10, D("0.4"))
    assert list(reader.oddities.values()) == [2, 2] and len(firsts) == 2 and '"t1"' in firsts[0][1]
    assert reader.order(changed(ORDER, size_matched=blank))[:3] == (HASH, "live", None)


def test_a_number_is_exact_as_text_and_as_json():
    [trade] = VenueReader().events(b'{"event_type":"trade","id":7,"price":0.3500000023297493,"size":10,"new":1}')
    assert (trade.id, trade.price, trade.size) == ("7", D("0.3500000023297493"), 10)


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"status": "CANCELED_MARKET_RESOLVED"}, "cancelled"),
        ({"status": "CANCELED_EXPIRED_ORDER"}, "expired"),
        ({"status": "ORDER_STATUS_MATCHED"}, "matched"),
        ({"status": "invalid"}, "cancelled"),
        ({"status": "", "type": "PLACEMENT"}, "live"),
        ({"status": None, "type": "CANCELLATION"}, "cancelled"),
        ({"status": "FROZEN"}, None),
    ],
)
def test_an_order_s_status(fields, status):
    assert VenueReader().order(ORDER | fields).status == status


@pytest.mark.parametrize(
    ("text", "status"),
    [("TRADE_STATUS_CONFIRMED", "confirmed"), ("MINED", "matched"), ("FAILED_NO_GAS", "failed"), ("DISPUTED", None)],
)
def test_a_trade_s_status(text, status):
    assert VenueReader().trade(TRADE | {"status": text}).status == status


def test_one_bad_event_leaves_the_others_of_its_message():
    message = [ORDER, {"event_type": "weather", "about": HASH}, 7, TRADE]
    order, unknown, number, trade = VenueReader().events(msgspec.json.encode(message))
    assert (order.size_matched, unknown, number, trade.size) == (4, Unreadable([HASH]), Unreadable([]), 10)


@pytest.mark.parametrize(
    ("reply", "read"),
    [
        ({"orderID": HASH, "status": "unmatched", "errorMsg": None}, Accepted(HASH, "live")),
        ({"orderID": HASH, "status": "canceled", "takingAmount": ""}, Accepted(HASH, "cancelled")),
        ({"status": "matched", "makingAmount": "4", "takingAmount": 10}, Accepted(None, "matched", D(4), D(10))),
        (
            {"success": True, "errorMsg": "order crosses book", "status": ""},
            Failed("order crosses book", "crosses_book"),
        ),
        ({"success": True, "errorMsg": "context canceled", "status": ""}, Failed("context canceled")),
        ({"orderID": HASH, "status": "parked"}, Failed("the venue's reply has the status 'PARKED'")),
    ],
)
def test_the_reply_to_an_order(reply, read):
    assert VenueReader().posted(reply) == read


values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text(max_size=8) | st.sampled_from(["1e999", "0.5"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*PART, "x"]), inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.sampled_from([*TRADE, *ORDER, "errorMsg", "canceled", "not_canceled", "balance"]), values))
def test_no_value_in_any_field_makes_the_reader_fail(fields):
    reader = VenueReader()
    assert len(reader.events(msgspec.json.encode([TRADE | fields, ORDER | fields]))) == 2
    assert isinstance(reader.posted(fields), Accepted | Failed)
    assert isinstance(reader.cancelled(fields), dict) and isinstance(reader.balance(fields), Decimal | None)
