"""A program as a child process with a log, in a process group that cannot outlive us."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from polybus.runtime.processes import watchdog


@dataclass(frozen=True)
class Program:
    name: str
    argv: list[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    ready_line: str = ""
    """What it logs once it serves, if later programs should wait for that."""
    folder: Path | None = None
    """Its working directory, if that is not ours."""
    descriptors: tuple[int, ...] = ()
    """Those of ours that it inherits."""


class ProcessGroup:
    """Ctrl-C does not reach it. If we end, its processes get SIGTERM, and SIGKILL after `grace_secs`."""

    def __init__(self, grace_secs: float) -> None:
        reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        argv = [sys.executable, "-I", "-S", watchdog.__file__, str(grace_secs)]
        try:
            self._watchdog = subprocess.Popen(
                argv, stdin=reading, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, process_group=0
            )
        except OSError:
            os.close(self._writing)
            raise
        finally:
            os.close(reading)
        self.id = self._watchdog.pid

    def end_at(self, deadline: float) -> bool:
        """End the group at this `time.monotonic()`, unless a later call moves that. False if it has no watchdog."""
        try:
            os.write(self._writing, watchdog.DEADLINE.pack(deadline))
        except OSError:
            return False
        return True

    def kill(self) -> None:
        """End its processes, with any that they started themselves."""
        if self._watchdog.returncode is not None:  # once it is reaped, its number may be another's
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.id, signal.SIGKILL)
        self._watchdog.wait()
        os.close(self._writing)


class Child:
    def __init__(self, program: Program, environment: Mapping[str, str], logs: Path, group: ProcessGroup) -> None:
        self.program, self.log = program, log_of(program.name, logs)
        self._environment, self._group = {**environment, **program.environment}, group
        self.start()

    def start(self) -> None:
        self.started = time.monotonic()
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                self.program.argv,
                env=self._environment,
                cwd=self.program.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=self.program.descriptors,
                process_group=self._group.id,
            )

    def output(self) -> str:
        """What it has logged since its latest start."""
        with contextlib.suppress(OSError), self.log.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")
        return ""

    def rotate_log(self, max_bytes: int) -> None:
        """The end of a longer log becomes the one older log that is kept."""
        with contextlib.suppress(OSError):
            if (size := self.log.stat().st_size) > max_bytes:
                with self.log.open("rb") as log, older_log(self.log).open("wb") as older:
                    log.seek(max(0, size - 4 * max_bytes))
                    older.write(log.read(5 * max_bytes))
                os.truncate(self.log, 0)
                self._log_start = 0


def log_of(name: str, logs: Path) -> Path:
    return logs / f"{name}.log"


def older_log(log: Path) -> Path:
    return log.with_suffix(".log.1")


def describe_exit(code: int) -> str:
    return f"exited with {code}" if code >= 0 else f"was ended by signal {-code}"
