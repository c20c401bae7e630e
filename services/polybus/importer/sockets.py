"""Works out which stretches of the input were one socket, and plays all sockets in order of time."""

import heapq
from collections.abc import Iterable, Iterator
from enum import Enum
from operator import itemgetter

from polybus.importer.survey import Carried, PriceFrame, Stretch

LEAST_PAUSE_US, MOST_PAUSE_US = 5_000_000, 1_800_000_000
PAUSE_LINES = 20
"""Between those bounds, a file continues another if at most this many lines would usually have come between them."""
MISSING = "a part of the input is missing"


class Edge(Enum):
    OPENS = "opens"
    CLOSES = "closes"


class CapturedSocket:
    """Stretches that follow each other, such as the hourly files of one connection."""

    def __init__(self, number: int, first: Stretch) -> None:
        self.number, self.start_us, self.is_table = number, first.start_us, first.is_table
        self.markets: dict[str, Carried] = {}
        self._stretches: list[Stretch] = []
        self.add(first)

    @property
    def end_us(self) -> int:
        return self._stretches[-1].end_us

    @property
    def ending(self) -> str:
        return self._stretches[-1].interruption or MISSING

    def add(self, stretch: Stretch) -> None:
        self._stretches.append(stretch)
        for market, carried in stretch.markets.items():
            ours = self.markets.setdefault(market, Carried())
            ours.last_ms = max(ours.last_ms, carried.last_ms)
            ours.tokens_with_books |= carried.tokens_with_books

    def likeness(self, stretch: Stretch) -> int:
        """Above 0 if the stretch may continue this socket, and higher the likelier that is."""
        last = self._stretches[-1]
        if last.interruption or stretch.is_table != self.is_table:
            return 0
        pause_us = min(max(PAUSE_LINES * last.mean_step_us, LEAST_PAUSE_US), MOST_PAUSE_US)
        if not 0 <= stretch.start_us - last.end_us <= pause_us:
            return 0
        return len(stretch.markets.keys() & self.markets.keys()) + self.is_table

    def mirrors(self, market: str) -> bool:
        """Whether one outcome's events must stand for the other's too."""
        return self.is_table or (market in self.markets and len(self.markets[market].tokens_with_books) == 1)

    def frames(self) -> Iterator["Played"]:
        yield self.start_us, self, Edge.OPENS  # nothing is loaded until this has had its turn
        for stretch in self._stretches:
            for at_us, frame in heapq.merge(*stretch.parts, key=itemgetter(0)):
                yield at_us, self, frame
        yield self.end_us, self, Edge.CLOSES


Played = tuple[int, CapturedSocket, bytes | list[str] | Edge]


def find_sockets(stretches: Iterable[Stretch]) -> list[CapturedSocket]:
    sockets: list[CapturedSocket] = []
    recent: list[CapturedSocket] = []
    for stretch in sorted(stretches, key=lambda stretch: (stretch.start_us, stretch.end_us)):
        if not (stretch.markets or stretch.is_table or any(part.length for part in stretch.parts)):
            continue
        recent = [socket for socket in recent if stretch.start_us - socket.end_us <= MOST_PAUSE_US]
        likeliest = max(recent, key=lambda socket: socket.likeness(stretch), default=None)
        if likeliest and likeliest.likeness(stretch):
            likeliest.add(stretch)
        else:
            sockets.append(CapturedSocket(len(sockets), stretch))
            recent.append(sockets[-1])
    return sockets


def play_frames(sockets: Iterable[CapturedSocket]) -> Iterator[Played]:
    return heapq.merge(*(socket.frames() for socket in sockets), key=itemgetter(0))


def play_prices(stretches: Iterable[Stretch]) -> Iterator[PriceFrame]:
    def frames(stretch: Stretch) -> Iterator[PriceFrame]:
        yield stretch.start_us, b""  # nothing is loaded until this has had its turn
        yield from stretch.prices

    merged = heapq.merge(*(frames(stretch) for stretch in stretches if stretch.prices.length), key=itemgetter(0))
    return filter(itemgetter(1), merged)
