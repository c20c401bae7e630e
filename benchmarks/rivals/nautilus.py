"""Raw frames to updated books in NautilusTrader's Polymarket adapter. Prints the CPU seconds and the best bids."""

import json
import sys
from decimal import Decimal

import msgspec
from nautilus_trader.adapters.polymarket.schemas.book import PolymarketBookSnapshot, PolymarketQuotes
from nautilus_trader.model.book import OrderBook
from nautilus_trader.model.currencies import USDC
from nautilus_trader.model.enums import AssetClass, BookType
from nautilus_trader.model.identifiers import InstrumentId, Symbol
from nautilus_trader.model.instruments import BinaryOption
from nautilus_trader.model.objects import Price, Quantity

from benchmarks.timing import one_pass, read_frames

frames = read_frames(sys.argv[1])
decode = msgspec.json.Decoder(PolymarketBookSnapshot | PolymarketQuotes).decode
tokens = {event.asset_id for event in map(decode, frames) if isinstance(event, PolymarketBookSnapshot)}
books: dict[str, tuple[BinaryOption, OrderBook]] = {}


def instrument(token: str) -> BinaryOption:
    return BinaryOption(
        instrument_id=InstrumentId.from_str(f"{token}.POLYMARKET"),
        raw_symbol=Symbol(token),
        asset_class=AssetClass.ALTERNATIVE,
        currency=USDC,
        price_precision=4,
        price_increment=Price.from_str("0.0001"),
        size_precision=6,
        size_increment=Quantity.from_str("0.000001"),
        activation_ns=0,
        expiration_ns=0,
        maker_fee=Decimal(0),
        taker_fee=Decimal(0),
        ts_event=0,
        ts_init=0,
    )


def work(frames: list[bytes]) -> None:
    for frame in frames:
        event = decode(frame)
        if isinstance(event, PolymarketQuotes):
            for change in event.price_changes:  # each entry is of another token, and so of another instrument
                option, book = books[change.asset_id]
                book.apply_deltas(PolymarketQuotes(event.market, [change], event.timestamp).parse_to_deltas(option, 0))
        else:
            option, book = books[event.asset_id]
            if deltas := event.parse_to_snapshot(option, 0):
                book.apply_deltas(deltas)


for token in tokens:
    option = instrument(token)
    books[token] = option, OrderBook(option.id, BookType.L2_MBP)
secs = one_pass(work, frames)
bids = {token: str(book.best_bid_price() or 0) for token, (_, book) in books.items()}
print(json.dumps({"secs": secs, "bids": bids}))
