"""One run of a bot: its process, which ends with the service and with its lease, and its log."""

import contextlib
import os
import socket
import sys
from pathlib import Path

import msgspec
from msgspec.structs import replace

from polybus.bots.isolation import Isolation
from polybus.bots.messages import LAUNCH_VARIABLE, Launch, Progress
from polybus.runtime.log import redact
from polybus.runtime.processes.children import Child, ProcessGroup, Program, describe_exit, log_of, older_log
from polybus.runtime.text import plain_line

STOP_SECS = 3.0
MAX_LOG_BYTES = 2 * 2**20
MAX_LINE_LENGTH = 1000
_TAIL_BYTES = 2**17  # even if every byte must be escaped, a reply fits in one NATS message
_MAX_PROGRESS_BYTES = 2**15
_MAX_READS = 128


class BotProcess:
    def __init__(self, launch: Launch, isolation: Isolation, folder: Path, lease_until: float) -> None:
        """`folder` holds every bot's log and working directory. Raises `OSError` or `ConfigError`."""
        self.progress = Progress()
        self.is_asked_to_end = False
        self._exit_by = float("inf")
        (own_folder := folder / launch.name).mkdir(parents=True, exist_ok=True)
        argv = [*isolation.command_prefix(), sys.executable, "-P", "-m", "polybus.bots.host"]
        self._socket, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.callback(self._socket.close)
            self._socket.setblocking(False)
            self._group = ProcessGroup(grace_secs=0)
            on_failure.callback(self._group.kill)
            self._group.end_at(lease_until)
            given = {
                LAUNCH_VARIABLE: msgspec.json.encode(replace(launch, progress_descriptor=theirs.fileno())).decode()
            }
            program = Program(launch.name, argv, given, folder=own_folder, descriptors=(theirs.fileno(),))
            self._child = Child(program, isolation.environment(), folder, self._group)
            on_failure.pop_all()
        self.started = self._child.started

    def has_ended(self, now: float, lease_until: float) -> bool:
        """Call it often: it also passes the lease on, reads the progress and bounds the log."""
        has_watchdog = self._group.end_at(lease_until)
        self._child.rotate_log(MAX_LOG_BYTES)
        has_exited = self._child.process.poll() is not None
        self.read_progress()
        if self.progress.ending:  # a thread of the bot's can keep the process alive
            self._exit_by = min(self._exit_by, now + STOP_SECS)
        return has_exited or not has_watchdog or now >= self._exit_by

    def ask_to_end(self, now: float) -> None:
        if not self.is_asked_to_end:
            self.is_asked_to_end, self._exit_by = True, now + STOP_SECS
            self._child.process.terminate()

    def close(self) -> str:
        """End it and whatever it has started. Returns how it ended."""
        self._group.kill()
        self._child.process.kill()  # it may have left its group
        self._socket.close()
        return f"it {describe_exit(self._child.process.wait())}"

    def read_progress(self) -> None:
        with contextlib.suppress(OSError, ValueError, RecursionError):
            for _ in range(_MAX_READS):
                self.progress = msgspec.json.decode(self._socket.recv(_MAX_PROGRESS_BYTES), type=Progress)


def add_to_log(name: str, folder: Path, line: str) -> None:
    with contextlib.suppress(OSError), log_of(name, folder).open("a", encoding="utf-8") as log:
        log.write(f"{line}\n")


def read_log(name: str, folder: Path, lines: int) -> list[str]:
    """The last lines, safe to print."""
    tail, log = b"", log_of(name, folder)
    for path in log, older_log(log):
        with contextlib.suppress(OSError), path.open("rb") as file:
            room = _TAIL_BYTES - len(tail)
            file.seek(max(0, file.seek(0, os.SEEK_END) - room))
            tail = file.read(room) + tail
    last = tail.splitlines()[-lines:]
    return [safe_line(line.decode(errors="replace").expandtabs(4), MAX_LINE_LENGTH) for line in last]


def safe_line(text: str, max_length: int) -> str:
    return plain_line(redact(text[: 2 * max_length]), max_length)
