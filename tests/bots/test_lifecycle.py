from polybus.bots.lifecycle import MAX_CRASHES, STABLE_SECS, Lifecycle


def end(lifecycle, ending, uptime_secs=1):
    """Returns how long it waits before the next start, in steps of half a second."""
    lifecycle.launched()
    lifecycle.ended(ending, "why", uptime_secs, now=0)
    return next((steps / 2 for steps in range(100) if lifecycle.is_due(steps / 2)), None)


def test_crashes_back_off_and_a_loop_of_them_fails():
    bot = Lifecycle()
    assert [end(bot, "crashed") for _ in range(MAX_CRASHES)] == [0.5, 1, 2, 4, None]
    assert (bot.state, bot.restarts, bot.error) == ("failed", 4, "why")
    bot.start()
    assert (end(bot, "crashed"), bot.restarts) == (0.5, 0)


def test_a_long_run_ends_the_series():
    bot = Lifecycle()
    assert [end(bot, "crashed", secs) for secs in (1, 1, 1, 1, STABLE_SECS, 1)] == [0.5, 1, 2, 4, 0.5, 1]


def test_outages_never_fail_a_bot_and_do_not_count_as_crashes():
    bot = Lifecycle()
    assert [end(bot, "cluster_away") for _ in range(100)][-1] == 5
    assert end(bot, "crashed") == 0.5


def test_a_bad_file_and_a_return_are_not_tried_again():
    bad, done = Lifecycle(), Lifecycle()
    assert (end(bad, "unusable"), bad.state, bad.lasting_state) == (None, "failed", None)
    assert (end(done, "finished"), done.lasting_state, done.error) == (None, "finished", None)


def test_what_another_leader_was_told_holds():
    bot = Lifecycle()
    bot.restore("stopped")
    assert not bot.is_due(0)
    bot.restore(None)
    assert bot.is_due(0)
