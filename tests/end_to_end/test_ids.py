"""A `v2` market, whose id Gamma and the socket spell differently, through the whole cluster."""

import contextlib

from polybus.client import connect
from polybus.recording import Recording, RecordingError
from polybus.wire import subjects
from polybus.wire.books import Snapshot
from tests.support.cluster import FEED, Cluster
from tests.support.waiting import until

SETTINGS = {"sim.markets": 2, "sim.neg_risk_events": 0, "sim.v2_every": 1, "sim.series": [], "sim.rate": 20}


async def test_it_goes_live_and_is_found_under_either_spelling(tmp_path):
    with Cluster(tmp_path, SETTINGS) as cluster:
        recorder = cluster.start("recorder")
        await until(lambda: cluster.http_url(recorder))
        for name in FEED:
            cluster.start(name)
        async with connect(cluster.values["nats_url"], timeout=60) as client:
            market = (await (await client.subscribe()).book(timeout=60)).market
            assert (len(market), market[-2:]) == (66, "00")
            spellings = market, market[:-2], market.upper()
            for name in spellings:
                assert (await client.request(f"{subjects.GET_BOOK}.{name}", None, Snapshot)).market == market
                assert (await (await client.follow(name)).book(name)).market == market
            await until(lambda: has_recorded(tmp_path / "recordings", market))
        recorder.terminate()
        await until(lambda: recorder.poll() is not None)
        for name in spellings:
            Recording(tmp_path / "recordings").require([name])
            assert snapshots(tmp_path / "recordings", name) == {market}


def snapshots(folder, name):
    messages = Recording(folder, warn=lambda cut: None).messages(only=[name])
    return {each.market for _, each in messages if isinstance(each, Snapshot)}


def has_recorded(folder, market):
    with contextlib.suppress(RecordingError):
        return snapshots(folder, market)
