"""A user of the simulator's order engine, without signatures or I/O."""

import itertools
from decimal import Decimal

from polybus.sim import SimSettings, Venue
from polybus.sim.wallets import UserOrder
from tests.sim.subscriber import START_MS

KEY = "key"
WEATHER_SEED = 4
"""Its first market charges takers 5%. That of seed 1 has no fees."""
SPORTS_SEED = 2


class User:
    """It trades in the venue's first market, and keeps each event of the user channel with its time."""

    def __init__(self, **settings):
        settings = {"markets": 1, "rate": 0, "series": (), "wallet_cash": Decimal(1000), **settings}
        self.venue = Venue(SimSettings(**settings), START_MS)
        self.orders = self.venue.orders
        self.wallet, self._names = self.orders.wallet("0xwallet"), itertools.count()
        self.events, self.event_times = [], []
        self.orders.listeners[self._hear] = KEY
        self.use(next(iter(self.venue.markets.values())))

    def use(self, market):
        self.market, self.token = market, market.tokens[0]
        self.venue.set_levels(market.id, {"0.4": "100"}, {"0.5": "10", "0.6": "100"}, replace=True)

    def buy(self, price, size, outcome=0, key=KEY, side="BUY", **fields):
        about = {"wallet": self.wallet, "market": self.market, "outcome": outcome, "side": side, "key": key}
        order, replies = UserOrder(id=str(next(self._names)), price=price, size=Decimal(size), **about, **fields), []
        self.orders.place(order, replies.append)
        self.reply = replies[0] if replies else None
        return order

    def sell(self, price, size, **fields):
        return self.buy(price, size, side="SELL", **fields)

    def balance(self, token=None):
        return Decimal(self.orders.balance(self.wallet, token)["balance"]) / 10**6

    def wait(self, secs):
        self.venue.advance(self.venue.now_ms + secs * 1000)

    def _hear(self, event):
        self.events.append(event)
        self.event_times.append(self.venue.now_ms)
