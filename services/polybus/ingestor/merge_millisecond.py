"""Merges the legs' copies of one market's book events within one venue millisecond.

Events carry absolute sizes, so applying a run of them again ends in the same state. Whenever this class has to put
an order right, it returns such a run, and the worker shows only the result.
"""

from polybus.exchange.stream import Event

MAX_EVENTS = 4096
_NOTHING: list[Event] = []


class Millisecond:
    """The events forwarded so far, and how far along them each leg is.

    A set of identities would not do: a level can go 5, 0, 5 within a millisecond.
    """

    __slots__ = ("_aside", "_cursors", "_insiders", "events", "ms")

    def __init__(self, ms: int, events: list[Event], cursors: dict[int, int]) -> None:
        self.ms, self.events, self._cursors = ms, events, cursors
        self._insiders: set[int] | None = None
        self._aside: dict[int, list[Event]] | None = None

    @classmethod
    def after_books(cls, ms: int, leg: int) -> "Millisecond":
        """Opening books contain an unknown part of their millisecond. Only their own leg continues from there."""
        millisecond = cls(ms, [], {})
        millisecond._insiders, millisecond._aside = {leg}, {}
        return millisecond

    def admit(self, leg: int) -> None:
        """Take in a leg whose opening books were the very same."""
        if self._insiders is not None:
            self._insiders.add(leg)

    @property
    def has_aside(self) -> bool:
        return bool(self._aside)

    def is_last(self, event: Event) -> bool:
        return bool(self.events) and self.events[-1].identity == event.identity

    def offer(self, leg: int, event: Event) -> list[Event]:
        """Return what to forward, now that `leg` has delivered `event`."""
        if self._insiders is not None and leg not in self._insiders and self._aside is not None:
            aside = self._aside.setdefault(leg, [])
            aside.append(event)
            del aside[:-MAX_EVENTS]
            return _NOTHING
        events, cursor, identity = self.events, self._cursors.get(leg, 0), event.identity
        if cursor < len(events) and events[cursor].identity == identity:
            self._cursors[leg] = cursor + 1
            return _NOTHING
        if cursor and events[cursor - 1].identity == identity:
            return _NOTHING
        if cursor < len(events):
            return self._diverge(leg, cursor, event)
        if cursor < MAX_EVENTS:
            events.append(event)
            self._cursors[leg] = cursor + 1
        return [event]

    def _diverge(self, leg: int, cursor: int, event: Event) -> list[Event]:
        """The legs disagree: one of them repeated an event, or lost one."""
        events = self.events
        passed = {each.identity for each in events[:cursor]}
        if event.identity in passed:  # this leg's own repeat
            return _NOTHING
        ahead = [each.identity for each in events[cursor:]]
        if event.identity in ahead:
            self._cursors[leg] = cursor + ahead.index(event.identity) + 1
            return _NOTHING
        # A new event. It goes after any repeats of the other leg's, and before what only that leg has.
        place = next((cursor + n for n, identity in enumerate(ahead) if identity not in passed), len(events))
        run = [*events[:cursor], event, *events[place:]] if place > cursor else [event, *events[place:]]
        if len(events) < MAX_EVENTS:
            self.events = [*events[:cursor], event, *events[place:]]
            for other, at in self._cursors.items():
                if at > cursor:
                    self._cursors[other] = cursor if at <= place else at - (place - cursor) + 1
            self._cursors[leg] = cursor + 1
        return run

    def advance(self, leg: int, event: Event) -> list[Event]:
        """Become the later millisecond of `event`. Returns what makes ours agree with `leg`'s copy, which is whole."""
        if self._aside:
            run = self._aside.pop(leg, _NOTHING)
        else:
            cursor = self._cursors.get(leg, 0)
            run = _NOTHING if cursor == len(self.events) else self._undo_repeats(cursor)
        self.ms, self._cursors, self._insiders, self._aside = event.ms, {leg: 1}, None, None
        self.events[:] = (event,)  # a new list would be one more for the gc to walk
        return run

    def forget(self, leg: int, *, others: bool) -> list[Event]:
        """`leg` is gone. If `others` remain, they will deliver again whatever only it had repeated, if that is real."""
        cursor = self._cursors.pop(leg, 0)
        if self._insiders is not None:
            self._insiders.discard(leg)
        if not others or cursor < len(self.events):
            return _NOTHING
        return self._undo_repeats(max(self._cursors.values(), default=0))

    def flush_aside(self) -> list[Event]:
        """The longest run set aside, in case the books' own leg failed before the millisecond was over."""
        return max(self._aside.values(), key=len) if self._aside else _NOTHING

    def _undo_repeats(self, confirmed: int) -> list[Event]:
        events = self.events
        first_at = {event.identity: index for index, event in reversed(list(enumerate(events)))}
        end = max(confirmed, max(first_at.values(), default=-1) + 1)
        if end >= len(events):
            return _NOTHING
        del events[end:]
        self._cursors = {leg: min(at, end) for leg, at in self._cursors.items()}
        return list(events)
