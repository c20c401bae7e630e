"""The settings that are in force in a service: those of its start, and whatever has been applied since."""

import asyncio
from collections.abc import Callable

import msgspec
from redis import RedisError
from redis.asyncio import Redis

from polybus.runtime.bus.requests import parse_request
from polybus.runtime.config import ConfigError, Settings
from polybus.runtime.config.changes import Values, applicable_values, by_key, changed_keys, is_applicable, with_values
from polybus.runtime.log import Log
from polybus.runtime.service.runner import Service
from polybus.wire.errors import NOT_READY, RequestError
from polybus.wire.settings import BAD_SETTINGS, Applied, ApplyRequest, SettingChange

KEY = "polybus:applied"
REDIS_SECS = 1.0

log = Log(__name__)


class _Stored(msgspec.Struct):
    applied_us: int
    values: Values


class AppliedSettings:
    """The leader reads its file, and leaves the values in Redis for a standby, which may not have heard the request.

    A member that starts later goes by its own file.
    """

    def __init__(
        self,
        service: Service,
        redis: Redis,
        on_change: Callable[[Settings], None],
        check: Callable[[Settings], None] = lambda settings: None,
    ) -> None:
        """`check` refuses new settings by raising `ConfigError`."""
        self.settings = service.settings
        self._service, self._redis, self._on_change, self._check = service, redis, on_change, check
        self._key = f"{KEY}:{service.name}"
        self._as_of_us = service.clock.wall_us()
        self._lock = asyncio.Lock()

    async def catch_up(self) -> bool:
        """Take over what another member has applied. False if Redis does not answer."""
        async with self._lock:
            try:
                async with asyncio.timeout(REDIS_SECS):
                    found = await self._redis.get(self._key)
            except (RedisError, OSError):
                return False
            try:
                stored = msgspec.json.decode(found, type=_Stored) if found else None
                if stored and stored.applied_us > self._as_of_us:
                    self._adopt(with_values(self.settings, stored.values), stored.applied_us)
            except (ConfigError, ValueError) as error:
                log.sparingly("cannot use the settings that another member applied", cause=str(error))
            return True

    async def answer(self, payload: bytes) -> Applied:
        """To an `ApplyRequest`. If it raises `RequestError`, nothing has changed here."""
        request, name = parse_request(payload, ApplyRequest), self._service.name
        async with self._lock:
            try:
                loaded = await asyncio.to_thread(self._service.read_configuration)
                values = applicable_values(loaded.settings, name)
                wanted = with_values(self.settings, values)
                self._check(wanted)
            except ConfigError as error:
                raise RequestError(BAD_SETTINGS, str(error)) from None
            reply = Applied(
                changes=_changes(self.settings, wanted, name),
                needs_restart=[key for key in changed_keys(self.settings, loaded.settings) if not is_applicable(key)],
                overridden=[key for key in loaded.overridden if is_applicable(key, [name])],
            )
            applied_us = max(self._service.clock.wall_us(), self._as_of_us + 1)
            try:
                async with asyncio.timeout(REDIS_SECS):
                    if request.dry_run:
                        await self._redis.exists(self._key)
                        return reply
                    await self._redis.set(self._key, msgspec.json.encode(_Stored(applied_us, values)))
            except (RedisError, OSError):
                raise RequestError(NOT_READY, "Redis does not answer, so a standby would miss the change") from None
            self._adopt(wanted, applied_us)
            return reply

    def _adopt(self, settings: Settings, applied_us: int) -> None:
        keys = changed_keys(self.settings, settings)
        self.settings, self._as_of_us = settings, applied_us
        if keys:
            log.warning("applied new settings", keys=keys)
            self._on_change(settings)


def _changes(before: Settings, after: Settings, service: str) -> list[SettingChange]:
    def shown(settings: Settings) -> dict[str, str]:
        values = by_key(applicable_values(settings, service))
        return {key: str(value) for key, value in values.items() if ".params." not in key}

    old, new = shown(before), shown(after)
    return [SettingChange(key=key, before=old.get(key), after=new.get(key)) for key in changed_keys(before, after)]
