import asyncio
import time
from decimal import Decimal

import msgspec
import pytest

from polybus.client import FellBehind, Gap, RequestError, Trade, Unavailable, connect, tracker
from polybus.wire import replay, subjects
from polybus.wire.catalogue import MarketPage
from polybus.wire.market import Lifecycle
from polybus.wire.recycle import Recycling
from tests.client.publisher import Source, publishing
from tests.support.servers import free_port, nats_server
from tests.support.waiting import until


async def next_where(stream, condition=lambda item: True):
    async with asyncio.timeout(30):
        async for item in stream:
            if condition(item):
                return item
    raise AssertionError("the stream ended")


def exact(source):
    return lambda book: book.live and book.market == source.record.market and source.matches(book.replica.books)


async def test_follows_holds_exact_books_and_recovers_from_a_gap(nats_url):
    source = Source()
    async with publishing(nats_url, source, Source(2)) as cluster, connect(nats_url) as client:
        books = (await client.follow("market-1")).books()
        book = await next_where(books, exact(source))
        assert (book.slug, book.source, book["Yes"].midpoint) == ("market-1", "sim", Decimal("0.5"))
        await cluster.send(source, source.update(bids=[("0.45", "3")]))
        await next_where(books, exact(source))
        assert len(cluster.asked(subjects.GET_BOOK)) == 1
        source.update(bids=[("0.45", "0")])
        await next_where(books, exact(source))
        assert len(cluster.asked(subjects.GET_BOOK)) == 2


async def test_follows_are_renewed_and_withdrawn(nats_url):
    async with publishing(nats_url, Source()) as cluster:
        async with connect(nats_url) as client:
            feed = await client.follow("market-1", owner="bot", ttl_secs=0.2)
            book, trades = await feed.book("market-1"), feed.trades()
            await until(lambda: len(cluster.asked(subjects.FOLLOW)) >= 3)
        assert cluster.asked(subjects.FOLLOW)[-1] == {"market": "market-1", "owner": "bot", "ttl_secs": 0.2}
        await until(lambda: cluster.asked(subjects.UNFOLLOW) == [{"market": "market-1", "owner": "bot"}])
        assert book.status == "stale" and [trade async for trade in trades] == []


async def test_a_cancellation_that_comes_with_the_reply_is_not_lost(nats_url):
    async with publishing(nats_url, Source()), connect(nats_url) as client:
        connection = client._bus._client
        deliver = connection._request_sub_callback

        async def cancel_on_delivery(message):
            await deliver(message)
            finding.cancel()

        connection._request_sub_callback = cancel_on_delivery
        finding = asyncio.create_task(client.find("market-1"))
        await asyncio.wait([finding])
        assert finding.cancelled()


async def test_a_refused_follow_takes_back_the_others(nats_url):
    async with publishing(nats_url, Source()) as cluster, connect(nats_url) as client:
        with pytest.raises(RequestError, match="no market is called nope") as refusal:
            await client.follow("market-1", "nope")
        assert refusal.value.code == "unknown_market"
        await until(lambda: [body["market"] for body in cluster.asked(subjects.UNFOLLOW)] == ["market-1"])


async def test_a_series_goes_on_into_its_next_window_without_repeats(nats_url):
    first, second = (Source(number, group="btc", series="btc") for number in (1, 2))
    async with publishing(nats_url, first) as cluster, connect(nats_url) as client:
        feed = await client.follow("market-1", series="btc")
        tops, trades = feed.tops(), feed.trades()
        await next_where(tops, exact(first))
        cluster.sources.append(second)
        assert (await next_where(tops, exact(second))).slug == "market-2"
        await cluster.send(first, first.trade(1))
        await cluster.send(second, second.trade(2))
        assert [(await next_where(trades)).id for _ in range(2)] == ["1", "2"]


async def test_everything_that_is_carried(nats_url):
    sources = [Source(number) for number in (1, 2, 3)]
    async with publishing(nats_url, *sources) as cluster, connect(nats_url) as client:
        feed = await client.subscribe()
        assert [record.slug for record in feed.records] == ["market-1", "market-2", "market-3"]
        cluster.sources.append(Source(4))
        await until(lambda: sum(book.live and bool(book.record) for book in feed.held().values()) == 4)
        assert not cluster.asked(subjects.FOLLOW)


async def test_a_new_markets_first_state_has_its_names_and_a_silent_catalogue_stops_no_book(nats_url, monkeypatch):
    async with publishing(nats_url) as cluster, connect(nats_url) as client:
        feed = await client.subscribe()
        states = feed.books(every=True)
        await client.request(subjects.GET_MARKETS, None, MarketPage)  # the subscription precedes this
        cluster.sources.append(first := Source(1))
        await cluster.send(first, first.snapshot())
        assert (await next_where(states))["Yes"].token == first.yes
        monkeypatch.setattr(tracker, "FETCH_SECS", 0.2)
        cluster.ignored.add(subjects.GET_MARKET)
        cluster.sources.append(second := Source(2))
        assert (await next_where(states, exact(second))).record is None
        cluster.ignored.clear()
        await until(lambda: feed.held()[second.record.market].slug == "market-2")


async def test_markets_that_have_left_are_forgotten(nats_url, monkeypatch):
    monkeypatch.setattr(tracker, "FORGET_SECS", 0.2)
    kept, closed, dropped = sources = [Source(number) for number in (1, 2, 3)]
    async with publishing(nats_url, *sources) as cluster, connect(nats_url, heartbeat_secs=0.5) as client:
        feed = await client.subscribe()
        held = await until(lambda: len(feed.held()) == 3 and feed.held())
        cluster.sources = [kept]
        await cluster.send(closed, closed.status("closed"))
        await until(lambda: list(feed.held()) == [kept.record.market])
        assert [held[source.record.market].status for source in (closed, dropped)] == ["closed", "stale"]


@pytest.mark.parametrize("kind", ["books", "tops"])
async def test_silence_is_announced_as_stale(nats_url, kind):
    source = Source()
    async with publishing(nats_url, source) as cluster, connect(nats_url, heartbeat_secs=0.5) as client:
        stream = getattr(await client.subscribe("market-1"), kind)()
        await next_where(stream, exact(source))
        cluster.beating = False
        await next_where(stream, lambda book: book.status == "stale")
        cluster.beating = True
        await next_where(stream, exact(source))


async def test_a_blocked_program_sees_stale_books_until_it_has_caught_up(nats_url):
    source = Source()
    async with publishing(nats_url, source), connect(nats_url, heartbeat_secs=0.5) as client:
        book = await (await client.subscribe("market-1")).book()
        time.sleep(0.6)  # noqa: ASYNC251 (blocking the loop is the fault under test)
        book.replica.receive(source.status(), time.monotonic())  # the first message of the backlog
        assert book.status == "stale"
        await until(lambda: book.live)


async def test_survives_a_restart_of_nats_and_says_that_trades_may_be_missing():
    source = Source()
    with nats_server() as server:
        async with publishing(server.url, source) as cluster, connect(server.url) as client:
            feed = await client.follow("market-1")
            books, trades = feed.books(), feed.trades()
            await next_where(books, exact(source))
            server.kill()
            await next_where(books, lambda book: book.status == "stale")
            source.update(asks=[("0.55", "1")])
            server.start()
            await next_where(books, exact(source))
            await cluster.send(source, source.trade(1))
            assert await next_where(trades) == Gap("disconnected")
            assert (await next_where(trades)).price == Decimal("0.07")


async def test_a_subject_that_is_not_text_is_a_gap_and_no_silence(nats_url):
    source = Source()
    # With pings this rare, the library would not notice by itself that it has stopped reading.
    async with publishing(nats_url, source) as cluster, connect(nats_url, ping_interval=600) as client:
        feed = await client.subscribe()
        states, trades = feed.books(every=True), feed.trades()
        await next_where(states, exact(source))
        _, socket = await asyncio.open_connection("127.0.0.1", nats_url.rpartition(":")[2])
        socket.write(b'CONNECT {"verbose":false}\r\nPUB pm.v1.trade.g.\xff 0\r\n\r\n')
        assert (await next_where(trades)).reason == "unreadable"
        socket.close()
        await cluster.send(source, source.trade(1))
        assert (await next_where(trades)).id == "1"


async def test_listens_to_any_subject_until_the_stream_is_let_go(nc, nats_url):
    async with connect(nats_url) as client:
        for subject in ("", "mine.a b", "mine..a", "mine.", "mine.>.a", "mine.a*", "mine.a\r\n"):
            with pytest.raises(ValueError, match="not a subject"):
                client.listen(subject, int)
        before, stream = len(client._bus._keys), client.listen("mine.*.>", int)
        await until(lambda: client._bus.current)
        await client._bus.flush(30)
        for body in (b"no number", b"7"):
            await nc.publish("mine.a.b", body)
        assert await next_where(stream) == 7
        del stream
        await nc.publish("mine.a.b", b"8")
        await until(lambda: len(client._bus._keys) == before)


async def test_a_subscriber_that_stops_reading_harms_nobody_and_joins_again(tmp_path):
    (config := tmp_path / "nats.conf").write_text("write_deadline: '1s'")
    source, log = Source(), tmp_path / "nats.log"
    with nats_server("-c", str(config), "-l", str(log)) as server:
        async with publishing(server.url, source) as cluster, connect(server.url) as deaf, connect(server.url) as other:
            feeds = [await client.subscribe("market-1") for client in (deaf, other)]
            deaf_book, other_book = [await feed.book() for feed in feeds]
            deaf_trades, other_trades = (feed.trades() for feed in feeds)
            socket = deaf._bus._client._transport._io_writer.transport
            await until(lambda: deaf._bus.current and other._bus.current)
            socket.pause_reading()
            for size in range(1, 300):
                message = msgspec.json.encode(source.update(bids=[("0.3", str(size))])) + b" " * 60_000
                await cluster.nc.publish(subjects.book(source.record.group, source.record.market), message)
                if size % 20 == 0:
                    await until(lambda: other_book.seq == source.seq)
            await until(lambda: "Slow Consumer" in log.read_text())
            await cluster.send(source, source.trade(1))
            assert isinstance(await next_where(other_trades), Trade) and other_book.replica.gaps == 0
            socket.resume_reading()
            assert await next_where(deaf_trades) == Gap("disconnected")
            await until(lambda: exact(source)(deaf_book))


async def test_unread_streams_are_bounded_and_say_what_they_lost(nats_url):
    source = Source()
    async with publishing(nats_url, source) as cluster, connect(nats_url, heartbeat_secs=60) as client:
        feed = await client.subscribe("market-1")
        trades, witness = feed.trades(limit=3), feed.trades()
        book = await feed.book()
        latest, every = feed.books(), feed.books(every=True, limit=3)
        for number in range(1, 7):
            await cluster.send(source, source.update(bids=[("0.3", str(number))]))
            await cluster.send(source, source.trade(number))
        await next_where(witness, lambda trade: trade.id == "6")
        await until(lambda: book.seq == source.seq)
        await feed.close()
        assert [getattr(item, "id", item) async for item in trades] == ["1", "2", "3", Gap("overflow")]
        assert [each.seq async for each in latest] == [7]
        assert [(await anext(every)).seq for _ in range(3)] == [1, 2, 3]
        with pytest.raises(FellBehind):
            await anext(every)


async def test_the_clusters_gaps_and_new_records_reach_the_reader(nats_url):
    source = Source()
    market, finer = source.record.market, msgspec.structs.replace(source.record, tick_size="0.001")
    async with publishing(nats_url, source) as cluster, connect(nats_url) as client:
        feed = await client.subscribe("market-1")
        trades, lifecycle, book = feed.trades(), feed.lifecycle(), await feed.book()
        for fields in ({"type": "gap", "from_ms": 5, "to_ms": 9, "reason": "no leg"}, {"type": "tick_size"}):
            news = Lifecycle(source="sim", market=market, sent_us=0, record=finer, **fields)
            await cluster.nc.publish(subjects.lifecycle("event-1", market), msgspec.json.encode(news))
        assert await next_where(trades) == Gap("no leg", market, 5, 9)
        await next_where(lifecycle, lambda news: news.type == "tick_size")
        assert book.record.tick_size == "0.001"
        for junk in (b"\xff", b'{"type":"later"}'):
            await cluster.nc.publish(subjects.book("event-1", market), junk)
        await cluster.send(source, source.update(bids=[("0.3", "1")]))
        await until(lambda: exact(source)(book))


async def test_a_consumer_needs_only_to_subscribe_get_and_follow(tmp_path):
    (config := tmp_path / "nats.conf").write_text("""authorization { users = [
        {user: cluster, password: one}
        {user: bot, password: two, permissions: {
            publish: ["pm.v1.get.>", "pm.v1.ctl.follow", "pm.v1.ctl.unfollow"], subscribe: ["pm.v1.>", "_INBOX.>"]}}
    ]}""")
    with nats_server("-c", str(config)) as server:
        with pytest.raises(Unavailable, match="Authorization Violation") as failure:
            await connect(server.url.replace("//", "//bot:secret@"))
        assert "secret" not in str(failure.value)
        async with (
            publishing(server.url, Source(), user="cluster", password="one"),
            connect(server.url, user="bot", password="two") as client,
        ):
            assert (await (await client.follow("market-1")).book()).live
            with pytest.raises(PermissionError, match="recycle"):
                await client.request(subjects.RECYCLE, None, Recycling)


async def test_says_what_is_missing(nats_url):
    with pytest.raises(Unavailable, match="cannot connect to NATS at nats://127"):
        await connect(f"nats://127.0.0.1:{free_port()}")
    async with connect([f"nats://127.0.0.1:{free_port()}", nats_url], timeout=0.1) as client:
        with pytest.raises(Unavailable, match=r"nothing answers on pm\.v1\.ctl\.follow"):
            await client.follow("market-1")


async def test_paces_a_replay_sees_its_every_state_and_ends_with_it(nats_url):
    source, seen, acks = Source(), [], []

    async def bot(feed):
        async for book in feed.books():
            await asyncio.sleep(0.002)
            seen.append(book.seq)

    async def acknowledged(message):
        acks.append((msgspec.json.decode(message.data)["step"], seen[-1]))

    async with publishing(nats_url, source) as cluster, connect(nats_url, heartbeat_secs=60) as client:
        await cluster.nc.subscribe(replay.ACK, cb=acknowledged)
        reading = asyncio.create_task(bot(await client.follow("market-1")))
        for step in range(3):
            for _ in range(10 if step else 0):
                await cluster.send(source, source.update(bids=[("0.3", str(source.seq))]))
            clock = replay.ReplayClock(replay="r", step=step, at_us=step, speed=None, wants_ack=True)
            await cluster.nc.publish(replay.CLOCK, msgspec.json.encode(clock))
            await until(lambda step=step: len(acks) > step)
        end = replay.ReplayEnd(replay="r", at_us=2, messages=20, complete=True, reason="done")
        await cluster.nc.publish(replay.END, msgspec.json.encode(end))
        await asyncio.wait_for(reading, 30)
        assert acks == [(0, 1), (1, 11), (2, 21)] and seen == list(range(1, 22))
        assert client.replay_end == end and client.now_us == 2
