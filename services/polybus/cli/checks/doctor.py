"""The checks of `doctor` that concern our own side."""

import asyncio
import os
from pathlib import Path

from redis import AuthenticationError, RedisError

from polybus.cli.checks.capture import check_writable
from polybus.cli.checks.venue import examine_venue
from polybus.cli.checks.verdict import Verdict, judge
from polybus.cli.connection import load_running, open_client
from polybus.cli.options import CommandError
from polybus.cli.up.layout import find_program
from polybus.client import RequestError, Unavailable
from polybus.registry import connect_redis
from polybus.runtime.config import ConfigError, Loaded
from polybus.wire.health import HEALTHY

REPLY_SECS = 4.0


async def examine(config: Path | None, secs: float, save_to: Path | None) -> list[Verdict]:
    if save_to:
        check_writable(save_to)
    try:
        loaded = load_running(config)
    except ConfigError as error:
        fix = "Correct that key; docs/reference/configuration.md lists them all."
        return [Verdict("configuration", "fail", line, fix) for line in str(error).splitlines()]
    nats, redis, venue = await asyncio.gather(
        _nats(loaded), _redis(loaded), examine_venue(loaded.settings, secs, save_to)
    )
    source = os.fspath(loaded.file) if loaded.file else "no file"
    return [Verdict("configuration", "ok", f"profile {loaded.settings.profile}, {source}"), redis, *nats, *venue]


async def _nats(loaded: Loaded) -> list[Verdict]:
    try:
        client = await open_client(loaded.settings, REPLY_SECS)
    except (Unavailable, CommandError) as error:
        if "nats_url" not in loaded.origins:
            return [_left_to_up("NATS", "nats-server", "nats_url")]
        refused = "authoriz" in str(error).lower()
        fix = "Check nats.user and nats.password." if refused else "Start the server, or correct nats_url and [nats]."
        return [Verdict("NATS", "fail", str(error), fix)]
    connected = Verdict("NATS", "ok", ", ".join(loaded.settings.nats_url))
    try:
        health = (await client.status()).health
    except (Unavailable, RequestError, PermissionError) as error:
        return [connected, Verdict("cluster", "warn", str(error), "`polybus up` starts one.")]
    finally:
        await client.close()
    detail = "; ".join([f"{health.coverage.live} of {health.coverage.subscribed} markets live", *health.reasons])
    return [connected, judge("cluster", health.level == HEALTHY, detail, "`polybus status` says more.", "warn")]


async def _redis(loaded: Loaded) -> Verdict:
    url = loaded.settings.redis_url.partition("?")[0]
    try:
        async with connect_redis(loaded.settings) as redis, asyncio.timeout(REPLY_SECS):
            info = await redis.info()
    except (RedisError, TimeoutError, ValueError) as error:
        if "redis_url" not in loaded.origins:
            return _left_to_up("Redis", "redis-server", "redis_url")
        refused = isinstance(error, AuthenticationError)
        fix = "Put the password in redis_url: redis://:password@host" if refused else "Start it, or correct redis_url."
        return Verdict("Redis", "fail", f"{url}: {str(error) or 'no answer'}", fix)
    evicts = bool(info.get("maxmemory")) and str(info.get("maxmemory_policy")).startswith("allkeys")
    fix = "It evicts keys when it is full, which can lose the ledger: set maxmemory-policy to noeviction."
    return judge("Redis", not evicts, f"{url}, version {info.get('redis_version')}", fix, "warn")


def _left_to_up(check: str, program: str, key: str) -> Verdict:
    try:
        return Verdict(check, "ok", f"not running; `polybus up` will start {find_program(program, key)}")
    except CommandError as error:
        return Verdict(check, "fail", "not running", str(error))
