"""The steps of an import.

A book is stale back to its last good comparison, which is known only later. So the books are built first, into a
temporary file, and the recording is written from that.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from polybus.exchange.archive import ArchiveError, ArchiveExchange
from polybus.exchange.prices import Ticks
from polybus.exchange.protocol import load_exchange
from polybus.importer.catalogue import Listings
from polybus.importer.clock import VirtualClock
from polybus.importer.feed import ImportFeed
from polybus.importer.history import History, Published
from polybus.importer.inputs import InputFile
from polybus.importer.layouts import Keys
from polybus.importer.output import RecordingFiles, staging
from polybus.importer.records import ImportedMarket, imported_market
from polybus.importer.report import ImportReport
from polybus.importer.sockets import find_sockets, play_frames, play_prices
from polybus.importer.spool import Spool, Spooled
from polybus.importer.survey import Survey
from polybus.importer.timeline import Timeline
from polybus.recording.collection import rare_collections
from polybus.recording.playback import names_of
from polybus.runtime.config import Settings
from polybus.wire.ids import canonical_id, is_condition_id
from polybus.wire.prices import CHAINLINK

PROGRESS_EVERY = 4096
MOST_CLOCK_OFFSET_US = 60_000_000

OnProgress = Callable[[str, float], None]
"""Takes the name of a step, and the share of it that is done."""


@dataclass(frozen=True)
class ImportOptions:
    keys: Keys = Keys()  # noqa: RUF009
    only: Sequence[str] = ()
    saved_rows: Sequence[Path] = ()
    offline: bool = False


def import_files(
    paths: Sequence[Path],
    out: Path,
    settings: Settings,
    options: ImportOptions,
    on_progress: OnProgress = lambda step, share: None,
) -> ImportReport:
    """Raises `ArchiveError`, and then leaves `out` as it was."""
    exchange = load_exchange(settings.exchange)
    if not isinstance(exchange, ArchiveExchange):
        raise ArchiveError(f"the exchange {settings.exchange} has no formats to import")
    try:
        with rare_collections(), staging(out) as folder, tempfile.TemporaryFile(dir=folder) as scratch:
            return _Import(exchange, settings, options, Spool(scratch), on_progress).run(paths, folder)
    except OSError as error:
        raise ArchiveError(f"cannot import to {out}: {error}") from None


class _Import:
    def __init__(
        self,
        exchange: ArchiveExchange,
        settings: Settings,
        options: ImportOptions,
        spool: Spool,
        on_progress: OnProgress,
    ) -> None:
        self._codec, self._formats = exchange.codec(), exchange.archive_formats()
        self._keys, self._only = options.keys, [canonical_id(name) for name in options.only]
        self._listings = Listings(settings, exchange, options.saved_rows, offline=options.offline)
        self._spool, self._on_progress, self._report = spool, on_progress, ImportReport()

    def run(self, paths: Sequence[Path], folder: Path) -> ImportReport:
        distinct = {path.resolve(): path for path in paths}
        files = [InputFile(distinct[each], self._keys, self._codec, self._formats) for each in sorted(distinct)]
        survey = self._survey(files)
        markets = self._markets(survey)
        if not markets and not survey.providers:
            raise ArchiveError("the input has no book and no reference price")
        self._write(survey, markets, self._build_books(survey, markets), folder)
        return self._report

    def _survey(self, files: list[InputFile]) -> Survey:
        survey = Survey(self._spool, self._codec, self._wanted_ids(files))
        total, done = sum(file.size for file in files), 0

        def on_share(share: float) -> None:
            self._on_progress("Reading", (done + share * file.size) / total)

        for file in files:
            file.read(survey, self._report, on_share)
            done += file.size
        return survey

    def _wanted_ids(self, files: list[InputFile]) -> set[str] | None:
        """None for all. A capture has few markets, so names are matched later. A table has all of the venue's."""
        ids = set(filter(is_condition_id, self._only))
        names = [name for name in self._only if name not in ids]
        spans = [file.table.span_us for file in files if file.table]
        if not self._only or (names and not spans):
            return None
        for name in names:
            found = self._listings.named(name, min(span[0] for span in spans), max(span[1] for span in spans))
            if not found:
                raise ArchiveError(f"no market is known by the name {name!a}: give --only a condition id")
            ids |= found
        return ids

    def _markets(self, survey: Survey) -> dict[str, ImportedMarket]:
        seen = {name: market for name, market in survey.markets.items() if market.tokens}
        listings = self._listings.of(seen, lambda share: self._on_progress("Looking up markets", share))
        markets = {name: imported_market(name, market, listings.get(name)) for name, market in seen.items()}
        if self._only:
            names = {name: set(names_of(market.record)) for name, market in markets.items()}
            if missing := set(self._only).difference(*names.values()):
                raise ArchiveError(f"the input has no market named {min(missing)!a}")
            markets = {name: market for name, market in markets.items() if not names[name].isdisjoint(self._only)}
        report = self._report
        report.markets, report.without_record = len(markets), sum(not each.is_listed for each in markets.values())
        lags_us = sorted(lag_us for name in markets if (lag_us := seen[name].least_lag_us) is not None)
        if lags_us and abs(usual_us := lags_us[len(lags_us) // 2]) > MOST_CLOCK_OFFSET_US:
            offset = f"{abs(usual_us) // 10**6:,} s {'ahead of' if usual_us > 0 else 'behind'}"
            report.warnings.append(f"the input's clock is {offset} the venue's. A time without a zone is read as UTC")
        return markets

    def _build_books(self, survey: Survey, markets: Mapping[str, ImportedMarket]) -> History:
        clock, total = VirtualClock(), max(survey.frames, 1)
        history = History(Spooled(self._spool, Published), clock)
        feed = ImportFeed(markets, self._codec, self._formats, history, clock)
        for number, played in enumerate(play_frames(find_sockets(survey.stretches))):
            feed.receive(*played)
            if not number % PROGRESS_EVERY:
                self._on_progress("Checking books", number / total)
        feed.finish()
        return history

    def _write(self, survey: Survey, markets: Mapping[str, ImportedMarket], history: History, folder: Path) -> None:
        report, clock = self._report, VirtualClock()
        starts_us = [stretch.start_us for stretch in survey.stretches if stretch.prices.length]
        clock.at_us = report.from_us = min(starts_us + [market.enters_us for market in markets.values()])
        span_us = report.from_us, max(stretch.end_us for stretch in survey.stretches)
        source = next((market.record.source for market in markets.values()), "venue")
        with closing(RecordingFiles(folder, clock)) as files:
            timeline = Timeline(markets, history.stale, span_us, files.writer, clock, report, files.step)
            timeline.add_prices(sorted(survey.providers), source, self._ticks(survey))
            for number, published in enumerate(history.messages):
                timeline.play(*published)
                if not number % PROGRESS_EVERY:
                    files.step()
                    self._on_progress("Writing", number / history.messages.length)
            timeline.finish()
            files.end("imported")
        report.to_us, report.files = clock.at_us, files.parts

    def _ticks(self, survey: Survey) -> Iterator[tuple[int, Ticks]]:
        """A price has one provider. Where the input has several, it is Chainlink, by whose prices windows resolve."""
        for at_us, frame in play_prices(survey.stretches):
            ticks = self._formats.prices(frame)
            if ticks and (ticks.provider == CHAINLINK or CHAINLINK not in survey.providers[ticks.key]):
                yield at_us, ticks
