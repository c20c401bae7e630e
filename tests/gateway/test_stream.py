import asyncio
import json

import pytest
from aiohttp import WSCloseCode, WSMsgType
from nats.errors import NoRespondersError

from polybus.gateway import stream
from polybus.wire import replay, subjects
from polybus.wire.replay import ReplayClock, ReplayEnd
from tests.client.publisher import Source
from tests.gateway.harness import frame_where, gateway
from tests.support.waiting import until


def depth_is(status):
    return lambda frame: frame["sections"].get("depth", {}).get("status") == status


async def has_subscriber(harness, subject):
    """NATS itself says so: a request to a subject that nobody hears is refused."""
    try:
        await harness.publisher.nc.request(subject, b"{}", timeout=0.1)
    except NoRespondersError:
        return False
    except TimeoutError:
        return True


async def test_without_history_it_subscribes_only_to_what_a_page_shows(monkeypatch):
    monkeypatch.setattr(stream, "LINGER_SECS", 0)
    one, two = Source(1), Source(2)
    names = [
        subjects.top("g", "m"),
        subjects.trade("g", "m"),
        *(subjects.book("g", s.record.market) for s in (one, two)),
    ]

    async def hears(*expected):
        async def so():
            return await asyncio.gather(*(has_subscriber(harness, name) for name in names)) == list(expected)

        await until(so)

    async with gateway(one, two, values={"gateway.keep_history": False}) as harness:
        await hears(False, False, False, False)
        assert harness.publisher.requests == []
        for _ in range(2):
            async with harness.stream() as socket:
                await frame_where(socket, lambda frame: frame["quotes"])
                await hears(True, True, False, False)
                await frame_where(socket, depth_is("live"), market=one.record.market)
                await frame_where(socket, depth_is("live"), market=two.record.market)
                await hears(True, True, False, True)
            await hears(False, False, False, False)
        assert {subject for subject, _ in harness.publisher.requests if not subject.startswith("pm.v1.get.")} == set()


async def test_a_lost_update_is_mended_from_a_snapshot():
    source = Source()
    async with gateway(source) as harness, harness.stream() as socket:
        market = source.record.market
        await frame_where(socket, depth_is("live"), market=market)
        source.update(bids=[("0.41", "1")])
        await harness.publisher.send(source, source.update(bids=[("0.42", "2")]))
        frame = await frame_where(socket, lambda f: f["sections"].get("depth", {}).get("seq") == 3, market=market)
        assert frame["sections"]["depth"]["books"][0]["bids"]["levels"] == [["0.42", "2"], ["0.41", "1"], ["0.4", "10"]]


async def test_a_page_that_stops_asking_is_cut_off_and_the_others_go_on():
    async with gateway(Source(), values={"gateway.slow_client_secs": 2}) as harness, harness.stream() as quick:
        async with harness.stream() as slow:
            await slow.send_json({"stamp": 1})
            await frame_where(quick, lambda _: harness.metric("slow_browsers_total"))
            assert [message.type async for message in slow] == [WSMsgType.TEXT]
        await frame_where(quick, lambda _: harness.metric("browsers") == 1)


async def test_a_page_that_asks_and_never_reads_is_cut_off_too():
    sources = [Source(number, question="?" * 400_000) for number in (1, 2)]
    async with gateway(*sources, values={"gateway.slow_client_secs": 2}) as harness, harness.stream() as quick:

        async def ask_for_large_frames():
            while True:
                for source in sources:
                    await deaf.send_json({"stamp": 1, "market": source.record.market})
                    await asyncio.sleep(0.15)  # longer than a refresh, so that each frame is of the other market

        deaf = await harness.stream()  # nothing reads its messages, so its buffers fill and it stops reading its socket
        asking = asyncio.create_task(ask_for_large_frames())
        await frame_where(quick, lambda _: harness.metric("slow_browsers_total"))
        asking.cancel()
        await asyncio.gather(asking, return_exceptions=True)
        await frame_where(quick, lambda _: harness.metric("browsers") == 1 and harness.metric("viewed_markets") == 0)


async def test_one_page_too_many_is_told_why():
    async with (
        gateway(values={"gateway.max_browsers": 1}) as harness,
        harness.stream() as first,
        harness.stream() as second,
    ):
        close = await second.receive()
        assert close.data == WSCloseCode.TRY_AGAIN_LATER and "gateway.max_browsers" in close.extra
        await frame_where(first, lambda frame: frame["stamp"] == 1)


@pytest.mark.parametrize(
    ("messages", "code"),
    [
        (["[" * 5000], WSCloseCode.POLICY_VIOLATION),
        ([json.dumps({"stamp": 1, "market": "a.>"})], WSCloseCode.POLICY_VIOLATION),
        (['{"stamp": 1}'] * 1000, WSCloseCode.POLICY_VIOLATION),
        ([" " * 9000], WSCloseCode.MESSAGE_TOO_BIG),
    ],
    ids=["nested", "wildcard", "flood", "large"],
)
async def test_a_bad_message_ends_the_connection(messages, code):
    async with gateway() as harness, harness.stream() as socket:
        for message in messages:
            await socket.send_str(message)
        async for _ in socket:
            pass
        assert socket.close_code == code
        await until(lambda: harness.metric('refused_total{reason="message"}') == 1 and harness.metric("browsers") == 0)


async def test_it_shows_replays_from_any_time_without_pacing_them():
    source = Source()

    def bid_is(price):
        return lambda frame: any(quote[1:3] == ["live", [price, "1"]] for quote in frame["quotes"])

    async with gateway(source) as harness, harness.stream() as socket:
        acks = await harness.publisher.nc.subscribe(replay.ACK)
        await frame_where(socket, lambda frame: frame["quotes"])
        for run, epoch, price in (("first", 6, "0.5"), ("earlier", 5, "0.51")):
            source.update(bids=[(price, "1")])
            source.epoch = epoch
            await harness.publish(replay.CLOCK, ReplayClock(replay=run, step=0, at_us=10**6, speed=2, wants_ack=True))
            await frame_where(socket, bid_is(price))
            await harness.publish(
                replay.END, ReplayEnd(replay=run, at_us=2 * 10**6, messages=1, complete=True, reason="")
            )
            await frame_where(socket, lambda frame: frame["sections"].get("now_ms") == 2000)
        assert acks.pending_msgs == 0
