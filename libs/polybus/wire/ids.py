"""The one spelling of a market's id in subjects, messages and stored records."""

import re

_CONDITION_ID = re.compile(r"0x(?:[0-9a-f]{62}|[0-9a-f]{64})", re.IGNORECASE)
_LENGTH = 66


def is_condition_id(text: str) -> bool:
    return _CONDITION_ID.fullmatch(text) is not None


def canonical_id(text: str) -> str:
    """A condition id in lower case, with 64 digits. Any other text is returned as it is.

    A `v2` market's id has 62 digits, to which the venue's socket adds `00`. That spelling is ours, so that an event
    seldom needs converting.
    """
    if len(text) == _LENGTH and text == text.lower():
        return text
    return text.lower().ljust(_LENGTH, "0") if _CONDITION_ID.fullmatch(text) else text


def short_id(market: str) -> str | None:
    """The 62-digit spelling of a canonical id, if it can have one."""
    return market[:-2] if len(market) == _LENGTH and market.endswith("00") else None
