"""Times work on a list of items. The rivals' environments use this too, so it needs only the standard library."""

import gc
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

SLICE = 500

Work = Callable[[Any], object]


def read_frames(path: str) -> list[bytes]:
    return Path(path).read_bytes().splitlines()


def one_pass(work: Work, items: Sequence[Any], ready: Work = lambda items: items) -> list[float]:
    """The CPU seconds of `work` on each slice of `items`. The slice goes through `ready` first, untimed."""
    gc.collect()
    gc.freeze()
    times = []
    for start in range(0, len(items), SLICE):
        piece = ready(items[start : start + SLICE])
        started = time.process_time()
        work(piece)
        times.append(time.process_time() - started)
    return times


def least_secs(passes: Sequence[Sequence[float]]) -> float:
    """Each slice counts at its quickest, so a busy host weighs no more on a long pass than on a short one."""
    return sum(map(min, zip(*passes, strict=True)))
