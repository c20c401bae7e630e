"""Made-up books, and an engine with a clock that the test moves."""

from decimal import Decimal

from polybus.book import Book, spell
from polybus.runtime.config.trading import StrategySettings
from polybus.strategy import Engine, load_strategies
from polybus.wire.market import Basket
from tests.support.markets import make_market

START_US = 1_800_000_000_000_000


def mirrored(asks):
    return [(spell(1 - Decimal(price)), size) for price, size in asks.items()]


class View:
    """Given by the asks of its two outcomes; each one's bids mirror the other's asks."""

    def __init__(self, number, yes=None, no=None, *, mirror=True, **fields):
        self.record = make_market(number, **fields)
        self.status, self.epoch, self.seq, self.event_ms = "live", 7, 0, 1000
        self.tick_size, self.verified, self.mirror = self.record.tick_size, True, mirror
        self.source = self.record.source
        self.quote(yes, no)

    def quote(self, yes=None, no=None):
        asks = {"yes": yes or {}, "no": no or {}}
        self.seq += 1
        self.books = {}
        for outcome in self.record.outcomes:
            own, other = ("no", "yes") if outcome.name == "No" else ("yes", "no")
            self.books[outcome.token] = Book(mirrored(asks[other]) if self.mirror else (), asks[own].items())
        return self

    def verifies(self):
        return self.verified


def event(side, *asks, complete=True, name="race", first=1, **fields):
    """One neg-risk member for each of `asks`, which are a price for 100 shares or a dictionary of levels."""
    fields = {"basket": Basket(name, len(asks), complete), "neg_risk": True, "group": name} | fields
    levels = [{each: "100"} if isinstance(each, str) else each for each in asks]
    return [View(number, **{side: each}, **fields) for number, each in enumerate(levels, first)]


class Bench:
    def __init__(self, views, now_us=START_US, **settings):
        settings = StrategySettings(**{"confirm_ms": 0} | settings)
        self.sent, self.now_us = [], now_us
        self.engine = Engine(load_strategies(settings.enabled), settings, self.sent.append)
        self.change(*views)

    def change(self, *views):
        self.engine.changed(views, self.now_us, self.now_us)

    def wait(self, ms):
        end_us = self.now_us + ms * 1000
        while self.engine.due_us <= end_us:
            self.now_us = max(self.now_us, self.engine.due_us)
            self.engine.advance(self.now_us)
        self.now_us = end_us

    @property
    def story(self):
        return [message.reason or message.type for message in self.sent]


def opportunity(views, now_us=START_US, **settings):
    (found,) = Bench(views, now_us, **settings).sent
    return found
