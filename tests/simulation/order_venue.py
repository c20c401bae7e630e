"""A venue for the schedules of traders: it fills orders in parts at their limit, and some settlements fail."""

from decimal import Decimal

from msgspec.structs import replace

from polybus.exchange.executor import FillReport, Signed, StateChanged
from polybus.trading.core.sending import SEND_WITHIN_US
from tests.support.judge import Token
from tests.support.trading import FakeTransactions

DAY_SECS = 8
SKEW_SECS = 0.3
"""Nothing settles this close to midnight, where the traders' clocks disagree about the day."""


class OrderVenue:
    """It outlives the traders, and checks what they may never do."""

    def __init__(self, world):
        self.world, self.orders, self.fills, self.resting = world, {}, {}, set()
        self._settlements, self._day = [], 0

    def all_fills(self):
        return [fill for fills in self.fills.values() for fill in fills.values()]

    def submit(self, order):
        assert order.id not in self.orders, f"{order.id} was sent twice"
        assert self.world.rolled_back or self.world.redis.has_stored(order), f"{order.id} was sent before it was stored"
        self.orders[order.id], self.fills[order.id] = order, {}
        self.resting.add(order.id)

    def step(self):
        rng, now = self.world.rng, self.world.time.now
        if now // DAY_SECS > self._day:
            self._day = now // DAY_SECS
            self.world.judge.midnight()
        for name in sorted(self.resting):
            if rng.random() < 0.06:
                self._match(self.orders[name])
        if SKEW_SECS < now % DAY_SECS < DAY_SECS - SKEW_SECS:
            due = [each for each in self._settlements if each[0] <= now]
            self._settlements = [each for each in self._settlements if each[0] > now]
            for _, fill in sorted(due, key=lambda each: each[0]):
                self._settle(fill)

    def _match(self, order):
        rng, fills, now = self.world.rng, self.fills[order.id], self.world.time.now
        left = order.size - sum(fill.size for fill in fills.values())
        size = rng.choice([left, left, min(left, Decimal(3))])
        fill = FillReport(order.id, f"{order.id}/{len(fills)}", "matched", order.price, size, Decimal(0), maker=True)
        fills[fill.id] = fill
        if size == left:
            self.resting.remove(order.id)
        for status in rng.choices([["confirmed"], ["failed"], ["failed", "confirmed"]], [8, 1, 1])[0]:
            now += rng.uniform(0.1, 2)
            self._settlements.append((now, replace(fill, status=status)))

    def _settle(self, fill):
        order, world = self.orders[fill.order], self.world
        self.fills[order.id][fill.id] = fill
        if fill.status == "confirmed" and not world.rolled_back:  # no limit holds once the journal has lost orders
            record = world.views[order.market].record
            token = Token(record.basket.id if record.basket else record.market, record.market, order.outcome == "Yes")
            shares = fill.size if order.side == "BUY" else -fill.size
            times = {"placed_at": order.created_us / 1e6, "now": world.time.venue_ms / 1000}
            world.judge.trade(order.account, order.id, token, shares, -shares * fill.price, **times)


class VenueExecutor:
    max_batch = None
    shows_in_book = False

    def __init__(self, node, report):
        self.node, self.venue, self.report, self.tracked = node, node.world.venue, report, {}
        self.transactions = FakeTransactions()
        self._reported = set()

    def refusal(self, batch):
        return None

    def blocks(self):
        return []

    def prepare(self, order, record):
        self.report(Signed(order.id, f"hash of {order.id}", ""))
        return False

    def submit(self, batch, last_check):
        for order, _, _ in batch:
            self.venue.submit(order)
            self.tracked[order.id] = order

    def cancel(self, orders):
        self.venue.resting -= {order.id for order in orders}

    def adopt(self, orders):
        for order, *_ in orders:
            self.tracked[order.id] = order
            self.report(StateChanged(order.id, "unknown"))

    def poll(self):
        for name, order in self.tracked.items():
            reports = list(self.venue.fills.get(name, {}).values())
            if name in self.venue.resting:
                reports.append(StateChanged(name, "open"))
            elif name in self.venue.orders or self.node.now_us() > order.created_us + SEND_WITHIN_US + 500_000:
                reports.append(StateChanged(name, "cancelled" if name in self.venue.orders else "rejected"))
            for report in reports:
                if report not in self._reported:
                    self._reported.add(report)
                    self.report(report)
