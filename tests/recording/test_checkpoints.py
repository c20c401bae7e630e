import random

import pytest

from polybus.recorder import writer
from polybus.recorder.retention import _without_venue_events
from polybus.recording import Gap, VenueEvent
from polybus.recording.file import FileReader, FileWriter
from polybus.recording.format import Line
from polybus.wire.books import Snapshot
from tests.recording.harness import START_US, RecorderHarness
from tests.support.markets import make_market


def record(folder, monkeypatch, *, checkpoints, seed=1):
    """Half a minute of three markets, with missed messages and a new owner now and then."""
    monkeypatch.setattr(writer, "CHECKPOINT_BYTES", 3000 if checkpoints else 2**40)
    monkeypatch.setattr(writer, "CHECKPOINT_SHARE", 1)
    folder.mkdir()
    harness, rng = RecorderHarness(folder), random.Random(seed)
    workers = [harness.add(make_market(number)) for number in (1, 2, 3)]
    for _ in range(300):
        worker, chance = rng.choice(workers), rng.random()
        update = worker.update([(f"0.{rng.randint(1, 5)}", str(rng.randint(0, 3)))])
        harness.buffer.write(Line(harness.clock.us, venue=VenueEvent(update.market, "change", 1, ',"checkpoint":1')))
        if chance > 0.03:
            harness.hear(update, *([worker.trade()] if chance > 0.9 else []), after=0.1)
        if chance > 0.99:
            harness.hear(worker.fail_over(), worker.status("live") and worker.snapshot())
        if rng.random() < 0.1:
            harness.answer()
        harness.writer.tick()
    harness.stop()
    return harness


@pytest.mark.parametrize("seed", range(3))
def test_checkpoints_change_no_message_and_no_book(tmp_path, monkeypatch, seed):
    quick, plain = (record(tmp_path / str(on), monkeypatch, checkpoints=on, seed=seed).read() for on in (True, False))
    assert sum(bool(line.checkpoint) for line in quick.parts[0].reader().lines()) > 20
    assert list(quick.messages()) == list(plain.messages())
    statuses = set()
    for at_us in range(START_US + 100_000, START_US + 28_000_000, 700_000):
        [market] = plain.seek(at_us, only="market-2").playback.markets.values()
        if not market.books:
            continue
        book = quick.book_at("market-2", at_us)
        assert book == plain.book_at("market-2", at_us)
        assert book.books == market.as_snapshot().books
        statuses.add(book.status)
        gaps = [
            [(each.record, each.from_us, each.to_us) for _, each in one.messages(at_us) if isinstance(each, Gap)]
            for one in (quick, plain)
        ]
        assert sorted(gaps[0], key=str) == sorted(gaps[1], key=str)
    assert statuses == {"live", "stale"}


@pytest.mark.parametrize("lean", [False, True])
def test_a_seek_reads_nothing_before_its_checkpoint(tmp_path, monkeypatch, lean):
    harness = record(tmp_path / "a", monkeypatch, checkpoints=True)
    [path] = harness.paths
    if lean:
        text = b"".join(line.strip() + b"\n" for line in _without_venue_events(FileReader(path)))
        path.unlink()
        FileWriter(path).write(text, last=True)
    expected = [each for _, each in harness.read().messages("+28s") if isinstance(each, Snapshot)]
    whole = path.read_bytes()
    path.write_bytes(whole[:2000] + bytes(len(whole) // 2) + whole[2000 + len(whole) // 2 :])
    assert [each for _, each in harness.read().messages("+28s") if isinstance(each, Snapshot)] == expected != []


def test_venue_events_can_be_left_out(tmp_path, monkeypatch):
    recording = record(tmp_path / "a", monkeypatch, checkpoints=True).read()
    rest = [each for each in recording.messages() if not isinstance(each[1], VenueEvent)]
    assert list(recording.messages(venue_events=False)) == rest
