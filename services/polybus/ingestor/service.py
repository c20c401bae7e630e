"""Runs an ingestor on real sockets."""

from random import Random

from polybus.exchange.protocol import load_exchange
from polybus.ingestor.node import Ingestor
from polybus.ingestor.sockets import WebSockets
from polybus.ingestor.telemetry import IngestorTelemetry
from polybus.registry import Registry, connect_redis
from polybus.registry.plan import follow_plan
from polybus.runtime.bus.requests import parse_request, serve
from polybus.runtime.cluster.handover import hand_over
from polybus.runtime.cluster.membership import TICK_SECS
from polybus.runtime.service.runner import Service
from polybus.wire import subjects
from polybus.wire.errors import BAD_REQUEST, RequestError
from polybus.wire.recycle import RecycleRequest, Recycling


async def run(service: Service) -> None:
    settings = service.settings
    exchange = load_exchange(settings.exchange)
    sockets = WebSockets(settings, exchange.limits.max_frame_bytes, service, service.bus.at_once)
    ingestor = Ingestor(service.member, settings, exchange, service.bus, service.clock, sockets, Random())
    sockets.listener = ingestor
    telemetry = IngestorTelemetry(ingestor)
    telemetry.export(service.metrics)
    service.extend_report, service.not_ready = telemetry.extend, telemetry.not_ready
    service.stats = lambda: telemetry.load

    async def recycle(subject: str, payload: bytes) -> Recycling | None:
        """Every ingestor acts on the request, and one answers it."""
        answering = ingestor.member.membership.is_leader
        try:
            shards = _shards_asked(payload, set(ingestor.markets.plan.shard_of.values()))
        except RequestError:
            if answering:
                raise
            return None
        ingestor.recycle(shards)
        return Recycling(sorted(shards)) if answering else None

    follow_plan(service, Registry(connect_redis(settings)), ingestor.set_plan)
    service.every(TICK_SECS, ingestor.tick)
    serve(service.requests, subjects.RECYCLE, recycle)
    await service.stopping.wait()
    await hand_over(ingestor.member)
    ingestor.stop()


def _shards_asked(payload: bytes, planned: set[int]) -> set[int]:
    shard = parse_request(payload, RecycleRequest).shard
    if shard is not None and shard not in planned:
        raise RequestError(BAD_REQUEST, f"there is no shard {shard}; the shards are {sorted(planned)}")
    return planned if shard is None else {shard}
