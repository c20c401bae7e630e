"""Keeps Python's cycle collector from showing up as latency, and cycles from showing up as growth."""

import asyncio
import gc
import time

LEAST_GAP_SECS = 300.0
GAP_PER_PAUSE = 50_000
"""A full collection stops the process for 8 ms with 500 markets, and for 0.4 s with 20,000."""


def tune() -> None:
    gc.freeze()  # or full collections would walk every imported module
    gc.set_threshold(2000, 5, 100)


def gap_secs(pause_secs: float) -> float:
    return max(LEAST_GAP_SECS, GAP_PER_PAUSE * pause_secs)


async def collect_rarely() -> None:
    """A steady feed frees as much as it allocates, so Python alone would never get to old cycles.

    Dropped markets leave some, and so do the libraries with each socket that closes.
    """
    pause_secs = 0.0
    while True:
        await asyncio.sleep(gap_secs(pause_secs))
        started = time.thread_time()
        gc.collect()
        pause_secs = time.thread_time() - started
