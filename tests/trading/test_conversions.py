"""Merges, splits and redemptions in the trading core."""

from decimal import Decimal

import pytest

from polybus.exchange.transactions import ListedSplit, SplitsRead, TransactionChanged
from polybus.wire.errors import RequestError
from polybus.wire.history import AdjustmentRow, ConversionRow
from tests.support.arbitrage import View
from tests.support.trading import FakeExecutor, Harness, fill_report, live_settings, refusal

D = Decimal
YES, NO = "101", "102"
LAG_MS = 30_000
VALID_MS = 615_000


@pytest.fixture
def view():
    return View(1, yes={"0.45": "1000"}, no={"0.57": "1000"})


@pytest.fixture
def paper(view):
    return Harness(view).open(cash=D(200))


@pytest.fixture
def live(view):
    settings = live_settings(["bot", "other"], max_daily_loss=500)
    return Harness(view, View(2), live=settings, venue=FakeExecutor()).open().open("other").with_wallet(400)


def refused(harness, *args, **fields):
    before = harness.queue.length
    with pytest.raises(RequestError) as caught:
        harness.convert(*args, **fields)
    assert harness.queue.length == before
    return caught.value.code


def held(harness, account="bot"):
    return {each.outcome: (each.size, each.cost) for each in harness.account(account).positions}


def buy(live, view, size, outcome="Yes", account="bot", status="confirmed"):
    order = live.place(view, "BUY", size, "0.4", account=account, outcome=outcome)
    live.venue.report(fill_report(order, size, order, status=status))
    return order


def hold_pairs(live, view):
    """100 Yes and 60 No at 0.40, long enough ago to show in every read. The wallet has $336."""
    buy(live, view, 100), buy(live, view, 60, "No")
    live.wait(2 * LAG_MS)


def read(live, cash, yes=0, no=0, times=3, every_ms=3000):
    for _ in range(times):
        live.wait(every_ms)
        live.venue.show_wallet(cash, {YES: yes, NO: no})
    live.commit()


def end(live, state, **fields):
    live.venue.report(TransactionChanged(live.venue.transactions.sent[-1].id, state, **fields))
    live.commit()


def history(live):
    rows = live.ledgers.snapshot.live.unarchived
    conversions = [row.conversion for row in rows if isinstance(row, ConversionRow)]
    adjustments = [row for row in rows if isinstance(row, AdjustmentRow) and row.kind != "budget"]
    return [
        *((each.account, each.kind, each.state, each.cash, each.outside) for each in conversions),
        *((each.kind, each.cash) for each in adjustments),
    ]


# On paper


def test_a_split_and_a_merge_take_their_time_and_leave_the_cash_as_it_was(paper, view):
    split = paper.convert("split", view, "80")
    assert (paper.account().cash, paper.account().available, held(paper)) == (200, 120, {})
    paper.wait(4999)
    assert paper.conversion(split).state == "sent"
    paper.wait(1)
    assert (paper.account().cash, held(paper)) == (120, {"Yes": (80, 40), "No": (80, 40)})
    assert paper.account().daily_loss == 0
    paper.convert("merge", view)
    paper.restart()
    paper.wait(5000)
    assert (paper.account().cash, paper.account().realised, held(paper)) == (200, 0, {})
    assert paper.ledgers.snapshot.paper.accounts["bot"].events == {}


def test_a_merge_realises_what_its_pairs_made(live, view):
    hold_pairs(live, view)
    merge = live.convert("merge", view)
    end(live, "confirmed", hash="0xab")
    done = live.conversion(merge)
    assert (done.size, done.cash, done.cost, done.transaction) == (60, 60, 48, "0xab")
    assert (live.account().realised, held(live), live.account().daily_loss) == (12, {"Yes": (40, 16)}, 4)
    assert live.account().available == 336, "the cash is free only once the wallet shows it"
    read(live, 396, yes=40)
    assert (live.account().available, live.switch().halted) == (396, False)


def test_shares_go_either_to_a_sale_or_to_a_merge(paper, view):
    paper.convert("split", view, "50")
    paper.wait(5000)
    paper.place(view, "SELL", "20", "0.9")
    assert refused(paper, "merge", view, "31") == "not_enough_shares"
    assert paper.conversion(paper.convert("merge", view)).size == 30
    assert refusal(paper, view, "SELL", "21", "0.9", outcome="No") == "not_enough_shares"
    assert refused(paper, "merge", view) == "not_enough_shares"


@pytest.mark.parametrize(
    ("own", "code"),
    [
        ({"budget": 59}, "not_enough_cash"),
        ({"max_trade_cost": 29}, "trade_limit"),
        ({"max_event_cost": 59}, "event_limit"),
        ({"max_total_cost": 59}, "total_limit"),
    ],
)
def test_a_split_counts_against_the_limits_from_the_start(view, own, code):
    paper = Harness(view, accounts={"bot": own}).open()
    if code != "trade_limit":
        paper.convert("split", view, "30")
        assert refusal(paper, view, "BUY", "100", "0.3", post_only=True) == code
    assert refused(paper, "split", view, "30") == code


@pytest.mark.parametrize("size", [None, "0.001", "-5", "NaN", "1e12"])
def test_a_split_needs_a_size_in_range(paper, view, size):
    assert refused(paper, "split", view, size) == "bad_request"


def test_a_retry_converts_nothing_more(paper, view):
    first = paper.convert("split", view, "10", client_id="a")
    paper.wait(5000)
    paper.restart()
    assert paper.convert("split", view, "10.0", client_id="a") == first
    assert refused(paper, "merge", view, "10", client_id="a") == "duplicate_id"
    paper.wait(5000)
    assert paper.account().cash == 190


def test_a_market_that_resolves_under_a_merge_is_paid_after_it(paper, view):
    paper.convert("split", view, "50")
    paper.wait(5000)
    paper.convert("merge", view, "20")
    paper.resolve(view, "Yes")
    assert refused(paper, "split", view, "5") == "market_closed"
    paper.wait(5000)
    assert (paper.account().cash, paper.account().realised, held(paper)) == (200, 0, {})


# Sending


def test_a_transaction_is_stored_before_it_is_sent_and_is_never_sent_by_the_next_trader(live, view):
    live.stores = False
    split = live.convert("split", view, "10")
    assert live.venue.transactions.sent == []
    live.stores = True
    live.commit()
    live.restart()
    live.wait(10_000)
    assert len(live.venue.transactions.sent) == 1 and live.conversion(split).is_open


def test_one_transaction_goes_at_a_time_and_waiting_merges_go_together(live, view):
    hold_pairs(live, view)
    buy(live, view, 10, account="other"), buy(live, view, 10, "No", "other")
    live.convert("split", view, "5")
    live.convert("merge", view, "20"), live.convert("merge", view, account="other")
    assert len(live.venue.transactions.sent) == 1
    end(live, "failed")
    [_, merges] = live.venue.transactions.sent
    assert (merges.kind, [step.size for step in merges.steps]) == ("merge", [30])


def test_a_halt_stops_what_has_not_left(live, view):
    live.convert("split", view, "5")
    waiting = live.convert("split", view, "5")
    assert live.venue.transactions.may_send()
    live.system.halt("lunch")
    assert not live.venue.transactions.may_send()
    assert (live.conversion(waiting).state, live.conversion(waiting).reason) == ("failed", "halted")
    assert refused(live, "split", view, "5") == "halted"


def test_without_a_relayer_conversions_are_refused_and_orders_work(live, view):
    live.venue.transactions.why_not = "set live.relayer_key_file"
    assert refused(live, "split", view, "5") == "relayer_unavailable"
    buy(live, view, 100)
    live.resolve(view, "Yes")
    live.wait(3_600_000)
    assert (live.account().due, live.venue.transactions.sent) == (100, [])


# A lost reply


@pytest.mark.parametrize(("kind", "cash", "yes", "no"), [("merge", 356, 80, 40), ("split", 316, 120, 80)])
def test_the_balances_confirm_a_transaction_whose_reply_was_lost(live, view, kind, cash, yes, no):
    hold_pairs(live, view)
    name = live.convert(kind, view, "20")
    end(live, "unknown")
    read(live, 336, 100, 60)
    assert live.conversion(name).state == "unknown" and refused(live, kind, view, "5") == "unknown_transaction"
    assert any("it is not known what became of" in alert for alert in live.alerts())
    read(live, cash, yes, no)
    read(live, cash, yes, no, every_ms=LAG_MS)
    assert (history(live), live.switch().halted) == ([("bot", kind, "confirmed", cash - 336, False)], False)


@pytest.mark.parametrize("kind", ["merge", "split"])
def test_it_fails_only_once_its_signature_has_expired(live, view, kind):
    hold_pairs(live, view)
    name = live.convert(kind, view, "20")
    end(live, "unknown")
    read(live, 336, 100, 60, times=1, every_ms=VALID_MS)
    assert live.conversion(name).state == "unknown"
    read(live, 336, 100, 60, times=1, every_ms=LAG_MS + 1)
    assert (live.conversion(name).reason, live.account().available) == ("not_executed", 336)


# Winnings


def test_winnings_are_due_until_they_are_redeemed_together(live, view):
    other_view = live.views[View(2).record.market]
    buy(live, view, 20), buy(live, other_view, 30, account="other"), buy(live, view, 10, "No")
    live.resolve(view, "Yes")
    live.wait(300_000)
    live.resolve(other_view, "Yes")
    live.wait(599_000)
    assert (live.account().cash, live.account().due, live.venue.transactions.sent) == (508, 20, [])
    live.wait(1000)
    [redemption] = live.venue.transactions.sent
    assert (redemption.kind, len(redemption.steps)) == ("redeem", 2)
    end(live, "confirmed")
    read(live, 426, every_ms=LAG_MS)
    assert (live.account().cash, live.account().due, live.account().available) == (508, 0, 426)
    assert history(live) == [("bot", "redeem", "confirmed", 20, False), ("other", "redeem", "confirmed", 30, False)]


def test_winnings_are_redeemed_at_once_when_cash_is_short_and_losing_shares_never(live, view):
    other_view = live.views[View(2).record.market]
    buy(live, other_view, 100), buy(live, view, 500)
    live.resolve(other_view, "No"), live.resolve(view, "Yes")
    live.wait(1000)
    assert [[step.record.market for step in each.steps] for each in live.venue.transactions.sent] == [
        [view.record.market]
    ]


def test_a_redemption_that_fails_is_tried_again_with_a_growing_pause(live, view):
    buy(live, view, 500)
    live.resolve(view, "Yes")
    for _ in range(600):
        live.wait(1000)
        if live.venue.transactions.under_way:
            end(live, "failed")
    assert len(live.venue.transactions.sent) == 5 and live.account().due == 500
    assert any("has failed 5 times" in alert for alert in live.alerts())


def test_only_an_operator_redeems_during_a_halt(live, view):
    buy(live, view, 500)
    live.system.halt("lunch")
    live.resolve(view, "Yes")
    live.wait(3_600_000)
    assert live.venue.transactions.sent == []
    live.system.engines["live"].converter.redemption.ask(live.at_us)
    live.commit()
    assert len(live.venue.transactions.sent) == 1 and live.venue.transactions.may_send()


# Outside polybus


@pytest.mark.parametrize("first", [(396, 100, 60), (336, 40, 0), (396, 40, 60)])
def test_a_merge_on_the_website_is_booked_whichever_balance_shows_it_first(live, view, first):
    hold_pairs(live, view)
    read(live, *first, times=1 if first == (396, 40, 60) else 4)
    assert not live.switch().halted
    read(live, 396, 40, 0)
    read(live, 396, 40, 0, every_ms=LAG_MS)
    assert (history(live), live.switch().halted) == ([("bot", "merge", "confirmed", 60, True)], False)
    assert held(live) == {"Yes": (40, 16)}


def test_a_merge_of_two_accounts_shares_is_divided_at_the_midpoint(live, view):
    buy(live, view, 100), buy(live, view, 100, "No", "other")
    live.wait(2 * LAG_MS)
    read(live, 420)
    assert history(live) == [("bot", "merge", "confirmed", 44, True), ("other", "merge", "confirmed", 56, True)]


def test_pairs_that_leave_without_their_cash_halt(live, view):
    hold_pairs(live, view)
    read(live, 336, 40, 0, times=6, every_ms=LAG_MS)
    assert "should have left $396" in live.switch().reason


def test_a_deposit_is_still_booked_while_pairs_are_held(live, view):
    hold_pairs(live, view)
    read(live, 396, 100, 60, every_ms=LAG_MS)
    assert history(live) == [("deposit", 60)]


@pytest.mark.parametrize("result_is_known", [True, False])
def test_a_redemption_by_the_venue_is_booked_once_even_before_we_know_the_result(live, view, result_is_known):
    live.venue.transactions.why_not = "no key"
    hold_pairs(live, view)
    view.status = "closed"
    if result_is_known:
        live.resolve(view, "Yes")
    read(live, 436, every_ms=LAG_MS)
    live.resolve(view, "Yes")
    read(live, 436, every_ms=LAG_MS)
    assert history(live) == [("bot", "redeem", "confirmed", 100, True)]
    assert (live.account().due, live.account().available, live.switch().halted) == (0, 436, False)


def test_winnings_that_were_redeemed_and_withdrawn_are_cleared_by_accepting(live, view):
    live.venue.transactions.why_not = "no key"
    hold_pairs(live, view)
    live.resolve(view, "Yes")
    read(live, 336)
    wallet = live.system.engines["live"].wallet
    assert [(each.ledger, each.wallet) for each in wallet.differences()] == [(100, 0)]
    wallet.accept()
    read(live, 336, every_ms=LAG_MS)
    assert (history(live), live.switch().halted) == (
        [("bot", "redeem", "confirmed", 100, True), ("withdrawal", -100)],
        False,
    )


def test_a_split_on_the_website_explains_its_cost_once_and_our_own_explains_nothing(live, view):
    live.convert("split", view, "25")
    end(live, "confirmed")
    listed = [ListedSplit(name, view.record.market, D(25), live.at_us) for name in ("ours", "theirs")]
    live.wait(2 * LAG_MS)
    read(live, 350, 50, 50, times=1)
    assert live.venue.transactions.asked_for_splits
    live.venue.report(SplitsRead(listed))
    read(live, 350, 50, 50, every_ms=LAG_MS)
    assert (history(live)[1:], live.switch().halted) == ([("outside_split", -25)], False)
    live.restart()
    live.venue.report(SplitsRead(listed))
    read(live, 325, 50, 50)
    assert live.switch().halted


def test_winnings_wait_for_an_order_that_may_have_sold_some_of_them(live, view):
    buy(live, view, 500)
    ask = live.place(view, "SELL", "100", "0.9")
    live.resolve(view, "Yes")
    live.wait(1000)
    assert live.venue.transactions.sent == []
    live.venue.report(fill_report(ask, 100, price="0.9", status="confirmed"))
    live.wait(1000)
    assert [each.cash for each in live.account().conversions] == [400]
