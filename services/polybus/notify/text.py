"""The text of messages."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Final

from polybus.history.profit import DAY_US, Totals
from polybus.runtime.log import redact
from polybus.runtime.text import plain_line
from polybus.wire.accounts import Mode

MAX_LINE_LENGTH: Final = 400

_MARKUP = re.compile(r"[@<>&*~|\[\]#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")
_FULL_WIDTH_OFFSET = 0xFEE0


def inert(line: str) -> str:
    """One line in which no service finds a mention, a labelled link, Markdown or HTML.

    Some services read markup even in plain text, and each has its own escapes. So it becomes full-width characters.
    """
    line = plain_line(redact(line).replace("`", "'"), MAX_LINE_LENGTH)
    return _MARKUP.sub(lambda match: chr(ord(match[0]) + _FULL_WIDTH_OFFSET), line)


def event_line(text: str, at_us: int) -> str:
    """With its time, since a message can be delivered late."""
    return inert(f"{datetime.fromtimestamp(at_us // 10**6, UTC):%m-%d %H:%M:%S} UTC {text}")


def summary_lines(day: int, accounts: Mapping[tuple[str, Mode], Totals]) -> list[str]:
    date = datetime.fromtimestamp(day * DAY_US // 10**6, UTC).date()
    return [
        inert(
            f"{date} {name} ({mode}): realised profit {_dollars(totals.profit)},"
            f" volume {_dollars(totals.volume)}, fills {totals.fills:,}"
        )
        for (name, mode), totals in accounts.items()
    ]


def _dollars(amount: Decimal) -> str:
    return f"{'-' if amount < 0 else ''}${abs(amount):,.2f}"
