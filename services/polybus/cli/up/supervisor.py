"""Starts programs, restarts those that die, and leaves none behind."""

import asyncio
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from polybus.cli.terminal import CommandError, plain
from polybus.runtime.pacing import Backoff
from polybus.runtime.processes.children import Child, ProcessGroup, Program, describe_exit

POLL_SECS = 0.02
READY_SECS = 120.0  # Redis may have a large file to load
STOP_SECS = 6.0
STABLE_SECS = 20.0
MAX_FAILED_STARTS = 3
RESTART = Backoff(0.2, 10)
MAX_LOG_BYTES = 20 * 2**20


class Restarts:
    """When to start a program again."""

    def __init__(self) -> None:
        self._quick_exits = self._failed_starts = 0
        self._has_worked = False

    def delay(self, uptime_secs: float, code: int) -> float | None:
        """None if it has only ever failed by itself, which points to the configuration."""
        if uptime_secs >= STABLE_SECS:
            self._quick_exits, self._has_worked = 0, True
            return 0
        self._quick_exits += 1
        self._failed_starts += code > 0
        if self._failed_starts >= MAX_FAILED_STARTS and not self._has_worked:
            return None
        return RESTART.wait(self._quick_exits)


class _Supervised(Child):
    def __init__(self, program: Program, environment: Mapping[str, str], logs: Path, group: ProcessGroup) -> None:
        super().__init__(program, environment, logs, group)
        self.restarts = Restarts()
        self.restart_at: float | None = None

    def failure(self) -> CommandError:
        last = "\n".join(f"  {plain(line[-400:])}" for line in self.output().splitlines()[-4:])
        return CommandError(f"{self.program.name} cannot start. The end of {self.log}:\n{last}")


class Supervisor:
    def __init__(self, environment: Mapping[str, str], logs: Path, notify: Callable[[str], None]) -> None:
        self._environment, self._logs, self._notify = environment, logs, notify
        self._tiers: list[list[_Supervised]] = []
        self._group = ProcessGroup(grace_secs=5)

    async def start(self, programs: list[Program]) -> None:
        """Start one tier."""
        tier: list[_Supervised] = []
        self._tiers.append(tier)
        tier.extend(_Supervised(program, self._environment, self._logs, self._group) for program in programs)
        for child in tier:
            while child.program.ready_line not in child.output():
                if child.process.poll() is not None or time.monotonic() - child.started > READY_SECS:
                    raise child.failure()
                await asyncio.sleep(POLL_SECS)

    async def watch(self) -> None:
        while True:
            for tier in self._tiers:
                for child in tier:
                    self._restart_if_dead(child, time.monotonic())
            await asyncio.sleep(0.2)

    async def stop(self) -> None:
        """Ask each tier to end, the last started first."""
        for tier in reversed(self._tiers):
            for child in tier:
                child.process.terminate()
            deadline = time.monotonic() + STOP_SECS
            for child in tier:
                while child.process.poll() is None and time.monotonic() < deadline:  # noqa: ASYNC110
                    await asyncio.sleep(POLL_SECS)
                if child.process.poll() is None:
                    self._notify(f"{child.program.name} did not stop within {STOP_SECS:g} s and was killed.")
                    child.process.kill()

    def kill(self) -> None:
        """End whatever is left, with any processes that the programs started themselves."""
        self._group.kill()
        for tier in self._tiers:
            for child in tier:
                child.process.wait()

    def _restart_if_dead(self, child: _Supervised, now: float) -> None:
        child.rotate_log(MAX_LOG_BYTES)
        if child.restart_at is None and (code := child.process.poll()) is not None:
            if (delay := child.restarts.delay(now - child.started, code)) is None:
                raise child.failure()
            self._notify(f"{child.program.name} {describe_exit(code)}; restarting it. Its log is {child.log}")
            child.restart_at = now + delay
        if child.restart_at is not None and now >= child.restart_at:
            child.restart_at = None
            child.start()
