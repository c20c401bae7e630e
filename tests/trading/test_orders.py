"""Bots' orders through an engine: rules, limits, storage and the checks at sending."""

from decimal import Decimal

import msgspec
import pytest
from msgspec.structs import replace

from polybus.exchange.executor import Signed, StateChanged
from polybus.trading.core import ledger
from polybus.trading.core.context import Conditions
from polybus.trading.core.engine import DAY_US
from polybus.wire.market import Fee
from tests.support.arbitrage import START_US, View, event
from tests.support.trading import FakeExecutor, Harness, fill_report, live_settings, refusal

D = Decimal


@pytest.fixture
def view():
    return View(1, yes={"0.45": "100", "0.46": "100"}, no={"0.57": "100"})


@pytest.fixture
def paper(view):
    return Harness(view).open()


@pytest.fixture
def venue():
    return FakeExecutor()


@pytest.fixture
def live(view, venue):
    return Harness(view, live=live_settings(strategies=["no_basket"]), venue=venue).open()


@pytest.mark.parametrize(
    ("side", "size", "price", "fields", "code"),
    [
        ("BUY", "10", "0.405", {}, "bad_price"),
        ("BUY", "10", "1", {}, "bad_price"),
        ("BUY", "10", "NaN", {}, "bad_request"),
        ("BUY", "1e999999", "0.4", {}, "bad_request"),
        ("BUY", "-10", "0.4", {}, "bad_request"),
        ("BUY", "4.999", "0.4", {}, "min_size"),
        ("BUY", "9", "0.1", {"time_in_force": "FAK"}, "min_amount"),
        ("BUY", None, "0.4", {"amount": D(10)}, "bad_request"),
        ("BUY", "10", "0.4", {"time_in_force": "FOK", "post_only": True}, "bad_request"),
        ("BUY", "10", "0.4", {"time_in_force": "GTD"}, "bad_request"),
        ("BUY", "10", "0.4", {"time_in_force": "GTD", "expires_ms": START_US // 1000 + 179_999}, "bad_expiry"),
        ("BUY", "10", "0.4", {"send_by_us": START_US - 1}, "timed_out"),
        ("BUY", "10", "0.4", {"source": "another"}, "wrong_source"),
        ("BUY", "10", "0.4", {"account": "nobody"}, "unknown_account"),
        ("BUY", "1251", "0.4", {}, "trade_limit"),
        ("BUY", "626", "0.4", {}, "daily_loss"),
        ("BUY", "25001", "0.4", {}, "not_enough_cash"),
        ("SELL", "10", "0.4", {}, "not_enough_shares"),
    ],
)
def test_a_bad_order_is_refused_with_its_cause_and_changes_nothing(paper, view, side, size, price, fields, code):
    assert refusal(paper, view, side, size, price, **fields) == code


@pytest.mark.parametrize(
    ("health", "code"),
    [
        (Conditions(None), "health_unknown"),
        (Conditions(3), "degraded"),
        (Conditions(0, can_store=False), "ledger_unavailable"),
        (Conditions(0, venue_silence_ms=12_000), "venue_silent"),
        (Conditions(0, venue_lag_ms=12_000), "venue_lag"),
    ],
)
def test_the_state_of_the_feed_is_a_risk_check(paper, view, health, code):
    paper.health = health
    assert refusal(paper, view, "BUY", "10", "0.4") == code
    assert paper.offer(event("no", "0.4", "0.5", first=5)).reason == code


def test_a_book_that_has_just_changed_is_current_whatever_another_shard_does(paper, view):
    paper.health, view.event_ms = Conditions(0, True, 12_000, 12_000), START_US // 1000
    assert paper.order(paper.place(view, "BUY", "10", "0.4")).state == "sent"


def test_traffic_with_the_timestamps_of_another_day_can_be_traded_on_paper_only(paper, live, view):
    paper.health = live.health = Conditions(0, venue_lag_ms=86_400_000)
    assert paper.place(view, "BUY", "10", "0.4")
    assert refusal(live, view, "BUY", "10", "0.4") == "venue_lag"


def test_an_unknown_fee_is_never_taken_for_none(paper, view):
    view.record = replace(view.record, fee=None)
    assert refusal(paper, view, "BUY", "10", "0.4") == "fee_unknown"
    assert paper.place(view, "BUY", "10", "0.4", post_only=True)


def test_amounts_are_rounded_as_the_venue_signs_them(paper, view):
    assert paper.order(paper.place(view, "BUY", "10.129", "0.43")).size == D("10.12")
    order = paper.order(paper.place(view, "BUY", None, "0.43", amount=D("4.359"), time_in_force="FOK"))
    assert (order.amount, order.size) == (D("4.35"), D("10.1162"))


def test_a_retry_places_nothing_even_after_a_restart(live, view, venue):
    first = live.place(view, "BUY", "10", "0.4", client_id="a")
    live.restart()
    assert live.place(view, "BUY", "10.0", "0.40", client_id="a", send_by_us=2 * START_US) == first
    assert refusal(live, view, "BUY", "11", "0.4", client_id="a") == "duplicate_id"
    assert (len(venue.submitted), len(venue.inherited)) == (1, 1)


def test_an_id_is_refused_long_after_its_order_is_forgotten_and_storing_costs_no_more(paper, view, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_CLOSED", 5)
    sizes = []
    for number in range(100, 130):
        before = len(paper.entries)
        paper.cancel(paper.place(view, "BUY", "10", "0.4", client_id=str(number)))
        paper.wait()
        sizes.append(sum(map(len, paper.entries[before:])))
    assert len(paper.ledgers.snapshot.paper.closed) == 5 and len(set(sizes[1:])) == 1
    assert refusal(paper, view, "BUY", "10", "0.4", client_id="100") == "duplicate_id"


def test_cash_profit_and_settlement(view):
    view.record = replace(view.record, fee=Fee("0.07", "1"))
    paper = Harness(view).open(cash=D(100))
    paper.place(view, "BUY", "150", "0.46")
    assert paper.account().available == D("28.3918")
    paper.wait()
    account = paper.account()
    assert [(fill.price, fill.size, fill.fee) for fill in account.fills] == [
        (D("0.46"), 50, D("0.8694")),
        (D("0.45"), 100, D("1.7325")),
    ]
    assert (account.cash, account.marked, account.worst_case) == (D("29.3981"), D("-4.6019"), D("-70.6019"))
    paper.place(view, "SELL", "75", "0.43")
    assert refusal(paper, view, "SELL", "76", "0.5") == "not_enough_shares"
    paper.wait()
    assert (paper.account().cash, paper.account().realised) == (D("60.36133"), D("-4.33772"))
    paper.settle(view.record.with_result(("0.5", "0.5"), final=True))
    account = paper.account()
    assert (account.cash, account.realised, account.positions) == (D("97.86133"), D("-2.13867"), [])
    assert paper.updates[-1].payout.payout == D("37.5")
    assert [update.seq for update in paper.updates] == list(range(1, account.seq + 1))
    before = msgspec.json.encode(paper.ledgers.snapshot)
    paper.restart()
    assert msgspec.json.encode(paper.ledgers.snapshot) == before


def test_open_orders_of_all_accounts_reserve_their_worst_case(paper, view):
    paper.open("other")
    first = paper.place(view, "BUY", "600", "0.4")
    assert refusal(paper, view, "BUY", "26", "0.4", account="other") == "daily_loss"
    assert paper.place(view, "BUY", "400", "0.5", outcome="No")  # it cannot lose in the result that the first loses in
    paper.cancel(first)
    assert refusal(paper, view, "BUY", "26", "0.4", account="other") == "daily_loss"
    paper.wait()
    assert paper.place(view, "BUY", "26", "0.4", account="other")


def test_a_position_can_be_closed_after_the_breaker_has_tripped(view):
    paper = Harness(view, max_daily_loss=45).open()
    paper.place(view, "BUY", "100", "0.45")
    paper.wait()
    assert paper.switch().breaker_tripped
    paper.place(view, "SELL", "100", "0.43")
    paper.wait()
    assert (paper.account().realised, refusal(paper, view, "BUY", "5", "0.4")) == (-2, "daily_loss")
    paper.at_us += DAY_US
    assert paper.place(view, "BUY", "100", "0.4")


def test_a_silent_bot_s_orders_are_cancelled(view):
    paper = Harness(view).open(cancel_after_secs=5).open("patient")
    orders = [paper.place(view, "BUY", "10", "0.4", account=name) for name in ("bot", "patient")]
    paper.wait(4000)
    paper.open(cancel_after_secs=5)
    paper.wait(5000)
    assert paper.order(orders[0]).state == "open"
    paper.wait()
    assert [paper.outcome(order)[:2] for order in orders] == [("cancelled", "bot_silent"), ("open", None)]


def test_a_market_that_ends_has_its_orders_cancelled(paper, view):
    order = paper.place(view, "BUY", "10", "0.4")
    paper.settle(replace(view.record, state="closed"))
    paper.wait()
    assert paper.outcome(order) == ("cancelled", "market_closed", 0)


@pytest.mark.parametrize(
    ("change", "ending"),
    [
        (lambda live, view, venue: live.system.halt("lunch"), ("cancelled", "halted")),
        (lambda live, view, venue: live.wait(3_600_000), ("rejected", "timed_out")),
        (lambda live, view, venue: setattr(view, "status", "stale"), ("rejected", "not_live")),
        (lambda live, view, venue: setattr(view, "source", "replay"), ("rejected", "wrong_source")),
        (lambda live, view, venue: setattr(live, "leading", False), ("rejected", "timed_out")),
        (lambda live, view, venue: setattr(live, "health", Conditions(3)), ("rejected", "degraded")),
        (lambda live, view, venue: setattr(venue, "why_not", "restarting"), ("rejected", "venue_unavailable")),
    ],
)
def test_an_order_is_checked_again_between_storing_and_sending(live, view, venue, change, ending):
    live.stores = False
    order = live.place(view, "BUY", "10", "0.4")
    assert (venue.submitted, live.updates) == ([], [])
    change(live, view, venue)
    live.stores = True
    live.wait(3000)
    assert (venue.submitted, live.outcome(order)[:2]) == ([], ending)


def test_a_signed_order_is_stored_before_it_is_sent(live, view, venue):
    venue.signs_late = True
    order = live.place(view, "BUY", "10", "0.4")
    live.stores = False
    venue.report(Signed(order, "0xabc", "{}"))
    live.commit()
    assert venue.submitted == []
    live.stores = True
    live.commit()
    assert [each.venue_id for each in venue.submitted] == ["0xabc"]


def test_halt_and_cancels_do_not_wait_for_storage_and_a_successor_repeats_them(live, view, venue):
    orders = [live.place(view, "BUY", "10", "0.4") for _ in range(2)]
    live.cancel(orders[0])
    live.restart()
    live.stores = False
    live.system.halt("lunch")
    assert [order.id for order in venue.cancelled] == [orders[0], orders[0], orders[1]]


def test_a_partial_fill_is_one_and_a_repeated_report_changes_nothing(live, view, venue):
    order = live.place(view, "BUY", "100", "0.4")
    for report in [fill_report(order, 40), StateChanged(order, "open")] * 2:
        venue.report(report)
    assert live.outcome(order) == ("partly_filled", None, 40)
    venue.report(StateChanged(order, "cancelled"))
    assert (live.outcome(order), live.account().positions[0].size) == (("cancelled", None, 40), 40)


def test_an_unknown_order_blocks_its_market_and_a_fill_after_its_rejection_is_booked(live, view, venue):
    order = live.place(view, "BUY", "10", "0.4")
    venue.report(StateChanged(order, "unknown"))
    assert refusal(live, view, "BUY", "10", "0.4") == "unknown_order"
    venue.report(StateChanged(order, "rejected", "not_placed", may_fill=True))
    live.place(view, "BUY", "10", "0.4")
    venue.report(fill_report(order, 4))
    assert live.outcome(order) == ("cancelled", None, 4)
    venue.report(fill_report(order, 6, "f2"))
    live.commit()
    assert (live.outcome(order), live.account().positions[0].size) == (("filled", None, 10), 10)
    assert (live.switch().halted, venue.cancelled) == (False, [])


def test_a_failed_settlement_is_taken_back_and_stays_reserved(live, view, venue):
    order = live.place(view, "BUY", "140", "0.4")
    venue.report(fill_report(order, 140))
    venue.report(fill_report(order, 140, status="failed"))
    account = live.account()
    assert (account.cash, account.available, account.positions, account.daily_loss) == (500, 444, [], 56)
    assert refusal(live, view, "BUY", "11", "0.4") == "daily_loss"
    venue.report(fill_report(order, 140, status="confirmed"))
    assert (live.account().cash, live.account().daily_loss, live.order(order).filled) == (444, 56, 140)


def test_paper_and_live_never_mix(live, view, venue):
    live.open("rehearsal")
    live.place(view, "BUY", "100", "0.45", account="rehearsal")
    live.wait()
    assert (venue.submitted, live.report().open_cost, live.report(mode="live").open_cost) == ([], "45", "0")
    decision = live.offer(event("no", "0.4", "0.5", first=5))
    assert (msgspec.to_builtins(decision)["type"], len(venue.submitted)) == ("sent", 2)
    live.live = None
    live.restart()
    assert refusal(live, view, "BUY", "10", "0.4") == "wrong_mode"
