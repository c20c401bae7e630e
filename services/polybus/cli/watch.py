"""`watch`: one market's ladder and trades."""

import sys
from typing import Annotated

import typer

from polybus.cli.connection import with_client
from polybus.cli.options import ConfigFile


def register(app: typer.Typer) -> None:
    app.command()(watch)


def watch(
    market: Annotated[str, typer.Argument(help="A slug, URL, condition id, token, event or series.")],
    config: ConfigFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines, as happens in a pipe.")] = False,
    depth: Annotated[int, typer.Option(min=1, max=10_000, help="Levels a side.")] = 8,
    count: Annotated[int | None, typer.Option(min=1, help="Stop after this many JSON lines.")] = None,
) -> None:
    """Show a live ladder and trades. The market is followed for as long as this runs."""
    from polybus.cli.ladder import print_lines, show_ladder
    from polybus.client import Client

    async def work(client: Client) -> None:
        feed = await client.follow(market)
        if as_json or count or not sys.stdout.isatty():
            await print_lines(feed, depth, count)
        else:
            await show_ladder(client, feed, depth)

    with_client(config, work)
