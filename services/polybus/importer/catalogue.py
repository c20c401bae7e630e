"""Finds markets' listings: in files of saved rows, then in a cache, then in the venue's catalogue."""

import asyncio
import sqlite3
import time
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import TypeVar

import msgspec

from polybus.exchange.archive import ArchiveError, ArchiveExchange, ArchiveFormats
from polybus.exchange.catalogue import Catalogue, CatalogueError, Listing
from polybus.importer.text_file import DamagedTail, line_batches
from polybus.recording.playback import names_of
from polybus.runtime.config import Settings
from polybus.runtime.service.http_client import http_session

CACHE = "import-cache.sqlite3"
BATCH = 50
OPEN_LASTS_SECS = 3600
"""A listing without a final result is asked for again after this long."""
ATTEMPTS = 3
RETRY_SECS = 1.0
WINDOWS_SPAN_MS = 3_600_000
MAX_DOCUMENT_BYTES = 256 * 2**20

T = TypeVar("T")


class Listings:
    def __init__(self, settings: Settings, exchange: ArchiveExchange, files: Sequence[Path], *, offline: bool) -> None:
        self._settings, self._exchange, self._offline = settings, exchange, offline
        self._venue = settings.exchange_config.connections.venue
        saved = (listing for path in files for listing in _read_saved(path, exchange.archive_formats()))
        self._known = {listing.record.market: listing for listing in saved}

    def of(self, markets: Collection[str], on_share: Callable[[float], None]) -> dict[str, Listing]:
        """Those that are found."""
        if not self._offline and (missing := sorted(set(markets) - self._known.keys())):
            with self._cache() as cache:
                self._note(self._cached(cache, missing))
                if missing := [market for market in missing if market not in self._known]:
                    self._ask(lambda catalogue: self._fetch(catalogue, cache, missing, on_share))
        return {market: self._known[market] for market in markets if market in self._known}

    def named(self, name: str, from_us: int, to_us: int) -> set[str]:
        """The ids of the markets with this slug, token, event or series. A series' are those of that time."""
        if not self._offline and not self._named(name):
            self._note(self._ask(lambda catalogue: _find(catalogue, name, from_us // 1000, to_us // 1000)))
        return self._named(name)

    def _named(self, name: str) -> set[str]:
        return {market for market, listing in self._known.items() if name in names_of(listing.record)}

    def _note(self, listings: Iterable[Listing]) -> None:
        self._known |= {listing.record.market: listing for listing in listings}

    def _ask(self, work: Callable[[Catalogue], Awaitable[T]]) -> T:
        async def run() -> T:
            async with http_session() as http:
                return await work(self._exchange.catalogue(self._settings, http))

        try:
            return asyncio.run(run())
        except CatalogueError as error:
            raise ArchiveError(
                f"{error}. To import without it, use --offline, with --markets FILE if you can"
            ) from None

    async def _fetch(
        self, catalogue: Catalogue, cache: sqlite3.Connection, markets: list[str], on_share: Callable[[float], None]
    ) -> None:
        for start in range(0, len(markets), BATCH):
            self._note(found := await _refresh(catalogue, markets[start : start + BATCH]))
            rows = [(self._venue, each.record.market, time.time(), msgspec.json.encode(each)) for each in found]
            with cache:
                cache.executemany("INSERT OR REPLACE INTO listings VALUES (?, ?, ?, ?)", rows)
            on_share(start / len(markets))

    def _cached(self, cache: sqlite3.Connection, markets: list[str]) -> Iterator[Listing]:
        query = "SELECT stored, listing FROM listings WHERE venue = ? AND market = ?"
        for market in markets:
            for stored, text in cache.execute(query, (self._venue, market)):
                listing = msgspec.json.decode(text, type=Listing)
                if listing.record.final or time.time() - stored < OPEN_LASTS_SECS:
                    yield listing

    @contextmanager
    def _cache(self) -> Iterator[sqlite3.Connection]:
        path = self._settings.data_dir / CACHE
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(path)) as cache:
                cache.execute(
                    "CREATE TABLE IF NOT EXISTS listings (venue, market, stored, listing, PRIMARY KEY (venue, market))"
                )
                yield cache
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise ArchiveError(f"cannot use the cache {path} ({error}). It is safe to delete") from None


async def _refresh(catalogue: Catalogue, markets: list[str]) -> list[Listing]:
    for _ in range(ATTEMPTS - 1):
        try:
            return await catalogue.refresh(dict.fromkeys(markets))
        except CatalogueError:
            await asyncio.sleep(RETRY_SECS)
    return await catalogue.refresh(dict.fromkeys(markets))


async def _find(catalogue: Catalogue, text: str, from_ms: int, to_ms: int) -> list[Listing]:
    for name in catalogue.meanings(text, "market"):
        if name.kind in ("series", "event"):
            slugs = {name.value} if name.kind == "event" else set[str]()
            for ms in range(from_ms, to_ms + 1, WINDOWS_SPAN_MS) if name.kind == "series" else ():
                slugs.update(catalogue.window_slugs(name.value, ms, min(ms + WINDOWS_SPAN_MS, to_ms)))
            found = [listing for event in await catalogue.events(sorted(slugs)) for listing in event.listings]
        else:
            found = [listing] if (listing := await catalogue.find(name)) else []
        if found:
            return found
    return []


def _read_saved(path: Path, formats: ArchiveFormats) -> list[Listing]:
    """A JSON document on each line, or one in the whole file."""
    try:
        with path.open("rb") as file:
            lines = (line.removeprefix(BOM_UTF8).strip() for line in chain.from_iterable(line_batches(file)))
            listings = list(_listings_in(filter(None, lines), formats))
    except OSError as error:
        raise ArchiveError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, ArchiveError, DamagedTail) as error:
        raise ArchiveError(f"cannot read {path} as rows of the catalogue: {str(error)[:200]}") from None
    if not listings:
        raise ArchiveError(f"{path} has no row of a market")
    return listings


def _listings_in(lines: Iterator[bytes], formats: ArchiveFormats) -> Iterator[Listing]:
    document = bytearray(next(lines, b"[]"))
    try:
        yield from formats.listings(bytes(document))
    except ValueError:
        for line in lines:
            document += line
            if len(document) > MAX_DOCUMENT_BYTES:
                raise ValueError(f"it is over {MAX_DOCUMENT_BYTES >> 20} MiB: put each row on one line") from None
        yield from formats.listings(bytes(document))
    for line in lines:
        yield from formats.listings(line)
