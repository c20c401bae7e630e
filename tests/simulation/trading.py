"""Seeded schedules of traders under crashes, pauses, a split NATS and a Redis that fails.

python -m tests.simulation.trading FIRST COUNT
"""

import logging
import random
import sys
import types
from collections import Counter
from decimal import Decimal

import msgspec
from redis import ConnectionError as RedisConnectionError

from polybus.exchange.executor import Matched, StateChanged
from polybus.runtime.cluster.membership import Membership
from polybus.runtime.config.trading import TraderSettings
from polybus.trader.journal_writer import JournalWriter
from polybus.trader.store import Copy, JournalHead, Written
from polybus.trading.engine import LiveTrading, TradingEngine
from polybus.trading.entries import Entry
from polybus.trading.ledger import Ledger
from polybus.trading.manager import SEND_WITHIN_US
from polybus.trading.risk import Conditions
from polybus.trading.state import LedgerState
from polybus.wire.accounts import CancelOrders, OpenAccount
from polybus.wire.errors import RequestError
from tests.simulation.network import Broker, Clock, Port, Time
from tests.support.arbitrage import View
from tests.support.trading import place_request

STEP_SECS, FAULT_SECS, CALM_SECS = 0.05, 25, 20
SETTINGS = TraderSettings(max_trade_cost=30, max_event_cost=90, max_total_cost=200, max_daily_loss=120)
encode = msgspec.json.encode


class SimulatedRedis:
    """The `Store`, in memory. A command takes a step each way, and either half can be delayed or lost."""

    def __init__(self, world):
        self.world, self.stored, self.lease_until = world, (JournalHead(), b"", ()), 0
        self.frozen_until = self.failing_until = 0

    @types.coroutine
    def _travel(self):
        yield
        while self.world.time.now < self.frozen_until:
            yield
        if self.world.time.now < self.failing_until and self.world.rng.random() < 0.4:
            raise RedisConnectionError("lost")

    async def _command(self, work):
        await self._travel()
        result = work()
        await self._travel()
        return result

    def copy(self):
        head, state, entries = self.stored
        ledger = Ledger(10, msgspec.json.decode(state, type=LedgerState) if state else None)
        for entry in entries:
            ledger.apply(msgspec.json.decode(entry, type=Entry))
        return Copy(head, ledger, len(entries))

    async def head(self):
        return await self._command(lambda: self.stored[0])

    async def is_leased(self):
        return await self._command(lambda: self.world.time.now < self.lease_until)

    async def load(self, known=None):
        return await self._command(self.copy)

    async def write(self, over, head, content, halt_taken):
        state, entries = (
            (encode(content), ()) if isinstance(content, LedgerState) else (b"", tuple(map(encode, content)))
        )

        def work():
            if self.stored[0].revision != over.revision:
                return None
            assert head.term >= self.stored[0].term, "an older term has stored"
            self.stored = (head, state, ()) if state else (head, self.stored[1], self.stored[2] + entries)
            self.lease_until = self.world.time.now + 5
            return Written(None)

        return await self._command(work)


class HostMarker:
    head = JournalHead()

    def read(self):
        return self.head

    def write(self, head):
        self.head = head


class Venue:
    """Fills orders in parts, at their limit. It outlives the traders, and checks what they may never do."""

    def __init__(self, world):
        self.world, self.orders, self.fills, self.resting = world, {}, {}, set()

    def submit(self, order):
        assert order.id not in self.orders, f"{order.id} was sent twice"
        assert self.world.redis.stored_has(order.id), f"{order.id} was sent before it was stored"
        self.orders[order.id], self.fills[order.id] = order, []
        self.resting.add(order.id)

    def step(self):
        rng = self.world.rng
        for name in sorted(self.resting):
            if rng.random() < 0.02:
                order, fills = self.orders[name], self.fills[name]
                left = order.size - sum(fill.size for fill in fills)
                size = rng.choice([left, min(left, Decimal(3))])
                fills.append(Matched(name, f"{name}/{len(fills)}", order.price, size, Decimal(0), maker=True))
                self.resting -= {name} if size == left else set()
                self._check_limits()

    def _check_limits(self):
        cost, shares = Counter(), Counter()
        for name, order in self.orders.items():
            for fill in self.fills[name]:
                cost[order.market] += fill.size * fill.price
                shares[order.market, order.outcome] += fill.size
        loss = cost.total() - sum(min(shares[market, "Yes"], shares[market, "No"]) for market in cost)
        assert max(cost.values()) <= SETTINGS.max_event_cost and cost.total() <= SETTINGS.max_total_cost
        assert loss <= SETTINGS.max_daily_loss, "the daily loss was passed"


class VenueExecutor:
    def __init__(self, node, report):
        self.node, self.venue, self.report, self.tracked = node, node.world.venue, report, {}

    def refusal(self, record, source):
        return None

    def prepare(self, order, record):
        return True

    def submit(self, order, record, signed):
        self.venue.submit(order)
        self.tracked[order.id] = order

    def cancel(self, orders):
        self.venue.resting -= {order.id for order in orders}

    def reconcile(self, orders):
        for order, _ in orders:
            self.tracked[order.id] = order
            self.report(StateChanged(order.id, "unknown"))

    def poll(self):
        for name, order in list(self.tracked.items()):
            for fill in self.venue.fills.get(name, ()):
                self.report(fill)
            if name in self.venue.resting:
                self.report(StateChanged(name, "open"))
            elif name in self.venue.orders or self.node.now_us() > order.created_us + SEND_WITHIN_US + 500_000:
                self.report(StateChanged(name, "cancelled" if name in self.venue.orders else "rejected"))
                del self.tracked[name]


class Node:
    def __init__(self, world, name):
        self.world, self.paused_until, self.executor, self._sync = world, 0, None, None
        self.clock, self.port = (
            Clock(world.time, world.rng.uniform(0, 99), world.rng.uniform(-0.2, 0.2)),
            Port(world.bus),
        )
        self.membership = Membership("trader", name, self.port, self.clock)
        self.writer = JournalWriter(world.redis, world.marker, name, self.clock, self.membership, self)
        self.now_us, self.book = self.clock.wall_us, world.views.get

    def conditions(self):
        return Conditions(0, self.writer.can_store)

    def leads(self):
        return self.writer.engine is not None

    def wake(self):
        pass

    def start_engine(self, journal):
        def executor(report):
            self.executor = VenueExecutor(self, report)
            return self.executor

        return TradingEngine(journal, SETTINGS, self, LiveTrading(executor, SETTINGS, {"bot"}, set()))

    def announce(self, update):
        self.world.announced.setdefault(update.seq, update)
        assert self.world.announced[update.seq] == update or self.world.rolled_back, "two messages had one number"

    def step(self):
        self.port.deliver()
        self.membership.tick()
        self._sync = self._sync or self.writer.sync()
        try:
            self._sync.send(None)
        except StopIteration:
            self._sync = None
        if engine := self.writer.engine:
            self.executor.poll()
            engine.advance()

    def stop(self):
        self.port.reconnect()
        self.world.bus.ports.remove(self.port)
        if self._sync:
            self._sync.close()


class TradingWorld:
    def __init__(self, seed):
        self.rng, self.time = random.Random(seed), Time()
        self.bus, self.marker = Broker(self.time, lambda *message: None), HostMarker()
        self.views = {view.record.market: view for view in (View(n, {"0.6": "99"}, {"0.6": "99"}) for n in range(1, 5))}
        self.redis, self.venue = SimulatedRedis(self), Venue(self)
        self.redis.stored_has = lambda name: self.rolled_back or self.redis.copy().ledger.find(name)
        self.announced, self.requests, self.faults = {}, [], []
        self.rolled_back, self._names, self._split_until, self._backup = False, 0, 0, None
        self.nodes = []
        for _ in range(2):
            self._start()

    def run(self):
        while self.time.now < FAULT_SECS + CALM_SECS:
            self.time.now += STEP_SECS
            if self.time.now < FAULT_SECS and self.rng.random() < 0.02:
                self._fault()
            for node in self.nodes:
                node.port.reaches = [node.port] if self.time.now < self._split_until else None
            for node in self.rng.sample(self.nodes, len(self.nodes)):
                if self.time.now >= node.paused_until:
                    self._ask(node)
                    node.step()
            self.venue.step()
        self._check_end()
        for node in self.nodes:
            node.stop()
        return self

    def _start(self):
        self._names += 1
        self.nodes.append(Node(self, f"trader-{self._names}"))

    def _fault(self):
        rng, until = self.rng, self.time.now + self.rng.uniform(0.2, 8)
        node = rng.choice([each for each in self.nodes if each.leads()] * 2 + self.nodes)
        kind = rng.choice(["crash", "pause", "split", "freeze", "fail"] * 4 + ["roll_back"])
        self.faults.append((round(self.time.now, 2), kind))
        if kind == "crash":
            node.stop()
            self.nodes.remove(node)
            self._start()
        elif kind == "pause":
            node.paused_until = until
        elif kind == "split":
            self._split_until = until
        elif kind == "freeze":
            self.redis.frozen_until = until
        elif kind == "fail":
            self.redis.failing_until = until
        elif self._backup and self._backup != self.redis.stored and self.marker.head[:2] > self._backup[0][:2]:
            self.redis.stored, self.rolled_back = self._backup, True
        self._backup = self._backup or self.redis.stored

    def _ask(self, node):
        """A bot that repeats its requests, to whichever trader believes that it leads."""
        rng, engine = self.rng, node.writer.engine
        if engine is None or rng.random() < 0.7:
            return
        view, outcome = rng.choice(list(self.views.values())), rng.choice(["Yes", "No"])
        new = place_request(view, "BUY", rng.randint(5, 40), "0.5", outcome=outcome, client_id=str(len(self.requests)))
        try:
            engine.open_account(OpenAccount(account="bot", cancel_after_secs=None))
            if self.time.now > FAULT_SECS + CALM_SECS / 2 or rng.random() < 0.1:
                engine.cancel(CancelOrders(account="bot"))
            elif self.requests and rng.random() < 0.6:
                request = rng.choice(self.requests[-8:])
                engine.place(request, self.views[request.market].record)
            else:
                self.requests.append(new)
                engine.place(new, view.record)
        except RequestError:
            pass

    def _check_end(self):
        ledger = self.redis.copy().ledger
        assert sum(node.leads() for node in self.nodes) == 1, "no trader acts, or two do"
        if self.rolled_back:
            assert ledger.state.halt_reason, "a journal that went back did not halt trading"
            return
        assert not ledger.state.open, "an order never ended"
        for name, fills in self.venue.fills.items():
            assert ledger.find(name).order.filled == sum(fill.size for fill in fills), f"a fill of {name} is lost"
        for update in self.announced.values():
            assert ledger.find(update.order.id), f"{update.order.id} was announced, and is lost"


if __name__ == "__main__":
    logging.disable()
    first, count = map(int, sys.argv[1:])
    failed = 0
    for seed in range(first, first + count):
        world = TradingWorld(seed)
        try:
            world.run()
        except AssertionError as error:
            failed += 1
            print(f"seed {seed} {world.faults}: {error}", flush=True)
    print(f"{count - failed} passed, {failed} failed")
    sys.exit(bool(failed))
