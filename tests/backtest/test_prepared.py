"""A backtest from the prepared form sees what a replay of the lines gives, whatever the state of the cache."""

import os
import random
from concurrent.futures import ProcessPoolExecutor
from decimal import Decimal

import msgspec
import pytest

from polybus.backtest import BotError, backtest
from polybus.backtest.player import Player
from polybus.client import Ask, Bid, MarketBook, RequestError
from polybus.recording import Recording, prepared
from polybus.recording.cache import PreparedCache
from polybus.recording.prepared import as_line
from tests.backtest.recordings import begin, busy_recording, random_recording
from tests.recording.harness import START_US
from tests.support.markets import make_market
from tests.support.settings import make_settings

pytestmark = pytest.mark.filterwarnings("ignore::polybus.backtest.LimitWarning")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(prepared, "FIRST_BLOCK_LINES", 16)
    monkeypatch.setattr(prepared, "BLOCK_LINES", 64)


def state_of(book):
    depth = [outcome.depth() for outcome in book.outcomes]
    return book.market, book.status, book.seq, book.event_ms, book.verified_ms, book.age, depth


async def restless(client, seen, seed):
    """It reads and sleeps in turn, trades at random, and opens and closes a second feed."""
    rng, feed, account, second = random.Random(seed), await client.subscribe(), await client.account("bot"), None
    async for item in feed.events(account, timer_secs=1):
        seen.append((client.now_us, state_of(item) if isinstance(item, MarketBook) else item))
        if second and rng.random() < 0.2:
            seen.append([state_of(book) for book in second.held().values()])
        if rng.random() < 0.03:
            await client.sleep(rng.random())
        if rng.random() < 0.02:
            second = await second.close() or second if second and rng.random() < 0.5 else await client.subscribe()
        if isinstance(item, MarketBook) and item.live and rng.random() < 0.15:
            outcome, price = rng.choice(item.outcomes), Decimal(rng.randint(44, 56)) / 100
            order = (
                Ask(outcome, price, 5) if account.position(outcome) >= 5 else Bid(outcome, price, rng.choice([5, 40]))
            )
            try:
                await (account.cancel_all(item) if rng.random() < 0.3 else account.place([order]))
            except RequestError as refusal:
                seen.append(refusal.code)


def run(folder, cache, seed=0, **options):
    """What the bot saw, and the result as bytes."""
    settings = make_settings({"backtest.cache_dir": cache, "trader.max_daily_loss": 10**6, **options.pop("values", {})})
    result = backtest(restless, folder, params={"seen": (seen := []), "seed": seed}, settings=settings, **options)
    return seen, msgspec.json.encode(msgspec.structs.replace(result, params={}))


@pytest.mark.parametrize("seed", range(8))
def test_changes_that_are_applied_directly_give_what_messages_give(tmp_path, monkeypatch, seed):
    busy_recording(tmp_path / "recording", seed)
    direct = run(tmp_path / "recording", tmp_path / "cache", seed)
    monkeypatch.setattr(Player, "_find_path", lambda self, change: None)
    assert run(tmp_path / "recording", tmp_path / "cache", seed) == direct
    assert len(msgspec.json.decode(direct[1])["fills"]) > 5


@pytest.mark.parametrize("options", [{}, {"start": "+20s"}, {"end": "+30.5s"}, {"only": "market-2", "end": "+40s"}])
def test_the_rows_give_the_messages_of_the_lines(tmp_path, options):
    busy_recording(tmp_path / "recording")
    recording = Recording(tmp_path / "recording")
    recording.cache = PreparedCache(tmp_path / "cache", 1e9)

    def messages(playback, lines):
        return [(line.at_us, each) for line in lines for each in playback.apply(line)], playback.at_us

    def comparable(found):
        for _, message in found[0]:
            if hasattr(message, "books"):
                message.books.sort(key=lambda levels: levels.token)
        return found

    expected = comparable(messages(*recording.seek(**options, venue_events=False)))
    list(recording.seek_prepared(options.get("start"))[1])
    playback, rows = recording.seek_prepared(**options)
    assert comparable(messages(playback, map(as_line, rows))) == expected and len(expected[0]) > 200


def test_one_market_is_read_without_the_rows_of_others(tmp_path):
    busy_recording(tmp_path / "recording")
    first = run(tmp_path / "recording", tmp_path / "cache", only="market-2")
    assert run(tmp_path / "recording", tmp_path / "cache", only="market-2") == first
    recording = Recording(tmp_path / "recording")
    recording.cache = PreparedCache(tmp_path / "cache", 1e9)
    lines = map(as_line, recording.seek_prepared(only="market-2")[1])
    assert {line.book.market for line in lines if line.book} == {make_market(2).market}


def flip_a_byte(entry):
    data = bytearray(entry.read_bytes())
    data[len(data) // 2] ^= 1
    entry.write_bytes(data)


@pytest.mark.parametrize(
    "spoil",
    [lambda entry: None, flip_a_byte, lambda entry: entry.write_bytes(b""), lambda entry: os.truncate(entry, 999)],
)
def test_the_result_is_the_same_from_a_whole_and_a_damaged_cache(tmp_path, spoil):
    busy_recording(tmp_path / "recording")
    first = run(tmp_path / "recording", tmp_path / "cache")
    [entry] = (tmp_path / "cache").iterdir()
    whole = entry.stat().st_size
    spoil(entry)
    assert run(tmp_path / "recording", tmp_path / "cache") == first and entry.stat().st_size == whole


def test_it_is_the_same_after_a_shorter_run_beside_another_run_and_where_nothing_can_be_written(tmp_path):
    busy_recording(folder := tmp_path / "recording")
    (tmp_path / "a file").touch()
    expected = run(folder, tmp_path / "a file" / "cache")[1]
    run(folder, tmp_path / "cache", end="+10s")
    assert run(folder, tmp_path / "cache")[1] == expected
    with ProcessPoolExecutor(2) as pool:
        assert list(pool.map(result_of, [folder] * 2, [tmp_path / "shared"] * 2)) == [expected] * 2
    assert len(list((tmp_path / "shared").iterdir())) == 1


def result_of(folder, cache):
    return run(folder, cache)[1]


@pytest.mark.filterwarnings("ignore:.*is cut")
def test_a_file_that_grows_or_is_replaced_is_prepared_again(tmp_path):
    busy_recording(tmp_path / "whole")
    [whole] = (tmp_path / "whole").glob("*.zst")
    data, growing = whole.read_bytes(), tmp_path / whole.name
    growing.write_bytes(data[: len(data) // 2])
    half = run(growing, tmp_path / "cache")
    with growing.open("ab") as file:
        file.write(data[len(data) // 2 :])
    assert half != run(growing, tmp_path / "cache") == run(whole, tmp_path / "other")


def test_the_cache_keeps_to_its_size_and_drops_what_was_used_longest_ago(tmp_path):
    for seed in range(4):
        busy_recording(tmp_path / str(seed), seed)
        run(tmp_path / str(seed), tmp_path / "cache", values={"backtest.cache_gb": 0.0003})
        sizes = [entry.stat().st_size for entry in (tmp_path / "cache").iterdir()]
        assert 0 < sum(sizes) <= 300_000
    assert len(sizes) < 4
    run(tmp_path / "0", tmp_path / "none", values={"backtest.cache_gb": 0})
    assert not (tmp_path / "none").exists()


def test_a_bot_that_lists_the_markets_at_its_start_gets_the_recording_s_first_ones(tmp_path):
    harness, _ = begin(tmp_path)
    for number in range(2, 6):
        harness.clock.advance(0.2)
        harness.add(make_market(number))
    harness.clock.advance(20)
    harness.add(make_market(6))
    harness.stop()
    seen = []

    async def main(client):
        seen.extend([len([row async for row in client.markets()]), client.now_us - START_US])

    backtest(main, tmp_path, settings=make_settings())
    assert seen == [5, 1_500_000]


def test_a_bot_that_only_polls_fails_and_is_told_why(tmp_path, monkeypatch):
    monkeypatch.setattr("polybus.backtest.cluster.MAX_TURNS", 1000)
    random_recording(tmp_path, 20)

    async def main(client):
        account = await client.account("bot")
        while True:
            await account.report()

    with pytest.raises(BotError, match=r"without waiting.*client\.sleep"):
        backtest(main, tmp_path, settings=make_settings())


def test_a_bot_that_stops_reading_has_its_orders_cancelled(tmp_path):
    random_recording(tmp_path)

    async def main(client):
        feed, account = await client.follow("market-1"), await client.account("bot")
        async for book in feed.events(account):
            if isinstance(book, MarketBook) and book.live:
                await account.buy(book["Yes"], size=5, price="0.1")
                await client.sleep(3600)

    assert backtest(main, tmp_path, end="+20s", settings=make_settings()).orders == {"cancelled": 1}
