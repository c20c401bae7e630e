"""CPU time and memory of the code that every event goes through, in one process."""

import tracemalloc
from collections.abc import Callable
from random import Random

import msgspec

from benchmarks.timing import cpu_secs
from benchmarks.traffic import Traffic
from polybus.exchange.factory import load_exchange
from polybus.ingestor.outlet import Outlet
from polybus.ingestor.stream import Requests, Stream
from polybus.runtime import feed
from polybus.runtime.ports import SystemClock
from polybus.worker.books import TokenBook, apply
from polybus.worker.desk import Desk
from polybus.worker.market import MarketState
from tests.simulation.world import NoObserver

Pass = Callable[[], None]
EXCHANGE = load_exchange("polymarket")
codec = EXCHANGE.codec()


class Nowhere:
    def publish(self, subject: str, payload: bytes) -> None: ...


def empty_books(traffic: Traffic) -> dict[str, TokenBook]:
    return {token: TokenBook(token, (), (), 0, None) for market in traffic.markets.values() for token in market.tokens}


def decoding(traffic: Traffic) -> float:
    frames, read = traffic.frames, codec.book_event

    def work() -> None:
        for frame in frames:
            read(frame)

    return cpu_secs(lambda: work)


def frame_to_book(traffic: Traffic) -> tuple[float, dict[str, TokenBook]]:
    """Decoding, checking every number, setting and pruning levels, and noting what changed."""
    frames, read, books = traffic.frames, codec.book_event, {}

    def work() -> None:
        for frame in frames:
            apply(books, read(frame))

    return cpu_secs(lambda: books.update(empty_books(traffic)) or work), books


def level_updates(traffic: Traffic) -> float:
    """Entries of decoded deltas applied a second, to books at their opening depth."""
    deltas = [event for event in (codec.book_event(each.raw) for each in traffic.events) if event.changes]

    def prepare() -> Pass:
        books = empty_books(traffic)
        for raw in (raw for raws in traffic.openings.values() for raw in raws):
            apply(books, codec.book_event(raw))

        def work() -> None:
            for delta in deltas:
                apply(books, delta)

        return work

    return sum(len(delta.changes or ()) for delta in deltas) / cpu_secs(prepare)


def frame_to_messages(traffic: Traffic) -> float:
    """`frame_to_book`, and encoding the `update` and `top` of every single event."""

    def prepare() -> Pass:
        desk = Desk(EXCHANGE, Nowhere().publish, SystemClock(), NoObserver(), lambda after: after + 1)
        markets = {key: MarketState(record, desk) for key, record in traffic.markets.items()}
        for key, market in markets.items():
            market.load(feed.Books(key, 0, market.record, traffic.openings[key], [], False, False, None), "ingestor")

        def work() -> None:
            for event in traffic.events:
                market = markets[event.market]
                market.change(event.raw, 0)
                market.say_changes()

        return work

    return cpu_secs(prepare)


def merging(traffic: Traffic) -> float:
    """An ingestor's work for both copies of every event: reading each, merging, and encoding a batch for each."""

    def prepare() -> Pass:
        outlet, requests = Outlet("ingestor", Nowhere()), Requests()
        arbiters = {key: Stream(each, 0, outlet, requests, dedup=True).arbiter for key, each in traffic.markets.items()}
        for key, arbiter in arbiters.items():
            arbiter.resume(None, [], 0)
            for leg in (0, 1):
                arbiter.join(leg)
                for raw in traffic.openings[key]:
                    arbiter.receive(leg, codec.split(raw)[0], 0)

        def work() -> None:
            for each in traffic.events:
                for leg in (0, 1):
                    for event in codec.split(each.raw):
                        arbiters[event.market].receive(leg, event, 0)
                outlet.flush(0)

        return work

    return cpu_secs(prepare)


def _bytes_each(make: Callable[[int], object], count: int) -> float:
    tracemalloc.start()
    kept = [make(index) for index in range(count)]
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return used / len(kept)


def delta_bytes(traffic: Traffic) -> float:
    """One entry of a parsed delta, with its share of the event around it."""
    raws = [event.raw for event in traffic.events[:5000] if codec.book_event(event.raw).changes]
    entries = sum(len(codec.book_event(raw).changes or ()) for raw in raws)
    return _bytes_each(lambda index: codec.book_event(raws[index]), len(raws)) * len(raws) / entries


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
