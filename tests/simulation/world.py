"""Production ingestors and workers, the simulated venue and a subscriber, all on one virtual clock."""

import heapq
import json
from functools import cache
from itertools import count
from random import Random

from polybus.exchange.protocol import load_exchange
from polybus.ingestor.node import Ingestor
from polybus.polymarket.rest import split_books
from polybus.runtime.cluster.membership import TICK_SECS
from polybus.runtime.messages import feed
from polybus.runtime.messages.plan import Plan
from polybus.sim import SimSettings, Venue
from polybus.wire.market import Outcome
from polybus.worker.node import Worker
from tests.simulation.network import Broker, Clock, Port, Sockets, Time
from tests.simulation.subscriber import Subscriber
from tests.support.markets import make_market
from tests.support.settings import make_settings

STEP_SECS = TICK_SECS / 2
EXCHANGE = load_exchange("polymarket")


@cache
def _settings(values):
    return make_settings({"profile": "production", **dict(values)})


class NoObserver:
    wants_messages = False

    def published(self, view, message): ...
    def changed(self, views, recv_us): ...
    def removed(self, view): ...
    def tick(self): ...


class Process:
    def __init__(self, world, role, name):
        rng = world.rng
        self.world, self.role = world, role
        self.port = Port(world.broker)
        self.paused = self.leaving = False
        self.sockets = Sockets(world.venue, world.time, rng, world.jitter_ms) if role == "ingestor" else None
        self._plan, self._phase = None, rng.randrange(2)
        self._rest = None
        clock = Clock(world.time, rng.uniform(0, 1e5), rng.uniform(-world.skew, world.skew))
        if self.sockets:
            self.node = Ingestor(name, world.settings, EXCHANGE, self.port, clock, self.sockets, Random(rng.random()))
        else:
            self.node = Worker(name, world.settings, EXCHANGE, self.port, clock, NoObserver())

    def step(self, number):
        world, node = self.world, self.node
        if self._plan is not world.plan and world.rng.random() < 0.3:
            self._plan = world.plan
            node.set_plan(world.plan)
        self.port.deliver()
        if self.sockets:
            self.sockets.deliver(node)
        if number % 2 == self._phase:
            node.tick()
            if not self.sockets:
                self._audit()
            if self.leaving and node.member.may_stop:
                node.stop()
                self.kill()

    def _audit(self):
        """REST answers with the books of the moment of asking, and the answer takes a tick or more to arrive."""
        if self._rest is None:
            if tokens := self.node.audits_due():
                self._rest = self.world.venue.clob.books(tokens)
        elif self.world.rng.random() < 0.6:
            reply, self._rest = self._rest, None
            if reply.status == 200:
                self.node.auditor.answered(split_books(reply.body))
            else:
                self.node.auditor.failed()

    def terminate(self):
        self.leaving = True
        self.node.member.leave()

    def kill(self):
        self.world.processes.remove(self)
        self.world.broker.ports.remove(self.port)
        for leg in list(self.sockets.open) if self.sockets else ():
            self.sockets.close(leg)


class World:
    def __init__(
        self, seed=0, *, markets=3, shards=1, rate=30, workers=1, ingestors=1, skew=0, jitter_ms=60, values=None, **sim
    ):
        self.rng, self.time = Random(seed), Time()
        self.skew, self.jitter_ms, self.shards = skew, jitter_ms, shards
        self.settings = _settings(tuple((values or {}).items()))
        sim = {"depth": 3, "series": (), "neg_risk_events": 0, "history": True, **sim}
        self.venue = Venue(SimSettings(seed=seed, markets=markets, rate=rate, **sim), self.time.venue_ms)
        self.subscriber = Subscriber(self.venue, self.time)
        self.notices = []
        self.broker = Broker(self.time, self._tap)
        self.plan = Plan()
        self.processes = []
        self._agenda, self._numbers, self._steps = [], count(), count()
        self.replan({market: index % shards for index, market in enumerate(self.venue.markets)})
        for role in ["worker"] * workers + ["ingestor"] * ingestors:
            self.start(role)

    @property
    def markets(self):
        return list(self.plan.markets)

    @property
    def ingestor(self):
        return self.of("ingestor")[0].node

    @property
    def worker(self):
        return self.of("worker")[0].node

    def of(self, role):
        return [process for process in self.processes if process.role == role]

    def start(self, role):
        self.processes.append(Process(self, role, f"{role}-{self.rng.getrandbits(32):08x}"))
        return self.processes[-1]

    def replan(self, shard_of, closed=(), followed=()):
        records = {key: self.plan.markets.get(key) or self._record(key) for key in shard_of}
        self.plan = Plan(self.plan.version + 1, records, dict(shard_of), frozenset(followed), closed=frozenset(closed))

    def resync(self, markets):
        self.broker.route(feed.RESYNC, json.dumps(markets).encode())

    def after(self, secs, action):
        heapq.heappush(self._agenda, (self.time.now + secs, next(self._numbers), action))

    def step(self):
        number = next(self._steps)
        self.time.now += STEP_SECS
        self.venue.advance(self.time.venue_ms)
        while self._agenda and self._agenda[0][0] <= self.time.now:
            heapq.heappop(self._agenda)[2]()
        for process in list(self.processes):
            if not process.paused:
                process.step(number)

    def run(self, secs):
        for _ in range(round(secs / STEP_SECS)):
            self.step()

    def run_until(self, condition, within):
        """Returns how long that took."""
        started = self.time.now
        while not condition():
            assert self.time.now - started < within, f"not within {within} s: {self.subscriber.statuses()}"
            self.step()
        return self.time.now - started

    def all_live(self):
        return all(self.subscriber.status(market) == "live" for market in self.markets)

    def warm(self):
        """Run until every market is live on all of its legs."""
        self.run_until(lambda: self.all_live() and self.is_whole(), 30)
        self.warm_at = self.time.now
        return self

    def trusts_numbers(self):
        nodes = (process.node for process in self.of("ingestor"))
        return all(node.rule.trusted for node in nodes if node.markets.streams)

    def earn_trust(self):
        """Make traffic until the sequence numbers are trusted and verify every book."""
        for _ in range(400):
            if self.trusts_numbers():
                break
            for market in self.markets * 3:
                self.venue.step(market)
            self.step()
        assert self.trusts_numbers()
        self.run(0.2)
        self.run_until(lambda: not any(process.node.context.unchecked for process in self.of("worker")), 5)
        return self

    def is_whole(self):
        legs = self.settings.connection_pool.connections_per_shard
        streams = [stream for process in self.of("ingestor") for stream in process.node.markets.streams.values()]
        members = [process.node.member for process in self.processes]
        return (
            all(member.members is not None and member.handover.is_complete for member in members)
            and len(streams) == len(self.plan.markets)
            and all(len(stream.arbiter.trusted) >= legs for stream in streams)
        )

    def settle(self, within=30):
        """Stop the traffic, and wait until the subscriber holds the true books."""
        self.venue.pause()
        self.run_until(lambda: self.all_live() and all(map(self.subscriber.is_exact, self.markets)), within)

    def _record(self, key):
        market = self.venue.markets[key]
        outcomes = tuple(map(Outcome, market.outcomes, market.tokens))
        return make_market(market=key, outcomes=outcomes, neg_risk=market.neg_risk)

    def _tap(self, subject, payload):
        if subject.startswith("pm.v1."):
            self.subscriber.hear(subject, json.loads(payload))
        elif subject == "polybus.notice":
            self.notices.append(json.loads(payload))
