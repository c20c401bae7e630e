"""Locks and checks that keep two clusters, or real and simulated data, from sharing a directory, NATS or Redis."""

import asyncio
import contextlib
import fcntl
import json
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from redis import RedisError
from redis.asyncio import Redis

from polybus.cli.connection import open_client
from polybus.cli.terminal import CommandError
from polybus.cli.up.layout import Layout
from polybus.cli.up.logins import write_private
from polybus.client import Unavailable
from polybus.registry import connect_redis
from polybus.runtime.config import Loaded, Settings
from polybus.runtime.config.running import DEMO_STATE_FOLDER, REDIS_FILES, RUNNING_FILE, latest_link
from polybus.runtime.log import redact
from polybus.wire import subjects
from polybus.wire.health import Health

KEYS = "polybus:*"
DEMO_KEY = "polybus:demo"
LISTEN_SECS = 1.5


@contextlib.contextmanager
def locked_data_dir(loaded: Loaded, layout: Layout) -> Iterator[None]:
    """Lock `data_dir`, prepare it, and leave our addresses there for other commands."""
    path = loaded.settings.data_dir.absolute() / RUNNING_FILE
    with contextlib.ExitStack() as stack:
        try:
            (layout.folder / "logs").mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a"))
            _lock(file.fileno(), path.parent)
            stack.callback(path.unlink, missing_ok=True)
            path.chmod(0o600)
            file.truncate(0)
            json.dump(layout.chosen, file)
            file.flush()
            for name, text in layout.files.items():
                write_private(layout.folder / name, text)
            if layout.demo:  # its Redis starts empty, which the trader must not take for a lost ledger
                for saved in layout.folder.glob(REDIS_FILES):
                    (shutil.rmtree if saved.is_dir() else Path.unlink)(saved)
                shutil.rmtree(layout.folder / DEMO_STATE_FOLDER, ignore_errors=True)
                (layout.folder / DEMO_STATE_FOLDER).mkdir(exist_ok=True)
        except OSError as error:
            raise CommandError(f"data_dir: cannot write in {path.parent}: {error.strerror}") from None
        if not loaded.is_set("data_dir"):
            stack.enter_context(_linked(path))
        yield


def _lock(descriptor: int, data_dir: Path) -> None:
    for _ in range(5):  # another command may be looking at the file just now
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.02)
    raise CommandError(f"`polybus up` is already running in {data_dir}. Stop it, or set another data_dir.")


@contextlib.contextmanager
def _linked(path: Path) -> Iterator[None]:
    """A convenience for commands run from other directories, so a read-only home is no error."""
    link = latest_link()
    with contextlib.suppress(OSError):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(path)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if link.readlink() == path:
                link.unlink()


async def check_bus(settings: Settings, *, demo: bool) -> None:
    """Refuse a NATS of the user's on which a cluster runs already."""
    try:
        async with open_client(settings) as client, asyncio.timeout(LISTEN_SECS):
            await anext(client.listen(subjects.HEALTH, Health))
    except Unavailable as error:
        if demo:
            raise CommandError(f"{error}. Start it, or unset nats_url for a server of the demo's own.") from None
    except TimeoutError:
        pass
    else:
        raise CommandError(
            "a cluster is already running on this nats_url. Add to it with `polybus worker` and the like,"
            " or unset nats_url for a separate one."
        )


@contextlib.asynccontextmanager
async def external_redis(settings: Settings, *, demo: bool) -> AsyncIterator[None]:
    """The demo uses the user's Redis only if it holds no real cluster's keys, and deletes its own afterwards."""
    async with connect_redis(settings) as redis:
        try:
            await (_reserve_for_demo(redis) if demo else _refuse_demo_data(redis))
        except RedisError as error:
            if demo:  # a real cluster waits for it
                raise CommandError(f"cannot use Redis at {redact(settings.redis_url)}: {error}") from None
        try:
            yield
        finally:
            if demo:
                with contextlib.suppress(RedisError):
                    await _clear(redis)
                    await redis.delete(DEMO_KEY)


async def _reserve_for_demo(redis: Redis) -> None:
    if await redis.exists(DEMO_KEY):
        await _clear(redis)
    elif await anext(redis.scan_iter(KEYS, 1000), None):
        raise CommandError(
            "redis_url holds a cluster's data, which the demo would overwrite. Unset redis_url for the demo."
        )
    await redis.set(DEMO_KEY, 1)


async def _refuse_demo_data(redis: Redis) -> None:
    if await redis.exists(DEMO_KEY):
        raise CommandError(f"redis_url holds a demo's data. Stop the demo, or delete the keys {KEYS}.")


async def _clear(redis: Redis) -> None:
    async for key in redis.scan_iter(KEYS, 1000):
        if key not in (DEMO_KEY, DEMO_KEY.encode()):
            await redis.unlink(key)
