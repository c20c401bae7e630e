"""Connections to Redis."""

from collections.abc import Iterator
from contextlib import contextmanager

from redis import RedisError, WatchError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from polybus.runtime.config import Settings

MAX_CONNECTIONS = 16
CONNECT_SECS = 2
REPLY_SECS = 10


class Contended(Exception):
    """Another process wrote a watched key first."""


@contextmanager
def contention() -> Iterator[None]:
    """Raises `Contended` only for that. The library raises the same error when the connection drops after `WATCH`."""
    try:
        yield
    except WatchError as error:
        if isinstance(error.__context__, RedisError | OSError):
            raise error.__context__ from None
        raise Contended from None


def connect_redis(settings: Settings) -> Redis:
    """Connects when first used. Callers wait for a free connection, and a failed command is never sent twice."""
    pool = BlockingConnectionPool.from_url(
        settings.redis_url,
        max_connections=MAX_CONNECTIONS,
        timeout=3 * REPLY_SECS,
        socket_connect_timeout=CONNECT_SECS,
        socket_timeout=REPLY_SECS,
        retry=Retry(NoBackoff(), 0),
        protocol=2,  # the shapes of replies differ between the protocols, and the default between versions
    )
    return Redis.from_pool(pool)
