"""Seeded schedules of traders under crashes, pauses, a split NATS and a Redis that fails.

python -m tests.simulation.trading FIRST COUNT

Two live bots, a live strategy and a paper bot trade through days of eight seconds.
The venue's wallet judges the limits.
"""

import logging
import random
import sys
import types
from collections import Counter
from decimal import Decimal
from unittest.mock import patch

import msgspec
from msgspec.structs import replace
from redis import ConnectionError as RedisConnectionError

from polybus.runtime.cluster.membership import Membership
from polybus.runtime.config.trading import AccountSettings, TraderSettings
from polybus.trader.journal_writer import JournalWriter
from polybus.trader.store import Copy, JournalHead
from polybus.trading.core import engine
from polybus.trading.core.context import Conditions
from polybus.trading.core.entries import RowsArchived
from polybus.trading.ledgers import Ledgers, LedgersSnapshot, StoredEntry
from polybus.trading.settings import TradingSettings
from polybus.trading.system import TradingSystem
from polybus.wire.accounts import AccountUpdate, CancelOrders, OpenAccount
from polybus.wire.errors import RequestError
from polybus.wire.history import FillRow
from tests.simulation.network import Broker, Clock, Port, Time
from tests.simulation.order_venue import DAY_SECS, OrderVenue, VenueExecutor
from tests.support.arbitrage import View, event, opportunity
from tests.support.judge import draw_limits, judge_of
from tests.support.trading import live_settings, place_request

STEP_SECS, FAULT_SECS, CALM_SECS = 0.05, 25, 20
BOTS = ("bot", "other")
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
        ledgers = Ledgers(10, msgspec.json.decode(state, type=LedgersSnapshot) if state else None)
        for entry in entries:
            ledgers.apply(msgspec.json.decode(entry, type=StoredEntry))
        return Copy(head, ledgers, len(entries))

    def has_stored(self, order):
        _, state, entries = self.stored
        return any(f'"hash of {order.id}"'.encode() in each for each in (state, *entries))

    async def head(self):
        return await self._command(lambda: self.stored[0])

    async def is_leased(self):
        return await self._command(lambda: self.world.time.now < self.lease_until)

    async def load(self, known=None):
        return await self._command(self.copy)

    async def write(self, over, head, content, taken):
        state, entries = (
            (encode(content), ()) if isinstance(content, LedgersSnapshot) else (b"", tuple(map(encode, content)))
        )

        def work():
            if self.stored[0].revision != over.revision:
                return None
            assert head.term >= self.stored[0].term, "an older term has stored"
            self.stored = (head, state, ()) if state else (head, self.stored[1], self.stored[2] + entries)
            self.lease_until = self.world.time.now + 5
            return {}

        return await self._command(work)


class HostMarker:
    head = JournalHead()

    def read(self):
        return self.head

    def write(self, head):
        self.head = head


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
        return self.writer.system is not None

    def wake(self):
        pass

    def start_system(self, journals):
        def executor(report):
            self.executor = VenueExecutor(self, report)
            return self.executor

        return TradingSystem(journals, self.world.settings, self, executor)

    def announce(self, update):
        if isinstance(update, AccountUpdate):
            first = self.world.announced.setdefault((update.account, update.seq), update)
            assert first == update or self.world.rolled_back, "two messages had one number"

    def step(self):
        self.port.deliver()
        self.membership.tick()
        self._sync = self._sync or self.writer.sync()
        try:
            self._sync.send(None)
        except StopIteration:
            self._sync = None
        if system := self.writer.system:
            self._archive(system)
            self.executor.poll()
            system.advance()

    def _archive(self, system):
        journal = system.journals.of["live"]
        if (rows := journal.ledger.state.unarchived) and system.queue.stored == system.queue.length:
            for row in rows:
                self.world.history.setdefault(row.key, []).append(row)
            journal.append(RowsArchived(len(rows)))

    def stop(self):
        self.port.reconnect()
        self.world.bus.ports.remove(self.port)
        if self._sync:
            self._sync.close()


class TradingWorld:
    def __init__(self, seed):
        self.rng, self.time = random.Random(seed), Time()
        self.bus, self.marker = Broker(self.time, lambda *message: None), HostMarker()
        self.singles = [View(number, {"0.6": "999"}, {"0.6": "999"}) for number in range(1, 4)]
        self.basket = event("no", {"0.4": "30"}, {"0.5": "30"}, first=10)
        self.views = {view.record.market: view for view in (*self.singles, *self.basket)}
        mode, accounts = draw_limits(self.rng, BOTS[0])
        own = {name: AccountSettings(**fields) for name, fields in accounts.items()}
        self.settings = TradingSettings(TraderSettings(), live_settings(BOTS, ["no_basket"], **mode), own)
        self.judge = judge_of(mode, accounts, notice_secs=20)
        self.redis, self.venue = SimulatedRedis(self), OrderVenue(self)
        self.announced, self.history, self.requests, self.faults, self.seen = {}, {}, [], [], Counter()
        self.rolled_back, self._names, self._split_until, self._backup = False, 0, 0, None
        self.nodes = []
        for _ in range(2):
            self._start()

    def run(self):
        with patch.object(engine, "DAY_US", DAY_SECS * 10**6):
            return self._run()

    def _run(self):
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
        """Bots that repeat their requests, to whichever trader believes that it leads."""
        rng, system = self.rng, node.writer.system
        if system is None or rng.random() < 0.6:
            return
        account = rng.choice([BOTS[0], *BOTS, "paper"])
        try:
            system.open_account(OpenAccount(account=account, cancel_after_secs=None))
            if self.time.now > FAULT_SECS + CALM_SECS / 4 or rng.random() < 0.08:
                system.engine_of(account).cancel(CancelOrders(account=account))
            elif rng.random() < 0.05:
                found = opportunity(self.basket, node.now_us())
                system.baskets.consider(found)
                system.baskets.consider(replace(found, type="closed", reason="gone"))
            else:
                is_repeat = self.requests and rng.random() < 0.3
                request = rng.choice(self.requests[-8:]) if is_repeat else self._new_request(system, account)
                system.bots_engine(request.account).place(request.as_batch(), [self.views[request.market].record])
        except RequestError as refusal:
            self.seen[refusal.code] += 1

    def _new_request(self, system, account):
        rng, fields = self.rng, {"account": account, "client_id": str(len(self.requests))}
        held = list(system.engine_of(account).ledger.state.accounts[account].lots.values())
        if held and rng.random() < 0.4:
            lot = rng.choice(held)
            price = rng.choice(["0.5", "0.5", "0.3", "0.6"])
            request = place_request(self.views[lot.market], "SELL", lot.size, price, outcome=lot.outcome, **fields)
        else:
            outcome = rng.choice(["Yes", "Yes", "Yes", "No"])
            request = place_request(
                rng.choice(self.singles), "BUY", rng.randint(5, 50), "0.5", outcome=outcome, **fields
            )
        self.requests.append(request)
        return request

    def _check_end(self):
        state = self.redis.copy().ledgers.snapshot.live
        assert sum(node.leads() for node in self.nodes) == 1, "no trader acts, or two do"
        self.seen.update(order.account for order in self.venue.orders.values())
        self.seen["sales of earlier shares"] += self.judge.sold_earlier
        self.seen["near the loss limit"] += self.judge.deepest > Decimal("0.8")
        if self.rolled_back:
            assert state.halt_reason, "a journal that went back did not halt trading"
            return
        assert not state.open, "an order never ended"
        for name, account in state.accounts.items():
            assert account.cash - account.budget == self.judge.holders[name].cash, f"a fill of {name} is lost"
        fills = {rows[-1].id: rows[-1].status for rows in self.history.values() if isinstance(rows[0], FillRow)}
        assert fills == {fill.id: fill.status for fill in self.venue.all_fills()}, "the history lacks a fill"
        self.seen.update(fills.values())
        for update in self.announced.values():
            if update.order and update.order.mode == "live":
                assert update.order.id in state.watched | state.closed, f"{update.order.id} was announced, and is lost"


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
