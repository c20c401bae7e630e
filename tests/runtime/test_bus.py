import asyncio
import contextlib
import itertools
import json
import os
import time

import nats
import pytest

from polybus.runtime.bus import requests
from polybus.runtime.bus.connection import Bus
from polybus.runtime.bus.requests import parse_request, serve
from polybus.wire.recycle import RecycleRequest
from tests.support.servers import nats_server
from tests.support.settings import make_settings
from tests.support.waiting import until


@contextlib.asynccontextmanager
async def running_bus(*urls):
    bus = Bus(make_settings({"nats_url": list(urls)}).nats_options("test"))
    task = asyncio.create_task(bus.run())
    yield bus
    task.cancel()
    await asyncio.wait([task])


async def test_it_outlasts_any_outage_and_never_sends_what_was_published_during_one(monkeypatch, caplog):
    monkeypatch.setattr("polybus.runtime.bus.connection.RETRY_SECS", 0.001)
    heard, dials = [], []
    with nats_server() as server:
        async with running_bus(server.url) as bus:
            bus.subscribe("ticks", lambda subject, payload, reply: heard.append(payload))
            await bus.connected()
            monkeypatch.setattr(
                "polybus.runtime.bus.connection.log.sparingly", lambda message, **_: dials.append(message)
            )
            server.kill()
            await until(lambda: dials.count("waiting for NATS") > 100)  # the library gives up after 60
            bus.publish("ticks", b"old")
            server.start()
            await bus.connected()
            bus.publish("ticks", b"new")
            await until(lambda: heard)
    assert heard == [b"new"] and bus.dropped["disconnected"] == 1 and bus.connections == 2


async def test_reconnecting_with_messages_unsent_leaves_no_task_behind(nats_url):
    async with running_bus(nats_url) as bus:
        bus.subscribe("ticks", lambda subject, payload, reply: None)
        await bus.connected()
        tasks = len(asyncio.all_tasks())
        for _ in range(3):
            bus.publish("ticks", b"unsent")
            await asyncio.sleep(0)
            bus.reconnect()
            await bus.connected()
        await until(lambda: len(asyncio.all_tasks()) == tasks)


async def test_it_finds_the_server_that_is_up(nats_url):
    async with running_bus("nats://127.0.0.1:9", nats_url) as bus:
        await until(lambda: bus.connection)


async def test_an_internal_message_of_5_mib_arrives_whole_and_a_public_one_is_counted(nats_url):
    heard, payload = [], os.urandom(5 * 2**20)
    async with running_bus(nats_url) as bus:
        bus.subscribe(">", lambda subject, payload, reply: heard.append(payload))
        await bus.connected()
        bus.publish("pm.v1.book.a.b", payload)
        bus.publish("polybus.feed.1", payload)
        await until(lambda: heard)
    assert heard == [payload] and bus.dropped["too_large"] == 1


@pytest.fixture
async def answering(nats_url):
    async def answer(subject, payload):
        shard = parse_request(payload, RecycleRequest).shard
        return {"type": "echo", "padding": "x" * (shard or 0)}

    async with running_bus(nats_url) as bus:
        serve(bus, "ask", answer)
        await bus.connected()
        await bus.flush(30)
        yield


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"", None),
        (b'{"shard": 1, "unknown": true}', "bad_request"),
        (b'{"shard": "one"}', "bad_request"),
        (b"\xff", "bad_request"),
        pytest.param(b'{"x":' + b"[" * 16_000, "bad_request", id="nested"),
        pytest.param(b" " * 20_000, "bad_request", id="large"),
        (b'{"shard": 2000000}', "over_limit"),
    ],
)
async def test_every_request_gets_an_answer_or_a_reason(answering, nc, body, code):
    assert json.loads((await nc.request("ask", body, timeout=30)).data).get("code") == code


async def test_a_flood_of_requests_is_refused(answering, nc, monkeypatch):
    monkeypatch.setattr(requests, "MAX_IN_FLIGHT", 0)
    assert json.loads((await nc.request("ask", b"", timeout=30)).data)["code"] == "over_limit"


async def test_a_reply_cannot_be_steered_onto_one_of_our_subjects(answering, nats_url):
    nc = await nats.connect(nats_url, no_echo=True)
    everything = await nc.subscribe(">")
    for reply in ("pm.v1.ctl.halt", "pm.v1.book.a.b", "pm.v1.health", "polybus.resync", "mine"):
        await nc.publish("ask", b"", reply=reply)
    assert (await everything.next_msg(30)).subject == "mine"
    await nc.close()


async def test_what_is_published_after_subscribing_is_heard_in_order_and_nothing_after_unsubscribing(nats_url):
    heard = []
    async with running_bus(nats_url) as bus:
        await bus.connected()
        for subject in ("a", "b", "c"):
            last = bus.subscribe(subject, lambda subject, payload, reply: heard.append(int(payload)))
        for number in range(3000):
            bus.publish("ab"[number % 2], b"%d" % number + b" " * 500)
        bus.publish("c", b"-1")
        bus.unsubscribe(last)
        bus.publish("a", b"3000")
        await until(lambda: 3000 in heard)
    assert heard == list(range(3001))


async def test_a_handler_that_raises_or_a_subject_that_is_not_text_does_not_make_it_deaf(nats_url):
    heard = []
    async with running_bus(nats_url) as bus:
        bus.subscribe("ask.*", lambda subject, payload, reply: heard.append((subject, reply, int(payload))))
        await bus.connected()
        await bus.flush(30)
        _, writer = await asyncio.open_connection(*nats_url.removeprefix("nats://").split(":"))
        writer.write(b"CONNECT {}\r\nPUB ask.a 1\r\nx\r\nPUB ask.\xff \xfe 1\r\n1\r\nPUB ask.b r 1\r\n2\r\n")
        await until(lambda: len(heard) == 2)
        writer.close()
    assert heard == [("ask.\ufffd", "\udcfe", 1), ("ask.b", "r", 2)] and bus.dropped["unhandled"] == 1
    assert not requests.may_reply_to(heard[0][1])


async def test_reconnecting_discards_the_rest_of_what_was_read(nats_url):
    heard = []

    def hear(subject, payload, reply):
        heard.append(payload)
        if payload == b"first":
            bus.reconnect()

    async with running_bus(nats_url) as bus:
        bus.subscribe("ticks", hear, lambda reason: heard.append("lost"))
        await bus.connected()
        for payload in (b"first", b"old", b"old"):
            bus.publish("ticks", payload)
        await until(lambda: bus.connection == 2)
        bus.publish("ticks", b"new")
        await until(lambda: b"new" in heard)
    assert heard == [b"first", "lost", b"new"]


@pytest.mark.parametrize("subject", ["", "a b", "a\tb", "a\rb", "a\nPUB b 0", "a\udc80", "a\x00", "a\x1b[2J"])
def test_text_with_a_space_or_anything_unprintable_is_no_subject(subject):
    with pytest.raises(ValueError, match="not a subject"):
        Bus(make_settings().nats_options("test")).subscribe(subject, print)


async def test_a_flood_past_the_limit_is_dropped_with_its_connection():
    with nats_server() as server:
        bus, heard = Bus(make_settings({"nats_url": server.url}).nats_options("test"), most_per_sec=10), []
        bus.subscribe("ask", lambda subject, payload, reply: heard.append(payload))
        task = asyncio.create_task(bus.run())
        await bus.connected()
        for _ in range(1000):
            bus.publish("ask", b"")
        await until(lambda: bus.connections == 2)
        bus.publish("ask", b"later")
        await until(lambda: b"later" in heard)
        assert bus.dropped["flood"] and len(heard) < 1000
        task.cancel()


@pytest.mark.parametrize("call", ["dial", "request", "flush"])
async def test_a_cancellation_at_any_turn_of_the_loop_is_raised(nats_url, call):
    async with running_bus(nats_url) as bus:
        bus.subscribe("echo", lambda subject, payload, reply: bus.publish(reply, payload))
        await bus.connected()
        for turns in itertools.count():
            task = asyncio.create_task(bus.request("echo") if call == "request" else getattr(bus, call)())
            for _ in range(turns):
                await asyncio.sleep(0)
                time.sleep(0.002)  # noqa: ASYNC251  so that the server's answers take few turns
            if not task.cancel():
                break
            await asyncio.wait([task])
            assert task.cancelled(), turns
        if call == "dial":
            await task.result().close()


async def test_messages_that_are_told_to_wait_leave_later_and_in_order(nats_url):
    heard = []
    async with running_bus(nats_url) as bus:
        bus.subscribe("news", lambda subject, payload, reply: heard.append(payload))
        await bus.connected()
        await bus.flush()
        await asyncio.sleep(0)
        bus.send_after(0.05)
        bus.publish("news", b"1")
        await asyncio.sleep(0)
        bus.publish("news", b"2")
        assert bus.queued_bytes == 2 * len(b"PUB news 1\r\n1\r\n")
        await until(lambda: heard == [b"1", b"2"])
