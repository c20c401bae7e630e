"""Leads a process group, and ends it when its supervisor has ended or has let a deadline pass.

Run as `python watchdog.py GRACE_SECS`. Its input ends when the supervisor does, even by SIGKILL. Each deadline that
comes on it replaces the one before. It is a process of its own, so it acts while the others hang or are paused.
"""

import os
import select
import signal
import struct
import sys
import time

DEADLINE = struct.Struct("d")
"""On the clock of `time.monotonic`, which all processes of a machine share."""


def wait_for_the_end() -> None:
    secs_left = None
    while select.select([sys.stdin], [], [], secs_left)[0]:
        if not (received := os.read(sys.stdin.fileno(), 1024 * DEADLINE.size)):
            return
        [deadline] = DEADLINE.unpack(received[-DEADLINE.size :])
        secs_left = max(0, deadline - time.monotonic())


if __name__ == "__main__":
    for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
        signal.signal(number, signal.SIG_IGN)
    wait_for_the_end()
    if grace_secs := float(sys.argv[1]):
        os.killpg(0, signal.SIGTERM)
        time.sleep(grace_secs)
    os.killpg(0, signal.SIGKILL)
