"""Gets the feed back when users' code survives its interruption: the worker starts again without it."""

import os
import sys
import time

import msgspec

from polybus.runtime.log import Log
from polybus.runtime.service.runner import Service
from polybus.worker.extensions import Extensions
from polybus.worker.guard import watchdog

SUBJECT = "polybus.quarantine"
"""Carries the names of classes that hung a worker, as JSON. Whoever inherits its markets would hang too."""
TELL_SECS = 10.0
_VARIABLE = "_POLYBUS_QUARANTINED"

log = Log(__name__)


def quarantine(service: Service, extensions: Extensions) -> None:
    names = os.environ.get(_VARIABLE, "").splitlines()
    tell_until = time.monotonic() + TELL_SECS

    def start_again(name: str) -> None:
        """The main thread cannot be taken back from the call, so the process is replaced."""
        log.error("user code does not return; starting again without it", name=name)
        if service.signalled:
            os._exit(1)
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_VARIABLE: "\n".join([*names, name])}
        )

    def hear(subject: str, payload: bytes, reply: str) -> None:
        extensions.disable(msgspec.json.decode(payload, type=list[str]))

    def tell() -> None:
        if time.monotonic() < tell_until:
            service.bus.publish(SUBJECT, msgspec.json.encode(names))

    if extensions.runs_user_code:
        watchdog().on_stuck = start_again
    service.bus.subscribe(SUBJECT, hear)
    if names:
        extensions.disable(names)
        service.every(0.25, tell)
