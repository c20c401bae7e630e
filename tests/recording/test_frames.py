import csv
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import polars as pl
import pytest
from msgspec.structs import replace

from polybus.recording import RecordingError
from polybus.recording.export import export
from polybus.recording.tables import GRIDS, TABLES, Grid
from tests.recording.harness import START_US, RecorderHarness
from tests.support.markets import make_market

START = datetime(2027, 1, 15, 8, tzinfo=UTC)


def at(harness, secs):
    harness.clock.us = START_US + round(secs * 1e6)


def shown(frame, *columns):
    """Times as seconds from the start, and decimals as text."""

    def cell(value):
        if isinstance(value, datetime):
            return (value - START).total_seconds()
        return f"{value.normalize():f}" if isinstance(value, Decimal) else value

    return [tuple(map(cell, row)) for row in frame.select(columns).rows()]


@pytest.fixture
def recording(tmp_path):
    """Market 1 is stale from second 4.5 to 5.5, and resolves at 9.5. Market 2 is quiet."""
    harness = RecorderHarness(tmp_path)
    worker = harness.add(make_market(), bids=[("0.4", "10"), ("0.35", "20"), ("0.3", "30")])
    harness.add(make_market(2))
    script = {
        0.5: lambda: worker.trade("0.5", "1"),
        2.1: lambda: worker.trade("0.6", "2"),
        2.2: lambda: replace(worker.trade("0.3", "0.5"), token="102", outcome="No"),
        2.3: lambda: worker.trade("0.55", "3"),
        3: lambda: worker.update([("0.45", "5")]),
        4.2: lambda: worker.trade("0.9", "1"),
        4.5: lambda: worker.status("stale"),
        5.5: lambda: worker.status("live"),
        5.6: lambda: worker.news("tick_size", {"tick_size": "0.001"}),
        9.5: lambda: worker.status("closed"),
        9.6: lambda: worker.news("resolved", {"state": "resolved", "winner": "102"}),
    }
    for secs, make in script.items():
        at(harness, secs)
        harness.hear(make(), harness.workers[make_market(2).market].status(), after=0)
    harness.stop()
    return harness.read()


def test_trades_have_slugs_and_times_and_join_markets_once(recording):
    trades, markets = recording.trades(), recording.markets()
    assert shown(trades[:2], "time", "event_time", "slug", "price") == [
        (0.5, 0.5, "market-1", "0.5"),
        (2.1, 2.1, "market-1", "0.6"),
    ]
    assert shown(markets, "slug", "tick_size", "winner_name") == [
        ("market-1", "0.001", "No"),
        ("market-2", "0.01", None),
    ]
    assert len(trades.join(markets, on="market")) == len(trades) == 5
    assert len(recording.table("market_versions", "market-1")) == 3


def test_tops_are_null_unless_live(recording):
    tops = recording.tops("market-1").filter(outcome="Yes")
    assert shown(tops[1:4], "time", "status", "bid") == [
        (3, "live", "0.45"),
        (4.5, "stale", None),
        (5.5, "live", "0.45"),
    ]


def test_candles_combine_the_outcomes_and_carry_nothing_forward(recording):
    candles = recording.candles("market-1", every="2s")
    assert shown(candles, "time", "open", "high", "low", "close", "volume", "trades", "complete") == [
        (0, "0.5", "0.5", "0.5", "0.5", "1", 1, False),
        (2, "0.6", "0.7", "0.55", "0.55", "5.5", 3, True),
        (4, None, None, None, None, None, None, False),
        (6, None, None, None, None, "0", 0, True),
        (8, None, None, None, None, "0", 0, False),
    ]


def test_depth_is_the_book_at_each_time_or_null(recording):
    depth = recording.depth("market-1", every=timedelta(seconds=1), levels=2).filter(outcome="Yes")
    assert shown(depth.filter(level=1), "time", "live", "bid") == [
        (second, second != 5, None if second == 5 else "0.4" if second < 3 else "0.45") for second in range(1, 10)
    ]
    assert shown(depth.filter(level=2)[1:3], "bid", "bid_size", "ask") == [("0.35", "20", None), ("0.4", "10", None)]
    assert len(recording.depth(start="+6s", end="+9.6s", levels=3)) == 4 * 2 * 2 * 3


@pytest.mark.parametrize("origin", ["recorder", "feed"])
def test_a_gap_takes_back_the_time_before_it_was_noticed(tmp_path, origin):
    harness = RecorderHarness(tmp_path)
    worker = harness.add(make_market())
    at(harness, 1.5)
    harness.hear(worker.status())
    at(harness, 4.5)
    if origin == "recorder":
        worker.update([("0.5", "1")])
        harness.hear(worker.status())
        harness.answer()
    else:
        harness.hear(worker.status("stale"), worker.status("live"))
        harness.hear(worker.news("gap", from_ms=START_US // 1000 + 1500, to_ms=START_US // 1000 + 4600))
    at(harness, 6)
    harness.hear(worker.update([("0.1", "1")]))
    harness.stop()
    depth = harness.read().depth(levels=1).filter(outcome="Yes")
    assert depth["bid"].is_null().to_list() == [False, True, True, True, False, False]
    assert harness.read().candles(every="1s")["volume"].is_null().to_list()[:6] == [False, *[True] * 4, False]


def test_export_writes_the_same_tables(recording, tmp_path):
    grid, names = Grid("2s", 2), [*TABLES, *GRIDS]
    for path, rows in export(recording, tmp_path / "out", tables=names, grid=grid).items():
        frame = recording.table(path.stem, grid=grid)
        assert pl.read_parquet(path).equals(frame) and rows == len(frame)
    export(recording, tmp_path / "out", "csv", names, only=["market-1"], grid=grid)
    with (tmp_path / "out/candles.csv").open() as file:
        row = list(csv.DictReader(file))[1]
    assert (row["time"], row["high"], row["volume"]) == ("2027-01-15T08:00:02.000000Z", "0.7", "5.5")


def test_a_recording_without_markets_gives_empty_tables(tmp_path):
    harness = RecorderHarness(tmp_path)
    harness.stop()
    for name, columns in (TABLES | GRIDS).items():
        frame = harness.read().table(name)
        assert frame.is_empty() and frame.columns == list(columns)


@pytest.mark.parametrize(
    ("ask", "problem"),
    [
        (lambda recording: recording.trades("typo"), "nothing named 'typo'"),
        (lambda recording: recording.candles(every="often"), "not a step"),
        (lambda recording: recording.candles(every="0s"), "not a step"),
        (lambda recording: recording.depth(levels=0), "levels must be"),
        (lambda recording: recording.table("books"), "no table 'books'"),
    ],
)
def test_a_mistake_is_named(recording, ask, problem):
    with pytest.raises(RecordingError, match=problem):
        ask(recording)


def test_a_grid_too_large_for_memory_is_refused(tmp_path):
    harness = RecorderHarness(tmp_path)
    worker = harness.add(make_market())
    harness.clock.advance(10**6)
    harness.hear(worker.snapshot())
    harness.stop()
    for make in harness.read().depth, harness.read().candles:
        with pytest.raises(RecordingError, match="longer step"):
            make(every="0.001s")
