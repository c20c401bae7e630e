"""The top of every book that the cluster carries."""

import asyncio
import contextlib

from polybus.client import RequestError, Unavailable, asking
from polybus.client.link import Link, Listener
from polybus.client.tracker import Tracker
from polybus.wire import subjects
from polybus.wire.catalogue import SearchRequest

CATALOGUE_SECS = 30.0
ASK_SECS = 2.0


class Tops:
    def __init__(self, link: Link, heartbeat_secs: float) -> None:
        self.tracker = Tracker(link, heartbeat_secs, tops=True, pinned=lambda market: False)
        self.volumes: dict[str, float] = {}
        self._link = link
        self._listener = Listener(subjects.top(), self.tracker.on_message, self.tracker.on_loss)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.tracker.run())
                # The list comes first, or each market that speaks would cost a request for its record.
                await self._read_catalogue()
                self._link.add(self._listener)
                while True:
                    await asyncio.sleep(CATALOGUE_SECS if self.volumes else ASK_SECS)
                    await self._read_catalogue()
        finally:
            self._link.remove(self._listener)

    async def _read_catalogue(self) -> None:
        volumes = {}
        with contextlib.suppress(Unavailable, RequestError, PermissionError):
            async for row in asking.search(self._link, SearchRequest(state="subscribed"), ASK_SECS):
                self.tracker.expect(row.record)
                volumes[row.record.market] = row.volume_24h
            self.volumes = volumes
