import random

import pytest

from polybus.client import Replica
from polybus.recording import Gap, VenueEvent
from polybus.recording.format import Line
from polybus.runtime.messages import feed
from polybus.wire.books import BookMessage, Snapshot, Status, Top, TradeMessage, Update
from polybus.wire.market import Market
from tests.recording.harness import RecorderHarness, ScriptedWorker, encode
from tests.support.markets import make_market


@pytest.fixture
def harness(tmp_path):
    return RecorderHarness(tmp_path)


def outline(harness):
    messages = harness.messages(BookMessage | Gap)
    return [m.reason if isinstance(m, Gap) else (type(m).__name__, m.seq, m.status) for m in messages]


def test_messages_come_back_as_they_were_sent_without_heartbeats(harness):
    worker = harness.add(make_market())
    sent = [worker.update(bids=[("0.41", "2.01")]), worker.trade(), worker.status("suspect"), worker.status("live")]
    harness.hear(*sent, worker.status(), worker.status())
    harness.stop()
    assert harness.messages(BookMessage | TradeMessage)[1:] == sent
    assert not harness.warnings


def test_a_missed_update_is_a_gap_and_is_repaired(harness):
    worker = harness.add(make_market())
    missed = worker.update(bids=[("0.5", "1")])
    harness.hear(worker.update(bids=[("0.3", "1")]))
    reply = worker.current()
    harness.hear(worker.update(bids=[("0.2", "1")]))
    harness.reply(reply)
    harness.stop()
    assert outline(harness) == [
        ("Snapshot", 1, "live"),
        ("Status", 1, "stale"),
        "the recorder missed a message",
        ("Snapshot", 3, "live"),
        ("Update", 4, "live"),
    ]
    [gap] = harness.messages(Gap)
    assert gap.origin == "recorder"
    assert gap.from_ms <= missed.event_ms <= gap.to_ms
    assert gap.from_us <= missed.sent_us <= gap.to_us


@pytest.mark.parametrize("tell", ["status", "snapshot", "closed"])
def test_any_later_message_reveals_a_missed_update(harness, tell):
    worker = harness.add(make_market())
    worker.update(bids=[("0.5", "1")])
    harness.hear(worker.status("closed") if tell == "closed" else getattr(worker, tell)())
    harness.stop()
    assert [gap.reason for gap in harness.messages(Gap)] == ["the recorder missed a message"]


@pytest.mark.parametrize("timer_first", [True, False])
def test_a_stall_of_the_recorder_is_a_gap_even_if_its_backlog_is_whole(harness, timer_first):
    worker = harness.add(make_market())
    harness.clock.advance(1)
    backlog = worker.update(bids=[("0.5", "1")])
    harness.clock.advance(60)
    if timer_first:
        harness.writer.tick()
    harness.hear(backlog)
    harness.answer()
    harness.hear(worker.update(bids=[("0.3", "1")]))
    harness.stop()
    [gap] = harness.messages(Gap)
    assert gap.from_us <= backlog.sent_us <= gap.to_us
    statuses = [harness.read().book_at("market-1", at).status for at in ("+2s", "+60s", gap.to_us)]
    assert statuses == ["stale", "stale", "live"]


def test_a_failover_is_the_feeds_gap_and_not_the_recorders(harness):
    worker = harness.add(make_market())
    old = worker.status()
    harness.hear(worker.fail_over(), worker.status(), old)
    assert not harness.writer.joining()
    worker.state = "live"
    harness.hear(worker.news("gap", from_ms=5, to_ms=9, reason="failover"), worker.snapshot(), old)
    harness.stop()
    assert outline(harness) == [("Snapshot", 1, "live"), ("Status", 0, "stale"), "failover", ("Snapshot", 1, "live")]
    assert [(gap.origin, gap.from_ms, gap.to_ms) for gap in harness.messages(Gap)] == [("feed", 5, 9)]


def test_silence_is_a_loss_unless_the_market_has_ended(harness):
    silent, dropped, closed = (harness.add(make_market(number)) for number in (1, 2, 3))
    harness.hear(dropped.news("dropped"), dropped.status("stale"), closed.status("closed"))
    harness.clock.advance(5.1)
    harness.writer.tick()
    harness.stop()
    assert not harness.writer.tracks
    assert [(gap.record.market, gap.to_ms) for gap in harness.messages(Gap)] == [(silent.record.market, None)]
    assert {top.market: top.status for top in harness.messages(Top)}[silent.record.market] == "stale"


def test_a_lost_connection_is_a_gap_even_if_no_book_changed(harness):
    worker = harness.add(make_market())
    harness.writer.lose_all("bus", "away")
    worker.news("tick_size", {"tick_size": "0.001"})
    harness.answer()
    harness.stop()
    assert outline(harness) == [("Snapshot", 1, "live"), ("Status", 1, "stale"), "away", "away", ("Status", 1, "live")]
    assert [record.tick_size for record in harness.messages(Market)] == ["0.01", "0.001"]


def test_books_are_recorded_while_the_catalogue_is_away(harness):
    record = make_market()
    worker = harness.workers[record.market] = ScriptedWorker(record, harness.clock)
    harness.hear(worker.snapshot(), worker.update(bids=[("0.5", "1")]))
    harness.answer()
    harness.stop()
    assert [(each.group, each.slug) for each in harness.messages(Market)] == [("event-1", ""), ("event-1", "market-1")]
    assert harness.messages(Snapshot, only=["market-1"])[0].books == worker.current().books


@pytest.mark.parametrize("payload", [b"", b"{", b"[" * 100_000, b'{"type":"trade"}', "price"], ids=range(5))
def test_a_message_that_cannot_be_read_spoils_nothing_else(harness, payload):
    first, second = harness.add(make_market(1)), harness.add(make_market(2))
    trade = first.trade(price="=1+1")
    for handler in ("on_book", "on_health", "on_lifecycle", "on_trade"):
        getattr(harness.writer, handler)(first.subject(trade), encode(trade) if payload == "price" else payload)
    harness.hear(update := second.update(bids=[("0.5", "1")]))
    harness.stop()
    assert harness.messages(Update | TradeMessage) == [update]
    assert [gap.record.slug for gap in harness.messages(Gap)] == ["market-1"]


def test_venue_events_keep_their_bytes_and_show_their_own_losses(tmp_path):
    harness = RecorderHarness(tmp_path, groups=("event-1",))
    wanted, other = make_market(1), make_market(2)
    raw = '{ "price":\n"0.50", "note": "\\u00e9 é" }'

    def hear(seq, *items):
        harness.writer.on_feed(
            "polybus.feed.3", feed.encode(feed.Batch("ingestor", seq, seq - 1, 0, feed.EVERY_PARTITION, list(items)))
        )

    hear(
        7,
        *(
            feed.Books(
                m.market, 0, 1, m, [b"book"], [feed.Change(m.market, 0, 1, True, 1, None, b"again")], False, False, None
            )
            for m in (wanted, other)
        ),
    )
    hear(
        8,
        feed.Change(wanted.market, 0, 2, True, 1, None, raw.encode()),
        feed.Change(other.market, 0, 2, True, 1, None, b"{}"),
    )
    hear(10)
    harness.stop()
    assert harness.messages(VenueEvent) == [
        VenueEvent(wanted.market, "opening", 1, "book"),
        VenueEvent(wanted.market, "catch_up", 1, "again"),
        VenueEvent(wanted.market, "change", 2, raw),
    ]
    assert [gap.origin for gap in harness.messages(Gap)] == ["venue_events"]


def test_time_never_goes_back_with_the_clock(harness):
    worker = harness.add(make_market())
    harness.clock.advance(-60)
    harness.hear(worker.trade())
    harness.buffer.write(Line(harness.buffer.now_us()))
    harness.stop()
    times = [at_us for at_us, _ in harness.read().messages()]
    assert times == sorted(times)


def misbehave(harness, rng, workers):
    """One step of a feed that loses messages, fails over, and is recorded by a recorder that restarts."""
    worker, roll = rng.choice(workers), rng.random()
    if roll < 0.02:
        rng.choice([harness.stop, harness.kill])()
        worker.trade()
        harness.clock.advance(rng.uniform(0.1, 3))
        harness.start()
    elif roll < 0.06:
        harness.rotate()
    elif roll < 0.08:
        harness.hear(worker.fail_over())
    elif roll < 0.2:
        harness.answer()
    elif not worker.seq:
        worker.state = "live"
        harness.hear(worker.snapshot())
    elif roll < 0.3:
        harness.hear(worker.status(rng.choice(["live", "live", "suspect", "stale"])))
    else:
        update = worker.update(bids=[(f"0.{rng.randint(1, 4)}", str(rng.randint(0, 3)))], outcome=rng.randint(0, 1))
        if roll < 0.93:
            harness.hear(update, after=0.2)
        else:
            harness.hear(worker.status(), after=0.2)
    harness.writer.tick()


@pytest.mark.parametrize("seed", range(40))
def test_whatever_goes_wrong_every_state_is_right_or_lies_in_a_gap(harness, seed):
    rng = random.Random(seed)
    workers = [harness.add(make_market(number)) for number in (1, 2)]
    for _ in range(200):
        misbehave(harness, rng, workers)
    for worker in workers:
        worker.state = "live"
        harness.hear(worker.snapshot())
    harness.stop()

    replicas, seen = {worker.record.market: Replica() for worker in workers}, set()
    for message in harness.messages(Snapshot | Update | Status):
        replica = replicas[message.market]
        replica.receive(message, 0)
        assert replica.status == message.status
        if replica.status != "stale":
            truth = harness.workers[message.market].states[message.epoch, message.seq]
            assert replica.snapshot().books == truth.books
        seen.add((message.market, message.epoch, message.seq))
    gaps = harness.messages(Gap)
    for market, worker in harness.workers.items():
        assert replicas[market].snapshot().books == worker.current().books
        own = [gap for gap in gaps if gap.record and gap.record.market == market]
        for key, state in worker.states.items():
            assert (market, *key) in seen or any(gap.from_us <= state.sent_us <= gap.to_us for gap in own)
    for path in harness.paths:
        assert not any("skips" in m.reason for _, m in harness.read(path).messages() if isinstance(m, Gap))
