"""Messages on `pm.v1.replay`: a replay's clock, its end, and the answers that pace it."""

from typing import Final

from msgspec import Struct

from polybus.wire.subjects import PREFIX

SOURCE: Final = "replay"
CLOCK: Final = f"{PREFIX}.replay.clock"
TIME: Final = f"{PREFIX}.replay.time"
END: Final = f"{PREFIX}.replay.end"
ACK: Final = f"{PREFIX}.replay.ack"
AS_OF: Final = f"{PREFIX}.get.at"


def as_of(subject: str, at_us: int, line: int) -> str:
    """The subject on which a replay answers a request as it would have at that time, and after that `line`."""
    return f"{AS_OF}.{at_us}.{line}.{subject.removeprefix(f'{PREFIX}.')}"


class ReplayTime(Struct, tag="time", kw_only=True, gc=False):
    """The messages that follow were recorded at this time."""

    source: str = SOURCE
    at_us: int
    line: int
    """Lines played so far. Several can have one time."""


class ReplayClock(Struct, tag="clock", kw_only=True):
    """Everything recorded before `at_us` has been published. It is repeated while the replay waits."""

    source: str = SOURCE
    replay: str
    """Differs for each run of `polybus replay`."""
    step: int
    at_us: int
    """On the recorder's clock."""
    line: int = 0
    speed: float | None
    """Null is as fast as possible."""
    lossless: bool = False
    wants_ack: bool = False
    """The replay is waiting for an `Ack` of this step."""


class Ack(Struct, tag="ack", kw_only=True):
    """A consumer has handled every message that was published before the clock of `step`."""

    replay: str
    step: int
    consumer: str
    """Any name that stays the same and that no other consumer has."""


class ReplayEnd(Struct, tag="end", kw_only=True):
    """The last message of a replay."""

    source: str = SOURCE
    replay: str
    at_us: int
    messages: int
    complete: bool
    """False if the replay was interrupted or failed."""
    reason: str
