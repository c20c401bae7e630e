"""Whatever reaches the recorder, in any order, its reader opens all that it wrote and shows no wrong book as live."""

import random

import pytest

from polybus.book import Book
from polybus.recorder.archive import Archive
from polybus.recorder.rotation import Rotation
from polybus.recorder.writer import LineBuffer, Writer
from polybus.recording import Recording, VenueEvent
from polybus.recording.export import export
from polybus.recording.file import FileReader
from polybus.runtime.messages import feed
from polybus.wire.books import Snapshot, TradeMessage, Update
from polybus.wire.market import Lifecycle
from tests.recording.harness import START_US, ScriptedWorker, encode
from tests.support.markets import make_market
from tests.support.settings import make_settings


class RunningClock:
    """Each reading is later than the last, as on a real one, until the time of day is set back."""

    def __init__(self):
        self.us, self.secs = START_US, 0.0

    def now(self):
        return self.secs

    def wall_us(self):
        self.us += 3
        return self.us

    def advance(self, secs):
        self.secs += secs
        self.us += round(secs * 1e6)


class Run:
    def __init__(self, folder, seed):
        self.rng, self.clock = random.Random(seed), RunningClock()
        values = {"directory": folder, "min_free_mb": 0, "rotate_secs": 20}
        self.settings = make_settings({f"recorder.{key}": value for key, value in values.items()})
        self.workers = [ScriptedWorker(make_market(number), self.clock) for number in (1, 2, 3)]
        self.delayed, self.trades, self.events, self.lowest_epoch = [], [], 0, 10_000
        for worker in self.workers:
            worker.epoch = self.lowest_epoch

    async def start(self):
        self.archive, buffer = Archive(self.settings.recorder), LineBuffer(self.clock)
        self.writer = Writer(buffer, self.clock, 5)
        self.rotation = Rotation(self.settings, self.archive, buffer, self.writer, self.clock)
        await self.rotation.flush()

    async def stop(self, *, killed):
        await self.rotation.flush(last=not killed)
        await self.rotation.pruning
        self.archive.release()

    def deliver(self, worker, message):
        handlers = {TradeMessage: self.writer.on_trade, Lifecycle: self.writer.on_lifecycle}
        handlers.get(type(message), self.writer.on_book)(worker.subject(message), encode(message))
        self.trades += [message.id] if isinstance(message, TradeMessage) else []

    def publish(self):
        rng, worker = self.rng, self.rng.choice(self.workers)
        makers = [
            *[lambda: worker.update([(f"0.{rng.randint(1, 5)}", str(rng.randrange(3)))])] * 6,
            *[worker.snapshot, worker.trade, lambda: worker.status("live")] * 2,
            lambda: worker.status(rng.choice(["suspect", "stale", "closed"])),
            lambda: worker.news(rng.choice(["subscribed", "gap", "dropped", "resolved"])),
            worker.fail_over,
        ]
        message = rng.choice(makers)()
        for _ in range(rng.choices([0, 1, 2], [1, 12, 1])[0]):
            if rng.random() < 0.1:
                self.delayed.append((worker, message))
            else:
                self.deliver(worker, message)

    def send_batch(self):
        records = []
        for worker in self.rng.choices(self.workers, k=3):
            record = self.rng.choice([worker.record, worker.record, make_market(9, tick_size="0")])
            books = feed.Books(record.market, 0, 1, record, [b"{}"], [], False, False, None)
            records.append(self.rng.choice([books, feed.Change(record.market, 0, 1, True, 1, None, b'\xff\n"')]))
        self.writer.on_feed(
            "polybus.feed.0", feed.encode(feed.Batch("ingestor", self.rng.randrange(3), 1, 0, 0, records))
        )
        self.events += len(records)

    def answer(self):
        for worker in self.workers:
            self.writer.take_record(worker.record)
            if worker.seq and (track := self.writer.tracks.get(worker.record.market)):
                track.reply(worker.current(), self.clock.now())

    def restart_cluster(self):
        self.clock.advance(self.rng.choice([0, 2, 6]))
        self.clock.us -= self.rng.choice([0, 10**6, 600 * 10**6])
        self.lowest_epoch -= 100
        for worker in self.workers:
            worker.epoch, worker.seq, worker.state = self.lowest_epoch, 0, "live"

    async def step(self):
        rng = self.rng
        self.clock.advance(rng.choices([0.001, 0.3, 6], [60, 30, 1])[0])
        actions = {
            self.publish: 60,
            self.send_batch: 8,
            self.answer: 6,
            self.writer.tick: 8,
            lambda: self.delayed and self.deliver(*self.delayed.pop(rng.randrange(len(self.delayed)))): 6,
            lambda: self.writer.lose_all("bus", "away"): 1,
            self.restart_cluster: 1,
        }
        rng.choices(list(actions), list(actions.values()))[0]()
        if rng.random() < 0.05:
            await self.rotation.flush()
        if rng.random() < 0.01:
            await self.stop(killed=rng.random() < 0.5)
            await self.start()


@pytest.mark.parametrize("seed", range(40))
async def test_the_reader_opens_whatever_the_recorder_writes(tmp_path, seed):
    run = Run(tmp_path, seed)
    await run.start()
    for _ in range(500):
        await run.step()
    await run.stop(killed=False)

    for path in tmp_path.glob("*.zst"):
        times = [line.at_us for line in FileReader(path).lines()]
        assert times == sorted(times)
    recording = Recording(tmp_path, warn=lambda text: None)
    times, messages = zip(*recording.messages(), strict=True)
    assert list(times) == sorted(times)
    assert sorted(each.id for each in messages if isinstance(each, TradeMessage)) == sorted(run.trades)
    assert sum(isinstance(each, VenueEvent) for each in messages) == run.events
    states, books, live = {worker.record.market: worker.states for worker in run.workers}, {}, 0
    for message in messages:
        if isinstance(message, Snapshot):
            books[message.market] = {levels.token: Book() for levels in message.books}
        if isinstance(message, Snapshot | Update):
            for levels in message.books:
                books[message.market][levels.token].apply(levels)
            held = [book.levels(token) for token, book in books[message.market].items()]
            assert held == states[message.market][message.epoch, message.seq].books
            live += message.status == "live"
    assert live > 10
    tables = "levels", "tops", "trades", "markets", "market_versions", "gaps"
    assert all(export(recording, tmp_path / "out", "csv", tables).values())
