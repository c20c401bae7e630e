"""The arbiter on a toy book: an event sets one level, and opening books carry the whole state."""

import json
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polybus.exchange.sequence import SequenceRule
from polybus.exchange.stream import BOOK, DELTA, OPENING, Event
from polybus.ingestor import merge as module
from polybus.ingestor import merge_millisecond as millisecond
from polybus.ingestor.merge import HOLD_SECS, Arbiter


def change(ms, level="a", size=1):
    raw = json.dumps([ms, {level: size}]).encode()
    return Event(DELTA, raw, "m", ms, hash(raw))


def books(ms, kind=OPENING, **state):
    raw = json.dumps([ms, state]).encode()
    return Event(kind, raw, "m", ms, hash((kind, raw)), "t")


class Follower:
    """Applies what is forwarded, as a worker does."""

    def __init__(self, *legs, dedup=True):
        self.state, self.ms, self.settled = {}, 0, {}
        self.forwarded, self.signals = [], []
        self.arbiter = Arbiter(["t"], self, SequenceRule(), dedup=dedup)
        for leg in legs:
            self.arbiter.join(leg)
            self.give(leg, books(0))
        self.signals.clear()

    def give(self, leg, *events, now=0):
        for event in events:
            self.arbiter.receive(leg, event, now)

    def change(self, event, sequenced=False):
        raw = event.raw
        ms, levels = json.loads(raw)
        assert ms >= self.ms, "the stream went back in time"
        self.ms = ms
        self.state.update(levels)
        self.settled[ms] = dict(self.state)
        self.forwarded.append(raw)

    def books(self, openings, events, *, gap, rewound, sequenced):
        before = 0 if rewound else self.ms
        self.ms, self.state = json.loads(openings[0])
        for event in events:
            self.change(event)
        assert self.ms >= before, "the books went back in time"
        self.signals.append("rewound" if rewound else "gap" if gap else "books")

    def stale(self, reason):
        self.signals.append("stale")

    def missed(self, reason, ms):
        self.signals.append("missed")

    def resubscribe(self, leg, at_once=False):
        self.signals.append(f"resubscribe {leg}")

    def overtaken(self): ...
    def wake(self): ...


def settled_states(events):
    state, states = {}, {}
    for event in events:
        state.update(json.loads(event.raw)[1])
        states[event.ms] = dict(state)
    return states


@st.composite
def true_streams(draw):
    steps = draw(st.lists(st.tuples(st.sampled_from([0, 0, 0, 1]), st.sampled_from("ab"), st.sampled_from([0, 5, 7]))))
    ms, events = 1, []
    for later, level, size in steps:
        ms += later
        events.append(change(ms, level, size))
    return events


@st.composite
def with_repeats(draw, events):
    """A leg's copy: it repeats an event at once, or an earlier one of the millisecond without changing its outcome."""
    copy = []
    for _, burst in groupby(events, key=lambda event: event.ms):
        burst = list(burst)
        for _ in range(draw(st.integers(0, 2))):
            which = draw(st.integers(0, len(burst) - 1))
            where = draw(st.integers(which + 1, len(burst)))
            repeated = [*burst[:where], burst[which], *burst[where:]]
            burst = repeated if settled_states(repeated) == settled_states(burst) else burst
        copy += burst
    return copy


@settings(max_examples=600)
@given(st.data(), true_streams(), st.integers(1, 3), st.randoms(use_true_random=False))
def test_any_interleaving_of_legs_repeats_and_cuts_ends_each_millisecond_true(data, events, legs, rng):
    copies = {leg: data.draw(with_repeats(events)) for leg in range(legs)}
    cut = {leg for leg in copies if leg and rng.random() < 0.4}
    follower = Follower(*copies)
    while waiting := [leg for leg, copy in copies.items() if copy]:
        leg = rng.choice(waiting)
        if leg in cut and rng.random() < 0.2:
            follower.arbiter.drop(leg, "cut")
            del copies[leg]
        else:
            follower.give(leg, copies[leg].pop(0))
    assert follower.settled == settled_states(events)
    assert set(follower.forwarded) == {event.raw for event in events}
    assert not follower.signals


@given(true_streams(), st.randoms(use_true_random=False))
def test_a_leg_may_join_anywhere_and_outlive_the_first(events, rng):
    joined = rng.randint(0, len(events))
    ms = events[joined - 1].ms if joined else 0
    copies = {0: list(events), 1: [books(ms, **settled_states(events[:joined]).get(ms, {})), *events[joined:]]}
    follower = Follower(0)
    follower.arbiter.join(1)
    while waiting := [leg for leg, copy in copies.items() if copy]:
        leg = rng.choice(waiting)
        follower.give(leg, copies[leg].pop(0))
        if 0 in copies and 1 in follower.arbiter.trusted and follower.ms > ms and rng.random() < 0.3:
            follower.arbiter.drop(0, "replaced")
            del copies[0]
    assert follower.settled == settled_states(events)
    assert not follower.signals


def test_identical_copies_are_forwarded_once_even_when_a_level_goes_5_0_5():
    events = [change(1, size=5), change(1, size=0), change(1, size=5), change(2)]
    follower = Follower(0, 1)
    follower.give(0, *events[:2])
    follower.give(1, *events)
    follower.give(0, *events[2:])
    assert follower.forwarded == [event.raw for event in events]


@pytest.mark.parametrize(("dedup", "copies"), [(True, 1), (False, 2)])
def test_a_legs_own_repeat_is_forwarded_only_without_dedup(dedup, copies):
    follower = Follower(0, dedup=dedup)
    follower.give(0, change(1), change(1))
    assert len(follower.forwarded) == copies


def test_an_event_that_one_leg_lost_is_put_in_its_place():
    first, lost, last = change(1, "a", 5), change(1, "b", 5), change(1, "b", 7)
    follower = Follower(0, 1)
    follower.give(0, first, last)
    follower.give(1, first, lost)
    assert follower.state == {"a": 5, "b": 7}


def test_an_event_that_comes_after_its_millisecond_is_reported_and_an_old_book_is_not():
    follower = Follower(0, 1)
    follower.give(0, change(1), change(3))
    follower.give(1, change(1), books(2, BOOK))
    assert follower.signals == []
    follower.give(1, change(2))
    assert follower.signals == ["missed"]


def test_books_ahead_of_the_stream_wait_for_it_and_then_announce_a_gap():
    follower = Follower(0)
    follower.arbiter.join(1)
    follower.give(1, books(5, a=5), change(6, "b"))
    assert follower.arbiter.expire_holds(HOLD_SECS / 2) and follower.ms == 0
    assert not follower.arbiter.expire_holds(HOLD_SECS)
    assert (follower.signals, follower.state) == (["gap"], {"a": 5, "b": 1})


def test_the_rest_of_the_books_millisecond_comes_from_the_twin_if_their_own_leg_dies():
    follower = Follower(0)
    follower.arbiter.join(1)
    follower.give(1, books(5, a=1))
    follower.arbiter.expire_holds(1)
    follower.arbiter.drop(1, "cut")
    follower.give(0, change(5, "a", 1), change(5, "b", 2), now=1)
    follower.arbiter.expire_holds(2)
    assert follower.state == {"a": 1, "b": 2}


def test_a_resync_sends_the_books_with_all_that_followed_them():
    follower = Follower(0, 1)
    follower.arbiter.request_books()
    follower.arbiter.join(1, renewed=True)
    follower.give(0, change(1, "a"), change(2, "b"), change(3, "c"))
    follower.give(1, books(1, BOOK))  # from the old subscription
    assert follower.signals == []
    follower.give(1, books(2, a=1, b=1, unseen=9))
    assert (follower.signals, follower.ms, follower.state) == (["books"], 3, {"a": 1, "b": 1, "c": 1, "unseen": 9})


def test_opening_books_that_nobody_asked_for_are_ordinary_events():
    follower = Follower(0, 1)
    for leg in (0, 1):
        follower.give(leg, books(3, a=1), change(4, "b"))
    assert (follower.signals, follower.settled) == ([], {3: {"a": 1}, 4: {"a": 1, "b": 1}})


def test_the_second_of_two_subscriptions_in_flight_may_follow_a_hole():
    follower = Follower(0)
    follower.arbiter.join(0, renewed=True)
    follower.arbiter.join(0, renewed=True)
    follower.give(0, books(0), books(7, a=7))
    assert (follower.signals, follower.state) == (["gap"], {"a": 7})


def test_books_older_than_the_stream_are_asked_for_again_before_they_are_believed():
    follower = Follower(0)
    follower.give(0, change(9))
    follower.arbiter.drop(0, "cut")
    for _ in range(3):
        follower.arbiter.join(1)
        follower.give(1, books(4))
    assert follower.signals == ["stale", "resubscribe 1", "resubscribe 1", "rewound"]


def test_a_timestamp_years_ahead_costs_its_leg_and_not_the_watermark():
    follower = Follower(0, 1)
    follower.give(0, change(10**11))
    follower.give(1, change(2))
    assert (follower.signals, follower.arbiter.watermark) == (["resubscribe 0"], 2)


def test_a_watermark_hours_ahead_is_found_out_by_the_next_event():
    follower = Follower(0)
    follower.give(0, change(10**7), change(2))
    assert follower.signals == ["stale", "resubscribe 0"]


@settings(max_examples=15)
@given(st.randoms(use_true_random=True), st.sampled_from([0, 0.01, 1]))
def test_memory_stays_bounded_whatever_the_legs_do(rng, share_of_new_ms):
    follower, ms, most = Follower(0, 1), 1, 0
    follower.arbiter.join(2)  # never opens
    follower.arbiter.request_books()  # never served
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "MAX_HELD", 50)
        patch.setattr(module, "MAX_REMEMBERED", 50)
        patch.setattr(millisecond, "MAX_EVENTS", 50)
        for size in range(1500):
            ms += rng.random() < share_of_new_ms
            for leg in rng.sample(range(3), rng.randint(1, 3)):
                follower.give(leg, change(ms, size=size))
            most = max(most, follower.arbiter.held)
    assert most < 400
