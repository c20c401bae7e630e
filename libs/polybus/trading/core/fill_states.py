"""The statuses of a fill, and which can follow which."""

from collections.abc import Mapping
from typing import Final

from polybus.wire.accounts import FillStatus

NEXT_STATUSES: Final[Mapping[FillStatus | None, tuple[FillStatus, ...]]] = {
    None: ("matched", "confirmed"),
    "matched": ("confirmed", "failed"),
    "failed": ("confirmed", "failed_for_good"),
    "failed_for_good": ("confirmed",),
    "confirmed": (),
}
"""None is a fill that is not known yet."""

BOOKED: Final = ("matched", "confirmed")
"""Its shares and cash are in the account."""
PENDING: Final = ("matched", "failed")
"""It can still end either way, so the limits count whichever is worse."""

_FAILING: Final[tuple[FillStatus, ...]] = ("matched", "failed", "failed_for_good")


def steps_to(reported: FillStatus, known: FillStatus | None) -> list[FillStatus]:
    """The changes that a report stands for: none if it is a repeat or out of date, several if others were missed."""
    steps: list[FillStatus] = []
    passed = _FAILING[: _FAILING.index(reported)] if reported in _FAILING else ()
    for status in (*passed, reported):
        if status in NEXT_STATUSES[known]:
            steps.append(status)
            known = status
    return steps
