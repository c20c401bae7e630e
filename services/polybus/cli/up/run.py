"""Runs the cluster until a signal comes."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from polybus.cli.terminal import ConfigFile
from polybus.cli.up import isolation as isolation
from polybus.cli.up.layout import Layout, lay_out
from polybus.cli.up.screen import notify, show
from polybus.cli.up.supervisor import Supervisor
from polybus.runtime.config import Settings, load

Work = Coroutine[Any, Any, object]


def up(
    config: ConfigFile = None,
    demo: Annotated[bool, typer.Option("--demo", help="Use a simulated venue, and keep its data apart.")] = False,
    workers: Annotated[
        int | None, typer.Option(min=1, max=64, help="Default: resources.worker_threads, else by the CPU budget.")
    ] = None,
    record: Annotated[bool, typer.Option(help="Run the recorder.")] = True,
) -> None:
    consumers = ["prices", "trader", "bots", "notify", "gateway", *(["recorder"] if record else [])]
    asyncio.run(
        run_cluster(config, os.environ, demo=demo, workers=workers, consumers=consumers, foreground=show, notify=notify)
    )


async def run_cluster(
    config: Path | None,
    environment: Mapping[str, str],
    *,
    demo: bool,
    workers: int | None,
    consumers: Sequence[str],
    foreground: Callable[[Settings, Layout], Work],
    notify: Callable[[str], None],
) -> None:
    """`foreground` runs once everything is started, and the cluster stops if it returns."""
    loaded = load(config, environment)
    layout = lay_out(loaded, demo=demo, workers=workers, consumers=consumers)
    environment = {**environment, **layout.chosen}
    settings = load(config, environment).settings
    signalled = asyncio.Event()
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as under nohup
    for number in (signal.SIGINT, signal.SIGTERM, *hangup):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(isolation.locked_data_dir(loaded, layout))
        if not layout.runs("nats"):
            await isolation.check_bus(settings, demo=layout.demo)
        if not layout.runs("redis"):
            await stack.enter_async_context(isolation.external_redis(settings, demo=layout.demo))
        notify(f"Starting {sum(map(len, layout.tiers))} processes.")
        supervisor = Supervisor(environment, layout.folder / "logs", notify)
        stack.callback(supervisor.kill)
        try:
            await _first(_serve(supervisor, layout, partial(foreground, settings, layout)), signalled.wait())
        finally:
            notify("Stopping. Ctrl-C again kills everything at once.")
            await _first(supervisor.stop(), _signalled_again(signalled))
    notify("Stopped.")


async def _serve(supervisor: Supervisor, layout: Layout, foreground: Callable[[], Work]) -> None:
    for tier in layout.tiers:
        await supervisor.start(tier)
    await _first(supervisor.watch(), foreground())


async def _signalled_again(signalled: asyncio.Event) -> None:
    await asyncio.sleep(0.3)  # one Ctrl-C, or a closed terminal, can come as several signals
    signalled.clear()
    await signalled.wait()


async def _first(*work: Work) -> None:
    """Run until one of them ends, and raise what it raised."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()
