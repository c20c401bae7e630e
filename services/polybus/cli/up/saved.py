"""Reads what the Redis of a stopped `up` has left on disk."""

import asyncio
import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from redis import RedisError
from redis.asyncio import Redis

from polybus.cli.terminal import CommandError
from polybus.cli.up.layout import redis_command
from polybus.registry import connect_redis
from polybus.runtime.config import Settings
from polybus.runtime.config.running import DEMO_FOLDER, REDIS_FILES


def saved_folder(data_dir: Path) -> Path | None:
    """The demo's counts only where no real cluster has run."""
    return next((folder for folder in (data_dir, data_dir / DEMO_FOLDER) if any(folder.glob(REDIS_FILES))), None)


@contextlib.asynccontextmanager
async def saved_redis(settings: Settings, folder: Path) -> AsyncIterator[Redis]:
    """A server on a private socket and a copy of the files, so that an `up` that starts meanwhile is not disturbed."""
    with tempfile.TemporaryDirectory() as copy:
        await asyncio.to_thread(_copy, folder, Path(copy))
        argv = [*redis_command(copy), "--port", "0", "--unixsocket", "socket"]
        server = await asyncio.create_subprocess_exec(*argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            async with connect_redis(settings.model_copy(update={"redis_url": f"unix://{copy}/socket"})) as redis:
                while not await _answers(redis):
                    if server.returncode is not None:
                        raise CommandError(f"redis-server cannot load the files in {folder}")
                    await asyncio.sleep(0.05)
                yield redis
        finally:
            with contextlib.suppress(ProcessLookupError):
                server.kill()
            await server.wait()


def _copy(folder: Path, to: Path) -> None:
    for path in folder.glob(REDIS_FILES):
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, to / path.name)


async def _answers(redis: Redis) -> bool:
    with contextlib.suppress(RedisError, OSError):
        return bool(await redis.ping())
    return False
