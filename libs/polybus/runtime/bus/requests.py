"""Answers requests on the bus, within limits of size, rate and concurrency."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from polybus.runtime.bus.connection import Bus
from polybus.runtime.log import Log
from polybus.runtime.pacing import TokenBucket
from polybus.wire.errors import BAD_REQUEST, NOT_READY, OVER_LIMIT, RequestError
from polybus.wire.subjects import PREFIX

MAX_REQUEST_BYTES = 16_384
MAX_IN_FLIGHT = 256
REQUESTS_PER_SEC = 1000

_FEEDS = ("top", "book", "trade", "market", "price", "arb", "order", "account", "health", "replay")
_OURS = ("polybus.", *(f"{PREFIX}.{name}." for name in (*_FEEDS, "get", "ctl", "trading")))

T = TypeVar("T")
Answer = Callable[[str, bytes], Awaitable[object]]
"""Takes a request's subject and body. Returns the reply, or None to leave the answer to another member."""

log = Log(__name__)


def parse_request(payload: bytes, shape: type[T]) -> T:
    """An empty body counts as `{}`."""
    if len(payload) > MAX_REQUEST_BYTES:
        raise RequestError(BAD_REQUEST, f"the request is larger than {MAX_REQUEST_BYTES} bytes")
    try:
        return msgspec.json.decode(payload.strip() or b"{}", type=shape)
    except (ValueError, RecursionError) as error:
        raise RequestError(BAD_REQUEST, f"cannot read the request: {error}") from None


def may_reply_to(reply: str) -> bool:
    """We publish with more rights than a consumer has, so it must not steer a reply onto a subject of ours."""
    return bool(reply) and reply.isprintable() and not f"{reply}.".startswith(_OURS)


def serve(bus: Bus, subject: str, answer: Answer, per_sec: float = REQUESTS_PER_SEC) -> None:
    """Reply to requests on `subject`. `answer` refuses one by raising `RequestError`."""
    running: set[asyncio.Task[None]] = set()
    allowance = TokenBucket(per_sec, 2 * per_sec)

    def refuse(reply: str, code: str, message: str) -> None:
        bus.publish(reply, msgspec.json.encode(RequestError(code, message).failure))

    async def respond(subject: str, payload: bytes, reply: str) -> None:
        try:
            body = await answer(subject, payload)
        except RequestError as error:
            body = error.failure
        except Exception:
            log.exception("cannot answer a request", subject=subject)
            return refuse(reply, NOT_READY, "the service failed to answer; its log says why")
        if body is None:
            return None
        encoded = msgspec.json.encode(body)
        if len(encoded) > bus.max_payload:
            return refuse(reply, OVER_LIMIT, "the reply exceeds the max_payload of NATS; ask for less")
        return bus.publish(reply, encoded)

    def receive(subject: str, payload: bytes, reply: str) -> None:
        if not may_reply_to(reply):
            return
        if len(running) >= MAX_IN_FLIGHT or not allowance.take(time.monotonic()):
            refuse(reply, OVER_LIMIT, "too many requests; try again shortly")
            return
        task = asyncio.create_task(respond(subject, payload, reply))
        running.add(task)
        task.add_done_callback(running.discard)

    bus.subscribe(subject, receive)
