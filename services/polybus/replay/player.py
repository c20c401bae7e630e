"""Runs one replay on the bus: its pace, its consumers, and the check that no other feed is there."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from polybus.recording import Recording, RecordingError
from polybus.recording.format import Line
from polybus.recording.playback import Playback
from polybus.recording.reader import Cursor
from polybus.replay.history import ReplayHistory
from polybus.replay.publisher import ReplayPublisher, current_health
from polybus.replay.requests import ReplayRequests
from polybus.runtime.bus.connection import Bus
from polybus.runtime.cancellation import cancel_and_wait
from polybus.runtime.cluster import membership
from polybus.runtime.config import Settings
from polybus.runtime.log import redact
from polybus.runtime.messages import reports
from polybus.runtime.ports import Port
from polybus.wire import replay, subjects
from polybus.wire.health import Health
from polybus.wire.prices import HEARTBEAT_SECS
from polybus.wire.replay import Ack, ReplayClock, ReplayEnd, ReplayTime

REPEAT_SECS = 0.25
HEALTH_SECS = 1.0
MAX_IDLE_US = 5_000_000
"""A running recorder writes more often than this, so a longer pause is an outage. It is cut short."""


@dataclass(frozen=True)
class ReplayPace:
    speed: float | None = 1
    """Null is as fast as possible."""
    lossless: bool = False
    consumers: int = 0
    """The replay starts when this many are ready."""


class Schedule:
    """Lines are due by the schedule, not by each other, so that small delays do not add up."""

    def __init__(self, speed: float | None, at_us: int, now: float) -> None:
        self._speed, self._at_us, self._due = speed, at_us, now

    def due(self, at_us: int) -> float:
        if self._speed is None:
            return float("-inf")
        self._due += min(at_us - self._at_us, MAX_IDLE_US) / 1e6 / self._speed
        self._at_us = at_us
        return self._due

    def resume(self, now: float) -> None:
        """Time spent waiting for a consumer is not made up for."""
        self._due = max(self._due, now)


class Consumers:
    """The first consumers to answer are the ones that count."""

    def __init__(self, run: str, size: int) -> None:
        self._run, self._size = run, size
        self._steps: dict[str, int] = {}

    def acknowledge(self, ack: Ack) -> None:
        if ack.replay == self._run and (ack.consumer in self._steps or len(self._steps) < self._size):
            self._steps[ack.consumer] = max(ack.step, self._steps.get(ack.consumer, 0))

    def missing(self, step: int) -> int:
        return self._size - sum(reached >= step for reached in self._steps.values())


LISTEN_SECS = 2 * reports.INTERVAL_SECS
_READ_ONLY_SERVICE = "gateway"  # it publishes no feed


class ConflictDetector:
    """Detects another feed on the bus. Every service reports each second, so `LISTEN_SECS` is enough to hear one."""

    def __init__(self, port: Port, run: str) -> None:
        self.conflict: str | None = None
        self._run = run
        port.subscribe(f"{reports.SUBJECT}.*", self._on_service)
        port.subscribe(f"{membership.SUBJECT}.*", self._on_service)
        port.subscribe(subjects.HEALTH, self._on_health)
        port.subscribe(replay.CLOCK, self._on_clock)

    def _on_service(self, subject: str, payload: bytes, reply: str) -> None:
        if (name := subject.rpartition(".")[2]) != _READ_ONLY_SERVICE:
            self.conflict = f"a live cluster runs on this bus (heard its {subjects.group_name(name)})"

    def _on_health(self, subject: str, payload: bytes, reply: str) -> None:
        if msgspec.json.decode(payload).get("source") != replay.SOURCE:
            self.conflict = "a live cluster runs on this bus (heard its health)"

    def _on_clock(self, subject: str, payload: bytes, reply: str) -> None:
        if msgspec.json.decode(payload, type=replay.ReplayClock).replay != self._run:
            self.conflict = "another replay runs on this bus"


class ReplayHeartbeats:
    """Subscribers measure silence by their own clocks, whatever the speed, so the state is repeated by ours."""

    def __init__(self, playback: Playback, heartbeat_secs: float) -> None:
        self.sent_at: dict[str, float] = {}
        self._prices_at = float("-inf")
        self._playback, self._secs = playback, max(heartbeat_secs / 2 - REPEAT_SECS, 0)

    def due(self, health: Health | None, now: float) -> list[tuple[str, object]]:
        """Call it every `REPEAT_SECS`."""
        states: list[tuple[str, Callable[[], object], float]] = []
        if health:
            states.append((subjects.HEALTH, lambda: health, HEALTH_SECS))
        for name, market in self._playback.markets.items():
            if market.epoch:
                states.append((subjects.book(market.record.group, name), market.as_status, self._secs))
                states.append((subjects.top(market.record.group, name), market.as_top, self._secs))
        self.sent_at = {subject: self.sent_at.get(subject, now) for subject, _, _ in states}
        due = [(subject, state()) for subject, state, secs in states if now - self.sent_at[subject] >= secs]
        self.sent_at |= {subject: now for subject, _ in due}
        if now - self._prices_at >= HEARTBEAT_SECS:
            self._prices_at = now
            due += [(subjects.price(price.symbol), price) for price in self._playback.chosen_prices()]
        return due


CONNECT_SECS = 3.0
STEP_MESSAGES = 500
STEP_US = 1_000_000
YIELD_SECS = 0.005
"""The event loop is given to requests and heartbeats this often."""
DRAIN_SECS = 30.0
LINGER_SECS = 2.0
"""After its end, a replay answers a consumer that is behind until that has asked nothing for this long."""

_encode = msgspec.json.Encoder().encode


class ReplayError(Exception):
    """The replay cannot begin or go on. The text says why, for the person who started it."""


class Player:
    """Cancel `run` to interrupt it: subscribers are still told that it has ended."""

    def __init__(self, settings: Settings, recording: Recording, cursor: Cursor, pacing: ReplayPace) -> None:
        self._run = secrets.token_hex(4)
        self._bus = Bus(settings.nats_options(f"replay-{self._run}"))
        self.messages, self._told = 0, (0, 0)
        self._heartbeats = ReplayHeartbeats(cursor.playback, settings.heartbeat_secs)
        history = ReplayHistory(settings.trader.history)
        self.publisher = ReplayPublisher(
            settings.strategies, settings.trader, cursor.playback, self._publish, history, settings.accounts
        )
        self._cursor, self._pacing = cursor, pacing
        self._servers = redact(", ".join(settings.nats_url))
        self._requests = ReplayRequests(recording, cursor.playback, self.publisher)
        self._detector = ConflictDetector(self._bus, self._run)
        self._consumers = Consumers(self._run, pacing.consumers)
        self._acked = asyncio.Event()
        self._step = self._connection = 0
        self._waiting_since: float | None = None

    @property
    def waiting(self) -> int:
        """The consumers that have kept the replay waiting for over a second."""
        since = self._waiting_since
        return self._consumers.missing(self._step) if since and time.monotonic() - since > 1 else 0

    async def run(self, listen_secs: float = LISTEN_SECS) -> None:
        tasks = [asyncio.create_task(self._bus.run())]
        try:
            await self._connect(listen_secs)
            tasks.append(asyncio.create_task(self._repeat()))
            try:
                await self._play(self._cursor.lines)
            except BaseException as error:
                known = isinstance(error, ReplayError | RecordingError)
                await self._end(str(error) if known else "the replay was interrupted", tasks[1], complete=False)
                raise
            await self._end("the recording has ended", tasks[1], complete=True)
            while not self._pacing.lossless and (secs := self._requests.asked_at + LINGER_SECS - time.monotonic()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(secs)
        finally:
            self._requests.close()
            await cancel_and_wait(tasks)

    async def _connect(self, listen_secs: float) -> None:
        try:
            async with asyncio.timeout(CONNECT_SECS):
                await self._bus.connected()
        except TimeoutError:
            advice = "start one for the replay, such as `nats-server -a 127.0.0.1`, or set nats_url"
            raise ReplayError(f"cannot connect to NATS at {self._servers}: {advice}") from None
        self._connection = self._bus.connection
        await asyncio.sleep(listen_secs)
        self._check()
        self._requests.serve(self._bus)
        self._bus.subscribe(replay.ACK, self._on_ack)

    async def _play(self, lines: Iterator[Line]) -> None:
        playback, publisher = self._cursor.playback, self.publisher
        await self._barrier(wait=True)
        if not self._pacing.consumers:  # a client that is there already has yet to act on the first clock
            await asyncio.sleep(REPEAT_SECS)
        publisher.open()
        schedule = Schedule(self._pacing.speed, playback.at_us, yielded_at := time.monotonic())
        step_messages, step_us = 0, playback.at_us
        for line in lines:
            if self.messages - step_messages >= STEP_MESSAGES or line.at_us - step_us >= STEP_US:
                await self._next_step()
                step_messages, step_us = self.messages, line.at_us
                if self._pacing.lossless:
                    schedule.resume(time.monotonic())
            due, now = schedule.due(line.at_us), time.monotonic()
            if due > now or now - yielded_at > YIELD_SECS:
                await self._sleep_until(due)
                yielded_at = time.monotonic()
            publisher.play(line)
        publisher.close("the recording has ended")
        await self._next_step()

    async def _next_step(self) -> None:
        self._step += 1
        await self._barrier(wait=self._pacing.lossless)
        if self._bus.queued_bytes:  # so that we are never further ahead than NATS has taken
            await self._bus.flush(DRAIN_SECS)
        self._check()

    async def _barrier(self, *, wait: bool) -> None:
        self._waiting_since = time.monotonic() if wait and self._consumers.missing(self._step) else None
        self._publish_clock()
        while self._waiting_since and self._consumers.missing(self._step):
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
            if not self._detector.conflict:
                health = current_health(self.publisher.last_health, self._cursor.playback.at_us)
                for subject, state in self._heartbeats.due(health, time.monotonic()):
                    self._bus.publish(subject, _encode(state))
                self._publish_clock()

    async def _end(self, reason: str, repeating: asyncio.Task[None], *, complete: bool) -> None:
        repeating.cancel()
        if not complete and not self._detector.conflict:
            self.publisher.close(reason)
        at_us, messages = self._cursor.playback.at_us, self.messages
        end = ReplayEnd(replay=self._run, at_us=at_us, messages=messages, complete=complete, reason=reason)
        self._bus.publish(replay.END, msgspec.json.encode(end))
        await self._bus.flush(DRAIN_SECS if complete else 1)

    def _check(self) -> None:
        if conflict := self._detector.conflict:
            raise ReplayError(f"{conflict}: set nats_url to a server of the replay's own, not {self._servers}")
        if self._bus.connection != self._connection:
            raise ReplayError("the connection to NATS was lost, and messages with it")
        if self._bus.dropped["too_large"]:
            raise ReplayError("a recorded message exceeds the max_payload of this NATS server")

    def _publish(self, subject: str, message: object) -> None:
        if (moment := self.publisher.moment) != self._told:
            self._told = moment
            self._bus.publish(replay.TIME, _encode(ReplayTime(at_us=moment[0], line=moment[1])))
        self.messages += 1
        self._heartbeats.sent_at[subject] = time.monotonic()
        self._bus.publish(subject, _encode(message))

    def _publish_clock(self) -> None:
        (at_us, line), speed, waiting = self.publisher.moment, self._pacing.speed, self._waiting_since is not None
        clock = ReplayClock(
            replay=self._run,
            step=self._step,
            at_us=at_us,
            line=line,
            speed=speed,
            lossless=self._pacing.lossless,
            wants_ack=waiting,
        )
        self._bus.publish(replay.CLOCK, msgspec.json.encode(clock))

    def _on_ack(self, subject: str, payload: bytes, reply: str) -> None:
        self._consumers.acknowledge(msgspec.json.decode(payload, type=Ack))
        self._acked.set()
