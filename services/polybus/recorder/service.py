"""Connects the writer to the bus and to the disk."""

import asyncio
import contextlib
from collections import Counter

import msgspec

from polybus.client.requests import FAILURES, ask_once
from polybus.client.retries import RetryQueue
from polybus.client.snapshots import fetch_snapshot
from polybus.recorder.archive import Archive
from polybus.recorder.rotation import Rotation
from polybus.recorder.writer import LineBuffer, Writer
from polybus.runtime.log import Log
from polybus.runtime.messages import feed
from polybus.runtime.messages.reports import Report
from polybus.runtime.service.runner import Service
from polybus.wire import subjects
from polybus.wire.catalogue import MarketReply, MarketRequest
from polybus.wire.market import Market

FLUSH_SECS = 0.25
ASK_SECS = 0.1
ASK_PAUSE_SECS = 0.016
"""Between requests, of which there are four at a time. Bots share the services' allowance, and we take a quarter."""
ALERT_SECS = 60.0

log = Log(__name__)


class Recorder:
    """Only listens, apart from its paced requests, and never waits for the disk on the event loop."""

    def __init__(self, service: Service, archive: Archive) -> None:
        settings, self._bus, self._clock = service.settings, service.bus, service.clock
        self._service, self._archive = service, archive
        self._buffer = LineBuffer(self._clock)
        self._writer = Writer(self._buffer, self._clock, settings.heartbeat_secs, settings.recorder.groups)
        self._rotation = Rotation(settings, archive, self._buffer, self._writer, self._clock)
        self._requests = RetryQueue(self._ask, at_once=4, pause_secs=ASK_PAUSE_SECS)
        self._lost_at, self._losses = float("-inf"), 0

    async def run(self) -> None:
        service = self._service
        self._export()
        await self._rotation.flush()
        self._subscribe()
        service.spawn(self._requests.run())
        service.every(ASK_SECS, self._watch)
        try:
            while not service.stopping.is_set():
                await self._rotation.flush()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(FLUSH_SECS):
                        await service.stopping.wait()
        finally:
            self._rotation.retention.stop()
        await self._rotation.flush(last=True)

    def _subscribe(self) -> None:
        settings, bus, writer = self._service.settings.recorder, self._bus, self._writer
        for group in settings.groups or ["*"]:
            bus.subscribe(subjects.book(group), writer.on_book)
            bus.subscribe(subjects.trade(group), writer.on_trade)
            bus.subscribe(subjects.lifecycle(group), writer.on_lifecycle)
        bus.subscribe(subjects.price(), writer.prices.on_price)
        bus.subscribe(
            subjects.HEALTH,
            writer.on_health,
            lambda _: writer.lose_all("bus", "the recorder lost its connection to NATS"),
        )
        if settings.venue_events:
            interest = feed.encode(feed.Interest(self._service.member, feed.EVERY_PARTITION, wants_raw=True))
            bus.subscribe(f"{feed.SUBJECT}.{self._service.member}", writer.on_feed)
            self._service.every(feed.IDLE_SECS, lambda: bus.publish(feed.INTEREST, interest))

    def _watch(self) -> None:
        self._writer.tick()
        for track in self._writer.joining():
            self._requests.want(track.record.market, self._clock.now())

    async def _ask(self, market: str) -> bool:
        """The record goes first, to name the book."""
        if (track := self._writer.tracks.get(market)) and track.wants_record:
            with contextlib.suppress(*FAILURES, ValueError):
                reply = await ask_once(self._bus, subjects.GET_MARKET, MarketRequest(market=market), MarketReply, 0.4)
                self._writer.take_record(Market(**msgspec.structs.asdict(reply)))
        if track and not track.is_joined:
            with contextlib.suppress(*FAILURES, ValueError):
                track.reply(await fetch_snapshot(self._bus, market), self._clock.now())
        return not track or (track.is_joined and not track.wants_record)

    def _failure(self) -> str | None:
        return self._rotation.failure and f"nothing is being recorded: {self._rotation.failure}"

    def _report(self, report: Report) -> None:
        # Silence is the feed's failure, which others report.
        losses = self._writer.losses.total() - self._writer.losses["silence"]
        if losses != self._losses:
            self._lost_at, self._losses = self._clock.now(), losses
        if failure := self._failure():
            report.alerts = [failure]
        elif self._clock.now() - self._lost_at < ALERT_SECS:
            report.alerts = ["the recorder missed messages in the last minute; the recording shows a gap"]
        if warning := self._rotation.retention.warning(self._buffer.book_share):
            report.alerts = [*report.alerts, warning]

    def _markets(self) -> dict[str, int]:
        counts = Counter(track.is_joined for track in self._writer.tracks.values())
        return {"recording": counts[True], "joining": counts[False]}

    def _export(self) -> None:
        service, metrics, archive, rotation = self._service, self._service.metrics, self._archive, self._rotation
        retention = rotation.retention
        service.extend_report, service.not_ready = self._report, self._failure
        service.stats = lambda: {
            "file": archive.current and archive.current.path.name,
            "markets": self._markets(),
            "losses": self._writer.losses,
        }
        metrics.gauge("recorder_writing", "Whether the disk takes what is recorded", lambda: not rotation.failure)
        metrics.gauge("recorder_markets", "Markets being recorded or joined", self._markets, "state")
        metrics.gauge("recorder_buffer_bytes", "Text waiting to be written", lambda: len(self._buffer))
        metrics.gauge(
            "recorder_stored_bytes", "Size of the recordings that retention covers", lambda: retention.stored_bytes
        )
        metrics.gauge("recorder_disk_free_bytes", "Free space where the recordings are", lambda: archive.free_bytes)
        metrics.counter("recorder_lines", "Lines recorded", lambda: self._buffer.lines)
        metrics.counter("recorder_written_bytes", "Compressed bytes written", lambda: archive.written_bytes)
        metrics.counter("recorder_files", "Files begun", lambda: archive.files)
        metrics.counter("recorder_deleted_files", "Files deleted by retention", lambda: retention.deleted)
        metrics.counter("recorder_write_errors", "Failed attempts to write", lambda: rotation.errors)
        metrics.counter(
            "recorder_losses", "Times that the recorder missed something", lambda: self._writer.losses, "cause"
        )


async def run(service: Service) -> None:
    archive = Archive(service.settings.recorder)
    log.warning(service.settings.recorder.retention)
    try:
        await Recorder(service, archive).run()
    finally:
        archive.release()
