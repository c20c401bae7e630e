"""Commands that run one service in the foreground."""

from importlib import import_module

import typer

from polybus.cli.options import ConfigFile

SERVICES = {
    "discovery": "Keep the catalogue of markets.",
    "governor": "Decide what is subscribed, and on which shard.",
    "ingestor": "Hold the sockets and merge their copies.",
    "worker": "Keep, verify and publish books.",
    "trader": "Check risk and trade on paper.",
    "recorder": "Write the feed to disk.",
    "gateway": "Serve the web page and the HTTP API.",
    "sim": "Serve a simulated venue.",
}


def register(app: typer.Typer) -> None:
    for name, about in SERVICES.items():
        _register(app, name, about)


def _register(app: typer.Typer, name: str, about: str) -> None:
    @app.command(name, help=about, rich_help_panel="Services")
    def command(config: ConfigFile = None) -> None:
        from polybus.runtime.config import load_settings
        from polybus.runtime.service.runner import run_service

        settings = load_settings(config)
        body = import_module(f"polybus.{name}.service").run
        raise typer.Exit(run_service(name, settings, body, bus=name != "sim"))
