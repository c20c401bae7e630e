"""A simulated run with faults, recorded and replayed by the real processes."""

import asyncio
import csv
import json
import subprocess
import sys
import time
from collections import defaultdict

import aiohttp
import nats
import pytest

from polybus.book import Book
from polybus.recording import Gap, Recording, RecordingError, VenueEvent
from polybus.wire.books import Snapshot, TradeMessage, Update
from tests.support.cluster import FEED, Cluster
from tests.support.servers import nats_server
from tests.support.waiting import until

MARKETS = 10
SETTINGS = {
    "sim.markets": MARKETS,
    "sim.rate": 100,
    "sim.depth": 5,
    "sim.series": [],
    "connection_pool.num_shards": 1,
    "discovery.top_interval_secs": 2,  # the cut loses the news of the new market
    "recorder.rotate_secs": 2,
    "recorder.min_free_mb": 1,
}


class Witness:
    """All that a plain subscriber hears."""

    def __init__(self):
        self.messages, self.states, self.books, self.status = [], {}, defaultdict(dict), {}

    async def hear(self, message):
        kind = message.subject.split(".")[2]
        if kind in ("get", "ctl"):
            return
        body = json.loads(message.data)
        self.messages.append((kind, body))
        if kind == "book":
            self._apply(body)

    def of(self, kind, type_=None):
        return [body for each, body in self.messages if each == kind and type_ in (None, body["type"])]

    def unlabelled(self, kind, type_=None):
        return [body | {"source": None} for body in self.of(kind, type_)]

    def _apply(self, body):
        market = body["market"]
        self.status[market] = body["status"]
        for levels in body.get("books", ()):
            if body["type"] == "snapshot":
                self.books[market][levels["token"]] = Book()
            book = self.books[market][levels["token"]]
            for side, change in ("bids", book.set_bid), ("asks", book.set_ask):
                for price, size in levels[side]:
                    change(price, size)
        if "books" in body:
            self.states[market, body["epoch"], body["seq"]] = body["event_ms"], self.depth(market)

    def depth(self, market):
        return {token: (dict(book.bids), dict(book.asks)) for token, book in self.books[market].items()}


async def watch(url):
    witness, connection = Witness(), await nats.connect(url)
    await connection.subscribe("pm.v1.>", cb=witness.hear)
    await connection.flush()
    return witness, connection


async def live_through_faults(cluster, witness, http):
    async def sim(action, **arguments):
        response = await http.post(f"/sim/{action}", json=arguments)
        assert response.status == 200
        return await response.json()

    async def settled():
        truth = await (await http.get("/sim/books")).json()
        return all(
            witness.status.get(market) == "live"
            and witness.depth(market) == {t: (dict(b["bids"]), dict(b["asks"])) for t, b in state["books"].items()}
            for market, state in truth.items()
        )

    async def until_recorded(kind, enough, what):
        async def look():
            await asyncio.sleep(0.2)  # each look reads everything
            try:
                recording = Recording(cluster.folder / "recordings", warn=lambda text: None)
                return enough([message for _, message in recording.messages() if isinstance(message, kind)])
            except RecordingError:
                return False

        await until(look, what=what)

    def all_repaired(gaps):
        return {gap.record.market for gap in gaps if gap.origin == "recorder" and gap.to_ms} == witness.books.keys()

    def level_with_the_feed(books):
        return {m.market: (m.epoch, m.seq) for m in books} == {key[0]: key[1:] for key in witness.states}

    async def trade():
        asked_us = time.time_ns() // 1000  # the witness may not yet have heard all of the earlier ones
        await sim("trade", market=next(iter(witness.books)))
        return (await until(lambda: [each for each in witness.of("trade") if each["recv_us"] > asked_us]))[0]

    recorder = cluster.start("recorder")
    cluster.start(*FEED)
    await until_recorded(Snapshot, lambda books: len({book.market for book in books}) == MARKETS, "the first books")
    refused = asyncio.create_task(cluster.command("replay"))
    await sim("inject", kind="lose", count=4)
    await sim("inject", kind="hostile_market")
    await sim("inject", kind="cut")
    await until_recorded(Gap, lambda gaps: any(gap.origin == "feed" for gap in gaps), "the feed's gap")
    await sim("plant", kind="no_basket", secs=600)
    await until(lambda: witness.of("arb", "opened"))
    await until_recorded(Snapshot, lambda books: len({book.market for book in books}) > MARKETS, "the new market")
    kept = await trade()
    await until_recorded(TradeMessage, lambda trades: kept["id"] in {each.id for each in trades}, "a trade")

    recorder.kill()
    recorder.wait()
    lost = await trade()
    recorder = cluster.start("recorder")
    await until_recorded(Gap, all_repaired, "the repairs")
    await sim("heal")
    await sim("pause")
    await until(settled)
    await until_recorded(Snapshot | Update, level_with_the_feed, "the last changes")
    recorder.terminate()
    assert await asyncio.to_thread(recorder.wait) == 0
    return {"kept": kept, "lost": lost, "refused": await refused, "log": cluster.logs(recorder)}


async def replay(cluster, speed):
    with nats_server() as server:
        witness, connection = await watch(server.url)
        argv = [sys.executable, "-m", "polybus.cli", "replay", "--speed", speed, "--json"]
        options = {"env": cluster.environ({"nats_url": server.url}), "cwd": cluster.folder, "capture_output": True}
        witness.process = await asyncio.to_thread(subprocess.run, argv, **options, text=True, timeout=90)
        assert witness.process.returncode == 0, witness.process.stderr
        await until(lambda: witness.of("replay", "end"))
        await connection.close()
    return witness


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    async def perform(cluster):
        with cluster:
            live, connection = await watch(cluster.nats.url)
            async with aiohttp.ClientSession(cluster.sim_url) as http:
                facts = await live_through_faults(cluster, live, http)
            await connection.close()
        exporting = cluster.command("export", "--format", "csv")
        fast, paced, exported = await asyncio.gather(replay(cluster, "max"), replay(cluster, "20"), exporting)
        return facts | {"live": live, "fast": fast, "paced": paced, "exported": exported, "folder": cluster.folder}

    return asyncio.run(perform(Cluster(tmp_path_factory.mktemp("cluster"), SETTINGS)))


def in_a_gap(witness, market, event_ms):
    gaps = [gap for gap in witness.of("market", "gap") if gap["market"] == market]
    return any(gap["from_ms"] <= event_ms <= (gap["to_ms"] or 2**53) for gap in gaps)


def test_the_books_are_the_same_and_every_missing_state_lies_in_a_gap(run):
    live, replayed = run["live"], run["fast"]
    assert len(replayed.states) > 100
    assert all(state == live.states[key] for key, state in replayed.states.items())
    assert {market: replayed.depth(market) for market in live.books} == {m: live.depth(m) for m in live.books}
    first = {}
    for key in replayed.states:
        first.setdefault(key[0], key)
    missing = [key for key in live.states.keys() - replayed.states.keys() if key > first[key[0]]]
    assert missing
    assert all(in_a_gap(replayed, key[0], live.states[key][0]) for key in missing)


def test_the_trades_are_the_same_and_every_missing_one_lies_in_a_gap(run):
    live, replayed = run["live"].unlabelled("trade"), run["fast"].unlabelled("trade")
    assert replayed == [trade for trade in live if trade in replayed]
    missing = [trade for trade in live[live.index(replayed[0]) :] if trade not in replayed]
    assert run["lost"]["id"] in {trade["id"] for trade in missing}
    assert run["kept"]["id"] in {trade["id"] for trade in replayed}
    assert all(in_a_gap(run["fast"], trade["market"], trade["event_ms"]) for trade in missing)


def test_derived_tops_are_those_that_the_worker_published(run):
    def tops(witness):
        return {(top["market"], top["epoch"], top["seq"]): top["books"] for top in witness.of("top")}

    live, replayed = tops(run["live"]), tops(run["fast"])
    updates = {(update["market"], update["epoch"], update["seq"]) for update in run["fast"].of("book", "update")}
    moved = {key for key in live.keys() & updates if live[key] != live[max(k for k in live if k < key)]}
    assert moved
    assert all(replayed[key] == live[key] for key in moved)


def test_the_feeds_own_gaps_and_the_venues_bytes_are_kept(run):
    def spans(witness):
        return {(gap["market"], gap["from_ms"], gap["to_ms"], gap["sent_us"]) for gap in witness.of("market", "gap")}

    assert spans(run["live"]) & spans(run["fast"])
    recording = Recording(run["folder"] / "recordings", warn=lambda text: None)
    events = [json.loads(m.raw) for _, m in recording.messages() if isinstance(m, VenueEvent)]
    assert {event["event_type"] for event in events} == {"book", "price_change"}


def test_every_replay_trades_alike(run):
    fast, paced = run["fast"], run["paced"]
    assert fast.of("arb", "opened")
    assert fast.of("order")
    assert (fast.of("arb"), fast.of("order")) == (paced.of("arb"), paced.of("order"))
    assert json.loads(fast.process.stdout) == json.loads(paced.process.stdout)
    assert {body["source"] for _, body in fast.messages} == {"replay"}


def test_the_commands_say_what_matters(run):
    assert run["refused"].returncode == 1
    assert "a live cluster runs on this bus" in run["refused"].stderr
    assert "replay" not in {body["source"] for _, body in run["live"].messages}
    assert "is cut at" in run["fast"].process.stderr
    assert any("deleted oldest first" in line["message"] for line in run["log"])


def test_a_hostile_market_stays_text_in_the_export(run):
    assert run["exported"].returncode == 0
    with (run["folder"] / "export/markets.csv").open(newline="", encoding="utf-8") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert any(r"\x1b" in cell for cell in cells)
    assert all(cell.isprintable() and not cell.startswith(tuple("=+-@")) for cell in cells)
