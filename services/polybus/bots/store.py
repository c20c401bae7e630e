"""Which bots are stopped or finished, kept in Redis so that a restart does not start them."""

import asyncio

import msgspec
from redis import RedisError
from redis.asyncio import Redis

from polybus.bots.lifecycle import LastingState
from polybus.runtime.log import Log

KEY = "polybus:bots"
REDIS_SECS = 1.0

States = dict[str, LastingState]

log = Log(__name__)


class StateStore:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    async def read(self, otherwise: States) -> States | None:
        """None if Redis does not answer, and `otherwise` if it has lost them."""
        try:
            async with asyncio.timeout(REDIS_SECS):
                found = await self._redis.get(KEY)
            return msgspec.json.decode(found, type=States) if found else otherwise
        except (RedisError, OSError, ValueError) as error:
            log.sparingly("cannot read which bots are stopped", key=KEY, cause=str(error))
            return None

    async def write(self, states: States) -> bool:
        """Only a change is written, since Redis may sync every write to disk."""
        encoded = msgspec.json.encode(states)
        try:
            async with asyncio.timeout(REDIS_SECS):
                if await self._redis.get(KEY) != encoded:
                    await self._redis.set(KEY, encoded)
        except (RedisError, OSError) as error:
            log.sparingly("cannot store which bots are stopped", cause=str(error))
            return False
        return True
