"""The limits on money, over days and under failing settlements."""

from decimal import Decimal

import msgspec
import pytest
from msgspec.structs import replace

from polybus.exchange.executor import Released, StateChanged, WatchEnded
from polybus.runtime.pacing import NEVER
from polybus.trading.core import ledger, retired_ids
from polybus.wire.errors import RequestError
from tests.support.arbitrage import START_US, View, event
from tests.support.trading import FakeExecutor, Harness, fill_report, live_settings, refusal

D = Decimal
DAY_MS = 86_400_000


def market(number):
    """Both outcomes can be bought and sold at 0.49 and 0.51."""
    return View(number, yes={"0.49": "100000"}, no={"0.51": "100000"})


@pytest.fixture
def views():
    return [market(number) for number in range(1, 12)]


@pytest.fixture
def paper(views):
    return Harness(*views, max_daily_loss=50).open()


@pytest.fixture
def venue():
    return FakeExecutor()


@pytest.fixture
def live(views, venue):
    settings = live_settings(["bot", "other"], ["no_basket"], max_daily_loss=50)
    return Harness(*views, live=settings, venue=venue).open()


def trade(harness, *args, **fields):
    order = harness.place(*args, **fields)
    harness.wait()
    assert harness.order(order).state == "filled"


def buy_for_nine_days(paper, views):
    for view in views:
        trade(paper, view, "BUY", "100", "0.49")
        paper.wait(DAY_MS)


@pytest.mark.parametrize("one_market", [False, True])
@pytest.mark.parametrize("back", ["sold at cost", "sold at a gain", "paid"])
def test_an_earlier_day_s_money_adds_no_room_when_it_comes_back(paper, views, one_market, back):
    held = [views[0]] * 9 if one_market else views[:9]
    buy_for_nine_days(paper, held)
    for view in held:
        if back == "paid":
            paper.resolve(view, "Yes")
        else:
            view.quote(yes={"0.49": "100000"}, no={"0.51" if back == "sold at cost" else "0.2": "100000"})
            trade(paper, view, "SELL", "100", "0.49")
    target = views[10] if back == "paid" else views[0]
    assert refusal(paper, target, "BUY", "1000", "0.49") == refusal(paper, target, "BUY", "103", "0.49") == "daily_loss"
    assert paper.place(target, "BUY", "102", "0.49")


@pytest.mark.parametrize(("how", "loss"), [("sold", 19), ("half sold", D("9.5")), ("paid", 49)])
def test_a_loss_on_earlier_shares_counts_on_the_day_that_it_is_realised(paper, views, how, loss):
    buy_for_nine_days(paper, views[:2])
    if how == "paid":
        paper.resolve(views[0], "No")
    else:
        views[0].quote(no={"0.7": "1000"})
        trade(paper, views[0], "SELL", "100" if how == "sold" else "50", "0.3")
    assert Decimal(paper.report().daily_loss) == loss
    assert refusal(paper, views[5], "BUY", (50 - loss) * 10 + 1, "0.1") == "daily_loss"
    assert paper.place(views[5], "BUY", (50 - loss) * 10, "0.1")


def test_the_worked_example_of_the_manual(views):
    paper, (rain, snow, hail) = Harness(*views, max_daily_loss=50).open(), views[:3]

    def fill(view, side, size, price, outcome="Yes"):
        taken = (outcome == "Yes") == (side == "BUY")
        ask = price if side == "BUY" else str(1 - D(price))
        view.quote(**{"yes" if taken else "no": {ask: "1000"}})
        trade(paper, view, side, size, price, outcome=outcome)
        return paper.account().daily_loss

    assert fill(rain, "BUY", "100", "0.4") == 40
    paper.wait(DAY_MS)
    assert paper.account().daily_loss == 0
    assert fill(rain, "SELL", "100", "0.3") == 10
    assert fill(snow, "BUY", "50", "0.6") == 40
    assert refusal(paper, hail, "BUY", "30", "0.5") == "daily_loss"
    assert fill(snow, "BUY", "50", "0.38", "No") == 9
    hail.quote(yes={"0.6": "100"})
    paper.place(hail, "BUY", "30", "0.5")
    assert (paper.account().daily_loss, paper.account().at_risk) == (9, 15)


def test_earlier_shares_can_be_sold_or_paired_at_any_loss_but_not_turned_into_the_opposite_bet(paper, views):
    buy_for_nine_days(paper, [views[0]] * 4)
    views[0].quote(no={"0.9": "100000"})
    assert refusal(paper, views[0], "BUY", "440", "0.9", outcome="No") == "daily_loss"
    trade(paper, views[0], "BUY", "200", "0.9", outcome="No")
    trade(paper, views[0], "SELL", "200", "0.1")
    assert paper.account().daily_loss == 156
    assert refusal(paper, views[1], "BUY", "5", "0.1") == "daily_loss"


def test_a_loss_on_earlier_shares_cancels_the_orders_whose_room_it_takes(paper, views):
    buy_for_nine_days(paper, views[:2])
    bid, exit_order = paper.place(views[5], "BUY", "100", "0.4"), paper.place(views[1], "SELL", "100", "0.6")
    paper.wait()
    paper.resolve(views[0], "No")
    paper.wait()
    assert (paper.outcome(bid), paper.order(exit_order).state) == (("cancelled", "daily_loss", 0), "open")


def test_a_basket_that_is_carried_over_midnight_and_paid_leg_by_leg_is_no_loss():
    trader, views = Harness(max_daily_loss=95), event("no", "0.5", "0.6", "0.8")
    trader.trade(views)
    trader.wait(DAY_MS)
    for index, view in enumerate(views):
        trader.resolve(view, "Yes" if index == 0 else "No")
        assert trader.report().daily_loss == "0"


def test_an_unconfirmed_sale_gives_back_neither_room_nor_cash(live, views, venue):
    venue.report(fill_report(live.place(views[0], "BUY", "100", "0.4"), 100, status="confirmed"))
    sale = live.place(views[0], "SELL", "100", "0.4")
    venue.report(fill_report(sale, 100, "f2"))
    assert refusal(live, views[1], "BUY", "100", "0.4") == "daily_loss"
    assert (live.account().cash, live.account().available) == (500, 460)
    venue.report(fill_report(sale, 100, "f2", status="confirmed"))
    assert live.place(views[1], "BUY", "100", "0.4")


def test_shares_are_sold_and_paid_only_once_their_purchase_is_confirmed(live, views, venue):
    order = live.place(views[0], "BUY", "100", "0.3")
    venue.report(fill_report(order, 30, "f1", "0.3", "confirmed"))
    venue.report(fill_report(order, 70, "f2", "0.3"))
    assert refusal(live, views[0], "SELL", "31", "0.5") == "not_enough_shares"
    live.resolve(views[0], "Yes")
    assert (live.account().realised, [each.size for each in live.account().positions]) == (21, [70])
    assert [each.size for each in live.updates[-1].unpaid] == [70]
    assert any("matched and not confirmed" in alert for alert in live.alerts())
    venue.report(fill_report(order, 70, "f2", "0.3", "confirmed"))
    assert (live.account().realised, live.account().positions, live.alerts()) == (70, [], [])


def test_an_order_that_may_still_arrive_keeps_its_reservation(live, views, venue):
    order = live.place(views[0], "BUY", "100", "0.45")
    venue.report(StateChanged(order, "unknown"))
    venue.report(StateChanged(order, "rejected", "not_placed", may_fill=True))
    live.commit()
    live.restart()
    assert refusal(live, views[1], "BUY", "100", "0.45") == "daily_loss"
    venue.report(Released([order]))
    assert live.place(views[1], "BUY", "100", "0.45")


def test_a_fill_that_has_failed_for_good_no_longer_counts(live, views, venue):
    order = live.place(views[0], "BUY", "120", "0.4")
    venue.report(fill_report(order, 120, status="failed"))
    assert refusal(live, views[1], "BUY", "120", "0.4") == "daily_loss"
    venue.report(fill_report(order, 120, status="failed_for_good"))
    live.wait(3 * DAY_MS)
    assert live.place(views[1], "BUY", "120", "0.4")


def test_no_number_of_other_orders_makes_the_ledger_forget_a_live_one(live, views, venue, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_CLOSED", 20)
    order = live.place(views[0], "BUY", "100", "0.4")
    venue.report(fill_report(order, 100))
    live.open("rehearsal")
    for _ in range(30):
        live.cancel(live.place(views[1], "BUY", "5", "0.1", account="rehearsal"))
        venue.report(StateChanged(ended := live.place(views[1], "BUY", "5", "0.1"), "cancelled"))
        venue.report(WatchEnded([ended, order]))
        live.wait()
    venue.report(fill_report(order, 100, status="failed"))
    assert (live.account().cash, live.account().positions) == (500, [])


def test_one_account_s_gain_gives_no_room_to_another_and_the_strategies_have_cash(views):
    trader = Harness(*views, max_daily_loss=250).open()
    trader.trade(event("no", {"0.2": "400"}, {"0.3": "400"}, first=20))
    assert trader.account("strategies").worst_case == 200
    assert refusal(trader, views[0], "BUY", "600", "0.49") == "daily_loss"
    assert trader.account("strategies").cash == 9800


@pytest.mark.parametrize(
    ("own", "code"),
    [
        ({"budget": 30}, "not_enough_cash"),
        ({"max_event_cost": 30}, "event_limit"),
        ({"max_total_cost": 30}, "total_limit"),
        ({"max_daily_loss": 30}, "daily_loss"),
        ({"max_trade_cost": 20}, "trade_limit"),
    ],
)
def test_an_account_s_own_limits_bind_it_alone_and_its_bot_cannot_raise_them(views, own, code):
    paper = Harness(*views, accounts={"bot": own}).open(cash=D(1000)).open("other")
    paper.place(views[0], "BUY", "50", "0.4")
    assert refusal(paper, views[0], "BUY", "51", "0.4") == code
    assert paper.place(views[0], "BUY", "200", "0.4", account="other")


def test_the_mode_s_limits_cap_the_sum_of_its_accounts(views):
    own = {"max_daily_loss": 40}
    paper = Harness(*views, max_daily_loss=50, accounts={"bot": own, "other": own}).open().open("other")
    paper.place(views[0], "BUY", "100", "0.4")
    assert refusal(paper, views[1], "BUY", "26", "0.4", account="other") == "daily_loss"


def test_a_budget_means_the_same_live_and_a_change_of_it_is_reported(live, views, venue):
    live.open("other", cash=D(20))
    assert (live.note, refusal(live, views[0], "BUY", "75", "0.4", account="other")) == (None, "not_enough_cash")
    venue.report(fill_report(live.place(views[0], "BUY", "50", "0.4", account="other"), 50))
    live.open("other", cash=D(50))
    assert (live.account("other").cash, live.account("other").budget) == (30, 50) and "from 20 to 50" in live.note
    live.accounts = {"other": {"budget": 10}}
    live.restart()
    live.open("other", cash=D(50))
    assert (live.account("other").cash, live.account("other").available) == (0, 0) and "as configured" in live.note


def test_a_batch_passes_the_checks_together_or_not_at_all(paper, views):
    def bids(*sizes):
        return [(view, "BUY", size, "0.4", {"client_id": str(size)}) for view, size in zip(views, sizes, strict=False)]

    for sizes, message in ((60, 70), "it can lose 52"), ((60, 4), "fewer than the minimum"), ((60, 60), "of its own"):
        with pytest.raises(RequestError, match=message):
            paper.place_batch(*bids(*sizes))
    assert paper.account().orders == []
    assert paper.place_batch(*bids(60, 65)) == paper.place_batch(*bids(60, 65)) == ["bot/60", "bot/65"]
    with pytest.raises(RequestError, match="has been used"):
        paper.place_batch(*bids(60, 5))


def test_a_live_basket_is_sent_whole_or_not_at_all(live, venue):
    live.stores = False
    live.offer(event("no", "0.4", "0.5", first=20))
    venue.why_not, live.stores = "the venue's limit of orders a second is used up", True
    assert (live.wait().result, venue.submitted) == ("killed", [])
    venue.why_not, venue.max_batch = None, 2
    assert live.offer(event("no", "0.6", "0.6", "0.6", first=30, name="large")).reason == "batch_too_large"


def test_a_repair_that_the_executor_rejects_is_tried_a_few_times_with_back_off(live, venue):
    views, times = event("no", "0.4", "0.5", first=20), []

    def reject(batch, last_check):
        times.append(live.at_us)
        for order, _, _ in batch:
            venue.report(StateChanged(order.id, "rejected", "venue_unavailable"))

    live.offer(views)
    first, second = venue.submitted
    venue.submit = reject
    venue.report(fill_report(first.id, first.size, status="confirmed"))
    venue.report(StateChanged(second.id, "cancelled"))
    assert live.wait(11_000).repair == "failed"
    assert [(at_us - times[0]) // 1000 for at_us in times] == [0, 500, 1500, 3500]


def test_a_basket_is_repaired_below_the_minimum_size_too():
    trader, views = Harness(), event("no", "0.4", "0.5")
    trader.offer(views)
    views[0].quote(no={"0.4": "97"})
    views[1].quote(no={"0.5": "100"}, yes={"0.52": "500"})
    done = trader.wait(1000)
    assert (done.repair, [(each.side, each.size) for each in done.repairs]) == ("unwound", [("SELL", "3")])


@pytest.mark.parametrize("fields", [{}, {"time_in_force": "GTD", "expires_ms": START_US // 1000 + DAY_MS}])
def test_cancelled_orders_leave_only_a_few_bytes_each(views, monkeypatch, fields):
    monkeypatch.setattr(ledger, "MAX_CLOSED", 20)
    paper = Harness(*views).open()

    def stored_bytes_after(orders):
        for _ in range(orders):
            paper.cancel(paper.place(views[0], "BUY", "5", "0.1", **fields))
            paper.wait()
        return len(msgspec.json.encode(paper.ledgers.snapshot))

    before, after = stored_bytes_after(600), stored_bytes_after(600)
    assert (after - before) / 600 < 16
    assert (paper.system.paper_executor.markets, paper.system.paper_executor.due_us) == ({}, NEVER)


def test_the_memory_of_ids_is_bounded_and_has_at_least_a_generation(monkeypatch):
    monkeypatch.setattr(retired_ids, "GENERATION", 100)
    ids, digests = retired_ids.RetiredIds(), [retired_ids.digest(str(number).encode()) for number in range(1001)]
    for each in digests:
        ids.add(each)
    assert [each in ids for each in digests] == [False] * 900 + [True] * 101


def test_money_is_in_whole_millionths(live, views, venue):
    order = live.place(views[0], "BUY", "100", "0.35")
    venue.report(fill_report(order, "42.857143", price="0.3500000023297493", status="confirmed"))
    account = live.account()
    assert (str(account.cash), str(account.fills[0].price)) == ("485", "0.35")
    live.settle(views[0].record.with_result(("0.5", "0.5"), final=True))
    assert str(live.account().cash) == "506.428571"


def test_paper_names_do_not_use_up_live_ones_and_a_paper_account_can_be_deleted(live, views):
    for number in range(100):
        live.open(f"paper-{number}")
    live.open("other")
    with pytest.raises(RequestError, match="delete-account"):
        live.open("one-more")
    order = live.place(views[0], "BUY", "10", "0.4", account="paper-0")
    for name, cause in ("paper-0", "has open orders"), ("bot", "only a paper one"), ("nobody", "no account"):
        with pytest.raises(RequestError, match=cause):
            live.system.delete_account(name)
    live.cancel(order)
    live.wait()
    live.system.delete_account("paper-0")
    live.commit()
    live.restart()
    assert live.open("one-more").account("one-more").cash == 10_000


def test_one_account_is_halted_and_resumed_alone_and_resume_without_one_covers_all(paper, views):
    paper.open("other")
    orders = [paper.place(views[0], "BUY", "10", "0.4", account=name) for name in ("bot", "other")]
    paper.system.halt("lunch", "bot")
    assert [paper.order(order).cancel_requested for order in orders] == [True, False]
    paper.wait()
    paper.restart()
    assert refusal(paper, views[0], "BUY", "10", "0.4") == "halted" and paper.place(
        views[0], "BUY", "10", "0.4", account="other"
    )
    assert [paper.switch(name).halted for name in ("bot", "other", None)] == [True, False, False]
    paper.system.halt("dinner")
    paper.system.resume("other")
    assert paper.switch("other").reason == "dinner"
    paper.system.resume()
    assert paper.switch().blocks == []
    with pytest.raises(RequestError, match="no account nobody"):
        paper.system.halt("lunch", "nobody")


def test_a_halt_cancels_live_orders_first_and_paper_ones_a_few_hundred_at_a_time(live, views, venue):
    for name in ("a", "b", "c"):
        live.open(name)
        live.place_batch(*[(views[0], "BUY", "5", "0.01", {"account": name})] * 150)
    order = live.place(views[0], "BUY", "10", "0.4")
    live.wait()
    live.system.halt("lunch")
    assert ([each.id for each in venue.cancelled], live.switch().cancelling) == ([order], 151)
    live.wait()
    assert live.report().at_risk == "0"


@pytest.mark.parametrize("moved", [False, True])
def test_a_paper_order_is_cancelled_when_the_venue_clears_the_book(views, moved):
    view, start_ms = views[0], START_US // 1000 + 60_000
    view.record = replace(view.record, clears_at_ms=start_ms + 3_600_000 * moved)
    paper = Harness(view).open()
    order = paper.place(view, "BUY", "10", "0.4")
    paper.wait(1000)
    if moved:
        view.record = replace(view.record, clears_at_ms=start_ms)
        paper.system.paper_executor.note_record(view.record)
    paper.wait(58_999)
    assert paper.order(order).state == "open"
    paper.wait(1)
    later = paper.place(view, "BUY", "10", "0.4")
    paper.wait(1000)
    assert (paper.outcome(order), paper.order(later).state) == (("cancelled", "book_cleared", 0), "open")
