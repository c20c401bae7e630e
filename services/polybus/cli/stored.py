"""The ledgers in Redis, for commands that must work while no trader answers."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

import typer
from redis import RedisError

from polybus.cli.connection import CHOSEN_BY_UP, load_running, open_client
from polybus.cli.terminal import CommandError, plain
from polybus.cli.up.saved import saved_folder, saved_redis
from polybus.client import Client, Unavailable
from polybus.registry import connect_redis
from polybus.runtime.config import Loaded, Settings
from polybus.trader.store import Store, spell_halts
from polybus.trading.ledgers import Journals, Ledgers
from polybus.trading.settings import TradingSettings

T = TypeVar("T")

ASK_SECS = 1.5


async def ask_or_use_redis(
    config: Path | None,
    ask: Callable[[Client], Awaitable[T]],
    use: Callable[[Store, Loaded], Awaitable[T]],
    *,
    only_reads: bool = False,
) -> T:
    """The kill switch and the ledger are wanted most when the trader or NATS is down."""
    loaded = load_running(config)
    try:
        async with open_client(loaded.settings, ASK_SECS) as client:
            return await ask(client)
    except PermissionError as error:
        raise CommandError(str(error)) from None
    except Unavailable as error:
        why = str(error)
    saved = saved_by_up(loaded) if only_reads else None
    try:
        async with open_store(loaded.settings, saved) as store:
            result = await use(store, loaded)
    except (RedisError, OSError) as error:
        raise StoreUnreachable(f"{why}, and Redis failed too: {error} Is the cluster running?") from None
    instead = f"this is what `polybus up` saved in {plain(saved)}" if saved else "Redis was used directly"
    typer.echo(f"No trader answered ({why}), so {instead}.", err=True)
    return result


class StoreUnreachable(CommandError):
    pass


def names_redis(loaded: Loaded) -> bool:
    return loaded.is_set("redis_url") or loaded.origins.get("redis_url") == CHOSEN_BY_UP


def saved_by_up(loaded: Loaded) -> Path | None:
    """The folder with the Redis files of an `up` that has stopped, unless the settings name a server."""
    return None if names_redis(loaded) else saved_folder(loaded.settings.data_dir)


@asynccontextmanager
async def open_store(settings: Settings, saved: Path | None) -> AsyncIterator[Store]:
    async with saved_redis(settings, saved) if saved else connect_redis(settings) as redis:
        yield Store(redis, settings.trader.history)


async def read_ledgers(store: Store) -> Ledgers:
    """As a trader that started now would have them."""
    ledgers = (await store.load()).ledgers
    ledgers.bring_to_day(time.time_ns() // 1000)
    journals = Journals(ledgers, lambda message: None)
    for reason, account in spell_halts(await store.requested_halts()):
        journals.halt(reason, account)
    return ledgers


def trading_settings(settings: Settings) -> TradingSettings:
    return TradingSettings(settings.trader, settings.live, settings.accounts)
