"""Whatever the order of quotes, fills and late cancels, a bot never holds more than it asked for.

The real client and the real live engine talk through a link that the test delays. The venue is played by the test.
"""

import asyncio
import random
from collections import Counter, deque
from decimal import Decimal

import msgspec
import pytest

from polybus.client import Account, Bid, MarketBook, Replica, RequestError, quoter
from polybus.client.account_link import AccountLink
from polybus.client.quote_plan import plan_quote
from polybus.exchange.executor import Released, StateChanged
from polybus.trading.requests import AccountRequests
from polybus.wire.accounts import Session
from tests.support.arbitrage import View
from tests.support.trading import FakeExecutor, Harness, fill_report, live_settings

MOST_SHARES = 60


class DelayedCluster:
    """It is the client's timeline and the trader's port. Messages wait until `deliver`, or until the next reply."""

    def __init__(self, view):
        self.view, self.venue = view, FakeExecutor()
        self.trader = Harness(view, live=live_settings(max_daily_loss=500), venue=self.venue).open().with_wallet(500)
        self.requests, self.now_us, self.book = 0, self.trader.now_us, self.trader.book
        self.link = AccountLink(self, "bot", Session(id="s", cancel_after_secs=None), 5, tuple)
        self.link.state.adopt(self.trader.account())

    def now(self):
        return self.trader.now_us() / 1e6

    def deliver(self, most=None):
        self.trader.commit()
        for update in self.trader.updates[:most]:
            self.link._take(update)
        del self.trader.updates[:most]

    async def request(self, subject, payload, timeout):
        self.requests += 1
        await asyncio.sleep(0)
        try:
            reply = await AccountRequests(self).answers[subject](self.trader.system, payload)
        except RequestError as refusal:
            reply = refusal.failure
        self.deliver()
        return msgspec.json.encode(reply)

    async def join(self, system, market):
        return self.view.record

    async def store(self, system):
        self.trader.commit()


class LateVenue:
    """Its fills can be reported after the cancellation that they came before."""

    def __init__(self, executor, rng):
        self._executor, self._random = executor, rng
        self.resting, self.held, self._unreported = {}, Decimal(0), deque()

    def step(self):
        executor, rng = self._executor, self._random
        action = rng.choice(["arrive", "arrive", "fill", "cancel", "report"])
        if action == "arrive" and executor.submitted:
            order = executor.submitted.pop(0)
            self.resting[order.id] = order.size
            executor.report(StateChanged(order.id, "open"))
        elif action == "fill" and self.resting:
            name = rng.choice(list(self.resting))
            size = min(self.resting[name], rng.choice([1, 6, 20]))
            self.resting[name] -= size
            self.held += size
            if size:
                self._unreported.append(fill_report(name, size, str(self.held), status="confirmed"))
        elif action == "cancel" and executor.cancelled and executor.cancelled[0].id in self.resting:
            del self.resting[name := executor.cancelled.pop(0).id]
            executor.report(StateChanged(name, "cancelled", may_fill=True))
            self._unreported.append(Released([name]))
        elif action == "report" and self._unreported:
            executor.report(self._unreported.popleft())

    @property
    def most_held(self):
        return self.held + sum(self.resting.values()) + sum(order.size for order in self._executor.submitted)


async def play(seed):
    rng, view = random.Random(seed), View(1, yes={"0.6": "100"}, no={"0.6": "100"})
    cluster = DelayedCluster(view)
    venue, account = LateVenue(cluster.venue, rng), Account(cluster, cluster.link, lambda token: True)
    book = MarketBook(view.record.market, Replica(), lambda: True, view.record)
    yes, calls, seen = book["Yes"], [], Counter()

    async def quote():
        room = MOST_SHARES - account.position(yes)
        sizes = rng.choice([[min(room, 20)], [min(room, 20)], [room], [room // 2, room // 2], []])
        prices = rng.choices(["0.38", "0.39", "0.4"], k=len(sizes))
        await account.quote(
            book, [Bid(yes, price, size) for price, size in zip(prices, sizes, strict=True) if size >= 5]
        )

    for _ in range(300):
        action = rng.random()
        if action < 0.12:
            calls.append(asyncio.create_task(quote()))
        elif action < 0.35:
            cluster.deliver(rng.randint(1, 3))
        elif action < 0.6:
            await asyncio.sleep(0)
        else:
            venue.step()
        assert venue.most_held <= MOST_SHARES, f"seed {seed}: it can hold {venue.most_held}"
        seen["near the cap"] += venue.held > MOST_SHARES - 20
    await asyncio.gather(*calls)
    for replacing in cluster.link._tasks:
        replacing.cancel()
    return seen


async def test_no_order_of_events_makes_a_quote_hold_more_than_was_asked_for():
    seen = [await play(seed) for seed in range(150)]
    assert sum(bool(each["near the cap"]) for each in seen) > 50


def without_late_fills(wanted, resting, may_fill, min_size, filled):
    return plan_quote(wanted, resting, [], min_size, filled)


def without_cancels_under_way(wanted, resting, may_fill, min_size, filled):
    return plan_quote(wanted, [each for each in resting if not each.cancel_requested], may_fill, min_size, filled)


def without_unseen_fills(wanted, resting, may_fill, min_size, filled):
    return plan_quote(wanted, resting, may_fill, min_size, {})


@pytest.mark.parametrize("broken", [without_late_fills, without_cancels_under_way, without_unseen_fills])
async def test_the_property_notices_a_rule_that_is_taken_out(monkeypatch, broken):
    monkeypatch.setattr(quoter, "plan_quote", broken)
    with pytest.raises(AssertionError, match="it can hold"):
        await test_no_order_of_events_makes_a_quote_hold_more_than_was_asked_for()
