"""Runs a worker on the real bus."""

import os
import sys
import time

import msgspec
from redis import RedisError

from polybus.exchange.protocol import load_exchange
from polybus.registry import Registry, connect_redis
from polybus.registry.plan import follow_plan
from polybus.runtime.cancellation import time_limit
from polybus.runtime.cluster.handover import hand_over
from polybus.runtime.cluster.membership import TICK_SECS
from polybus.runtime.log import Log
from polybus.runtime.messages.reports import Report
from polybus.runtime.service.http_client import http_session
from polybus.runtime.service.runner import Service
from polybus.wire import subjects
from polybus.wire.books import TradeMessage
from polybus.worker import telemetry
from polybus.worker.extensions import Extensions
from polybus.worker.guard import watchdog
from polybus.worker.node import Worker
from polybus.worker.replies import Replies

LOOK_UP_SECS = 0.5
AUDIT_SECS = 5.0

log = Log(__name__)


async def run(service: Service) -> None:
    settings, bus = service.settings, service.bus
    extensions = Extensions(settings, bus.publish, service.clock, service.metrics)
    quarantine(service, extensions)
    exchange = load_exchange(settings.exchange)
    worker = Worker(service.member, settings, exchange, bus, service.clock, extensions)
    registry = Registry(connect_redis(settings))
    reported = 0

    async def is_listed(market: str) -> bool | None:
        try:
            async with time_limit(LOOK_UP_SECS):
                return await registry.market(market) is not None
        except (RedisError, TimeoutError):
            return None

    async def audit() -> None:
        if tokens := worker.audits_due():
            try:
                async with time_limit(AUDIT_SECS):
                    worker.auditor.answered(await exchange.books(settings, http, tokens))
            except Exception as error:  # whatever the adapter raises, the feed must go on
                worker.auditor.failed()
                log.sparingly("cannot fetch books from REST", cause=f"{type(error).__name__}: {error}")

    def pass_trade(subject: str, payload: bytes, reply: str) -> None:
        if subject.rpartition(".")[2] in worker.markets:
            extensions.trade(msgspec.json.decode(payload, type=TradeMessage))

    def tick() -> None:
        """A move is reported at once, or the governor would count its books twice, or not at all."""
        nonlocal reported
        worker.tick()
        if len(worker.member.handover.held) != reported:
            reported = len(worker.member.handover.held)
            service.report()

    def extend_report(report: Report) -> None:
        report.worker, report.alerts = telemetry.load(worker), extensions.alerts()

    telemetry.export(worker, service.metrics)
    service.extend_report = extend_report
    service.not_ready = lambda: telemetry.not_ready(worker)
    service.stats = lambda: telemetry.stats(worker) | extensions.stats()
    replies = Replies(worker, service.requests.publish, is_listed, service.spawn)
    service.requests.subscribe(f"{subjects.GET_BOOK}.*", replies.receive)
    service.requests.subscribe(f"{subjects.GET_TOP}.*", replies.receive)
    if extensions.wants_trades:
        bus.subscribe(subjects.trade(), pass_trade)
    follow_plan(service, registry, worker.set_plan)
    service.every(TICK_SECS, tick)
    async with http_session() as http:
        service.every(TICK_SECS, audit)
        await service.stopping.wait()
        await hand_over(worker.member)
        worker.stop()


SUBJECT = "polybus.quarantine"
"""Carries the names of classes that hung a worker, as JSON. Whoever inherits its markets would hang too."""
TELL_SECS = 10.0
_VARIABLE = "_POLYBUS_QUARANTINED"


def quarantine(service: Service, extensions: Extensions) -> None:
    names = os.environ.get(_VARIABLE, "").splitlines()
    tell_until = time.monotonic() + TELL_SECS

    def start_again(name: str) -> None:
        """The main thread cannot be taken back from the call, so the process is replaced."""
        log.error("user code does not return; starting again without it", name=name)
        if service.signalled:
            os._exit(1)
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_VARIABLE: "\n".join([*names, name])}
        )

    def hear(subject: str, payload: bytes, reply: str) -> None:
        extensions.disable(msgspec.json.decode(payload, type=list[str]))

    def tell() -> None:
        if time.monotonic() < tell_until:
            service.bus.publish(SUBJECT, msgspec.json.encode(names))

    if extensions.runs_user_code:
        watchdog().on_stuck = start_again
    service.bus.subscribe(SUBJECT, hear)
    if names:
        extensions.disable(names)
        service.every(0.25, tell)
