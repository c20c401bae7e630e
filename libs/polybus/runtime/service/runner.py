"""The frame of every service: signals, supervised tasks, the bus, reports and the four HTTP routes."""

import asyncio
import contextlib
import inspect
import secrets
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import cached_property
from typing import Any

import msgspec
import psutil
import uvloop
from aiohttp import web

from polybus.runtime.bus.connection import Bus
from polybus.runtime.config import ConfigError, Loaded, Settings
from polybus.runtime.log import Log, configure
from polybus.runtime.messages import reports
from polybus.runtime.messages.reports import Report
from polybus.runtime.ports import SystemClock
from polybus.runtime.service import cgroup, gc
from polybus.runtime.service.http_guards import refuse_foreign
from polybus.runtime.service.metrics import Metrics, zeros

STOP_SECS = 4.0  # with the last flush and the exit, that makes under 5
STUCK_SECS = 30.0
MAX_REQUESTS_PER_SEC = 10_000
"""More are not even refused, since that too takes time."""

Step = Callable[[], Awaitable[None] | None]

log = Log(__name__)


class Service:
    """Handed to a service's `run`, which sets it up, awaits `stopping`, and has `STOP_SECS` to wind down."""

    def __init__(self, name: str, settings: Settings, read_configuration: Callable[[], Loaded] | None = None) -> None:
        self.name, self.settings = name, settings
        self.read_configuration = read_configuration or (lambda: Loaded(settings, {}, None))
        """Reads the file and the variables again. `settings` stay those of the start."""
        self.member = f"{name}-{secrets.token_hex(4)}"
        self.clock = SystemClock()
        self.bus = Bus(settings.nats_options(self.member))
        self.metrics = Metrics()
        self.stopping = asyncio.Event()
        self.signalled = False
        """Set by SIGINT and SIGTERM, even while the event loop is stuck."""
        self.http_url = ""
        self.stats: Callable[[], object] = dict
        """The service's part of `/stats`."""
        self.not_ready: Callable[[], str | None] = lambda: None
        """Why the service cannot do its job, if so."""
        self.extend_report: Callable[[Report], None] = lambda report: None
        self._failed = False
        self._buses: list[Bus] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._deadlines: dict[object, tuple[str, float]] = {}
        self._process = psutil.Process()
        self._started = time.monotonic()
        self._cores, self._cpu_at = 0.0, float("-inf")
        self._limits = cgroup.cpu_limit(), cgroup.memory_limit()

    @cached_property
    def requests(self) -> Bus:
        """A connection for answering requests, so that a flood of them cannot hold up the feed or the heartbeats."""
        bus = Bus(self.settings.nats_options(f"{self.member}-requests"), most_per_sec=MAX_REQUESTS_PER_SEC)
        bus.dropped = self.bus.dropped
        self._buses.append(bus)
        self.spawn(bus.run())
        return bus

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` until the service ends. If it raises, the service fails."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def fail(self) -> None:
        """Log the exception that is being handled, stop, and exit with an error."""
        log.exception("stopping after an unexpected error")
        self._failed = True
        self.stopping.set()

    def every(self, secs: float, step: Step, stuck_secs: float = STUCK_SECS) -> asyncio.Task[None]:
        """Run `step` now and `secs` after each time it ends. One that takes `stuck_secs` fails `/healthz`."""

        async def repeat() -> None:
            while True:
                self._deadlines[repeat] = getattr(step, "__name__", "a task"), time.monotonic() + secs + stuck_secs
                if inspect.isawaitable(result := step()):
                    await result
                await asyncio.sleep(secs)

        return self.spawn(repeat())

    async def run(self, body: Callable[["Service"], Coroutine[Any, Any, None]], *, bus: bool = True) -> int:
        """Run `body` to its end, and return the exit code."""
        runner = await self._listen()
        self.metrics.gauge("ready", "Whether the service can do its job", lambda: self._why_not_ready() is None)
        self.metrics.gauge("tasks", "Asyncio tasks", lambda: len(asyncio.all_tasks()))
        if bus:
            self._buses.append(self.bus)
            self._export_bus()
            self.spawn(self.bus.run())
            self.every(reports.INTERVAL_SECS, self.report)
        self.metrics.gauge("gc_longest_pause_seconds", "The longest collection so far", lambda: gc.longest_pause_secs)
        self.spawn(gc.collect_regularly())
        log.info("started", member=self.member, http=self.http_url)
        main = self.spawn(body(self))
        main.add_done_callback(lambda _: self.stopping.set())
        await self.stopping.wait()
        await asyncio.wait([main], timeout=STOP_SECS)
        await asyncio.gather(*(bus.flush(0.3) for bus in self._buses))
        for task in (tasks := list(self._tasks)):
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=0.3)
        await runner.cleanup()
        log.info("stopped")
        return int(self._failed)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if task.cancelled():
            return
        try:
            task.result()
        except ConfigError as error:
            log.error("cannot start", cause=str(error))
            self._failed = True
            self.stopping.set()
        except Exception:
            self.fail()

    def _export_bus(self) -> None:
        bus, metrics = self.bus, self.metrics
        metrics.gauge("bus_connected", "Whether NATS is connected", lambda: bool(bus.connection))
        metrics.counter("bus_connections", "Connections made to NATS", lambda: bus.connections)
        metrics.gauge("bus_queued_bytes", "Bytes waiting to be sent to NATS", lambda: bus.queued_bytes)
        bus.dropped.update(zeros("disconnected", "overflow", "too_large", "unhandled", "flood"))
        metrics.counter("bus_dropped", "Messages that were not sent or not handled", lambda: bus.dropped, "cause")

    def _why_not_ready(self) -> str | None:
        if self.stopping.is_set():
            return "stopping"
        if not all(bus.connection for bus in self._buses):
            return "waiting for NATS"
        return self.not_ready()

    def _why_stuck(self) -> str | None:
        late = [name for name, deadline in self._deadlines.values() if time.monotonic() > deadline]
        return f"stuck in {', '.join(late)}" if late else None

    def report(self) -> None:
        """Sent every second anyway."""
        report = Report(
            service=self.name,
            member=self.member,
            sent_us=self.clock.wall_us(),
            uptime_secs=round(time.monotonic() - self._started, 1),
            http=self.http_url,
            cpu=self._cpu(),
            rss_bytes=self._process.memory_info().rss,
            cpu_limit=self._limits[0],
            memory_limit_bytes=self._limits[1],
            host=socket.gethostname(),
            venue=self.settings.exchange_config.connections.venue,
            not_ready=self._why_not_ready(),
        )
        self.extend_report(report)
        if self.bus.connection:
            self.bus.publish(f"{reports.SUBJECT}.{self.name}", msgspec.json.encode(report))

    def _cpu(self) -> float:
        """Processor time is counted too coarsely to be read more often than reports are due."""
        if (now := time.monotonic()) - self._cpu_at >= reports.INTERVAL_SECS / 2:
            self._cores, self._cpu_at = self._process.cpu_percent() / 100, now
        return self._cores

    async def _listen(self) -> web.AppRunner:
        def verdict(problem: Callable[[], str | None]) -> Callable[[web.Request], Awaitable[web.Response]]:
            async def handle(_: web.Request) -> web.Response:
                why = problem()
                return web.Response(text=f"{why or 'ok'}\n", status=503 if why else 200)

            return handle

        async def metrics(_: web.Request) -> web.Response:
            return web.Response(body=self.metrics.render(), headers={"Content-Type": "text/plain; version=0.0.4"})

        async def stats(_: web.Request) -> web.Response:
            body = {"service": self.name, "member": self.member, "stats": self.stats()}
            return web.Response(body=msgspec.json.encode(body), content_type="application/json")

        http = self.settings.http
        app = web.Application(middlewares=[refuse_foreign((http.host, *http.allowed_hosts), "http.allowed_hosts")])
        app.router.add_get("/healthz", verdict(self._why_stuck))
        app.router.add_get("/readyz", verdict(self._why_not_ready))
        app.router.add_get("/metrics", metrics)
        app.router.add_get("/stats", stats)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, http.host, http.port).start()
        except OSError as error:
            raise ConfigError(f"http.host, http.port: cannot listen on {http.host}:{http.port}: {error}") from None
        self.http_url = f"http://{http.host}:{runner.addresses[0][1]}"
        return runner


def run_service(
    name: str,
    settings: Settings,
    body: Callable[[Service], Coroutine[Any, Any, None]],
    *,
    bus: bool = True,
    read_configuration: Callable[[], Loaded] | None = None,
) -> int:
    """Run a service in the foreground until SIGINT or SIGTERM, and return the exit code."""

    async def main() -> int:
        service, loop = Service(name, settings, read_configuration), asyncio.get_running_loop()

        def stop(*_: object) -> None:
            service.signalled = True
            if not loop.is_closed():
                loop.call_soon_threadsafe(service.stopping.set)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        return await service.run(body, bus=bus)

    configure(name, settings.log.level, settings.log.format)
    gc.install()
    with contextlib.suppress(KeyboardInterrupt):
        return uvloop.run(main())
    return 0
