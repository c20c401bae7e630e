"""Keeps Python's cycle collector from showing up as latency, and cycles from showing up as growth.

A full collection walks every tracked object, which takes 0.4 s with 20,000 markets. So one runs whenever a few
thousand objects have grown old, and when it begins to take long, its survivors are frozen. Later collections leave
those out, and reference counting alone frees them. For that, what is left of a dropped market must contain no cycle.
"""

import asyncio
import gc
import time

YOUNG_EVERY_SECS = 0.1
FULL_EVERY_SECS = 10.0
FREEZE_AFTER_SECS = 0.004


longest_pause_secs = _started = 0.0


def install() -> None:
    gc.freeze()  # or full collections would walk every imported module
    gc.set_threshold(1000, 1, 0)
    gc.callbacks.append(_observe)


async def collect_regularly() -> None:
    """A steady feed frees as much as it allocates, so Python would begin no collection while new objects pile up."""
    while True:
        due_at, young_secs = time.monotonic() + FULL_EVERY_SECS, 0.0
        while time.monotonic() < due_at and young_secs < FREEZE_AFTER_SECS:  # a full one walks their survivors again
            await asyncio.sleep(YOUNG_EVERY_SECS)
            began = time.thread_time()
            gc.collect(1)
            young_secs += time.thread_time() - began
        await asyncio.sleep(0)
        gc.collect()


def _observe(phase: str, info: dict[str, int]) -> None:
    global longest_pause_secs, _started
    if phase == "start":
        _started = time.thread_time()
        return
    secs = time.thread_time() - _started
    longest_pause_secs = max(longest_pause_secs, secs)
    if info["generation"] == 2 and secs >= FREEZE_AFTER_SECS:
        gc.freeze()
