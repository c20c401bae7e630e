import time
from decimal import Decimal

import pytest

from polybus.book import Book
from polybus.client import Level, MarketBook, Replica
from tests.client.publisher import Source


def view(bids, asks, heard_ago=0):
    source, replica = Source(), Replica(1000)
    source.books[source.yes] = Book(bids, asks)
    replica.reply(source.snapshot(), time.monotonic() - heard_ago)
    return source, MarketBook(source.record.market, replica, lambda: True, source.record)


def test_figures_are_exact():
    _, book = view([("0.1", "2.01"), ("0.07", "0.1"), ("0.05", "7")], [("0.999", "1"), ("0.5", "3"), ("0.2", "0.2")])
    yes = book["yes"]
    assert (yes.best_bid, yes.best_ask) == ((Decimal("0.1"), Decimal("2.01")), (Decimal("0.2"), Decimal("0.2")))
    assert (yes.spread, yes.midpoint) == (Decimal("0.1"), Decimal("0.15"))
    assert [str(level.price) for level in yes.depth(2).asks] == ["0.2", "0.5"]
    assert yes.total_size(2) == (Decimal("2.11"), Decimal("3.2"))
    assert yes.total_size() == (Decimal("9.11"), Decimal("4.2"))
    with pytest.raises(ValueError, match="negative"):
        yes.depth(-1)


def test_without_bids_there_is_no_bid_midpoint_or_spread():
    yes = view([], [("0.001", "50")])[1][0]
    assert (yes.best_bid, yes.midpoint, yes.spread) == (None, None, None)
    assert yes.best_ask == Level(Decimal("0.001"), Decimal(50))


def test_outcomes_are_found_by_name_token_or_position():
    source, book = view([], [])
    assert book["No"].token == book[source.no].token == book[1].token == source.no
    with pytest.raises(KeyError, match=r"no outcome 'Up', only \['Yes', 'No'\]"):
        book["Up"]


def test_silence_shows_as_soon_as_the_status_is_read():
    _, book = view([], [], heard_ago=1001)
    assert (book.status, book.live, book.replica.status) == ("stale", False, "live")
    assert book.age >= 1001


def test_a_copy_does_not_change():
    source, book = view([("0.1", "1")], [])
    frozen = book.copy()
    book.replica.receive(source.update(bids=[("0.2", "1")]), time.monotonic())
    assert (str(frozen[0].best_bid.price), str(book[0].best_bid.price)) == ("0.1", "0.2")
