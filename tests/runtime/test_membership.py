from polybus.runtime.cluster.membership import ACTIVE, GONE, JOINING, Beat, Roster


def run(rosters, start, end):
    """Everyone hears everyone, every half second."""
    for step in range(int(start * 2), int(end * 2) + 1):
        now = step / 2
        for beat in [roster.beat(now) for roster in rosters]:
            for roster in rosters:
                roster.hear(beat, now)
        for roster in rosters:
            roster.advance()


def test_a_member_listens_for_a_time_out_before_it_counts():
    roster = Roster("a")
    run([roster], 0, 1.5)
    assert roster.state == JOINING and not roster.members()
    run([roster], 2, 2)
    assert roster.state == ACTIVE and roster.members() == {"a"}


def test_the_longest_active_member_leads_until_it_falls_silent():
    old, new = Roster("z"), Roster("a")
    run([old], 0, 2)
    run([old, new], 2.5, 5)
    assert (old.is_leader(), new.is_leader()) == (True, False)
    run([new], 5.5, 6.5)
    assert not new.is_leader()
    run([new], 7, 7)
    assert new.is_leader() and old.lapsed(7)


def test_a_stall_of_our_own_is_not_blamed_on_a_peer():
    us, peer = Roster("a"), Roster("b")
    run([us, peer], 0, 2.5)
    run([us], 3, 3)
    us.advance()
    assert us.members() == {"a", "b"}


def test_a_beat_of_ours_that_comes_back_after_a_pause_renews_nothing():
    roster = Roster("a")
    run([roster], 0, 2)
    roster.hear(roster.beat(9), 9)
    assert roster.lapsed(9)


def test_a_farewell_takes_effect_at_once_and_epochs_pass_every_peers():
    us, peer = Roster("a"), Roster("b")
    run([us, peer], 0, 2)
    us.hear(Beat("b", GONE, 0, 1, epoch=500), 2)
    assert us.members() == {"a"} and us.new_epoch(now_us=100) == 501
