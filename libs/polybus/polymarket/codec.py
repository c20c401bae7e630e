"""Reads and writes the market channel."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import islice

import msgspec
from msgspec import Raw
from msgspec.structs import astuple

from polybus.book import BadNumber, Book, exact_price, exact_size
from polybus.book.numbers import is_canonical
from polybus.exchange import stream
from polybus.exchange.stream import BadEvent, Event, Notice, VenueBook, VenueTrade
from polybus.polymarket.messages import (
    Entry,
    Head,
    LastTradePrice,
    MarketResolved,
    NewMarket,
    Numbers,
    Price,
    TickSizeChange,
    UnusualEntry,
    WholeBook,
)
from polybus.wire.ids import canonical_id

MAX_MS = 2**53 - 10**12  # leaves room for the margins of a gap
MAX_EVENT_BYTES = 2**20
"""A book with a level at every ten-thousandth takes under half of this."""
MAX_EVENTS = 10_000
"""In one frame. A socket's opening books are 500."""
MAX_COMMAS = 2_000_000
"""Bounds what splitting an array can allocate. The largest frame of real levels has fewer."""

# `strict=False` reads a timestamp or a `seq` that is in a string. Strings stay strict, so no price is a float.
_head = msgspec.json.Decoder(Head[Entry], strict=False).decode
_unusual_head = msgspec.json.Decoder(Head[UnusualEntry], strict=False).decode
_epoch_and_seq = msgspec.json.Decoder(tuple[str | None, int | None], strict=False).decode
_book = msgspec.json.Decoder(WholeBook[Price], strict=False).decode
_unusual_book = msgspec.json.Decoder(WholeBook[str], strict=False).decode
_trade = msgspec.json.Decoder(LastTradePrice, strict=False).decode
_notice = msgspec.json.Decoder(TickSizeChange | NewMarket | MarketResolved).decode
_array = msgspec.json.Decoder(list[Raw]).decode
_known_id = lru_cache(maxsize=2**16)(canonical_id)  # the same string each time is also quicker to look up
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_MARKET = re.compile(rb'"market"\s{0,8}:\s{0,8}"(\w{1,200})"')
_TYPE = re.compile(rb'"event_type"\s{0,8}:\s{0,8}"(\w{1,50})"')
_KINDS = {
    "last_trade_price": stream.TRADE,
    "tick_size_change": stream.TICK,
    "market_resolved": stream.RESOLVED,
    "new_market": stream.LISTED,
    "best_bid_ask": stream.IGNORED,  # the deltas carry the same prices, in order
}
_WORDS = {b"PONG": stream.PONG, b"NO NEW ASSETS": stream.ALREADY_SUBSCRIBED}


class PolymarketCodec:
    ping = "PING"

    def subscribe(self, tokens: Sequence[str], *, first: bool) -> str:
        command = {"type": "market"} if first else {"operation": "subscribe"}
        # The latest subscription's flag applies to the whole socket, so each one repeats it.
        return msgspec.json.encode({**command, "assets_ids": tokens, "custom_feature_enabled": True}).decode()

    def unsubscribe(self, tokens: Sequence[str]) -> str:
        return msgspec.json.encode({"operation": "unsubscribe", "assets_ids": tokens}).decode()

    def is_final_close(self, code: int, reason: str) -> bool:
        return code == 1000 and "all subscribed assets resolved" in reason

    def split(self, frame: bytes) -> list[Event]:
        if frame.startswith(b"{"):
            return _read(frame)
        if (kind := _WORDS.get(frame.strip())) is not None:
            return [Event(kind, frame)]
        if frame.count(b",") > MAX_COMMAS:
            return _salvage(frame)
        try:
            parts = _array(frame)
        except _UNREADABLE:
            return _read(frame)
        if len(parts) > MAX_EVENTS:
            return _salvage(frame)
        return [event for part in parts for event in _read(bytes(part))] or [Event(stream.IGNORED, frame)]

    def book(self, raw: bytes) -> VenueBook:
        try:
            try:
                book = _book(raw)
            except msgspec.ValidationError:
                book = _unusual_book(raw)
            tick_size = exact_price(book.tick_size) if book.tick_size else None
        except (*_UNREADABLE, BadNumber) as error:
            raise BadEvent(str(error)) from None
        bids, asks = ({level.price: level.size for level in side} for side in (book.bids, book.asks))
        return VenueBook(book.asset_id, book.timestamp, bids, asks, tick_size)

    def repeats(self, raw: bytes, books: Mapping[str, Book]) -> str | None:
        """Spelling our levels as the venue would takes under half the time of decoding its own."""
        before, _, rest = raw.partition(b'"bids":[')
        bids, _, rest = rest.partition(b"]")
        between, _, rest = rest.partition(b'"asks":[')
        asks, _, after = rest.partition(b"]")
        try:
            token = _book(b'%b"bids":[]%b"asks":[]%b' % (before, between, after)).asset_id
        except _UNREADABLE:
            return None
        book = books.get(token)
        return token if book and _spells(bids, book.bids, False) and _spells(asks, book.asks, True) else None

    def trade(self, raw: bytes) -> VenueTrade:
        try:
            trade = _trade(raw)
            price, size = exact_price(trade.price), exact_size(trade.size) if trade.size else None
        except (*_UNREADABLE, BadNumber) as error:
            raise BadEvent(str(error)) from None
        identity = blake2b(msgspec.json.encode(astuple(trade)), digest_size=16).hexdigest()
        return VenueTrade(identity, trade.asset_id, price, size, trade.side, trade.transaction_hash or None)

    def notice(self, raw: bytes) -> Notice:
        try:
            event = _notice(raw)
            if isinstance(event, TickSizeChange):
                return Notice("tick_size", canonical_id(event.market), tick_size=exact_price(event.new_tick_size))
        except (*_UNREADABLE, BadNumber) as error:
            raise BadEvent(str(error)) from None
        if isinstance(event, MarketResolved):
            return Notice("resolved", canonical_id(event.market), winner=event.winning_asset_id or None)
        return Notice("listed", canonical_id(event.condition_id or event.market or ""), slug=event.slug)


def _spells(text: bytes, levels: dict[str, str], descending: bool) -> bool:
    if not levels:
        return not text
    comma = ", " if b" " in text else ","
    prices = sorted(levels, reverse=descending)
    parts = [f'"}}{comma}{{"price":"', "", f'"{comma}"size":"', ""] * len(prices)
    parts[0], parts[1::4], parts[3::4] = '{"price":"', prices, map(levels.__getitem__, prices)
    parts.append('"}')
    return "".join(parts).encode() == text


def _read(raw: bytes) -> list[Event]:
    if len(raw) > MAX_EVENT_BYTES:
        return _salvage(raw)
    try:
        head = _head(raw)
    except _UNREADABLE:
        return _read_unusual(raw)
    entries, ms = head.price_changes, head.timestamp
    if ms is None or not 0 <= ms < MAX_MS:
        return _salvage(raw)
    market = _known_id(head.market)
    if head.event_type == "price_change" and entries is not None:
        changes: list[stream.Change] = []
        size = None
        for entry in entries:
            if entry.size != size and not is_canonical(size := entry.size):  # mirrored entries share one
                return _read_unusual(raw)
            changes.append((entry.token, entry.side, entry.price, entry.size, entry.best_bid, entry.best_ask))
        # A set, because a copy may list the entries in another order.
        return [Event(stream.DELTA, raw, market, ms, hash((ms, frozenset(changes))), "", entries, tuple(changes))]
    if head.event_type == "book" and head.token:
        kind = stream.BOOK if head.tick_size is None else stream.OPENING
        identity = hash((ms, head.token, bytes(head.bids), bytes(head.asks)))
        return [Event(kind, raw, market, ms, identity, head.token, (_numbers(head.token, head.epoch, head.seq),))]
    if head.event_type in ("book", "price_change"):
        return _salvage(raw)
    return [Event(_KINDS.get(head.event_type, stream.JUNK), raw, market, ms)]


def _read_unusual(raw: bytes) -> list[Event]:
    try:
        head = _unusual_head(raw)
        entries, ms = head.price_changes, head.timestamp
        if head.event_type != "price_change" or entries is None or ms is None or not 0 <= ms < MAX_MS:
            return _salvage(raw)
        changes: list[stream.Change] = []
        for each in entries:
            bid, ask = (best and exact_price(best) for best in (each.best_bid, each.best_ask))
            changes.append((each.token, each.side, exact_price(each.price), exact_size(each.size), bid, ask))
    except (*_UNREADABLE, BadNumber):
        return _salvage(raw)
    numbers = [_numbers(each.token, each.epoch, each.seq) for each in entries]
    identity = hash((ms, frozenset(changes)))
    return [Event(stream.DELTA, raw, canonical_id(head.market), ms, identity, "", numbers, tuple(changes))]


def _numbers(token: str, epoch: Raw, seq: Raw) -> Numbers:
    """Malformed ones only make the event unsequenced."""
    try:
        return Numbers(token, *_epoch_and_seq(b"[%b,%b]" % (epoch, seq)))
    except _UNREADABLE:
        return Numbers(token)


def _salvage(raw: bytes) -> list[Event]:
    """Name the markets that something unreadable may have changed."""
    markets, types = list(dict.fromkeys(map(canonical_id, _names(_MARKET, raw)))), set(_names(_TYPE, raw))
    if types and types.isdisjoint(("book", "price_change", "last_trade_price")) and raw.rstrip().endswith(b"}"):
        # Lifecycle events have their own reader, which may yet manage.
        return [Event(_KINDS.get(types.pop(), stream.JUNK), raw, markets[0] if markets else "")]
    return [Event(stream.BROKEN, raw, market) for market in markets] or [Event(stream.JUNK, raw)]


def _names(pattern: re.Pattern[bytes], raw: bytes) -> list[str]:
    return list(dict.fromkeys(match[1].decode() for match in islice(pattern.finditer(raw), MAX_EVENTS)))
