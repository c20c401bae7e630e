from decimal import Decimal
from types import SimpleNamespace

from polybus.history.profit import Totals
from polybus.notify import problems
from polybus.notify.outbox import MAX_LINES, Outbox
from polybus.notify.problems import Problem
from polybus.notify.text import inert, summary_lines
from polybus.notify.tracker import ProblemTracker
from polybus.wire.accounts import Block, RefusalCount
from polybus.wire.bots import Bots, BotStatus


def texts(blocks=(), refusals=(), low_wallet=None, now_us=0):
    ledger = SimpleNamespace(blocks=blocks, refusals=refusals, low_wallet=low_wallet)
    tracker = ProblemTracker({})
    return [each.text for now in (0, 100) for each in tracker.observe(problems.of_trading(ledger, now_us), now)[0]]


def test_a_halt_of_both_modes_is_one_event_and_a_shortfall_another():
    halts = [Block(mode=mode, code="halted", cause="lunch", remedy="resume") for mode in ("live", "paper")]
    shortfall = Block(mode="live", code="halted", cause="$5 is missing", remedy="reconcile")
    assert texts([*halts, shortfall]) == [
        "Trading is halted: lunch (resume)",
        "Live trading is halted: $5 is missing (reconcile)",
    ]


def test_a_blocked_market_a_low_wallet_and_a_recent_limit_are_events():
    blocked = Block(mode="live", code="unknown_order", cause="unknown", remedy="settle", market="0x1")
    assert texts([blocked], low_wallet="$1") == [
        "The wallet is too low to trade: $1",
        "0x1 is blocked: unknown (settle)",
    ]
    counts = [RefusalCount(account="a", kind="refused", code=code, count=1, last_us=0) for code in ("total_limit", "x")]
    assert len(texts(refusals=counts)) == 1
    assert texts(refusals=counts, now_us=601 * 10**6) == []


def test_a_problem_that_comes_and_goes_begins_once_and_ends_once():
    stale, tracker = Problem("key", "stale", "live", begin_after_secs=3, end_after_secs=3), ProblemTracker({})
    changes = {now: tracker.observe([stale] if mark == "x" else [], now) for now, mark in enumerate("xx.xxxx..x.....")}
    assert {now: each for now, each in changes.items() if any(each)} == {6: ([stale], []), 13: ([], [stale])}


def test_a_bot_that_fails_is_not_said_to_have_stopped_crashing():
    tracker = ProblemTracker({})

    def observe(state, secs):
        reply = Bots(bots=[BotStatus(name="a", state=state, error="boom", error_us=0)], sent_us=secs * 10**6)
        changes = tracker.observe(problems.of_bots(reply), secs, problems.undecided_bots(reply))
        return [[problem.key for problem in each] for each in changes]

    assert observe("restarting", 0) == [["crashed/a"], []]
    assert observe("running", 5) == [[], []]
    assert observe("failed", 100) == [["failed/a"], []]
    assert observe("running", 200) == [[], ["crashed/a", "failed/a"]]


def test_lines_are_grouped_retried_and_counted_when_there_is_no_room():
    outbox = Outbox()
    outbox.add(["a", "b"])
    outbox.failed(0)
    assert outbox.due(1) is None
    message = outbox.due(2)
    outbox.add(["c"] * MAX_LINES)
    outbox.delivered(message, 2, 30)
    assert message.body == "a\nb" and outbox.due(31) is None
    assert outbox.due(32).body.startswith("c\n" * (MAX_LINES - 2) + "2 later events")


def test_outside_text_has_no_markup_and_names_keep_their_underscores():
    line = inert("@everyone <!here> <b>&lt; [a](https://x) **b** _c_ `d` ||e||\n# daily_loss \u202e")
    assert not set(line) & set("@<>&[]*`|#\n\u202e") and "://" not in line
    assert line.count("_") == 1 and "daily_loss" in line


def test_the_summary_has_profit_volume_and_fills():
    totals = Totals(Decimal("-1.5"), Decimal(1830), fills=2)
    assert summary_lines(1, {("maker", "live"): totals}) == [
        "1970-01-02 maker (live): realised profit -$1.50, volume $1,830.00, fills 2"
    ]
