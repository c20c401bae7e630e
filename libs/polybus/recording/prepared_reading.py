"""Reads a recording's files in their prepared form, as one stream of rows."""

from collections.abc import Iterable, Iterator
from itertools import chain, repeat, takewhile

import msgspec

from polybus.recording.cache import PreparedCache
from polybus.recording.file import FileReader
from polybus.recording.format import Line
from polybus.recording.prepared import Row, not_before, time_of
from polybus.wire.ids import canonical_id


class _Rows(Line, gc=False):
    """Stands for a whole block among a file's lines, with the time of its last."""

    first_us: int = 0
    rows: Iterable[Row] = ()


class PreparedReading:
    """One pass over a recording, up to `end_us`. With `only`, it leaves out most rows of other markets."""

    def __init__(self, cache: PreparedCache, only: Iterable[str], end_us: int) -> None:
        self._cache, self._only, self._end_us = cache, frozenset(map(canonical_id, only)), end_us
        self._chosen: set[str] = set()  # a market stays chosen in later files
        self._last_us = 0

    def lines(self, reader: FileReader) -> Iterator[Line]:
        """A file's lines after its first. Give them to `rows` once the files have been joined."""
        contents = self._cache.contents(reader) if self._only else None
        if contents:
            self._choose(contents.names)
        for block in self._cache.blocks(reader):
            # The time of the last line before the end counts, whichever market it is of.
            is_filtered = contents is not None and block.last_us <= self._end_us
            if block.length:
                yield _Rows(
                    block.last_us, first_us=block.first_us, rows=block.rows(self._chosen if is_filtered else None)
                )
            if block.boundary:
                yield msgspec.json.decode(block.boundary, type=Line)
        if self._only and contents is None and (contents := self._cache.contents(reader)):
            self._choose(contents.names)

    def rows(self, lines: Iterable[Line]) -> Iterator[Row]:
        return chain.from_iterable(self._runs(lines))

    def has_passed_the_end(self) -> bool:
        return self._last_us > self._end_us

    def _choose(self, names: dict[str, set[str | None]]) -> None:
        self._chosen.update(market for market, its in names.items() if not self._only.isdisjoint(its))

    def _runs(self, lines: Iterable[Line]) -> Iterator[Iterable[Row]]:
        for line in lines:
            first_us, rows = (line.first_us, line.rows) if isinstance(line, _Rows) else (line.at_us, [line])
            if first_us < self._last_us:  # the recorder's clock was set back
                rows = map(not_before, rows, repeat(self._last_us))
            self._last_us = line.at_us
            if self.has_passed_the_end():
                yield takewhile(lambda row: time_of(row) <= self._end_us, rows)
                return
            yield rows
