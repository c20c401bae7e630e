from msgspec.structs import replace

from polybus.gateway.views import MAX_CLOSED, MAX_OPEN, MAX_SHOWN, Opportunities
from tests.support.arbitrage import event, opportunity

FOUND = opportunity(event("yes", "0.3", "0.3", "0.3"))
LASTS = (FOUND.expires_us - FOUND.sent_us) / 1e6


def test_one_that_is_not_repeated_expires_by_our_own_clock_and_can_come_back():
    held = Opportunities()
    held.receive(FOUND, 100)
    held.expire(100 + LASTS - 0.1)
    assert held.shown().open == [FOUND]
    held.expire(100 + LASTS)
    assert (held.shown().open, [each.reason for each in held.shown().closed]) == ([], ["expired"])
    held.receive(replace(FOUND, type="changed"), 110)
    assert (held.shown().count, held.shown().closed) == (1, [])


def test_a_closed_one_keeps_its_last_figures():
    held = Opportunities()
    held.receive(FOUND, 0)
    held.receive(replace(FOUND, type="closed", reason="gone", profit="0", legs=[]), 1)
    (closed,) = held.shown().closed
    assert (closed.reason, closed.profit, len(closed.legs)) == ("gone", "10", 3)


def test_it_is_bounded():
    held = Opportunities()
    for number in range(MAX_OPEN + 10):
        held.receive(replace(FOUND, id=str(number)), 0)
    assert (held.shown().count, len(held.shown().open)) == (MAX_OPEN, MAX_SHOWN)
    held.expire(LASTS)
    assert len(held.shown().closed) == MAX_CLOSED
