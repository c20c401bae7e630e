"""Polymarket behind `ArchiveFormats`."""

from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path

import msgspec
from msgspec import Raw

from polybus.book import BadNumber
from polybus.book.numbers import mirror_price
from polybus.exchange.archive import ArchiveError, ArchiveTable
from polybus.exchange.catalogue import Listing
from polybus.exchange.stream import BadEvent
from polybus.polymarket.archives.rtds import read_prices
from polybus.polymarket.gamma_rows import UNREADABLE, read_event, read_market
from polybus.polymarket.messages import BookLevel, WholeBook


class _Book(WholeBook[str], kw_only=True):
    market: str
    event_type: str = "book"


_decode_book = msgspec.json.Decoder(_Book, strict=False).decode


class PolymarketFormats:
    prices = staticmethod(read_prices)

    def table(self, path: Path) -> ArchiveTable:
        if not find_spec("pyarrow"):
            raise ArchiveError("Parquet needs the parquet extra: pip install 'polybus[parquet]'")
        from polybus.polymarket.archives.pmxt import PmxtFile

        return PmxtFile(path)

    def mirror(self, book: bytes, token: str) -> bytes:
        try:
            event = _decode_book(book)
            event.asset_id, event.bids, event.asks = token, _mirrored(event.asks), _mirrored(event.bids)
        except (*UNREADABLE, BadNumber) as error:
            raise BadEvent(str(error)) from None
        return msgspec.json.encode(event)

    def listings(self, text: bytes) -> list[Listing]:
        """It holds a market, an event, a page of either, or an array of any of those."""
        try:
            return _listings(text)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None


def _mirrored(levels: tuple[BookLevel[str], ...]) -> tuple[BookLevel[str], ...]:
    prices, sizes = map(attrgetter("price"), levels), map(attrgetter("size"), levels)
    return tuple(map(BookLevel, map(mirror_price, prices), sizes))


def _listings(text: bytes | Raw) -> list[Listing]:
    document = msgspec.json.decode(text, type=list[Raw] | dict[str, Raw])
    if isinstance(document, list):
        return [listing for item in document for listing in _listings(item)]
    if "conditionId" not in document and "slug" not in document:
        return _listings(document.get("markets") or document.get("events") or b"[]")
    try:
        return [read_market(text)] if "conditionId" in document else read_event(text).listings
    except UNREADABLE:  # such as a market without two outcomes, which the catalogue leaves out too
        return []
