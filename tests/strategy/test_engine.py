from decimal import Decimal

import pytest
from msgspec.structs import replace

from polybus.strategy import Ladder, Proposal
from polybus.wire.market import Fee
from tests.support.arbitrage import START_US, Bench, View, event


@pytest.fixture
def views():
    return event("no", "0.4", "0.5")


def test_an_opportunity_keeps_its_id_from_opened_to_closed(views):
    bench = Bench(views)
    bench.wait(200)
    bench.change(views[0].quote(no={"0.4": "60"}))
    bench.change(views[0].quote(no={"0.5": "60"}))
    assert bench.story == ["opened", "changed", "gone"]
    assert [(each.revision, each.profit) for each in bench.sent] == [(1, "10"), (2, "6"), (2, "6")]
    assert {(each.id, each.opened_us) for each in bench.sent} == {(bench.sent[0].id, START_US)}
    bench.wait(200)
    bench.change(views[0].quote(no={"0.4": "100"}))
    assert (bench.sent[-1].type, bench.sent[-1].key) == ("opened", bench.sent[0].key)
    assert bench.sent[-1].id != bench.sent[0].id


def test_an_open_one_is_repeated_before_it_expires(views):
    bench = Bench(views)
    for step in range(35):  # changes that leave its figures alone
        bench.wait(100)
        bench.change(views[0].quote(no={"0.4": "100", "0.9": str(step + 1)}))
    bench.wait(2000)
    times = [((each.sent_us - START_US) // 1000, (each.expires_us - START_US) // 1000) for each in bench.sent]
    assert times == [(ms, ms + 3000) for ms in range(0, 6000, 1000)]
    assert {each.revision for each in bench.sent} == {1}


@pytest.mark.parametrize("status", ["stale", "suspect", "closed", "something new"])
def test_a_leg_that_is_not_live_closes_it_at_once(views, status):
    bench = Bench(views)
    views[1].status = status
    bench.change(views[1])
    bench.wait(5000)
    assert bench.story == ["opened", "not_live"]


def test_the_live_members_that_remain_open_anew():
    views = event("no", "0.4", "0.5", "0.9")
    bench = Bench(views)
    views[2].status = "stale"
    bench.change(views[2])
    bench.wait(100)
    assert (bench.story, len(bench.sent[-1].legs)) == (["opened", "not_live", "opened"], 2)


def test_leaving_the_worker_closes_it_and_leaves_nothing_behind(views):
    bench = Bench(views)
    for view in [*views, *views]:
        bench.engine.removed(view, bench.now_us)
    bench.wait(5000)
    assert bench.story == ["opened", "removed"]
    assert not (bench.engine._entries or bench.engine._groups or bench.engine._passing)


def test_a_new_fee_is_applied_without_a_book_change(views):
    bench = Bench(views)
    views[1].record = replace(views[1].record, fee=Fee("0.04", "1"))
    bench.change(views[1])
    bench.wait(100)
    assert [each.profit for each in bench.sent] == ["10", "9"]


def test_members_that_move_one_after_another_are_no_opportunity():
    views = event("no", "0.51", "0.51")
    bench = Bench(views, confirm_ms=20)
    bench.change(views[0].quote(no={"0.41": "100"}))
    bench.wait(19)
    bench.change(views[1].quote(no={"0.61": "100"}))
    bench.wait(1000)
    assert bench.sent == []
    bench.change(views[1].quote(no={"0.51": "100"}))
    bench.wait(20)
    assert bench.story == ["opened"]


def test_half_a_batch_does_not_close_it(views):
    bench = Bench(views)
    bench.change(views[0].quote(no={"0.6": "100"}), views[1].quote(no={"0.3": "100"}))
    bench.wait(100)
    assert bench.story == ["opened", "changed"]


def test_a_basket_of_live_books_does_not_wait_for_them_to_be_verified(views):
    views[0].verified = False
    assert Bench(views).story == ["opened"]


def test_a_pair_closes_when_its_book_stays_unverified():
    view = View(1, {"0.45": "30"}, {"0.5": "100"}, mirror=False)
    bench = Bench([view])
    view.verified = False
    bench.change(view.quote({"0.4": "30"}, {"0.5": "100"}))
    bench.wait(5000)
    assert bench.story == ["opened", "unverified"]


def test_depth_is_walked_only_for_the_group_that_changed_and_at_a_bounded_rate(views):
    fair = event("no", "0.51", "0.51", name="other", first=10)
    bench = Bench([*views, *fair])
    for step in range(1000):
        bench.wait(1)
        bench.change(fair[0].quote(no={f"0.5{step % 9 + 1}": "100"}))
    assert sum(bench.engine.counts.walks.values()) == 2  # to open, and to repeat
    for step in range(1000):
        bench.wait(1)
        bench.change(views[0].quote(no={"0.4": str(10 + step % 7)}))
    assert sum(bench.engine.counts.walks.values()) == 12


def test_a_large_basket_is_updated_less_often_but_closes_at_once():
    views = event("no", *["0.93"] * 17)
    bench = Bench(views)
    bench.change(views[0].quote(no={"0.92": "100"}))
    bench.wait(299)
    assert bench.story == ["opened"]
    bench.wait(1)
    bench.change(*(view.quote(no={"0.95": "100"}) for view in views))
    assert bench.story == ["opened", "changed", "gone"]


@pytest.mark.parametrize(
    ("copies", "size", "payout"),
    [(0, "5", "1"), (2, "5", "1"), (1, "5.001", "1"), (1, "0", "1"), (1, "NaN", "1"), (1, "5", "2"), (1, "5", "0")],
)
def test_a_senseless_proposal_is_refused(views, copies, size, payout):
    with pytest.raises(ValueError, match=r"ladder|multiple|cannot pay"):
        Proposal([Ladder(views[0], "102")] * copies, Decimal(size), Decimal(payout))
