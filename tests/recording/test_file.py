import random
from contextlib import suppress

import pytest
import zstandard

from polybus.recording import Gap, Recording, RecordingError, file
from polybus.recording.file import FileReader, FileWriter
from polybus.recording.format import MAX_LINE_BYTES, Line
from polybus.wire.books import Status, Update
from tests.recording.harness import START_US, ManualClock, RecorderHarness, ScriptedWorker, encode, write_lines
from tests.support.markets import make_market


def read(path, **options):
    return [message for _, message in Recording(path, warn=lambda text: None, **options).messages()]


@pytest.fixture
def flushed(tmp_path, monkeypatch):
    """A file of several frames, and its size after each of its lines."""
    monkeypatch.setattr(file, "FRAME_BYTES", 1500)
    worker = ScriptedWorker(make_market(), ManualClock())
    lines = [*FileReader(write_lines(tmp_path / "header")).lines(), Line(START_US, record=worker.record)]
    lines += [Line(START_US, worker.snapshot()), *(Line(START_US, worker.update([("0.3", "7")])) for _ in range(13))]
    lines.append(Line(START_US, end="stopped"))
    writer, sizes = FileWriter(tmp_path / "a.jsonl.zst"), []
    for line in lines:
        writer.write(encode(line) + b"\n", last=bool(line.end))
        sizes.append(writer.size)
    return writer.path, lines, sizes


def test_a_file_cut_anywhere_gives_all_that_was_flushed(flushed):
    path, lines, sizes = flushed
    whole = path.read_bytes()
    assert whole.count(zstandard.FRAME_HEADER) > 2
    for cut in range(len(whole) + 1):
        path.write_bytes(whole[:cut])
        found = list(FileReader(path).lines())
        assert found == lines[: len(found)]
        assert len(found) >= sum(size <= cut for size in sizes)


def test_a_tail_of_zeros_reads_as_a_cut(flushed):
    path, lines, sizes = flushed
    whole = path.read_bytes()
    for cut in range(len(whole) + 1):
        path.write_bytes(whole[:cut].ljust(len(whole) + 8, b"\0"))
        found = list(FileReader(path).lines())
        assert found == lines[: len(found)]
        assert len(found) >= sum(size <= len(whole[:cut].rstrip(b"\0")) for size in sizes)

    cut, warnings = sizes[-3], []
    path.write_bytes(whole[:cut] + bytes(200_000))
    messages = [message for _, message in Recording(path, warn=warnings.append).messages()]
    assert len(warnings) == 1 and "is cut at" in warnings[0]
    assert sum(isinstance(message, Update) for message in messages) == 12


def test_a_flipped_bit_never_gives_a_wrong_line(flushed):
    path, lines, _ = flushed
    whole, rng, refused = path.read_bytes(), random.Random(1), 0
    for index in range(len(whole)):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 1 << rng.randrange(8)]) + whole[index + 1 :])
        found = []
        try:
            found.extend(FileReader(path).lines())
        except RecordingError:
            refused += 1
        assert found == lines[: len(found)]
    assert refused > len(whole) * 0.8


def test_a_later_version_is_refused_by_name(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(zstandard.compress(b'{"header":{"format":"polybus-recording","version":3},"time":"new"}\n'))
    with pytest.raises(RecordingError, match="version 3, and this polybus reads up to 2"):
        read(path)


def test_unknown_keys_are_ignored(tmp_path):
    assert read(write_lines(tmp_path / "a", b'{"at_us":%d,"later":[1]}' % START_US, Line(START_US, end="x"))) == []


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"plain text", "not zstd"),
        (zstandard.compress(b'{"some":"json"}\n'), "not a polybus recording"),
        (zstandard.compress(b"\xff\xfe\n"), "not a polybus recording"),
        (zstandard.compress(b"x" * (MAX_LINE_BYTES + 1)), "line longer than"),
        (zstandard.FRAME_HEADER + b"\x00\xa0" + b"\x01\x00\x00", "too much memory"),
        (b"", "no recording"),
    ],
    ids=range(6),
)
def test_other_files_are_refused_with_the_cause(tmp_path, content, problem):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(RecordingError, match=problem):
        read(tmp_path / "a")


def test_a_decompression_bomb_is_refused_early(tmp_path):
    path = write_lines(tmp_path / "a")
    with path.open("ab") as out:
        out.write(zstandard.compress(b'{"at_us":%d,"x":"%s"}\n' % (START_US, b"x" * 4_000_000)) * 10_000)
    reader = FileReader(path)
    with pytest.raises(RecordingError, match="expands more than"):
        list(reader.lines())
    assert reader.position < 10_000


def worker_lines(change):
    worker = ScriptedWorker(make_market(), ManualClock())
    return Line(START_US, record=worker.record), Line(START_US, worker.snapshot()), Line(START_US, change(worker))


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ([b"{broken"], "line 2 is not valid"),
        ([b""], "line 2 is not valid"),
        ([b'{"at_us":1,"x":' + b"[" * 200_000], "line 2 is not valid"),
        ([b'{"at_us":1e400}'], "line 2 is not valid"),
        ([b'{"at_us":1,"book":{"type":"\\u001b[2J"}}'], "line 2 is not valid"),
        ([Line(START_US, record=make_market(group="a b.>"))], "cannot stand in a subject"),
        ([Line(START_US, record=make_market(market="x\r\nPUB"))], "cannot stand in a subject"),
        ([Line(START_US, record=make_market(min_order_size="NaN"))], "not a plain decimal"),
        ([Line(START_US, record=make_market(tick_size="0.00"))], "tick size is 0"),
        (worker_lines(lambda worker: worker.update([("1.5", "1")])), "line 4 .* above 1"),
        (worker_lines(lambda worker: worker.update([("0.50", "1")])), "needless zeros"),
        (worker_lines(lambda worker: worker.update([("0.5", "NaN")])), "not an unsigned number"),
    ],
    ids=range(12),
)
def test_a_bad_line_is_refused_with_its_number(tmp_path, lines, problem):
    with pytest.raises(RecordingError, match=problem) as caught:
        read(write_lines(tmp_path / "a\x1b[2J", *lines))
    assert str(caught.value).isprintable()


def test_an_edited_file_cannot_show_a_wrong_book_as_live(tmp_path):
    lines = worker_lines(lambda worker: (worker.update([("0.5", "1")]), worker.update([("0.3", "1")]))[1])
    messages = read(write_lines(tmp_path / "a", *lines, Line(START_US, end="stopped")))
    assert [type(m) for m in messages if isinstance(m, Update | Status | Gap)] == [Status, Gap]


def test_mangled_lines_raise_nothing_but_recording_errors(tmp_path):
    harness, rng = RecorderHarness(tmp_path), random.Random(2)
    worker = harness.add(make_market())
    harness.hear(worker.update([("0.5", "1")]), worker.trade(), worker.fail_over(), worker.snapshot())
    harness.writer.lose_all("bus", "away")
    harness.answer()
    lines, read_whole = harness.buffer.take().splitlines(), 0
    harness.kill()
    for _ in range(500):
        mangled = [bytearray(line) for line in lines if rng.random() > 0.1] or [bytearray(b"x")]
        victim = rng.choice(mangled)
        victim[rng.randrange(len(victim))] = rng.choice(b'0123456789"a-')
        with suppress(RecordingError):
            read(write_lines(tmp_path / "a", *map(bytes, mangled)))
            read_whole += 1
    assert 50 < read_whole < 450
