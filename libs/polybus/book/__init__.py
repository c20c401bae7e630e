"""Order books with exact numbers."""

from polybus.book.levels import NO_ASK, NO_BID, Book
from polybus.book.numbers import USUAL_PRICES, BadNumber, exact_price, exact_side, exact_size, is_canonical, spell
from polybus.book.state import BookState, BookView, MarketView

__all__ = [
    "NO_ASK",
    "NO_BID",
    "USUAL_PRICES",
    "BadNumber",
    "Book",
    "BookState",
    "BookView",
    "MarketView",
    "exact_price",
    "exact_side",
    "exact_size",
    "is_canonical",
    "spell",
]
