import hashlib
import json

import pytest

from polybus.book import Book
from polybus.polymarket.hash import PolymarketHash
from tests.support.frames import MARKET, YES

BOOK = Book([("0.4", "10"), ("0.05", "2.01")], [("0.6", "1"), ("0.999", "300")])


def venue_hash(**changes):
    summary = {
        "market": MARKET.market,
        "asset_id": YES,
        "timestamp": "7",
        "hash": "",
        "bids": [{"price": "0.05", "size": "2.01"}, {"price": "0.4", "size": "10"}],
        "asks": [{"price": "0.999", "size": "300"}, {"price": "0.6", "size": "1"}],
        "min_order_size": "5",
        "tick_size": "0.01",
        "neg_risk": False,
        "last_trade_price": "0.110",
    }
    return hashlib.sha1(json.dumps(summary | changes, separators=(",", ":")).encode()).hexdigest()


@pytest.mark.parametrize(
    ("unannounced", "effort"),
    [
        ({}, 0),
        ({"last_trade_price": "0.400"}, 1),
        ({"last_trade_price": "0.873"}, 1),
        ({"last_trade_price": ""}, 1),
        ({"tick_size": "0.001"}, 1),
        ({"neg_risk": True}, 1),
        ({"tick_size": "0.001", "last_trade_price": "0.970"}, 2),
    ],
)
def test_what_changed_unannounced_is_found_and_remembered(unannounced, effort):
    checker, expected = PolymarketHash(MARKET), venue_hash(**unannounced)
    checker.learn("0.01", "0.110")
    assert not any(checker.matches(YES, BOOK, 7, expected, less) for less in range(effort))
    assert checker.matches(YES, BOOK, 7, expected, effort)
    assert checker.matches(YES, BOOK, 7, expected, 0)


@pytest.mark.parametrize("expected", [venue_hash(asks=[]), venue_hash(timestamp="8"), "not hex", ""])
def test_no_search_makes_a_wrong_book_match(expected):
    assert not PolymarketHash(MARKET).matches(YES, BOOK, 7, expected, 2)
