"""An HTTP session that asks a request's guard right before the request's bytes are written."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import aiohttp
from aiohttp.connector import Connection

from polybus.exchange.executor import Refusal
from polybus.runtime.service.http_client import USER_AGENT, socket_proxy


@dataclass
class Guard:
    """Give it as a request's `trace_request_ctx`. If it has a `refusal` afterwards, nothing was sent."""

    check: Callable[[], Refusal | None]
    refusal: Refusal | None = None


class _ImmediateWrites(aiohttp.TCPConnector):
    """uvloop otherwise keeps what is written until the end of its turn, long after the last check of an order."""

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        connection = await super().connect(*args, **kwargs)
        if connection.transport:
            connection.transport.set_write_buffer_limits(high=0)
        return connection


async def _before_writing(session: object, context: SimpleNamespace, chunk: object) -> None:
    if guard := context.trace_request_ctx:
        guard.refusal = guard.check()
        if guard.refusal:
            raise ConnectionAbortedError(guard.refusal.detail)


def guarded_session(url: str, *, keep_alive: bool = True) -> aiohttp.ClientSession:
    """For JSON requests to the host of `url`."""
    tracing = aiohttp.TraceConfig()
    tracing.on_request_chunk_sent.append(_before_writing)
    return aiohttp.ClientSession(
        connector=_ImmediateWrites(limit=0, force_close=not keep_alive),
        headers={"User-Agent": USER_AGENT, "Content-Type": "application/json"},
        proxy=socket_proxy(url),  # `trust_env` would look it up in a thread for every order
        trace_configs=[tracing],
    )
