"""Discovery's logic and the governor's planner, joined without Redis, on a virtual clock."""

from polybus.discovery.candidates import CandidateList
from polybus.discovery.inventory import Inventory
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
        self.venue, self.plan, self.candidates, self.announcements, self.asked = {}, {}, {}, [], []
        self.restart()

    def restart(self, values=None):
        """A new discovery, which knows only the plan."""
        settings = make_settings({"profile": "production", **values}) if values else self.settings
        self.inventory = Inventory(settings, PolymarketScorer(settings))
        self.candidate_list = CandidateList(settings, self.inventory)
        self.inventory.apply_plan(self.plan, self.now)

    def learn(self, *listings):
        self.venue |= {each.record.market: each for each in listings}
        self.inventory.learn(listings, self.now)
        self.recompute()

    def learn_event(self, *listings, unreadable=0, exhaustive=True):
        self.venue |= {each.record.market: each for each in listings}
        event = EventListing(listings[0].record.event, list(listings), unreadable, exhaustive)
        self.inventory.learn_event(event, self.now)
        self.recompute()

    def follow(self, kind, name, owner="me", expires_ms=None):
        follow = Follow(kind, name, owner, name, "sim", expires_ms)
        self.inventory.follows.check_room(follow, 1000 * self.now)
        self.inventory.follows.add(follow)
        self.recompute()
        return follow

    def run(self, secs, step=1):
        for _ in range(int(secs / step)):
            self.now += step
            self.inventory.advance(self.now)
            while due := self.inventory.due(self.now):
                self.asked += [(self.now, market) for market in due]
                self.inventory.refreshed(due, [self.venue[each] for each in due if each in self.venue], self.now)
            self.recompute()

    def recompute(self):
        """Goes on only while the candidate list says that it is out of date, as the service does."""
        self.inventory.recompute(self.now)
        while self.candidate_list.is_outdated:
            self.candidates = self.candidate_list.candidates(self.now)
            self.planner.offer(self.candidates, self.now)
            before, self.plan = self.plan, self.planner.rows()
            self.candidate_list.budget = self.planner.budget("", 0)
            self.inventory.apply_plan({each: self.plan.get(each) for each in {*before, *self.plan}}, self.now)
            self.inventory.recompute(self.now)
        self.announcements += [(kind, int(market, 16)) for kind, market in self.inventory.announcements]
        self.inventory.announcements.clear()

    @property
    def subscribed(self):
        """By number."""
        return {int(market, 16) for market in self.planner.held}

    def record(self, number):
        return self.candidate_list.record(self.inventory.index.listings[market_id(number)])
