"""Random faults that pass by themselves, for long runs."""

import random
from collections.abc import Sequence

from polybus.sim.faults import VARIANTS, Fault


def random_fault(rng: random.Random, sockets: Sequence[int], markets: Sequence[str]) -> Fault:
    """One of the faults that a feed must survive without help. None stands for more than 20 s."""
    secs = rng.uniform(1, 20)
    choices = [
        Fault("refuse", secs=min(secs, 5), status=rng.choice((429, 503))),
        Fault("gamma_error", secs=secs, count=3, status=rng.choice((0, 403, 429))),
        Fault("repeat_cursor", secs=secs, count=2),
        Fault("rest_error", secs=secs, count=3, status=rng.choice((429, 503))),
    ]
    if sockets and markets:
        socket, market = rng.choice(sockets), rng.choice(markets)
        choices += [
            *[Fault("cut", socket)] * 3,
            Fault("cut"),
            Fault("slow_consumer", socket),
            Fault("junk", socket),
            Fault("batch", socket, secs=secs),
            Fault("lag", socket, secs=secs, ms=rng.uniform(50, 3000)),
            Fault("lag", socket, secs=secs, growth=rng.uniform(50, 500)),
            Fault("freeze", socket, secs=secs),
            Fault("blackhole", socket, secs=secs),
            Fault("lose", socket, secs=secs, count=rng.randint(1, 20)),
            Fault("lose", market=market, secs=secs, count=1),
            Fault("corrupt", socket, secs=secs, count=1, variant=rng.choice(VARIANTS["corrupt"])),
            Fault("withhold_book", market=market, secs=secs, count=2),
        ]
    return rng.choice(choices)
