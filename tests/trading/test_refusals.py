from polybus.trader.metrics import RefusalLogger
from polybus.trading.refusals import MAX_CAUSES, MAX_DETAIL_LENGTH, MAX_LATEST, RefusalLog


def test_causes_and_details_are_bounded_and_no_refusal_goes_uncounted():
    refusals = RefusalLog()
    for number in range(100):
        refusals.note("maker", "rejected", "order", f"code{number}", "\x1b" + "x" * 5000, number)
    counts, latest = refusals.counts("maker"), refusals.latest("maker")
    assert (len(counts), counts[0].code, sum(each.count for each in counts)) == (MAX_CAUSES + 1, "other", 100)
    assert (len(latest), latest[0].code, len(latest[0].detail)) == (MAX_LATEST, "code99", MAX_DETAIL_LENGTH)
    assert latest[0].detail.isprintable()
    refusals.forget("maker")
    assert refusals.counts() == refusals.latest("maker") == []


def test_each_cause_is_logged_once_a_minute(caplog):
    refusals = RefusalLog()
    refusals.on_refusal = RefusalLogger().write
    for secs in range(61):
        refusals.note("maker", "refused", "order", "daily_loss", "", secs * 10**6)
    refusals.note("maker", "refused", "merge", "halted", "", 61 * 10**6)
    logged = [(record.fields["code"], record.fields["times"]) for record in caplog.records]
    assert logged == [("daily_loss", 1), ("daily_loss", 61), ("halted", 1)]
