"""What one of `doctor`'s sockets has received, and the file that keeps it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from polybus.cli.terminal import CommandError
from polybus.exchange.stream import BOOK, DELTA, OPENING, Codec, Event

BOOKS = (BOOK, OPENING)
LISTEN_LONGER = "try a larger --secs"


class TokenSubscription(NamedTuple):
    """One market's books and deltas on one socket. The `early` ones came before the last of its opening books."""

    openings: dict[str, Event]
    early: list[Event]
    later: list[Event]


class Capture:
    """A socket's frames with their receive times, and the events in them."""

    def __init__(self, codec: Codec) -> None:
        self.frames: list[tuple[int, bytes]] = []
        self.events: list[Event] = []
        self.least_delay_ms: int | None = None
        self._codec = codec

    def add(self, frame: bytes, received_us: int) -> None:
        self.frames.append((received_us, frame))
        for event in self._codec.split(frame):
            self.events.append(event)
            delay = received_us // 1000 - event.ms
            if event.kind == DELTA and (self.least_delay_ms is None or delay < self.least_delay_ms):
                self.least_delay_ms = delay

    def so_far(self) -> "Capture":
        """The events until now, which later frames do not change."""
        copy = Capture(self._codec)
        copy.events = list(self.events)
        return copy

    def of(self, *kinds: int, since: int = 0) -> list[Event]:
        return [event for event in self.events[since:] if event.kind in kinds]

    def openings(self, since: int = 0) -> dict[str, Event]:
        """Each token's first book that is marked as an opening one, or else its first book."""
        return {event.token: event for event in reversed(self.of(OPENING, since=since) + self.of(*BOOKS, since=since))}

    def subscriptions(self) -> Iterator[TokenSubscription]:
        """One for each market that got a book."""
        openings = self.openings()
        by_market = defaultdict[str, list[Event]](list)
        for event in self.of(DELTA, *BOOKS):
            by_market[event.market].append(event)
        for events in by_market.values():
            if places := [at for at, event in enumerate(events) if openings.get(event.token) is event]:
                early = [event for at, event in enumerate(events[: places[-1]]) if at not in places]
                yield TokenSubscription(
                    {events[at].token: events[at] for at in places}, early, events[places[-1] + 1 :]
                )


def check_writable(path: Path) -> None:
    """Leaves the content of an existing file as it is."""
    try:
        path.open("ab").close()
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None


def save(path: Path, captures: Sequence[Capture]) -> int:
    """Write each frame as a line of JSON, in the order received, and return how many there were."""
    frames = [(us, socket, frame) for socket, each in enumerate(captures, 1) for us, frame in each.frames]
    frames.sort(key=lambda each: each[0])
    with path.open("wb") as file:
        for us, socket, frame in frames:
            line = {"socket": socket, "received_us": us, "frame": frame.decode(errors="backslashreplace")}
            file.write(msgspec.json.encode(line) + b"\n")
    return len(frames)
