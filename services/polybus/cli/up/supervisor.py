"""Starts programs, restarts those that die, and leaves none behind."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from polybus.cli.terminal import CommandError, plain
from polybus.cli.up.layout import Program
from polybus.runtime.pacing import Backoff

POLL_SECS = 0.02
READY_SECS = 120.0  # Redis may have a large file to load
STOP_SECS = 6.0
STABLE_SECS = 20.0
MAX_FAILED_STARTS = 3
RESTART = Backoff(0.2, 10)
MAX_LOG_BYTES = 20 * 2**20

# Leads the children's process group, so that Ctrl-C reaches only us. Its input ends when we do, even by SIGKILL.
_WATCHDOG = "trap '' TERM HUP; read _; kill -TERM 0; sleep 5; kill -KILL 0"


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


class Child:
    def __init__(self, program: Program, environment: Mapping[str, str], logs: Path, group: int) -> None:
        self.program, self.log = program, logs / f"{program.name}.log"
        self.restarts = Restarts()
        self.restart_at: float | None = None
        self._environment, self._group = {**environment, **program.environment}, group
        self.start()

    def start(self) -> None:
        self.started, self.restart_at = time.monotonic(), None
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                self.program.argv,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._group,
            )

    def output(self) -> str:
        """What it has logged since its latest start."""
        with contextlib.suppress(OSError), self.log.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")
        return ""

    def failure(self) -> CommandError:
        last = "\n".join(f"  {plain(line[-400:])}" for line in self.output().splitlines()[-4:])
        return CommandError(f"{self.program.name} cannot start. The end of {self.log}:\n{last}")

    def rotate_log(self) -> None:
        with contextlib.suppress(OSError):
            if self.log.stat().st_size > MAX_LOG_BYTES:
                shutil.copyfile(self.log, self.log.with_suffix(".log.1"))
                os.truncate(self.log, 0)
                self._log_start = 0


class Supervisor:
    def __init__(self, environment: Mapping[str, str], logs: Path, notify: Callable[[str], None]) -> None:
        self._environment, self._logs, self._notify = environment, logs, notify
        self._tiers: list[list[Child]] = []
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    async def start(self, programs: list[Program]) -> None:
        """Start one tier."""
        tier: list[Child] = []
        self._tiers.append(tier)
        tier.extend(Child(program, self._environment, self._logs, self._watchdog.pid) for program in programs)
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
        if self._watchdog.returncode is not None:  # once it is reaped, its number may be another's
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._watchdog.pid, signal.SIGKILL)
        self._watchdog.communicate()
        for tier in self._tiers:
            for child in tier:
                child.process.wait()

    def _restart_if_dead(self, child: Child, now: float) -> None:
        child.rotate_log()
        if child.restart_at is None and (code := child.process.poll()) is not None:
            if (delay := child.restarts.delay(now - child.started, code)) is None:
                raise child.failure()
            how = f"exited with {code}" if code >= 0 else f"was ended by signal {-code}"
            self._notify(f"{child.program.name} {how}; restarting it. Its log is {child.log}")
            child.restart_at = now + delay
        if child.restart_at is not None and now >= child.restart_at:
            child.start()
