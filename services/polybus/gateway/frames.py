"""What a page asks for and what it is sent. The page ships with the gateway, so this is no public format."""

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct
from msgspec.json import encode

from polybus.gateway.board import Board
from polybus.wire.subjects import MAX_PART

Panel = Literal["status", "ledger"]


class Want(Struct, forbid_unknown_fields=True):
    """Asks for one frame. A page that is slow to ask gets fewer frames, and never a backlog."""

    stamp: int
    """The page's clock. The frame repeats it, and so proves that it is no older."""
    market: Annotated[str, Meta(pattern=rf"\A[A-Za-z0-9_-]{{1,{MAX_PART}}}\Z")] | None = None
    panel: Panel | None = None


class Cursor:
    """Remembers what one page has, and so sends it only what has changed since, however long ago that was."""

    def __init__(self) -> None:
        self._version = 0
        self._rows: set[int] = set()
        self._sections: dict[str, bytes] = {}

    def frame(self, stamp: int, board: Board, sections: Mapping[str, bytes]) -> bytes:
        """`sections` are encoded already, since pages share them."""
        since, rows = self._version, board.rows.values()
        present = {row.quote.id for row in rows}
        frame = {
            "stamp": stamp,
            "listings": [row.listing for row in rows if row.listed > since],
            "quotes": [row.quote for row in rows if row.quoted > since],
            "gone": self._rows - present,
            "sections": {name: Raw(body) for name, body in sections.items() if body != self._sections.get(name)},
        }
        self._version, self._rows, self._sections = board.version, present, dict(sections)
        return encode(frame)
