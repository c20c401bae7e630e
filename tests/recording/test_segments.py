"""An export in several processes has the rows of one reading from the start."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet
import pytest

from polybus.recorder import writer
from polybus.recording import Recording, RecordingError, segments
from polybus.recording.export import export
from polybus.recording.tables import TABLES
from polybus.wire.prices import PriceUpdate
from tests.recorder.test_any_order import Run
from tests.recording.harness import START_US, encode
from tests.recording.test_checkpoints import record


class RunWithPrices(Run):
    """Markets and prices also leave for a while, and the clock is set back only for some seeds."""

    def __init__(self, folder, seed):
        super().__init__(folder, seed)
        self.all_workers, self.sets_clock_back, self.ticks = self.workers, seed % 10 == 0, 0

    def restart_cluster(self):
        before = self.clock.us
        super().restart_cluster()
        self.clock.us = self.clock.us if self.sets_clock_back else max(self.clock.us, before)

    async def start(self):
        self.workers = self.rng.sample(self.all_workers, self.rng.randint(1, 3))
        await super().start()

    async def step(self):
        await super().step()
        if self.rng.random() < 0.3:
            self.answer()
        if self.rng.random() < 0.1:
            self.ticks += self.rng.choice([1, 1, 2])
            self.writer.prices.on_price("", encode(price(self.rng.choice(self.workers), self.ticks, self.clock.us)))


def price(worker, seq, at_us):
    what = {"source": "sim", "symbol": worker.record.slug, "kind": "spot", "provider": "pyth"}
    return PriceUpdate(
        **what, epoch=1, seq=seq, status="live", value=str(seq), event_ms=at_us // 1000, recv_us=at_us, sent_us=at_us
    )


def exported(folder, out, cores, **options):
    warnings = []
    recording = Recording(folder, warn=warnings.append, skip_damaged=options.pop("skip_damaged", False))
    counts = export(recording, out, cores=cores, overwrite=True, **options)
    assert sorted(out.iterdir()) == sorted(counts)
    tables = {path.stem: pyarrow.parquet.read_table(path).to_pylist() for path in counts}
    assert [len(rows) for rows in tables.values()] == list(counts.values())
    return tables | {"warnings": warnings}


def without_repeats(levels):
    """Leaves out status rows that change nothing about a token's book being live."""
    is_live = {}
    for row in levels:
        before, is_live[row["token"]] = is_live.get(row["token"], False), row["status"] == "live"
        if row["kind"] != "status" or before != is_live[row["token"]]:
            yield row


def assert_same(whole, in_segments):
    assert whole.pop("warnings") == in_segments["warnings"]
    for table, rows in whole.items():
        both = [list(without_repeats(each)) if table == "levels" else each for each in (rows, in_segments[table])]
        for expected, row in zip(*both, strict=True):
            unknown = [name for name in ("slug", "outcome") if row.get(name, "") is None]
            assert row | dict.fromkeys(unknown) == expected | dict.fromkeys(unknown), table


@pytest.fixture
def stops(monkeypatch):
    """Whether each segment stopped before the end. They run in threads, which start sooner than processes."""
    found, run = [], segments.Segment.run

    def noting(segment, *args):
        found.append(run(segment, *args).stop is not None)
        return segment

    monkeypatch.setattr(segments.Segment, "run", noting)
    monkeypatch.setattr(segments, "_pool", ThreadPoolExecutor)
    monkeypatch.setattr(segments, "CHECKPOINTS_PER_SEGMENT", 2)
    return found


@pytest.mark.parametrize("seed", range(15))
async def test_whatever_was_recorded_gives_the_same_rows(tmp_path, monkeypatch, stops, seed):
    monkeypatch.setattr(writer, "CHECKPOINT_BYTES", 1000)
    monkeypatch.setattr(writer, "CHECKPOINT_SHARE", 1)
    run = RunWithPrices(tmp_path, seed)
    await run.start()
    for _ in range(1200):
        await run.step()
    await run.stop(killed=seed % 2)
    whole, in_segments = (exported(tmp_path, tmp_path / "out", cores) for cores in (1, 2))
    assert_same(whole, in_segments)
    assert all(whole[table] for table in TABLES) and (any(stops) or run.sets_clock_back)


def test_a_part_of_the_time_gives_the_same_rows(tmp_path, monkeypatch, stops):
    record(folder := tmp_path / "in", monkeypatch, checkpoints=True)
    span = {"start": START_US + 5_050_000, "end": "+20s"}
    assert exported(folder, tmp_path / "out", 2, **span) == exported(folder, tmp_path / "out", 1, **span)
    assert any(stops)


def test_real_processes_give_the_same_rows_and_stop_at_damage(tmp_path, monkeypatch):
    [path] = record(folder := tmp_path / "in", monkeypatch, checkpoints=True).paths
    assert segments.Segments(Recording(folder), None, None, 2).processes == 2
    assert exported(folder, tmp_path / "out", 2) == exported(folder, tmp_path / "out", 1)
    whole = bytearray(path.read_bytes())
    whole[Recording(folder).parts[0].reader().checkpoints()[15].offset - 1] ^= 1
    path.write_bytes(whole)
    with pytest.raises(RecordingError, match="damaged"):
        export(Recording(folder), tmp_path / "failed", cores=2)
    assert not list((tmp_path / "failed").iterdir())
    skipped = [exported(folder, tmp_path / "out", cores, skip_damaged=True) for cores in (1, 2)]
    assert all(skipped[0][table] == skipped[1][table] for table in TABLES) and skipped[1]["warnings"]
