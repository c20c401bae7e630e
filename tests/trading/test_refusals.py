from types import SimpleNamespace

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


def test_rejected_orders_and_failed_conversions_are_counted_and_cancelled_orders_are_not():
    refusals, ended = RefusalLog(), {"account": "maker", "detail": None, "updated_us": 1}
    for state, reason in ("rejected", "would_cross"), ("cancelled", "requested"):
        order = SimpleNamespace(**ended, state=state, reason=reason)
        refusals.note_update(SimpleNamespace(order=order, fill=None, conversion=None))
    merge = SimpleNamespace(**ended, state="failed", reason="reverted", kind="merge")
    refusals.note_update(SimpleNamespace(order=None, fill=None, conversion=merge))
    noted = [(each.kind, each.request, each.code) for each in refusals.latest("maker")]
    assert noted == [("rejected", "merge", "reverted"), ("rejected", "order", "would_cross")]
