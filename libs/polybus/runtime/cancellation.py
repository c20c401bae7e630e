"""The NATS and Redis clients use `wait_for`, which in Python 3.11 loses a cancellation that comes as it finishes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection

AGAIN_SECS = 0.25


@contextlib.asynccontextmanager
async def time_limit(secs: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, and it raises a cancellation that was lost inside."""
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    async with asyncio.timeout(secs):
        try:
            yield
        finally:
            if task.cancelling() > before:
                raise asyncio.CancelledError


async def cancel_and_wait(tasks: Collection[asyncio.Task[object]]) -> None:
    """Cancel them again and again, until all have ended."""
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=AGAIN_SECS)
