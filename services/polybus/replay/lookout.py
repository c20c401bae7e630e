"""Notices anything else that publishes a feed on the bus."""

import msgspec

from polybus.runtime.cluster import membership
from polybus.runtime.messages import reports
from polybus.runtime.ports import Port
from polybus.wire import replay, subjects

LISTEN_SECS = 2 * reports.INTERVAL_SECS
_HARMLESS = "gateway"  # it only shows what it hears


class Lookout:
    """Every service reports each second, so `LISTEN_SECS` without a sighting means that none is running."""

    def __init__(self, port: Port, run: str) -> None:
        self.sighting: str | None = None
        self._run = run
        port.subscribe(f"{reports.SUBJECT}.*", self._on_service)
        port.subscribe(f"{membership.SUBJECT}.*", self._on_service)
        port.subscribe(subjects.HEALTH, self._on_health)
        port.subscribe(replay.CLOCK, self._on_clock)

    def _on_service(self, subject: str, payload: bytes, reply: str) -> None:
        if (name := subject.rpartition(".")[2]) != _HARMLESS:
            self.sighting = f"a live cluster runs on this bus (heard its {subjects.group_name(name)})"

    def _on_health(self, subject: str, payload: bytes, reply: str) -> None:
        if msgspec.json.decode(payload).get("source") != replay.SOURCE:
            self.sighting = "a live cluster runs on this bus (heard its health)"

    def _on_clock(self, subject: str, payload: bytes, reply: str) -> None:
        if msgspec.json.decode(payload, type=replay.ReplayClock).replay != self._run:
            self.sighting = "another replay runs on this bus"
