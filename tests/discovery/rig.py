"""Discovery's logic and the governor's planner, joined without Redis, on a virtual clock."""

from polybus.discovery.inventory import Inventory
from polybus.discovery.shortlist import Shortlist
from polybus.exchange.catalogue import EventListing
from polybus.governor.planner import Planner
from polybus.polymarket.scorer import PolymarketScorer
from polybus.registry.records import Follow
from tests.support.listings import market_id
from tests.support.settings import make_settings

START = 1_800_000_000
FILTER = "exchange_config.market_filter."


class Rig:
    """`venue` is what the catalogue would answer to a check."""

    def __init__(self, values=None):
        self.settings = make_settings({"profile": "production", **(values or {})})
        self.now = float(START)
        self.planner = Planner(self.settings)
        self.venue, self.plan, self.candidates, self.news, self.asked = {}, {}, {}, [], []
        self.restart()

    def restart(self, values=None):
        """A new discovery, which knows only the plan."""
        settings = make_settings({"profile": "production", **values}) if values else self.settings
        self.inventory = Inventory(settings, PolymarketScorer(settings))
        self.shortlist = Shortlist(settings, self.inventory)
        self.inventory.adopt_plan(self.plan, self.now)

    def learn(self, *listings):
        self.venue |= {each.record.market: each for each in listings}
        self.inventory.learn(listings, self.now)
        self.settle()

    def learn_event(self, *listings, unreadable=0, exhaustive=True):
        self.venue |= {each.record.market: each for each in listings}
        event = EventListing(listings[0].record.event, list(listings), unreadable, exhaustive)
        self.inventory.learn_event(event, self.now)
        self.settle()

    def follow(self, kind, name, owner="me", expires_ms=None):
        follow = Follow(kind, name, owner, name, "sim", expires_ms)
        self.inventory.follows.check_room(follow, 1000 * self.now)
        self.inventory.follows.add(follow)
        self.settle()
        return follow

    def run(self, secs, step=1):
        for _ in range(int(secs / step)):
            self.now += step
            self.inventory.advance(self.now)
            while due := self.inventory.due(self.now):
                self.asked += [(self.now, market) for market in due]
                self.inventory.checked(due, [self.venue[each] for each in due if each in self.venue], self.now)
            self.settle()

    def settle(self):
        """Goes on only while the shortlist says that it is out of date, as the service does."""
        self.inventory.settle(self.now)
        while self.shortlist.is_outdated:
            self.candidates = self.shortlist.candidates(self.now)
            self.planner.offer(self.candidates, self.now)
            before, self.plan = self.plan, self.planner.rows()
            self.shortlist.budget = self.planner.budget("", 0)
            self.inventory.adopt_plan({each: self.plan.get(each) for each in {*before, *self.plan}}, self.now)
            self.inventory.settle(self.now)
        self.news += [(kind, int(market, 16)) for kind, market in self.inventory.news]
        self.inventory.news.clear()

    @property
    def subscribed(self):
        """By number."""
        return {int(market, 16) for market in self.planner.held}

    def record(self, number):
        return self.shortlist.record(self.inventory.index.listings[market_id(number)])
