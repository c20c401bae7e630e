"""Checks the venue's sequence numbers, and decides whether they can be trusted.

The venue's rule is not known. Ours is that, for each token on each socket, an event has the same epoch as the last one
and the same number or the next. `Numbering` applies that rule, and `SequenceRule` keeps its record.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Final

from polybus.exchange.stream import DELTA, Event, Numbered

ABSENT: Final = "absent"
OBSERVING: Final = "observing"
TRUSTED: Final = "trusted"
STOOD_DOWN: Final = "stood_down"
STATES: Final = (ABSENT, OBSERVING, TRUSTED, STOOD_DOWN)

RISES_TO_TRUST = 200
RISES_AFTER_STANDING_DOWN = 8
"""Each time that the rule stands down, it needs this many times more rises to be trusted again."""
UNSEQUENCED_TO_FORGET = 500
MAX_RELAPSES = 12
RISES_PER_RELAPSE = 500
"""The rule stands down when it is `MAX_RELAPSES` above one in this many. Real losses are about one in 30,000."""
RELAPSE_SECS = 60.0


class Verdict(IntEnum):
    """What an event's numbers show. An event gets the highest verdict of its entries."""

    SAME = 0
    NEXT = 1
    OLD = 2
    """A repeat, or something that the opening books already contain."""
    UNSEQUENCED = 3
    SKIP = 4
    LOWER = 5
    EPOCH = 6

    @property
    def is_hole(self) -> bool:
        return self >= Verdict.SKIP


NEXT: Final = Verdict.NEXT


class _Last:
    __slots__ = ("epoch", "ms", "seq", "unread")

    def __init__(self) -> None:
        self.epoch, self.seq, self.ms = "", 0, -1
        self.unread = 0
        """Entries since then without a readable number. Each may have used one."""


class Numbering:
    """The last number of each token of one market on one socket, from its opening books on."""

    __slots__ = ("_last", "_opened_ms", "_pair", "_was_seen")

    def __init__(self, openings: Iterable[Event], was_seen: Callable[[Event], bool]) -> None:
        """`was_seen` tells whether that very event was delivered before."""
        self._last: dict[str, _Last] = {}
        self._pair: Event | None = None  # the last event, if it had the next number of two tokens; `_last` may trail it
        self._opened_ms, self._was_seen = -1, was_seen
        for opening in openings:
            self._opened_ms = max(self._opened_ms, opening.ms)
            self._last[opening.token] = _Last()
            self.follow(opening)

    def follow(self, event: Event, *, early: bool = False) -> Verdict:
        """Take the socket's next event. An `early` one came before the opening books."""
        entries, pair = event.numbers, self._pair
        if pair is not None:
            # Nearly every event has an entry for each of two tokens, and follows another such.
            if len(entries) == 2:
                one, other = entries
                last_one, last_other = pair.numbers
                if one.token != last_one.token:
                    one, other = other, one
                if (
                    one.seq == last_one.seq + 1  # type: ignore[operator]
                    and other.seq == last_other.seq + 1  # type: ignore[operator]
                    and one.epoch == last_one.epoch
                    and other.epoch == last_other.epoch
                    and one.token == last_one.token
                    and other.token == last_other.token
                ):
                    self._pair = event
                    return NEXT
            for entry in pair.numbers:
                last = self._last[entry.token]
                last.seq, last.ms, last.unread = entry.seq or 0, pair.ms, 0
        is_pair = len(entries) == 2 and entries[0].token != entries[1].token
        verdict = Verdict.SAME if entries else Verdict.UNSEQUENCED
        for entry in entries if is_pair else sorted(entries, key=lambda entry: entry.seq or 0):  # a copy may swap them
            verdict = max(verdict, self._judge(entry, event, early))
        self._pair = event if is_pair and verdict is NEXT else None
        return verdict

    def _judge(self, entry: Numbered, event: Event, early: bool) -> Verdict:
        last, epoch, seq, ms = self._last.get(entry.token), entry.epoch, entry.seq, event.ms
        if last is None:
            return Verdict.UNSEQUENCED
        if not epoch or seq is None or seq < 0:
            last.unread += 1
            return Verdict.UNSEQUENCED
        step = seq - last.seq
        if not last.epoch:
            verdict = Verdict.UNSEQUENCED
        elif epoch == last.epoch and step == 0:
            if event.kind == DELTA and ms > last.ms:  # a number that a later change shares would not show its loss
                return Verdict.UNSEQUENCED
            return Verdict.SAME
        elif epoch == last.epoch and 0 < step <= 1 + last.unread:
            verdict = NEXT if step == 1 else Verdict.UNSEQUENCED
        else:
            verdict = Verdict.EPOCH if epoch != last.epoch else Verdict.SKIP if step > 0 else Verdict.LOWER
            if ms < self._opened_ms or (ms == self._opened_ms and (early or verdict != Verdict.SKIP)):
                return Verdict.OLD
            if verdict != Verdict.SKIP and ms <= last.ms and (event.kind != DELTA or self._was_seen(event)):
                return Verdict.OLD
        last.epoch, last.seq, last.ms, last.unread = epoch, seq, ms, 0
        return verdict


class SequenceRule:
    """Whether holes in the numbers are taken for losses.

    A wrong rule fails on every socket alike, and fails again after fresh books. So a hole counts against the rule only
    if no other socket covers it, and towards standing down only as a relapse: a market's second within `RELAPSE_SECS`.
    One new epoch or one loss in all markets at once is therefore no reason to stand down.
    """

    def __init__(self) -> None:
        self.state: str = ABSENT
        self.trusted = False
        self.rises = 0
        self.holes = Counter({verdict.name.lower(): 0 for verdict in Verdict if verdict.is_hole})
        self._needed = self._trusted_at_rise = RISES_TO_TRUST
        self._unsequenced = self._unsequenced_at_rise = 0
        self._relapses, self._relapsed_at_rise = 0.0, 0
        self._failed_at: dict[str, float] = {}

    def rise(self) -> None:
        """A delta had the next number."""
        self.rises += 1
        if not self.trusted:
            if self.rises >= self._trusted_at_rise:
                self._enter(TRUSTED)
            elif self.state == ABSENT:
                self.state = OBSERVING

    def unsequenced(self) -> None:
        """A delta had no number that could show a loss."""
        if self._unsequenced_at_rise != self.rises:
            self._unsequenced, self._unsequenced_at_rise = 0, self.rises
        self._unsequenced += 1
        if self._unsequenced == UNSEQUENCED_TO_FORGET:
            self._enter(ABSENT)

    def hole(self, verdict: Verdict, market: str, now: float, *, covered: bool) -> bool:
        """Returns whether to stop trusting the socket. `covered` says that another one has no hole there so far."""
        # Acting on a covered hole loses nothing, so that begins early, for as long as holes are rare.
        rare = self.state != STOOD_DOWN and 10 * self.holes.total() <= self.rises
        self.holes[verdict.name.lower()] += 1
        if covered and (self.trusted or rare):
            return True
        if self.state == ABSENT:
            self.state = OBSERVING
        if verdict != Verdict.EPOCH:
            self._trusted_at_rise = self.rises + self._needed
        if self.state != STOOD_DOWN:
            self._count_failure(market, now)
        return self.trusted

    def _count_failure(self, market: str, now: float) -> None:
        failed_at = self._failed_at
        if now - failed_at.pop(market, float("-inf")) < RELAPSE_SECS:
            forgiven = (self.rises - self._relapsed_at_rise) / RISES_PER_RELAPSE
            self._relapses, self._relapsed_at_rise = max(self._relapses - forgiven, 0) + 1, self.rises
        failed_at[market] = now
        while now - failed_at[oldest := next(iter(failed_at))] >= RELAPSE_SECS:
            del failed_at[oldest]
        if self._relapses >= MAX_RELAPSES:
            self._needed *= RISES_AFTER_STANDING_DOWN
            self._enter(STOOD_DOWN)

    def _enter(self, state: str) -> None:
        self.state, self.trusted = state, state == TRUSTED
        self._trusted_at_rise, self._relapses = self.rises + self._needed, 0.0
