import errno
import os
import random
import shutil
import time

import pytest

from polybus.recorder.archive import Archive
from polybus.recorder.rotation import RETRY_SECS, Rotation
from polybus.recorder.writer import LineBuffer, Writer
from polybus.recording import Gap, Recording, VenueEvent
from polybus.recording.file import FileReader, FileWriter
from polybus.runtime.config import ConfigError
from polybus.runtime.messages import feed
from polybus.wire.books import Snapshot, Update
from tests.importer.captures import Imported, simulate, write
from tests.recording.harness import ManualClock, ScriptedWorker, encode
from tests.support.markets import make_market
from tests.support.settings import make_settings


class RotatingRecorder:
    """A recorder without its bus."""

    def __init__(self, folder, buffer=2**20, **values):
        values = {"directory": folder, "min_free_mb": 1} | values
        settings = make_settings({f"recorder.{key}": value for key, value in values.items()})
        self.folder, self.clock = folder, ManualClock()
        self.archive, buffer = Archive(settings.recorder), LineBuffer(self.clock, buffer)
        self.buffer, self.writer = buffer, Writer(buffer, self.clock, 5)
        self.rotation = Rotation(settings, self.archive, buffer, self.writer, self.clock)
        self.worker = ScriptedWorker(make_market(), self.clock)

    async def __aenter__(self):
        await self.rotation.flush()
        await self.rotation.pruning
        self.writer.take_record(self.worker.record, begin=True)
        self.hear(self.worker.snapshot())
        return self

    async def __aexit__(self, *exc):
        await self.rotation.flush(last=True)
        self.archive.release()

    def hear(self, message):
        self.writer.on_book(self.worker.subject(message), encode(message))

    async def run(self, secs, updates=1):
        for _ in range(updates):
            self.hear(self.worker.update(bids=[("0.3", str(self.worker.seq))]))
        self.clock.advance(secs)
        await self.rotation.flush()
        await self.rotation.pruning

    @property
    def files(self):
        return sorted(self.folder.glob("polybus-*.zst"))

    def messages(self, kind, *paths):
        recording = Recording(*(paths or [self.folder]), warn=lambda text: None)
        return [message for _, message in recording.messages() if isinstance(message, kind)]


@pytest.mark.parametrize("limit", [{"rotate_secs": 2}, {"rotate_mb": 0.0001}])
async def test_files_rotate_without_loss_and_each_stands_alone(tmp_path, limit):
    async with RotatingRecorder(tmp_path, **limit) as recorder:
        for _ in range(9):
            await recorder.run(1)
    assert len(recorder.files) >= 3
    assert [message.seq for message in recorder.messages(Snapshot | Update | Gap)] == list(range(1, 11))
    for path in recorder.files[1:]:
        first = recorder.messages(Snapshot | Update, path)[0]
        assert first.books == recorder.worker.states[1, first.seq].books


async def test_a_full_disk_is_a_gap_and_recording_resumes(tmp_path, monkeypatch):
    put = FileWriter._put

    def fill_up(self, data):
        put(self, data[: len(data) // 2])
        if data:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    async with RotatingRecorder(tmp_path) as recorder:
        await recorder.run(1)
        with monkeypatch.context() as patch:
            patch.setattr(FileWriter, "_put", fill_up)
            for _ in range(4):
                await recorder.run(RETRY_SECS)
            assert "No space left" in recorder.rotation.failure
            assert len(recorder.files) == 1
        await recorder.run(RETRY_SECS)
        assert recorder.rotation.failure is None
    assert [message.seq for message in recorder.messages(Snapshot | Update)] == [1, 2, 7]
    assert {gap.reason for gap in recorder.messages(Gap)} == {"the recorder could not write: No space left on device"}
    assert recorder.writer.losses["disk"] == 1


async def test_it_leaves_the_last_of_the_disk_to_others(tmp_path):
    async with RotatingRecorder(tmp_path, min_free_mb=1e12) as recorder:
        assert "recorder.min_free_mb" in recorder.rotation.failure
    assert not recorder.files


async def test_a_disk_that_is_too_slow_is_a_gap(tmp_path):
    async with RotatingRecorder(tmp_path, buffer=5000) as recorder:
        await recorder.run(1, updates=100)
        await recorder.run(RETRY_SECS)
    seqs = [message.seq for message in recorder.messages(Snapshot | Update)]
    assert 5 < len(seqs) < 30
    assert seqs == [*range(1, len(seqs)), 102]
    assert {gap.reason for gap in recorder.messages(Gap)} == {"the disk did not keep up"}


async def test_it_does_not_go_on_writing_to_a_deleted_file(tmp_path):
    async with RotatingRecorder(tmp_path / "out") as recorder:
        shutil.rmtree(recorder.folder)
        await recorder.run(1)
        await recorder.run(RETRY_SECS)
    assert [message.seq for message in recorder.messages(Snapshot)] == [3]


async def test_retention_by_age_deletes_only_the_recorders_own_files(tmp_path):
    async with RotatingRecorder(tmp_path, rotate_secs=1) as recorder:
        for _ in range(3):
            await recorder.run(1)
    old, renamed, *young = recorder.files
    others = [renamed.rename(tmp_path / "keep.jsonl.zst"), tmp_path / "notes.txt"]
    others += [tmp_path / f"polybus-20200101T000000Z-abc-0000{number}.jsonl.zst" for number in range(3)]
    others[1].write_text("mine")
    others[2].write_text("not a recording")
    shutil.copy(old, others[3])
    others[4].symlink_to(others[0])
    for path in [old, *others]:
        os.utime(path, (0, time.time() - 8 * 86400))
    for max_age_days, kept in (0, True), (7, False):
        recorder = RotatingRecorder(tmp_path, max_age_days=max_age_days)
        recorder.rotation.retention.apply()
        recorder.archive.release()
        assert old.exists() == kept
    assert all(path.exists() for path in [*others, *young])


async def test_retention_by_size_deletes_the_oldest(tmp_path):
    async with RotatingRecorder(tmp_path, rotate_secs=1, max_total_gb=6000e-9) as recorder:
        for _ in range(30):
            await recorder.run(1)
            assert sum(path.stat().st_size for path in recorder.files) <= 6000
    assert recorder.rotation.retention.deleted == 31 - len(recorder.files) > 10
    assert not recorder.messages(Gap)
    assert recorder.messages(Update)[-1].seq == 31


async def test_venue_events_are_deleted_first_and_books_only_long_after_a_warning(tmp_path):
    rng, warned_at = random.Random(1), None
    async with RotatingRecorder(tmp_path, rotate_secs=1, max_total_gb=60e-6, rotate_mb=0.004) as recorder:
        retention = recorder.rotation.retention
        for second in range(200):
            change = feed.Change(recorder.worker.record.market, 0, 1, True, 1, None, rng.randbytes(2000).hex().encode())
            recorder.writer.on_feed(
                "polybus.feed.0", feed.encode(feed.Batch("ingestor", second, second - 1, 0, 0, [change]))
            )
            await recorder.run(1)
            assert sum(path.stat().st_size for path in recorder.files) <= 60_000
            if retention.deleted:
                break
            warned_at = warned_at or (retention.warning(recorder.buffer.book_share) and second)
            if second == 30:
                assert [message.seq for message in recorder.messages(Snapshot | Update)] == list(range(1, 33))
                kept, gaps = (
                    len(recorder.messages(VenueEvent)),
                    [gap for gap in recorder.messages(Gap) if not gap.record],
                )
                assert 5 < kept < 25 and [gap.origin for gap in gaps] == ["venue_events"] * (31 - kept) + ["recorder"]
    assert retention.deleted and not recorder.messages(VenueEvent)
    assert 20 < warned_at < 0.6 * second


async def test_there_is_no_warning_while_books_reach_their_age_and_files_keep_theirs(tmp_path):
    async with RotatingRecorder(tmp_path, rotate_secs=1) as recorder:
        for _ in range(9):
            await recorder.run(1)
    size, modified = sum(path.stat().st_size for path in recorder.files), int(time.time() - 6.9 * 86400)
    for days, warns in (7, False), (30, True):
        for path in recorder.files:
            os.utime(path, (modified, modified))
        recorder = RotatingRecorder(
            tmp_path, max_total_gb=1.3 * size / 1e9, rotate_mb=1e-6, max_age_days=days, min_free_mb=1e12
        )
        recorder.rotation.retention.apply()
        recorder.archive.release()
        assert bool(recorder.rotation.retention.warning(1)) == warns
        assert {(path.stat().st_mtime, FileReader(path).start()[1].venue_events) for path in recorder.files} == {
            (modified, False)
        }


async def test_a_directory_takes_one_recorder(tmp_path):
    async with RotatingRecorder(tmp_path):
        with pytest.raises(ConfigError, match="another recorder"):
            RotatingRecorder(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=r"recorder\.directory: cannot write"):
        RotatingRecorder(tmp_path / "file")


def test_the_settings_say_what_is_deleted_and_check_groups():
    assert "are deleted oldest first above 20 GB" in make_settings().recorder.retention
    assert "after 7 days, and oldest first" in make_settings({"recorder.max_age_days": 7}).recorder.retention
    assert "never" in make_settings({"recorder.max_age_days": 0, "recorder.max_total_gb": 0}).recorder.retention
    with pytest.raises(ConfigError, match=r"recorder\.groups"):
        make_settings({"recorder.groups": "a.>"})


async def test_retention_never_touches_imported_files(tmp_path):
    folder = Imported(tmp_path / "recordings", write(tmp_path / "capture", simulate(secs=1)[1])).out
    (path,) = folder.iterdir()
    os.utime(path, (0, time.time() - 8 * 86400))
    content = path.read_bytes()
    async with RotatingRecorder(folder, rotate_secs=1, max_age_days=1, max_total_gb=2000e-9) as recorder:
        for _ in range(10):
            await recorder.run(1)
    assert recorder.rotation.retention.deleted and path.read_bytes() == content
