"""The top of every book that the cluster carries."""

import asyncio
import contextlib

from polybus.client import RequestError, Unavailable, requests
from polybus.client.tracker import Tracker
from polybus.runtime.bus.connection import Bus
from polybus.wire import subjects
from polybus.wire.catalogue import SearchRequest

CATALOGUE_SECS = 30.0
ASK_SECS = 2.0


class Tops:
    def __init__(self, bus: Bus, heartbeat_secs: float) -> None:
        self.tracker = Tracker(bus, heartbeat_secs, tops=True, pinned=lambda market: False)
        self.volumes: dict[str, float] = {}
        self._bus = bus

    async def run(self) -> None:
        with contextlib.ExitStack() as stack:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.tracker.run())
                # The list comes first, or each market that speaks would cost a request for its record.
                await self._read_catalogue()
                subscription = self._bus.subscribe(subjects.top(), self.tracker.on_message, self.tracker.on_loss)
                stack.callback(self._bus.unsubscribe, subscription)
                while True:
                    await asyncio.sleep(CATALOGUE_SECS if self.volumes else ASK_SECS)
                    await self._read_catalogue()

    async def _read_catalogue(self) -> None:
        volumes = {}
        with contextlib.suppress(Unavailable, RequestError, PermissionError):
            async for row in requests.search(self._bus, SearchRequest(state="subscribed"), ASK_SECS):
                self.tracker.expect(row.record)
                volumes[row.record.market] = row.volume_24h
            self.volumes = volumes
