import pytest

from polybus.polymarket.trading.lifecycle import OrderLifecycles
from polybus.trading.core.sending import Sender
from polybus.trading.core.wallet import WalletCheck
from tests.live import conversion_schedules, schedules
from tests.support.broken_limits import BROKEN_LIMITS


def test_the_journal_equals_the_venues_account_and_no_limit_is_passed():
    seen = schedules.run(range(60))
    hard = ["lost request", "lost reply", "lost late", "crashes", "unknown", "withheld", "partial fills", "FAILED"]
    hard += ["basket legs", "sales of earlier shares", "near the loss limit", "resolved", "by hand", "true halts"]
    assert [name for name in hard if seen[name] < 5] == []


def test_it_stays_so_with_transactions_that_are_lost_late_failed_or_made_by_hand():
    seen = conversion_schedules.run(range(50))
    hard = ["merge confirmed", "split confirmed", "redeem confirmed", "unknown conversions", "split not_executed"]
    hard += ["merge reverted", "outside merge confirmed", "outside redeem confirmed", "split_by_hand"]
    assert [name for name in hard if not seen[name]] == []


@pytest.mark.parametrize("seed", [453, 841])
def test_a_smaller_merge_by_hand_is_not_taken_for_ours_whose_reply_was_lost(seed):
    assert conversion_schedules.run([seed])["outside merge confirmed"]


def forget_late_orders(patch):
    def end(self, tracked, ending, now, is_certain=False, end=OrderLifecycles.end):
        end(self, tracked, ending, now, is_certain=True)

    patch.setattr(OrderLifecycles, "end", end)


def overlook_shortfalls(patch):
    def judge(self, wallet, asset, reading, detail, waits, judge=WalletCheck._judge):
        return judge(self, wallet, asset, reading, detail, waits=True)

    patch.setattr(WalletCheck, "_judge", judge)


# Failed settlements are rarer here than in the schedules of traders, which show the rules for them sooner.
BROKEN = {name: each for name, each in BROKEN_LIMITS.items() if name not in ("unconfirmed sales", "failed fills")} | {
    "the wallet's cash": (lambda patch: patch.setattr(WalletCheck, "free", lambda self: None), "more is available"),
    "late orders": (forget_late_orders, "is not reserved"),
    "the last check": (lambda patch: patch.setattr(Sender, "_last_check", lambda *args: None), "was sent after"),
    "shortfalls": (overlook_shortfalls, "did not halt"),
}


@pytest.mark.parametrize("rule", BROKEN)
def test_the_schedules_notice_a_rule_that_is_taken_out(monkeypatch, rule):
    break_it, symptom = BROKEN[rule]
    break_it(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        schedules.run(range(400))
