"""`polybus apply`: has the running services take up changed limits, budgets and bots."""

from typing import Annotated

import typer

from polybus.cli.connection import load_running, with_client
from polybus.cli.terminal import AsJson, CommandError, ConfigFile, plain, print_json
from polybus.client import Client, RequestError, Unavailable
from polybus.runtime.config import ConfigError
from polybus.runtime.config.layers import variable
from polybus.wire.settings import APPLY_BOTS, APPLY_LIMITS, Applied, ApplyRequest, SettingChange

TAKEOVER_SECS = 8.0


def apply(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would change.")] = False,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    try:
        has_bots = bool(load_running(config).settings.bots)
    except ConfigError as error:
        raise CommandError(f"{error}\nNothing was changed.") from None
    replies = with_client(config, lambda client: _ask(client, has_bots=has_bots, dry_run=dry_run), TAKEOVER_SECS)
    whole = Applied(
        changes=[change for reply in replies for change in reply.changes],
        needs_restart=sorted({key for reply in replies for key in reply.needs_restart}),
        overridden=[key for reply in replies for key in reply.overridden],
    )
    if as_json:
        print_json(whole)
    else:
        _show(whole, dry_run=dry_run)


async def _ask(client: Client, *, has_bots: bool, dry_run: bool) -> list[Applied]:
    """Both services check the file before either changes. Limits go first, so that a new bot starts under them."""
    checked: dict[str, Applied] = {}
    for subject in APPLY_LIMITS, APPLY_BOTS:
        try:
            checked[subject] = await client.request(subject, ApplyRequest(dry_run=True), Applied)
        except (RequestError, Unavailable) as error:
            is_not_needed = subject == APPLY_BOTS and isinstance(error, Unavailable) and not has_bots
            if not is_not_needed:
                raise CommandError(f"{error}\nNothing was changed.") from None
    if dry_run:
        return list(checked.values())
    replies: list[Applied] = []
    for subject in checked:
        try:
            replies.append(await client.request(subject, ApplyRequest(), Applied, once=True))
        except (RequestError, Unavailable) as error:
            done = "The limits were applied, but the bots may not be" if replies else "The limits may not be applied"
            raise CommandError(f"{error}\n{done}. Run `polybus apply` again.") from None
    return replies


def _show(applied: Applied, *, dry_run: bool) -> None:
    lines = ["Would apply:" if dry_run else "Applied:"] if applied.changes else ["No limit, budget or bot has changed."]
    lines += [f"  {_describe(change)}" for change in applied.changes]
    if applied.needs_restart:
        lines += ["Not applied, because they need a restart:", *(f"  {key}" for key in applied.needs_restart)]
    lines += [f"{key} in the file has no effect, because {variable(key)} is set." for key in applied.overridden]
    typer.echo("\n".join(map(plain, lines)))


def _describe(change: SettingChange) -> str:
    if change.before is None and change.after is None:
        return change.key
    return f"{change.key}: {change.before or 'not set'} -> {change.after or 'not set'}"
