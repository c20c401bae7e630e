"""Every version of the format must stay readable. These files came from simulated runs, and are never to be made anew.

In version 1 the sockets were cut, a tick changed, the recorder was killed and started again, and a market resolved.
Version 2 has 8 s windows with their prices, a cut, a missing tick and a checkpoint.
"""

import re
import subprocess
import sys
from collections import Counter
from decimal import Decimal
from pathlib import Path

import msgspec
import pytest
import zstandard

from polybus.recording import Gap, Recording
from polybus.recording.file import FileReader
from polybus.wire.market import Market
from tests.support.cluster import ROOT

GOLDEN = Path(__file__).parent / "golden/v1"
V2 = GOLDEN.parent / "v2"
COMET = "will-the-quillmere-observatory-find-a-new-comet-500000"


def test_it_gives_the_same_messages():
    with pytest.warns(UserWarning, match="00001.jsonl.zst is cut at 2026-12-25T14:10:13.122Z"):
        messages = [message for _, message in Recording(GOLDEN).messages()]
    counts = Counter(type(message).__name__ for message in messages)
    assert [counts[kind] for kind in ("Snapshot", "Update", "TradeMessage", "VenueEvent", "Health")] == [
        12,
        66,
        6,
        132,
        8,
    ]
    assert Counter(gap.origin for gap in messages if isinstance(gap, Gap)) == {"feed": 4, "recorder": 5}
    records = {record.slug: record for record in messages if isinstance(record, Market)}
    assert records[COMET].tick_size == "0.001"
    assert sum(record.state == "resolved" for record in records.values()) == 1


@pytest.mark.parametrize(
    ("at", "status", "seq", "bids"),
    [
        ("+3s", "live", 68, [("0.21", "192"), ("0.2", "63")]),
        ("+10s", "stale", 75, [("0.21", "1430.55"), ("0.2", "63")]),
        ("+19s", "live", 130, [("0.19", "165.07"), ("0.18", "685.281864")]),
    ],
)
def test_it_gives_the_same_books(at, status, seq, bids):
    book = Recording(GOLDEN, warn=lambda text: None).book_at(COMET, at)
    assert (book.status, book.seq, book.books[0].bids) == (status, seq, bids)


def keeps(new, old):
    """Fields may be added, and no more."""
    if isinstance(old, dict):
        return all(key in new and keeps(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(keeps, new, old)) if isinstance(old, list) else new == old


def test_lines_are_still_written_that_way():
    for path in GOLDEN.iterdir():
        texts = zstandard.ZstdDecompressor().decompressobj().decompress(path.read_bytes()).splitlines()
        for line, text in zip(FileReader(path).lines(), texts, strict=True):
            assert keeps(msgspec.json.decode(msgspec.json.encode(line)), msgspec.json.decode(text))


def test_a_trade_that_came_before_its_markets_name_has_it():
    assert Recording(GOLDEN, warn=lambda text: None).trades()["slug"].null_count() == 0


def test_the_dataframe_example():
    argv = [sys.executable, ROOT / "examples/recording_dataframe.py", GOLDEN]
    lines = subprocess.run(argv, capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(lines) == 5
    assert lines[-1] == f"'{COMET}' 'Yes': 2 trades, 1855.450000 shares, spread up to 0.020000, 2 gaps"


def test_a_file_whose_time_goes_back_opens_whole():
    """The first release's recorder wrote it, from a batch with the opening books of two new markets."""
    [path] = (GOLDEN.parent / "v1-time-goes-back").iterdir()
    written = [line.at_us for line in FileReader(path).lines()]
    times, messages = zip(*Recording(path).messages(), strict=True)
    assert written != sorted(written) and list(times) == sorted(times)
    counts = Counter(type(message).__name__ for message in messages)
    assert [counts[kind] for kind in ("Snapshot", "Update", "TradeMessage", "VenueEvent", "Gap")] == [2, 2, 2, 2, 0]
    assert Recording(path).book_at("market-2", times[-1]).books[0].bids == [("0.45", "3"), ("0.4", "10")]


def test_version_2_opens_whole():
    recording = Recording(V2)
    counts = Counter(type(message).__name__ for _, message in recording.messages())
    assert [counts[kind] for kind in ("Snapshot", "Update", "TradeMessage", "PriceUpdate", "PriceGap", "Gap")] == [
        8,
        103,
        49,
        78,
        2,
        2,
    ]
    assert recording.parts[0].reader(recording.start_us + 35 * 10**6).offset > 0
    book = recording.book_at("btc-updown-5m-1798556600", "+35s")
    assert (book.status, book.seq, book.books[0].bids[0]) == ("live", 26, ("0.68", "55.82"))
    row = recording.markets("btc-updown-5m-1798556592").row(0, named=True)
    assert (row["winner_name"], f"{row['price_to_beat']:.9f}") == ("Up", "65015.467667604")


def test_the_research_guide_answers_its_question(tmp_path):
    answer, more = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/research.md").read_text(), re.DOTALL)
    (tmp_path / "polybus-data/demo").mkdir(parents=True)
    (tmp_path / "polybus-data/demo/recordings").symlink_to(V2)
    shown = 'print(late.filter(slug="btc-updown-5m-1798556600", secs=0).row(0), len(axes[1].lines))'
    argv = [sys.executable, "-c", "\n".join((answer, more, shown))]
    done = subprocess.run(argv, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    book = Recording(V2).book_at("btc-updown-5m-1798556600", 1798556608 * 10**6).books[0]
    spread = Decimal(book.asks[0][0]) - Decimal(book.bids[0][0])
    shares = sum(Decimal(size) for _, size in book.bids[:5] + book.asks[:5])
    assert f"'Up', 0, Decimal('{spread:.6f}'), Decimal('{shares:.6f}')) 6" in done.stdout, done.stdout
    assert (tmp_path / "last-minute.png").read_bytes().startswith(b"\x89PNG")
