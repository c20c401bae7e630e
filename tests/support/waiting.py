"""Waiting for conditions, never for time."""

import asyncio
import inspect
import time


async def until(condition, timeout=60, what=None):
    """Poll `condition` (plain or async) until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        if time.monotonic() > deadline:
            raise AssertionError(f"after {timeout} s, still waiting for {what or inspect.getsource(condition).strip()}")
        await asyncio.sleep(0.02)
