"""Puts each market's book events back into the venue's order. No change is made earlier than it was received."""

from collections import deque

from msgspec import Struct

from polybus.exchange.stream import DELTA, OPENING, Event
from polybus.importer.sockets import CapturedSocket, Edge
from polybus.ingestor.merge import MAX_DISORDER_MS

HOLD_US = 1000 * MAX_DISORDER_MS
MOST_OVERTAKEN = 4096
"""Bounds the work for one event. One that more have overtaken stays late, and the ingestor's merge judges it."""


class Arrival(Struct, gc=False, eq=False):
    at_us: int
    socket: CapturedSocket
    what: Event | list[str] | Edge
    moved: bool = False


class ReorderBuffer:
    """When a change comes late, the events that overtook it are delayed until it has come.

    A book that comes late is put before them instead, where it can be compared. It tells nothing newer than they do.
    """

    def __init__(self) -> None:
        self._queue: deque[Arrival] = deque()
        self._waiting: dict[str, deque[tuple[Event, Arrival]]] = {}  # by market, in the venue's order
        self._released_ms: dict[str, int] = {}
        self._missed_ms: dict[str, int] = {}
        self._open_sockets = 0

    def add_mark(self, at_us: int, socket: CapturedSocket, mark: list[str] | Edge) -> None:
        """No event is moved past a loss, or past the end of its socket."""
        if isinstance(mark, Edge):
            self._open_sockets += 1 if mark is Edge.OPENS else -1
        if mark is not Edge.OPENS:
            for market in [market for market in self._waiting if market in socket.markets]:
                del self._waiting[market]
        self._queue.append(Arrival(at_us, socket, mark))

    def add(self, at_us: int, socket: CapturedSocket, event: Event) -> None:
        self._queue.append(arrival := Arrival(at_us, socket, event))
        if event.kind > OPENING:
            return
        if (waiting := self._waiting.get(event.market)) is None:
            waiting = self._waiting[event.market] = deque()
        late_ms = waiting[-1][0].ms - event.ms if waiting else -1
        if late_ms < 0 or (late_ms == 0 and self._open_sockets == 1):
            waiting.append((event, arrival))
        elif late_ms <= MAX_DISORDER_MS and event.ms >= self._released_ms.get(event.market, 0):
            self._insert(waiting, event, arrival)

    def release(self, now_us: int) -> Arrival | None:
        """The next, if nothing can be put before it any more."""
        queue = self._queue
        while queue and queue[0].at_us < now_us - HOLD_US:
            if not (arrival := queue.popleft()).moved:
                if type(event := arrival.what) is Event and event.kind <= OPENING:
                    self._stop_waiting(event, arrival)
                return arrival
        return None

    def _stop_waiting(self, event: Event, arrival: Arrival) -> None:
        self._released_ms[event.market] = event.ms
        if waiting := self._waiting.get(event.market):
            for place, (other, held) in enumerate(waiting):
                if held is arrival:
                    del waiting[place]
                if held is arrival or other.ms > event.ms:
                    return

    def _insert(self, waiting: deque[tuple[Event, Arrival]], event: Event, arrival: Arrival) -> None:
        others: list[tuple[Event, Arrival]] = []
        while waiting and waiting[-1][0].ms >= event.ms and len(others) < MOST_OVERTAKEN:
            others.append(waiting.pop())
        others.reverse()
        is_first_copy = all(other.identity != event.identity for other, _ in others)
        if is_first_copy and event.kind == DELTA:
            self._missed_ms[event.market] = event.ms
        # Once a socket is seen to lack a change, the other's copy of that whole millisecond goes first.
        goes_first = event.kind == DELTA and self._missed_ms.get(event.market) == event.ms
        later = []
        for other, held in others:
            if other.ms == event.ms and (held.socket is arrival.socket or not goes_first):
                waiting.append((other, held))
            else:
                later.append((other, held))
        waiting.append((event, arrival))
        if is_first_copy and event.kind != DELTA:
            self._put_before([held for _, held in later if held.socket is arrival.socket])
        for other, held in later:
            if goes_first:
                held.moved = True
                self._queue.append(held := Arrival(arrival.at_us, held.socket, other))
            waiting.append((other, held))

    def _put_before(self, overtakers: list[Arrival]) -> None:
        """Moves the latest arrival."""
        if overtakers:
            arrival = self._queue.pop()
            arrival.at_us = overtakers[0].at_us
            self._queue.insert(self._queue.index(overtakers[0]), arrival)
