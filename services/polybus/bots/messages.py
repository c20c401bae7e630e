"""What the service and a bot's process tell each other."""

from typing import Any, Literal

from msgspec import Struct

LAUNCH_VARIABLE = "_POLYBUS_LAUNCH"
MAX_ACCOUNTS = 100

Ending = Literal["finished", "unusable", "crashed", "cluster_away"]
"""Its `main` returned; its file or a parameter is bad; it raised or was killed; or it raised because of an outage."""


class Launch(Struct, kw_only=True):
    """All that the process gets of the settings."""

    name: str
    file: str
    params: dict[str, Any]
    servers: list[str]
    user: str
    password: str
    tls_ca_file: str | None
    heartbeat_secs: float
    progress_descriptor: int = -1
    """A datagram socket, for its `Progress`."""


class Progress(Struct, kw_only=True):
    """Sent whole at each change."""

    is_running: bool = False
    accounts: list[str] = []
    ending: Ending | None = None
    error: str | None = None
