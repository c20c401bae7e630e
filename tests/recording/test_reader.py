from datetime import UTC, datetime

import pytest
import zstandard

from polybus.recording import Gap, Recording, RecordingError
from polybus.recording.format import to_micros
from polybus.wire.books import Snapshot, Top, Update
from polybus.wire.market import Market
from tests.recording.studio import START_US, Studio
from tests.support.markets import make_market


@pytest.fixture
def studio(tmp_path):
    """Three files, in which a bid of market 1 changes once a second to the number of that second."""
    studio = Studio(tmp_path)
    worker, other = studio.add(make_market(1)), studio.add(make_market(2, group="event-1"))
    for second in range(1, 10):
        studio.clock.us = START_US + second * 10**6
        studio.hear(worker.update([("0.4", str(second))]), other.status())
        if second in (3, 6):
            studio.rotate()
    studio.stop()
    return studio


def test_the_book_at_any_instant(studio):
    recording = studio.read()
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
def test_a_book_that_is_not_there(studio, name, at, problem):
    with pytest.raises(RecordingError, match=problem):
        studio.read().book_at(name, at)


def test_a_book_is_stale_from_where_a_loss_may_have_begun(tmp_path):
    studio = Studio(tmp_path)
    worker = studio.add(make_market())
    studio.hear(worker.status(), after=1)
    studio.hear(worker.status(), after=1)
    worker.update([("0.5", "1")])
    studio.clock.advance(1)
    studio.hear(worker.status(), after=1)
    studio.answer()
    studio.clock.advance(1)
    studio.stop()
    statuses = [studio.read().book_at("market-1", f"+{second}.5s").status for second in range(5)]
    assert statuses == ["live", "stale", "stale", "stale", "live"]


def test_a_stretch_begins_with_the_state_and_reads_no_earlier_file(studio):
    recording = studio.read()
    studio.paths[0].unlink()
    found = list(recording.messages("+4.5s", "+7s", only=["market-1"]))
    assert [type(message) for _, message in found[:3]] == [Market, Snapshot, Top]
    assert (found[1][0], found[1][1].books[0].bids) == (START_US + 4_500_000, [("0.4", "4")])
    assert [m.books[0].bids[0][1] for _, m in found if isinstance(m, Update)] == ["5", "6", "7"]


def test_tops_come_only_with_a_change_at_the_top(tmp_path):
    studio = Studio(tmp_path)
    worker = studio.add(make_market())
    studio.hear(worker.update([("0.1", "1")]), worker.update([("0.4", "0")]), worker.status("suspect"))
    studio.hear(worker.news("tick_size", {"tick_size": "0.001"}))
    studio.stop()
    assert [(top.seq, top.status, top.tick_size, top.books[0].bid) for top in studio.messages(Top)] == [
        (1, "live", "0.01", ("0.4", "10")),
        (3, "live", "0.01", ("0.1", "1")),
        (3, "suspect", "0.01", ("0.1", "1")),
        (3, "suspect", "0.001", ("0.1", "1")),
    ]


def test_a_missing_file_is_a_gap(studio):
    studio.paths[1].unlink()
    gaps = studio.messages(Gap)
    assert [gap.record and gap.record.slug for gap in gaps] == [None, "market-1", "market-2"]
    assert {(gap.from_us - START_US, gap.to_us - START_US, gap.reason) for gap in gaps} == {
        (3_020_000, 6_020_000, "a file of the recording is missing")
    }
    assert studio.read().book_at("market-1", "+5s").status == "stale"


def test_a_cut_is_said_and_a_market_that_does_not_return_is_let_go(tmp_path):
    studio = Studio(tmp_path)
    studio.add(make_market())
    studio.kill()
    studio.clock.advance(60)
    studio.start()
    studio.rotate()
    studio.stop()
    playback, lines = studio.read().seek()
    for line in lines:
        playback.apply(line)
    assert [text.partition(".zst ")[2] for text in studio.warnings] == [
        "is cut at 2027-01-15T08:00:00.010Z, or is still being written"
    ]
    assert not playback.markets
    assert {gap.reason for gap in playback.unrepaired()} == {"the file is cut"}


def test_a_damaged_file_stops_the_reading_unless_it_is_skipped(studio):
    whole = studio.paths[1].read_bytes()
    studio.paths[1].write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(RecordingError, match="damaged"):
        studio.messages(Update)
    messages = [message for _, message in studio.read(skip_damaged=True).messages()]
    assert [m.books[0].bids[0][1] for m in messages if isinstance(m, Update)] == ["1", "2", "3", "7", "8", "9"]
    assert any(isinstance(message, Gap) for message in messages)
    assert "skipped" in studio.warnings[0]


def test_two_recorders_of_the_same_time_are_not_mixed(studio, tmp_path):
    (tmp_path / "twin").mkdir()
    twin = Studio(tmp_path / "twin")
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


@pytest.mark.parametrize("ending", [Studio.stop, Studio.kill])
@pytest.mark.parametrize(
    ("join", "keeps_name"),
    [(b"".join, False), (b"".join, True), (lambda files: b"".join(reversed(files)), False), (recompressed, False)],
    ids=["cat", "appended", "reversed", "recompressed"],
)
def test_files_joined_into_one_read_as_they_do_apart(tmp_path, ending, join, keeps_name):
    studio = Studio(tmp_path)
    worker = studio.add(make_market())
    studio.rotate()
    studio.hear(worker.update([("0.5", "1")]))
    ending(studio)
    studio.clock.advance(60)
    worker.update([("0.5", "2")])
    studio.start()
    studio.hear(worker.news("subscribed"), worker.snapshot(), worker.trade())
    studio.stop()
    (tmp_path / "joined").mkdir()
    joined = tmp_path / "joined" / (studio.paths[0].name if keeps_name else "all.jsonl.zst")
    joined.write_bytes(join([path.read_bytes() for path in studio.paths]))
    assert list(studio.read(joined).messages()) == list(studio.read().messages())
    assert [studio.read(joined).book_at("market-1", at).status for at in ("+30s", "+60.05s")] == ["stale", "live"]


def test_a_replay_is_never_given_an_epoch_that_goes_back(tmp_path):
    studio = Studio(tmp_path)
    worker = studio.add(make_market())
    studio.hear(worker.fail_over(), worker.snapshot(), after=3)
    studio.clock.advance(10)
    worker.epoch, worker.seq = 1, 0
    studio.hear(worker.snapshot(), worker.update([("0.5", "1")]))
    studio.stop()
    playback, lines = studio.read().seek(source="replay")
    given = [message for line in lines for message in playback.apply(line) if isinstance(message, Snapshot | Update)]
    assert [(message.epoch, message.seq) for message in given] == [(1, 1), (2, 1), (3, 1), (3, 2)]
    assert [message.epoch for message in studio.messages(Snapshot)] == [1, 2, 1]
