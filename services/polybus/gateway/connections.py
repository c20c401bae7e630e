"""Bounds the TCP connections, in number and in how long one may do nothing. aiohttp does neither."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import cast

from aiohttp import web

from polybus.gateway.telemetry import Counts
from polybus.runtime.config.gateway import GatewaySettings

_FULL = (
    b"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\nContent-Type: application/json\r\n\r\n"
    b'{"type":"error","error":"too many connections (gateway.max_connections)","code":"over_limit"}'
)


class Connections:
    def __init__(self, settings: GatewaySettings, counts: Counts) -> None:
        self._settings, self._counts = settings, counts
        self._deadlines: dict[asyncio.Transport, float] = {}

    def __len__(self) -> int:
        self._deadlines = {
            transport: deadline
            for transport, deadline in self._deadlines.items()
            if not transport.is_closing() or transport.get_write_buffer_size()
        }
        return len(self._deadlines)

    async def listen(self, server: web.Server) -> asyncio.Server:
        admit = self._admit

        class Door(asyncio.Protocol):
            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                admit(cast(asyncio.Transport, transport), server)

        return await asyncio.get_running_loop().create_server(Door, self._settings.host, self._settings.port)

    @contextlib.contextmanager
    def busy(self, transport: asyncio.Transport | None) -> Iterator[None]:
        """The wait is ours, not the client's."""
        self._allow(transport, float("inf"))
        try:
            yield
        finally:
            self._allow(transport, self._settings.slow_client_secs)

    def sweep(self) -> None:
        """End those that have sent no whole request in time, or have not read their answer."""
        now = time.monotonic()
        for transport in [transport for transport, deadline in self._deadlines.items() if deadline < now]:
            del self._deadlines[transport]
            transport.abort()

    def close(self) -> None:
        for transport in self._deadlines:
            transport.abort()

    def _admit(self, transport: asyncio.Transport, server: web.Server) -> None:
        if len(self) >= self._settings.max_connections:
            self._counts.refused["connections"] += 1
            transport.write(_FULL)
            transport.close()
            return
        self._deadlines[transport] = time.monotonic() + self._settings.slow_client_secs
        transport.set_protocol(handler := server())
        handler.connection_made(transport)

    def _allow(self, transport: asyncio.Transport | None, secs: float) -> None:
        if transport in self._deadlines:
            self._deadlines[transport] = time.monotonic() + secs
