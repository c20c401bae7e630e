"""`polybus sim`: the simulated venue as a service."""

import contextlib

from polybus.runtime.config import ConfigError
from polybus.runtime.log import Log
from polybus.runtime.service.runner import Service
from polybus.sim.control import summary
from polybus.sim.server import serve

log = Log(__name__)


async def run(service: Service) -> None:
    settings, metrics = service.settings.sim, service.metrics
    service.not_ready = lambda: "not listening yet"
    async with contextlib.AsyncExitStack() as stack:
        try:
            simulator = await stack.enter_async_context(serve(settings, settings.port))
        except OSError as error:
            address = f"{settings.host}:{settings.port}"
            raise ConfigError(f"sim.host, sim.port: cannot listen on {address}: {error}") from None
        venue = simulator.venue
        # Leaving `serve` raises whatever ended the pump.
        simulator.pump.add_done_callback(lambda _: service.stopping.set())
        service.not_ready = lambda: None
        service.stats = lambda: summary(venue)
        metrics.counter("sim_events", "Book events and trades that the simulator made", lambda: venue.events)
        metrics.counter("sim_faults", "Faults injected", lambda: venue.faults.injected, "kind")
        metrics.counter("sim_provocations", "Requests that break the venue's rules", lambda: venue.provocations, "kind")
        metrics.gauge("sim_markets", "Simulated markets that are trading", lambda: len(venue.markets))
        metrics.gauge("sim_sockets", "Sockets open at the simulator", lambda: len(venue.connections))
        log.info("serving a simulated venue", url=simulator.url, markets=len(venue.markets), seed=settings.seed)
        await service.stopping.wait()
