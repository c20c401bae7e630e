"""Runs a bot from the start of a recording to its end."""

import asyncio
import warnings
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal
from os import PathLike
from typing import Any

from polybus.backtest.cluster import RecordedCluster
from polybus.backtest.result import BacktestResult
from polybus.client import Client
from polybus.client.bot import Bot, BotError, load_bot
from polybus.recording import Recording
from polybus.recording.cache import PreparedCache
from polybus.recording.collection import rare_collections
from polybus.recording.format import Instant
from polybus.runtime.config import Settings, load_settings
from polybus.runtime.config.trading import StrategySettings
from polybus.wire.market import Fee
from polybus.wire.prices import is_amount
from polybus.wire.replay import SOURCE

WIND_DOWN_SECS = 10.0
"""How long after the recording's end the bot has to return, on the recording's clock."""
REQUEST_SECS = 10.0


class LimitWarning(UserWarning):
    """A limit or the budget stopped some of the bot's orders, so its result is not that of its own rules."""


def backtest(
    bot: Bot | str | PathLike[str],
    *recordings: Recording | str | PathLike[str],
    params: Mapping[str, object] | None = None,
    start: Instant | None = None,
    end: Instant | None = None,
    only: Iterable[str] = (),
    latency_ms: int | None = None,
    fee_rate: Decimal | str | float | None = None,
    strategies: bool = False,
    settings: Settings | None = None,
) -> BacktestResult:
    """Run a bot on recordings, in recorded time, and return what it would have made on paper.

        result = backtest("bot.py", "recordings/", params={"size": 20}, start="+1h", only="btc-updown-5m")

    `bot` is a file or its `main`, which gets `params`. `only` takes slugs, ids, events and series. `latency_ms` is that
    of orders and cancels. `fee_rate` is the takers' rate in markets whose fee the recording lacks. The limits are those
    of `settings`, by default as configured. With `strategies`, the configured ones run too, and share those limits.

    Raises `BotError` if the bot cannot start, `RecordingError` if a file cannot be read, and whatever the bot raises.
    It warns with `LimitWarning` if a limit shaped the result.
    """
    settings, params = settings or load_settings(None), params or {}
    only = [only] if isinstance(only, str) else list(only)
    trader = settings.trader
    if latency_ms is not None:
        trader = type(trader).model_validate(trader.model_dump() | {"fill_delay_ms": latency_ms})
    main = load_bot(bot, params)
    recording = open_recording(recordings)
    recording.cache = PreparedCache(settings.backtest.cache_dir.expanduser(), settings.backtest.cache_gb * 1e9)
    recording.require(only)
    enabled = settings.strategies if strategies else StrategySettings(enabled=())
    playback, rows = recording.seek_prepared(start, end, only, SOURCE, _fee_of(fee_rate))
    cluster = RecordedCluster(recording, playback, rows, enabled, trader, settings.accounts)

    def run() -> None:
        with rare_collections(), closing(recording.cache), asyncio.Runner(loop_factory=lambda: cluster.loop) as runner:
            runner.run(_run(main, cluster))

    if asyncio._get_running_loop():  # as in a notebook
        with ThreadPoolExecutor(1) as thread:
            thread.submit(run).result()
    else:
        run()
    spelled = {name: str(value) for name, value in sorted(params.items())}
    result = cluster.tally.result(trader.fill_delay_ms, spelled, cluster.refusals)
    if result.limit_warning:
        warnings.warn(f"With {spelled or 'its defaults'}: {result.limit_warning}", LimitWarning, stacklevel=2)
    return result


def open_recording(recordings: Sequence[Recording | str | PathLike[str]]) -> Recording:
    opened = [each for each in recordings if isinstance(each, Recording)]
    if opened and len(recordings) > 1:
        raise ValueError("give one Recording, or any number of paths")
    return opened[0] if opened else Recording(*(each for each in recordings if not isinstance(each, Recording)))


def _fee_of(rate: Decimal | str | float | None) -> Fee | None:
    if rate is None:
        return None
    if not is_amount(spelled := str(rate).strip()) or Decimal(spelled) > 1:
        raise BotError(f"the fee rate must be a decimal from 0 to 1, such as 0.07, and not {spelled[:40]!a}")
    return Fee(spelled, "1")


async def _run(main: Callable[[Client], Coroutine[Any, Any, object]], cluster: RecordedCluster) -> None:
    """If the bot returns early the recording plays on, so that its positions are paid out."""
    client = Client(cluster, float("inf"), REQUEST_SECS)
    bot, finished = asyncio.create_task(main(client)), asyncio.create_task(cluster.finished.wait())
    await asyncio.wait([bot, finished], return_when=asyncio.FIRST_COMPLETED)
    await asyncio.wait([bot], timeout=WIND_DOWN_SECS)
    cluster.raise_failure()
    if bot.done():
        bot.result()
    await client.close()
    await finished
    cluster.raise_failure()
