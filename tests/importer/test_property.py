"""Simulated traffic in every layout, judged by the simulator's true books and by a plain replay of the file."""

import os
from collections import Counter, defaultdict
from decimal import Decimal
from functools import cache
from itertools import pairwise
from random import Random

import pytest

from polybus.importer.layouts import Keys
from polybus.wire.books import TradeMessage
from tests.importer.captures import KEYS, LAYOUTS, START_MS, Imported, events_of, simulate, write

SEEDS = range(int(os.environ.get("IMPORT_SEEDS", "3")))


@cache
def traffic(seed):
    return simulate(seed, secs=15, rate=60, numbering="token" if seed % 2 else "none")


def run(tmp_path, layout, *files):
    paths = [write(tmp_path / f"{n}{('.gz', '.zst', '.txt')[n % 3]}", frames, layout) for n, frames in enumerate(files)]
    return Imported(tmp_path / "out", *paths, keys=KEYS.get(layout, Keys()))


def levels(state):
    return {token: (dict(depth.bids), dict(depth.asks)) for token, depth in state.books.items()}


def wrong_states(venue, imported):
    return [
        (message.market, message.event_ms)
        for _, message, books in imported.states()
        if message.status == "live" and books not in map(levels, venue.history.at(message.market, message.event_ms))
    ]


def assert_whole(venue, frames, imported):
    assert not imported.gaps and not wrong_states(venue, imported)
    shown = {(message.market, message.event_ms): books for _, message, books in imported.states()}
    for market in venue.markets:
        states = venue.history.states(market)
        for before, state in pairwise(states):
            if state.settled and before.settled and levels(state) != levels(before) and state.ms > states[0].ms:
                assert shown[market, state.ms] == levels(state)
    trades = {event.get("transaction_hash") for _, frame in frames for event in events_of(frame)} - {None}
    assert {trade.tx for _, trade in imported.of(TradeMessage)} == trades


def refuted_spans(frames):
    """By market, the venue times between two books of which the later differs from the changes up to it."""
    events = [event for _, frame in frames for event in events_of(frame)]
    events = sorted(events, key=lambda event: int(event["timestamp"]))
    books, compared_ms, spans = {}, {}, defaultdict(list)
    for event in events:
        ms = int(event["timestamp"])
        if event["event_type"] == "book":
            token = event["asset_id"]
            stated = [{Decimal(each["price"]): each["size"] for each in event[side]} for side in ("bids", "asks")]
            if books.get(token, stated) != stated:
                spans[event["market"]].append(range(compared_ms[token] + 1, ms))
            books[token], compared_ms[token] = stated, ms
        for change in event.get("price_changes", ()):
            if change["asset_id"] not in books:  # it came before the opening book
                continue
            bids, asks = books[change["asset_id"]]
            (bids if change["side"] == "BUY" else asks)[Decimal(change["price"])] = change["size"]
            best_bid, best_ask = Decimal(change["best_bid"]), Decimal(change["best_ask"])
            books[change["asset_id"]] = [
                {price: size for price, size in bids.items() if size != "0" and price <= best_bid},
                {price: size for price, size in asks.items() if size != "0" and price >= best_ask},
            ]
    return spans


def is_change(frame):
    return '"price_change"' in frame


def lose(frames, rng, share=0.02):
    return [(at_us, frame) for at_us, frame in frames if not is_change(frame) or rng.random() > share]


def repeat(frames, rng):
    return [each for each in frames for _ in range(2 if is_change(each[1]) and rng.random() < 0.05 else 1)]


def disorder(frames, rng):
    """Some milliseconds' frames arrive up to half a second late."""
    delays = defaultdict(lambda: rng.randrange(500_000) if rng.random() < 0.05 else 0, {frames[0][0]: 0})
    late = [(at_us + delays[at_us], frame) for at_us, frame in frames]
    return sorted(late, key=lambda each: each[0])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_faultless_file_has_every_state_and_no_gap(tmp_path, seed, layout):
    venue, frames = traffic(seed)
    imported = run(tmp_path, layout, frames)
    assert_whole(venue, frames, imported)
    assert imported.report.live_share > 0.999


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", SEEDS)
def test_no_state_that_a_later_book_refutes_is_live(tmp_path, seed, layout):
    (venue, frames), rng = traffic(seed), Random(f"{seed}{layout}")
    kept = lose(frames, rng, 0.05)
    imported = run(tmp_path, layout, disorder(repeat(kept, rng), rng))
    spans = refuted_spans(kept)
    assert spans and imported.gaps and imported.report.live_share > 0.05
    assert [(market, ms) for market, ms in wrong_states(venue, imported) if any(ms in s for s in spans[market])] == []


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", SEEDS)
def test_files_that_follow_or_overlap_are_one_recording(tmp_path, seed, layout):
    (venue, frames), rng = traffic(seed), Random(f"{seed}{layout}")
    times = sorted({at_us for at_us, _ in frames})
    one, two, three = (times[len(times) * quarter // 4 + rng.randrange(20)] for quarter in (1, 2, 3))
    spans = [(0, one), (one, three), (two, 2**63)]
    files = [[each for each in frames if start <= each[0] < end] for start, end in rng.sample(spans, 3)]
    imported = run(tmp_path, layout, *files)
    assert_whole(venue, frames, imported)
    assert len({trade.id for _, trade in imported.of(TradeMessage)}) == imported.report.trades


@pytest.mark.parametrize("seed", SEEDS)
def test_a_second_capture_repairs_what_the_first_lost(tmp_path, seed):
    venue, frames = traffic(seed)
    slower = [(at_us + 60_000, frame) for at_us, frame in frames]
    # Where a level is set twice in a millisecond, one capture's loss cannot be told from the other's repeat.
    events = [(at_us, event) for at_us, frame in frames for event in events_of(frame)]
    changes = [(at_us, each["asset_id"], each["price"]) for at_us, e in events for each in e.get("price_changes", ())]
    ambiguous = {at_us for (at_us, _, _), times in Counter(changes).items() if times > 1}
    lost = set(frames) - set(lose(frames, Random(seed), 0.05))
    imported = run(tmp_path, "tabs", [each for each in frames if each not in lost or each[0] in ambiguous], slower)
    assert_whole(venue, frames, imported)


def test_a_hole_in_trusted_sequence_numbers_is_a_gap_from_the_change_before_it(tmp_path):
    venue, frames = traffic(1)
    lost = next(each for each in frames[len(frames) // 2 :] if is_change(each[1]))
    imported = run(tmp_path, "tabs", [each for each in frames if each is not lost])
    (gap,) = imported.gaps
    assert "sequence numbers skipped" in gap.reason and not wrong_states(venue, imported)
    stale_ms = imported.statuses(gap.record.market)[1][0]
    assert 0 <= lost[0] // 1000 - START_MS - stale_ms < 500
