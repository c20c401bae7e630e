"""One bot's state: when it should run, when to start it again, and when to give up."""

from typing import Final, Literal

from polybus.bots.messages import Ending
from polybus.runtime.pacing import Backoff
from polybus.wire.bots import BotState

STABLE_SECS: Final = 60.0
"""A run of this length ends a series of crashes."""
MAX_CRASHES: Final = 5
AFTER_CRASH = Backoff(0.5, 30)
AFTER_OUTAGE = Backoff(0.5, 5)

LastingState = Literal["stopped", "finished"]
"""The states that survive a restart of the service."""


class Lifecycle:
    def __init__(self) -> None:
        self.state: BotState = "starting"
        self.restarts = 0
        self.error: str | None = None
        self._start_at = float("-inf")
        self._crashes = self._outages = 0

    @property
    def should_run(self) -> bool:
        return self.state in ("starting", "running", "restarting")

    @property
    def lasting_state(self) -> LastingState | None:
        return self.state if self.state == "stopped" or self.state == "finished" else None

    def is_due(self, now: float) -> bool:
        """Whether to start a process, if there is none."""
        return self.should_run and now >= self._start_at

    def start(self) -> None:
        """An operator, or new settings, ask for a fresh start."""
        self.state, self._start_at = "starting", float("-inf")
        self.restarts = self._crashes = self._outages = 0

    def stop(self) -> None:
        self.state = "stopped"

    def restore(self, stored: LastingState | None) -> None:
        """Another member may have led since we did."""
        if stored:
            self.state = stored
        elif self.lasting_state:
            self.start()

    def launched(self) -> None:
        if self.state == "restarting":
            self.restarts += 1
        self.state = "starting"

    def connected(self) -> None:
        if self.state == "starting":
            self.state = "running"

    def ended(self, ending: Ending, error: str | None, uptime_secs: float, now: float) -> None:
        """Its process has ended without being asked to."""
        if ending == "finished":
            self.state = "finished"
            return
        self.error = error
        if uptime_secs >= STABLE_SECS:
            self._crashes = self._outages = 0
        if ending == "unusable":
            self.state = "failed"
        elif ending == "cluster_away":
            self._outages += 1
            self.state, self._start_at = "restarting", now + AFTER_OUTAGE.wait(self._outages)
        else:
            self._crashes += 1
            self.state = "failed" if self._crashes >= MAX_CRASHES else "restarting"
            self._start_at = now + AFTER_CRASH.wait(self._crashes)
