"""The merged stream from ingestors to workers and recorders, in MessagePack.

Each subscriber says which partitions it wants, and gets one batch of all their records for each turn of an ingestor's
loop. Most of what an event costs is paid for each message, and this way a busier ingestor sends larger ones.
"""

from typing import TYPE_CHECKING, Generic, Literal, TypeVar

import msgspec
from msgspec import Struct

from polybus.book.numbers import USUAL_PRICES
from polybus.wire.market import Market

SUBJECT = "polybus.feed"
"""Followed by the subscriber's name."""
INTEREST = "polybus.interest"
RESYNC = "polybus.resync"
"""Carries a list of markets, as JSON, whose books a worker needs afresh."""
IDLE_SECS = 0.5
"""An ingestor sends a batch to each subscriber at least this often, and a subscriber repeats its `Interest`."""
REWIND_AFTER = 3
PARTITIONS = 64
EVERY_PARTITION = 2**PARTITIONS - 1

Word = TypeVar("Word", bound=str)
"""A side or a price."""
if TYPE_CHECKING:
    UsualWord = str
else:
    UsualWord = Literal[(*USUAL_PRICES, "", "BUY", "SELL")]


class Interest(Struct, array_like=True):
    member: str
    partitions: int
    """A bit for each."""
    wants_raw: bool = False


class _Record(Struct, array_like=True, gc=False):
    market: str
    partition: int


class Change(_Record, Generic[Word], tag=0):
    """The first copy of a book event."""

    recv_us: int
    sequenced: bool
    """Trusted sequence numbers show that nothing is missing just before it."""
    ms: int
    levels: tuple[tuple[str, Word, Word, str, Word | None, Word | None], ...] | None
    """A delta's, as in `polybus.exchange.stream.Change`. None for a whole book."""
    raw: bytes
    """The venue's own bytes. A delta has them only while a subscriber wants them."""


class Books(_Record, tag=1):
    """Opening books, and the events that bring them level with the stream. Only the result is a state to show."""

    recv_us: int
    record: Market
    openings: list[bytes]
    events: list[Change[str]]
    gap: bool
    """Changes or trades before these books may have been missed."""
    rewound: bool
    """The venue insists on books older than events that it sent before."""
    progress: list[tuple[int, int]] | None
    """Microseconds ago, and the stream's venue time then, since it last missed anything. None if it begins here."""


class Stale(_Record, tag=2):
    reason: str


class Suspect(_Record, tag=3):
    """The ingestor has seen that a change was missed, and is fetching books."""

    reason: str
    ms: int | None = None
    """The venue time of that change."""


class Tick(_Record, tag=4):
    tick_size: str


class Closed(_Record, tag=5):
    pass


class Leave(_Record, tag=6):
    """The stream goes on, with nothing missing, from the `Resume` of another ingestor."""

    to: str


class Resume(_Record, tag=7):
    pass


Signal = Books | Stale | Suspect | Tick | Closed | Leave | Resume
Record = Change[str] | Signal


class Batch(Struct, Generic[Word], array_like=True, gc=False):
    source: str
    turn: int
    """Of the source's loop. It is the same for every subscriber, so a position can be handed to another."""
    follows: int
    """The turn of the last batch to this subscriber. Any other number means that something is missing."""
    sent: float
    """On the source's monotonic clock."""
    partitions: int
    """As in the `Interest` that the source last heard."""
    records: list[Change[Word] | Signal]
    sequenced: bool = False
    """The source trusts the venue's sequence numbers."""


class OldBooks(Struct, gc=False):
    """Opening books older than the stream may come from a cache, so they are believed only the third time."""

    refused: int = 0

    def believe(self) -> bool:
        self.refused += 1
        return self.refused >= REWIND_AFTER


encode = msgspec.msgpack.Encoder().encode
_decode_usual = msgspec.msgpack.Decoder(Batch[UsualWord]).decode
_decode_any = msgspec.msgpack.Decoder(Batch[str]).decode
decode_interest = msgspec.msgpack.Decoder(Interest).decode


def decode(payload: bytes) -> Batch[str]:
    """A usual price is looked up, not made. It is then the very string that the books have, and compares at once."""
    try:
        return _decode_usual(payload)
    except msgspec.ValidationError:
        return _decode_any(payload)
