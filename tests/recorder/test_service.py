"""The recorder on a real bus, beside a scripted worker."""

import asyncio
import contextlib
import json

import aiohttp
import nats
from msgspec.structs import asdict

from polybus.recorder.service import run
from polybus.recording import Gap, Recording, RecordingError, VenueEvent
from polybus.runtime.messages import feed
from polybus.runtime.ports import SystemClock
from polybus.wire import subjects
from polybus.wire.books import Snapshot, Update
from polybus.wire.catalogue import MarketReply
from polybus.wire.market import Market
from tests.recording.harness import ScriptedWorker, encode
from tests.support.cluster import running
from tests.support.markets import make_market
from tests.support.servers import nats_server
from tests.support.settings import make_settings
from tests.support.waiting import until


class WallClock:
    us = property(lambda self: SystemClock.wall_us())


@contextlib.asynccontextmanager
async def publishing(url, *workers):
    nc = await nats.connect(url, reconnect_time_wait=0.05, max_reconnect_attempts=-1)
    by_id = {worker.record.market: worker for worker in workers}

    async def book(message):
        await message.respond(encode(by_id[message.subject.rpartition(".")[2]].current()))

    async def record(message):
        await message.respond(encode(MarketReply(**asdict(by_id[json.loads(message.data)["market"]].record))))

    interested = set()

    async def interest(message):
        interested.add(feed.decode_interest(message.data).member)

    async def change():
        for seq in range(10**9):
            for worker in workers:
                update = worker.update([("0.3", str(seq))])
                await nc.publish(worker.subject(update), encode(update))
            changes = [feed.Change(market, 0, 1, True, 1, None, b"{}") for market in by_id]
            batch = feed.encode(feed.Batch("ingestor", seq, seq - 1, 0, feed.EVERY_PARTITION, changes))
            for member in list(interested):
                await nc.publish(f"{feed.SUBJECT}.{member}", batch)
            await asyncio.sleep(0.02)

    await nc.subscribe(f"{subjects.GET_BOOK}.*", cb=book)
    await nc.subscribe(subjects.GET_MARKET, cb=record)
    await nc.subscribe(feed.INTEREST, cb=interest)
    task = asyncio.create_task(change())
    try:
        yield nc
    finally:
        task.cancel()
        await nc.close()


def recorded(folder, kind):
    try:
        return [m for _, m in Recording(folder, warn=lambda text: None).messages() if isinstance(m, kind)]
    except RecordingError:
        return []


def settings_for(url, folder, **values):
    values = {"directory": folder, "min_free_mb": 1} | values
    return make_settings({"nats_url": url} | {f"recorder.{key}": value for key, value in values.items()})


async def test_it_joins_chosen_groups_and_shows_the_time_that_nats_was_away(tmp_path):
    wanted, other = (ScriptedWorker(make_market(number), WallClock()) for number in (1, 2))
    with nats_server() as server:
        settings = settings_for(server.url, tmp_path, groups=["event-1"])
        async with publishing(server.url, wanted, other), running("recorder", settings, run):
            await until(lambda: recorded(tmp_path, Update))
            server.kill()
            server.start()
            await until(lambda: len(recorded(tmp_path, Snapshot)) >= 2)
    assert {m.market for m in recorded(tmp_path, Market | Update | VenueEvent)} == {wanted.record.market}
    assert recorded(tmp_path, Market)[-1] == wanted.record
    assert all(m.books == wanted.states[1, m.seq].books for m in recorded(tmp_path, Snapshot))
    assert "the recorder lost its connection to NATS" in {gap.reason for gap in recorded(tmp_path, Gap)}


async def test_the_briefest_cut_is_a_gap_and_venue_events_can_be_left_out(nats_url, tmp_path):
    worker = ScriptedWorker(make_market(), WallClock())
    settings = settings_for(nats_url, tmp_path, venue_events=False)
    async with publishing(nats_url, worker), running("recorder", settings, run) as service:
        await until(lambda: recorded(tmp_path, Update))
        service.bus.reconnect()
        await until(
            lambda: [gap for gap in recorded(tmp_path, Gap) if "lost its connection" in gap.reason and gap.to_ms]
        )
    assert not recorded(tmp_path, VenueEvent)


async def test_books_that_will_be_deleted_before_their_age_are_an_alert(nc, nats_url, tmp_path):
    reports = await nc.subscribe("polybus.report.recorder")
    settings = settings_for(nats_url, tmp_path, max_total_gb=10e-6)
    async with publishing(nats_url, ScriptedWorker(make_market(), WallClock())), running("recorder", settings, run):
        async with asyncio.timeout(60):
            while b"of recorder.max_total_gb" not in (await reports.next_msg(30)).data:
                pass


async def test_a_full_disk_alerts_and_the_recorder_stays_up(nc, nats_url, tmp_path):
    reports = await nc.subscribe("polybus.report.recorder")
    async with running("recorder", settings_for(nats_url, tmp_path, min_free_mb=1e12), run) as service:
        report = json.loads((await reports.next_msg(30)).data)
        while not report["alerts"]:
            report = json.loads((await reports.next_msg(30)).data)
        async with aiohttp.ClientSession(service.http_url) as http:
            assert "polybus_recorder_writing 0.0" in await (await http.get("/metrics")).text()
            assert [(await http.get(path)).status for path in ("/healthz", "/readyz", "/stats")] == [200, 503, 200]
    assert report["alerts"][0].startswith("nothing is being recorded")
