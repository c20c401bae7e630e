"""What paper fills have used up. The venue knows nothing of them, so its books go on showing those shares."""

from collections.abc import Iterable, Iterator
from decimal import Decimal

from msgspec import Struct

from polybus.book import BookView, spell
from polybus.book.money import ZERO, Offer
from polybus.trading.journal import Journal, JournalEntry
from polybus.wire.books import LIVE


class LiquidityUsed(JournalEntry, frozen=True):
    """All that paper fills have now used up in one market: shares by token and ask price."""

    market: str
    used: dict[str, dict[str, Decimal]]


class LiquidityLedger(Struct):
    used: dict[str, dict[str, dict[str, Decimal]]] = {}
    """Shares by market, token and ask price."""

    def apply(self, entry: LiquidityUsed) -> tuple[()]:
        if entry.used:
            self.used[entry.market] = entry.used
        else:
            self.used.pop(entry.market, None)
        return ()


class Liquidity:
    """Shares count as used until their level is seen to be smaller than that.

    A bid for one outcome is the same order as an ask for the other, so all are counted as asks.
    """

    def __init__(self, journal: Journal[LiquidityLedger]) -> None:
        self._journal, self.used = journal, journal.ledger.used

    def left(self, market: str, token: str, asks: Iterable[Offer]) -> Iterator[Offer]:
        used = self.used.get(market, {}).get(token, {})
        for price, size in asks:
            if (left := size - used.get(spell(price), ZERO)) > 0:
                yield price, left

    def use(self, market: str, token: str, asks: Iterable[Offer]) -> None:
        before = self.used.get(market, {})
        levels = dict(before.get(token, {}))
        for price, size in asks:
            levels[spell(price)] = levels.get(spell(price), ZERO) + size
        if levels != before.get(token, {}):
            self._journal.append(LiquidityUsed(market, before | {token: levels}))

    def forget(self, market: str) -> None:
        if market in self.used:
            self._journal.append(LiquidityUsed(market, {}))

    def observe(self, market: str, book: BookView) -> None:
        """Forget what has since left the book."""
        if (before := self.used.get(market)) is None or book.status != LIVE:
            return
        after = {}
        for token, used in before.items():
            shown = ((price, min(size, _shown(book, token, price))) for price, size in used.items())
            if levels := {price: size for price, size in shown if size}:
                after[token] = levels
        if after != before:
            self._journal.append(LiquidityUsed(market, after))


def _shown(book: BookView, token: str, price: str) -> Decimal:
    mirrored = spell(1 - Decimal(price))
    sizes = (each.asks.get(price) if name == token else each.bids.get(mirrored) for name, each in book.books.items())
    return max((Decimal(size or 0) for size in sizes), default=ZERO)
