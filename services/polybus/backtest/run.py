"""Runs a bot from the start of a recording to its end."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from os import PathLike
from typing import Any

from polybus.backtest.cluster import RecordedCluster
from polybus.backtest.result import BacktestResult
from polybus.client import Client
from polybus.client.bot import Bot, load_bot
from polybus.recording import Recording
from polybus.recording.format import Instant
from polybus.runtime.config import Settings, load_settings
from polybus.runtime.config.trading import StrategySettings
from polybus.wire.replay import SOURCE

WIND_DOWN_SECS = 10.0
"""How long after the recording's end the bot has to return, on the recording's clock."""
REQUEST_SECS = 10.0


def backtest(
    bot: Bot | str | PathLike[str],
    *recordings: Recording | str | PathLike[str],
    params: Mapping[str, object] | None = None,
    start: Instant | None = None,
    end: Instant | None = None,
    only: Iterable[str] = (),
    latency_ms: int | None = None,
    strategies: bool = False,
    settings: Settings | None = None,
) -> BacktestResult:
    """`bot` is a file or its `main`. The limits are those of `settings`, by default as configured.

    With `strategies`, the configured ones run too: the bot can listen to them, and shares its limits with them.
    """
    settings, params = settings or load_settings(None), params or {}
    only = [only] if isinstance(only, str) else list(only)
    trader = settings.trader
    if latency_ms is not None:
        trader = type(trader).model_validate(trader.model_dump() | {"fill_delay_ms": latency_ms})
    main = load_bot(bot, params)
    opened = [each for each in recordings if isinstance(each, Recording)]
    if opened and len(recordings) > 1:
        raise ValueError("give one Recording, or any number of paths")
    recording = opened[0] if opened else Recording(*(each for each in recordings if not isinstance(each, Recording)))
    recording.require(only)
    enabled = settings.strategies if strategies else StrategySettings(enabled=())
    cursor = recording.seek(start, end, only, SOURCE, venue_events=False)
    cluster = RecordedCluster(recording, cursor, enabled, trader, settings.accounts)

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: cluster.loop) as runner:
            runner.run(_run(main, cluster))

    if asyncio._get_running_loop():  # as in a notebook
        with ThreadPoolExecutor(1) as thread:
            thread.submit(run).result()
    else:
        run()
    spelled = {name: str(value) for name, value in sorted(params.items())}
    return cluster.tally.result(trader.fill_delay_ms, spelled, cluster.refusals)


async def _run(main: Callable[[Client], Coroutine[Any, Any, object]], cluster: RecordedCluster) -> None:
    """If the bot returns early the recording plays on, so that its positions settle."""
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
