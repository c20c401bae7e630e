"""CPU time and memory of the code that every event goes through, in one process. Each timing is one pass."""

import tracemalloc
from collections.abc import Callable
from random import Random

import msgspec
from polybus.ingestor.intake import Intake
from polybus.ingestor.outlet import Outlet
from polybus.ingestor.pool import Pool
from polybus.worker.desk import Desk

from benchmarks.timing import one_pass
from benchmarks.traffic import Traffic
from polybus.exchange.protocol import load_exchange
from polybus.exchange.sequence import SequenceRule
from polybus.exchange.stream import BookEvent, Event
from polybus.ingestor.leg import MEMBER
from polybus.ingestor.recent import Memory
from polybus.ingestor.stream import Requests, Stream
from polybus.runtime.messages import feed
from polybus.runtime.ports import SystemClock
from polybus.worker.books import TokenBook, apply
from polybus.worker.market import MarketState
from tests.simulation.world import NoObserver
from tests.support.settings import make_settings

EXCHANGE = load_exchange("polymarket")
codec = EXCHANGE.codec()


class Nowhere:
    def publish(self, subject: str, payload: bytes) -> None: ...
    def dial(self, leg: int) -> None: ...
    def send(self, leg: int, text: str) -> None: ...


def empty_books(traffic: Traffic) -> dict[str, TokenBook]:
    return {token: TokenBook(token, (), (), 0, None) for market in traffic.markets.values() for token in market.tokens}


def decoding(traffic: Traffic) -> list[float]:
    read = codec.book_event

    def work(frames: list[bytes]) -> None:
        for frame in frames:
            read(frame)

    return one_pass(work, traffic.frames)


def frame_to_book(traffic: Traffic) -> list[float]:
    """Decoding, checking every number, setting and pruning levels, and noting what changed."""
    read, books = codec.book_event, empty_books(traffic)

    def work(frames: list[bytes]) -> None:
        for frame in frames:
            apply(books, read(frame))

    return one_pass(work, traffic.frames)


def best_bids(traffic: Traffic) -> dict[str, str]:
    books = empty_books(traffic)
    for frame in traffic.frames:
        apply(books, codec.book_event(frame))
    return {token: book.best_bid or "0" for token, book in books.items()}


def levels_in(traffic: Traffic) -> int:
    return sum(len(codec.book_event(event.raw).changes or ()) for event in traffic.events)


def level_updates(traffic: Traffic) -> list[float]:
    """Applying freshly decoded deltas, from the opening books on."""
    books = empty_books(traffic)
    for raw in (raw for raws in traffic.openings.values() for raw in raws):
        apply(books, codec.book_event(raw))

    def decoded(events: list[Event]) -> list[BookEvent]:
        return [delta for event in events if (delta := codec.book_event(event.raw)).changes]

    def work(deltas: list[BookEvent]) -> None:
        for delta in deltas:
            apply(books, delta)

    return one_pass(work, traffic.events, decoded)


def frame_to_messages(traffic: Traffic) -> list[float]:
    """`frame_to_book`, and encoding the `update` and `top` of every single event."""
    desk = Desk(EXCHANGE, Nowhere().publish, SystemClock(), NoObserver(), lambda after: after + 1)
    markets = {key: MarketState(record, desk) for key, record in traffic.markets.items()}
    for key, market in markets.items():
        market.load(feed.Books(key, 0, market.record, traffic.openings[key], [], False, False, None), "ingestor")

    def work(events: list[Event]) -> None:
        recv_us = desk.wall_us()
        for event in events:
            market = markets[event.market]
            market.change(event.raw, recv_us, True)
            market.flush()

    return one_pass(work, traffic.events)


def merging(traffic: Traffic) -> list[float]:
    """An ingestor's work for both copies of every event: reading them, merging, and encoding a batch for each."""
    settings, nowhere = make_settings(), Nowhere()
    rule = SequenceRule()
    outlet = Outlet("ingestor", nowhere, rule)
    pool = Pool(settings, EXCHANGE, nowhere, outlet, rule, Random(0))
    intake = Intake(pool, Memory(settings.exchange_config.dedup), SystemClock())
    legs = [pool.dial(0, MEMBER, now) for now in (0, 1)]
    for key, record in traffic.markets.items():
        stream = Stream(record, 0, outlet, Requests(), rule, pool.counts, dedup=True)
        stream.arbiter.resume(None, [], 0)
        for leg in legs:
            leg.enqueue(stream)
            leg.subscribe([stream], 0, 0, 0)
            intake.frames(leg, traffic.openings[key], 0)

    def copied(events: list[Event]) -> list[list[bytes]]:
        return [[bytes(memoryview(event.raw)) for _ in legs] for event in events]

    def work(events: list[list[bytes]]) -> None:
        for first, second in events:
            intake.frames(legs[0], [first], 0)
            intake.frames(legs[1], [second], 0)
            outlet.flush(0)

    return one_pass(work, traffic.events, copied)


def _bytes_each(make: Callable[[int], object], count: int) -> float:
    tracemalloc.start()
    kept = [make(index) for index in range(count)]
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return used / len(kept)


def delta_bytes(traffic: Traffic) -> tuple[float, float]:
    """A parsed `price_change`, and one level's share of that. It usually has two: one for each outcome."""
    raws = [event.raw for event in traffic.events[:5000] if codec.book_event(event.raw).changes]
    levels = sum(len(codec.book_event(raw).changes or ()) for raw in raws)
    size = _bytes_each(lambda index: codec.book_event(raws[index]), len(raws))
    return size, size * len(raws) / levels


def book_bytes() -> float:
    """100 levels a side, with no size shared between any two levels."""
    rng = Random(1)

    def side(prices: range) -> list[dict[str, str]]:
        return [
            {"price": f"0.{price:03}", "size": f"{rng.randrange(10**7)}.{rng.randrange(1, 10)}"} for price in prices
        ]

    raws = [
        msgspec.json.encode(
            {"timestamp": "1", "asset_id": "1" * 77, "bids": side(range(400, 500)), "asks": side(range(500, 600))}
        )
        for _ in range(1000)
    ]
    return _bytes_each(lambda index: TokenBook.from_event(codec.book_event(raws[index])), len(raws))
