"""Garbage collection while a recording is read or written."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

NEW_OBJECTS_BETWEEN_COLLECTIONS = 100_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """That work makes many objects and hardly any cycles, so the usual collections would waste a sixth of its time."""
    usual = gc.get_threshold()
    gc.set_threshold(NEW_OBJECTS_BETWEEN_COLLECTIONS, 1, 1)  # old cycles must not pile up over many backtests
    try:
        yield
    finally:
        gc.set_threshold(*usual)
