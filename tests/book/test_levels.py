from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st

from polybus.book import Book

changes = st.tuples(st.booleans(), st.sampled_from(["0", "0.05", "0.1", "0.15", "0.9", "1"]), st.sampled_from("0015"))


@given(st.lists(changes))
def test_a_book_agrees_with_sorting_its_levels(steps):
    book, bids, asks = Book(), {}, {}
    for is_bid, price, size in steps:
        side = bids if is_bid else asks
        assert (book.set_bid if is_bid else book.set_ask)(price, size) == (side.get(price, "0") != size)
        side[price] = size
    best_first = [
        sorted((level for level in side.items() if level[1] != "0"), key=lambda level: sign * Decimal(level[0]))
        for side, sign in ((bids, -1), (asks, 1))
    ]
    assert [book.bid_levels(), book.ask_levels()] == best_first
    assert [book.bid, book.ask] == [levels[0] if levels else None for levels in best_first]
