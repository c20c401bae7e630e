"""Seeded schedules: the order manager and the tracker trade on the simulator's engine, over a network that fails.

python -m tests.live.schedules 1000        # or FIRST COUNT
"""

import itertools
import random
import sys
from collections import Counter
from decimal import Decimal
from types import SimpleNamespace

import msgspec

from polybus.exchange.executor import Signed
from polybus.polymarket.trading.messages import (
    Accepted,
    AccountSnapshot,
    Cancel,
    Failed,
    Read,
    UserTrade,
    VenueOrder,
    decode_events,
)
from polybus.polymarket.trading.tracker import OrderTracker
from polybus.runtime.config.live import LiveSettings
from polybus.runtime.config.trading import TraderSettings
from polybus.sim import SimSettings, Venue
from polybus.sim.book import ONE
from polybus.sim.orders import OrderRefused, UserOrder
from polybus.sim.timeline import Timeline
from polybus.trader.live import holdings_of
from polybus.trading.engine import LiveTrading, TradingEngine
from polybus.trading.journal import Journal
from polybus.trading.ledger import Ledger
from polybus.trading.risk import Conditions
from polybus.wire.accounts import CancelOrders, OpenAccount, PlaceOrder
from polybus.wire.errors import RequestError
from tests.live.orders import record_of

START_MS = 1_800_000_000_000
STEP_MS = 100
TRADING_MS = 30_000
KEY = "api key"
LIVE = LiveSettings(max_trade_cost=60, max_event_cost=150, max_total_cost=250, max_daily_loss=200, reconcile_secs=5)
SETTINGS = TraderSettings()


class Trader:
    """One process, from its start to its death. It is the manager's context, and the shell around the tracker."""

    def __init__(self, world):
        self.world, self.alive, self.heartbeat_id = world, True, ""
        self.ledger = Ledger(10)
        for entry in world.stored:
            self.ledger.apply(entry)
        self.journal = Journal(self.ledger, lambda message: None)
        self.engine = TradingEngine(self.journal, SETTINGS, self, LiveTrading(self._executor, LIVE, {"maker"}, set()))
        self.engine.open_account(OpenAccount(account="maker", cancel_after_secs=None))
        self._connect()

    def now_us(self):
        return int(self.world.network.now * 1000)

    @property
    def now(self):
        return self.world.network.now / 1000

    def conditions(self):
        return Conditions(0)

    def leads(self):
        return True

    def book(self, market):
        tokens = dict.fromkeys(self.world.venue.market(market).tokens)
        return SimpleNamespace(status="live", source="sim", event_ms=self.now_us() // 1000, books=tokens)

    def step(self):
        if unstored := self.journal.unstored[: self.world.random.choice([0, 1, 99, 99, 99])]:
            self.world.stored += unstored
            self.journal.mark_stored(self.journal.stored + len(unstored))
        self.engine.advance()
        for request in self.tracker.due(self.now):
            self._carry_out(request)

    def die(self):
        self.alive = False
        self.world.venue.orders.listeners.clear()

    def _later(self, ms, action):
        self.world.network.after(ms, lambda: self.alive and action())

    def _executor(self, report):
        self.report = report
        self.tracker = OrderTracker(LIVE, report, lambda: holdings_of(self.ledger, self.book), self.now)
        return self

    def refusal(self, record, source):
        return self.tracker.refusal(self.now)

    def prepare(self, order, record):
        signed = Signed(order.id, f"0x{next(self.world.salts):064x}", "")
        self._later(self.world.random.uniform(0, 30), lambda: self.report(signed))
        return False

    def submit(self, order, record, signed):
        world, market = self.world, self.world.venue.market(order.market)
        if not self.tracker.submit(order, record, signed.venue_id, self.now):
            return
        world.sent[order.id] += 1
        theirs = UserOrder(
            id=signed.venue_id,
            key=KEY,
            wallet=world.wallet,
            market=market,
            outcome=market.tokens.index(order.token),
            side=order.side,
            price=int(order.price * ONE),
            size=order.size,
            amount=order.amount,
            kind=order.time_in_force,
            post_only=order.post_only,
        )

        def heard(reply):
            if isinstance(reply, dict):
                shares = reply["takingAmount" if order.side == "BUY" else "makingAmount"]
                reply = Accepted(reply["orderID"], reply["status"], Decimal(shares or 0))
            self.tracker.posted(signed.venue_id, reply, self.now)

        self._request(lambda answer: world.venue.orders.place(theirs, answer), heard)

    def cancel(self, orders):
        self.tracker.cancel(orders)

    def reconcile(self, orders):
        self.tracker.adopt(orders, self.now)

    def _carry_out(self, request):
        orders, wallet, tracker = self.world.venue.orders, self.world.wallet, self.tracker

        def cancel(answer):
            reply = orders.cancel(wallet, request.ids)
            answer(dict.fromkeys(reply["not_canceled"], False) | dict.fromkeys(reply["canceled"], True))

        def read(answer):
            resting = [msgspec.convert(each.json(), VenueOrder) for each in orders.resting(KEY)]
            held = wallet.cash, {token: wallet.shares[token] for token in request.tokens}

            def read_trades():
                recent = [each.json for each in wallet.trades if int(each.json["match_time"]) >= request.trades_after]
                answer(AccountSnapshot(resting, *held, msgspec.convert(recent, list[UserTrade])))

            self.world.network.after(self.world.latency(), read_trades)

        def beat(answer):
            try:
                self.heartbeat_id = orders.heartbeat(KEY, self.heartbeat_id)
            except OrderRefused as stale:
                self.heartbeat_id = orders.heartbeat(KEY, stale.body["heartbeat_id"])
            answer(None)

        if isinstance(request, Cancel):
            self._request(cancel, lambda reply: tracker.cancelled(request, reply, self.now))
        elif isinstance(request, Read):
            self._request(read, lambda reply: tracker.read(request, reply, self.now))
        else:
            self._request(beat, lambda reply: tracker.heartbeat_sent(reply is None, self.now))

    def _request(self, work, heard):
        """A request outlives its sender, and may arrive after the sender has been told that it failed."""
        world = self.world
        fate = world.random.choice(["request", "reply", "late"]) if world.random.random() < world.loss else None
        world.seen[f"lost {fate}"] += 1

        def answer(reply):
            if isinstance(reply, OrderRefused):
                restriction = {425: "restarting", 429: "rate_limited", 503: "cancel_only"}.get(reply.status)
                reply = Failed(str(reply), True, restriction)
            if fate is None:
                self._later(world.latency(), lambda: heard(reply))

        def arrive():
            world.venue.advance(world.network.now)
            try:
                work(answer)
            except OrderRefused as refusal:
                answer(refusal)

        if fate:
            self._later(world.latency(), lambda: heard(Failed("timed out")))
        if fate != "request":
            world.network.after(world.random.uniform(0, 3000) if fate == "late" else world.latency(), arrive)

    def _connect(self):
        def hear(event):
            if event is None:
                del self.world.venue.orders.listeners[hear]
                self._later(0, lambda: self.tracker.channel(False, self.now))
                self._later(self.world.random.uniform(1, 2000), self._connect)
            else:
                [decoded] = decode_events(msgspec.json.encode(event))
                self._later(self.world.latency(), lambda: self.tracker.event(decoded, self.now))

        self.world.venue.orders.listeners[hear] = KEY
        self.tracker.channel(True, self.now)


class World:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        settings = SimSettings(seed=seed, markets=3, rate=12, series=("btc-updown-4h",), series_ahead=1)
        self.venue = Venue(settings.model_copy(update={"settlement_ms": rng.choice([10, 300, 2000])}), START_MS)
        self.network, self.wallet = Timeline(START_MS), self.venue.orders.wallet("0xwallet")
        self.markets = list(self.venue.markets.values())
        self.loss, self.slowest_ms = rng.choice([0.02, 0.1, 0.3]), rng.choice([5, 100, 400])
        self.stored, self.salts, self.sent, self.seen = [], itertools.count(1), Counter(), Counter()
        self.trader = Trader(self)

    def latency(self):
        return self.random.uniform(0, self.slowest_ms)

    def pass_time(self):
        self.network.advance(self.network.now + STEP_MS)
        self.venue.advance(self.network.now)
        if self.trader.alive:
            self.trader.step()
            self.check_limits()

    def act(self):
        rng, trader, chance = self.random, self.trader, self.random.random()
        if chance < 0.05:
            [(kind, variants)] = rng.choices(FAULTS, [6, 6, 6, 1])
            self.venue.inject(kind, variant=rng.choice(variants), count=rng.randint(1, 6), ms=rng.uniform(0, 4000))
        elif chance < 0.15:
            self.venue.trade(rng.choice(self.markets).id)
        elif not trader.alive:
            return
        elif chance < 0.156:
            self.seen["crashes"] += 1
            trader.die()
            self.network.after(rng.choice([0, 500, 3000, 12_000]), lambda: setattr(self, "trader", Trader(self)))
        elif chance < 0.24 and (resting := trader.ledger.open_orders("maker")):
            trader.engine.cancel(CancelOrders(account="maker", client_id=rng.choice(resting).order.client_id))
        elif chance > 0.8:
            self.place()

    def place(self):
        rng, market = self.random, self.random.choice(self.markets)
        token, side = rng.choice(market.tokens), rng.choice(["BUY", "BUY", "SELL"])
        if held := side == "SELL" and list(self.trader.ledger.state.accounts["maker"].lots):
            market = self.venue.market(token := rng.choice(held))
        depth = self.venue.truth(market.id).books[token]
        best = (depth.asks if side == "BUY" else depth.bids) or [("0.5", "")]
        kind = rng.choice(["GTC", "GTC", "GTC", "FOK", "FAK"])
        request = PlaceOrder(
            account="maker",
            client_id=str(rng.randrange(400)),  # so that some ids are used again, as after a crash
            market=market.id,
            token=token,
            side=side,
            price=round(Decimal(best[0][0]), 2) + Decimal(rng.randint(-2, 2)) / 100,
            size=Decimal(rng.randint(500, 6000)) / 100,
            time_in_force=kind,
            post_only=kind == "GTC" and rng.random() < 0.2,
        )
        if rng.random() < 0.3 and side == "BUY" and depth.asks:  # a thin level, for a fill in part
            price = Decimal(depth.asks[0][0])
            level = {str(price if token == market.tokens[0] else 1 - price): "7.5"}
            self.venue.set_levels(market.id, **{"asks" if token == market.tokens[0] else "bids": level})
        try:
            self.trader.engine.place(request, record_of(market))
        except RequestError as refusal:
            self.seen[refusal.code] += 1

    def check_limits(self):
        """Whatever can still fill at the venue is reserved in the journal, and the journal is within its limits."""
        ledger = self.trader.ledger
        assert ledger.state.halt_reason is None, ledger.state.halt_reason
        assert self.venue.orders.open.keys() <= {kept.order.venue_id for kept in ledger.state.open.values()}
        exposure = ledger.total_exposure("live")
        assert exposure.cost + exposure.reserved <= LIVE.max_total_cost

    def run(self):
        while self.network.now < START_MS + TRADING_MS:
            self.act()
            self.pass_time()
        self.venue.heal()
        self.venue.pause()
        self.loss = 0
        while not self.trader.alive:
            self.pass_time()
        self.trader.engine.cancel(CancelOrders(account="maker"))
        for _ in range(20_000 // STEP_MS):
            self.pass_time()
        ledger, venue = self.trader.ledger, self.venue
        account = ledger.state.accounts["maker"]
        assert not ledger.state.open
        assert not any(position.unconfirmed for position in account.events.values())
        assert not venue.orders.open
        assert max([1, *self.sent.values(), *venue.orders.posts.values()]) == 1
        assert account.cash - LIVE.max_total_cost == self.wallet.cash - venue.settings.wallet_cash
        assert {token: lot.size for token, lot in account.lots.items()} == {
            token: size for token, size in self.wallet.shares.items() if size
        }
        self.seen.update(getattr(entry, "state", "") for entry in self.stored)
        self.seen.update(trade.json["status"] for trade in self.wallet.trades)
        self.seen["partial fills"] += sum(0 < each.matched < each.size for each in venue.orders.orders.values())
        self.seen["orders"] += len(self.sent)
        return self.seen


FAULTS = [
    ("user_event", ["lose", "repeat", "delay", "cut"]),
    ("user_event", ["lose", "repeat", "delay"]),
    ("fail_settlement", ["for_good", "then_confirm"]),
    ("restriction", ["restarting", "cancel_only", "disabled", "rate_limited"]),
]


def run(seeds):
    """Returns how often each thing happened."""
    seen = Counter()
    for seed in seeds:
        try:
            seen += World(seed).run()
        except AssertionError as error:
            error.add_note(f"python -m tests.live.schedules {seed} 1")
            raise
    return seen


if __name__ == "__main__":
    first, count = map(int, ["0", *sys.argv[1:]][-2:])
    print(dict(run(range(first, first + count))))
