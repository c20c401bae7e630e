"""The bots that the cluster runs: their states and logs, and an operator's commands."""

from typing import Annotated, Final, Literal

from msgspec import Meta, Struct

from polybus.wire.subjects import PREFIX

GET_BOTS: Final = f"{PREFIX}.get.bots"
CONTROL_BOT: Final = f"{PREFIX}.ctl.bot"
BOT_LOG: Final = f"{PREFIX}.ctl.bot_log"
"""Not under `get`, because a bot may print what is not for consumers."""
UNKNOWN_BOT: Final = "unknown_bot"
NOT_STORED: Final = "not_stored"

BOT_NAME: Final = "[a-z0-9][a-z0-9_-]{0,39}"
MAX_ERROR_LENGTH: Final = 500
MAX_LOG_LINES: Final = 1000

BotName = Annotated[str, Meta(pattern=rf"^{BOT_NAME}(?!\n)$")]
BotState = Literal["starting", "running", "restarting", "stopped", "finished", "failed"]
BotAction = Literal["start", "stop", "restart"]


class BotStatus(Struct, kw_only=True):
    name: str
    state: BotState
    """`stopped` by an operator, `finished` because its `main` returned, or `failed` and not tried again."""
    accounts: list[str] = []
    """The names of the accounts that it has opened."""
    started_us: int | None = None
    """When its process started. Null while it has none."""
    restarts: int = 0
    """Times that it was started again after a crash, since an operator or the service last started it."""
    error: str | None = None
    """Why it last crashed or failed, as one printable line. It stays after the bot is running again."""
    error_us: int | None = None
    file: str = ""
    """The name of its file, without the folder."""


class Bots(Struct, kw_only=True, tag="bots"):
    """The reply to `get.bots`: every configured bot, by name."""

    bots: list[BotStatus]
    sent_us: int = 0


class ControlBot(Struct, forbid_unknown_fields=True, kw_only=True):
    """The reply is `Bots`, with this bot alone."""

    name: BotName
    action: BotAction


class BotLogRequest(Struct, forbid_unknown_fields=True, kw_only=True):
    name: BotName
    lines: Annotated[int, Meta(ge=1, le=MAX_LOG_LINES)] = 50


class BotLog(Struct, kw_only=True, tag="bot_log"):
    lines: list[str]
    """The end of what the bot has printed, oldest first. Long lines are cut, and control characters are escaped."""
