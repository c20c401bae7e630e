import asyncio
import json
import time

import pytest

from polybus.client import Gap, RequestError, connect
from polybus.recording import RecordingError
from polybus.recording.format import Line
from polybus.replay.player import STEP_MESSAGES, Player, ReplayError, ReplayPace
from polybus.wire import replay, subjects
from polybus.wire.books import Snapshot, Top
from polybus.wire.orders import GET_LEDGER, LedgerReport
from tests.recording.harness import START_US, RecorderHarness, write_lines
from tests.support.markets import make_market
from tests.support.servers import nats_server
from tests.support.settings import make_settings
from tests.support.waiting import until

LOSSLESS = ReplayPace(None, lossless=True, consumers=1)
CRAWL = ReplayPace(speed=1e-6)
UPDATES = 1500


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    """Market 1 changes throughout, with one recorder's gap. Market 2 enters late."""
    harness = RecorderHarness(tmp_path_factory.mktemp("recording"))
    worker = harness.add(make_market(1))
    for number in range(UPDATES):
        update = worker.update([("0.4", str(number + 100))])
        if number != 1000:
            harness.hear(update)
        harness.answer()
        if number % 100 == 0:
            harness.hear(worker.trade())
    harness.add(make_market(2))
    harness.stop()
    return harness


def start(url, harness, pacing, at=None, listen_secs=0.05):
    recording = harness.read()
    settings = make_settings({"nats_url": url, "heartbeat_secs": 1})
    player = Player(settings, recording, recording.seek(at, source=replay.SOURCE), pacing)
    return player, asyncio.create_task(player.run(listen_secs))


async def overhear(nc):
    heard = []

    async def note(message):
        if message.data and not message.reply:
            heard.append((message.subject, json.loads(message.data)))

    await nc.subscribe("pm.v1.>", cb=note)
    await nc.flush()
    return heard


def of_type(heard, kind):
    return [body for _, body in heard if body["type"] == kind]


async def interrupt(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_slow_bot_of_the_client_library_misses_nothing(nats_url, harness):
    _, task = start(nats_url, harness, LOSSLESS)
    async with connect(nats_url) as client:
        feed = await client.follow("https://polymarket.com/event/event-1/market-1?tid=1", "market-2")
        books, trades = feed.books(every=True, limit=2 * STEP_MESSAGES), feed.trades()

        async def read_slowly():
            states = []
            async for book in books:
                states.append(book)
                if len(states) % 500 == 0:
                    await asyncio.sleep(0.2)
            return states

        async def read(stream):
            return [item async for item in stream]

        states, trades = await asyncio.gather(read_slowly(), read(trades))
        assert client.replay_end.complete
    await task
    first, second = harness.workers.values()
    live = [book for book in states if book.live and book.slug == "market-1"]
    assert [book.seq for book in live] == [seq for seq in range(1, UPDATES + 2) if seq != 1002]
    assert all(book.replica.snapshot().books == first.states[1, book.seq].books for book in live)
    assert {book.source for book in states} == {"replay"}
    assert [book.status for book in states if book.market == second.record.market] == ["live", "stale"]
    assert [isinstance(trade, Gap) for trade in trades] == [False] * 11 + [True] + [False] * 4


async def test_lossless_waits_for_every_consumer_at_every_step(nc, nats_url, harness):
    heard = await overhear(nc)
    _, task = start(nats_url, harness, ReplayPace(None, lossless=True, consumers=2))

    async def ack(step, *consumers):
        def repeats():
            return [clock for clock in of_type(heard, "clock") if clock["step"] == step and clock["wants_ack"]]

        before = len(repeats())
        await until(lambda: len(repeats()) >= before + 2)
        for consumer in consumers:
            body = {"type": "ack", "replay": repeats()[0]["replay"], "step": step, "consumer": consumer}
            await nc.publish(replay.ACK, json.dumps(body).encode())

    await ack(0, "one", "one")
    await ack(0)
    assert not of_type(heard, "update")
    await ack(0, "two")
    await ack(1, "one", "stranger")
    await ack(1)
    assert 0 < len(of_type(heard, "update")) <= STEP_MESSAGES
    assert of_type(heard, "clock")[-1]["step"] == 1
    await interrupt(task)
    [end] = await until(lambda: of_type(heard, "end"))
    assert (end["complete"], of_type(heard, "top")[-1]["status"]) == (False, "stale")


async def test_it_keeps_the_recorded_times_and_is_no_faster_than_asked(nc, nats_url, harness):
    heard = await overhear(nc)
    began = time.monotonic()
    player, task = start(nats_url, harness, ReplayPace(speed=10), at="+10s")
    await task
    assert time.monotonic() - began > 0.5
    [end] = await until(lambda: of_type(heard, "end"))
    assert (end["complete"], end["at_us"], end["messages"]) == (True, harness.clock.us, player.messages)
    assert heard[-1][1] == end
    assert {body["source"] for _, body in heard} == {"replay"}
    assert {body["record"]["source"] for _, body in heard if "record" in body} == {"replay"}
    states = next(iter(harness.workers.values())).states
    assert all(update["sent_us"] == states[1, update["seq"]].sent_us for update in of_type(heard, "update"))
    assert of_type(heard, "snapshot")[0]["seq"] + 1 == of_type(heard, "update")[0]["seq"] > 900
    clocks = [clock["at_us"] for clock in of_type(heard, "clock")]
    assert clocks == sorted(clocks)
    assert clocks[0] == START_US + 10**7


async def test_it_answers_requests_and_keeps_books_live_while_standing_still(nc, nats_url, harness):
    heard = await overhear(nc)
    _, task = start(nats_url, harness, CRAWL, at="+1.005s")
    first, second = (worker.record.market for worker in harness.workers.values())
    async with connect(nats_url) as client:
        book = await client.request(f"{subjects.GET_BOOK}.{first}", None, Snapshot)
        top = await client.request(f"{subjects.GET_TOP}.{first}", None, Top)
        assert (book.source, book.books[0].bids, top.books[0].bid) == ("replay", [("0.4", "197")], ("0.4", "197"))
        assert [row.record.slug async for row in client.markets()] == ["market-1"]
        assert (await client.find("201")).source == "replay"
        assert (await client.request(GET_LEDGER, None, LedgerReport)).realised == "0"
        for asking, code in [
            (client.find("nothing"), "unknown_market"),
            (client.request(f"{subjects.GET_SERIES}.nothing", None, Top), "unknown_market"),
            (client.request(subjects.GET_MARKET, {}, Top), "bad_request"),
            (client.request(f"{subjects.GET_BOOK}.{second}", None, Snapshot), "not_subscribed"),
        ]:
            with pytest.raises(RequestError) as caught:
                await asking
            assert caught.value.code == code
    await until(lambda: len(of_type(heard, "status")) >= 2 and len(of_type(heard, "top")) >= 3)
    assert {(body["seq"], body["status"]) for body in of_type(heard, "status")} == {(book.seq, "live")}
    await interrupt(task)


@pytest.mark.parametrize(
    ("subject", "body", "problem"),
    [
        ("polybus.report.trader", {}, "live cluster .* trader"),
        ("polybus.beat.worker", {}, "live cluster .* worker"),
        (subjects.HEALTH, {"type": "health", "source": "venue"}, "live cluster"),
        (replay.CLOCK, {"replay": "other", "step": 0, "at_us": 0, "speed": 1}, "another replay"),
    ],
)
async def test_it_publishes_nothing_where_a_feed_runs(nc, nats_url, harness, subject, body, problem):
    watching = await nc.subscribe(">")
    _, task = start(nats_url, harness, ReplayPace(None), listen_secs=0.5)
    sent = 0
    while not task.done():
        await nc.publish(subject, json.dumps(body).encode())
        sent += 1
        await asyncio.sleep(0.01)
    with pytest.raises(ReplayError, match=problem):
        await task
    await nc.flush()
    await nc.flush()
    assert watching.pending_msgs == sent


async def test_it_stops_when_a_cluster_starts_but_not_for_a_gateway(nc, nats_url, harness):
    heard = await overhear(nc)
    _, task = start(nats_url, harness, CRAWL)
    await until(lambda: heard)
    await nc.publish("polybus.report.gateway", b"{}")
    before = len(heard)
    await until(lambda: len(of_type(heard[before:], "clock")) >= 2)
    await nc.publish("polybus.report.ingestor", b"{}")
    with pytest.raises(ReplayError, match="ingestor"):
        await task


async def test_losing_nats_is_a_failure(harness):
    with nats_server() as server:
        player, task = start(server.url, harness, CRAWL)
        await until(lambda: player.messages)
    with pytest.raises(ReplayError, match="connection to NATS was lost"):
        await task


async def test_damage_ends_the_replay_as_incomplete(nc, nats_url, tmp_path):
    harness = RecorderHarness(tmp_path)
    harness.stop()
    write_lines(harness.paths[0], Line(START_US + 1), Line(START_US + 2), b"not a line")
    heard = await overhear(nc)
    with pytest.raises(RecordingError):
        await start(nats_url, harness, ReplayPace(None))[1]
    [end] = await until(lambda: of_type(heard, "end"))
    assert not end["complete"]
    assert "line 4" in end["reason"]
