"""A bus, clocks and sockets in virtual time."""

from collections import deque

from polybus.sim import Refusal


class Time:
    def __init__(self):
        self.now = 0.0

    @property
    def venue_ms(self):
        return 1_800_000_000_000 + self.now * 1000


class Clock:
    """One machine's clocks: a monotonic one with an origin of its own, and a wall clock that is off by `skew`."""

    def __init__(self, time, origin=0.0, skew=0.0):
        self._time, self._origin, self._skew = time, origin, skew

    def now(self):
        return self._time.now + self._origin

    def wall_us(self):
        return int((self._time.venue_ms + self._skew * 1000) * 1000)


class Broker:
    """Like one NATS server, it keeps the order in which messages reach it. `tap` hears them all."""

    def __init__(self, time, tap):
        self.time, self.tap = time, tap
        self.up = True
        self.ports = []
        self.lose = lambda subject: False
        self.unhandled = []

    def route(self, subject, payload, reaches=None):
        if not self.lose(subject):
            self.tap(subject, payload)
            for port in self.ports:
                if subject in port.handlers and port.connection and (reaches is None or port in reaches):
                    port.inbox.append((self.time.now + port.delay, subject, payload))


class Port:
    """As over TCP, being cut off only delays messages, until the member gives up the connection."""

    def __init__(self, broker):
        self.broker = broker
        self.connection = self.connections = 0
        self.cut_off = False
        self.delay = 0.0
        self.reaches = None
        self.handlers = {}
        self.inbox, self.outbox = deque(), deque()
        broker.ports.append(self)

    def publish(self, subject, payload):
        if self.connection and (self.cut_off or self.outbox):
            self.outbox.append((subject, payload))
        elif self.connection:
            self.broker.route(subject, payload, self.reaches)

    def subscribe(self, subject, handler):
        self.handlers[subject] = handler

    def reconnect(self):
        self.connection = 0
        self.inbox.clear()
        self.outbox.clear()

    def deliver(self):
        if self.cut_off:
            return
        while self.outbox:
            self.broker.route(*self.outbox.popleft())
        if not self.connection and self.broker.up:
            self.connection = self.connections = self.connections + 1
        for _ in range(len(self.inbox)):
            if not self.inbox or self.inbox[0][0] > self.broker.time.now:
                break
            _, subject, payload = self.inbox.popleft()
            if handler := self.handlers.get(subject):
                try:
                    handler(subject, payload, "")
                except Exception as error:  # the real bus logs it and goes on
                    self.broker.unhandled.append(error)


class Sockets:
    """An ingestor's sockets to the simulated venue, each with a small delay of its own."""

    def __init__(self, venue, time, rng, jitter_ms=60):
        self.venue, self.time, self.rng, self.jitter_ms = venue, time, rng, jitter_ms
        self.dialling = {}
        self.open = {}
        self.in_flight = {}
        self.dials = []

    def dial(self, leg):
        self.dials.append(self.time.now)
        self.dialling[leg] = self.time.now + self.rng.uniform(0, 0.1)

    def send(self, leg, text):
        self.open[leg].receive(text)

    def close(self, leg):
        self.dialling.pop(leg, None)
        self.in_flight.pop(leg, None)
        if connection := self.open.pop(leg, None):
            connection.close()

    def deliver(self, ingestor):
        now = self.time.now
        for leg in [leg for leg, at in self.dialling.items() if at <= now]:
            del self.dialling[leg]
            connection = self.venue.connect()
            if isinstance(connection, Refusal):
                ingestor.closed(leg, 1006, f"HTTP {connection.status}")
            else:
                self.open[leg] = connection
                self.in_flight[leg] = self.rng.uniform(0, self.jitter_ms / 1000), deque()
                ingestor.opened(leg)
        for leg in self.rng.sample(list(self.open), len(self.open)):
            if connection := self.open.get(leg):
                delay, frames = self.in_flight[leg]
                frames.extend((now + delay, frame) for frame in connection.due())
                arrived = []
                while frames and frames[0][0] <= now:
                    arrived.append(frames.popleft()[1].encode())
                if arrived:
                    ingestor.frames(leg, arrived)
                if connection.close_code is not None and (not frames or connection.close_code == 1006):
                    ingestor.closed(leg, connection.close_code, connection.close_reason or "")
        ingestor.flush()
