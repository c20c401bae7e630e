"""Which of its markets a feed means by a name, and what it holds without being asked."""

import pytest

from polybus.client import RequestError, connect
from polybus.wire import replay, subjects
from tests.client.publisher import Source, publishing, windows
from tests.client.test_client import next_where
from tests.recording.harness import encode
from tests.support.waiting import until


async def test_a_series_means_its_open_window_while_the_ended_one_is_still_live(nats_url):
    async with publishing(nats_url, *windows()), connect(nats_url) as client:
        feed = await client.follow(series="btc")
        await until(lambda: sum(book.live for book in feed.held().values()) == 3)
        assert [book.slug for book in (await feed.book(), await feed.book("btc"), feed.current)] == ["market-2"] * 3
        assert [book.slug for book in feed.held().values() if feed.is_current(book)] == ["market-2"]
        assert 0 < feed.current.seconds_left <= 240
        assert (await feed.book("market-1")).seconds_left == 0
        assert (await (await client.follow("market-3")).book()).slug == "market-3"


async def test_the_next_window_is_given_as_it_opens_on_a_replays_clock_too(nats_url, nc):
    async def set_clock(at_ms):
        await nc.publish(replay.CLOCK, encode(replay.ReplayClock(replay="a", step=1, at_us=at_ms * 1000, speed=1)))
        await until(lambda: client.now_us == at_ms * 1000)

    async with publishing(nats_url, *windows(10**12)), connect(nats_url) as client:
        feed = await client.follow(series="btc")
        await set_clock(10**12)
        books = feed.books()
        assert len({(await next_where(books)).slug for _ in range(3)}) == 3
        assert (feed.current.slug, feed.current.seconds_left) == ("market-2", 240)
        await until(lambda: feed._trackers["books"]._entries[f"0x{3:064x}"].awaits_opening)
        await set_clock(10**12 + 240_000)
        assert (await next_where(books, lambda book: book.slug == "market-3")) is feed.current
        assert feed.current.seconds_left == 300
        await set_clock(10**12 + 540_000)
        assert feed.current is None


async def test_a_book_is_found_by_any_name_and_one_outside_the_feed_is_an_error(nats_url):
    source = Source(1)
    async with publishing(nats_url, source, Source(2)), connect(nats_url) as client:
        feed = await client.follow("market-1")
        for name in ("market-1", source.record.market, source.no, "event-1"):
            assert (await feed.book(name)).slug == "market-1"
        for name, code in ("market-2", "not_subscribed"), ("nope", "unknown_market"):
            with pytest.raises(RequestError, match=name) as refusal:
                await feed.book(name, timeout=3600)
            assert refusal.value.code == code


async def test_books_are_held_from_the_start_unless_only_tops_are_wanted(nats_url):
    async with publishing(nats_url, source := Source()) as cluster, connect(nats_url) as client:
        await next_where((await client.follow("market-1", books=False)).tops())
        await next_where((await client.subscribe()).tops())
        assert not cluster.asked(subjects.GET_BOOK)
        feed = await client.follow("market-1")
        await until(lambda: cluster.asked(subjects.GET_BOOK))
        await client.find("market-1")  # its reply comes after the snapshot
        assert list(feed.held()) == [source.record.market]


async def test_missing_names_can_be_skipped(nats_url):
    async with publishing(nats_url, Source(1), Source(2)), connect(nats_url) as client:
        feed = await client.follow("market-1", "nope", "market-2", missing="skip")
        assert [record.slug for record in feed.records] == ["market-1", "market-2"]
        assert {name: error.code for name, error in feed.refused.items()} == {"nope": "unknown_market"}
        with pytest.raises(RequestError, match="nope"):
            await client.follow("nope", missing="skip")
