"""Runs one replay on the bus."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Iterator

import msgspec

from polybus.recording import Recording, RecordingError
from polybus.recording.format import Line
from polybus.recording.reader import Cursor
from polybus.replay.answers import Answers
from polybus.replay.lookout import LISTEN_SECS, Lookout
from polybus.replay.pace import Audience, Metronome, Pacing
from polybus.replay.stage import REPEAT_SECS, Stage
from polybus.runtime.bus.connection import Bus
from polybus.runtime.config import Settings
from polybus.runtime.log import redact
from polybus.runtime.ports import SystemClock
from polybus.wire import replay
from polybus.wire.replay import Ack, ReplayClock, ReplayEnd

CONNECT_SECS = 3.0
STEP_MESSAGES = 500
STEP_US = 1_000_000
BREATH_SECS = 0.005
"""Requests and heartbeats get their turn this often."""
DRAIN_SECS = 30.0


class ReplayError(Exception):
    """The replay cannot begin or go on. The text says why, for the person who started it."""


class Player:
    """Cancel `run` to interrupt it: subscribers are still told that it has ended."""

    def __init__(self, settings: Settings, recording: Recording, cursor: Cursor, pacing: Pacing) -> None:
        self._run = secrets.token_hex(4)
        self._bus = Bus(settings.nats_options(f"replay-{self._run}"))
        self.stage = Stage(settings, cursor.playback, self._bus.publish, SystemClock())
        self._cursor, self._pacing = cursor, pacing
        self._servers = redact(", ".join(settings.nats_url))
        self._answers = Answers(recording, cursor.playback, self.stage)
        self._lookout = Lookout(self._bus, self._run)
        self._audience = Audience(self._run, pacing.consumers)
        self._acked = asyncio.Event()
        self._step = self._connection = 0
        self._waiting_since: float | None = None

    @property
    def waiting(self) -> int:
        """The consumers that have kept the replay waiting for over a second."""
        since = self._waiting_since
        return self._audience.missing(self._step) if since and time.monotonic() - since > 1 else 0

    async def run(self, listen_secs: float = LISTEN_SECS) -> None:
        tasks = [asyncio.create_task(self._bus.run())]
        try:
            await self._take_the_bus(listen_secs)
            tasks.append(asyncio.create_task(self._repeat()))
            try:
                await self._play(self._cursor.lines)
            except BaseException as error:
                known = isinstance(error, ReplayError | RecordingError)
                await self._end(str(error) if known else "the replay was interrupted", tasks[1], complete=False)
                raise
            await self._end("the recording has ended", tasks[1], complete=True)
        finally:
            self._answers.close()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _take_the_bus(self, listen_secs: float) -> None:
        try:
            await asyncio.wait_for(self._bus.connected(), CONNECT_SECS)
        except TimeoutError:
            advice = "start one for the replay, such as `nats-server -a 127.0.0.1`, or set nats_url"
            raise ReplayError(f"cannot connect to NATS at {self._servers}: {advice}") from None
        self._connection = self._bus.connection
        await asyncio.sleep(listen_secs)
        self._check()
        self._answers.serve(self._bus)
        self._bus.subscribe(replay.ACK, self._on_ack)

    async def _play(self, lines: Iterator[Line]) -> None:
        playback, stage = self._cursor.playback, self.stage
        await self._barrier(wait=True)
        stage.open()
        metronome = Metronome(self._pacing.speed, playback.at_us, breathed := time.monotonic())
        step_messages, step_us = 0, playback.at_us
        for line in lines:
            if stage.messages - step_messages >= STEP_MESSAGES or line.at_us - step_us >= STEP_US:
                await self._next_step()
                step_messages, step_us = stage.messages, line.at_us
                if self._pacing.lossless:
                    metronome.resume(time.monotonic())
            due, now = metronome.due(line.at_us), time.monotonic()
            if due > now or now - breathed > BREATH_SECS:
                await self._sleep_until(due)
                breathed = time.monotonic()
            stage.play(line)
        stage.close("the recording has ended")
        await self._next_step()

    async def _next_step(self) -> None:
        self._step += 1
        await self._barrier(wait=self._pacing.lossless)
        if self._bus.queued_bytes:  # so that we are never further ahead than NATS has taken
            await self._bus.flush(DRAIN_SECS)
        self._check()

    async def _barrier(self, *, wait: bool) -> None:
        self._waiting_since = time.monotonic() if wait and self._audience.missing(self._step) else None
        self._publish_clock()
        while self._waiting_since and self._audience.missing(self._step):
            self._acked.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REPEAT_SECS):
                    await self._acked.wait()
            self._check()
        self._waiting_since = None

    async def _sleep_until(self, due: float) -> None:
        while True:
            await asyncio.sleep(max(0, min(due - time.monotonic(), REPEAT_SECS)))
            self._check()
            if due - time.monotonic() < 0.001:
                return

    async def _repeat(self) -> None:
        while True:
            await asyncio.sleep(REPEAT_SECS)
            if not self._lookout.sighting:
                self.stage.repeat()
                self._publish_clock()

    async def _end(self, reason: str, repeating: asyncio.Task[None], *, complete: bool) -> None:
        repeating.cancel()
        if not complete and not self._lookout.sighting:
            self.stage.close(reason)
        at_us, messages = self._cursor.playback.at_us, self.stage.messages
        end = ReplayEnd(replay=self._run, at_us=at_us, messages=messages, complete=complete, reason=reason)
        self._bus.publish(replay.END, msgspec.json.encode(end))
        await self._bus.flush(DRAIN_SECS if complete else 1)

    def _check(self) -> None:
        if sighting := self._lookout.sighting:
            raise ReplayError(f"{sighting}: set nats_url to a server of the replay's own, not {self._servers}")
        if self._bus.connection != self._connection:
            raise ReplayError("the connection to NATS was lost, and messages with it")
        if self._bus.dropped["too_large"]:
            raise ReplayError("a recorded message exceeds the max_payload of this NATS server")

    def _publish_clock(self) -> None:
        at_us, speed, waiting = self._cursor.playback.at_us, self._pacing.speed, self._waiting_since is not None
        clock = ReplayClock(replay=self._run, step=self._step, at_us=at_us, speed=speed, wants_ack=waiting)
        self._bus.publish(replay.CLOCK, msgspec.json.encode(clock))

    def _on_ack(self, subject: str, payload: bytes, reply: str) -> None:
        self._audience.hear(msgspec.json.decode(payload, type=Ack))
        self._acked.set()
