"""The `[bots.NAME]` sections."""

import re
from pathlib import Path

from pydantic import Field, JsonValue, field_validator

from polybus.runtime.config.section import Section
from polybus.wire.bots import BOT_NAME

MAX_BOTS = 100


class BotSettings(Section):
    file: Path = Field(
        description="Required. A file with `async def main(client, ...)`, relative to the configuration's folder"
    )
    params: dict[str, JsonValue] = Field(default_factory=dict, description="Arguments for its `main`, by name")

    @field_validator("file", mode="before")
    @classmethod
    def _names_a_file(cls, value: object) -> object:
        if isinstance(value, str) and not (value.strip() and value.isprintable()):
            raise ValueError("must name a file. Write a path with /, since \\ begins an escape")
        return value


def check_bots(bots: dict[str, BotSettings]) -> dict[str, BotSettings]:
    if len(bots) > MAX_BOTS:
        raise ValueError(f"there may be {MAX_BOTS} bots")
    for name in bots:
        if not re.fullmatch(BOT_NAME, name):
            raise ValueError(f"{name[:50]!a} is not a bot's name, which has up to 40 of a-z, 0-9, _ and -")
    return bots
