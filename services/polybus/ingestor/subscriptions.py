"""Paces all of an ingestor's requests for opening books by the venue's answers."""

from collections.abc import Iterable, Mapping, Sequence, Set

from polybus.ingestor.leg import ShardLeg
from polybus.ingestor.stream import Stream

MAX_IN_FLIGHT = 256
"""Markets whose books are asked for and not yet answered. More would only slow a venue that is already slow."""
MAX_IN_FLIGHT_ON_A_LEG = 128
"""So that a dead socket cannot hold up the others."""
RESERVED_FOR_FOLLOWED = 64
RENEWAL_GAP_SECS = 0.1
"""A renewal unsubscribes for a moment, so two legs that renewed a market together could both miss a trade."""
UNSUBSCRIBE_PAUSE_SECS = 30.0
"""After the venue has ignored an unsubscription, fresh books come from new sockets for this long."""


class SubscriptionQueue:
    """Followed markets go first. Among equals, a market that lacks books goes before a second socket for one."""

    def __init__(self, legs: Mapping[int, ShardLeg]) -> None:
        self.probes = 0
        self.unsubscribe_ignored_at = float("-inf")
        self._legs = legs
        self.followed: Set[str] = frozenset()
        self._by_priority: list[dict[tuple[ShardLeg, Stream], None]] = [{}, {}, {}, {}]

    @property
    def in_flight(self) -> int:
        return sum(len(leg.awaiting) for leg in self._legs.values())

    def can_unsubscribe(self, now: float) -> bool:
        return now - self.unsubscribe_ignored_at >= UNSUBSCRIBE_PAUSE_SECS

    def probe(self, leg: ShardLeg, streams: Sequence[Stream], now: float, exact_now: float) -> None:
        """Ask a silent socket for the books of one of its markets, without waiting for room."""
        self.probes += 1
        stream, leg.probed_at = streams[self.probes % len(streams)], now
        if self.can_unsubscribe(now):
            stream.renewed_at = now
            leg.subscribe([stream], now, exact_now, self.in_flight)
        else:
            leg.ask_for([stream], now)

    def add(self, leg: ShardLeg, streams: Iterable[Stream]) -> None:
        """Subscribe to these markets, or renew their subscriptions, as soon as there is room."""
        for stream in streams:
            arbiter = stream.arbiter
            spare = not arbiter.wants_books and bool(arbiter.covered or arbiter.has_joiners or stream.queued)
            if leg.enqueue(stream):
                self._by_priority[2 * (stream.id not in self.followed) + spare][leg, stream] = None

    def send(self, now: float, exact_now: float) -> None:
        if not any(self._by_priority):
            return
        in_flight = self.in_flight
        batches: dict[ShardLeg, list[Stream]] = {}
        for priority, queue in enumerate(self._by_priority):
            reserved = RESERVED_FOR_FOLLOWED if priority < 2 else 0
            done = []
            for leg, stream in queue:
                if in_flight >= MAX_IN_FLIGHT + reserved:
                    break
                if leg.queued.get(stream.id) is stream and stream not in (batch := batches.setdefault(leg, [])):
                    if len(leg.awaiting) + len(batch) >= MAX_IN_FLIGHT_ON_A_LEG + reserved:
                        continue
                    if leg.is_on_wire(stream):
                        if now - stream.renewed_at < RENEWAL_GAP_SECS:
                            continue
                        stream.renewed_at = now
                    batch.append(stream)
                    in_flight += 1
                done.append((leg, stream))
            for key in done:
                del queue[key]
        for leg, batch in batches.items():
            leg.subscribe(batch, now, exact_now, in_flight)
