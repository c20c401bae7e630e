import csv
import tracemalloc
from decimal import Decimal
from itertools import groupby
from types import SimpleNamespace

import pyarrow.parquet
import pytest

from polybus.recording import RecordingError
from polybus.recording import tables as tables_module
from polybus.recording.csv_sink import inert
from polybus.recording.export import export
from polybus.wire.market import Outcome
from tests.recording.harness import ManualClock, RecorderHarness, ScriptedWorker
from tests.support.markets import make_market

HOSTILE = '=HYPERLINK("x")\x1b]0;title\x07\r\n<script>,\x9b2J\u202e'
LARGEST = "999999999999999999.999999"


@pytest.fixture
def harness(tmp_path):
    harness = RecorderHarness(tmp_path)
    outcomes = Outcome("@Yes", "101"), Outcome("-1+1", "102")
    worker = harness.add(make_market(question=HOSTILE, slug="+slug", outcomes=outcomes))
    harness.hear(worker.update([("0.000001", LARGEST)], [("0.6", "0")]), worker.trade("0.07", "2.01"))
    harness.hear(worker.news("gap", from_ms=1, to_ms=2, reason="=1+1"), worker.status("stale"))
    harness.hear(worker.news("resolved", {"state": "resolved", "winner": "101"}))
    harness.stop()
    return harness


def giving(messages):
    return SimpleNamespace(messages=lambda *args, **options: messages)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def pick(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows]


def test_parquet_has_exact_decimals_and_unchanged_text(harness, tmp_path):
    counts = export(harness.read(), tmp_path / "out")
    tables = {path.stem: pyarrow.parquet.read_table(path).to_pylist() for path in counts}
    assert [len(rows) for rows in tables.values()] == list(counts.values())
    assert pick(tables["levels"], "seq", "outcome", "kind", "side", "price", "size") == [
        (1, "@Yes", "clear", None, None, None),
        (1, "@Yes", "snapshot", "bid", Decimal("0.4"), 10),
        (1, "@Yes", "snapshot", "ask", Decimal("0.6"), 10),
        (1, "-1+1", "clear", None, None, None),
        (2, "@Yes", "update", "bid", Decimal("0.000001"), Decimal(LARGEST)),
        (2, "@Yes", "update", "ask", Decimal("0.6"), 0),
        (2, "@Yes", "status", None, None, None),
        (2, "-1+1", "status", None, None, None),
    ]
    assert pick(tables["tops"][::2], "status", "ask") == [("live", Decimal("0.6")), ("live", None), ("stale", None)]
    assert pick(tables["trades"], "price", "size") == [(Decimal("0.07"), Decimal("2.01"))]
    assert pick(tables["market_versions"], "question", "tick_size", "winner") == [
        (HOSTILE, Decimal("0.01"), None),
        (HOSTILE, Decimal("0.01"), "101"),
    ]
    assert pick(tables["gaps"], "origin", "from_ms", "to_ms") == [("feed", 1, 2)]


def test_csv_has_exact_numbers_and_no_formula_or_escape(harness, tmp_path):
    paths = export(harness.read(), tmp_path / "out", "csv")
    tables = {path.stem: read_csv(path) for path in paths}
    assert pick(tables["levels"][-4:-2], "price", "size") == [("0.000001", LARGEST), ("0.6", "0")]
    assert tables["markets"][0]["question"] == r"""'=HYPERLINK("x")\x1b]0;title\x07\r\n<script>,\x9b2J\u202e"""
    cells = [cell for rows in tables.values() for row in rows for cell in row.values()]
    assert all(cell.isprintable() and not cell.startswith(tuple("=+-@")) for cell in cells)


@pytest.mark.parametrize(
    ("text", "cell"),
    [("Will BTC - ETH = 5 €?", None), ("  =1", "'  =1"), ("\t=1", r"\t=1"), ("a;=1", "a;'=1"), ("", None)],
)
def test_only_text_that_could_act_is_changed(text, cell):
    assert inert(text) == (cell or text)


def test_nothing_is_overwritten_or_left_half_written(harness, tmp_path):
    out = tmp_path / "out"
    [path] = export(harness.read(), out, "csv", ["trades"])
    before = path.read_bytes()

    def failing():
        yield from harness.read().messages(end="+0.01s")
        raise RecordingError("damaged")

    with pytest.raises(RecordingError, match="exists"):
        export(giving([]), out, "csv")
    with pytest.raises(RecordingError, match="damaged"):
        export(giving(failing()), out, "csv", overwrite=True)
    with pytest.raises(RecordingError, match="no table 'books'"):
        export(giving([]), out, "csv", ["books"])
    with pytest.raises(RecordingError, match="cannot write"):
        export(giving([]), path)
    assert [(each, each.read_bytes()) for each in out.iterdir()] == [(path, before)]


def test_a_number_that_does_not_fit_is_named_and_never_rounded(tmp_path):
    with pytest.raises(RecordingError, match="tick_size"):
        export(giving([(0, make_market(tick_size="0." + "1" * 30))]), tmp_path)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_memory_does_not_grow_with_the_recording(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tables_module, "BATCH_ROWS", 200)
    update = ScriptedWorker(make_market(), ManualClock()).update([("0.5", "1")])
    export(giving([(0, update)]), tmp_path, kind)
    tracemalloc.start()
    counts = export(giving((at_us, update) for at_us in range(10_000)), tmp_path, kind, ["levels"], overwrite=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(counts.values()) == [10_000]
    assert peak < 600_000


def test_levels_give_every_change_of_status_for_every_token(tmp_path):
    harness = RecorderHarness(tmp_path)
    worker = harness.add(make_market())
    harness.hear(worker.status("stale"), worker.status(), worker.status("live"))
    worker.state = "suspect"
    harness.hear(worker.update([("0.5", "1")]))
    harness.writer.lose_all("bus", "away")
    worker.state = "live"
    harness.hear(worker.snapshot(), worker.status("closed"))
    harness.stop()
    [path] = export(harness.read(), tmp_path / "out", "csv", ["levels"])
    for token in worker.record.tokens:
        statuses = [status for status, _ in groupby(row["status"] for row in read_csv(path) if row["token"] == token)]
        assert statuses == ["live", "stale", "live", "suspect", "stale", "live", "closed"]
