"""Takes part in a replay: answers its clock once the program has caught up, and ends the streams with it."""

import asyncio
import secrets
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from polybus.client.streams import Stream
from polybus.runtime.bus.connection import Bus
from polybus.wire import replay
from polybus.wire.replay import Ack, ReplayClock, ReplayEnd

POLL_SECS = 0.002

_decode = msgspec.json.Decoder(ReplayClock | ReplayEnd).decode


class Pacer:
    """It does nothing on a live cluster, where neither subject carries anything."""

    def __init__(self, bus: Bus, streams: Callable[[], Iterable[Stream[Any]]], joined: Callable[[], bool]) -> None:
        self.clock: ReplayClock | None = None
        self.end: ReplayEnd | None = None
        self._bus, self._streams, self._joined = bus, streams, joined
        self._name = f"client-{secrets.token_hex(6)}"
        self._task: asyncio.Task[None] | None = None
        for subject in (replay.CLOCK, replay.END):
            bus.subscribe(subject, self._receive)

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    def _receive(self, subject: str, payload: bytes, reply: str) -> None:
        try:
            body = _decode(payload)
        except (ValueError, RecursionError):
            return
        if isinstance(body, ReplayEnd):
            self.close()
            self.end = body
            for stream in self._streams():
                stream.end()
            return
        self.clock = body
        if body.wants_ack:
            self.close()
            self._task = asyncio.create_task(self._acknowledge(body))

    async def _acknowledge(self, clock: ReplayClock) -> None:
        while not self._caught_up():  # noqa: ASYNC110 (no single event says so)
            await asyncio.sleep(POLL_SECS)
        for stream in self._streams():
            stream.paced = True
        self._bus.publish(
            replay.ACK, msgspec.json.encode(Ack(replay=clock.replay, step=clock.step, consumer=self._name))
        )

    def _caught_up(self) -> bool:
        streams = [stream for stream in self._streams() if not stream.ended]
        read = any(stream.waiting for stream in streams) and not any(stream.unread for stream in streams)
        return read and self._bus.current and self._joined()
