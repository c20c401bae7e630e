"""One ingestor joined straight to one worker, with their markets live and frames given by hand."""

import json
from random import Random

from polybus.ingestor.node import Ingestor
from polybus.runtime.cluster.membership import TICK_SECS
from polybus.runtime.messages.plan import Plan
from polybus.worker.node import Worker
from tests.simulation.network import Broker, Clock, Port, Time
from tests.simulation.world import EXCHANGE, NoObserver
from tests.support.settings import make_settings

SETTINGS = make_settings()


class Pipeline:
    """`openings` are the frames that each socket answers its subscription with."""

    def __init__(self, records, openings, observer=None):
        time, self.published, self._dialled = Time(), [], []
        self.broker = Broker(time, self._tap)
        self._ports = Port(self.broker), Port(self.broker)
        self.ingestor = Ingestor("i", SETTINGS, EXCHANGE, self._ports[0], Clock(time), self, Random(0))
        self.worker = Worker("w", SETTINGS, EXCHANGE, self._ports[1], Clock(time), observer or NoObserver())
        plan = Plan(1, {each.market: each for each in records}, {each.market: 0 for each in records})
        for node in (self.ingestor, self.worker):
            node.set_plan(plan)
        while self.worker.context.counts.books["live"] < len(records) or self.ingestor.queue.in_flight:
            time.now += 2 * TICK_SECS
            assert time.now < 60
            for node in (self.ingestor, self.worker):
                self.deliver()
                node.tick()
            while self._dialled:
                self.ingestor.opened(self._dialled.pop())
            for leg in self.ingestor.pool.legs.values():
                if leg.awaiting:
                    self.give(*openings, leg=leg.number)

    def give(self, *frames, leg=None):
        """By default, every socket delivers them."""
        for number in [leg] if leg else list(self.ingestor.pool.legs):
            self.ingestor.frames(number, list(frames))
        self.ingestor.flush()
        self.deliver()

    def deliver(self):
        for port in self._ports:
            port.deliver()
        assert not self.broker.unhandled, self.broker.unhandled

    def dial(self, leg):
        self._dialled.append(leg)

    def send(self, leg, text): ...
    def close(self, leg): ...

    def _tap(self, subject, payload):
        if subject.startswith("pm.v1."):
            self.published.append(json.loads(payload))
