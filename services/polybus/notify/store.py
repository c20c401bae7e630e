"""What has been reported and what waits, kept in Redis so that a restart neither repeats nor loses a message."""

import asyncio

import msgspec
from msgspec import Struct
from redis import RedisError
from redis.asyncio import Redis

from polybus.notify.outbox import Outbox
from polybus.notify.problems import Problem
from polybus.runtime.log import Log

KEY = "polybus:notify"
REDIS_SECS = 1.0

log = Log(__name__)


class State(Struct):
    reported: dict[str, dict[str, Problem]] = {}
    """By source and key."""
    outboxes: dict[str, Outbox] = {}
    """By a hash of the receiver's URL."""
    summary_day: int | None = None
    """The next day to be summarised, in days since 1970."""


class StateStore:
    def __init__(self, redis: Redis) -> None:
        self._redis, self._writing = redis, asyncio.Lock()

    async def read(self, otherwise: State) -> State | None:
        """None if Redis does not answer, and `otherwise` if it has nothing that can be read."""
        try:
            async with asyncio.timeout(REDIS_SECS):
                found = await self._redis.get(KEY)
            return msgspec.json.decode(found, type=State) if found else otherwise
        except (RedisError, OSError) as error:
            log.sparingly("cannot read what has been reported", cause=str(error))
            return None
        except ValueError as error:
            log.error("what has been reported is unreadable, so some may be repeated", key=KEY, cause=str(error))
            return otherwise

    async def write(self, state: State) -> None:
        """Only a change is written, since Redis may sync every write to disk."""
        try:
            async with self._writing, asyncio.timeout(REDIS_SECS):
                encoded = msgspec.json.encode(state)
                if await self._redis.get(KEY) != encoded:
                    await self._redis.set(KEY, encoded)
        except (RedisError, OSError) as error:
            log.sparingly("cannot store what has been reported", cause=str(error))
