"""The bots service. Several may run: the leader runs every bot, and the others stand by."""

import asyncio
import os
from typing import get_args

import msgspec
from redis.asyncio import Redis

from polybus.bots.bot import Bot
from polybus.bots.isolation import Isolation
from polybus.bots.process import STOP_SECS, read_log
from polybus.bots.store import States, StateStore
from polybus.registry import connect_redis
from polybus.registry.applied import AppliedSettings
from polybus.runtime.bus.requests import parse_request, serve
from polybus.runtime.cluster.membership import TICK_SECS, Membership
from polybus.runtime.config import ConfigError, Settings
from polybus.runtime.log import Log, add_secret
from polybus.runtime.messages.reports import Report
from polybus.runtime.service.runner import Service
from polybus.wire import subjects
from polybus.wire.bots import (
    BOT_LOG,
    CONTROL_BOT,
    GET_BOTS,
    NOT_STORED,
    UNKNOWN_BOT,
    BotLog,
    BotLogRequest,
    Bots,
    BotState,
    ControlBot,
)
from polybus.wire.errors import RequestError
from polybus.wire.health import OFFLINE, Health
from polybus.wire.settings import APPLY_BOTS, Applied

FOLDER = "bots"
TAKEOVER_SECS = 1.0
"""A new leader waits this long, for the last one's processes to be gone and for a simultaneous claim to be heard."""
LAUNCH_GAP_SECS = 0.25
SYNC_SECS = 0.25
HEALTH_SECS = 3.0

log = Log(__name__)


class BotsService:
    def __init__(self, service: Service, redis: Redis) -> None:
        self._service, self._clock, settings = service, service.clock, service.settings
        self._membership = Membership("bots", service.member, service.bus, service.clock)
        self._applied = AppliedSettings(service, redis, self._configure, self._check_files)
        self._store, self._storing = StateStore(redis), asyncio.Lock()
        self._isolation = Isolation(settings, service.read_configuration().file, os.environ)
        self._folder = settings.data_dir.absolute() / FOLDER
        self._bots: dict[str, Bot] = {}
        self._removed: list[Bot] = []  # until their processes have ended
        self._term: int | None = None
        self._restored_term: int | None = None
        self._launch_from = self._cluster_worked_at = float("-inf")
        self._stored: States | None = None  # as we last read or wrote them
        self._has_redis = True
        self._configure(settings)

    @property
    def _is_acting(self) -> bool:
        """Whether we lead, and know what earlier leaders were told."""
        return self._term is not None and self._term == self._restored_term == self._membership.term

    async def run(self) -> None:
        service = self._service
        if password := service.settings.nats.bot_password:
            add_secret(password.get_secret_value())
        service.bus.subscribe(subjects.HEALTH, self._on_health)
        serve(service.requests, GET_BOTS, self._answer_bots)
        serve(service.requests, CONTROL_BOT, self._answer_control)
        serve(service.requests, BOT_LOG, self._answer_log)
        serve(service.requests, APPLY_BOTS, self._answer_apply)
        service.not_ready = lambda: None if self._has_redis else "waiting for Redis"
        service.stats = lambda: {"active": self._is_acting, "bots": [bot.status() for bot in self._acting_bots()]}
        service.extend_report = self._add_alerts
        self._export_metrics()
        service.every(TICK_SECS, self._tick)
        service.every(SYNC_SECS, self._sync)
        try:
            await service.stopping.wait()
            await self._end(self._all_bots())
        finally:
            for bot in self._all_bots():
                bot.kill()
        await self._store_states()
        self._membership.sign_off()

    def _all_bots(self) -> list[Bot]:
        return [*self._bots.values(), *self._removed]

    def _acting_bots(self) -> list[Bot]:
        return list(self._bots.values()) if self._is_acting else []

    def _tick(self) -> None:
        self._membership.tick()
        now, lease_until = self._clock.now(), self._membership.roster.lease_until
        if (term := self._membership.term) != self._term:
            self._term, self._launch_from = term, now + TAKEOVER_SECS
            log.info("standing by" if term is None else "taking the lead")
            for bot in self._all_bots():
                bot.kill()
        for bot in self._all_bots():
            bot.watch(lease_until, is_cluster_away=now - self._cluster_worked_at > HEALTH_SECS)
        self._removed = [bot for bot in self._removed if bot.process]
        if self._is_acting and now >= self._launch_from and not self._service.stopping.is_set():
            self._launch_one(now, lease_until)

    def _launch_one(self, now: float, lease_until: float) -> None:
        """Many Pythons that load at once could starve our heartbeats, so a start delays the next a little."""
        busy = {bot.name for bot in self._all_bots() if bot.process}
        for bot in self._bots.values():
            if bot.name not in busy and bot.lifecycle.is_due(now):
                bot.launch(lease_until)
                self._launch_from = now + LAUNCH_GAP_SECS
                return

    async def _end(self, bots: list[Bot]) -> None:
        for bot in bots:
            bot.ask_to_end()
        await self._wait_for_ends(bots)

    async def _wait_for_ends(self, bots: list[Bot]) -> None:
        deadline = self._clock.now() + STOP_SECS + 4 * TICK_SECS
        while self._clock.now() < deadline:
            if not any(bot.process and bot.process.is_asked_to_end for bot in bots):
                return
            await asyncio.sleep(TICK_SECS)

    def _configure(self, settings: Settings) -> None:
        for name in self._bots.keys() - settings.bots.keys():
            self._removed.append(removed := self._bots.pop(name))
            removed.ask_to_end()
        for name, wanted in settings.bots.items():
            if name in self._bots:
                self._bots[name].reconfigure(wanted)
            else:
                self._bots[name] = Bot(name, wanted, self._isolation, self._folder, self._clock)

    def _check_files(self, settings: Settings) -> None:
        """A mistyped path should not end a bot that works."""
        for name, wanted in settings.bots.items():
            if wanted != self._applied.settings.bots.get(name) and not os.path.isfile(wanted.file):
                raise ConfigError(f"bots.{name}.file: {wanted.file} is not a file")

    async def _sync(self) -> None:
        if self._is_acting:
            self._has_redis = await self._store_states()
        elif (term := self._term) is not None:
            self._has_redis = await self._applied.catch_up() and await self._restore(term)
        else:
            self._has_redis = True

    def _states(self) -> States:
        return {name: state for name, bot in self._bots.items() if (state := bot.lifecycle.lasting_state)}

    async def _restore(self, term: int) -> bool:
        if (stored := await self._store.read(otherwise=self._states())) is None:
            return False
        for name, bot in self._bots.items():
            if self._stored is None or stored.get(name) != self._stored.get(name):  # else ours is as new, or newer
                bot.lifecycle.restore(stored.get(name))
        self._restored_term, self._stored = term, stored
        return True

    async def _store_states(self) -> bool:
        async with self._storing:
            states = self._states()
            if is_stored := self._is_acting and await self._store.write(states):
                self._stored = states
            return is_stored

    def _on_health(self, subject: str, payload: bytes, reply: str) -> None:
        if msgspec.json.decode(payload, type=Health).level < OFFLINE:
            self._cluster_worked_at = self._clock.now()

    def _named(self, name: str) -> Bot:
        if name not in self._bots:
            known = ", ".join(sorted(self._bots)) or "none"
            raise RequestError(UNKNOWN_BOT, f"there is no bot {name}; there are: {known}. `polybus apply` adds one")
        return self._bots[name]

    def _reply(self, bots: list[Bot]) -> Bots:
        return Bots(
            bots=[bot.status() for bot in sorted(bots, key=lambda bot: bot.name)], sent_us=self._clock.wall_us()
        )

    async def _answer_bots(self, subject: str, payload: bytes) -> Bots | None:
        return self._reply(self._acting_bots()) if self._is_acting else None

    async def _answer_control(self, subject: str, payload: bytes) -> Bots | None:
        if not self._is_acting:
            return None
        request = parse_request(payload, ControlBot)
        bot = self._named(request.name)
        log.warning("an operator's command for a bot", bot=bot.name, action=request.action)
        bot.control(request.action)
        is_stored = await self._store_states()
        await self._wait_for_ends([bot])
        if not is_stored:
            raise RequestError(NOT_STORED, "it is done, but would not survive a restart until Redis answers again")
        return self._reply([bot])

    async def _answer_log(self, subject: str, payload: bytes) -> BotLog | None:
        if not self._is_acting:
            return None
        request = parse_request(payload, BotLogRequest)
        name = self._named(request.name).name
        return BotLog(lines=await asyncio.to_thread(read_log, name, self._folder, request.lines))

    async def _answer_apply(self, subject: str, payload: bytes) -> Applied | None:
        return await self._applied.answer(payload) if self._is_acting else None

    def _add_alerts(self, report: Report) -> None:
        for bot in self._acting_bots():
            if bot.lifecycle.state == "failed":
                remedy = f"`polybus bots start {bot.name}` tries again"
                report.alerts.append(f"the bot {bot.name} has failed ({remedy}): {bot.lifecycle.error}")
            elif bot.lifecycle.state == "restarting":
                report.alerts.append(f"the bot {bot.name} is being restarted: {bot.lifecycle.error}")

    def _export_metrics(self) -> None:
        def states() -> dict[tuple[str, str], bool]:
            bots = self._acting_bots()
            return {(bot.name, state): bot.lifecycle.state == state for bot in bots for state in get_args(BotState)}

        def crashes() -> dict[str, int]:
            return {name: bot.crashes for name, bot in self._bots.items()}

        metrics = self._service.metrics
        metrics.gauge("bots_configured", "Bots in the settings", lambda: len(self._bots))
        metrics.gauge("bots_leading", "Whether this member runs the bots", lambda: self._is_acting)
        metrics.gauge("bot_state", "1 for the state that each bot is in", states, "bot", "state")
        metrics.counter("bot_crashes", "Crashes that were not due to an outage", crashes, "bot")


async def run(service: Service) -> None:
    async with connect_redis(service.settings) as redis:
        await BotsService(service, redis).run()
