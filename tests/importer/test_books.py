"""When a book is live, on frames written by hand."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from polybus.exchange.archive import ArchiveError
from polybus.importer import capture, output
from polybus.polymarket.archives import pmxt
from polybus.recorder import writer
from polybus.recording import Recording
from polybus.wire.books import Status, Update
from polybus.wire.market import Lifecycle, Market
from tests.importer.captures import START_MS, Imported, pmxt_rows, simulate, text_of, write, write_rows
from tests.support import frames
from tests.support.frames import MARKET, NO, YES

HOUR_MS = 3_600_000


def at(ms, frame):
    return 1000 * (START_MS + ms), frame.decode()


def book(ms, size="10", *, received=None, make=frames.book, **fields):
    """Of Yes alone. `size` is that of its second bid."""
    frame = make(START_MS + ms, YES, [("0.3", size), ("0.4", "5")], [("0.6", "7")], **fields)
    return at(ms if received is None else received, frame)


def change(ms, size, price="0.3", *, received=None, best_bid="0.4"):
    mirrored = {"0.3": "0.7", "0.4": "0.6", "0.45": "0.55", "0.305": "0.695"}
    entries = (
        frames.entry("BUY", price, size, YES, best_bid=best_bid, best_ask="0.6"),
        frames.entry("SELL", mirrored[price], size, NO, best_bid="0.4", best_ask=mirrored[best_bid]),
    )
    return at(ms if received is None else received, frames.delta(START_MS + ms, *entries))


def imported(tmp_path, *files, layout="tabs"):
    return Imported(tmp_path / "out", *(write(tmp_path / f"{n}.in", each, layout) for n, each in enumerate(files)))


def test_one_outcome_gives_its_mirror_and_a_change_is_one_update(tmp_path):
    result = imported(tmp_path, [book(0), change(100, "11"), book(200, "11")])
    (_, _, opened), (_, update, _) = result.states()
    assert opened == {YES: ({"0.4": "5", "0.3": "10"}, {"0.6": "7"}), NO: ({"0.4": "7"}, {"0.6": "5", "0.7": "10"})}
    assert {each.token: (each.bids, each.asks) for each in update.books} == {
        YES: ([("0.3", "11")], []),
        NO: ([], [("0.7", "11")]),
    }


def test_a_book_is_stale_before_its_first_snapshot(tmp_path):
    result = imported(tmp_path, [change(0, "10"), book(0, received=1000), change(2000, "11")])
    assert result.statuses() == [(0, "stale"), (1000, "live")] and not result.gaps
    assert result.report.live_share == 0.5


@pytest.mark.parametrize(
    ("evidence", "cause"),
    [([], "differs from ours"), ([change(3500, "12", best_bid="0.45")], "best price that we lack")],
)
def test_a_contradicted_book_is_stale_back_to_its_last_good_comparison(tmp_path, evidence, cause):
    good = [book(0), change(1000, "11"), book(1000, "11", received=2000)]
    result = imported(tmp_path, [*good, change(3000, "12"), *evidence, book(4000, "99"), change(5000, "13")])
    assert result.statuses() == [(0, "live"), (2000, "stale"), (4000, "live")]
    assert [update.event_ms - START_MS for _, update in result.of(Update)] == [1000, 5000]
    (gap,) = result.gaps
    assert cause in gap.reason and gap.from_ms <= START_MS + 1000 and gap.to_ms >= START_MS + 4000
    assert Recording(result.out).book_at(MARKET.market, 1000 * (START_MS + 3200)).status == "stale"


def test_a_late_change_delays_those_that_overtook_it(tmp_path):
    result = imported(tmp_path, [book(0), change(200, "12"), change(100, "11", received=600), book(700, "12")])
    updates = [(at_us // 1000 - START_MS, update.event_ms - START_MS) for at_us, update in result.of(Update)]
    assert updates == [(600, 100), (600, 200)] and not result.gaps


def test_a_late_book_is_compared_with_the_state_of_its_time(tmp_path):
    result = imported(tmp_path, [book(0), change(100, "11"), change(300, "1", "0.4"), book(200, "99", received=400)])
    assert result.statuses() == [(0, "live"), (0, "stale"), (300, "live")]
    assert list(result.states())[-1][2][YES][0] == {"0.4": "1", "0.3": "99"}


def test_a_disconnection_is_a_gap_until_the_next_book(tmp_path):
    marks = b'{"recv_ts": 1800000001.5, "event": "disconnect"}\n{"recv_ts": 1800000002, "event": "reconnect"}\n'
    before, after = [book(0), change(1000, "11")], [change(2500, "12"), book(2500, "12", received=3000)]
    (tmp_path / "a").write_bytes(text_of(before, "polydata") + marks + text_of(after, "polydata"))
    result = Imported(tmp_path / "out", tmp_path / "a")
    assert result.statuses() == [(0, "live"), (1000, "stale"), (3000, "live")]
    assert result.report.gaps == {"the capture was disconnected": 1}


def test_a_long_silence_of_a_busy_capture_is_a_gap(tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "SILENCE_LINES", 10)
    busy = [book(0), *(change(ms, str(ms)) for ms in range(100, 2000, 100))]
    result = imported(tmp_path, [*busy, change(60_000, "1"), book(61_000, "1")])
    assert result.statuses() == [(0, "live"), (1900, "stale"), (61_000, "live")]
    assert result.report.gaps == {"the capture is silent": 1}


@pytest.mark.parametrize("layout", ["tabs", "pmxt"])
def test_books_carry_on_into_the_next_hour_but_not_over_a_missing_one(tmp_path, layout):
    def hour(number):
        return [change(number * HOUR_MS + ms, str(ms + 1)) for ms in range(1000, HOUR_MS, 60_000)]

    last_ms, back_ms = 2 * HOUR_MS - 59_000, 4 * HOUR_MS
    result = imported(tmp_path, [*hour(3), book(back_ms)], hour(1), [book(0), *hour(0)], layout=layout)
    assert result.statuses() == [(0, "live"), (last_ms, "stale"), (back_ms, "live")]
    assert result.report.gaps == {"a part of the input is missing": 1} and result.report.files == 5


def test_a_market_leaves_some_time_after_its_last_event(tmp_path):
    pongs = [at(ms, b"PONG") for ms in range(10_000, 1_000_000, 10_000)]
    result = imported(tmp_path, [book(0), change(1000, "11"), *pongs])
    assert result.statuses() == [(0, "live"), (901_000, "stale")] and not result.gaps
    assert [each.type for _, each in result.of(Lifecycle)] == ["subscribed", "dropped"]


def test_the_tick_size_comes_from_the_stream_or_else_from_the_prices(tmp_path):
    def ticks(name, lines):
        (tmp_path / name).mkdir()
        return [(us // 1000 - START_MS, each.tick_size) for us, each in imported(tmp_path / name, lines).of(Market)]

    finer = at(500, frames.event("tick_size_change", START_MS + 500, asset_id=YES, new_tick_size="0.001"))
    assert ticks("a", [book(0, make=frames.opening, tick_size="0.1"), finer]) == [(0, "0.1"), (500, "0.001")]
    assert ticks("b", [book(0), change(700, "1", "0.305")]) == [(0, "0.01"), (700, "0.001")]


def test_a_seek_from_a_checkpoint_or_a_later_file_gives_the_same_books(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "CHECKPOINT_BYTES", 1)
    monkeypatch.setattr(writer, "CHECKPOINT_SHARE", 1)
    monkeypatch.setattr(output, "WRITE_BYTES", 1)
    monkeypatch.setattr(output, "PART_US", 7_000_000)
    result = imported(tmp_path, simulate(rate=100)[1])
    recording = Recording(result.out)
    assert recording.parts[1].reader().checkpoints() and len(recording.parts) == 2 and not result.of(Status)
    for at_us, message, books in list({at_us: (at_us, *rest) for at_us, *rest in result.states()}.values())[::100]:
        found = recording.book_at(message.market, at_us).books
        assert {each.token: (dict(each.bids), dict(each.asks)) for each in found} == books


def test_the_halves_of_a_pmxt_event_count_once_however_far_apart(tmp_path):
    rows = [row for line in (book(0), change(100, "11"), change(150, "12")) for row in pmxt_rows(*line)]
    rows = [row | {"timestamp_received": row["timestamp_received"] + 200 * (row["asset_id"] == NO)} for row in rows]
    result = Imported(tmp_path / "out", write_rows(tmp_path / "a", rows))
    updates = [(at_us // 1000 - START_MS, len(update.books)) for at_us, update in result.of(Update)]
    assert updates == [(100, 2), (150, 2)] and not result.gaps


def test_only_picks_markets_of_a_table_in_any_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(pmxt, "GROUP_ROWS", 50)
    monkeypatch.setattr(pmxt, "BATCH_ROWS", 30)
    venue, lines = simulate(markets=5)
    path = write_rows(tmp_path / "a", [row for line in lines for row in pmxt_rows(*line)], row_group_size=100)
    chosen = list(venue.markets)[1:3]
    whole, part = Imported(tmp_path / "whole", path), Imported(tmp_path / "part", path, only=chosen)
    assert whole.report.markets == 5 and not whole.gaps and part.report.frames < whole.report.frames
    for market in chosen:
        wanted, found = ([(us, b) for us, m, b in each.states() if m.market == market] for each in (whole, part))
        assert found == wanted
    with pytest.raises(ArchiveError, match="give --only a condition id"):
        Imported(tmp_path / "none", path, only=["some-slug"])


@pytest.mark.parametrize(
    ("columns", "problem"), [(("update_type", "data"), "version 1 of the pmxt"), (("a",), "lacks the columns")]
)
def test_other_parquet_is_refused_by_name(tmp_path, columns, problem):
    pq.write_table(pa.table({name: [json.dumps({})] for name in columns}), tmp_path / "a")
    with pytest.raises(ArchiveError, match=problem):
        Imported(tmp_path / "out", tmp_path / "a")
