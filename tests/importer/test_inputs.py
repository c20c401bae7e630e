"""Files as people have them, and files that must be refused."""

import gzip
import json
import signal
import subprocess
import sys
import time
from codecs import BOM_UTF8
from decimal import Decimal

import pytest
import zstandard

from polybus.exchange.archive import ArchiveError
from polybus.importer import text_file
from polybus.importer.layouts import Keys, read_time
from tests.importer.captures import Imported, events_of, iso, simulate, text_of, write
from tests.support.settings import environment

FRAMES = simulate(secs=4)[1]
TEXT = text_of(FRAMES, "polydata")
LINES = TEXT.splitlines(keepends=True)
FIRST, SECOND = b"".join(LINES[:100]), b"".join(LINES[100:])


def imported(tmp_path, content, **options):
    (tmp_path / "capture").write_bytes(content)
    return Imported(tmp_path / "out", tmp_path / "capture", **options)


def books(result):
    return [(at_us, message.market, message.status, levels) for at_us, message, levels in result.states()]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return books(imported(tmp_path_factory.mktemp("plain"), TEXT))


def own_layout(spell):
    return "".join(json.dumps({"at": spell(us), "msg": events_of(frame)}) + "\n" for us, frame in FRAMES).encode()


SAME = {
    "byte order marks": BOM_UTF8 + FIRST + BOM_UTF8 + SECOND,
    "crlf and blank lines": TEXT.replace(b"\n", b"\r\n\r\n"),
    "carriage returns alone": text_of(FRAMES).replace(b"\n", b"\r"),
    "no last newline": TEXT.rstrip(),
    "zeros at the end": TEXT + bytes(600_000),
    "gzip members": gzip.compress(FIRST) + gzip.compress(SECOND),
    "gzip without its end": gzip.compress(TEXT)[:-8],
    "zstd frames": zstandard.compress(FIRST) + zstandard.compress(SECOND),
    "pongs and notes": FIRST + text_of([(FRAMES[99][0], "PONG")], "polydata") + b'{"event": "connect"}\n' + SECOND,
    "a header": b"time\tvenue\tframe\n" + text_of(FRAMES),
    "quoted columns": text_of([(us, '"' + frame.replace('"', '""') + '"') for us, frame in FRAMES]),
    "iso": own_layout(iso),
    "seconds as text": own_layout(lambda us: str(Decimal(us) / 10**6)),
    "milliseconds": own_layout(lambda us: us // 1000),
}


@pytest.mark.parametrize("name", SAME)
def test_the_spelling_of_a_file_changes_nothing(tmp_path, expected, name):
    result = imported(tmp_path, SAME[name], keys=Keys("msg", "at"))
    assert books(result) == expected and not result.gaps


def test_a_time_can_be_a_field_of_the_frame_itself(tmp_path, expected):
    lines = [json.dumps(event | {"_at": us}) + "\n" for us, frame in FRAMES for event in events_of(frame)]
    assert books(imported(tmp_path, "".join(lines).encode(), keys=Keys(time="_at"))) == expected


def test_files_joined_in_the_wrong_order_are_sorted(tmp_path):
    frames = simulate(secs=20)[1]
    half = next(n for n in range(len(frames) // 2, len(frames)) if frames[n][0] > frames[n - 1][0])
    result = imported(tmp_path, text_of(frames[half:] + frames[:half]))
    assert books(result) == books(Imported(tmp_path / "sorted", write(tmp_path / "a", frames)))
    assert "time goes back in 1 place" in result.report.warnings[0]


@pytest.mark.parametrize(
    "text",
    ["1800000000.25", "1800000000250", "1800000000250000", "1800000000250000999", "1.80000000025e9",
     "2027-01-15T08:00:00.25Z", "2027-01-15 08:00:00.250000123", "2027-01-15T10:00:00.25+02:00"],
)  # fmt: skip
def test_times_are_read_exactly(text):
    assert read_time(text.encode()) == 1_800_000_000_250_000


@pytest.mark.parametrize("text", ["", "12345.6", "-1800000000", "NaN", "1e999999", "20270115", "01/02/2027 08:00"])
def test_other_times_are_not_guessed_at(text):
    with pytest.raises((ValueError, ArithmeticError)):
        read_time(text.encode())


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_file_keeps_what_came_before(tmp_path, expected, pack):
    whole = pack(TEXT)
    live = [each for each in books(imported(tmp_path, whole[: len(whole) * 3 // 4])) if each[2] == "live"]
    assert live == expected[: len(live)] and len(live) > len(expected) / 2


def test_a_bad_line_is_a_gap_for_the_market_that_it_names(tmp_path):
    number = next(n for n, line in enumerate(LINES) if n > 20 and b"price_change" in line)
    result = imported(tmp_path, b"".join([*LINES[:number], LINES[number][:200] + b"\n", *LINES[number + 1 :]]))
    (gap,) = result.gaps
    assert gap.reason == "a line could not be read" and gap.record.market.encode() in LINES[number]
    assert result.report.skipped["unreadable"].first.endswith(f"capture:{number + 1}")


def test_a_bad_line_that_names_no_market_is_a_gap_for_all(tmp_path):
    assert len(imported(tmp_path, FIRST + b"\xff\xfe garbage\n" + SECOND).gaps) == 3


def test_a_clock_in_another_zone_is_reported(tmp_path):
    result = imported(tmp_path, text_of([(us + 7200 * 10**6, frame) for us, frame in FRAMES]))
    assert "7,200 s ahead of the venue's" in result.report.warnings[0]


def with_wrong_checksum(packed):
    return packed[:-8] + bytes(4) + packed[-4:]


REFUSED = {
    "Its keys are: when, payload": b'{"when": 1, "payload": {}}\n',
    "it is not a capture": b"time,price\n1,2\n",
    "UTF-16": TEXT.decode().encode("utf-16"),
    "a zip file": b"PK\x03\x04" + TEXT,
    "cut, damaged or not pmxt": b"PAR1" + TEXT,
    "a polybus recording already": b'{"at_us":1,"header":{}}\n',
    "no event of the market channel": text_of([(FRAMES[0][0], '{"e":"trade"}')] * 2000),
    "most of its lines cannot be read .* not between 2017": text_of([(5, f) for _, f in FRAMES], "polydata"),
    "checksum fails": with_wrong_checksum(gzip.compress(TEXT)),
    "line longer than the limit": zstandard.compress(b"x" * (text_file.MAX_LINE_BYTES + 1)),
    "expands more than the limit": zstandard.compress(FIRST) + zstandard.compress(b" " * 2**23 + b"\n") * 500,
    "no book and no reference price": b"",
}


@pytest.mark.parametrize("problem", REFUSED)
def test_a_wrong_file_is_refused_and_nothing_is_written(tmp_path, problem):
    with pytest.raises(ArchiveError, match=problem):
        imported(tmp_path, REFUSED[problem])
    assert not (tmp_path / "out").exists()


def test_a_directory_with_recordings_is_left_alone(tmp_path):
    imported(tmp_path, TEXT)
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    with pytest.raises(ArchiveError, match="has recordings"):
        imported(tmp_path, TEXT)
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def command(*args):
    argv = [sys.executable, "-m", "polybus.cli", "import", "--offline", *map(str, args)]
    return subprocess.Popen(argv, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_the_command_ends_with_a_table_of_quality(tmp_path):
    (tmp_path / "a").write_bytes(TEXT + LINES[50][:200])
    printed, errors = command(tmp_path / "a", "--out", tmp_path / "out").communicate()
    rows = [" ".join(line.split()) for line in printed.splitlines()]
    assert not errors and "markets 3 3 without a record, so without a fee; 0 with a result" in rows
    assert "time live 100.00%" in rows and f"1 unreadable, first at {tmp_path / 'a'}:{len(LINES) + 1}" in rows


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_import_leaves_nothing(tmp_path, number):
    (tmp_path / "a").write_bytes(content := zstandard.compress(TEXT + TEXT) * 100)
    process = command(tmp_path / "a", "--out", tmp_path / "new/out")
    while not any(tmp_path.glob("new/out/.import-*")):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(number)
    assert "interrupted" in process.communicate()[1] and process.returncode == 1
    assert [path.name for path in tmp_path.iterdir()] == ["a"] and (tmp_path / "a").read_bytes() == content
