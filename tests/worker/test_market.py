"""One market in a worker, fed by hand."""

import json
import re
from pathlib import Path

import pytest

from polybus.runtime.messages import feed
from polybus.worker.context import WorkerContext
from polybus.worker.market import MarketState
from polybus.worker.status import TRANSITIONS, BookStatus, Cause
from tests.simulation.network import Clock, Time
from tests.simulation.world import EXCHANGE, NoObserver
from tests.support.frames import MARKET, NO, YES, book, delta, entry, opening


class Bench:
    def __init__(self, bids=(), asks=()):
        self.heard = []
        codec, wall_us = EXCHANGE.codec(), Clock(Time()).wall_us
        self.context = WorkerContext(codec, self._hear, wall_us, lambda after: after + 1, NoObserver(), 0)
        self.market = MarketState(MARKET, 0, self.context)
        self.load(opening(1, YES, bids, asks), opening(1, NO))
        self.first, self.heard = self.heard, []

    def _hear(self, subject, payload):
        self.heard.append(json.loads(payload))

    def load(self, *openings, events=(), gap=False):
        changes = [self._change(raw, True) for raw in events]
        progress = [] if self.market.books else None
        self.market.load(feed.Books(MARKET.market, 0, 1, MARKET, list(openings), changes, gap, False, progress), "i")

    def _change(self, raw, sequenced):
        (event,) = EXCHANGE.codec().split(raw)
        return feed.Change(MARKET.market, 0, self.context.wall_us(), sequenced, event.ms, event.changes, raw)

    def give(self, *raws, sequenced=True):
        for raw in raws:
            self.market.change(self._change(raw, sequenced))
        self.market.flush()

    def of(self, kind):
        return [message for message in self.heard if message.get("type") == kind]

    @property
    def levels(self):
        yes = self.market.snapshot().books[0]
        return yes.bids, yes.asks


def test_a_snapshot_holds_both_tokens_best_first_whatever_the_venues_order():
    snapshot, top = Bench(asks=[("0.999", "1"), ("0.50", "2"), ("0.20", "3.0")]).first
    assert snapshot["books"] == [
        {"token": YES, "bids": [], "asks": [["0.2", "3"], ["0.5", "2"], ["0.999", "1"]]},
        {"token": NO, "bids": [], "asks": []},
    ]
    assert top["books"][0] == {"token": YES, "outcome": "Yes", "bid": None, "ask": ["0.2", "3"]}
    assert (snapshot["seq"], snapshot["status"], snapshot["source"]) == (1, "live", "sim")


def test_a_level_that_the_stated_best_excludes_is_deleted_in_the_update():
    bench = Bench(asks=[("0.54", "1"), ("0.53", "10")])
    bench.give(delta(2, entry("BUY", "0.53", "4", best_bid="0.53", best_ask="0.54")))
    assert bench.of("update")[0]["books"] == [{"token": YES, "bids": [["0.53", "4"]], "asks": [["0.53", "0"]]}]
    assert bench.levels == ([("0.53", "4")], [("0.54", "1")])


def test_a_stated_empty_side_empties_it():
    bench = Bench(bids=[("0.4", "1")], asks=[("0.6", "1")])
    bench.give(delta(2, entry("BUY", "0.3", "0", best_bid="0", best_ask="1")))
    assert bench.levels == ([], [])


def test_the_changes_of_a_burst_are_each_applied():
    bench = Bench()
    bench.give(delta(2, entry("SELL", "0.26", "10")), delta(2, entry("BUY", "0.22", "269.2")))
    assert bench.levels == ([("0.22", "269.2")], [("0.26", "10")])


def test_every_milliseconds_last_state_is_published_even_from_one_batch():
    bench = Bench()
    bench.give(*(delta(ms, entry("BUY", "0.4", size)) for ms, size in [(2, "1"), (2, "2"), (3, "3"), (4, "3")]))
    updates = [(each["seq"], each["event_ms"], each["books"][0]["bids"]) for each in bench.of("update")]
    assert updates == [(2, 2, [["0.4", "2"]]), (3, 3, [["0.4", "3"]])]


def test_a_whole_book_removes_what_it_lacks():
    bench = Bench(bids=[("0.40", "1"), ("0.41", "1")])
    bench.give(book(2, bids=[("0.40", "1")]))
    assert bench.of("update")[0]["books"][0]["bids"] == [["0.41", "0"]]
    assert bench.of("top")[0]["books"][0]["bid"] == ["0.4", "1"]


def test_a_change_behind_the_best_sends_no_top():
    bench = Bench(bids=[("0.94", "1")])
    bench.give(delta(2, entry("BUY", "0.71", "5", best_bid="0.94", best_ask="1")))
    assert len(bench.of("update")) == 1 and not bench.of("top")
    assert bench.market.top_message(MARKET, "0.01").books[0].bid == ("0.94", "1")


def test_a_burst_that_ends_stating_a_better_price_than_ours_is_not_live():
    bench = Bench(bids=[("0.62", "1")])
    bench.give(delta(5000, entry("BUY", "0.3", "1", best_bid="0.63")))
    assert bench.market.status == "live" and not bench.market.verifies()
    bench.give(delta(5001, entry("BUY", "0.3", "2", best_bid="0.63")))
    assert [each["status"] for each in bench.of("update")] == ["live", "suspect"]
    bench.load(opening(5001, YES, [("0.63", "1"), ("0.62", "1"), ("0.3", "2")]), opening(5001, NO))
    assert bench.market.status == "live" and [gap["from_ms"] for gap in bench.of("gap")] == [0]


def test_a_burst_may_bring_its_best_price_in_a_later_batch():
    bench = Bench(bids=[("0.62", "1")])
    bench.give(delta(2, entry("BUY", "0.3", "1", best_bid="0.63")))
    bench.give(delta(2, entry("BUY", "0.63", "1", best_bid="0.63")))
    bench.give(delta(3, entry("BUY", "0.3", "2", best_bid="0.63")))
    assert [(each["status"], each["verified_ms"]) for each in bench.of("update")] == [("live", ms) for ms in (1, 2, 3)]


def test_books_that_were_on_their_way_before_a_fault_do_not_clear_it():
    bench = Bench(bids=[("0.62", "1")])
    changes = [delta(ms, entry("BUY", "0.3", str(ms), best_bid="0.63")) for ms in (5, 6)]
    bench.give(*changes)
    bench.load(opening(1, YES, [("0.62", "1")]), opening(1, NO), events=changes)
    assert bench.market.status == "suspect"


def test_a_later_book_that_differs_gives_a_gap_back_to_the_last_full_comparison():
    bench = Bench()
    bench.give(book(5000), book(5000, NO), delta(7000, entry("BUY", "0.3", "1")))
    bench.give(book(9000, bids=[("0.3", "2")]))
    assert bench.market.status == "suspect"
    bench.give(book(9000, NO))
    assert [(gap["from_ms"], gap["to_ms"]) for gap in bench.of("gap")] == [(4000, 10_000)]
    assert bench.market.verifies() and bench.context.counts.mismatches["book"] == 1


def test_numbers_verify_a_book_again_only_once_it_has_been_compared_in_full():
    bench = Bench()
    bench.give(delta(2, entry("BUY", "0.3", "1")))
    bench.give(delta(3, entry("BUY", "0.3", "2")), sequenced=False)
    bench.give(delta(4, entry("BUY", "0.3", "3")))
    bench.give(book(4, bids=[("0.3", "3")]), book(4, NO), delta(5, entry("BUY", "0.3", "4")))
    assert [each["verified_ms"] for each in bench.of("update")] == [2, 2, 2, 5]


def test_deltas_cannot_grow_a_book_past_the_limit():
    bench = Bench()
    bench.give(delta(2, *(entry("BUY", f"0.{n:06}", "1") for n in range(1, 10_003))))
    assert {message["status"] for message in bench.heard} == {"stale"}


def test_the_streams_tick_size_outlasts_the_catalogues_and_an_older_opening_books():
    bench = Bench()
    bench.market.announce_tick_size("0.001")
    bench.market.set_record(MARKET)
    bench.load(opening(1, YES), opening(1, NO))
    assert [top["tick_size"] for top in bench.of("top")] == ["0.001"] and bench.market.tick_size == "0.001"


@pytest.mark.parametrize(
    "bad", [delta(2, entry("BUY", "0.3", "1"), entry("BUY", "0.4", "1", token="999")), book(2, bids=[("NaN", "1")])]
)
def test_no_part_of_a_refused_event_is_shown_as_live(bad):
    bench = Bench()
    bench.give(bad)
    assert {message["status"] for message in bench.heard} == {"stale"}


def test_fresh_books_that_change_nothing_are_not_published():
    bench = Bench(bids=[("0.4", "1")])
    bench.give(change := delta(2, entry("BUY", "0.3", "1")))
    bench.heard.clear()
    bench.load(opening(1, YES, [("0.4", "1")]), opening(1, NO), events=[change])
    assert bench.heard == []


def test_fresh_books_that_differ_come_with_a_gap():
    bench = Bench(bids=[("0.4", "1")])
    bench.load(opening(5000, YES, [("0.4", "2")]), opening(5000, NO))
    (gap,) = bench.of("gap")
    assert len(bench.of("snapshot")) == 1 and gap["from_ms"] <= 1 and gap["to_ms"] >= 5000
    assert gap["record"]["slug"] == MARKET.slug


def test_a_new_ingestors_older_books_stay_stale_until_they_start_an_epoch():
    bench = Bench()
    bench.give(delta(9, entry("BUY", "0.3", "1")))
    seen = []
    for _ in range(3):
        bench.load(opening(4, YES), opening(4, NO), gap=True)
        seen.append((bench.market.status, bench.market.epoch, bench.market.event_ms))
    assert seen == [("stale", 1, 9), ("stale", 1, 9), ("live", 2, 4)]


def test_a_heartbeat_repeats_the_status_without_raising_seq():
    bench = Bench()
    bench.market.publish_heartbeats(silent_since=-1)
    assert bench.heard == []
    bench.market.publish_heartbeats(silent_since=1)
    assert [(each["type"], each["seq"], "books" in each) for each in bench.heard] == [
        ("status", 1, False),
        ("top", 1, True),
    ]


def test_the_documented_table_of_statuses_is_the_state_machine():
    text = (Path(__file__).parents[2] / "docs/internals/architecture.md").read_text()
    rows = re.findall(r"^\| (`[A-Z_`, ]+) \| `(\w+)` \|", text, re.MULTILINE)
    documented = {Cause[name]: status for names, status in rows for name in re.findall(r"\w+", names)}
    assert documented == {cause: status for cause, (status, _) in TRANSITIONS.items()}


def test_nothing_follows_the_end_of_a_market():
    machine = BookStatus()
    assert machine.enter(Cause.ENDED) and not any(map(machine.enter, Cause)) and machine.status == "closed"
