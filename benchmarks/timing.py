"""Times one pass over frames. The rivals' environments use this too, so it needs only the standard library."""

import gc
import time
from collections.abc import Callable
from pathlib import Path

PASSES = 3


def read_frames(path: str) -> list[bytes]:
    return Path(path).read_bytes().splitlines()


def cpu_secs(prepare: Callable[[], Callable[[], object]]) -> float:
    """The least CPU time of a few passes. `prepare` makes a fresh pass, untimed."""
    times = []
    for _ in range(PASSES):
        work = prepare()
        gc.collect()
        gc.freeze()
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)
