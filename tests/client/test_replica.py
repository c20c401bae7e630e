import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from polybus.client.replica import MAX_HELD, Replica
from tests.client.publisher import Source


@pytest.fixture
def source():
    return Source()


@pytest.fixture
def replica(source):
    replica = Replica(5)
    assert replica.reply(source.snapshot(), 0)
    return replica


def test_joins_with_what_came_before_and_after_the_reply(source):
    accepted = []
    replica = Replica(5, accepted.append)
    early = source.update(bids=[("0.41", "1")])
    reply = source.snapshot()
    late = source.update(bids=[("0.41", "0"), ("0.39", "2.01")])
    assert not replica.receive(early, 0) and not replica.receive(late, 0)
    assert (replica.status, replica.needs_snapshot) == ("stale", True)
    assert replica.reply(reply, 0)
    assert replica.status == "live" and source.matches(replica.books)
    assert accepted == [reply, late]
    assert replica.snapshot().books == source.snapshot().books


def test_skips_updates_that_the_reply_overtook(source):
    replica = Replica(5)
    added, removed = source.update(bids=[("0.41", "1")]), source.update(bids=[("0.41", "0")])
    replica.reply(source.snapshot(), 0)
    assert not replica.receive(added, 0) and not replica.receive(removed, 0)
    assert replica.status == "live" and source.matches(replica.books)


@pytest.mark.parametrize("then", [Source.update, Source.status])
def test_a_lost_update_is_noticed_at_the_next_message(source, replica, then):
    source.update(bids=[("0.41", "1")])
    assert replica.receive(then(source), 1)
    assert (replica.status, replica.needs_snapshot, replica.gaps) == ("stale", True, 1)
    replica.reply(source.snapshot(), 1)
    assert replica.status == "live" and source.matches(replica.books)


def test_silence_turns_it_stale_and_heartbeats_do_not(source, replica):
    assert not replica.receive(source.status(), 4)
    assert not replica.tick(9) and replica.status == "live"
    assert replica.tick(9.1) and replica.status == "stale" and replica.needs_snapshot


def test_a_closed_market_stays_closed(source, replica):
    assert replica.receive(source.status("closed"), 1)
    assert not replica.tick(100)
    assert (replica.status, replica.needs_snapshot) == ("closed", False)


def test_a_smaller_epoch_is_ignored_and_is_no_heartbeat(source, replica):
    old = copy.deepcopy(source)
    source.epoch, source.seq = 8, 0
    assert replica.receive(source.status("stale"), 1) and replica.status == "stale"
    assert not replica.reply(old.snapshot(), 2) and not replica.receive(old.update(), 2)
    source.seq, source.state = 1, "live"
    assert replica.receive(source.snapshot(), 3) and replica.status == "live"
    replica.receive(old.status(), 7)
    assert replica.tick(8.5) and replica.status == "stale"


def test_a_status_sent_before_the_reply_does_not_revive_the_book(source):
    replica, before = Replica(5), source.status("live")
    source.state = "stale"
    replica.reply(source.snapshot(), 0)
    replica.receive(before, 0)
    assert replica.status == "stale"
    replica.receive(source.status("live"), 0)
    assert replica.status == "live"


def test_a_warning_that_overtook_the_reply_stands(source):
    replica, reply = Replica(5), source.snapshot()
    replica.receive(source.status("suspect"), 0)
    replica.reply(reply, 0)
    assert replica.status == "suspect"


def test_holding_too_much_costs_another_snapshot_and_nothing_else(source):
    replica, reply = Replica(5), source.snapshot()
    for size in range(1, MAX_HELD + 2):
        replica.receive(source.update(bids=[("0.3", str(size))]), 0)
    replica.reply(reply, 0)
    assert replica.status == "stale" and replica.needs_snapshot
    replica.reply(source.snapshot(), 0)
    assert replica.status == "live" and source.matches(replica.books)


def test_a_second_replay_may_start_earlier(source):
    replica, first = Replica(5), source.snapshot()
    source.epoch += 1
    later = source.snapshot()
    first.source = later.source = "replay"
    replica.receive(later, 0)
    replica.tick(6)
    assert replica.receive(first, 7) and (replica.epoch, replica.status) == (7, "live")


def replayed(message):
    message.source = "replay"
    return message


def test_a_second_replay_that_follows_at_once_does_not_keep_the_first_ones_book_live(source):
    replica, again = Replica(5), copy.deepcopy(source)
    source.update(bids=[("0.41", "1")])
    replica.receive(replayed(source.snapshot()), 0)
    replica.receive(replayed(again.status()), 4)
    assert replica.tick(6) and replica.status == "stale"
    assert replica.reply(replayed(again.snapshot()), 6) and replica.status == "live" and again.matches(replica.books)


def test_a_clusters_book_takes_nothing_from_a_replay_and_waits_for_the_cluster(source, replica):
    recorded = copy.deepcopy(source)
    for message in recorded.status(), recorded.update(bids=[("0.41", "1")]), recorded.snapshot():
        assert not replica.receive(replayed(message), 4)
    assert replica.source == "sim" and source.matches(replica.books)
    assert replica.tick(6) and not replica.reply(replayed(recorded.snapshot()), 6) and replica.status == "stale"
    assert replica.reply(source.snapshot(), 7) and replica.status == "live"


def test_a_replays_book_gives_way_to_a_cluster_through_a_snapshot(source):
    replica = Replica(5)
    replica.receive(replayed(source.snapshot()), 0)
    assert replica.receive(source.update(bids=[("0.41", "1")]), 1) and replica.status == "stale"
    assert replica.reply(source.snapshot(), 1) and (replica.source, replica.status) == ("sim", "live")
    assert source.matches(replica.books)


ACTIONS = ["update", "update", "lost", "status", "epoch", "ask", "answer", "deliver", "deliver", "disconnect"]


@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 3)), max_size=80))
def test_a_live_book_is_always_a_true_state_and_never_goes_back(steps):
    source, replica, subject, replies = Source(), Replica(5), [], []
    truth, newest = {}, (0, 0)
    for action, number in steps:
        if action in ("update", "lost"):
            update = source.update(bids=[(f"0.3{number + 1}", str(source.seq % 3))])
            subject += [update] if action == "update" else []
        elif action == "status":
            subject.append(source.status())
        elif action == "epoch":
            source.epoch, source.seq = source.epoch + 1, 1
            subject += [source.snapshot()] if number else []
        elif action == "ask":
            replies.append(source.snapshot())
        elif action == "answer" and replies:
            replica.reply(replies.pop(number % len(replies)), 0)
        elif action == "deliver" and subject:
            replica.receive(subject.pop(0), 0)
        elif action == "disconnect":
            replica.lose()
        truth[source.epoch, source.seq] = source.snapshot().books
        if replica.status == "live":
            assert replica.snapshot().books == truth[replica.epoch, replica.seq]
            assert (replica.epoch, replica.seq) >= newest
            newest = replica.epoch, replica.seq
    for message in [*subject, source.status()]:
        replica.receive(message, 0)
    replica.reply(source.snapshot(), 0)
    assert replica.status == "live" and source.matches(replica.books)


def test_a_cluster_that_restarts_with_an_earlier_clock_is_followed_once_the_old_one_is_silent(source, replica):
    source.epoch, source.seq = source.epoch - 1, 1
    assert not replica.receive(source.snapshot(), 1)
    replica.tick(5.5)
    replica.receive(source.status(), 6)
    assert replica.needs_snapshot and replica.reply(source.snapshot(), 6)
    assert (replica.status, replica.epoch) == ("live", source.epoch)
