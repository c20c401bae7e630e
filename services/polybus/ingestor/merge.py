"""Merges the legs' copies of one market's book events into one stream that never goes back in time."""

from collections.abc import Sequence
from typing import Protocol

from msgspec import Struct

from polybus.exchange.sequence import NEXT, Numbering, SequenceRule, Verdict
from polybus.exchange.stream import BOOK, DELTA, OPENING, Event
from polybus.ingestor.merge_millisecond import Millisecond
from polybus.runtime.messages.feed import OldBooks

HOLD_SECS = 0.25
MAX_HELD = 20_000
MAX_REMEMBERED = 1024
MAX_JUMP_MS = 365 * 86_400_000
"""A delta this far beyond the last is refused. If the market was merely asleep, that costs one resync."""
MAX_DISORDER_MS = 2000
HOLES = {
    Verdict.SKIP: "the venue's sequence numbers skipped",
    Verdict.LOWER: "the venue's sequence numbers went back",
    Verdict.EPOCH: "the venue's sequence numbers began again",
}


class ArbiterSink(Protocol):
    """Where an arbiter's decisions go."""

    id: str

    def change(self, event: Event, sequenced: bool) -> None: ...
    def books(
        self, openings: list[bytes], events: list[Event], *, gap: bool, rewound: bool, sequenced: bool
    ) -> None: ...
    def stale(self, reason: str) -> None: ...
    def missed(self, reason: str, ms: int) -> None:
        """A change is known to be missing, and a resync is needed."""

    def resubscribe(self, leg: int, *, at_once: bool = False) -> None:
        """`leg` is of no use for this market until it sends new opening books."""

    def repaired(self) -> None:
        """A leg's numbers had a hole, and another leg delivered what was missing."""

    def overtaken(self) -> None:
        """Opening books show changes that no trusted leg delivered."""

    def wake(self) -> None:
        """Call `expire_holds` until it returns False."""


class StreamPosition(Struct):
    """How far the stream has got, for another ingestor to go on from."""

    ms: int
    events: list[bytes]
    """Those forwarded at `ms`."""
    whole: bool


class _Joiner:
    """A leg that has subscribed, and is not yet trusted."""

    __slots__ = ("held", "ms", "openings", "ready_at", "renewed")

    def __init__(self, *, renewed: bool) -> None:
        self.renewed = renewed
        self.openings: dict[str, Event] = {}
        self.held: list[Event] = []
        self.ms = -1
        self.ready_at: float | None = None


class Arbiter:
    """A trusted leg has delivered, or will deliver, every event after the watermark. The first copy is forwarded."""

    def __init__(
        self, tokens: Sequence[str], sink: ArbiterSink, rule: SequenceRule, *, paused: bool = False, dedup: bool = True
    ) -> None:
        self.watermark = -1
        self.trusted: dict[int, int] = {}
        """Each trusted leg, and the venue time of its latest event."""
        self.covered = False
        """The stream is whole as far as we know."""
        self.paused = paused
        """Another ingestor still publishes this market; until `resume`, every leg's events are held."""
        self._tokens, self._sink, self._rule, self._dedup = tokens, sink, rule, dedup
        self._numberings: dict[int, Numbering] = {}  # of each leg whose opening books have come
        self._unsequenced_ms = -1  # the numbers say nothing of events up to this venue time
        self._holed: tuple[int, ...] = ()  # legs that were dropped for a hole, with no gap since
        self._missed_ms = -1
        self._joiners: dict[int, _Joiner] = {}
        self._now = Millisecond(-1, [], {})
        self._aside_at: float | None = None
        self._opened: frozenset[int] | None = None
        self._old_books = OldBooks()
        self._owing: tuple[int, ...] = ()  # the last few legs whose books we stopped waiting for, and may yet get
        # While a resync is wanted: every event forwarded from the venue time `_history_ms` on.
        self._history: list[Event] | None = None
        self._history_ms = 0
        # Identities forwarded after a venue time, in two generations: they tell a late copy from a missed event.
        self._young: set[int] = set()
        self._old: set[int] = set()
        self._young_ms = self._old_ms = -1

    @property
    def wants_books(self) -> bool:
        return self._history is not None

    @property
    def has_joiners(self) -> bool:
        return bool(self._joiners)

    @property
    def held(self) -> int:
        """Events in recent."""
        joiners = sum(len(joiner.held) for joiner in self._joiners.values())
        return joiners + len(self._now.events) + len(self._history or ()) + len(self._young) + len(self._old)

    def awaits(self, leg: int) -> bool:
        """Whether `leg` still owes opening books."""
        return leg in self._joiners and self._joiners[leg].ready_at is None

    def ready_ms(self) -> int | None:
        """The venue time from which the held events are whole."""
        return min((joiner.ms for joiner in self._joiners.values() if joiner.ready_at is not None), default=None)

    def join(self, leg: int, *, renewed: bool = False) -> None:
        """`leg` has subscribed. If it `renewed` a subscription, events of the earlier one may still arrive."""
        self._stop_waiting(leg)
        self._distrust(leg)
        self._numberings.pop(leg, None)
        self._joiners[leg] = _Joiner(renewed=renewed)

    def expect_books(self, leg: int) -> None:
        """Nothing more will come of `leg`'s earlier subscription, so its next books are opening books."""
        if joiner := self._joiners.get(leg):
            joiner.renewed = False

    def drop(self, leg: int, reason: str) -> None:
        self._stop_waiting(leg)
        self._numberings.pop(leg, None)
        if self._joiners.pop(leg, None) is not None or self._distrust(leg):
            self._check_cover(reason)

    def reject(self, leg: int, reason: str) -> None:
        """`leg` sent something unusable, which leaves a hole in its copy."""
        if leg in self.trusted or (leg in self._joiners and not self.awaits(leg)):
            self.drop(leg, reason)
            self._sink.resubscribe(leg)

    def request_books(self) -> None:
        """The next opening books are to be forwarded, together with the events that have followed them."""
        if self._history is None and self.covered:
            self._history, self._history_ms = list(self._now.events), self.watermark

    def receive(self, leg: int, event: Event, now: float) -> bool:
        """Take in a book event. Returns whether this was the first copy."""
        latest, ms, watermark = self.trusted.get(leg), event.ms, self.watermark
        if latest is None or (event.kind == OPENING and leg in self._owing):
            self._hold(leg, event, now)
            return False
        if ms > watermark and ms - watermark > MAX_JUMP_MS:
            self.reject(leg, "impossible timestamp")
            return False
        verdict = self._numberings[leg].follow(event)
        if verdict is NEXT and event.kind == DELTA:
            self._rule.rise()
        elif not self._accepts(leg, event, verdict, now):
            return False
        if latest <= ms < watermark and event.identity in self._young:  # most second copies
            self.trusted[leg] = ms
            return False
        return self._merge(leg, event, latest, now)

    def _merge(self, leg: int, event: Event, latest: int, now: float) -> bool:
        ms = event.ms
        if ms > self.watermark:
            if unfinished := self._now.advance(leg, event):
                self._forward(unfinished)
            self.trusted[leg] = self.watermark = ms
            self._forward(self._now.events)
            if self._joiners:
                self._promote(now)
            return True
        if ms > latest:
            self.trusted[leg] = ms
        if ms < self.watermark:
            if event.identity not in self._young and event.kind == DELTA:
                self._check_late(leg, event, latest)
            return False
        run = self._now.offer(leg, event)
        if not self._dedup and not run and self._now.is_last(event):  # the one kind of repeat that can do no harm
            run = [event]
        if run:
            self._forward(run)
        elif self._now.has_aside:
            self._aside_at = now
            self._sink.wake()
        return bool(run)

    def expire_holds(self, now: float) -> bool:
        """Act on whatever has waited long enough. Returns whether anything still waits."""
        if self._aside_at is not None and now - self._aside_at >= HOLD_SECS:
            self._aside_at = None
            self._forward(self._now.flush_aside())
        self._promote(now)
        return self._aside_at is not None or (not self.paused and self.ready_ms() is not None)

    def age(self) -> None:
        """Forget the older generation of identities."""
        self._old, self._old_ms = self._young, self._young_ms
        self._young, self._young_ms = set(), self.watermark

    def position(self) -> StreamPosition:
        return StreamPosition(self.watermark, [event.raw for event in self._now.events], self.covered)

    def resume(self, position: StreamPosition | None, events: list[Event], now: float) -> None:
        """Go on from another ingestor's `position` and its `events`, or else from nothing."""
        self.paused = False
        if position is not None:
            self.watermark = self._young_ms = self._old_ms = position.ms
            self.covered = position.whole
            self._now = Millisecond(position.ms, events, {})
        self._promote(now)
        if self.covered and not self.trusted and not self._joiners:
            self._check_cover("no connection")
        self._sink.wake()

    def stop(self) -> None:
        """Forward nothing more from the present legs, and do not miss them."""
        self.covered, self._history, self._aside_at = False, None, None
        self.trusted.clear()
        self._joiners.clear()
        self._numberings.clear()

    def _accepts(self, leg: int, event: Event, verdict: Verdict, now: float) -> bool:
        """Act on what the event's numbers show. Returns whether the event is to be merged."""
        if verdict.is_hole:
            # A twin that has its books but is not trusted yet cannot take over without a gap.
            is_last = self.trusted.keys() == {leg}
            covered = len(self._numberings) > 1 and (self._rule.trusted or not is_last)
            if self._rule.hole(verdict, self._sink.id, now, covered=covered):
                self._holed = (*self._holed[-3:], leg) if covered else ()
                self.drop(leg, HOLES[verdict])
                self._sink.resubscribe(leg, at_once=not covered)
                return False
        if verdict >= Verdict.UNSEQUENCED:
            if self.watermark < 0 or event.ms - self.watermark <= MAX_JUMP_MS:
                self._unsequenced_ms = max(self._unsequenced_ms, event.ms)
            if event.kind == DELTA and not verdict.is_hole:
                self._rule.unsequenced()
        elif verdict is NEXT and event.kind == DELTA:
            self._rule.rise()
        return verdict != Verdict.OLD or event.kind == DELTA

    def _was_seen(self, event: Event) -> bool:
        identity, held = event.identity, (each for joiner in self._joiners.values() for each in joiner.held)
        return identity in self._young or identity in self._old or any(each.identity == identity for each in held)

    def _is_sequenced(self, events: Sequence[Event]) -> bool:
        return self._rule.trusted and all(event.ms > self._unsequenced_ms for event in events)

    def _forward(self, events: Sequence[Event]) -> None:
        for event in events:
            self._sink.change(event, self._rule.trusted and event.ms > self._unsequenced_ms)
            self._young.add(event.identity)
        if len(self._young) > MAX_REMEMBERED:
            self.age()
        if self._history is not None:
            self._history += events
            if len(self._history) > MAX_HELD:
                self._history, self._history_ms = list(self._now.events), self.watermark

    def _check_late(self, leg: int, event: Event, latest: int) -> None:
        if latest - event.ms > MAX_DISORDER_MS:  # so either this timestamp or the watermark is nonsense
            self.reject(leg, "timestamps out of order")
        else:
            self._check_forwarded(event)

    def _check_forwarded(self, event: Event) -> None:
        if event.ms > self._old_ms and event.identity not in self._young and event.identity not in self._old:
            self._young.add(event.identity)
            self._missed_ms = max(self._missed_ms, event.ms)
            self._sink.missed("a change arrived too late to apply", event.ms)

    def _stop_waiting(self, leg: int) -> None:
        if self.awaits(leg):
            self._owing = (*self._owing[-3:], leg)

    def _distrust(self, leg: int) -> bool:
        if self.trusted.pop(leg, None) is None:
            return False
        self._forward(self._now.forget(leg, others=bool(self.trusted)))
        return True

    def _check_cover(self, reason: str) -> None:
        """A leg was lost, with whatever it had not delivered yet."""
        if self.covered and not self.trusted:
            self.covered, self._history, self._holed = False, None, ()
            self._sink.stale(reason)
            self._sink.wake()

    def _hold(self, leg: int, event: Event, now: float) -> None:
        joiner = self._joiners.get(leg)
        if event.kind == OPENING and leg in self._owing and not self.awaits(leg):
            self.join(leg, renewed=True)  # they may follow a hole, so the leg's copy starts again from them
            self._owing = tuple(other for other in self._owing if other != leg)
            joiner = self._joiners[leg]
        if joiner is None:
            return
        opens = joiner.ready_at is None and (event.kind == OPENING or (event.kind == BOOK and not joiner.renewed))
        if not opens:
            if joiner.ready_at is not None and not self._accepts(leg, event, self._numberings[leg].follow(event), now):
                return
            joiner.held.append(event)
            if len(joiner.held) > MAX_HELD:
                self.drop(leg, "too many events held")
                self._sink.resubscribe(leg)
        elif event.token in self._tokens:
            joiner.openings[event.token] = event
            if len(joiner.openings) == len(self._tokens):
                joiner.ready_at, joiner.ms = now, max(each.ms for each in joiner.openings.values())
                self._begin_numbering(leg, joiner, now)
                self._promote(now)
        if leg in self._joiners:
            self._sink.wake()

    def _begin_numbering(self, leg: int, joiner: _Joiner, now: float) -> None:
        """Events can come before the opening books, and yet follow them."""
        self._numberings[leg] = numbering = Numbering(joiner.openings.values(), self._was_seen)
        early, joiner.held = joiner.held, []
        for event in early:
            if self._accepts(leg, event, numbering.follow(event, early=True), now):
                joiner.held.append(event)
            elif leg not in self._joiners:
                return

    def _promote(self, now: float) -> None:
        if self.paused:
            return
        for leg, joiner in sorted(self._joiners.items(), key=lambda item: item[1].ms):
            if joiner.ready_at is None or self._joiners.get(leg) is not joiner:
                continue
            if self.covered and joiner.ms <= self.watermark:
                for event in joiner.held:  # what its opening books contain will not be merged
                    if event.kind == DELTA and event.ms <= joiner.ms and event.ms < self.watermark:
                        self._check_forwarded(event)
            if self.covered and joiner.ms < self.watermark:
                if self._history is not None and joiner.ms < self._history_ms:
                    self._restart_from(leg, joiner, now)
                else:
                    self._send_repair(joiner)
                    self._trust(leg, joiner, joiner.ms, now)
            elif self.covered and self._is_twin(joiner):
                self._now.admit(leg)
                self._trust(leg, joiner, joiner.ms - 1, now)
            elif not self.trusted or now - joiner.ready_at >= HOLD_SECS:
                self._restart_from(leg, joiner, now)

    def _reaches_watermark(self, joiner: _Joiner) -> bool:
        return any(0 <= event.ms - self.watermark <= MAX_JUMP_MS for event in joiner.held)

    def _is_twin(self, joiner: _Joiner) -> bool:
        return joiner.ms == self._now.ms and self._opened == _identities(joiner) and self._history is None

    def _send_repair(self, joiner: _Joiner) -> None:
        if self._history is not None and joiner.ms > self._missed_ms:
            first_ms = min(opening.ms for opening in joiner.openings.values())
            events = [event for event in self._history if event.ms >= first_ms]
            self._history, self._old_books.refused = None, 0
            self._send_books(joiner, events, gap=False, rewound=False)

    def _send_books(self, joiner: _Joiner, events: list[Event], *, gap: bool, rewound: bool) -> None:
        openings = [each.raw for each in joiner.openings.values()]
        self._sink.books(openings, events, gap=gap, rewound=rewound, sequenced=self._is_sequenced(events))

    def _restart_from(self, leg: int, joiner: _Joiner, now: float) -> None:
        """No trusted leg will take the stream past these books, so it goes on from them."""
        ms, rewound = joiner.ms, False
        if not self.covered:  # whatever was held lies in the gap, and may be too old to show
            ms = max([ms, *(event.ms for event in joiner.held if event.ms - ms <= MAX_JUMP_MS)])
        if ms < self.watermark and self._reaches_watermark(joiner):
            ms = min(event.ms for event in joiner.held if event.ms >= self.watermark)
        elif ms < self.watermark:
            if not self._old_books.believe():
                self.reject(leg, "opening books older than the stream")
                return
            rewound = True
            for other in list(self.trusted):  # they are past events that this leg may yet deliver
                del self.trusted[other], self._numberings[other]
                self._sink.resubscribe(other)
        if self.covered and ms > self.watermark:
            self._sink.overtaken()
        first_ms = min(opening.ms for opening in joiner.openings.values())
        events = [event for event in joiner.held if first_ms <= event.ms <= ms]
        gap = not self.covered or ms != self.watermark
        self._send_books(joiner, events, gap=gap, rewound=rewound)
        if gap:
            self._holed, self._missed_ms = (), -1
        if self._unsequenced_ms > ms:  # it may be from before a rewind, or a nonsensical time
            self._unsequenced_ms = max([ms, *(each.ms for each in joiner.held if each.ms - ms <= MAX_JUMP_MS)])
        self.watermark = self._young_ms = self._old_ms = ms
        self.covered, self._old_books.refused, self._history = True, 0, None
        self._now = Millisecond.after_books(ms, leg)
        self._opened = None if events else _identities(joiner)
        self._trust(leg, joiner, ms, now)

    def _trust(self, leg: int, joiner: _Joiner, after_ms: int, now: float) -> None:
        del self._joiners[leg]
        self.trusted[leg] = joiner.ms
        if leg in self._holed:
            self._holed = tuple(other for other in self._holed if other != leg)
            self._sink.repaired()
        for event in joiner.held:
            if leg not in self.trusted:
                break
            if event.ms - self.watermark > MAX_JUMP_MS:
                self.reject(leg, "impossible timestamp")
            elif event.ms > after_ms:
                self._merge(leg, event, self.trusted[leg], now)


def _identities(joiner: _Joiner) -> frozenset[int]:
    return frozenset(opening.identity for opening in joiner.openings.values())
