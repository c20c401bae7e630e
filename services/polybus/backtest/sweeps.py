"""Backtests every combination of some parameters, each in a process of its own, and ranks the results."""

import contextlib
import logging
import multiprocessing
import os
import random
import signal
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import product
from math import prod
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from os import PathLike
from typing import Any, Final

from msgspec import Struct
from msgspec.structs import replace

from polybus.backtest.result import BacktestResult
from polybus.backtest.run import LimitWarning, backtest, open_recording
from polybus.client.bot import Bot, BotError, load_bot
from polybus.recording import Recording, RecordingError
from polybus.recording.format import Instant, format_time, to_micros
from polybus.runtime.config import load_settings
from polybus.runtime.service.cgroup import usable_cores

LATENCY: Final = "latency_ms"
MAX_COMBINATIONS: Final = 10_000


class RunFigures(Struct, frozen=True, kw_only=True):
    """The main figures of one backtest, or why it has none."""

    profit: Decimal | None = None
    max_drawdown: Decimal | None = None
    volume: Decimal | None = None
    fills: int | None = None
    limited_by: dict[str, int] = {}
    simulated: bool = False
    error: str | None = None

    @classmethod
    def of(cls, result: BacktestResult) -> "RunFigures":
        return cls(
            profit=result.profit,
            max_drawdown=result.max_drawdown,
            volume=result.volume,
            fills=len(result.fills),
            limited_by=result.limited_by,
            simulated=result.simulated,
        )

    @property
    def remark(self) -> str:
        """Why its profit cannot be compared with others."""
        if self.error:
            return f"failed: {self.error}"
        return f"shaped by {', '.join(self.limited_by)}" if self.limited_by else ""


class SweepRun(Struct, frozen=True, kw_only=True):
    """One combination of a sweep's parameters, and what it made."""

    rank: int | None
    """By profit, from 1. None for a run that failed, or that a limit shaped."""
    params: dict[str, str]
    result: RunFigures
    """With `test_from`, of the time before it."""
    test: RunFigures | None = None
    """Of the time from `test_from` on, in a backtest of its own."""


def sweep(
    bot: Bot | str | PathLike[str],
    *recordings: Recording | str | PathLike[str],
    grid: Mapping[str, Iterable[object]],
    test_from: Instant | None = None,
    jobs: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    **options: Any,
) -> list[SweepRun]:
    """Backtest every combination of the values in `grid`, and return the runs with the most profitable first.

        runs = sweep("bot.py", "recordings/", grid={"size": [5, 10, 20], "latency_ms": [50, 250]}, test_from="+5d")

    `latency_ms` varies the latency, and any other name a parameter of the bot. The `options` are those of `backtest`.
    `jobs` run at once, by default one for each core. What the bot prints or logs is dropped.

    Raises `BotError` for a bad grid and `RecordingError` for a bad recording. A run that fails only has an `error`.
    """
    combinations = _combinations(grid, options)
    recording = open_recording(recordings)
    options["settings"] = options.get("settings") or load_settings(None)
    runs = [_options_of(bot, combination, options) for combination in combinations]
    periods = _periods(recording, options.get("start"), test_from, options.get("end"))
    recording.require(options.get("only") or ())

    def run_one(run_options: dict[str, Any]) -> RunFigures:
        random.seed(0)
        logging.disable()
        warnings.simplefilter("ignore", LimitWarning)
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            return RunFigures.of(backtest(bot, recording, **run_options))

    tasks = [run | period for run in runs for period in periods]
    figures = iter(_in_processes(run_one, tasks, jobs or max(1, round(usable_cores())), on_progress))
    return _ranked(
        SweepRun(
            rank=None,
            params={name: str(value) for name, value in combination.items()},
            result=next(figures),
            test=None if test_from is None else next(figures),
        )
        for combination in combinations
    )


def _combinations(grid: Mapping[str, Iterable[object]], options: Mapping[str, Any]) -> list[dict[str, object]]:
    values = {name: [each] if isinstance(each, str) else list(each) for name, each in grid.items()}
    fixed = {*(options.get("params") or ()), *([LATENCY] if options.get(LATENCY) is not None else ())}
    if not values or not all(values.values()):
        raise BotError("a sweep needs a grid, with at least one value for each name")
    if twice := fixed & values.keys():
        raise BotError(f"{min(twice)} has both one value and a grid of them")
    if (count := prod(map(len, values.values()))) > MAX_COMBINATIONS:
        raise BotError(f"the grid has {count:,} combinations, and the limit is {MAX_COMBINATIONS:,}")
    return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]


def _options_of(
    bot: Bot | str | PathLike[str], combination: Mapping[str, object], options: Mapping[str, Any]
) -> dict[str, Any]:
    """It checks them, so that a mistake in the grid does not wait for the runs before it."""
    params, run = {**(options.get("params") or {}), **combination}, dict(options)
    if LATENCY in combination:
        latency = str(params.pop(LATENCY))
        if not (latency.isascii() and latency.isdigit() and int(latency) <= 60_000):
            raise BotError(f"{LATENCY} must be a whole number from 0 to 60000, and not {latency[:40]!a}")
        run[LATENCY] = int(latency)
    load_bot(bot, params)
    return run | {"params": params}


def _periods(
    recording: Recording, start: Instant | None, test_from: Instant | None, end: Instant | None
) -> list[dict[str, Instant]]:
    if test_from is None:
        return [{}]
    at_us = to_micros(test_from, recording.start_us)
    start_us = recording.start_us if start is None else max(to_micros(start, recording.start_us), recording.start_us)
    if at_us <= start_us or (end is not None and at_us >= to_micros(end, recording.start_us)):
        raise RecordingError(f"the test must begin between the start and the end, and not at {format_time(at_us)}")
    recording.seek(at_us, venue_events=False)  # raises if the recording ends earlier
    return [{"end": at_us}, {"start": at_us}]


def _in_processes(
    work: Callable[[dict[str, Any]], RunFigures],
    tasks: Sequence[dict[str, Any]],
    at_once: int,
    on_progress: Callable[[int, int], None],
) -> list[RunFigures]:
    """They are forked, so a bot from a notebook works too. A pool would lose every run if one killed its process."""
    context, waiting = multiprocessing.get_context("fork"), deque(enumerate(tasks))
    running: dict[Any, tuple[int, BaseProcess]] = {}
    done: dict[int, RunFigures] = {}
    try:
        while waiting or running:
            on_progress(len(done), len(tasks))
            while waiting and len(running) < at_once:
                (number, task), (receiver, sender) = waiting.popleft(), context.Pipe(duplex=False)
                started = context.Process(target=_work_and_send, args=(work, task, sender), daemon=True)
                started.start()
                sender.close()
                running[receiver] = number, started
            for ready in wait(list(running)):
                number, process = running.pop(ready)
                done[number] = _receive(ready, process)  # type: ignore[arg-type]
    finally:
        for _, process in running.values():
            process.kill()
            process.join()
    on_progress(len(done), len(tasks))
    return [done[number] for number in range(len(tasks))]


def _work_and_send(work: Callable[[dict[str, Any]], RunFigures], task: dict[str, Any], sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    try:
        figures = work(task)
    except Exception as error:
        figures = RunFigures(error=f"{type(error).__name__}: {error}"[:300])
    sender.send(figures)


def _receive(receiver: Connection, process: BaseProcess) -> RunFigures:
    with receiver, contextlib.suppress(EOFError):
        figures: RunFigures = receiver.recv()
        process.join()
        return figures
    process.join()
    return RunFigures(error=f"its process ended with status {process.exitcode}")


def _ranked(runs: Iterable[SweepRun]) -> list[SweepRun]:
    def order(run: SweepRun) -> tuple[bool, bool, Decimal]:
        return run.result.error is not None, bool(run.result.limited_by), -(run.result.profit or Decimal(0))

    return [
        run if run.result.remark else replace(run, rank=rank) for rank, run in enumerate(sorted(runs, key=order), 1)
    ]
