"""Seeded schedules: two live bots, a live strategy and a paper bot trade on the simulator, over a network that fails.

python -m tests.live.schedules 1000        # or FIRST COUNT

A day lasts ten seconds here. The limits are judged by the simulator's wallet, and so is the journal at the end.
"""

import itertools
import random
import sys
from collections import Counter
from decimal import Decimal
from unittest.mock import patch

import msgspec

from polybus.runtime.config.trading import AccountSettings, TraderSettings
from polybus.sim import SimSettings, Venue
from polybus.sim.timeline import Timeline
from polybus.trading.core import engine, ledger
from polybus.trading.core.limits import DAILY_LOSS
from polybus.trading.core.sending import SEND_WITHIN_US
from polybus.trading.ledgers import LedgersSnapshot
from polybus.trading.report import switch
from polybus.trading.settings import TradingSettings
from polybus.wire.accounts import AccountUpdate, CancelOrders, OpenAccount, PlaceOrder
from polybus.wire.errors import RequestError
from polybus.wire.history import FillRow
from tests.live.orders import record_of
from tests.live.scheduled_trader import KEY, ScheduledTrader, TrueBook, free_cash, stored_ledgers
from tests.support.arbitrage import Bench, View
from tests.support.judge import Token, draw_limits, judge_of
from tests.support.trading import live_settings, place_request

START_MS = 1_800_000_000_000
STEP_MS = 100
DAY_MS = 10_000
TRADING_MS = 40_000
CALM_MS = 45_000
LATE_ORDER_SECS = 12
BOTS = ("maker", "taker")
FAULTS = [
    (6, "user_event", ["lose", "repeat", "delay", "cut"]),
    (4, "user_event", ["lose", "delay", "unreadable", "unknown_status", "unknown_type"]),
    (2, "user_row", ["unreadable", "unknown_status"]),
    (5, "fail_settlement", ["for_good", "then_confirm"]),
    (2, "order_error", ["context_canceled", "record_not_found", "match_delayed", "unmatched", "canceled", "timed_out"]),
    (1, "restriction", ["restarting", "cancel_only", "disabled", "trading_is_disabled", "rate_limited", "post_only"]),
    (1, "omit_order", [None]),
    (1, "hold_settlement", [None]),
]


class World:
    command, bots = "tests.live.schedules", BOTS
    no_relayer = "these schedules have none"

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        sim = SimSettings(seed=seed, markets=7, neg_risk_events=1, rate=12, series=("btc-updown-4h",), series_ahead=1)
        varied = {"settlement_ms": rng.choice([10, 300, 2000]), "wallet_cash": Decimal(rng.choice([90, 5000, 5000]))}
        self.venue = Venue(sim.model_copy(update=varied), START_MS)
        self.network, self.wallet = Timeline(START_MS), self.venue.orders.wallet("0xwallet")
        self.markets = dict(self.venue.markets)
        self.favourites = rng.sample(list(self.markets.values()), 3)
        self.paper_views = {view.record.market: view for view in [View(1, {"0.45": "9999"}, {"0.57": "9999"})]}

        mode, accounts = draw_limits(rng, BOTS[0])
        waits = {"reconcile_secs": 5, "balance_lag_secs": 3, "unknown_wait_secs": 2, "late_order_secs": LATE_ORDER_SECS}
        live = live_settings(BOTS, ["no_basket"], **mode, **waits)
        own = {name: AccountSettings(**fields) for name, fields in accounts.items()}
        self.settings = TradingSettings(TraderSettings(), live, own)
        self.judge = judge_of(mode, accounts, notice_secs=15)

        self.loss, self.slowest_ms = rng.choice([0, 0.02, 0.1, 0.3]), rng.choice([5, 100, 400])
        self.latest_ms = (LATE_ORDER_SECS - 2) * 1000
        self.loses_money_at_ms = START_MS + rng.uniform(5000, TRADING_MS) if seed % 5 == 4 else None
        self.money_is_missing = self.is_geoblocked = False
        self.outside_cash = Decimal(0)
        self.snapshot, self.stored, self.announced = msgspec.json.encode(LedgersSnapshot()), [], []
        self.salts, self.posts, self.seen = itertools.count(1), {}, Counter()
        self._judged, self._day, self._resolved = set(), START_MS // DAY_MS, []

    def latency(self):
        return self.random.uniform(0, self.slowest_ms)

    def note_post(self, order, venue_id):
        assert order.id not in {each.id for each in self.posts.values()}, f"{order.id} was sent twice"
        assert self.trader.now_us() <= order.created_us + SEND_WITHIN_US, f"{order.id} was sent after its deadline"
        assert not switch(self.trader.ledgers, self.settings, order.account).halted, f"{order.id} was sent after a halt"
        self.posts[venue_id] = order

    def advance_venue(self):
        """The judge sees each trade in the millisecond in which the venue confirms it, give or take a step."""
        if (day := int(self.network.now // DAY_MS)) > self._day:
            self.venue.advance(day * DAY_MS - 0.001)
            self._judge_trades()
            self.judge.midnight(self._purchases_not_heard())
            self._day = day
        self.venue.advance(self.network.now)
        self._judge_trades()

    def run(self):
        with patch.object(engine, "DAY_US", DAY_MS * 1000), patch.object(ledger, "MAX_CLOSED", 20):
            self._start_trader()
            while self.network.now < START_MS + TRADING_MS:
                self._act()
                self._pass_time()
            self._calm_down()
            if self.money_is_missing:
                self._check_halt_and_accept()
            self._check_end()
        return self.seen

    # What happens

    def _start_trader(self):
        self.trader = ScheduledTrader(self)
        for name in (*BOTS, "paper"):
            self.trader.system.open_account(OpenAccount(account=name, cancel_after_secs=None))
        self._look_up_results()

    def _look_up_results(self):
        for record in self._resolved if self.trader.alive else ():
            self.trader.system.resolve(record)

    def _pass_time(self):
        self.network.advance(self.network.now + STEP_MS)
        self.advance_venue()
        if self.trader.alive:
            self.trader.step()
            self._check_now()

    def _act(self):
        rng = self.random
        if self.loses_money_at_ms and self.network.now >= self.loses_money_at_ms:
            self._lose_money()
        at_venue = [(40, self._inject), (100, self._print_trade), (2, self._resolve), (3, self._start_game)]
        at_venue += [(2, self._deposit), (1, self._block_region), (2, self._buy_by_hand)]
        by_traders = [(4, self._crash), (70, self._cancel), (300, self._place), (10, self._offer_basket)]
        by_traders += [(100, self._trade_on_paper), (6, self._halt_or_resume), (360, lambda: None)]
        weights, actions = zip(*at_venue, *by_traders, strict=True)
        [index] = rng.choices(range(len(actions)), weights)
        if index < len(at_venue) or self.trader.alive:
            try:
                actions[index]()
            except RequestError as refusal:
                self.seen[refusal.code] += 1

    def _trading(self, markets):
        return [market for market in markets if market.winner is None]

    def _inject(self):
        rng = self.random
        [(_, kind, variants)] = rng.choices(FAULTS, [weight for weight, _, _ in FAULTS])
        fields = {"variant": rng.choice(variants), "count": rng.randint(1, 4), "ms": rng.uniform(0, 4000)}
        self.venue.inject(kind, secs=rng.uniform(1, 8), **fields)

    def _print_trade(self):
        for market in self._trading([self.random.choice(self.favourites)]):
            self.venue.trade(market.id)

    def _start_game(self):
        for market in self._trading([self.random.choice(self.favourites)]):
            if market.tag.label == "Sports":
                self.venue.start_game(market.id)

    def _block_region(self):
        self.is_geoblocked = True
        self.venue.inject("geoblock", secs=2)
        self.network.after(2000, lambda: setattr(self, "is_geoblocked", False))

    def _deposit(self):
        if not self.loses_money_at_ms and not self.money_is_missing:
            self.venue.transfer(self.wallet.address, "25")
            self.outside_cash += 25

    def _buy_by_hand(self):
        """Not from a small wallet, where the bots would count on that cash until the next read."""
        markets = self._trading(market for market in self.markets.values() if market not in self.favourites)
        markets = [market for market in markets if not market.neg_risk]
        if markets and self.wallet.cash > 4500 and not self.loses_money_at_ms and not self.money_is_missing:
            try:
                self.venue.trade_by_hand(self.wallet.address, self.random.choice(markets).tokens[0], "BUY", "20")
                self.seen["by hand"] += 1
            except ValueError:
                pass

    def _lose_money(self):
        """Only once the trader has stored a first read, since nothing can tell what a wallet had before."""
        stored = stored_ledgers(self).snapshot.live.wallet
        may_confirm = sum(abs(trade.cash) for trade in self.wallet.trades if trade.json["status"] == "FAILED")
        if stored and stored.cash is not None and free_cash(self.venue, self.wallet) - may_confirm > 30:
            self.venue.transfer(self.wallet.address, "-20")
            self.outside_cash -= 20
            self.loses_money_at_ms, self.money_is_missing = None, True

    def _resolve(self):
        """Not while the wallet has unconfirmed trades there, which the judge would have to wait for."""
        for market in self._trading([self.random.choice(self.favourites)]):
            members = market.event.markets if market.neg_risk else [market]
            if any(each.order.market in members and each.json["status"] != "CONFIRMED" for each in self.wallet.trades):
                return
            self.venue.resolve(market.id, self.random.getrandbits(1))
            payouts = {judged_token(each, index): int(each.winner == index) for each in members for index in (0, 1)}
            self.judge.pay(payouts, self.network.now / 1000)
            self._resolved += [record_of(each).won_by(each.tokens[each.winner]) for each in members]
            self._look_up_results()
            self.seen["resolved"] += 1

    def _crash(self):
        self.seen["crashes"] += 1
        self.trader.die()
        self.network.after(self.random.choice([0, 500, 3000, 12_000]), self._start_trader)

    def _halt_or_resume(self):
        if self.random.random() < 0.4:
            self.trader.system.halt("drill", self.random.choice([None, *BOTS]))
            self.network.after(1500, lambda: self.trader.alive and self.trader.system.resume())
        else:
            self.trader.system.resume()

    def _cancel(self):
        account = self.random.choice(BOTS)
        if resting := list(self.trader.engine.ledger.open_orders(account).values()):
            client_id = self.random.choice(resting).order.client_id
            self.trader.engine.cancel(CancelOrders(account=account, client_id=client_id))

    def _place(self):
        rng, account = self.random, self.random.choice([BOTS[0], *self.bots])
        market, side = rng.choice(self.favourites), rng.choice(["BUY", "BUY", "SELL"])
        token, size = rng.choice(market.tokens), Decimal(rng.randint(500, 6000)) / 100
        if held := side == "SELL" and list(self.trader.engine.ledger.state.accounts[account].lots.items()):
            token, lot = rng.choice(held)
            market, size = self.markets[lot.market], rng.choice([lot.size, min(size, lot.size)])
        if market.winner is not None:
            return
        depth = self.venue.truth(market.id).books[token]
        best = (depth.asks if side == "BUY" else depth.bids) or [("0.5", "")]
        kind = rng.choice(["GTC", "GTC", "GTC", "FOK", "FAK"])
        request = PlaceOrder(
            account=account,
            client_id=str(rng.randrange(800)),  # so that some ids are used again, as after a crash
            market=market.id,
            token=token,
            side=side,
            price=round(Decimal(best[0][0]), 2) + Decimal(rng.randint(-2, 2)) / 100,
            size=size,
            time_in_force=kind,
            post_only=kind == "GTC" and rng.random() < 0.2,
        )
        if rng.random() < 0.3 and side == "BUY" and depth.asks:  # a thin level, for a fill in part
            price = Decimal(depth.asks[0][0])
            level = {str(price if token == market.tokens[0] else 1 - price): "7.5"}
            self.venue.set_levels(market.id, **{"asks" if token == market.tokens[0] else "bids": level})
        self.trader.engine.place(request.as_batch(), [record_of(market)])

    def _offer_basket(self):
        members = self._trading(market for market in self.markets.values() if market.neg_risk)
        if not members:
            return
        try:
            self.venue.plant(secs=self.random.choice([0.2, 3]), shares="20")
        except ValueError:  # one is planted already
            return
        views = [View(0) for _ in members]
        for view, market in zip(views, members, strict=True):
            view.record, view.books = record_of(market), TrueBook(self.venue, market, 0).books
        for found in Bench(views, self.trader.now_us(), enabled=["no_basket"]).sent:
            self.trader.system.baskets.consider(found)
            self.trader.system.baskets.consider(msgspec.structs.replace(found, type="closed", reason="gone"))

    def _trade_on_paper(self):
        """More orders than the ledger keeps."""
        paper, [view] = self.trader.system.engines["paper"], self.paper_views.values()
        paper.cancel(CancelOrders(account="paper"))
        for _ in range(3):
            price = self.random.choice(["0.1", "0.2", "0.45"])
            request = place_request(view, "BUY", "5", price, account="paper", client_id=str(next(self.salts)))
            paper.place(request.as_batch(), [view.record])

    # What must hold

    def _judge_trades(self):
        for trade in self.wallet.trades:
            if trade.json["status"] == "CONFIRMED" and trade not in self._judged:
                self._judged.add(trade)
                if trade.order.key != KEY:
                    self.outside_cash += trade.cash
                    continue
                order, token = self.posts[trade.order.id], judged_token(trade.order.market, trade.order.outcome)
                times = {"placed_at": order.created_us / 1e6, "now": self.network.now / 1000}
                self.judge.trade(order.account, order.id, token, trade.shares, trade.cash, **times)

    def _purchases_not_heard(self):
        """A fill belongs to the day on which the trader hears that it is confirmed."""
        rows = self.trader.engine.ledger.state.unarchived
        heard = {row.venue_trade_id for row in rows if isinstance(row, FillRow) and row.status == "confirmed"}
        ours = (each for each in self.wallet.trades if each in self._judged and each.order.key == KEY)
        return [
            (
                self.posts[each.order.id].account,
                judged_token(each.order.market, each.order.outcome),
                each.shares,
                each.cash,
            )
            for each in ours
            if each.shares > 0 and each.json["id"] not in heard and each.order.market.winner is None
        ]

    def _check_now(self):
        live = self.trader.engine
        state = live.ledger.state
        reserved = {kept.order.venue_id for kept in (*state.open.values(), *state.watched.values()) if kept.is_reserved}
        at_venue = {order.id for order in self.venue.orders.open.values() if order.key == KEY}
        assert at_venue <= reserved, "an order that can fill is not reserved"
        if not self.money_is_missing:
            assert not state.wallet.shortfalls, f"a false halt: {state.wallet.shortfalls}"
            most = max(0, free_cash(self.venue, self.wallet)) + Decimal("0.001")
            if self.wallet.cash < 4000:
                assert max(map(live.limits.available, BOTS)) <= most, "more is available than the wallet has free"

    def _calm_down(self):
        self.venue.heal()
        self.venue.pause()
        self.loss = 0
        while not self.trader.alive:
            self._pass_time()
        self.trader.system.resume()
        for step in range(CALM_MS // STEP_MS):
            for account in BOTS if step == 0 else ():
                self.trader.engine.cancel(CancelOrders(account=account))
            self._pass_time()
        self._look_up_results()

    def _check_halt_and_accept(self):
        assert switch(self.trader.ledgers, self.settings, BOTS[0]).halted, "missing money did not halt trading"
        assert not switch(self.trader.ledgers, self.settings, "paper").halted
        self.seen["true halts"] += 1
        self.trader.engine.wallet.accept()
        self.money_is_missing = False
        for _ in range(12_000 // STEP_MS):
            self._pass_time()

    def _check_end(self):
        system, state, venue = self.trader.system, self.trader.engine.ledger.state, self.venue
        blocks = switch(system.ledgers, self.settings, None, system.venue_blocks()).blocks
        assert not [block for block in blocks if block.code != DAILY_LOSS], "a block has outlasted its cause"
        assert not state.open and not venue.orders.open and not system.ledgers.baskets.state.baskets
        assert not any(kept.is_reserved for kept in state.watched.values()), "an ended order is still reserved"
        assert {fill.status for fill in self.trader.engine.ledger.pending_fills()} <= {"failed"}
        assert max([1, *venue.orders.posts.values()]) == 1
        for name, account in state.accounts.items():
            holder = self.judge.holders[name]
            assert account.cash - account.budget == holder.cash, f"the cash of {name} is not what the wallet says"
            shares = {
                self.markets[token.market].tokens[not token.is_first]: size for token, size in holder.shares.items()
            }
            assert {token: lot.size for token, lot in account.lots.items()} == {t: s for t, s in shares.items() if s}
        assert abs(state.wallet.cash - self.wallet.cash) <= Decimal("0.01")
        self._check_history(state)
        self._count()

    def _check_history(self, state):
        latest = {row.key: row for row in state.unarchived if isinstance(row, FillRow)}.values()
        ours = [trade for trade in self.wallet.trades if trade.order.key == KEY]
        assert {(row.venue_trade_id, row.status.removesuffix("_for_good")) for row in latest} == {
            (trade.json["id"], trade.json["status"].lower()) for trade in ours
        }

    def _count(self):
        updates = [each for each in self.announced if isinstance(each, AccountUpdate)]
        self.seen.update(each.order.state for each in updates if each.order and each.order.mode == "live")
        self.seen.update(getattr(each, "result", "") for each in self.announced if not isinstance(each, AccountUpdate))
        self.seen.update(trade.json["status"] for trade in self.wallet.trades)
        self.seen["partial fills"] += sum(0 < each.matched < each.size for each in self.venue.orders.orders.values())
        self.seen["orders"] += len(self.posts)
        self.seen["basket legs"] += sum(order.account == "strategies-live" for order in self.posts.values())
        self.seen["sales of earlier shares"] += self.judge.sold_earlier
        self.seen["near the loss limit"] += self.judge.deepest > Decimal("0.8")


def judged_token(market, outcome):
    return Token(market.event.slug if market.neg_risk else market.id, market.id, outcome == 0)


def run(seeds, world=World):
    """Returns how often each thing happened."""
    seen = Counter()
    for seed in seeds:
        try:
            seen += world(seed).run()
        except Exception as error:
            error.add_note(f"python -m {world.command} {seed} 1")
            raise
    return seen


if __name__ == "__main__":
    first, count = map(int, ["0", *sys.argv[1:]][-2:])
    print(dict(run(range(first, first + count))))
