from datetime import UTC, datetime

import pytest
import zstandard

from polybus.recording import Gap, Recording, RecordingError
from polybus.recording.format import to_micros
from polybus.wire.books import Snapshot, Top, Update
from polybus.wire.market import Market
from tests.recording.harness import START_US, RecorderHarness
from tests.support.markets import make_market


@pytest.fixture
def harness(tmp_path):
    """Three files, in which a bid of market 1 changes once a second to the number of that second."""
    harness = RecorderHarness(tmp_path)
    worker, other = harness.add(make_market(1)), harness.add(make_market(2, group="event-1"))
    for second in range(1, 10):
        harness.clock.us = START_US + second * 10**6
        harness.hear(worker.update([("0.4", str(second))]), other.status())
        if second in (3, 6):
            harness.rotate()
    harness.stop()
    return harness


def test_the_book_at_any_instant(harness):
    recording = harness.read()
    for at, size in [("+0.5s", "10"), (START_US + 999_999, "10"), ("+1s", "1"), ("+3.02s", "3"), ("+8.9s", "8")]:
        book = recording.book_at("market-1", at)
        assert (book.status, book.books[0].bids) == ("live", [("0.4", size)])
    assert recording.book_at("101", "+5s") == recording.book_at(make_market(1).market, "2027-01-15T08:00:05Z")


@pytest.mark.parametrize(
    ("name", "at", "problem"),
    [
        ("market-1", "2020-01-01", "begins later, at 2027-01-15T08:00:00.000Z"),
        ("market-1", "+1h", "ends earlier"),
        ("market-1", "noon", "not a time"),
        ("event-1", "+1s", "names 2 markets"),
        ("nothing", "+1s", "no book of 'nothing'"),
    ],
)
def test_a_book_that_is_not_there(harness, name, at, problem):
    with pytest.raises(RecordingError, match=problem):
        harness.read().book_at(name, at)


def test_a_book_is_stale_from_where_a_loss_may_have_begun(tmp_path):
    harness = RecorderHarness(tmp_path)
    worker = harness.add(make_market())
    harness.hear(worker.status(), after=1)
    harness.hear(worker.status(), after=1)
    worker.update([("0.5", "1")])
    harness.clock.advance(1)
    harness.hear(worker.status(), after=1)
    harness.answer()
    harness.clock.advance(1)
    harness.stop()
    statuses = [harness.read().book_at("market-1", f"+{second}.5s").status for second in range(5)]
    assert statuses == ["live", "stale", "stale", "stale", "live"]


def test_a_stretch_begins_with_the_state_and_reads_no_earlier_file(harness):
    recording = harness.read()
    harness.paths[0].unlink()
    found = list(recording.messages("+4.5s", "+7s", only=["market-1"]))
    assert [type(message) for _, message in found[:3]] == [Market, Snapshot, Top]
    assert (found[1][0], found[1][1].books[0].bids) == (START_US + 4_500_000, [("0.4", "4")])
    assert [m.books[0].bids[0][1] for _, m in found if isinstance(m, Update)] == ["5", "6", "7"]


def test_tops_come_only_with_a_change_at_the_top(tmp_path):
    harness = RecorderHarness(tmp_path)
    worker = harness.add(make_market())
    harness.hear(worker.update([("0.1", "1")]), worker.update([("0.4", "0")]), worker.status("suspect"))
    harness.hear(worker.news("tick_size", {"tick_size": "0.001"}))
    harness.stop()
    assert [(top.seq, top.status, top.tick_size, top.books[0].bid) for top in harness.messages(Top)] == [
        (1, "live", "0.01", ("0.4", "10")),
        (3, "live", "0.01", ("0.1", "1")),
        (3, "suspect", "0.01", ("0.1", "1")),
        (3, "suspect", "0.001", ("0.1", "1")),
    ]


def test_a_missing_file_is_a_gap(harness):
    harness.paths[1].unlink()
    gaps = harness.messages(Gap)
    assert [gap.record and gap.record.slug for gap in gaps] == [None, "market-1", "market-2"]
    assert {(gap.from_us - START_US, gap.to_us - START_US, gap.reason) for gap in gaps} == {
        (3_020_000, 6_020_000, "a file of the recording is missing")
    }
    assert harness.read().book_at("market-1", "+5s").status == "stale"


def test_a_cut_is_said_and_a_market_that_does_not_return_is_let_go(tmp_path):
    harness = RecorderHarness(tmp_path)
    harness.add(make_market())
    harness.kill()
    harness.clock.advance(60)
    harness.start()
    harness.rotate()
    harness.stop()
    playback, lines = harness.read().seek()
    for line in lines:
        playback.apply(line)
    assert [text.partition(".zst ")[2] for text in harness.warnings] == [
        "is cut at 2027-01-15T08:00:00.010Z, or is still being written"
    ]
    assert not playback.markets
    assert {gap.reason for gap in playback.unrepaired()} == {"the file is cut"}


@pytest.mark.parametrize("restarts", [False, True])
def test_the_last_book_before_a_cut_is_live_at_its_own_instant_and_no_later(tmp_path, restarts):
    harness = RecorderHarness(tmp_path)
    harness.add(make_market())
    harness.kill()
    if restarts:
        harness.clock.advance(60)
        harness.start()
        harness.stop()
    recording = harness.read()
    at_us = recording.tops().filter(status="live")["at_us"].max()
    assert [recording.book_at("market-1", at_us + later).status for later in (0, 1)] == ["live", "stale"]


def test_a_damaged_file_stops_the_reading_unless_it_is_skipped(harness):
    whole = harness.paths[1].read_bytes()
    harness.paths[1].write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(RecordingError, match="damaged"):
        harness.messages(Update)
    messages = [message for _, message in harness.read(skip_damaged=True).messages()]
    assert [m.books[0].bids[0][1] for m in messages if isinstance(m, Update)] == ["1", "2", "3", "7", "8", "9"]
    assert any(isinstance(message, Gap) for message in messages)
    assert "skipped" in harness.warnings[0]


def test_two_recorders_of_the_same_time_are_not_mixed(harness, tmp_path):
    (tmp_path / "twin").mkdir()
    twin = RecorderHarness(tmp_path / "twin")
    twin.add(make_market())
    twin.stop()
    with pytest.raises(RecordingError, match="overlap"):
        list(Recording(tmp_path, twin.folder).messages())


def test_instants():
    noon = 1_783_166_400_000_000
    forms = [
        noon,
        str(noon),
        "2026-07-04T12:00",
        "2026-07-04T14:00+02:00",
        datetime(2026, 7, 4, 12, tzinfo=UTC),
        "+1.5m",
    ]
    assert {to_micros(form, noon - 90_000_000) for form in forms} == {noon}


def recompressed(files):
    return zstandard.compress(b"".join(zstandard.ZstdDecompressor().decompressobj().decompress(each) for each in files))


@pytest.mark.parametrize("ending", [RecorderHarness.stop, RecorderHarness.kill])
@pytest.mark.parametrize(
    ("join", "keeps_name"),
    [(b"".join, False), (b"".join, True), (lambda files: b"".join(reversed(files)), False), (recompressed, False)],
    ids=["cat", "appended", "reversed", "recompressed"],
)
def test_files_joined_into_one_read_as_they_do_apart(tmp_path, ending, join, keeps_name):
    harness = RecorderHarness(tmp_path)
    worker = harness.add(make_market())
    harness.rotate()
    harness.hear(worker.update([("0.5", "1")]))
    ending(harness)
    harness.clock.advance(60)
    worker.update([("0.5", "2")])
    harness.start()
    harness.hear(worker.news("subscribed"), worker.snapshot(), worker.trade())
    harness.stop()
    (tmp_path / "joined").mkdir()
    joined = tmp_path / "joined" / (harness.paths[0].name if keeps_name else "all.jsonl.zst")
    joined.write_bytes(join([path.read_bytes() for path in harness.paths]))
    assert list(harness.read(joined).messages()) == list(harness.read().messages())
    assert [harness.read(joined).book_at("market-1", at).status for at in ("+30s", "+60.05s")] == ["stale", "live"]


def test_a_replay_is_never_given_an_epoch_that_goes_back(tmp_path):
    harness = RecorderHarness(tmp_path)
    worker = harness.add(make_market())
    harness.hear(worker.fail_over(), worker.snapshot(), after=3)
    harness.clock.advance(10)
    worker.epoch, worker.seq = 1, 0
    harness.hear(worker.snapshot(), worker.update([("0.5", "1")]))
    harness.stop()
    playback, lines = harness.read().seek(source="replay")
    given = [message for line in lines for message in playback.apply(line) if isinstance(message, Snapshot | Update)]
    assert [(message.epoch, message.seq) for message in given] == [(1, 1), (2, 1), (3, 1), (3, 2)]
    assert [message.epoch for message in harness.messages(Snapshot)] == [1, 2, 1]


def test_a_playback_without_tops_gives_everything_else(tmp_path):
    harness = RecorderHarness(tmp_path)
    worker = harness.add(make_market())
    harness.hear(worker.update([("0.5", "1")]), worker.trade(), worker.update([("0.55", "1")]))
    harness.stop()
    given = {}
    for tops in True, False:
        playback, lines = harness.read().seek("+0.025s")
        playback.tops = tops
        given[tops] = playback.opening() + [message for line in lines for message in playback.apply(line)]
    assert given[False] == [message for message in given[True] if not isinstance(message, Top)] != given[True]
