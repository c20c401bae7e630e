"""The comparison of the wallet with the ledger, and what it leaves available."""

from decimal import Decimal

import pytest

from polybus.exchange.executor import Balances, OutsidePurchase
from polybus.exchange.transactions import TransactionChanged
from tests.support.arbitrage import View
from tests.support.trading import FakeExecutor, Harness, fill_report, live_settings, refusal

D = Decimal
TOKEN = "101"


@pytest.fixture
def view():
    return View(1, yes={"0.45": "100"}, no={"0.57": "100"})


@pytest.fixture
def venue():
    return FakeExecutor()


@pytest.fixture
def live(view, venue):
    settings = live_settings(["bot", "other"], max_daily_loss=500)
    return Harness(view, live=settings, venue=venue).open().open("other").with_wallet(400)


def buy(live, view, size, status="confirmed", account="bot"):
    order = live.place(view, "BUY", size, "0.4", account=account)
    live.venue.report(fill_report(order, size, order, status=status))
    return order


def read_twice(live, cash, shares=None):
    """Far enough apart for the venue to have listed a split."""
    for wait_ms in (1000, 5000):
        live.wait(wait_ms)
        live.venue.show_wallet(cash, shares and {TOKEN: shares})
    live.commit()


def adjustments(live):
    rows = live.ledgers.snapshot.live.unarchived
    return [(row.kind, row.account, row.cash or row.size) for row in rows if getattr(row, "kind", "budget") != "budget"]


def test_no_account_has_more_available_than_the_wallet_has_free(live, view):
    buy(live, view, 500)
    buy(live, view, 250, "matched", "other")
    live.place(view, "BUY", "175", "0.4")
    assert [live.account(name).available for name in ("bot", "other")] == [30, 30]
    assert refusal(live, view, "BUY", "76", "0.4", account="other") == "not_enough_cash"
    assert any("the wallet has $30 free" in alert for alert in live.alerts())


def test_winnings_are_not_available_until_they_are_in_the_wallet(live, view):
    buy(live, view, 500)
    live.resolve(view, "Yes")
    live.wait(60_000)
    assert (live.account().cash, live.account().available) == (800, 200)
    live.venue.report(TransactionChanged(live.venue.transactions.sent[0].id, "confirmed"))
    assert live.account().available == 200
    read_twice(live, 700)
    assert (live.account().available, live.switch().halted) == (700, False)


def test_missing_cash_halts_under_constant_trading_and_across_a_take_over(live, view):
    cash = 400
    for number in range(12):
        buy(live, view, 10)
        live.wait(10_000)
        live.venue.show_wallet(cash)  # without the last purchase
        cash -= 4
        if number == 6:
            live.restart()
            live.venue.show_wallet(cash)
    assert not live.switch().halted
    resting = live.place(view, "BUY", "10", "0.4")
    live.restart()
    read_twice(live, cash - 300)
    assert "reconcile --accept" in live.switch("bot").reason and live.order(resting).cancel_requested
    assert refusal(live, view, "BUY", "10", "0.4") == "halted"
    assert live.open("rehearsal").place(view, "BUY", "10", "0.4", account="rehearsal")


def test_a_halt_for_a_shortfall_ends_by_itself_once_the_figures_agree_and_not_by_resume(live, view):
    live.venue.show_wallet(100)
    assert not live.switch().halted and live.account().available == 100
    read_twice(live, 100)
    live.system.resume()
    assert live.switch().halted
    live.venue.show_wallet(400)
    assert (live.switch().blocks, live.account().available) == ([], 400)


@pytest.mark.parametrize(("status", "cash"), [("matched", 360), ("matched", 400), ("failed", 360), ("failed", 400)])
def test_a_fill_that_is_pending_may_or_may_not_be_in_the_balance(live, view, status, cash):
    buy(live, view, 100, status)
    read_twice(live, cash)
    assert (live.switch().halted, adjustments(live)) == (False, [])


def test_a_failed_fill_hides_no_other_loss(live, view):
    buy(live, view, 100, "failed")
    read_twice(live, 380)
    assert live.switch().halted


def test_a_fill_that_cannot_be_read_is_no_shortfall(live, view):
    order = live.place(view, "BUY", "100", "0.4")
    for _ in range(2):
        live.venue.report(Balances(0, D(360), {}, in_doubt=[order]))
    assert not live.switch().halted


def test_a_purchase_by_hand_explains_its_own_cost_and_no_more(live):
    live.venue.report(OutsidePurchase(D(42)))
    read_twice(live, 360)
    assert (live.switch().halted, adjustments(live)) == (False, [("outside_trade", None, -40)])
    read_twice(live, 350)
    assert live.switch().halted


def test_the_wallet_s_figures_are_accepted_once_and_for_good(live, view):
    buy(live, view, 100)
    buy(live, view, 50, account="other")
    live.wait(60_000)
    read_twice(live, 300, 30)
    wallet, loss = live.system.engines["live"].wallet, live.report(mode="live").daily_loss
    assert [(each.ledger, each.wallet) for each in wallet.differences()] == [(340, 300), (150, 30)]
    live.resolve(view, "Yes")
    assert live.account().realised == 0  # shares that are missing are not paid
    wallet.accept()
    live.commit()
    assert adjustments(live) == [("withdrawal", None, -40), ("shares", "bot", -100), ("shares", "other", -20)]
    assert (live.account().realised, live.account().positions, live.account("other").positions[0].size) == (-40, [], 30)
    assert live.report(mode="live").daily_loss == loss
    live.restart()
    read_twice(live, 300, 30)
    assert (live.switch().blocks, live.system.engines["live"].wallet.differences()) == ([], [])


def test_shares_that_were_bought_by_hand_are_a_difference_but_no_halt(live, view):
    buy(live, view, 100)
    live.wait(60_000)
    read_twice(live, 360, 130)
    wallet = live.system.engines["live"].wallet
    assert (live.switch().halted, [each.wallet for each in wallet.differences()]) == (False, [130])
    wallet.accept()
    read_twice(live, 360, 130)
    assert (adjustments(live), wallet.differences(), live.account().positions[0].size) == (
        [("shares", None, 30)],
        [],
        100,
    )


def test_a_withdrawal_just_after_a_purchase_is_accepted_at_its_own_amount(live, view):
    buy(live, view, 100)
    read_twice(live, 260)
    live.system.engines["live"].wallet.accept()
    assert adjustments(live) == [("withdrawal", None, -100)]


def test_a_heartbeat_changes_no_budget_and_gives_a_deleted_account_its_own_again(live):
    live.open("trial", cash=D(50)).open("trial", cash=D(70), heartbeat=True)
    assert live.account("trial").budget == 50
    live.system.delete_account("trial")
    assert live.open("trial", cash=D(70), heartbeat=True).account("trial").budget == 70
