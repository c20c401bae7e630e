"""A configured bot: keeps its process in step with its lifecycle."""

import re
from datetime import UTC, datetime
from pathlib import Path

from polybus.bots.isolation import Isolation
from polybus.bots.lifecycle import Lifecycle
from polybus.bots.messages import MAX_ACCOUNTS, Ending
from polybus.bots.process import BotProcess, add_to_log, safe_line
from polybus.runtime.config import ConfigError
from polybus.runtime.config.bots import BotSettings
from polybus.runtime.log import Log
from polybus.runtime.ports import Clock
from polybus.wire.accounts import ACCOUNT_NAME
from polybus.wire.bots import MAX_ERROR_LENGTH, BotAction, BotStatus

LEASE_LOST = "the bots service lost its lease, because NATS was away or the machine stalled"

log = Log(__name__)


class Bot:
    def __init__(self, name: str, settings: BotSettings, isolation: Isolation, folder: Path, clock: Clock) -> None:
        self.name, self.settings, self.lifecycle = name, settings, Lifecycle()
        self.process: BotProcess | None = None
        self.crashes = 0
        self._isolation, self._folder, self._clock = isolation, folder, clock
        self._accounts: dict[str, None] = {}
        self._started_us = 0
        self._error_us: int | None = None

    def status(self) -> BotStatus:
        return BotStatus(
            name=self.name,
            state=self.lifecycle.state,
            accounts=list(self._accounts),
            started_us=self._started_us if self.process else None,
            restarts=self.lifecycle.restarts,
            error=self.lifecycle.error,
            error_us=self._error_us,
            file=self.settings.file.name,
        )

    def control(self, action: BotAction) -> None:
        if action == "start" and self.lifecycle.state in ("starting", "running"):
            return
        self.ask_to_end()
        if action == "stop":
            self.lifecycle.stop()
        else:
            self.lifecycle.start()

    def reconfigure(self, settings: BotSettings) -> None:
        """An operator's stop holds."""
        if settings != self.settings:
            self.settings = settings
            if self.lifecycle.state != "stopped":
                self.control("restart")

    def ask_to_end(self) -> None:
        if self.process:
            self.process.ask_to_end(self._clock.now())

    def launch(self, lease_until: float) -> None:
        self.lifecycle.launched()
        try:
            launch = self._isolation.launch(self.name, self.settings)
            self.process = BotProcess(launch, self._isolation, self._folder, lease_until)
        except (ConfigError, OSError) as error:
            is_for_good = isinstance(error, ConfigError)
            self._ended("unusable" if is_for_good else "crashed", f"cannot start it: {error}", 0)
            return
        self._started_us = self._clock.wall_us()
        self._note("started")
        log.info("started a bot", bot=self.name)

    def watch(self, lease_until: float, *, is_cluster_away: bool) -> None:
        if (process := self.process) is None:
            return
        has_ended, progress = process.has_ended(self._clock.now(), lease_until), process.progress
        for account in progress.accounts:
            if len(self._accounts) < MAX_ACCOUNTS and re.fullmatch(ACCOUNT_NAME, account):
                self._accounts[account] = None
        if progress.is_running and not process.is_asked_to_end:
            self.lifecycle.connected()
        if has_ended:
            ending = progress.ending or "crashed"
            self._close(process, "cluster_away" if is_cluster_away and ending == "crashed" else ending, progress.error)

    def kill(self) -> None:
        """At once, because another member may be about to start it."""
        if process := self.process:
            process.read_progress()
            has_finished = process.progress.ending == "finished"
            self._close(process, "finished" if has_finished else "cluster_away", LEASE_LOST)

    def _close(self, process: BotProcess, ending: Ending, error: str | None) -> None:
        how, self.process = process.close(), None
        if process.is_asked_to_end:
            self._note("stopped")
        else:
            self._ended(ending, error or how, self._clock.now() - process.started)

    def _ended(self, ending: Ending, cause: str, uptime_secs: float) -> None:
        error = safe_line(cause, MAX_ERROR_LENGTH)
        self.lifecycle.ended(ending, error, uptime_secs, self._clock.now())
        if ending == "finished":
            self._note("finished")
            log.info("a bot has finished", bot=self.name)
            return
        self._error_us = self._clock.wall_us()
        self.crashes += ending == "crashed"
        self._note(f"{self.lifecycle.state}: {error}")
        if self.lifecycle.state == "failed":
            log.error("a bot has failed, and is not started again", bot=self.name, cause=error)
        else:
            log.warning("a bot has ended, and will be started again", bot=self.name, cause=error)

    def _note(self, event: str) -> None:
        at = datetime.fromtimestamp(self._clock.wall_us() // 10**6, UTC)
        add_to_log(self.name, self._folder, f"--- {at:%Y-%m-%d %H:%M:%S} UTC {event}")
