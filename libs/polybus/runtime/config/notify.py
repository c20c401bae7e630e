"""The `[notify]` section."""

import json
from typing import Annotated

from pydantic import BeforeValidator, Field, SecretStr

from polybus.runtime.config.section import Section

MAX_URLS = 10


def _as_urls(value: object) -> object:
    """White space separates them in a variable, because a URL may hold commas."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value.lstrip().startswith("[") else value.split()
        except ValueError:
            raise ValueError("must be a JSON list, or URLs separated by spaces") from None
    if isinstance(value, list) and len(value) > MAX_URLS:
        raise ValueError(f"there may be {MAX_URLS} URLs")
    return value


class NotifySettings(Section):
    urls: Annotated[tuple[SecretStr, ...], BeforeValidator(_as_urls)] = Field(
        (), description="Apprise URLs, each of which gets every message. In a variable, separate them by spaces"
    )
    min_interval_secs: float = Field(
        30, ge=0, le=3600, description="The least time between messages to one URL. Events in between are grouped"
    )
    stale_secs: float = Field(30, ge=1, description="How long a followed market is not live before that is reported")
    daily_summary: bool = Field(True, description="Send each account's profit, volume and fills after midnight UTC")
    replace_alerts: bool = Field(True, description="Hold back Prometheus's alerts about the same events")
