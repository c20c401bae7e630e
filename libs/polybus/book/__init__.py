"""Order books with exact numbers.

A `Book` has one outcome's levels, and a `BookState` has a market's books with their status. Prices and sizes are kept
as canonical strings, which `money` turns into decimals for arithmetic.
"""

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
