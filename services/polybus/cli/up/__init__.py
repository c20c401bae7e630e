"""`polybus up`: the whole cluster as local processes."""

import os
from typing import Annotated

import typer

from polybus.cli.options import ConfigFile


def register(app: typer.Typer) -> None:
    @app.command()
    def up(
        config: ConfigFile = None,
        demo: Annotated[bool, typer.Option("--demo", help="Use a simulated venue, and keep its data apart.")] = False,
        workers: Annotated[
            int | None, typer.Option(min=1, max=64, help="Default: resources.worker_threads, else by the CPU budget.")
        ] = None,
        record: Annotated[bool, typer.Option(help="Run the recorder.")] = True,
    ) -> None:
        """Run the whole cluster, with its own NATS and Redis unless their URLs are set."""
        from polybus.cli.up.run import run_cluster
        from polybus.cli.up.screen import say, show

        consumers = ["trader", "gateway", *(["recorder"] if record else [])]
        run_cluster(config, os.environ, demo=demo, workers=workers, consumers=consumers, foreground=show, say=say)
