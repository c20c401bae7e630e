"""Takes part in a replay: answers its clock once the program has caught up, and ends the streams with it."""

import asyncio
import secrets
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from nats.aio.msg import Msg

from polybus.client.link import Link, Listener
from polybus.client.streams import Stream
from polybus.wire import replay
from polybus.wire.replay import Ack, ReplayClock, ReplayEnd

POLL_SECS = 0.002

_decode = msgspec.json.Decoder(ReplayClock | ReplayEnd).decode


class Pacer:
    """It does nothing on a live cluster, where neither subject carries anything."""

    def __init__(self, link: Link, streams: Callable[[], Iterable[Stream[Any]]], joined: Callable[[], bool]) -> None:
        self.clock: ReplayClock | None = None
        self.end: ReplayEnd | None = None
        self._link, self._streams, self._joined = link, streams, joined
        self._name = f"client-{secrets.token_hex(6)}"
        self._task: asyncio.Task[None] | None = None
        for subject in (replay.CLOCK, replay.END):
            link.add(Listener(subject, self._receive, lambda reason: None))

    def close(self) -> None:
        if self._task:
            self._task.cancel()

    def _receive(self, message: Msg) -> None:
        try:
            body = _decode(message.data)
        except (ValueError, RecursionError):
            return
        if isinstance(body, ReplayEnd):
            self.close()
            self._task = asyncio.create_task(self._finish(body))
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
        await self._link.publish(
            replay.ACK, msgspec.json.encode(Ack(replay=clock.replay, step=clock.step, consumer=self._name))
        )

    def _caught_up(self) -> bool:
        streams = [stream for stream in self._streams() if not stream.ended]
        read = any(stream.waiting for stream in streams) and not any(stream.unread for stream in streams)
        return read and self._link.idle and self._joined()

    async def _finish(self, end: ReplayEnd) -> None:
        while self._link.unread:  # noqa: ASYNC110 (each subscription has a queue of its own)
            await asyncio.sleep(POLL_SECS)
        self.end = end
        for stream in self._streams():
            stream.end()
