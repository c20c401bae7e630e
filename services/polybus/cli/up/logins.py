"""The configuration of `up`'s own NATS and Redis, with a login for each role when trading is live."""

import json
import os
import secrets
from pathlib import Path

from polybus.cli.terminal import CommandError

LOGINS_FILE = "logins.json"
ROLES = ("polybus", "worker", "trader", "consumer", "redis", "redis_worker")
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
]
_TRADERS_NEWS = ["pm.v1.account.>", "pm.v1.order.>", "polybus.report.discovery", "polybus.report.ingestor"]
PERMISSIONS = {
    "consumer": {"publish": {"allow": _CONSUMER_REQUESTS}, "subscribe": _FEED},
    "trader": {"publish": {"allow": [*_CONSUMER_REQUESTS, "pm.v1.trading.>"]}, "subscribe": _FEED},
    "worker": {
        "publish": {"deny": _TRADERS_REQUESTS + _TRADERS_NEWS},
        "subscribe": {"deny": [*_TRADERS_REQUESTS, "pm.v1.ctl.halt"]},
    },
}
"""As in deploy/nats, which is not part of the installed package."""


def passwords(folder: Path) -> dict[str, str]:
    """Those of the last run, so that bots keep theirs, or else new ones."""
    path = folder / LOGINS_FILE
    try:
        kept = json.loads(path.read_text()) if path.exists() else {}
        return {role: str(kept.get(role) or secrets.token_hex(24)) for role in ROLES}
    except (OSError, ValueError, AttributeError):
        raise CommandError(f"cannot read {path}. Delete it for new passwords.") from None


def nats_config(logins: dict[str, str]) -> str:
    users = [{"user": "polybus", "password": logins["polybus"]}]
    limited = [{"user": role, "password": logins[role], "permissions": rights} for role, rights in PERMISSIONS.items()]
    return f"{NATS_CONFIG}authorization: {json.dumps({'users': [*users, *limited]}, indent=2)}\n"


def redis_config(logins: dict[str, str]) -> str:
    worker = f"user worker on >{logins['redis_worker']} {WORKER_ACL}"
    return f"appendfsync always\nrequirepass {logins['redis']}\n{worker}\n"


def write_private(path: Path, text: str) -> None:
    with path.open("w") as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(text)
