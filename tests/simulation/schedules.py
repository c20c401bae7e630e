"""Seeded schedules of faults, and what must hold under them.

`python -m tests.simulation.schedules FIRST COUNT` runs many; a failure names the seed that repeats it.
"""

import logging
import sys
from random import Random

from tests.simulation.world import World

FAULT_SECS = 8
ANNOUNCED_WITHIN_MS = 100
AUDIT_SECS = 4
WRONG_SECS = AUDIT_SECS + 3
"""How long a book may stay live after a loss that only the audit can show."""
CONTRADICTED_SECS = 0.8
"""How long it may stay live after the stream itself has shown the loss."""
KINDS = ("harmless", "cluster", "anything", "withheld")
SHOW_EVERY_LOSS = ("token", "market", "socket")
NUMBERINGS = (*SHOW_EVERY_LOSS, "burst", "entry", "sparse", "constant", "none")
OLD_SECS = 3.5
"""How old a live book may be when only the cluster, and not the venue, is at fault."""


class Schedule:
    """By turns it leaves a leg and the cluster whole, breaks the cluster, breaks all, or withholds single changes."""

    def __init__(self, seed):
        self.seed, self.kind = seed, KINDS[seed % len(KINDS)]
        self.rng = rng = Random(seed)
        ttl = rng.choice([86400, 86400, 6])
        legs = 2 if self.kind == "harmless" else rng.choice([1, 2, 2, 3])
        self.numbering = rng.choice(NUMBERINGS + SHOW_EVERY_LOSS)
        self.world = World(
            seed,
            markets=rng.randint(2, 4),
            shards=rng.randint(1, 3),
            rate=rng.choice([3, 15, 40]),
            workers=rng.randint(1, 2),
            ingestors=rng.randint(1, 2),
            skew=0.2,
            numbering=self.numbering,
            seq_as_text=rng.random() < 0.5,
            opening_tick_size=rng.random() < 0.7,
            transaction_hashes=rng.random() < 0.7,
            rest_timestamp=rng.choice(["change", "reply"]),
            values={
                "connection_pool.connections_per_shard": legs,
                "connection_pool.audit_interval_secs": AUDIT_SECS,
                "connection_pool.breaker_open_secs": 5,
                "exchange_config.connections.connection_ttl_secs": ttl,
                "exchange_config.connections.preemptive_reconnect_secs": 1,
            },
        )
        self.diary = []
        self.silently_lossy = False
        self.sequenced = False
        """Every ingestor has trusted numbers that show every loss, from before the first fault."""
        self._frozen, self._unheard, self._withheld, self._overdue = [], [], {}, []
        self._disturbed_at = float("-inf")

    def run(self):
        world, rng = self.world, self.rng
        world.warm()
        if self.numbering in (*SHOW_EVERY_LOSS, "burst") and rng.random() < 0.8:
            world.earn_trust()
            trusting = all(process.node.rule.trusted for process in world.of("ingestor"))
            self.sequenced = trusting and self.numbering in SHOW_EVERY_LOSS
        harmless = [self.spoil_spare_leg, self.spoil_spare_leg, self.recycle, self.resync, self.replan]
        harmless += [self.join, self.leave, self.junk, self.equal_trades]
        cluster = [self.die, self.pause, self.cut_off, self.restart_bus, self.lose_messages, self.slow_bus]
        venue = [self.cut, self.lag, self.freeze, self.doze, self.lose, self.blackout, self.corrupt]
        venue += [self.lose_in_burst, self.new_epoch]
        faults = {"harmless": harmless, "cluster": harmless[2:] + cluster, "anything": harmless + cluster + venue * 2}
        faults["withheld"] = [*[self.withhold] * 4, self.new_epoch, self.recycle, self.resync]
        for _ in range(rng.randint(2, 7)):
            fault = rng.choice(faults[self.kind])
            world.after(rng.uniform(0, FAULT_SECS), lambda fault=fault: self._inject(fault))
        world.run(FAULT_SECS + 0.1)
        world.run_until(lambda: not world._agenda, 15)
        self._heal()
        world.run(1)
        world.settle(40)
        world.run(1)
        world.settle(40)
        self.check()

    def check(self):
        world, subscriber = self.world, self.world.subscriber
        assert not subscriber.faults, subscriber.faults[0]
        assert not +world.venue.provocations, world.venue.provocations
        assert not world.broker.unhandled, world.broker.unhandled
        assert not any(process.node.context.counts.feed_faults["error"] for process in world.of("worker"))
        assert not subscriber.repeated_trades(), "a trade was repeated"
        assert not self._overdue, self._overdue[0]
        if self.numbering != "burst":  # where a loss inside a burst skips no number
            assert not subscriber.false_verified, f"a wrong book was verified: {subscriber.false_verified[0]}"
        for market in world.markets:
            copy = subscriber.copies[market]
            assert subscriber.top_agrees(copy) or self.kind != "harmless", "the last top is out of date"
            if copy.longest_wrong is not None:
                assert self.silently_lossy and not self.sequenced, f"a wrong book was live in {market[:8]}"
                assert copy.longest_wrong <= WRONG_SECS + 2 * self._has(self.pause, self.slow_bus), "wrong for too long"
            # Trades have no numbers, and without numbers a change that is overwritten soon leaves no trace either.
            lost = [ms for ms in subscriber.lost_trades(market) if not any(a <= ms <= b for a, b in self._unheard)]
            lost += self._withheld.get(market, [])
            if self.sequenced or not self.silently_lossy:
                lost += subscriber.missed(market)
            if self.kind == "harmless":
                assert not lost, f"lost {lost} in {market[:8]}"
                assert not subscriber.seq_gaps
            unannounced = [ms for ms in lost if not any(start <= ms <= end for start, end, _ in copy.gaps)]
            assert not unannounced, f"{unannounced} in {market[:8]} lie in none of the gaps {copy.gaps}"
        if self.kind in ("harmless", "cluster"):
            assert subscriber.oldest_live_secs <= OLD_SECS, f"a book {subscriber.oldest_live_secs} s old was live"

    def _may_lose_trades(self, secs):
        """Sockets that all freeze between a trade's book change and its announcement leave no trace of it."""
        now_ms = self.world.time.venue_ms
        self._unheard.append((now_ms - ANNOUNCED_WITHIN_MS, now_ms + max(secs * 1000, ANNOUNCED_WITHIN_MS)))

    def _heal(self):
        """A frozen socket never wakes; one that does has lost events silently, which is what `doze` is for."""
        for socket in self._frozen:
            self.world.venue.inject("cut", socket=socket)
        self.world.venue.heal()

    def _freeze(self, kind, socket):
        self._frozen += [each.id for each in self._connections()] if socket == "open" else [socket]
        self.world.venue.inject(kind, socket=socket)

    def _connections(self):
        return [each for process in self.world.of("ingestor") for each in process.sockets.open.values()]

    def _has(self, *faults):
        return any(name == fault.__name__ for _, name in self.diary for fault in faults)

    def _inject(self, fault):
        self.diary.append((round(self.world.time.now, 2), fault.__name__))
        fault()

    def _socket(self):
        sockets = [each.id for each in self._connections()]
        return self.rng.choice(sockets) if sockets and self.rng.random() < 0.6 else "open"

    def _process(self):
        return self.rng.choice(self.world.processes)

    def _calm(self):
        """Whether the cluster is whole, with no earlier fault still at work."""
        world = self.world
        return world.is_whole() and world.time.now - self._disturbed_at > 1 and not any(world.venue.faults)

    def spoil_spare_leg(self):
        world, rng = self.world, self.rng
        legs = [(process, leg) for process in world.of("ingestor") for leg in process.node.pool.legs.values()]
        if self._calm() and all(leg.role == "member" and not leg.awaiting for _, leg in legs):
            process, leg = rng.choice(legs)
            faults = [("cut", {}), ("slow_consumer", {}), ("freeze", {}), ("lag", {"ms": 4000})]
            if self.numbering == "socket" and self.sequenced:  # elsewhere a trade's books can hide the skip
                faults += [("lose", {"count": rng.randint(1, 3), "variant": "price_change", "secs": 0.5})] * 2
            kind, fields = rng.choice(faults)
            if leg.number in process.sockets.open:
                socket = process.sockets.open[leg.number].id
                self._freeze(kind, socket) if kind == "freeze" else world.venue.inject(kind, socket=socket, **fields)
                self._disturbed_at = world.time.now

    def recycle(self):
        for process in self.world.of("ingestor"):
            process.node.recycle(set(range(3)))

    def resync(self):
        if self.kind != "harmless" or self._calm():
            self._disturbed_at = self.world.time.now
            self.world.resync(self.world.markets)

    def replan(self):
        self._disturbed_at = self.world.time.now
        self.world.replan({market: self.rng.randrange(3) for market in self.world.markets})

    def join(self):
        self._start(self.rng.choice(["worker", "ingestor"]))

    def _start(self, role):
        self.world.start(role)
        self.sequenced &= role == "worker"
        self.silently_lossy |= any(fault.kind == "lose" for fault in self.world.venue.faults)

    def equal_trades(self):
        self.world.venue.trade(self.rng.choice(self.world.markets), fills=self.rng.randint(2, 3))

    def leave(self):
        process = self._process()
        heirs = [each for each in self.world.of(process.role) if each is not process and not each.leaving]
        if heirs and not process.paused and not process.leaving:
            self._disturbed_at = self.world.time.now
            process.terminate()

    def junk(self):
        self.world.venue.inject("junk", variant=self.rng.choice(["empty", "empty_array", "unknown_type"]))

    def die(self):
        process = self._process()
        process.kill()
        if not any(not each.leaving for each in self.world.of(process.role)) or self.rng.random() < 0.5:
            self._start(process.role)

    def pause(self):
        self._for_a_while(self._process(), "paused", True, False)

    def cut_off(self):
        self._for_a_while(self._process().port, "cut_off", True, False)

    def slow_bus(self):
        self._for_a_while(self._process().port, "delay", self.rng.uniform(0.1, 1.8), 0.0)

    def restart_bus(self):
        for port in self.world.broker.ports:
            port.reconnect()
        self._for_a_while(self.world.broker, "up", False, True)

    def lose_messages(self):
        def lose(subject):
            return subject.startswith("polybus.") and self.rng.random() < 0.2

        self._for_a_while(self.world.broker, "lose", lose, lambda subject: False)

    def cut(self):
        self.world.venue.inject(self.rng.choice(["cut", "slow_consumer"]), socket=self._socket())

    def lag(self):
        self.world.venue.inject("lag", socket=self._socket(), ms=self.rng.choice([100, 400, 2000, 6000]))

    def freeze(self):
        self._may_lose_trades(0)
        self._freeze(self.rng.choice(["freeze", "blackhole"]), self._socket())

    def doze(self):
        self.silently_lossy = True
        secs = self.rng.uniform(0.1, 3)
        self._may_lose_trades(0 if self.sequenced else secs)
        self.world.venue.inject("freeze", socket=self._socket(), secs=secs)

    def lose(self):
        self.silently_lossy = True
        self.world.venue.inject("lose", socket=self._socket(), count=self.rng.randint(1, 3))

    def lose_in_burst(self):
        self.silently_lossy = True
        self.world.venue.inject("lose_in_burst", socket=self._socket(), count=1)

    def new_epoch(self):
        self.world.venue.inject("new_epoch")

    def withhold(self):
        """No socket gets one change, which then stays in the book. What comes next decides which check can find it."""
        world, venue = self.world, self.world.venue
        if markets := [market for market in world.markets if market not in self._withheld]:
            market = self.rng.choice(markets)
            self._withheld[market], self.silently_lossy = [], True
            venue.set_rate(0, market)
            venue.set_levels(market, bids={"0.4": "1"}, asks={"0.6": "1"}, replace=True)
            world.after(0.5, lambda: self._withhold(market, self.rng.choice(["nothing", "delta", "best", "book"])))

    def _withhold(self, market, shown_by):
        world, venue = self.world, self.world.venue
        fault = venue.inject("lose", market=market)
        venue.set_levels(market, bids={"0.41" if shown_by == "best" else "0.1": "7"})
        venue.heal(fault)
        self._withheld[market].append(venue.truth(market).ms)
        if shown_by == "book":
            world.after(0.05, lambda: venue.set_levels(market, *self._levels(market), replace=True))
        elif shown_by != "nothing":
            world.after(0.05, lambda: venue.set_levels(market, bids={"0.2": "3"}))

        def check():
            if world.subscriber.status(market) == "live" and not world.subscriber.is_exact(market):
                self._overdue.append(f"a change shown by {shown_by} was not found in time")

        world.after(CONTRADICTED_SECS if shown_by in ("best", "book") else WRONG_SECS, check)

    def _levels(self, market):
        depth = next(iter(self.world.venue.truth(market).books.values()))
        return dict(depth.bids), dict(depth.asks)

    def blackout(self):
        self.world.venue.inject("refuse", secs=self.rng.uniform(0.5, 4))
        self.world.venue.inject("cut")

    def corrupt(self):
        variant = self.rng.choice(["unparsable", "nan", "negative", "above_one", "seven_decimals", "far_future"])
        self.world.venue.inject("corrupt", socket=self._socket(), variant=variant)

    def _for_a_while(self, target, name, during, after):
        setattr(target, name, during)
        self.world.after(self.rng.uniform(0.1, 5), lambda: setattr(target, name, after))


def failure(seed):
    """What went wrong under this seed's schedule, or None."""
    schedule = Schedule(seed)
    try:
        schedule.run()
    except Exception as error:
        return f"seed {seed} ({schedule.kind}, {schedule.numbering}) {schedule.diary}: {type(error).__name__}: {error}"
    return None


def main(first, count):
    logging.disable()
    failures = 0
    for seed in range(first, first + count):
        if found := failure(seed):
            failures += 1
            print(found, flush=True)
    print(f"{count - failures} passed, {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2])))
