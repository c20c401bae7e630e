"""The configuration of `up`'s own NATS and Redis: a login for each role, with a password when trading is live."""

import json
import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path

from polybus.cli.terminal import CommandError

LOGINS_FILE = "logins.json"
# While a subscriber that has stopped reading is still connected, NATS slows the publishers down.
NATS_CONFIG = 'write_deadline: "2s"\n'
WORKER_ACL = "~polybus:[0-9]* +@read +@connection +multi +exec +evalsha +script|load -@dangerous"
"""Workers read the registry, and nothing else."""

_CONSUMER_REQUESTS = ["pm.v1.get.>", "pm.v1.ctl.follow", "pm.v1.ctl.unfollow", "pm.v1.replay.ack"]
_FEED = {"allow": ["pm.v1.>", "_INBOX.>"], "deny": ["pm.v1.get.>", "pm.v1.ctl.>", "pm.v1.trading.>"]}
_TRADERS_REQUESTS = [
    "pm.v1.trading.>",
    "pm.v1.ctl.resume",
    "pm.v1.ctl.settle",
    "pm.v1.ctl.reconcile",
    "pm.v1.ctl.redeem",
    "pm.v1.ctl.delete",
    "pm.v1.ctl.apply.>",
    "pm.v1.ctl.bot",
    "pm.v1.ctl.bot_log",
]
_TRADERS_NEWS = ["pm.v1.account.>", "pm.v1.order.>"]
_FEED_REPORTS = ["polybus.report.discovery", "polybus.report.ingestor"]
_BOTS_REQUESTS = ["pm.v1.get.bots", "pm.v1.ctl.bot", "pm.v1.ctl.bot_log", "pm.v1.ctl.apply.bots"]


def _reader(service: str, publish: Sequence[str] = (), subscribe: Sequence[str] = ()) -> dict[str, object]:
    """A service that reads the feed and looks things up."""
    return {
        "publish": {"allow": ["pm.v1.get.>", f"polybus.report.{service}", *publish]},
        "subscribe": {"allow": [*_FEED["allow"], *subscribe], "deny": _FEED["deny"]},
    }


PERMISSIONS: dict[str, Mapping[str, object]] = {
    "consumer": {"publish": {"allow": _CONSUMER_REQUESTS}, "subscribe": _FEED},
    "trader": {"publish": {"allow": [*_CONSUMER_REQUESTS, "pm.v1.trading.>"]}, "subscribe": _FEED},
    "feed": {
        "publish": {"deny": _TRADERS_REQUESTS + _TRADERS_NEWS},
        "subscribe": {"deny": [*_TRADERS_REQUESTS, "pm.v1.ctl.halt"]},
    },
    "worker": {
        "publish": {"deny": _TRADERS_REQUESTS + _TRADERS_NEWS + _FEED_REPORTS},
        "subscribe": {"deny": [*_TRADERS_REQUESTS, "pm.v1.ctl.halt"]},
    },
    "gateway": _reader("gateway"),
    "recorder": _reader("recorder", ["polybus.interest"], ["polybus.feed.>"]),
    "notifier": _reader("notify", ["polybus.beat.notify"], ["polybus.beat.notify"]),
    "bots": {
        "publish": {"allow": ["polybus.report.bots", "polybus.beat.bots"]},
        "subscribe": {"allow": [*_BOTS_REQUESTS, "pm.v1.health", "polybus.beat.bots"]},
        "allow_responses": True,
    },
}
"""As in deploy/nats, which is not part of the installed package."""
ROLES = ("polybus", *PERMISSIONS, "redis", "redis_worker")
ROLE_OF_SERVICE = {
    **dict.fromkeys(("discovery", "governor", "ingestor", "prices"), "feed"),
    **{name: name for name in ("worker", "gateway", "recorder", "bots")},
    "notify": "notifier",
}
"""The trader is not among them: it answers the operators, and has their login."""


def passwords(folder: Path) -> dict[str, str]:
    """Those of the last run, so that bots keep theirs, or else new ones."""
    path = folder / LOGINS_FILE
    try:
        kept = json.loads(path.read_text()) if path.exists() else {}
        return {role: str(kept.get(role) or secrets.token_hex(24)) for role in ROLES}
    except (OSError, ValueError, AttributeError):
        raise CommandError(f"cannot read {path}. Delete it for new passwords.") from None


def nats_config(logins: Mapping[str, str] | None = None) -> str:
    """Without passwords, a role is had for the asking, and a client that names none may do anything."""
    users: list[dict[str, object]] = [{"user": "polybus"}]
    users += [{"user": role, "permissions": rights} for role, rights in PERMISSIONS.items()]
    if logins:
        users = [user | {"password": logins[str(user["user"])]} for user in users]
    anonymous = "" if logins else 'no_auth_user: "polybus"\n'
    return f"{NATS_CONFIG}{anonymous}authorization: {json.dumps({'users': users}, indent=2)}\n"


def redis_config(logins: dict[str, str]) -> str:
    worker = f"user worker on >{logins['redis_worker']} {WORKER_ACL}"
    return f"appendfsync always\nrequirepass {logins['redis']}\n{worker}\n"


def write_private(path: Path, text: str) -> None:
    with path.open("w") as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(text)
